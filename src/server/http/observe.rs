//! Counts, times and logs each request on the events port.

use std::{convert::Infallible, sync::Arc, time::Instant};

use axum::{
    extract::{MatchedPath, Request},
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode};
use prometheus::{Histogram, IntCounter, IntCounterVec};
use tower::{Service, ServiceExt};

use super::{connection::REQUEST_ID, problem};
use crate::{
    model::{ErrorCode, RequestError},
    telemetry::{metrics::Metrics, traces},
};

/// The route label is one of these, so that no path makes a new series.
#[derive(Clone, Copy)]
enum Route {
    Events,
    Records,
    Topics,
    RestProxy,
    Other,
}

/// In the order of [`Route`].
const ROUTE_LABELS: [&str; 5] = ["events", "records", "topics", "rest_proxy", "other"];

impl Route {
    fn of(matched: &str) -> Self {
        match matched {
            path if path.starts_with("/topics") || path.contains("/v3/") || path == "/brokers" => {
                Self::RestProxy
            }
            path if path.ends_with("/events") => Self::Events,
            path if path.ends_with("/records") => Self::Records,
            path if path.starts_with("/v1/") => Self::Topics,
            _ => Self::Other,
        }
    }
}

/// The series that nearly every request counts in are looked up once, and kept by route.
pub struct RequestMetrics {
    requests: IntCounterVec,
    successes: [IntCounter; 5],
    seconds: [Histogram; 5],
}

impl RequestMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let requests = |route, status: StatusCode| {
            metrics
                .requests
                .with_label_values(&[route, status.as_str()])
        };
        // A series that appeared only with its first error would show no rate for that error.
        for route in ROUTE_LABELS {
            for &code in ErrorCode::ALL.iter() {
                requests(route, problem::status(code));
            }
        }
        Self {
            requests: metrics.requests.clone(),
            successes: ROUTE_LABELS.map(|route| requests(route, StatusCode::OK)),
            seconds: ROUTE_LABELS.map(|route| metrics.request_seconds.with_label_values(&[route])),
        }
    }

    fn count(&self, route: Route, status: StatusCode, seconds: f64) {
        let route = route as usize;
        if status == StatusCode::OK {
            self.successes[route].inc();
        } else {
            self.requests
                .with_label_values(&[ROUTE_LABELS[route], status.as_str()])
                .inc();
        }
        self.seconds[route].observe(seconds);
    }
}

/// One request, from its headers to its answer.
pub struct Observation {
    started: Instant,
    route: Route,
    span: Option<traces::Span>,
    /// A copy, since the URI would keep the connection's whole read buffer alive until the answer.
    path: String,
    id: Option<HeaderValue>,
}

impl Observation {
    /// `matched` is the route's path with its placeholders, or empty.
    pub fn start(matched: &str, request: &mut Request) -> Self {
        let method = request.method().clone();
        Self {
            started: Instant::now(),
            route: Route::of(matched),
            span: traces::Span::start_request(&method, matched, request.headers_mut()),
            path: request.uri().path().to_owned(),
            id: request.headers().get(REQUEST_ID).cloned(),
        }
    }

    pub fn finish(self, response: &Response, metrics: &RequestMetrics) {
        let status = response.status();
        let error = response.extensions().get::<RequestError>();
        if let Some(span) = self.span {
            span.end_request(status, error.map(|error| error.code));
        }
        let seconds = self.started.elapsed().as_secs_f64();
        metrics.count(self.route, status, seconds);
        // The query and a refusal's detail can hold keys and values, which stay out of the log.
        let request_id = self.id.as_ref().and_then(|id| id.to_str().ok());
        let path = self.path;
        let status = status.as_u16();
        match error {
            Some(error) => {
                tracing::info!(
                    request_id,
                    path,
                    status,
                    code = error.code.as_str(),
                    caller = error.caller.as_deref(),
                    seconds,
                    "request failed"
                )
            }
            None => tracing::debug!(request_id, path, status, seconds, "request"),
        }
    }
}

pub async fn observe(
    metrics: Arc<RequestMetrics>,
    mut request: Request,
    refusal: Option<RequestError>,
    next: impl Service<Request, Response: IntoResponse, Error = Infallible>,
) -> Result<Response, Infallible> {
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let observation = Observation::start(
        matched.as_ref().map_or("", MatchedPath::as_str),
        &mut request,
    );
    let response = match refusal {
        Some(error) => error.into_response(),
        None => next.oneshot(request).await?.into_response(),
    };
    observation.finish(&response, &metrics);
    Ok(response)
}
