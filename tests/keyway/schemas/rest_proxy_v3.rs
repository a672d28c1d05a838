use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use super::order;
use crate::support::{
    assert_contains,
    cluster::Cluster,
    eventually,
    gateway::{Gateway, Reply},
};

const TOPIC: &str = "topics: {t: {partitions: 1, keyless: round_robin, schema: {register: true}}}";

fn record(key: &str, value: &str) -> Value {
    json!({"key": {"type": "STRING", "data": key}, "value": {"type": "STRING", "data": value}})
}

fn broken(key: &str) -> Value {
    json!({"key": {"type": "STRING", "data": key}, "value": {"type": "BINARY", "data": "not base64"}})
}

async fn post(gateway: &Gateway, route: &str, body: String) -> Reply {
    let url = gateway.url(&format!("/v3/clusters/c/topics/{route}"));
    Reply::of(
        gateway
            .client
            .post(url)
            .header("content-type", "application/json")
            .body(body),
    )
    .await
}

async fn reports(gateway: &Gateway, body: String) -> Vec<Value> {
    let reply = post(gateway, "t/records", body).await;
    assert_eq!(reply.status, 200, "{}", reply.text);
    reply
        .text
        .split_terminator("\r\n")
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn codes(reports: &[Value]) -> Value {
    reports
        .iter()
        .map(|report| report["error_code"].clone())
        .collect()
}

/// A request that stays open.
struct OpenStream(BufReader<TcpStream>);

impl OpenStream {
    async fn to(gateway: &Gateway, topic: &str) -> Self {
        let mut socket = TcpStream::connect(("127.0.0.1", gateway.port))
            .await
            .unwrap();
        let head = format!(
            "POST /v3/clusters/c/topics/{topic}/records HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n"
        );
        socket.write_all(head.as_bytes()).await.unwrap();
        Self(BufReader::new(socket))
    }

    async fn exchange(&mut self, record: Value) -> Value {
        let text = record.to_string();
        self.0
            .write_all(format!("{:x}\r\n{text}\r\n", text.len()).as_bytes())
            .await
            .unwrap();
        self.report().await
    }

    async fn report(&mut self) -> Value {
        let mut line = String::new();
        while !line.starts_with('{') {
            line.clear();
            assert_ne!(
                self.0.read_line(&mut line).await.unwrap(),
                0,
                "the stream has ended"
            );
        }
        serde_json::from_str(&line).unwrap()
    }
}

#[tokio::test]
async fn a_report_has_rest_proxys_form() {
    let gateway = Gateway::dev(TOPIC).await;
    let sent = json!({
        "key": {"type": "BINARY", "data": "Zm9v"},
        "value": {"type": "AVRO", "schema": order(&[]).to_string(), "data": {"id": "a"}},
        "headers": [{"name": "h", "value": "dg=="}],
        "timestamp": "2026-01-02T04:04:05.678+01:00",
    });
    let latest = json!({"value": {"data": {"id": "b"}}});
    let reports = reports(&gateway, format!("{sent}\n{latest}{{}}")).await;
    let expected = json!({
        "error_code": 200, "cluster_id": "c", "topic_name": "t", "partition_id": 0, "offset": 0,
        "timestamp": "2026-01-02T03:04:05.678Z",
        "key": {"type": "BINARY", "size": 3},
        "value": {"type": "AVRO", "subject": "t-value", "schema_id": 1, "schema_version": 1, "size": 7},
    });
    assert_eq!(reports[0], expected);
    assert_eq!(reports[1]["value"], expected["value"]);
    assert_eq!(
        (&reports[2]["offset"], reports[2].get("value")),
        (&json!(2), None)
    );
    gateway.finish().await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn once_a_record_has_failed_its_keys_later_records_are_not_written() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let gateway = cluster
        .gateway(&format!("topics: {{{topic}: {{partitions: 1}}}}"))
        .await;
    let mut stream = OpenStream::to(&gateway, &topic).await;
    assert_eq!(stream.exchange(record("a", "a1")).await["error_code"], 200);
    assert_eq!(stream.exchange(broken("a")).await["error_code"], 400);
    assert_eq!(
        stream.exchange(record("c", &"x".repeat(2 << 20))).await["error_code"],
        413
    );
    for key in ["a", "c"] {
        assert_contains(
            stream.exchange(record(key, "late")).await["message"]
                .as_str()
                .unwrap(),
            "earlier_event_refused",
        );
    }
    assert_eq!(stream.exchange(record("b", "b1")).await["error_code"], 200);
    assert_eq!(cluster.values(&topic), ["a1", "b1"]);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_record_that_kafka_did_not_decide_holds_back_its_key_after_the_outage() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(1).await;
    let gateway = cluster
        .gateway(&format!(
            "request_timeout: 2s\ntopics: {{{topic}: {{partitions: 1}}}}"
        ))
        .await;
    let mut stream = OpenStream::to(&gateway, &topic).await;
    assert_eq!(stream.exchange(record("a", "a1")).await["error_code"], 200);
    for broker in 1..=3 {
        cluster.fault(&format!("pause {broker}"));
    }
    assert_eq!(
        stream.exchange(record("a", "a2")).await["error_code"],
        50003
    );
    cluster.heal().await;
    let route = format!("{topic}/events?key=b");
    eventually("Kafka takes events again", async || {
        gateway.post(&route, "b").await.status == 200
    })
    .await;
    assert_contains(
        stream.exchange(record("a", "a3")).await["message"]
            .as_str()
            .unwrap(),
        "not_written (earlier_event_failed)",
    );
    assert!(!cluster.values(&topic).contains(&"a3".into()));
}

#[tokio::test]
async fn after_a_refusal_of_records_whose_keys_are_unknown_nothing_more_is_written() {
    let gateway = Gateway::dev(TOPIC).await;
    let mut stream = OpenStream::to(&gateway, "t").await;
    gateway
        .reloads("success", || {
            gateway.configure(&TOPIC.replace("1,", "1, paused: true,"))
        })
        .await;
    assert_contains(
        stream.exchange(record("a", "1")).await["message"]
            .as_str()
            .unwrap(),
        "paused",
    );
    gateway
        .reloads("success", || gateway.configure(TOPIC))
        .await;
    assert_eq!(stream.exchange(record("a", "2")).await["error_code"], 50003);
}

#[tokio::test]
async fn a_bad_record_does_not_end_a_stream_and_broken_json_does() {
    let gateway = Gateway::dev(TOPIC).await;
    let body = [
        broken("a"),
        record("a", "1"),
        json!({"keys": 1}),
        record("b", "1"),
    ]
    .map(|record| record.to_string())
    .concat();
    assert_eq!(
        codes(&reports(&gateway, format!("{body},{body}")).await),
        json!([400, 50002, 400, 200, 400])
    );
    assert_eq!(
        codes(&reports(&gateway, "{}{\"value\":".into()).await),
        json!([200, 400])
    );
    assert_eq!(
        post(&gateway, "other/records", "{}".into()).await.json["error_code"],
        40401
    );
    gateway.finish().await;
}

#[tokio::test]
async fn a_stream_may_be_far_longer_than_any_body() {
    let gateway = Gateway::dev(&format!("limits: {{body: 4KiB, events: 20}}\n{TOPIC}")).await;
    let body: String = (0..3000)
        .map(|number| record("a", &number.to_string()).to_string())
        .collect();
    let reports = reports(&gateway, body).await;
    assert_eq!(
        Value::from_iter(reports.iter().map(|report| report["offset"].clone())),
        Value::from_iter(0..3000)
    );
}

#[tokio::test]
async fn a_stream_that_is_sent_again_under_its_idempotency_key_is_written_once() {
    let gateway = Gateway::dev("topics: {t: {partitions: 1, delivery: exactly_once}}").await;
    let send = async |count: usize| {
        let body = record("a", "same").to_string().repeat(count);
        let request = gateway
            .client
            .post(gateway.url("/v3/clusters/c/topics/t/records"))
            .header("idempotency-key", "k");
        let text = Reply::of(request.body(body)).await.text;
        Value::from_iter(
            text.lines()
                .map(|line| serde_json::from_str::<Value>(line).unwrap()["offset"].take()),
        )
    };
    eventually("the first record is written", async || {
        send(1).await[0].is_number()
    })
    .await;
    let first = send(2).await;
    assert_eq!(
        send(3).await.as_array().unwrap()[..2],
        first.as_array().unwrap()[..]
    );
    assert_ne!(first[0], first[1]);
}

#[tokio::test]
async fn a_gateway_that_stops_ends_its_streams_with_a_report() {
    let mut gateway = Gateway::dev(TOPIC).await;
    let mut stream = OpenStream::to(&gateway, "t").await;
    assert_eq!(stream.exchange(record("a", "1")).await["error_code"], 200);
    gateway.signal("TERM");
    assert_contains(
        stream.report().await["message"].as_str().unwrap(),
        "the gateway is stopping",
    );
    drop(stream);
    assert_eq!(gateway.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_batch_lists_successes_and_failures_by_id() {
    let gateway = Gateway::dev(TOPIC).await;
    let batch = |entries: &[(&str, Value)]| {
        let entry = |(id, record): &(&str, Value)| json!({"id": id, "key": record["key"], "value": record["value"]});
        json!({"entries": Value::from_iter(entries.iter().map(entry))}).to_string()
    };
    let reply = post(
        &gateway,
        "t/records:batch",
        batch(&[
            ("x", record("a", "1")),
            ("y", broken("a")),
            ("z", record("a", "2")),
        ]),
    )
    .await;
    assert_eq!(reply.status, 207);
    assert_eq!(
        [
            &reply.json["successes"][0]["id"],
            &reply.json["failures"][1]["id"]
        ],
        ["x", "z"]
    );
    assert_eq!(
        codes(reply.json["failures"].as_array().unwrap()),
        json!([400, 50002])
    );
    for refused in [
        batch(&[]),
        batch(&[("x", record("a", "1")), ("x", record("a", "1"))]),
        batch(&[("a b", record("a", "1"))]),
    ] {
        assert_eq!(
            post(&gateway, "t/records:batch", refused).await.json["error_code"],
            42208
        );
    }
}

#[tokio::test]
async fn clients_find_the_cluster_first() {
    let gateway = Gateway::dev(TOPIC).await;
    for prefix in ["", "/kafka"] {
        let cluster = gateway.get(&format!("{prefix}/v3/clusters")).await.ok()["data"][0].take();
        let url = gateway.url(&format!(
            "/v3/clusters/{}",
            cluster["cluster_id"].as_str().unwrap()
        ));
        assert_eq!(cluster["topics"]["related"], format!("{url}/topics"));
    }
}
