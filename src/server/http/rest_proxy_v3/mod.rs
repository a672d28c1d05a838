//! The produce routes of REST Proxy v3.

mod chunks;
mod metadata;
mod report;
mod stream;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::json;

use super::{
    Shared, answer, events,
    params::{self, Params},
    problem,
    rest_proxy::Failure,
};
use crate::{
    config::Limits,
    formats::{
        Form,
        rest_proxy_v3::{self, Layout},
    },
    model::{ErrorCode, RequestError, quote, reject},
    write::Options,
};

const MEDIA_TYPE: &str = "application/json";

/// The cluster's id is only repeated in reports, as REST Proxy does.
#[derive(Deserialize)]
struct Place {
    cluster: String,
    topic: String,
}

pub fn routes() -> Router<Shared> {
    let mut v3 = Router::new();
    for (path, methods) in [
        ("/v3/clusters", get(metadata::list_clusters)),
        ("/v3/clusters/{cluster}", get(metadata::describe_cluster)),
        ("/v3/clusters/{cluster}/topics", get(metadata::list_topics)),
        (
            "/v3/clusters/{cluster}/topics/{topic}",
            get(metadata::describe_topic),
        ),
        (
            "/v3/clusters/{cluster}/topics/{topic}/records",
            post(stream::produce),
        ),
        (
            "/v3/clusters/{cluster}/topics/{topic}/records:batch",
            post(produce_batch),
        ),
    ] {
        v3 = v3
            .route(path, methods.clone())
            .route(&format!("{path}/"), methods);
    }
    // Clients of Confluent Cloud put this before the path.
    Router::new().nest("/kafka", v3.clone()).merge(v3)
}

fn check_request(request: &Request) -> Result<(), RequestError> {
    if params::query(request.uri()).any(|(name, _)| name == b"dry_run") {
        reject!(Malformed, "`dry_run` is offered on the /v1 routes only");
    }
    let media_type = request
        .headers()
        .get(header::CONTENT_TYPE)
        .map_or(MEDIA_TYPE.as_bytes(), |value| value.as_bytes());
    if !media_type
        .to_ascii_lowercase()
        .starts_with(MEDIA_TYPE.as_bytes())
    {
        reject!(
            UnsupportedMediaType,
            "{} is not {MEDIA_TYPE}",
            quote(media_type)
        );
    }
    Ok(())
}

async fn produce_batch(
    State(gateway): State<Shared>,
    place: Result<Params<Place>, RequestError>,
    request: Request,
) -> Result<Response, Failure> {
    let Params(place) = place?;
    let options = check_request(&request).map(|()| Options {
        stream: Some(Arc::default()),
        ..Options::of(Form::RestProxyV3(Layout::Batch))
    });
    let published = match events::publish(&gateway, &place.topic, request, options, None).await {
        Ok(published) => published,
        // Whatever is wrong with one record is that record's failure, so these are about the list itself.
        Err(error) if matches!(error.code, ErrorCode::EmptyBody | ErrorCode::InvalidEvent) => {
            let body = json!({"error_code": 42208, "message": error.detail}).to_string();
            return Ok((
                StatusCode::UNPROCESSABLE_ENTITY,
                problem::json(MEDIA_TYPE, body),
            )
                .into_response());
        }
        Err(error) => return Err(error.into()),
    };
    let content = published.content.clone().unwrap_or_default();
    let records = rest_proxy_v3::records(
        crate::text::without_bom(&content),
        Layout::Batch,
        &Limits {
            depth: usize::MAX,
            events: content.len(),
            ..Limits::default()
        },
    )?;
    let mut successes = Vec::new();
    let mut failures = Vec::new();
    for (record, mut report) in records
        .iter()
        .zip(report::all(&published, &records, &place))
    {
        report.id =
            rest_proxy_v3::batch_id(record).map(|id| String::from_utf8_lossy(&id).into_owned());
        if report.error_code == Some(report::SUCCESS) {
            report.error_code = None;
            successes.push(report);
        } else {
            failures.push(report);
        }
    }
    let body = json!({"successes": successes, "failures": failures})
        .to_string()
        .into_bytes();
    Ok((
        StatusCode::MULTI_STATUS,
        answer::respond(MEDIA_TYPE, body, None, published),
    )
        .into_response())
}
