//! The admin port: probes and metrics for anyone, and skew and status, which show keys, for admins.

use axum::{
    Json, Router,
    extract::{Request, State},
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderMap, StatusCode, header, request::Parts};
use serde_json::{Value, json};

use super::{
    Shared,
    access::{Access, Params},
    publish::{Options, Write},
    topics, write,
};
use crate::{formats::Form, model::RequestError, skew};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

pub fn router(gateway: Shared) -> Router {
    let asset = |media_type: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, media_type)], text))
    };
    let routes = Router::new()
        .route("/healthz", get(async || "live\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/", get(page))
        .route(
            "/status.js",
            asset("text/javascript", include_str!("status/status.js")),
        )
        .route(
            "/status.css",
            asset("text/css", include_str!("status/status.css")),
        )
        .route("/v1/status", get(status))
        .route("/v1/topics/{topic}/skew", get(skew))
        .route("/v1/topics/{topic}/route", post(route));
    super::with_problems(routes).with_state(gateway)
}

async fn ready(State(gateway): State<Shared>) -> (StatusCode, String) {
    gateway
        .unready()
        .map_or((StatusCode::OK, "ready\n".into()), |why| {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"))
        })
}

async fn metrics(State(gateway): State<Shared>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)],
        gateway.render_metrics(),
    )
}

async fn page(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, RequestError> {
    Access::admin(&gateway.current.load_full(), &headers).await?;
    Ok((
        [(header::CONTENT_SECURITY_POLICY, POLICY)],
        Html(include_str!("status/index.html")),
    ))
}

async fn skew(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    headers: HeaderMap,
) -> Result<Json<skew::Report>, RequestError> {
    let snapshot = gateway.current.load_full();
    Access::admin(&snapshot, &headers).await?;
    Ok(Json(
        Access(None)
            .topic(&snapshot, &topic)?
            .skew(gateway.second()),
    ))
}

async fn route(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    request: Request,
) -> Result<Response, RequestError> {
    Access::admin(&gateway.current.load_full(), request.headers()).await?;
    let options = |parts: &Parts| {
        Ok(Options {
            is_dry_run: true,
            ..write::options(Form::Events, parts)?
        })
    };
    Write {
        gateway: &gateway,
        topic: &topic,
        options,
        render: |results| results.answer(),
        as_admin: true,
    }
    .run(request)
    .await
}

async fn status(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Json<Value>, RequestError> {
    let snapshot = gateway.current.load_full();
    Access::admin(&snapshot, &headers).await?;
    let (observer, budget) = (&gateway.ingest.observer, &gateway.ingest.budget);
    let cluster = observer.state.lock().clone();
    let last_error = observer
        .connection
        .load()
        .health
        .last_error()
        .map(|(at, error)| json!({"at": at.to_string(), "error": error}));
    let topics = snapshot.topics.values().map(|served| {
        let mut topic = json!(topics::Topic::from(served));
        topic["queued_bytes"] = served.topic().account.held().into();
        topic["once"] = json!(served.once.as_ref().map(|once| once.status()));
        topic["skew"] = json!(served.skew(gateway.second()));
        topic
    });
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "unready": gateway.unready(),
        "reload_error": *gateway.reload_error.lock(),
        "kafka": {"up": cluster.is_up, "brokers": cluster.brokers, "last_error": last_error},
        "memory": {"used": budget.used(), "limit": budget.limit()},
        "topics": topics.collect::<Value>(),
    })))
}
