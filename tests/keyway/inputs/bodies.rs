//! Bodies and headers as log shippers, webhooks and SDKs send them.

use std::io::Write;

use serde_json::json;

use crate::support::{
    assert_contains,
    gateway::{Gateway, Reply},
};

async fn gateway(settings: &str) -> Gateway {
    Gateway::dev(&format!("topics: {{t: {{partitions: 12, {settings}}}}}")).await
}

fn typed(
    gateway: &Gateway,
    content_type: &str,
    body: impl Into<Vec<u8>>,
) -> reqwest::RequestBuilder {
    gateway
        .client
        .post(gateway.url("/v1/topics/t/events"))
        .header("content-type", content_type)
        .body(body.into())
}

#[tokio::test]
async fn a_timestamp_in_the_wrong_unit_is_refused_on_every_route() {
    let from_field = gateway("key: '{/pod}', timestamp: {field: /date}").await;
    for (date, unit) in [
        (json!(1_798_275_214.25), "s"),
        (json!(1_798_275_214_250_000_u64), "us"),
    ] {
        from_field
            .post("t/events", json!({"pod": "a", "date": date}))
            .await
            .refused(422, "invalid_timestamp", &format!("`unit: {unit}`"));
    }
    let in_2001 = json!({"pod": "a", "date": 1_000_000_000_000_u64});
    from_field.post("t/events", in_2001).await.ok();

    let given = gateway("").await;
    let records = json!({"records": [{"key": "a", "value": 1, "timestamp": 1_798_275_214}]});
    given
        .post("t/records", &records)
        .await
        .refused(422, "invalid_timestamp", "epoch milliseconds");
    let bridged = given
        .client
        .post(given.url("/topics/t"))
        .header("content-type", "application/vnd.kafka.text.v2+json")
        .body(
            json!({"records": [{"key": "a", "value": "1", "timestamp": 1_798_275_214}]})
                .to_string(),
        );
    let reply = Reply::of(bridged).await;
    assert_eq!(reply.status, 422, "{}", reply.text);
    assert_contains(&reply.text, "epoch milliseconds");
}

#[tokio::test]
async fn an_event_past_the_retention_is_refused() {
    let gateway = gateway("assume: {retention: 1h}").await;
    let records = json!({"records": [{"key": "a", "value": 1, "timestamp": 1_000_000_000_000_u64}, {"key": "a", "value": 2}]});
    gateway.post("t/records", records).await.refused(
        422,
        "invalid_timestamp",
        "retention.ms of 3600000",
    );
}

#[tokio::test]
async fn one_bad_line_is_set_aside_whatever_is_wrong_with_it() {
    let gateway = Gateway::dev(
        "limits: {depth: 8, key: 100}\n\
         topics: {t: {partitions: 12, key: '{/pod}', timestamp: {field: /at}, on_invalid: {dead_letter: dead}}}",
    )
    .await;
    let too_deep = format!(r#"{{"pod":"a","x":{}{}}}"#, "[".repeat(20), "]".repeat(20));
    let long_key = format!(r#"{{"pod":"{}"}}"#, "k".repeat(200));
    let bad_lines: [&[u8]; 7] = [
        b"{\"pod\":\"a\",\"log\":\"caf\xe9\"}",
        br#"{"pod":"a","log":nan}"#,
        br#"{"pod":"a","log":"cut"#,
        br#"{"pod":"a","at":1798275214}"#,
        br#"{"log":"no key"}"#,
        too_deep.as_bytes(),
        long_key.as_bytes(),
    ];
    for content_type in ["application/x-ndjson", "application/json"] {
        for bad in bad_lines {
            let body = [br#"{"pod":"a"}"#, bad, br#"{"pod":"b"}"#].join(&b'\n');
            let reply = Reply::of(typed(&gateway, content_type, body)).await;
            assert_eq!(
                reply.each("status"),
                json!(["written", "skipped", "written"]),
                "{}",
                bad.escape_ascii()
            );
        }
    }
}

#[tokio::test]
async fn gzip_without_its_header_is_not_cut_into_lines() {
    let gateway =
        gateway(r"split: lines, key_regex: 'user=(\w+)', on_invalid: {dead_letter: dead}").await;
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    packed.write_all(b"user=a in\nuser=b in\n").unwrap();
    Reply::of(typed(&gateway, "text/plain", packed.finish().unwrap()))
        .await
        .refused(415, "unsupported_encoding", "gzip");
}

#[tokio::test]
async fn split_finds_the_list_inside_an_object() {
    let gateway = gateway("key: '{/id}', split: /data").await;
    let batch = json!({"count": 2, "data": [{"id": "a"}, {"id": "b"}]});
    assert_eq!(
        gateway
            .post("t/events?dry_run=true", batch)
            .await
            .each("key"),
        json!(["a", "b"])
    );
    gateway.post("t/events", json!({"id": "a"})).await.refused(
        400,
        "malformed",
        "/data is missing",
    );
}

#[tokio::test]
async fn javas_key_encodings_give_javas_partitions() {
    let long = gateway("key: '{/shop}', key_encoding: long").await;
    for shop in [json!(1001), json!("1001")] {
        assert_eq!(
            long.post("t/events", json!({"shop": shop}))
                .await
                .each("partition"),
            json!([11])
        );
    }
    long.post("t/events", json!({"shop": 1.5}))
        .await
        .refused(422, "invalid_key", "64 bits");

    let int = gateway("key: '{/shop}', key_encoding: int").await;
    int.post("t/events", json!({"shop": 1_u64 << 31}))
        .await
        .refused(422, "invalid_key", "32 bits");

    let uuid = gateway("key_encoding: uuid").await;
    let routed = uuid
        .post(
            "t/events?dry_run=true&key=3F2504E04F8941D39A0C0305E82C3301",
            1,
        )
        .await;
    assert_eq!(
        routed.each("key"),
        json!(["3f2504e0-4f89-41d3-9a0c-0305e82c3301"])
    );
}

#[tokio::test]
async fn two_readings_of_one_key_cannot_reach_two_partitions() {
    let rules = "[{when: {field: /a, equals: x}, partition: 1}]";
    let gateway = gateway(&format!(
        "key: '{{/a}}.{{/b}}', routing: {{policy: rules, rules: {rules}, otherwise: {{partition: 2}}}}"
    ))
    .await;
    assert_eq!(
        gateway
            .post("t/events", json!({"a": "x", "b": "y.z"}))
            .await
            .each("partition"),
        json!([1])
    );
    gateway
        .post("t/events", json!({"a": "x.y", "b": "z"}))
        .await
        .refused(422, "invalid_key", "the key's separator");
}

#[tokio::test]
async fn a_latin_1_attribute_is_refused_with_the_way_out() {
    let gateway = gateway("key: '{ce:subject}'").await;
    let mut request =
        typed(&gateway, "application/json", "1").header("ce-subject", &b"caf\xe9"[..]);
    for (name, value) in [
        ("ce-specversion", "1.0"),
        ("ce-id", "1"),
        ("ce-source", "/s"),
        ("ce-type", "t"),
    ] {
        request = request.header(name, value);
    }
    Reply::of(request)
        .await
        .refused(422, "invalid_event", "use structured mode");
}

#[tokio::test]
async fn the_webhook_handshake_admits_listed_origins_only() {
    for cors in ["", "cors_origins: ['https://app.example']"] {
        let gateway = Gateway::dev(&format!(
            "webhook_origins: [sender.example]\n{cors}\ntopics: {{t: {{partitions: 1}}}}"
        ))
        .await;
        let ask = async |origin| {
            let request = gateway
                .client
                .request(http::Method::OPTIONS, gateway.url("/v1/topics/t/events"));
            Reply::of(request.header("webhook-request-origin", origin)).await
        };
        let allowed = ask("sender.example").await;
        assert_eq!(allowed.status, 200);
        assert_eq!(allowed.headers["webhook-allowed-origin"], "sender.example");
        ask("other.example")
            .await
            .refused(403, "forbidden", "webhook_origins");
    }
}

#[tokio::test]
async fn headers_past_their_limit_are_refused() {
    let gateway = gateway("").await;
    let request = gateway
        .request("t/events?key=k", "1")
        .header("x-padding", "x".repeat(40_000));
    assert_eq!(Reply::of(request).await.status, 431);
}
