//! `exactly_once` and `order_by`.

mod peers;
mod replicas;
mod slow;
pub mod topics;

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::json;

use crate::support::{
    assert_contains,
    cluster::Cluster,
    eventually,
    gateway::{Gateway, Reply},
    keyway,
};

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_id_from_any_source_is_written_once() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(3).await;
    let settings = r#"{partitions: 3, key: "{/k}", delivery: exactly_once, id: "{/id}"}"#;
    let gateway = cluster
        .gateway(&format!("topics: {{{topic}: {settings}}}"))
        .await;
    let events = &format!("{topic}/events");
    let records = &format!("{topic}/records");
    let cloud = r#"{"specversion":"1.0","id":"1","source":"/s","type":"t","data":{"k":"a","v":V}}"#;
    for (route, header, body) in [
        (events, ("accept", "*/*"), r#"{"k":"a","id":1,"v":V}"#),
        (
            records,
            ("accept", "*/*"),
            r#"{"records":[{"id":"r","value":{"k":"a","v":V}}]}"#,
        ),
        (
            events,
            ("content-type", "application/cloudevents+json"),
            cloud,
        ),
        (
            events,
            ("idempotency-key", "\"x\""),
            r#"[{"k":"a"},{"k":"a","v":V}]"#,
        ),
    ] {
        let send = async |value| {
            Reply::of(
                gateway
                    .request(route, body.replace('V', value))
                    .header(header.0, header.1),
            )
            .await
        };
        let first = send("1").await;
        let repeat = send("1").await;
        let other = send("2").await;
        assert_eq!(
            (
                first.status,
                &first.each("duplicate")[0],
                &repeat.each("duplicate")[0]
            ),
            (200, &json!(null), &json!(true)),
            "{}",
            first.text
        );
        assert_eq!(first.each("offset"), repeat.each("offset"));
        assert_eq!(
            (other.status, &other.each("code")[0]),
            (422, &json!("id_conflict"))
        );
    }
    assert_eq!(
        gateway
            .post(events, r#"{"k":"b","id":1}"#)
            .await
            .each("duplicate"),
        json!([null])
    );
    gateway
        .post(events, r#"{"k":"a"}"#)
        .await
        .refused(422, "missing_id", "event 0: no id: /id");
    let forged = json!({"records": [{"id": "f", "value": {"k": "a"}, "headers": [{"name": "keyway-once", "value": "1;t=1"}]}]});
    gateway
        .post(records, forged)
        .await
        .refused(422, "invalid_event", "keyway-once");
    eventually("duplicates are counted", async || {
        gateway.metric("keyway_duplicates_total").await == 5.0
    })
    .await;
    gateway.reloads("success", || gateway.signal("HUP")).await;
    assert_eq!(
        gateway
            .post(events, r#"{"k":"b","id":1}"#)
            .await
            .each("duplicate"),
        json!([true])
    );
    let stored = cluster.values(&topic);
    let cloud_data = r#"{"k":"a","v":1}"#;
    assert_eq!(stored.len(), 6, "{stored:?}");
    assert!(
        stored.iter().all(|value| !value.contains(r#""v":2"#))
            && stored.iter().any(|value| value.contains(cloud_data))
    );
    gateway.finish().await;
}

#[tokio::test]
async fn an_early_event_waits_for_its_predecessor_and_a_full_window_answers_429() {
    let counted = "order_by: {field: /v, contiguous: true, wait: 3s, unknown_key: reject}";
    let gateway = Gateway::dev(&format!("topics: {{t: {{partitions: 1, {counted}}}, small: {{partitions: 1, delivery: exactly_once, window_memory: 80}}}}")).await;
    let send = async |version: u32| gateway.post("t/events?key=k", json!({"v": version})).await;
    send(1).await.ok();
    let (third, second) = tokio::join!(send(3), async {
        eventually("the early event is held", async || {
            gateway.metric("keyway_held_events").await == 1.0
        })
        .await;
        send(2).await
    });
    assert!(second.each("offset")[0].as_i64().unwrap() < third.each("offset")[0].as_i64().unwrap());
    let early = send(5).await;
    assert_eq!(
        (early.status, early.each("status"), early.each("missing")),
        (503, json!(["not_written"]), json!([4]))
    );
    assert_contains(&early.text, "number 4 is missing");
    assert_eq!(send(2).await.each("code"), json!(["late"]));
    gateway
        .post("t/events?key=k", r#"{"v":1.5}"#)
        .await
        .refused(422, "invalid_position", "/v");

    let full = Reply::of(
        gateway
            .request("small/events?key=k", "[1,2,3,4]")
            .header("idempotency-key", "x"),
    )
    .await;
    assert_eq!(
        (full.status, full.each("code")),
        (429, json!([null, null, "window_full", "window_full"]))
    );
    gateway.finish().await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_topic_that_could_erase_the_window_is_refused() {
    let cluster = Cluster::shared().await;
    for (setting, value, named) in [
        ("retention.ms", "60000", "retention.ms"),
        ("retention.bytes", "1000000", "retention.bytes"),
        ("cleanup.policy", "compact", "min.compaction.lag.ms"),
    ] {
        let topic = Cluster::fresh_name();
        cluster
            .create(NewTopic::new(&topic, 1, TopicReplication::Fixed(3)).set(setting, value))
            .await;
        let file = format!(
            "kafka: {{{}}}\ntopics: {{{topic}: {{partitions: 1, delivery: exactly_once}}}}",
            cluster.listener(0)
        );
        let ran = keyway("check --config k.yaml", &[("k.yaml", &file)]);
        assert_eq!(ran.code, 1);
        assert_contains(&ran.err, &format!("set the topic's {named}"));
    }
}
