//! The admin port: probes and metrics for anyone, and skew and status, which show keys, for admins.

use axum::{
    Router,
    extract::{Request, State},
    middleware::from_fn_with_state,
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderMap, StatusCode, header};

use super::{
    Shared, admin_find, admin_fleet, admin_status, answer, browsers, events, params::Params,
};
use crate::{
    formats::Form,
    model::RequestError,
    write::{Access, Options},
};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

pub fn router(gateway: Shared) -> Router {
    let asset = |media_type: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, media_type)], text))
    };
    let routes = Router::new()
        .route("/", get(page))
        .route(
            "/status.js",
            asset("text/javascript", include_str!("status/status.js")),
        )
        .route(
            "/status.css",
            asset("text/css", include_str!("status/status.css")),
        )
        .route("/v1/status", get(admin_status::status))
        .route("/v1/topics/{topic}/skew", get(admin_fleet::skew))
        .route("/v1/topics/{topic}/move", get(admin_fleet::move_status))
        .route("/v1/topics/{topic}/overflow", get(admin_fleet::overflow))
        .route("/v1/topics/{topic}/find", get(admin_find::find))
        .route("/v1/fleet", get(admin_fleet::replicas))
        .route("/v1/topics/{topic}/route", post(route))
        .route_layer(from_fn_with_state(gateway.clone(), browsers::guard_admin))
        .route("/healthz", get(async || "live\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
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
    let access = Access::admin(&gateway.snapshot(), request.headers()).await?;
    let options = events::options(Form::Events, &request).map(|options| Options {
        is_dry_run: true,
        ..options
    });
    Ok(answer::native(
        events::publish(&gateway, &topic, request, options, Some(access)).await?,
    ))
}
