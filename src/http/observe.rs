//! Counts, times and logs each request on the events port.

use std::{convert::Infallible, sync::Arc, time::Instant};

use axum::{
    extract::{MatchedPath, Request},
    response::{IntoResponse, Response},
};
use http::StatusCode;
use tower::{Service, ServiceExt};

use super::{connection::REQUEST_ID, problem};
use crate::{
    gateway::Gateway,
    metrics::Metrics,
    model::{ErrorCode, RequestError},
    traces,
};

/// The route label is one of these, so that no path makes a new series.
const ROUTES: [&str; 5] = ["events", "records", "topics", "rest_proxy", "other"];

pub struct RequestMetrics(Arc<Metrics>);

impl RequestMetrics {
    pub fn new(gateway: &Gateway) -> Self {
        for route in ROUTES {
            gateway.metrics.request_seconds.with_label_values(&[route]);
            for status in ErrorCode::ALL
                .iter()
                .map(|&code| problem::status(code))
                .chain([StatusCode::OK])
            {
                gateway
                    .metrics
                    .requests
                    .with_label_values(&[route, status.as_str()]);
            }
        }
        Self(gateway.metrics.clone())
    }
}

fn route_label(matched: &str) -> &'static str {
    match matched {
        path if path.starts_with("/topics") || path.contains("/v3/") || path == "/brokers" => {
            "rest_proxy"
        }
        path if path.ends_with("/events") => "events",
        path if path.ends_with("/records") => "records",
        path if path.starts_with("/v1/") => "topics",

        _ => "other",
    }
}

pub async fn observe(
    metrics: Arc<RequestMetrics>,
    mut request: Request,
    next: impl Service<Request, Response: IntoResponse, Error = Infallible>,
) -> Result<Response, Infallible> {
    let started = Instant::now();
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let matched = matched.as_ref().map_or("", MatchedPath::as_str);
    let route = route_label(matched);
    let span =
        traces::Span::start_request(&request.method().clone(), matched, request.headers_mut());
    let uri = request.uri().clone();
    let id = request.headers().get(REQUEST_ID).cloned();
    let response = next.oneshot(request).await?.into_response();
    let status = response.status();
    let error = response.extensions().get::<RequestError>();
    if let Some(span) = span {
        span.end_request(status, error.map(|error| error.code));
    }
    let seconds = started.elapsed().as_secs_f64();
    metrics
        .0
        .requests
        .with_label_values(&[route, status.as_str()])
        .inc();
    metrics
        .0
        .request_seconds
        .with_label_values(&[route])
        .observe(seconds);
    // The query and a refusal's detail can hold keys and values, which stay out of the log.
    let request_id = id.as_ref().and_then(|id| id.to_str().ok());
    let path = uri.path();
    let status = status.as_u16();
    match error {
        Some(error) => {
            tracing::info!(
                request_id,
                path,
                status,
                code = error.code.as_str(),
                seconds,
                "request failed"
            )
        }
        None => tracing::debug!(request_id, path, status, seconds, "request"),
    }
    Ok(response)
}
