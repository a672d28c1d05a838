//! The admin port: probes and metrics for anyone, and skew and status, which show keys, for admins.

use axum::{
    Json, Router,
    extract::{Request, State},
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderMap, StatusCode, header};
use serde_json::{Value, json};

use super::{Shared, admin_fleet, answer, params::Params, topics, write};
use crate::{
    cluster::FENCE_WARNING,
    formats::Form,
    model::RequestError,
    producer::core::TopicStatus,
    publish::{Access, Options},
    topics::ServedTopic,
};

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
        .route("/v1/topics/{topic}/skew", get(admin_fleet::skew))
        .route("/v1/topics/{topic}/move", get(admin_fleet::move_status))
        .route("/v1/fleet", get(admin_fleet::replicas))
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
        gateway.render_metrics().await,
    )
}

async fn page(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, RequestError> {
    Access::admin(&gateway.snapshot(), &headers).await?;
    Ok((
        [(header::CONTENT_SECURITY_POLICY, POLICY)],
        Html(include_str!("status/index.html")),
    ))
}

async fn route(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    request: Request,
) -> Result<Response, RequestError> {
    Access::admin(&gateway.snapshot(), request.headers()).await?;
    let options = write::options(Form::Events, &request).map(|options| Options {
        is_dry_run: true,
        ..options
    });
    Ok(answer::native(
        write::publish(&gateway, &topic, request, options, true).await?,
    ))
}

async fn status(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Json<Value>, RequestError> {
    let snapshot = gateway.snapshot();
    Access::admin(&snapshot, &headers).await?;
    let registry = &gateway.registry;
    let cluster = registry.metadata.cluster();
    let last_error = registry.metadata.client().health().last_error();
    let fleet = gateway.fleet.as_ref();
    let mut topics = Vec::new();
    for (served, status) in snapshot
        .topics
        .values()
        .zip(gateway.topic_statuses(&snapshot).await)
    {
        let mut topic = json!(topics::Topic::new(&snapshot, served));
        topic["queued_bytes"] = served.topic().queued_bytes().into();
        topic["once"] = owner_status(&gateway, served, &status).into();
        let name = served.topic().name();
        let others = fleet
            .map(|fleet| fleet.other_replicas_loads(name))
            .unwrap_or_default();
        topic["skew"] = json!(snapshot.in_force(served).skew(gateway.second(), &others));
        topic["move"] = json!(fleet.and_then(|fleet| fleet.move_status(name)));
        topic["errors"] = json!(gateway.metrics.errors(name));
        topics.push(topic);
    }
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "unready": gateway.unready(),
        "reload_error": gateway.reload_error(),
        "kafka": {
            "up": cluster.is_up,
            "brokers": cluster.brokers,
            "last_error": last_error.map(|(at, error)| json!({"at": at.to_string(), "error": error})),
        },
        "memory": {"used": registry.budget.used(), "limit": registry.budget.limit()},
        "fleet": fleet.map(|fleet| fleet.status()),
        "topics": topics,
    })))
}

fn owner_status(gateway: &Shared, served: &ServedTopic, status: &TopicStatus) -> Option<Value> {
    let owned = served.owned()?;
    let labels = [served.topic().name()];
    let unfenced = gateway
        .registry
        .owners
        .is_unfenced()
        .then(|| FENCE_WARNING.to_owned());
    Some(json!({
        "owned_partitions": status.assigned_partitions,
        "duplicates": gateway.metrics.duplicates.with_label_values(&labels).get(),
        "held_events": status.held_events,
        "late_events": gateway.metrics.late_events.with_label_values(&labels).get(),
        "window_bytes": status.window_bytes,
        "window_memory": served.owner_settings()?.window_memory,
        "last_rebuild_seconds": owned.last_rebuild().as_secs_f64(),
        "error": owned.error().or(unfenced),
    }))
}
