//! The two native write routes.

use axum::{
    extract::{Request, State},
    response::Response,
};
use http::{HeaderName, request::Parts};

use super::{
    Shared,
    answer::{self, Answer},
    body::Incoming,
    params::{self, Params},
    schemas::Records,
};
use crate::{
    formats::Form,
    model::{RequestError, closest, quote, reject},
    write::{self, Access, Options, Published},
};

static PREFER: HeaderName = HeaderName::from_static("prefer");
static KEY: HeaderName = HeaderName::from_static("keyway-key");

/// Send events as they are
///
/// The body is one event of any type, or a list: a JSON array, NDJSON, or JSON objects back to back.
/// CloudEvents and the topic's change format are recognised. The body may be gzip or zstd.
/// On a topic with a schema, each event is plain JSON, which the gateway checks and encodes.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/events", tag = "events",
    params(
        ("topic" = String, Path, description = "A configured topic or entrance, or a name that matches a pattern.", example = "orders"),
        ("key" = Option<String>, Query, description = "The key of every event.", nullable = false),
        ("Keyway-Key" = Option<String>, Header, description = "The same as `key`.", nullable = false),
        ("dry_run" = Option<bool>, Query, description = "Routes the events and writes nothing.", nullable = false),
        ("Prefer" = Option<String>, Header, description = "With `return=minimal`, a successful answer has counts in place of results.", nullable = false),
        ("Idempotency-Key" = Option<String>, Header, description = "On an `exactly_once` topic, the id of events that have none of their own. Send the same body with it again to retry.", nullable = false),
    ),
    request_body(content(
        (Value = "application/json", example = json!([{"order_id": "order-1", "state": "paid"}])),
        (String = "application/x-ndjson", example = "{\"order_id\":\"order-1\",\"state\":\"paid\"}\n{\"order_id\":\"order-2\",\"state\":\"new\"}\n"),
        (String = "text/plain", example = "{\"order_id\":\"order-1\",\"note\":\"stored as it is\"}"),
    )),
    responses((status = 200, description = "Every event is written, skipped or routed.", body = Answer)),
)]
pub async fn send_events(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    request: Request,
) -> Result<Response, RequestError> {
    send(&gateway, &topic, Form::Events, request).await
}

/// Send records with keys, headers, timestamps or tombstones
///
/// The body may be gzip or zstd.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/records", tag = "events",
    params(
        ("topic" = String, Path, description = "A configured topic or entrance, or a name that matches a pattern.", example = "orders"),
        ("dry_run" = Option<bool>, Query, description = "Routes the records and writes nothing.", nullable = false),
        ("Prefer" = Option<String>, Header, description = "With `return=minimal`, a successful answer has counts in place of results.", nullable = false),
        ("Idempotency-Key" = Option<String>, Header, description = "On an `exactly_once` topic, the id of events that have none of their own. Send the same body with it again to retry.", nullable = false),
    ),
    request_body(content = Records, example = json!({"records": [
        {"value": {"order_id": "order-1", "state": "paid"}, "headers": [{"name": "source", "value": "shop"}]},
        {"key": "order-1", "tombstone": true},
    ]})),
    responses((status = 200, description = "Every record is written, skipped or routed.", body = Answer)),
)]
pub async fn send_records(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    request: Request,
) -> Result<Response, RequestError> {
    send(&gateway, &topic, Form::Records, request).await
}

pub async fn send(
    gateway: &Shared,
    topic: &str,
    form: Form,
    request: Request,
) -> Result<Response, RequestError> {
    let options = options(form, &request);
    let is_minimal = prefers_minimal(&request);
    let published = publish(gateway, topic, request, options, None).await?;
    Ok(if is_minimal {
        answer::minimal(published)
    } else {
        answer::native(published)
    })
}

/// RFC 7240 allows several preferences in a header, each with parameters.
fn prefers_minimal(request: &Request) -> bool {
    let values = request.headers().get_all(&PREFER).iter();
    values
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split([',', ';']))
        .any(|preference| {
            preference
                .replace([' ', '"'], "")
                .eq_ignore_ascii_case("return=minimal")
        })
}

/// Sends a request down the write path. Every route that writes comes through here.
///
/// As an `async fn`, it would keep the whole HTTP request in memory until the answer.
pub fn publish(
    gateway: &Shared,
    topic: &str,
    request: Request,
    options: Result<Options, RequestError>,
    access: Option<Access>,
) -> impl Future<Output = Result<Published, RequestError>> {
    let (Parts { headers, .. }, body) = request.into_parts();
    let body = Incoming::new(body, &headers);
    let request = write::Request {
        topic,
        headers,
        options,
        access,
    };
    write::publish(gateway, request, body)
}

/// Senders tag their URLs with parameters of their own. One that is close to Keyway's is refused, since a misspelt
/// `dry_run` would write.
pub fn options(form: Form, request: &Request) -> Result<Options, RequestError> {
    let mut keys: Vec<_> = request
        .headers()
        .get_all(&KEY)
        .iter()
        .map(|value| value.as_bytes().to_vec())
        .collect();
    let mut is_dry_run = false;
    for (name, value) in params::query(request.uri()) {
        match (&name[..], &value.to_ascii_lowercase()[..]) {
            (b"key", _) => keys.push(value),
            (b"dry_run", b"" | b"true" | b"1") => is_dry_run = true,
            (b"dry_run", b"false" | b"0") => {}
            (b"dry_run", _) => reject!(
                Malformed,
                "`dry_run` is {}; it must be true or false",
                quote(value)
            ),
            (b"partition", _) => reject!(
                Malformed,
                "a `partition` goes in a record, on the records route"
            ),
            _ => {
                let name = String::from_utf8_lossy(&name);
                let starts_so = name
                    .to_ascii_lowercase()
                    .starts_with("dry")
                    .then_some("dry_run");
                if let Some(meant) = closest(&name, ["key", "dry_run"]).or(starts_so) {
                    reject!(
                        Malformed,
                        "unknown parameter {}; did you mean `{meant}`?",
                        quote(&*name)
                    );
                }
            }
        }
    }
    keys.retain(|key| !key.is_empty());
    keys.dedup();
    if let [first, second, ..] = &keys[..] {
        reject!(
            KeyMismatch,
            "the request gives two keys, {} and {}",
            quote(first),
            quote(second)
        );
    }
    Ok(Options {
        key: keys.pop(),
        is_dry_run,
        ..Options::of(form)
    })
}
