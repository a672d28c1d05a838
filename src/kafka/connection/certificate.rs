//! The certificate that the gateway shows to brokers.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use foreign_types::ForeignTypeRef;
use openssl::{
    ssl::{SslContextBuilder, SslContextRef, SslRef},
    stack::StackRef,
    x509::{X509, X509Name, X509Ref},
};
use openssl_sys::{SSL, SSL_CTX, stack_st_X509_NAME};

use super::tls::SetupResult;

pub fn set_chain(
    context: &mut SslContextBuilder,
    chain: impl IntoIterator<Item = X509>,
) -> SetupResult {
    let mut chain = chain.into_iter();
    context.set_certificate(&*chain.next().ok_or("it holds no certificate")?)?;
    // SAFETY: the context is live, and the callback takes no argument.
    unsafe { SSL_CTX_set_cert_cb(context.as_ptr(), on_certificate_wanted, ptr::null_mut()) };
    Ok(chain.try_for_each(|issuer| context.add_extra_chain_cert(issuer))?)
}

// The openssl crate does not wrap these.
unsafe extern "C" {
    fn SSL_CTX_set_cert_cb(
        context: *mut SSL_CTX,
        callback: unsafe extern "C" fn(*mut SSL, *mut c_void) -> c_int,
        argument: *mut c_void,
    );
    fn SSL_get_client_CA_list(session: *const SSL) -> *mut stack_st_X509_NAME;
    fn SSL_certs_clear(session: *mut SSL);
}

/// Like librdkafka, keeps back a certificate whose issuers the broker does not name. It may take a password instead.
unsafe extern "C" fn on_certificate_wanted(handle: *mut SSL, _: *mut c_void) -> c_int {
    // SAFETY: OpenSSL passes a live session, which owns the list. Nothing is borrowed when the certificate is cleared.
    unsafe {
        let session = SslRef::from_ptr(handle);
        let named = SSL_get_client_CA_list(handle);
        if let Some(named) = (!named.is_null())
            .then(|| StackRef::<X509Name>::from_ptr(named))
            .filter(|named| !named.is_empty())
        {
            let mut chain = session
                .certificate()
                .into_iter()
                .chain(extra_chain(session.ssl_context()));
            if !chain.any(|own| {
                named.iter().any(|name| {
                    name.try_cmp(own.issuer_name())
                        .is_ok_and(|order| order.is_eq())
                })
            }) {
                SSL_certs_clear(handle);
            }
        }
    }
    1
}

fn extra_chain(context: &SslContextRef) -> impl Iterator<Item = &X509Ref> {
    let mut chain = ptr::null_mut();
    // SAFETY: the context is live and owns the chain. The crate's own accessor assumes that there is one.
    unsafe {
        openssl_sys::SSL_CTX_get_extra_chain_certs(context.as_ptr(), &mut chain);
        (!chain.is_null())
            .then(|| StackRef::<X509>::from_ptr(chain))
            .into_iter()
            .flatten()
    }
}
