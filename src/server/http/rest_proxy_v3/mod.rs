//! The produce routes of REST Proxy v3, and the cluster lookup that its clients begin with.

mod chunks;
mod report;
mod stream;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Shared, answer, events,
    params::{self, Params},
    problem,
    rest_proxy::Failure,
};
use crate::{
    formats::{
        Form,
        rest_proxy_v3::{self, Layout},
    },
    model::{ErrorCode, RequestError, quote, reject},
    write::{Access, Options},
};

const MEDIA_TYPE: &str = "application/json";
/// For a broker that does not name its cluster.
const UNNAMED_CLUSTER: &str = "keyway";

/// The cluster's id is only repeated in reports, as REST Proxy does.
#[derive(Deserialize)]
struct Place {
    cluster: String,
    topic: String,
}

pub fn routes() -> Router<Shared> {
    let v3 = Router::new()
        .route("/v3/clusters", get(list_clusters))
        .route("/v3/clusters/{cluster}", get(describe_cluster))
        .route(
            "/v3/clusters/{cluster}/topics/{topic}/records",
            post(stream::produce),
        )
        .route(
            "/v3/clusters/{cluster}/topics/{topic}/records:batch",
            post(produce_batch),
        );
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
        form: Form::RestProxyV3(Layout::Batch),
        key: None,
        is_dry_run: false,
        stream: Some(Arc::default()),
    });
    let published = match events::publish(&gateway, &place.topic, request, options, false).await {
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
        usize::MAX,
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

async fn list_clusters(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let cluster = cluster(&gateway, &headers).await?;
    let list = json!({
        "kind": "KafkaClusterList",
        "metadata": {"self": format!("{}/v3/clusters", base_url(&gateway, &headers)), "next": null},
        "data": [cluster],
    });
    Ok(problem::json(MEDIA_TYPE, list.to_string()))
}

async fn describe_cluster(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    Ok(problem::json(
        MEDIA_TYPE,
        cluster(&gateway, &headers).await?.to_string(),
    ))
}

fn base_url(gateway: &Shared, headers: &HeaderMap) -> String {
    let scheme = if gateway.snapshot().loaded.tls.is_some() {
        "https"
    } else {
        "http"
    };
    let host = headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok());
    host.map(|host| format!("{scheme}://{host}"))
        .unwrap_or_default()
}

/// Generated clients require every link, though Keyway serves none of their targets.
async fn cluster(gateway: &Shared, headers: &HeaderMap) -> Result<Value, RequestError> {
    Access::of(&gateway.snapshot(), headers).await?;
    let state = gateway.registry.metadata.cluster();
    if !state.was_ever_up {
        reject!(KafkaUnavailable, "Kafka has not answered yet");
    }
    let id = state.id.as_deref().unwrap_or(UNNAMED_CLUSTER);
    let url = format!("{}/v3/clusters/{id}", base_url(gateway, headers));
    let mut cluster = json!({
        "kind": "KafkaCluster",
        "metadata": {"self": url, "resource_name": format!("crn:///kafka={id}")},
        "cluster_id": id,
    });
    for (link, path) in [
        (
            "controller",
            format!("brokers/{}", state.brokers.first().unwrap_or(&0)).as_str(),
        ),
        ("acls", "acls"),
        ("brokers", "brokers"),
        ("broker_configs", "broker-configs"),
        ("consumer_groups", "consumer-groups"),
        ("topics", "topics"),
        (
            "partition_reassignments",
            "topics/-/partitions/-/reassignment",
        ),
    ] {
        cluster[link] = json!({"related": format!("{url}/{path}")});
    }
    Ok(cluster)
}
