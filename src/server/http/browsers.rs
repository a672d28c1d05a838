//! Keeps a web page from using the gateway through the browser of someone who can reach it.
//!
//! A browser sends a cross-site form or `text/plain` POST without asking first, so CORS alone stops no write. And a
//! page whose own name has been pointed at loopback counts as the same origin, so that it could read answers too.

use std::net::IpAddr;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::{header, uri::Authority};

use super::Shared;
use crate::{
    config::{Auth, Config},
    model::{RequestError, quote, reject},
};

/// Refuses a write from a page that is neither the gateway's own nor listed.
pub fn check_origin(
    gateway: &Shared,
    request: &Request,
    is_admin: bool,
) -> Result<(), RequestError> {
    let headers = request.headers();
    let Some(origin) = headers
        .get(header::ORIGIN)
        .filter(|_| !request.method().is_safe())
    else {
        return Ok(());
    };
    let snapshot = gateway.borrow_snapshot();
    let config = &snapshot.loaded.config;
    let origin = origin.to_str().unwrap_or("null");
    let origin_host = origin.split_once("://").map(|(_, host)| host);
    // Senders of CloudEvents webhooks put a bare name here, which no browser does.
    let is_browser = origin_host.is_some() || origin == "null";
    // A browser adds Basic credentials that it remembers, but neither a token nor a signature.
    let is_basic = headers
        .get(header::AUTHORIZATION)
        .is_some_and(|value| value.as_bytes().to_ascii_lowercase().starts_with(b"basic "));
    if !is_browser
        || (has_callers(config) && !is_basic)
        || config.cors_origins.iter().any(|listed| listed == origin)
    {
        return Ok(());
    }
    let is_same_origin = origin_host.is_some_and(|origin_host| Some(origin_host) == host(request))
        || headers
            .get("sec-fetch-site")
            .is_some_and(|site| site == "same-origin");
    let listen = if is_admin {
        config.admin_listen
    } else {
        config.listen
    };
    if !is_same_origin
        || (listen.ip().is_loopback() && !has_callers(config) && !has_local_host(request))
    {
        reject!(
            Forbidden,
            "the origin {} is not among `cors_origins`",
            quote(origin)
        );
    }
    Ok(())
}

/// For the admin routes that show keys.
pub async fn guard_admin(
    State(gateway): State<Shared>,
    request: Request,
    next: Next,
) -> Result<Response, RequestError> {
    let relies_on_loopback = {
        let config = &gateway.borrow_snapshot().loaded.config;
        config.admin_listen.ip().is_loopback() && config.auth.is_none()
    };
    if relies_on_loopback && !has_local_host(&request) {
        reject!(
            Forbidden,
            "without `auth`, this port answers only to `localhost` or an address, and not to the host {}",
            quote(host(&request).unwrap_or_default())
        );
    }
    check_origin(&gateway, &request, true)?;
    Ok(next.run(request).await)
}

fn has_callers(config: &Config) -> bool {
    matches!(config.auth, Some(Auth::Callers(_)))
}

/// HTTP/2 has it in the URI.
fn host(request: &Request) -> Option<&str> {
    match request.headers().get(header::HOST) {
        Some(host) => host.to_str().ok(),
        None => request.uri().authority().map(Authority::as_str),
    }
}

/// Whether the host is one that no stranger's DNS can give a meaning. Every browser sends one.
fn has_local_host(request: &Request) -> bool {
    let Some(host) = host(request) else {
        return true;
    };
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().to_ascii_lowercase();
        name == "localhost"
            || name.ends_with(".localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
