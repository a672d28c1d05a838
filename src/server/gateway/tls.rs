//! A listener's certificate, key and client authorities.

use std::path::Path;

use openssl::{
    error::ErrorStack,
    pkey::{PKey, Private},
    ssl::{
        AlpnError, SslAcceptor, SslAcceptorBuilder, SslMethod, SslOptions, SslVerifyMode,
        select_next_proto,
    },
    x509::{X509, store::X509StoreBuilder, verify::X509VerifyFlags},
};

use crate::{
    config::{At, ConfigErrors, Tls},
    crypto,
};

/// For TLS 1.2. Each has forward secrecy and authenticated encryption, as all of TLS 1.3 do.
const CIPHERS: &str = "ECDHE+AESGCM:ECDHE+CHACHA20";
/// In ALPN's encoding, in which a length comes before each name. The first is preferred.
const PROTOCOLS: &[u8] = b"\x02h2\x08http/1.1";

pub fn build(tls: &Tls, at: &At, errors: &mut ConfigErrors) -> Option<SslAcceptor> {
    let chain = certificates(&tls.cert, &at.to("cert"), errors);
    let key = errors.read(&at.to("key"), &tls.key).and_then(|pem| {
        errors.ok(
            &at.to("key"),
            crypto::private_key(&pem).map_err(|_| "the file has no unencrypted private key in PEM"),
        )
    });
    let mut acceptor = errors.ok(at, acceptor())?;
    if let Some(path) = &tls.client_ca {
        let at = at.to("client_ca");
        let authorities = certificates(path, &at, errors)?;
        errors.ok(&at, require_certificates(&mut acceptor, authorities))?;
    }
    let presented = present(&mut acceptor, chain?, &key?);
    errors.ok(
        at,
        presented.map_err(|error| {
            format!("`cert` and `key` do not make a pair that can be used: {error}")
        }),
    )?;
    Some(acceptor.build())
}

fn acceptor() -> Result<SslAcceptorBuilder, ErrorStack> {
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
    acceptor.set_cipher_list(CIPHERS)?;
    acceptor.set_options(SslOptions::NO_RENEGOTIATION);
    // Or each record would take two reads: one for its header, and one for the rest.
    acceptor.set_read_ahead(true);
    acceptor.set_alpn_select_callback(|_, offered| {
        select_next_proto(PROTOCOLS, offered).ok_or(AlpnError::NOACK)
    });
    Ok(acceptor)
}

fn require_certificates(
    acceptor: &mut SslAcceptorBuilder,
    authorities: Vec<X509>,
) -> Result<(), ErrorStack> {
    let mut trusted = X509StoreBuilder::new()?;
    // An intermediate authority in the file is trusted without its root, whose other certificates are not.
    trusted.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    for authority in authorities {
        acceptor.add_client_ca(&authority)?;
        trusted.add_cert(authority)?;
    }
    acceptor.set_verify_cert_store(trusted.build())?;
    acceptor.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
    // Without one, OpenSSL fails the handshake of every caller that resumes a session.
    acceptor.set_session_id_context(b"keyway")
}

fn present(
    acceptor: &mut SslAcceptorBuilder,
    mut chain: Vec<X509>,
    key: &PKey<Private>,
) -> Result<(), ErrorStack> {
    acceptor.set_certificate(&chain.remove(0))?;
    for issuer in chain {
        acceptor.add_extra_chain_cert(issuer)?;
    }
    acceptor.set_private_key(key)?;
    acceptor.check_private_key()
}

/// At least one.
fn certificates(path: &Path, at: &At, errors: &mut ConfigErrors) -> Option<Vec<X509>> {
    let parsed = X509::stack_from_pem(&errors.read(at, path)?);
    errors.ok(
        at,
        parsed
            .ok()
            .filter(|list| !list.is_empty())
            .ok_or("the file has no certificate in PEM"),
    )
}
