//! Order, bytes and offsets, as an independent consumer sees them.

use std::{collections::HashMap, io::Write, process::Stdio};

use futures_util::future::join_all;
use rdkafka::{Message, message::Headers};
use serde_json::json;

use crate::support::{
    cluster::Cluster,
    eventually,
    gateway::{Gateway, Reply},
    pause,
    verify::Verify,
};

const SENDERS: usize = 32;
const EVENTS: usize = 100_000;
const PER_REQUEST: usize = 125;

/// Sends 100,000 events from 32 senders, checks them against the log, and returns each key's partition.
async fn send_and_read_back(
    partitions: i32,
    routing: &str,
    compression: &str,
) -> HashMap<String, i32> {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(partitions).await;
    let kafka = format!("{}, compression: {compression}", cluster.listener(0));
    let settings = format!(
        "topics: {{{topic}: {{partitions: {partitions}, key: \"{{/k}}\", routing: {routing}}}}}"
    );
    let gateway = Gateway::new(Some(&kafka), &settings).started().await;
    let sender = async |sender: usize| {
        let mut told = Vec::new();
        for request in 0..EVENTS / SENDERS / PER_REQUEST {
            let event = |n| (format!("s{sender}-é{}", n % 7), n);
            let events: Vec<_> = (request * PER_REQUEST..(request + 1) * PER_REQUEST)
                .map(event)
                .collect();
            let values: Vec<_> = events
                .iter()
                .map(|(key, n)| format!(r#"{{ "k":"{key}", "n":{n}, "price":10.50 }}"#))
                .collect();
            let answer = gateway
                .post(&format!("{topic}/events"), values.join("\n"))
                .await
                .ok();
            let places =
                answer["results"].as_array().unwrap().iter().map(|result| {
                    ["partition", "offset"].map(|name| result[name].as_i64().unwrap())
                });
            told.extend(places.zip(events.into_iter().zip(values)));
        }
        told
    };
    let told: HashMap<_, _> = join_all((0..SENDERS).map(sender))
        .await
        .into_iter()
        .flatten()
        .collect();
    let records = cluster.read(&topic);
    let mut last = HashMap::new();
    assert_eq!((records.len(), told.len()), (EVENTS, EVENTS));
    for record in records {
        let ((key, n), value) = &told[&[record.partition().into(), record.offset()]];
        assert_eq!(
            (record.key(), record.payload()),
            (Some(key.as_bytes()), Some(value.as_bytes()))
        );
        let earlier = last.insert(key.clone(), (record.partition(), *n));
        assert!(
            earlier
                .is_none_or(|(partition, earlier)| partition == record.partition() && earlier < *n),
            "{key} is split or out of order"
        );
    }
    gateway.finish().await;
    last.into_iter()
        .map(|(key, (partition, _))| (key, partition))
        .collect()
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn hashed_keys_keep_their_order() {
    let homes = send_and_read_back(12, "{policy: hash}", "snappy").await;
    assert!((0..12).all(|partition| homes.values().any(|&home| home == partition)));
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_pinned_topic_keeps_its_order() {
    assert!(
        send_and_read_back(4, "{policy: pinned, partition: 2}", "zstd")
            .await
            .values()
            .all(|&home| home == 2)
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_topic_of_one_partition_keeps_its_order() {
    assert_eq!(send_and_read_back(1, "{}", "lz4").await.len(), SENDERS * 7);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_rule_table_keeps_its_order() {
    let routing = "{policy: rules, rules: [{when: {key: {prefix: s1}}, partition: 0}], otherwise: {partitions: [3, 5]}}";
    for (key, home) in send_and_read_back(6, routing, "gzip").await {
        assert!(
            if key.starts_with("s1") {
                home == 0
            } else {
                home == 3 || home == 5
            },
            "{key} is on {home}"
        );
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn headers_timestamps_and_tombstones_arrive_unchanged_and_metrics_are_clean() {
    let yesterday = jiff::Timestamp::now().as_millisecond() - 86_400_000;
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let gateway = cluster
        .gateway(&format!(
            "topics: {{{topic}: {{routing: {{policy: pinned, partition: 0}}}}}}"
        ))
        .await;
    let headers = json!([{"name": "a", "value": "1"}, {"name": "a", "value_base64": "/wA="}, {"name": "b"}, {"name": "c", "value": ""}]);
    let records = json!([
        {"key_base64": "/w==", "value_base64": "AP8=", "headers": headers, "timestamp": yesterday},
        {"key": "k", "tombstone": true}, {"value_text": ""}, {"value": null},
    ]);
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    Reply::of(
        gateway
            .request(
                &format!("{topic}/records"),
                json!({"records": records}).to_string(),
            )
            .header("traceparent", parent),
    )
    .await
    .ok();
    let stored = cluster.read(&topic);
    let parts: Vec<_> = stored
        .iter()
        .map(|record| (record.key(), record.payload()))
        .collect();
    assert_eq!(
        parts,
        [
            (Some(&b"\xff"[..]), Some(&b"\0\xff"[..])),
            (Some(b"k"), None),
            (None, Some(b"")),
            (None, Some(b"null"))
        ]
    );
    let headers: Vec<_> = stored[0]
        .headers()
        .unwrap()
        .iter()
        .map(|header| (header.key, header.value))
        .collect();
    assert_eq!(
        headers,
        [
            ("a", Some(&b"1"[..])),
            ("a", Some(b"\xff\0")),
            ("b", None),
            ("c", Some(b"")),
            ("traceparent", Some(parent.as_bytes()))
        ]
    );
    assert_eq!(stored[0].timestamp().to_millis(), Some(yesterday));

    let mut promtool = std::process::Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    promtool
        .stdin
        .take()
        .unwrap()
        .write_all(gateway.admin("/metrics").await.text.as_bytes())
        .unwrap();
    assert!(promtool.wait().unwrap().success());
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_hundred_reloads_under_load_fail_no_request() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(12).await;
    let other = cluster.topic(1).await;
    let settings = |round: usize| {
        let extra = if round.is_multiple_of(2) {
            String::new()
        } else {
            format!(", {other}: {{partitions: 1}}")
        };
        format!(
            "limits: {{events: {}}}\ntopics: {{{topic}: {{partitions: 12}}{extra}}}",
            1000 + round
        )
    };
    let kafka = format!(
        "{}, properties: {{client.id: \"${{file:client}}\"}}",
        cluster.listener(0)
    );
    let gateway = Gateway::new(Some(&kafka), &settings(0));
    gateway.write("client", "client-0");
    let gateways = [gateway.started().await];
    let verify = Verify::until_stopped(&cluster, &gateways, &topic, "--senders 4 --batch 20").await;
    for round in 1..=100 {
        gateways[0].configure(&settings(round));
        gateways[0].write("client", format!("client-{}", round / 25));
        gateways[0]
            .reloads("success", || gateways[0].signal("HUP"))
            .await;
    }
    eventually("the producer follows", async || {
        gateways[0]
            .metric("keyway_producer_replacements_total")
            .await
            > 0.0
    })
    .await;
    pause(0.2).await;
    assert_eq!(
        verify
            .stop()
            .await
            .passed("reloads")
            .count("failed_requests"),
        0
    );
}
