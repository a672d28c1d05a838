//! Whatever a request makes the gateway hold is counted or bounded. `scripts/bench scale` measures the same inputs.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::{
    schemas::Registry,
    support::{
        assert_contains,
        cluster::Cluster,
        eventually,
        gateway::{Gateway, Reply},
    },
};

#[tokio::test]
async fn an_event_of_too_many_values_is_refused_before_a_tree_is_built() {
    let (registry, _host) = Registry::alone().await;
    registry
        .register("json-value", "JSON", json!({"type": "object"}))
        .await;
    registry
        .register(
            "proto-value",
            "PROTOBUF",
            "syntax = 'proto3'; message M { repeated M m = 1; }",
        )
        .await;
    let checked = "{routing: {policy: pinned, partition: 0}, schema: {value: {}}}";
    let gateway = Gateway::dev(&format!(
        "schema_registry: {{url: '{}'}}\nlimits: {{memory: 16MiB, body: 1MiB}}\ntopics: {{json: {checked}, proto: {checked}, t: {{partitions: 1}}}}",
        registry.url
    ))
    .await;
    let event = format!(r#"{{"m":[{}{{}}]}}"#, "{},".repeat(100_000));
    for topic in ["json", "proto"] {
        gateway
            .post(&format!("{topic}/events"), &event)
            .await
            .refused(413, "event_too_large", "limits.memory");
    }
    let members: String = (0..20_000)
        .map(|number| format!(r#""a{number}":1,"#))
        .collect();
    let request = gateway.request("t/events?key=k", format!(r#"{{{members}"id":"1"}}"#));
    let reply = Reply::of(request.header("content-type", "application/cloudevents+json")).await;
    reply.refused(422, "invalid_event", "limit of 16,384 members");
    gateway.finish().await;
}

#[tokio::test]
async fn quiet_streams_hold_no_memory_of_their_earlier_records() {
    let gateway = Gateway::dev(
        "limits: {memory: 16MiB, body: 1MiB}\ntopics: {t: {partitions: 1, keyless: round_robin}}",
    )
    .await;
    let record = json!({"value": {"type": "STRING", "data": "x".repeat(400_000)}}).to_string();
    let mut streams = Vec::new();
    for count in 1..=24 {
        let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", gateway.port))
            .await
            .unwrap();
        let head = "POST /v3/clusters/c/topics/t/records HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n";
        stream
            .write_all(format!("{head}{:x}\r\n{record}\r\n", record.len()).as_bytes())
            .await
            .unwrap();
        streams.push(stream);
        let is_written = async || gateway.metric("keyway_events_total").await == f64::from(count);
        eventually("the stream's record is written", is_written).await;
    }
    streams[0].write_all(b"5\r\n{\"val\r\n").await.unwrap();
    eventually("the topic is charged for half a record", async || {
        gateway.metric("keyway_queued_bytes").await > 0.0
    })
    .await;
}

#[tokio::test]
async fn made_up_topic_names_do_not_each_reach_the_registry() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let (registry, _host) = Registry::alone().await;
    let url = crate::support::forwarding_server(registry.url.clone(), move || {
        counted.fetch_add(1, SeqCst)
    });
    let gateway = Gateway::dev(&format!("schema_registry: {{url: '{url}'}}\ntopics: {{'t-*': {{partitions: 1, create: {{}}, schema: {{value: {{}}}}}}}}")).await;
    for number in 0..300 {
        gateway
            .post(&format!("t-{number}/events?key=k"), "1")
            .await
            .refused(503, "schema_unavailable", "no such subject");
    }
    assert!(calls.load(SeqCst) < 150, "{calls:?}");
    registry.register("t-new-value", "AVRO", r#""int""#).await;
    eventually("a new subject is found", async || {
        gateway.post("t-new/events?key=k", "1").await.status == 200
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn topics_that_cannot_all_be_created_leave_none_behind() {
    let cluster = Cluster::shared().await;
    let prefix = Cluster::fresh_name();
    let dead = cluster.topic(1).await;
    let gateway = cluster
        .gateway(&format!(
            "topics: {{in-{prefix}: {{destination: '{prefix}.{{/to}}', key: '{{/to}}', on_invalid: {{dead_letter: {dead}}}}}, '{prefix}.*': {{partitions: 1, create: {{}}, max_topics: 3}}}}"
        ))
        .await;
    let route = format!("in-{prefix}/events");
    let events =
        |names: &[&str]| json!(Vec::from_iter(names.iter().map(|name| json!({"to": name}))));
    gateway
        .post(&route, events(&["a", "b", "c", "d"]))
        .await
        .refused(429, "too_many_topics", "max_topics");
    gateway.post(&route, events(&["e", "f.g"])).await.ok();

    // Kafka takes `.` and `_` for one character.
    assert_eq!(
        gateway.post(&route, events(&["f_g"])).await.each("status"),
        json!(["skipped"])
    );
    gateway
        .post(&format!("{prefix}.f_g/events?key=k"), "1")
        .await
        .refused(422, "unroutable", &format!("`{prefix}.f_g`"));
}

#[tokio::test]
async fn the_series_of_a_renamed_rule_go() {
    let file = |name: &str| {
        format!(
            "topics: {{t: {{partitions: 2, routing: {{policy: rules, rules: [{{name: {name}, when: {{key: {{equals: a}}}}, partition: 1}}]}}}}}}"
        )
    };
    let gateway = Gateway::dev(&file("before")).await;
    gateway
        .reloads("success", || gateway.configure(&file("after")))
        .await;
    let metrics = gateway.admin("/metrics").await.text;
    assert_contains(&metrics, "rule=\"after\"");
    assert!(!metrics.contains("rule=\"before\""));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn topics_share_one_copy_of_a_large_table_in_the_fleet_topic() {
    let cluster = Cluster::shared().await;
    let fleet = Cluster::fresh_name();
    let topics = cluster.many_topics(3, 4).await;
    let file = |routing: &str| {
        let entries = Vec::from_iter(
            topics
                .iter()
                .map(|topic| format!("{topic}: {{partitions: 4, {routing}}}")),
        );
        format!(
            "fleet: {{topic: {fleet}}}\ntopics: {{{}}}",
            entries.join(", ")
        )
    };
    let kafka = format!("brokers: [{}]", cluster.brokers);
    let first = Gateway::new(
        Some(&kafka),
        &file("routing: {policy: rules, rules: [{lookup: keys.csv}]}"),
    );
    first.write(
        "keys.csv",
        (0..20_000)
            .map(|number| format!("order-{number},3\n"))
            .collect::<String>(),
    );
    let first = first.started().await;
    for topic in &topics {
        first
            .post(&format!("{topic}/events?key=order-1"), "1")
            .await
            .ok();
    }
    let stored: usize = cluster
        .read(&fleet)
        .iter()
        .filter_map(rdkafka::Message::payload)
        .map(<[u8]>::len)
        .sum();
    assert!(stored < 200_000, "{stored}");

    let without_table = cluster.gateway(&file("")).await;
    let reply = without_table
        .post(&format!("{}/events?key=order-1", topics[2]), "2")
        .await;
    assert_eq!(reply.each("partition"), json!([3]));
}
