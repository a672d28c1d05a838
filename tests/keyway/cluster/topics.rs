//! The configuration against what the cluster has.

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::json;

use crate::support::{
    assert_contains, cluster::Cluster, eventually, gateway::Gateway, keyway, succeed,
};

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_partition_that_kafka_lacks_is_refused_at_start_and_at_reload() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(3).await;
    let other = cluster.topic(3).await;
    let pinned = |topic: &str, partition| {
        format!("\n  {topic}: {{routing: {{policy: pinned, partition: {partition}}}}}")
    };
    let mut gateway = Gateway::new(
        Some(&cluster.listener(0)),
        &format!("topics:{}", pinned(&topic, 3)),
    );
    gateway.spawn();
    assert_eq!(gateway.exit_code().await, Some(2));
    assert_contains(
        &gateway.log(),
        &format!(
            "keyway.yaml:5: topics.{topic}.routing.partition: this needs partition 3, but in Kafka the topic has 3"
        ),
    );
    assert_eq!(
        keyway(
            &format!("check --config {}", gateway.path("keyway.yaml").display()),
            &[]
        )
        .code,
        1
    );

    gateway.configure(&format!("topics:{}", pinned(&topic, 2)));
    gateway.start().await;
    gateway
        .reloads("failure", || {
            gateway.configure(&format!(
                "topics:{}{}",
                pinned(&topic, 2),
                pinned(&other, 3)
            ))
        })
        .await;
    assert_contains(&gateway.log(), &format!("keyway.yaml:6: topics.{other}"));
    assert!(!gateway.admin("/metrics").await.text.contains(&other));
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn growth_moves_no_key_and_shows_as_drift() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(12).await;
    let gateway = cluster
        .gateway(&format!("topics: {{{topic}: {{partitions: 12}}}}"))
        .await;
    cluster.grow(&topic, 16).await;
    eventually("the drift shows", async || {
        gateway.metric("keyway_partition_count_drift").await == 4.0
    })
    .await;
    assert_eq!(
        gateway
            .post(&format!("{topic}/events?key=order-1"), "x")
            .await
            .each("partition"),
        json!([10])
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_missing_or_denied_topic_says_why_and_heals_while_others_are_served() {
    let cluster = Cluster::shared().await;
    let good = cluster.topic(1).await;
    let fickle = Cluster::fresh_name();
    let gateway = cluster
        .gateway(&format!(
            "topics: {{{good}: {{partitions: 1}}, {fickle}: {{partitions: 1}}}}"
        ))
        .await;
    let post = async |topic: &str| gateway.post(&format!("{topic}/events?key=k"), "x").await;
    post(&fickle)
        .await
        .refused(503, "topic_unavailable", "does not exist in Kafka");
    post(&good).await.ok();
    cluster
        .create(NewTopic::new(&fickle, 1, TopicReplication::Fixed(3)))
        .await;
    eventually("the topic heals", async || {
        post(&fickle).await.status == 200
    })
    .await;

    succeed(&mut cluster.tool(
        "AclCommand",
        &format!("--add --allow-principal User:ANONYMOUS --operation Describe --topic {fickle}"),
    ));
    eventually("the right is missed", async || {
        post(&fickle).await.text.contains("lacks the Write right")
    })
    .await;
    post(&good).await.ok();
    assert_contains(
        &keyway(
            &format!("check --config {}", gateway.path("keyway.yaml").display()),
            &[],
        )
        .err,
        "lacks the Write right",
    );
    succeed(&mut cluster.tool("AclCommand", &format!("--remove --force --topic {fickle}")));
    eventually("the topic heals again", async || {
        post(&fickle).await.status == 200
    })
    .await;
    gateway.finish().await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn what_the_broker_would_refuse_is_refused_first() {
    let cluster = Cluster::shared().await;
    let topic = Cluster::fresh_name();
    cluster
        .create(
            NewTopic::new(&topic, 1, TopicReplication::Fixed(3))
                .set("cleanup.policy", "compact")
                .set("max.message.bytes", "5000"),
        )
        .await;
    let gateway = cluster
        .gateway(&format!(
            "topics: {{{topic}: {{routing: {{policy: pinned, partition: 0}}}}}}"
        ))
        .await;
    let post = async |records| {
        gateway
            .post(&format!("{topic}/records"), json!({"records": records}))
            .await
    };
    let sized = |size| json!({"key": "k", "value_text": "x".repeat(size)});
    post(json!([sized(1), sized(5000), sized(1)]))
        .await
        .refused(
            413,
            "event_too_large",
            "event 1: it has 5001 bytes, 5102 with Kafka's framing, over max.message.bytes of 5000",
        );
    post(json!([{"value": 1}]))
        .await
        .refused(422, "missing_key", "compacted");
    post(json!([{"key": "k", "value": 1, "timestamp": i64::MAX}]))
        .await
        .refused(422, "invalid_timestamp", "message.timestamp.after.max.ms");
    assert_eq!(cluster.read(&topic).len(), 0);
    post(json!([vec![sized(4898); 3], vec![sized(10); 500]].concat()))
        .await
        .ok();
    assert_eq!(
        gateway.metric("keyway_producer_replacements_total").await,
        0.0
    );
}
