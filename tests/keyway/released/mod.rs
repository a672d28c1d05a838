//! What commit 398c765 stores and speaks. Every value here was taken from that build, and none may ever change:
//! users' topics, groups, files and dashboards hold them.

mod stored;

use rdkafka::{
    Message, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    message::Headers,
};
use serde_json::json;

use crate::support::{
    assert_contains,
    cluster::Cluster,
    eventually, free_port,
    gateway::{Gateway, Reply},
    keyway,
};

/// Each record's `keyway-once` header, with `NOW` in place of the time of writing.
fn once_headers(cluster: &Cluster, topic: &str) -> Vec<String> {
    let time = regex::Regex::new(r";t=\d{10}\b").unwrap();
    let mut headers = Vec::new();
    for record in cluster.read(topic) {
        let header = record
            .headers()
            .unwrap()
            .iter()
            .find(|header| header.key == "keyway-once")
            .unwrap();
        let text = str::from_utf8(header.value.unwrap()).unwrap();
        headers.push(time.replace(text, ";t=NOW").into_owned());
    }
    headers
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn every_source_of_an_id_gives_the_released_header() {
    let cluster = Cluster::shared().await;
    let plain = cluster.topic(1).await;
    let changes = cluster.topic(1).await;
    let ordered = cluster.topic(1).await;
    let gateway = cluster
        .gateway(&format!(
            r#"topics:
  {plain}: {{partitions: 1, key: "{{/k}}", delivery: exactly_once, id: "{{/id}}"}}
  {changes}: {{partitions: 1, format: canal, cdc: {{tombstones: true}}, delivery: exactly_once, id: "{{/id}}"}}
  {ordered}: {{partitions: 1, key: "{{/k}}", order_by: {{field: /at, wait: 100ms, unknown_key: accept}}}}"#
        ))
        .await;
    let cloud_event = r#"{"specversion":"1.0","id":"1","source":"/s","type":"t","data":{"k":"a"}}"#;
    let key_change = r#"{"id":7,"database":"d","table":"t","type":"UPDATE","pkNames":["n"],"data":[{"n":"2"}],"old":[{"n":"1"}]}"#;
    let json = ("content-type", "application/json");
    for (topic, route, header, body) in [
        (&plain, "events", json, r#"{"k":"a","id":1}"#),
        (
            &plain,
            "records",
            json,
            r#"{"records":[{"id":"r","value":{"k":"a"}}]}"#,
        ),
        (
            &plain,
            "events",
            ("content-type", "application/cloudevents+json"),
            cloud_event,
        ),
        (
            &plain,
            "events",
            ("idempotency-key", "\"x\""),
            r#"[{"k":"a"},{"k":"b"}]"#,
        ),
        (&changes, "events", json, key_change),
        (&ordered, "events", json, r#"{"k":"a","at":-1.5}"#),
        (
            &ordered,
            "events",
            json,
            r#"{"k":"a","at":"2026-01-01T00:00:00.25Z"}"#,
        ),
    ] {
        let request = gateway
            .request(&format!("{topic}/{route}"), body)
            .header(header.0, header.1);
        Reply::of(request).await.ok();
    }
    let headers = [&plain, &changes, &ordered]
        .map(|topic| once_headers(&cluster, topic))
        .concat();
    assert_eq!(
        headers,
        include_str!("once-headers.txt").lines().collect::<Vec<_>>()
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_owner_commits_the_windows_start_and_its_address() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let address = format!("127.0.0.1:{}", free_port());
    let peers = format!("peers: {{listen: {address}, secret: sixteen-characters}}");
    let settings =
        format!("{peers}\ntopics: {{{topic}: {{partitions: 1, delivery: exactly_once}}}}");
    let _gateway = cluster.gateway(&settings).await;

    let consumer: BaseConsumer = cluster
        .settings()
        .set("group.id", format!("keyway.{topic}"))
        .create()
        .unwrap();
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition(&topic, 0);
    eventually("the offset metadata is committed", async || {
        let committed =
            consumer.committed_offsets(partitions.clone(), std::time::Duration::from_secs(5));
        committed.is_ok_and(|list| list.elements()[0].metadata() == format!("1 0 {address}"))
    })
    .await;
}

#[test]
fn every_routing_has_its_released_fingerprint() {
    let files = [
        ("k.yaml", include_str!("routings.yaml")),
        ("keys.csv", "m-9,4\n007,5\n"),
    ];
    let ran = keyway("check --offline --config k.yaml", &files);
    assert_eq!(ran.code, 0, "{}", ran.err);
    for line in include_str!("fingerprints.txt").lines() {
        assert_contains(&ran.out, line);
    }
}

#[tokio::test]
async fn every_released_metric_keeps_its_name_type_and_labels() {
    let rules = "routing: {policy: rules, rules: [{when: {key: {prefix: a}}, partition: 0}]}";
    let gateway = Gateway::dev(&format!(
        "topics: {{t: {{partitions: 1, delivery: exactly_once, {rules}}}}}"
    ))
    .await;
    gateway
        .post(
            "t/records",
            json!({"records": [{"key": "a", "id": "1", "value": 1}]}),
        )
        .await
        .ok();
    let text = gateway.admin("/metrics").await.text;
    let values = regex::Regex::new(r#"="[^"]*"| \S+$"#).unwrap();
    let mut served = Vec::new();
    for line in text.lines() {
        served.push(if line.starts_with('#') {
            line.into()
        } else {
            values.replace_all(line, "")
        });
    }
    for line in include_str!("metrics.txt").lines() {
        assert!(served.contains(&line.into()), "{line} is gone");
    }
}
