//! Routes, answers and listeners; the only user of axum.

mod activity;
mod admin;
mod admin_find;
mod admin_fleet;
mod admin_status;
mod answer;
mod body;
mod browsers;
mod connection;
pub mod dev_registry;
mod events;
mod gathered;
mod handshake;
mod observe;
pub mod openapi;
mod params;
mod peers;
pub mod problem;
pub mod redrive;
mod rest_proxy;
mod rest_proxy_v3;
mod schemas;
pub mod server;
mod shortcut;
mod topics;

use std::{any::Any, sync::Arc};

use axum::{
    Router,
    response::{IntoResponse, Response},
    routing::Route,
};
use http::{HeaderValue, Method, header};
use tower::{Layer, layer::layer_fn, service_fn};
use tower_http::{
    catch_panic::CatchPanicLayer,
    cors::{AllowHeaders, CorsLayer},
};
use utoipa_axum::{router::OpenApiRouter, routes};
use utoipa_swagger_ui::SwaggerUi;

use crate::{
    model::{ErrorCode, RequestError},
    server::gateway::Gateway,
};

type Shared = Arc<Gateway>;

/// Each route with its entry in the API document.
fn documented() -> OpenApiRouter<Shared> {
    OpenApiRouter::with_openapi(openapi::base())
        .routes(routes!(events::send_events))
        .routes(routes!(events::send_records))
        .routes(routes!(topics::list_topics))
        .routes(routes!(topics::get_topic))
}

fn router(gateway: Shared, metrics: Arc<observe::RequestMetrics>) -> Router {
    let document = openapi::render(openapi::Version::Latest);
    let page = utoipa_swagger_ui::Config::from("../openapi.json").validator_url("none");
    let routes = Router::from(documented())
        .route(
            "/v1/topics/{topic}/events",
            axum::routing::options(handshake::answer),
        )
        .route(
            "/v1/topics/{topic}/redrive",
            axum::routing::post(redrive::redrive),
        )
        .merge(rest_proxy::routes())
        .merge(rest_proxy_v3::routes())
        .route(
            "/openapi.json",
            axum::routing::get(async || ([(header::CONTENT_TYPE, "application/json")], document)),
        )
        .merge(SwaggerUi::new("/docs").config(page));

    // Requests are counted and panics caught in one layer, since axum clones and boxes each layer for every request.
    let shared = gateway.clone();
    let routes = with_fallbacks(routes).layer(layer_fn(move |route: Route| {
        let route = CatchPanicLayer::custom(answer_panic).layer(route);
        let metrics = metrics.clone();
        let gateway = shared.clone();
        service_fn(move |request| {
            let refusal = browsers::check_origin(&gateway, &request, false).err();
            observe::observe(metrics.clone(), request, refusal, route.clone())
        })
    }));
    let origins: Vec<HeaderValue> = gateway
        .snapshot()
        .loaded
        .config
        .cors_origins
        .iter()
        .filter_map(|origin| origin.parse().ok())
        .collect();
    if origins.is_empty() {
        return routes.with_state(gateway);
    }
    let cors = CorsLayer::new()
        .allow_origin(origins)
        .allow_methods([Method::GET, Method::POST]);
    let cors = cors
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::RETRY_AFTER, connection::REQUEST_ID]);
    let handshake = axum::middleware::from_fn_with_state(gateway.clone(), handshake::before_cors);
    routes.layer(cors).layer(handshake).with_state(gateway)
}

/// Makes problems of the answers that axum would give by itself.
fn with_problems(routes: Router<Shared>) -> Router<Shared> {
    with_fallbacks(routes).layer(CatchPanicLayer::custom(answer_panic))
}

fn with_fallbacks(routes: Router<Shared>) -> Router<Shared> {
    routes
        .fallback(async || {
            RequestError::new(
                ErrorCode::NotFound,
                "there is no such route; /docs on the events port lists them",
            )
        })
        .method_not_allowed_fallback(async || RequestError::of(ErrorCode::MethodNotAllowed))
}

fn answer_panic(_: Box<dyn Any + Send>) -> Response {
    RequestError::of(ErrorCode::Internal).into_response()
}
