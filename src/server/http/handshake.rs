//! The CloudEvents webhook handshake, by which a sender asks whether it may deliver here.

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Method, header};

use super::Shared;
use crate::model::{ErrorCode, RequestError, quote, reject};

const REQUEST_ORIGIN: &str = "webhook-request-origin";

/// The answer depends on the origin alone, so it tells nobody which topics exist. Deliveries still need `auth`.
pub async fn answer(
    State(gateway): State<Shared>,
    request: Request,
) -> Result<Response, RequestError> {
    let Some(origin) = request.headers().get(REQUEST_ORIGIN) else {
        reject!(
            MethodNotAllowed,
            "{}",
            ErrorCode::MethodNotAllowed.meaning()
        )
    };
    let is_allowed = |allowed: &String| {
        allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes())
    };
    if !gateway
        .snapshot()
        .loaded
        .config
        .webhook_origins
        .iter()
        .any(is_allowed)
    {
        reject!(
            Forbidden,
            "the origin {} is not among `webhook_origins`",
            quote(origin)
        );
    }
    let headers = [
        ("webhook-allowed-origin", origin.clone()),
        ("webhook-allowed-rate", HeaderValue::from_static("*")),
        (header::ALLOW.as_str(), HeaderValue::from_static("POST")),
    ];
    Ok(headers.into_response())
}

/// The CORS layer takes every OPTIONS request for a browser's, so a handshake must be answered before it.
pub async fn before_cors(gateway: State<Shared>, request: Request, next: Next) -> Response {
    if request.method() == Method::OPTIONS && request.headers().contains_key(REQUEST_ORIGIN) {
        return answer(gateway, request).await.into_response();
    }
    next.run(request).await
}
