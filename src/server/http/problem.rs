//! Every answer other than 200, as RFC 9457 has it.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde::Serialize;
use utoipa::ToSchema;

use super::answer::{EventResult, Results};
use crate::model::{ErrorCode, ErrorKind, RequestError};

pub const MEDIA_TYPE: &str = "application/problem+json";

/// Why a request failed. Without `results`, nothing was written.
#[derive(Serialize, ToSchema)]
pub struct Problem<'a> {
    /// The HTTP status in words.
    title: &'static str,
    /// The HTTP status.
    #[schema(value_type = i32)]
    status: u16,
    /// A stable name for the cause. Later releases may add others.
    code: &'static str,
    /// Whether sending again can help.
    retryable: bool,
    /// The cause, with the event's index, the field and the limit.
    detail: &'a str,
    /// One result for each event, once the request was admitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<EventResult>>, nullable = false)]
    results: Option<Results<'a>>,
}

impl<'a> Problem<'a> {
    pub fn new(error: &'a RequestError, results: Option<Results<'a>>) -> Self {
        let code = error.code;
        let status = status(error.code);
        let title = status.canonical_reason().unwrap_or_default();
        Self {
            title,
            status: status.as_u16(),
            code: code.as_str(),
            retryable: code.retryable(),
            detail: &error.detail,
            results,
        }
    }
}

pub fn status(code: ErrorCode) -> StatusCode {
    match code.kind() {
        ErrorKind::Malformed => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::Forbidden => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
        ErrorKind::TooSlow => StatusCode::REQUEST_TIMEOUT,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::Unsupported => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        ErrorKind::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
        ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Gives an answer the status and headers that go with a refusal, and keeps the refusal for the log.
pub fn mark(mut response: Response, error: RequestError) -> Response {
    *response.status_mut() = status(error.code);
    if error.code.retryable() {
        response
            .headers_mut()
            .insert(header::RETRY_AFTER, error.retry_after.unwrap_or(1).into());
    }
    if error.code == ErrorCode::Unauthenticated {
        for challenge in [r#"Bearer realm="keyway""#, r#"Basic realm="keyway""#] {
            response.headers_mut().append(
                header::WWW_AUTHENTICATE,
                HeaderValue::from_static(challenge),
            );
        }
    }
    response.extensions_mut().insert(error);
    response
}

pub fn json(media_type: &'static str, body: impl Into<axum::body::Body>) -> Response {
    (
        [(header::CONTENT_TYPE, HeaderValue::from_static(media_type))],
        body.into(),
    )
        .into_response()
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        let body = serde_json::to_vec(&Problem::new(&self, None)).unwrap_or_default();
        mark(json(MEDIA_TYPE, body), self)
    }
}
