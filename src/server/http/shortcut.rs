//! Takes the usual write to its handler without the router, which clones, boxes and fills maps for every request.
//!
//! The router has the same routes, and serves whatever is unusual about a request.

use std::panic::AssertUnwindSafe;

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use http::{Method, header};

use super::{
    Shared, answer_panic, events,
    observe::{Observation, RequestMetrics},
};
use crate::formats::Form;

pub struct Write {
    route: &'static str,
    form: Form,
    topic: String,
}

impl Write {
    pub fn of(request: &Request) -> Option<Self> {
        // A browser's request has to pass the check of its origin, and the CORS layer.
        if request.method() != Method::POST || request.headers().contains_key(header::ORIGIN) {
            return None;
        }
        let path = request.uri().path().strip_prefix("/v1/topics/")?;
        let (topic, route, form) = match path.split_once('/')? {
            (topic, "events") => (topic, "/v1/topics/{topic}/events", Form::Events),
            (topic, "records") => (topic, "/v1/topics/{topic}/records", Form::Records),
            _ => return None,
        };
        let needs_router = topic.is_empty() || topic.contains('%');
        (!needs_router).then(|| Self {
            route,
            form,
            topic: topic.to_owned(),
        })
    }

    pub async fn answer(
        self,
        mut request: Request,
        gateway: &Shared,
        metrics: &RequestMetrics,
    ) -> Response {
        let observation = Observation::start(self.route, &mut request);
        let sent = AssertUnwindSafe(events::send(gateway, &self.topic, self.form, request));
        let response = match sent.catch_unwind().await {
            Ok(result) => result.into_response(),
            Err(panic) => answer_panic(panic),
        };
        observation.finish(&response, metrics);
        response
    }
}
