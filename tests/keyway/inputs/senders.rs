//! Requests as providers, connectors and REST Proxy's clients send them by default.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::support::signing::hmac_sha256;
use crate::support::{
    assert_contains, binary,
    gateway::{Gateway, Reply},
    root, run,
};

const SECRET: &str = "c2VjcmV0IG9mIHR3ZW50eS1mb3VyIGJ5";

/// Runs the manual's snippet for a provider, with a secret that was copied with white space after it.
async fn from_manual(provider: &str) -> Gateway {
    let page = std::fs::read_to_string(root().join("docs/webhooks.md")).unwrap();
    let mut snippets = page
        .split("```yaml\n")
        .skip(1)
        .map(|block| block.split("```").next().unwrap());
    let snippet = snippets
        .find(|snippet| snippet.contains(&format!("name: {provider},")))
        .unwrap();
    let variable = regex::Regex::new(r"\$\{\w+\}").unwrap();
    Gateway::dev(&variable.replace_all(snippet, format!("{SECRET} \\n"))).await
}

#[tokio::test]
async fn providers_default_requests_work_with_the_manuals_snippets() {
    let now = jiff::Timestamp::now().as_second();

    let stripe = from_manual("stripe").await;
    let body = r#"{"id":"evt_2","type":"invoice.upcoming","data":{"object":{"object":"invoice"}}}"#;
    let signature = const_hex::encode(hmac_sha256(SECRET.as_bytes(), &format!("{now}.{body}")));
    Reply::of(
        stripe
            .request("stripe/events?env=prod", body)
            .header("stripe-signature", format!("t={now},v1={signature}")),
    )
    .await
    .ok();
    stripe
        .post("stripe/events", body)
        .await
        .refused(401, "unauthenticated", "no signature header");

    let github = from_manual("github").await;
    for (delivery, payload, key) in [
        ("1", json!({"ref": "a b", "repository": {"id": 42}}), "42"),
        ("2", json!({"zen": "Ping.", "organization": {"id": 7}}), "7"),
    ] {
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("payload", &payload.to_string())
            .finish();
        let request = github
            .request("github/events?dry_run", form.clone())
            .header("content-type", "application/x-www-form-urlencoded")
            .header("x-github-delivery", delivery)
            .header(
                "x-hub-signature-256",
                format!(
                    "sha256={}",
                    const_hex::encode(hmac_sha256(SECRET.as_bytes(), &form))
                ),
            );
        assert_eq!(Reply::of(request).await.each("key"), json!([key]));
    }

    let svix = from_manual("mail").await;
    let body = r#"{"type":"email.sent","data":{"id":"m-1"}}"#;
    let signature = STANDARD.encode(hmac_sha256(
        &STANDARD.decode(SECRET).unwrap(),
        &format!("msg_1.{now}.{body}"),
    ));
    let request = svix
        .request("mail/events", body)
        .header("svix-id", "msg_1")
        .header("svix-timestamp", now);
    Reply::of(request.header("svix-signature", format!("v1,{signature}")))
        .await
        .ok();
}

#[tokio::test]
async fn a_token_works_whatever_white_space_was_copied_with_it() {
    let gateway = Gateway::dev("auth: {tokens: [{name: a, token: \"secret \\n\", topics: [t]}]}\ntopics: {t: {partitions: 1}}").await;
    Reply::of(gateway.request("t/events?key=k", "x").bearer_auth("secret"))
        .await
        .ok();
}

#[tokio::test]
async fn connectors_messages_get_their_rows_keys() {
    let gateway = Gateway::dev(
        "topics:
           canal: {partitions: 6, format: canal}
           maxwell: {partitions: 6, format: maxwell, cdc: {tables: {shop.lines: {key: '{/order_id}'}}}}
           debezium: {partitions: 6, format: debezium, cdc: {tables: {shop.orders: {columns: [id]}, shop.public.lines: {key: '{/order_id}'}}}}
           by-table: {format: debezium, destination: 'cdc.{cdc:table}', replace_illegal_characters: true, cdc: {unknown_table: table}}
           'cdc.*': {partitions: 1, create: {}}",
    )
    .await;
    let try_out = async |topic: &str, message: Value| {
        gateway
            .post(&format!("{topic}/events?dry_run"), message)
            .await
    };

    let watermark = json!({"database": "", "table": "", "isDdl": false, "type": "TIDB_WATERMARK", "data": null});
    assert_eq!(
        try_out("canal", watermark).await.each("status"),
        json!(["skipped"])
    );
    let minimal = json!({"database": "shop", "table": "lines", "type": "update", "data": {"id": 1, "order_id": 2}});
    try_out("maxwell", minimal)
        .await
        .refused(422, "missing_key", "binlog_row_image=FULL");

    let vitess = json!({"after": {"id": 1}, "source": {"connector": "vitess", "db": "", "keyspace": "shop", "table": "orders"}, "op": "c"});
    assert_eq!(
        try_out("debezium", vitess).await.each("key"),
        json!(["shop.orders.1"])
    );
    let column = json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "0"}, "field": "order_id"});
    let numeric = json!({
        "schema": {"fields": [{"field": "after", "fields": [column]}]},
        "payload": {"after": {"order_id": "A+k="}, "source": {"connector": "postgresql", "db": "shop", "schema": "public", "table": "lines"}, "op": "c"},
    });
    assert_eq!(
        try_out("debezium", numeric).await.each("key"),
        json!(["1001"])
    );

    let spaced =
        json!({"after": {"id": 1}, "source": {"db": "hr", "table": "staff list"}, "op": "c"});
    assert_eq!(
        try_out("by-table", spaced).await.each("topic"),
        json!(["cdc.staff_list"])
    );
}

#[tokio::test]
async fn rest_proxys_clients_find_their_routes() {
    let gateway = Gateway::dev("topics: {t: {partitions: 2, allow_partition: true}}").await;
    gateway.get("/").await.ok();
    let request = gateway
        .client
        .post(gateway.url("/topics/t/"))
        .header("content-type", "application/vnd.kafka.json.v2+json");
    Reply::of(request.body(r#"{"records":[{"value":1,"partition":"1"}]}"#))
        .await
        .ok();
    assert_eq!(
        gateway.get("/topics/t/partitions/1/offsets").await.ok(),
        json!({"beginning_offset": 0, "end_offset": 1})
    );
    assert_eq!(
        gateway.get("/topics/t/partitions/2/offsets").await.json["error_code"],
        40402
    );
    let listed = gateway.get("/v3/clusters/c/topics").await.ok();
    assert_eq!(listed["data"][0]["partitions_count"], 2);
    assert_eq!(
        gateway.get("/v3/clusters/c/topics/t").await.ok(),
        listed["data"][0]
    );
}

#[tokio::test]
async fn every_example_of_the_api_document_is_written() {
    let gateway = Gateway::demo().await;
    let document = gateway.get("/openapi.json").await.ok();
    let mut examples = 0;
    for route in ["events", "records"] {
        let operation = &document["paths"][format!("/v1/topics/{{topic}}/{route}")]["post"];
        for (media_type, content) in operation["requestBody"]["content"].as_object().unwrap() {
            assert_ne!(content["schema"], json!({}), "{media_type}");
            let example = &content["example"];
            let body = example
                .as_str()
                .map_or_else(|| example.to_string(), str::to_owned);
            Reply::of(
                gateway
                    .request(&format!("orders/{route}"), body)
                    .header("content-type", media_type),
            )
            .await
            .ok();
            examples += 1;
        }
    }
    assert_eq!(examples, 5);
}

#[tokio::test]
async fn send_never_reports_other_records_than_the_files() {
    let gateway = Gateway::dev("topics: {t: {routing: {policy: pinned, partition: 0}}, whole: {routing: {policy: pinned, partition: 0}, split: none}}").await;
    for (topic, content, cause) in [
        ("t", "[{\"a\":1},{\"a\":2}]", "jq -c"),
        ("t", "[1,2]\n", "jq -c"),
        ("whole", "{}\n{}\n", "`split: none`"),
    ] {
        gateway.write("events", content);
        let ran = run(binary()
            .args(["send", "--url", &gateway.url(""), "--topic", topic])
            .arg(gateway.path("events")));
        assert_ne!(ran.code, 0);
        assert_contains(&ran.err, cause);
    }
    assert_eq!(gateway.metric("keyway_events_total").await, 0.0);
}
