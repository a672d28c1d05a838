//! Outgoing HTTP, for token endpoints, key sets, the schema registry, other replicas and `keyway verify`.

use std::time::Duration;

use anyhow::bail;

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
        builder.tls_certs_only([]).no_proxy()
    }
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
