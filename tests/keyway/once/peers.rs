//! What one replica makes of another's answers, and how it hands over.

use std::time::Duration;

use rdkafka::{
    TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::support::{
    assert_contains,
    cluster::Cluster,
    eventually, free_port,
    gateway::{Gateway, Reply},
};

fn peers(secret: &str) -> String {
    format!(
        "peers: {{listen: 127.0.0.1:{}, secret: {secret}}}",
        free_port()
    )
}

/// Two replicas with one partition each.
async fn pair(cluster: &Cluster, topic: &str, settings: [String; 2]) -> [Gateway; 2] {
    let topics = format!("topics: {{{topic}: {{partitions: 2, delivery: exactly_once}}}}");
    let first = cluster.gateway(&format!("{}\n{topics}", settings[0])).await;
    let second = cluster.gateway(&format!("{}\n{topics}", settings[1])).await;
    for replica in [&first, &second] {
        eventually("each owns one partition", async || {
            replica.metric("keyway_owned_partitions").await == 1.0
        })
        .await;
    }
    [first, second]
}

/// The keys land on both partitions.
async fn send_to_both(gateway: &Gateway, topic: &str) -> Reply {
    let records: Vec<_> = (0..8)
        .map(|key| json!({"key": key, "id": "1", "value": 1}))
        .collect();
    gateway
        .post(&format!("{topic}/records"), json!({"records": records}))
        .await
}

async fn start_upload(gateway: &Gateway, topic: &str, bytes: usize) -> TcpStream {
    let before = gateway.metric("keyway_queued_bytes").await;
    let mut upload = TcpStream::connect(("127.0.0.1", gateway.port))
        .await
        .unwrap();
    let head = format!(
        "POST /v1/topics/{topic}/events?key=k HTTP/1.1\r\nhost: x\r\ncontent-length: {bytes}\r\n\r\n"
    );
    upload.write_all(head.as_bytes()).await.unwrap();
    eventually("the upload is admitted", async || {
        gateway.metric("keyway_queued_bytes").await > before
    })
    .await;
    upload
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_owner_that_is_out_of_memory_makes_the_answer_a_429() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(2).await;
    let small = format!(
        "limits: {{body: 1MiB, memory: 2MiB}}\n{}",
        peers("sixteen-characters")
    );
    let [entrance, owner] = pair(&cluster, &topic, [peers("sixteen-characters"), small]).await;
    let _upload = start_upload(&owner, &topic, 1 << 20).await;
    let reply = send_to_both(&entrance, &topic).await;
    assert_eq!(
        (reply.status, &reply.json["code"]),
        (429, &json!("overloaded")),
        "{}",
        reply.text
    );
    assert!(!reply.text.contains("unknown"), "{}", reply.text);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_rejection_without_the_secret_does_not_prove_that_nothing_was_written() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(2).await;
    let impatient = format!("request_timeout: 1s\n{}", peers("sixteen-characters"));
    let [entrance, _owner] = pair(
        &cluster,
        &topic,
        [impatient, peers("another-sixteen-characters")],
    )
    .await;
    let reply = send_to_both(&entrance, &topic).await;
    assert_eq!(reply.status, 503);
    assert!(
        reply.text.contains("unknown") && !reply.text.contains("not_written"),
        "{}",
        reply.text
    );
    assert_contains(&entrance.log(), "peers.secret");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn replicas_without_peers_name_the_setting() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(2).await;
    let [first, _second] = pair(
        &cluster,
        &topic,
        ["request_timeout: 1s".into(), String::new()],
    )
    .await;
    assert_contains(
        &send_to_both(&first, &topic).await.text,
        "replicas need `peers`",
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_owner_hands_over_even_if_a_slow_upload_outlasts_its_stop() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let settings = format!(
        "request_timeout: 1s\nshutdown_delay: 0s\ntopics: {{{topic}: {{partitions: 1, delivery: exactly_once}}}}"
    );
    let mut gateway = cluster.gateway(&settings).await;
    eventually("it owns the partition", async || {
        gateway.metric("keyway_owned_partitions").await == 1.0
    })
    .await;
    let _upload = start_upload(&gateway, &topic, 9).await;
    assert_eq!(gateway.stop("TERM").await, Some(0));

    let consumer: BaseConsumer = cluster
        .settings()
        .set("group.id", format!("keyway.{topic}"))
        .create()
        .unwrap();
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition(&topic, 0);
    let committed = consumer
        .committed_offsets(partitions, Duration::from_secs(20))
        .unwrap();
    assert!(
        committed.elements()[0].metadata().ends_with(" 0.0.0.0:0"),
        "the owner did not say that it has stopped"
    );
}
