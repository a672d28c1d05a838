//! A listener's certificate, key and client authorities.

use std::{path::Path, sync::Arc};

use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use crate::config::{At, ConfigErrors, Tls};

pub fn build(tls: &Tls, at: &At, errors: &mut ConfigErrors) -> Option<Arc<ServerConfig>> {
    let chain = certificates(&tls.cert, &at.to("cert"), errors);
    let key = errors.read(&at.to("key"), &tls.key).and_then(|pem| {
        errors.ok(
            &at.to("key"),
            PrivateKeyDer::from_pem_slice(&pem)
                .map_err(|_| "the file has no unencrypted private key in PEM"),
        )
    });
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = match &tls.client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(path, &at.to("client_ca"), errors)?);
            errors.ok(
                &at.to("client_ca"),
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build(),
            )?
        }
    };
    let built = errors
        .ok(
            at,
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions(),
        )?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain?, key?);
    let mut config = errors.ok(
        at,
        built.map_err(|error| format!("`cert` and `key` do not make a pair: {error}")),
    )?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Some(Arc::new(config))
}

fn certificates(
    path: &Path,
    at: &At,
    errors: &mut ConfigErrors,
) -> Option<Vec<CertificateDer<'static>>> {
    let parsed: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&errors.read(at, path)?).collect();
    errors.ok(
        at,
        parsed
            .ok()
            .filter(|list| !list.is_empty())
            .ok_or("the file has no certificate in PEM"),
    )
}
