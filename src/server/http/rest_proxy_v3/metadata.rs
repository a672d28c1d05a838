//! The lookups of the cluster and its topics that clients of REST Proxy v3 begin with.

use axum::{extract::State, response::Response};
use http::{HeaderMap, header};
use serde_json::{Value, json};

use super::{MEDIA_TYPE, Place};
use crate::{
    model::{RequestError, reject},
    server::http::{
        Shared,
        params::Params,
        problem,
        rest_proxy::{self, Failure},
    },
    write::Access,
};

/// For a broker that does not name its cluster.
const UNNAMED_CLUSTER: &str = "keyway";

pub async fn list_clusters(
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

pub async fn describe_cluster(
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

/// Generated clients require every link, though Keyway serves few of their targets.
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

pub async fn list_topics(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let cluster = cluster(&gateway, &headers).await?;
    let access = Access::of(&gateway.snapshot(), &headers).await?;
    let mut topics = Vec::new();
    for name in gateway
        .servable_names()
        .await
        .iter()
        .filter(|name| access.may_use(name))
    {
        let (partitions, replicas) = gateway.shape_of(name);
        topics.push(topic(&cluster, name, partitions, replicas));
    }
    let list = json!({
        "kind": "KafkaTopicList",
        "metadata": {"self": cluster["topics"]["related"], "next": null},
        "data": topics,
    });
    Ok(problem::json(MEDIA_TYPE, list.to_string()))
}

pub async fn describe_topic(
    State(gateway): State<Shared>,
    place: Result<Params<Place>, RequestError>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let name = place?.0.topic;
    rest_proxy::describe(&gateway, &name, &headers).await?;
    let (partitions, replicas) = gateway.shape_of(&name);
    let topic = topic(
        &cluster(&gateway, &headers).await?,
        &name,
        partitions,
        replicas,
    );
    Ok(problem::json(MEDIA_TYPE, topic.to_string()))
}

fn topic(cluster: &Value, name: &str, partitions: usize, replicas: usize) -> Value {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let url = format!("{}/{name}", text(&cluster["topics"]["related"]));
    json!({
        "kind": "KafkaTopic",
        "metadata": {"self": url, "resource_name": format!("{}/topic={name}", text(&cluster["metadata"]["resource_name"]))},
        "cluster_id": cluster["cluster_id"],
        "topic_name": name,
        "is_internal": false,
        "replication_factor": replicas,
        "partitions_count": partitions,
        "partitions": {"related": format!("{url}/partitions")},
        "configs": {"related": format!("{url}/configs")},
        "partition_reassignments": {"related": format!("{url}/partitions/-/reassignment")},
        "authorized_operations": [],
    })
}
