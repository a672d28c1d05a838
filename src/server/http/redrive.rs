//! The route by which `keyway redrive` sends one dead letter again, in its first sender's name.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    response::Response,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use super::{Shared, answer, events, params::Params};
use crate::{
    formats::{Form, rest_proxy::Encoding, rest_proxy_v3::Layout},
    model::{ErrorCode, OriginalRequest, Redriven, RequestError, Route, reject},
    text,
    write::{Access, Options},
};

/// It has [`Envelope`] as JSON in base64.
pub const ENVELOPE_HEADER: &str = "keyway-redrive";

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    /// The letter's topic, `@`, and its offset.
    pub letter: String,
    pub request: OriginalRequest,
    pub is_dry_run: bool,
    /// The code and detail with which the letter has been refused again. It is then only kept.
    pub refusal: Option<(String, String)>,
}

pub async fn redrive(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    mut request: Request,
) -> Result<Response, RequestError> {
    let access = Access::of(&gateway.snapshot(), request.headers()).await?;
    let envelope = request
        .headers()
        .get(ENVELOPE_HEADER)
        .and_then(|value| text::base64(value.as_bytes()));
    let Some(envelope) = envelope.and_then(|json| serde_json::from_slice::<Envelope>(&json).ok())
    else {
        reject!(
            Malformed,
            "this route is for `keyway redrive` of the gateway's own version"
        )
    };
    let access = access.in_the_name_of(envelope.request.caller.clone())?;
    *request.headers_mut() = headers(&envelope);
    let options = options(envelope, request.headers());
    Ok(answer::native(
        events::publish(&gateway, &topic, request, options, Some(access)).await?,
    ))
}

fn headers(envelope: &Envelope) -> HeaderMap {
    let header = |(name, value): (&str, Vec<u8>)| {
        Some((
            HeaderName::try_from(name).ok()?,
            HeaderValue::from_bytes(&value).ok()?,
        ))
    };
    let original = envelope
        .request
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.bytes()));
    // The first request's key stood for all of its events, and each of them by its place.
    let id = ("idempotency-key", envelope.letter.clone().into_bytes());
    let mut headers: HeaderMap = original.filter_map(header).collect();
    headers.extend(header(id).map(|(name, value)| (Some(name), value)));
    headers
}

fn options(envelope: Envelope, headers: &HeaderMap) -> Result<Options, RequestError> {
    let Envelope {
        letter,
        request,
        is_dry_run,
        refusal,
    } = envelope;
    let form = match request.route {
        _ if refusal.is_some() => Form::Events,
        Route::Events => Form::Events,
        Route::Records => Form::Records,
        Route::RestProxyV2 => Form::RestProxy {
            encoding: Encoding::of(headers)?,
            partition: request.partition,
        },
        Route::RestProxyV3 => Form::RestProxyV3(Layout::Stream),
    };
    let refusal = refusal.map(|(code, detail)| {
        RequestError::new(
            ErrorCode::named(&code).unwrap_or(ErrorCode::InvalidEvent),
            detail,
        )
    });
    Ok(Options {
        key: request.key.as_ref().map(|key| key.bytes()),
        is_dry_run,
        redriven: Some(Arc::new(Redriven {
            letter,
            request,
            refusal,
        })),
        ..Options::of(form)
    })
}
