//! Outgoing HTTP, for token endpoints, key sets, the schema registry, other replicas and `keyway verify`.

use std::{sync::LazyLock, time::Duration};

use anyhow::bail;
use native_tls::TlsConnector;
use openssl::x509::X509;

use crate::crypto;

/// For clients that never use TLS. reqwest would make one for each, and read the system's certificates every time.
static UNUSED_TLS: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut builder = TlsConnector::builder();
    builder
        .disable_built_in_roots(true)
        .build()
        .expect("OpenSSL has TLS")
});

/// Credentials and keys travel only over TLS, or within the machine.
pub fn secure_url(text: &str) -> Result<reqwest::Url, &'static str> {
    let url = reqwest::Url::parse(text).map_err(|_| "expected a URL")?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost"
        || host
            .parse::<std::net::IpAddr>()
            .is_ok_and(|ip| ip.is_loopback());
    match url.scheme() {
        "https" => Ok(url),
        "http" if is_loopback => Ok(url),
        _ => Err("the URL must be `https`, or `http` on loopback"),
    }
}

/// A client for `url` that follows no redirect. Only `https` needs the system's certificates, or a proxy.
pub fn client_for(url: &str, timeout: Duration) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .timeout(timeout)
        .redirect(reqwest::redirect::Policy::none());
    if url.starts_with("https:") {
        builder
    } else {
        builder
            .tls_backend_preconfigured(UNUSED_TLS.clone())
            .no_proxy()
    }
}

/// The same, built on a thread of its own. Reading the system's certificates would hold up callers for 50 ms or more.
pub async fn new_client(url: &str, timeout: Duration) -> reqwest::Result<reqwest::Client> {
    let url = url.to_owned();
    let built = tokio::task::spawn_blocking(move || client_for(&url, timeout).build());
    built.await.expect("building a client does not panic")
}

/// A certificate with its issuers and its private key, from one PEM file. The key may stand anywhere, in any form.
pub fn identity(pem: &[u8]) -> anyhow::Result<reqwest::Identity> {
    let key = crypto::private_key(pem)?.private_key_to_pem_pkcs8()?;
    let mut chain = Vec::new();
    for certificate in X509::stack_from_pem(pem)? {
        chain.extend(certificate.to_pem()?);
    }
    Ok(reqwest::Identity::from_pkcs8_pem(&chain, &key)?)
}

/// The body of an answer that should be small.
pub async fn small_body(response: reqwest::Response) -> anyhow::Result<Vec<u8>> {
    body_within(response, 1 << 20).await
}

pub async fn body_within(mut response: reqwest::Response, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response
        .chunk()
        .await
        .map_err(reqwest::Error::without_url)?
    {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            bail!("the answer is over {limit} bytes");
        }
    }
    Ok(body)
}

/// The error with its causes, and without the URL, which may hold a secret.
pub fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}
