//! The HTTP surface, on the in-memory broker.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::support::{
    assert_contains, binary,
    gateway::{self, Gateway, Reply},
    succeed,
};

const TOPICS: &str = r#"
topics:
  orders: {partitions: 12, key: "{/order_id}"}
  notes: {partitions: 12}
  legacy: {partitions: 12, key_encoding: json, allow_partition: true, keyless: round_robin}
  payments:
    partitions: 4
    key: "{/merchant}"
    routing: {policy: rules, rules: [{name: whale, when: {field: /merchant, equals: m-1}, partition: 3}]}
  binlog: {partitions: 12, format: canal, cdc: {ddl: skip}, on_invalid: {dead_letter: bin}}
"#;
const ORDER: &str = r#"{"order_id":"order-1"}"#;

#[test]
fn dev_prints_a_curl_that_works() {
    let mut dev = binary()
        .args(["dev", "--port", "0", "--admin-port", "0"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let lines: Vec<_> = BufReader::new(dev.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap)
        .take(3)
        .collect();
    let answer = Command::new("sh")
        .args(["-c", &lines[2]])
        .env("NO_PROXY", "*")
        .output()
        .unwrap();
    dev.kill().and_then(|()| dev.wait()).unwrap();
    assert_contains(&lines[0], "Nothing is kept");
    assert_eq!(
        String::from_utf8_lossy(&answer.stdout),
        r#"{"results":[{"status":"written","partition":10,"offset":0}]}"#
    );
}

#[tokio::test]
async fn a_key_lands_on_one_partition_by_every_route_protocol_and_compression() {
    let gateway = Gateway::dev(TOPICS).await;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(ORDER.as_bytes()).unwrap();
    let http2 = gateway::client().http2_prior_knowledge().build().unwrap();
    let requests = [
        gateway.request("orders/events", ORDER),
        gateway.request(
            "orders/records",
            format!(r#"{{"records":[{{"value":{ORDER}}}]}}"#),
        ),
        gateway.request(
            "orders/records",
            r#"{"records":[{"key":"order-1","tombstone":true}]}"#,
        ),
        gateway.request("orders/events?key=order%2D1", vec![0xff, 0]),
        gateway
            .request("orders/events", "text")
            .header("Keyway-Key", "order-1"),
        gateway
            .request("orders/events", gzip.finish().unwrap())
            .header("content-encoding", "gzip"),
        gateway
            .request(
                "orders/events",
                zstd::encode_all(ORDER.as_bytes(), 3).unwrap(),
            )
            .header("content-encoding", "zstd"),
        gateway
            .request("orders/events", ORDER)
            .header("transfer-encoding", "chunked"),
        http2
            .post(gateway.url("/v1/topics/orders/events"))
            .body(ORDER),
    ];
    for (offset, request) in requests.into_iter().enumerate() {
        assert_eq!(
            Reply::of(request).await.ok(),
            json!({"results": [{"status": "written", "partition": 10, "offset": offset}]})
        );
    }
    assert_eq!(
        gateway.post("orders/events", "[]").await.ok(),
        json!({"results": []})
    );
    assert_eq!(
        gateway
            .metric(r#"keyway_partition_events_total{partition="10",topic="orders"}"#)
            .await,
        9.0
    );
    gateway.finish().await;
}

#[tokio::test]
async fn a_dry_run_names_the_rule_and_a_refusal_writes_nothing() {
    let gateway = Gateway::dev(TOPICS).await;
    let routed = gateway
        .post(
            "payments/events?dry_run=true",
            r#"{"merchant":"m-1"}{"merchant":"m-2"}"#,
        )
        .await;
    assert_eq!(
        routed.json["results"][0],
        json!({"status": "routed", "partition": 3, "key": "m-1", "rule": "whale"})
    );
    assert_eq!(routed.each("rule"), json!(["whale", "otherwise"]));
    gateway
        .post("orders/events?dryrun=true", ORDER)
        .await
        .refused(400, "malformed", "did you mean `dry_run`?");
    gateway
        .post("orders/events", format!("[{ORDER},{{}}]"))
        .await
        .refused(422, "missing_key", "event 1: no key: /order_id");
    let big = json!([{"order_id": "a"}, {"order_id": "a", "pad": "x".repeat(1 << 20)}, {"order_id": "a"}]);
    gateway.post("orders/events", big).await.refused(
        413,
        "event_too_large",
        "event 1: it has 1048602 bytes",
    );
    Reply::of(
        gateway
            .request("orders/events", ORDER)
            .header("content-encoding", "br"),
    )
    .await
    .refused(415, "unsupported_encoding", "\"br\"");
    gateway
        .get("/v1/topics/orders/events")
        .await
        .refused(405, "method_not_allowed", "");
    assert_eq!(gateway.metric("keyway_events_total").await, 0.0);
    assert_eq!(
        gateway
            .metric(r#"keyway_rejected_requests_total{code="missing_key",topic="orders"}"#)
            .await,
        1.0
    );
    gateway
        .post("payments/events", r#"{"merchant":"m-2"}"#)
        .await
        .ok();
    assert_eq!(
        gateway
            .metric(r#"keyway_rule_matches_total{rule="otherwise",topic="payments"}"#)
            .await,
        1.0
    );
    gateway.finish().await;
}

#[tokio::test]
async fn unknown_topics_and_paths_make_no_series() {
    let gateway = Gateway::dev(TOPICS).await;
    let series = async || gateway.admin("/metrics").await.text.lines().count();
    let before = series().await;
    for number in 0..1000 {
        gateway
            .post(&format!("ordres-{number}/events"), ORDER)
            .await
            .refused(404, "unknown_topic", "ordres");
    }
    gateway.get("/nowhere").await.refused(404, "not_found", "");
    assert_eq!(series().await, before);
    assert_eq!(
        gateway.get("/v1/topics").await.ok()["topics"]
            .as_array()
            .unwrap()
            .len(),
        5
    );
    let topic = gateway.get("/v1/topics/orders").await.ok();
    assert_eq!(
        [
            &topic["policy"],
            &topic["configured_partitions"],
            &topic["actual_partitions"]
        ],
        [&json!("hash"), &json!(12), &json!(12)]
    );
    assert_eq!(
        gateway.get("/openapi.json").await.text,
        succeed(binary().arg("openapi"))
    );
    assert_contains(&gateway.get("/docs").await.text, "swagger-ui");
}

#[tokio::test]
async fn every_answer_and_log_line_has_a_request_id() {
    let gateway = Gateway::dev(&format!("log: {{format: json, level: debug}}{TOPICS}")).await;
    let own = Reply::of(
        gateway
            .request("notes/events?key=private-key", "x")
            .header("x-request-id", "abc-1"),
    )
    .await;
    let unsafe_id = Reply::of(
        gateway
            .request("nothing/events", "x")
            .header("x-request-id", "a \"b\""),
    )
    .await;
    assert_eq!(
        (
            own.headers["x-request-id"].to_str().unwrap(),
            unsafe_id.headers["x-request-id"].len()
        ),
        ("abc-1", 16)
    );
    let log = gateway.log();
    let lines: Vec<Value> = log
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect();
    for reply in [own, unsafe_id] {
        assert!(lines.iter().any(|line| line["request_id"]
            == reply.headers["x-request-id"].to_str().unwrap()
            && line["status"] == reply.status));
    }
    assert!(!log.contains("private-key"));
}

#[tokio::test]
async fn a_hot_key_is_named_on_the_admin_port_and_never_in_a_metric() {
    let gateway = Gateway::dev(TOPICS).await;
    let events: Value = (0..25_000)
        .map(|n| json!({"order_id": if n % 5 < 3 { "order-1".into() } else { format!("k{n}") }}))
        .collect();
    gateway.post("orders/events", events).await.ok();
    let skew = gateway.admin("/v1/topics/orders/skew").await.ok();
    assert_eq!(
        skew["hot_keys"][0],
        json!({"key": "order-1", "partition": 10, "share": 0.6, "error": 0.0})
    );
    assert_eq!(skew["diagnosis"]["code"], "hot_key");
    assert_eq!(
        gateway
            .metric(r#"keyway_hot_key_share{topic="orders"}"#)
            .await,
        0.6
    );
    assert!(
        gateway
            .metric(r#"keyway_partition_skew_ratio{topic="orders"}"#)
            .await
            > 7.0
    );
    assert!(!gateway.admin("/metrics").await.text.contains("order-1"));

    gateway
        .post(
            "legacy/records",
            json!({"records": [{"key": "k", "value": 1, "partition": 1}, {"key": "k", "value": 1, "partition": 2}]}),
        )
        .await
        .ok();
    let splits = json!({"events": 1, "examples": [{"key": "\"k\"", "partitions": [1, 2]}]});
    assert_eq!(
        gateway.admin("/v1/topics/legacy/skew").await.ok()["split_keys"],
        splits
    );
}

#[tokio::test]
async fn change_messages_report_their_records_and_what_was_left_out() {
    let gateway = Gateway::dev(TOPICS).await;
    let rows = json!({"database": "shop", "table": "t", "type": "INSERT", "pkNames": ["id"], "data": [{"id": "1"}, {"id": "2"}]});
    let reply = gateway
        .post(
            "binlog/events",
            json!([{"type": "ALTER", "isDdl": true}, rows, {"not": "canal"}]),
        )
        .await;
    assert_eq!(
        (reply.status, reply.each("status")),
        (200, json!(["skipped", "written", "skipped"]))
    );
    assert_eq!(
        (reply.each("code"), reply.each("topic")),
        (
            json!(["schema_change", null, "dead_lettered"]),
            json!([null, null, "bin"])
        )
    );
    assert_eq!(
        reply.json["results"][1]["records"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(gateway.metric("keyway_skipped_messages_total").await, 2.0);
    gateway
        .post("bin/events", "x")
        .await
        .refused(404, "unknown_topic", "");
    gateway.finish().await;
}

#[tokio::test]
async fn a_written_result_has_the_same_bytes_whatever_its_neighbours_are() {
    let topic = r#"{partitions: 12, key: "{/order_id}", on_invalid: {dead_letter: bin}}"#;
    let gateway = Gateway::dev(&format!("topics: {{one: {topic}, other: {topic}}}")).await;
    let all_written = gateway
        .post("one/events", &format!("[{ORDER},{ORDER}]"))
        .await;
    let one_skipped = gateway
        .post("other/events", &format!("[{ORDER},{ORDER},{{}}]"))
        .await;
    assert_eq!(
        one_skipped.each("status"),
        json!(["written", "written", "skipped"])
    );
    let (same_results, _) = one_skipped
        .text
        .split_once(r#",{"status":"skipped""#)
        .unwrap();
    assert_eq!(all_written.text, format!("{same_results}]}}"));
    gateway.finish().await;
}

#[tokio::test]
async fn rest_proxy_clients_get_their_own_dialect() {
    let gateway = Gateway::dev(TOPICS).await;
    let post = async |path: &str, format: &str, records: Value| {
        let request = gateway.client.post(gateway.url(path)).header(
            "content-type",
            format!("application/vnd.kafka.{format}.v2+json; charset=utf-8"),
        );
        Reply::of(request.body(json!({"records": records}).to_string())).await
    };
    let offsets = json!([{"partition": 8, "offset": 0, "error_code": null, "error": null}]);
    let record = json!([{"key": "order-1", "value": "v"}]);
    assert_eq!(
        post("/topics/legacy", "json", record.clone()).await.ok(),
        json!({"offsets": offsets, "key_schema_id": null, "value_schema_id": null})
    );
    assert_eq!(
        post("/topics/legacy", "text", record.clone()).await.ok()["offsets"][0]["partition"],
        10
    );
    let placed = post(
        "/topics/legacy/partitions/3",
        "binary",
        json!([{"value": "dg=="}, {"value": null, "partition": 4}]),
    )
    .await
    .ok();
    assert_eq!(
        [
            &placed["offsets"][0]["partition"],
            &placed["offsets"][1]["partition"]
        ],
        [3, 4]
    );
    assert_eq!(
        post("/topics/legacy?async=true", "json", record.clone())
            .await
            .status,
        204
    );
    for (reply, status, code) in [
        (
            post("/topics/nothing", "json", record.clone()).await,
            404,
            40401,
        ),
        (post("/topics/legacy", "thrift", record).await, 415, 415),
        (post("/topics/legacy", "json", json!([])).await, 422, 422),
        (
            post("/topics/legacy", "binary", json!([{"value": "*"}])).await,
            400,
            400,
        ),
        (
            gateway.get("/topics/legacy/partitions/12").await,
            404,
            40402,
        ),
        (post("/consumers/group", "json", json!([])).await, 404, 404),
    ] {
        assert_eq!(
            (reply.status, &reply.json["error_code"]),
            (status, &json!(code)),
            "{}",
            reply.text
        );
    }
    assert_eq!(gateway.get("/topics").await.ok()[1], "legacy");
    assert_eq!(gateway.get("/brokers").await.ok(), json!({"brokers": [1]}));
    let partition = json!({"partition": 2, "leader": 1, "replicas": [{"broker": 1, "leader": true, "in_sync": true}]});
    assert_eq!(
        gateway.get("/topics/legacy").await.ok()["partitions"][2],
        partition
    );
    gateway.finish().await;
}

#[tokio::test]
async fn cors_answers_only_listed_origins() {
    for (settings, origin, is_allowed) in [
        ("", "https://a.example", false),
        (
            "cors_origins: [https://a.example]",
            "https://a.example",
            true,
        ),
        (
            "cors_origins: [https://a.example]",
            "https://b.example",
            false,
        ),
    ] {
        let gateway = Gateway::dev(&format!("{settings}{TOPICS}")).await;
        let preflight = gateway.client.request(
            http::Method::OPTIONS,
            gateway.url("/v1/topics/orders/events"),
        );
        let reply = Reply::of(
            preflight
                .header("origin", origin)
                .header("access-control-request-method", "POST"),
        )
        .await;
        assert_eq!(
            reply.headers.contains_key("access-control-allow-origin"),
            is_allowed,
            "{settings} {origin}"
        );
    }
}

/// The first takes the shortcut, and the others go through the router.
#[tokio::test]
async fn a_write_is_answered_and_counted_alike_however_its_path_is_spelt() {
    let gateway = Gateway::dev("topics: {t: {partitions: 1}}").await;
    let own_origin = gateway.url("");
    let requests = [
        gateway.request("t/events?key=k", "x"),
        gateway.request("%74/events?key=k", "x"),
        gateway
            .request("t/events?key=k", "x")
            .header("origin", own_origin),
    ];
    for (offset, request) in requests.into_iter().enumerate() {
        let reply = Reply::of(request.header("x-request-id", "mine")).await;
        assert_eq!(reply.headers["x-request-id"], "mine");
        assert_eq!(reply.ok()["results"][0]["offset"], offset);
    }
    assert_eq!(
        gateway
            .metric(r#"keyway_http_requests_total{route="events",status="200"}"#)
            .await,
        3.0
    );
    gateway
        .post("t/events/more", "x")
        .await
        .refused(404, "not_found", "no such route");
}
