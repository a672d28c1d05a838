//! With no safety setting in the file, nothing is lost, reordered or leaked.

mod fleet;

use serde_json::{Value, json};

use crate::{
    schemas::{Registry, order},
    support::{
        assert_contains,
        cluster::Cluster,
        eventually,
        gateway::{Gateway, Reply},
        keyway,
    },
};

fn refusal_of(settings: &str, table: &str) -> String {
    let file = format!("kafka: {{brokers: [127.0.0.1:1]}}\n{settings}");
    let served = keyway(
        "serve --config k.yaml",
        &[("k.yaml", &file), ("keys.csv", table)],
    );
    assert_eq!(served.code, 2, "{}", served.err);
    served.err
}

#[test]
fn a_file_that_would_leak_or_misplace_keys_is_not_served() {
    let lookup = "partitions: 4, routing: {policy: rules, rules: [{lookup: keys.csv}]}";
    for (topics, table, cause) in [
        (
            "t: {partitions: 1, key: '{header:Authorization}'}".into(),
            "",
            "carries credentials",
        ),
        (
            "t: {partitions: 1, delivery: exactly_once, id: '{header:Cookie}'}".into(),
            "",
            "carries credentials",
        ),
        (
            "'t-*': {partitions: 1}, 't-pay-*': {partitions: 1}".into(),
            "",
            "`t-*` comes first",
        ),
        (
            "'app-*-changelog': {partitions: 1}".into(),
            "",
            "no pattern reaches `*-changelog`",
        ),
        (
            format!("t: {{{lookup}}}"),
            "key,old partition,new partition\na,1,2\n",
            "could be the partition",
        ),
    ] {
        assert_contains(&refusal_of(&format!("topics: {{{topics}}}"), table), cause);
    }
}

#[tokio::test]
async fn a_schema_with_a_write_rule_is_refused_unless_the_rule_is_ignored() {
    let (registry, host) = Registry::alone().await;
    registry.register("t-value", "AVRO", order(&[])).await;
    let file = |ignored: &str| {
        let url = &registry.url;
        format!(
            "schema_registry: {{url: '{url}', refresh: 100ms, ignore_rules: [{ignored}]}}\ntopics: {{t: {{partitions: 1, key: '{{/id}}', schema: {{value: {{}}}}}}}}"
        )
    };
    let gateway = Gateway::dev(&file("")).await;
    let event = json!({"id": "a"});
    gateway.post("t/events", &event).await.ok();

    let rules = json!([{"name": "on-read", "mode": "READ"}, {"name": "off", "mode": "WRITE", "disabled": true}, {"name": "pii", "type": "ENCRYPT", "mode": "WRITEREAD"}]);
    let body = json!({"schema": order(&[]).to_string(), "ruleSet": {"domainRules": rules}});
    Reply::of(
        host.client
            .post(format!("{}/subjects/t-value/versions", registry.url))
            .body(body.to_string()),
    )
    .await
    .ok();
    eventually("the new version is refused", async || {
        gateway
            .post("t/events", &event)
            .await
            .text
            .contains(r#"write rule \"pii\""#)
    })
    .await;

    gateway
        .reloads("success", || gateway.configure(&file("pii")))
        .await;
    gateway.post("t/events", &event).await.ok();
}

#[tokio::test]
async fn a_foreign_page_can_neither_write_nor_read_keys() {
    let gateway =
        Gateway::dev("cors_origins: ['https://shop.example']\ntopics: {t: {partitions: 1}}").await;
    let own = gateway.url("");
    let post = |origin: &str| {
        gateway
            .request("t/events?key=k", "x")
            .header("origin", origin)
    };
    for origin in ["https://other.example", "null"] {
        Reply::of(post(origin))
            .await
            .refused(403, "forbidden", "cors_origins");
    }
    let rebound = post("http://other.example:8080").header("host", "other.example:8080");
    Reply::of(rebound)
        .await
        .refused(403, "forbidden", "cors_origins");
    for origin in ["https://shop.example", &own, "eventgrid.azure.net"] {
        Reply::of(post(origin)).await.ok();
    }
    for (path, host, status) in [
        ("/v1/topics/t/skew", "other.example", 403),
        ("/v1/topics/t/skew", "localhost:8081", 200),
        ("/metrics", "other.example", 200),
    ] {
        let reply = Reply::of(
            gateway
                .client
                .get(gateway.admin_url(path))
                .header("host", host),
        )
        .await;
        assert_eq!(reply.status, status, "{path} on {host}");
    }
}

#[tokio::test]
async fn a_change_that_cannot_be_in_order_with_its_row_is_refused_until_the_file_decides() {
    let gateway = Gateway::dev(
        "topics:\n  canal: {partitions: 12, format: canal}\n  \
         decided: {partitions: 12, format: canal, cdc: {ddl: broadcast, tables: {d.t: {columns: []}}}}\n  \
         pg: {partitions: 12, format: debezium, cdc: {tables: {d.s.t: {columns: [order_id]}}}}\n  \
         covered: {partitions: 12, format: debezium, cdc: {ddl: table, tables: {d.s.t: {columns: [order_id], identity_covers_key: true}}}}",
    )
    .await;
    let source = json!({"connector": "postgresql", "db": "d", "schema": "s", "table": "t"});
    let delete = |before: Value| json!({"op": "d", "before": before, "source": source});
    let minimal = json!({"database": "d", "table": "t", "type": "UPDATE", "pkNames": null, "data": [{"seats": "2"}], "old": [{"seats": null}]});
    for (plain, decided, message, cause) in [
        (
            "canal",
            "decided",
            json!({"database": "d", "table": "t", "type": "TRUNCATE", "isDdl": true}),
            "`cdc.ddl`",
        ),
        ("canal", "decided", minimal, "binlog_row_image=FULL"),
        (
            "pg",
            "covered",
            json!({"op": "t", "source": source}),
            "`cdc.ddl`",
        ),
        (
            "pg",
            "covered",
            delete(json!({"id": 7, "order_id": 0})),
            "identity_covers_key",
        ),
        (
            "pg",
            "covered",
            delete(json!({"id": 7, "order_id": 5})),
            "identity_covers_key",
        ),
    ] {
        let refused = gateway.post(&format!("{plain}/events"), &message).await;
        assert_eq!(refused.status, 422, "{message}");
        assert_contains(&refused.text, cause);
        gateway
            .post(&format!("{decided}/events"), &message)
            .await
            .ok();
    }
    let by_primary_key = delete(json!({"order_id": 5, "note": null, "amount": 0}));
    assert_eq!(
        gateway
            .post("pg/events?dry_run=true", by_primary_key)
            .await
            .each("key")[0],
        "d.s.t.5"
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_delivery_with_one_id_has_all_its_events_written_once_and_its_dead_letters_named() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let dead = cluster.topic(1).await;
    let settings = format!(
        "partitions: 1, key: '{{/k}}', delivery: exactly_once, id: '{{header:X-Delivery}}', on_id_conflict: keep_first, on_invalid: {{dead_letter: {dead}}}"
    );
    let gateway = cluster
        .gateway(&format!("topics: {{{topic}: {{{settings}}}}}"))
        .await;
    let events =
        json!([{"k": "a", "n": 1}, {"k": "a", "n": 2}, {"n": 0}, {"k": "a", "n": 3}, {"n": 0}]);
    for _ in 0..2 {
        let request = gateway.request(&format!("{topic}/events"), events.to_string());
        Reply::of(request.header("x-delivery", "d-1")).await.ok();
    }
    assert_eq!(
        cluster.values(&topic),
        [1, 2, 3].map(|n| json!({"k": "a", "n": n}).to_string())
    );

    let id = |letter: &rdkafka::message::OwnedMessage| {
        let mut headers =
            rdkafka::message::Headers::iter(rdkafka::Message::headers(letter).unwrap());
        headers
            .find(|header| header.key == "keyway-id")
            .unwrap()
            .value
            .unwrap()
            .to_vec()
    };
    let ids: Vec<_> = cluster.read(&dead).iter().map(id).collect();
    assert_eq!(ids[..2], ids[2..]);
    assert_ne!(ids[0], ids[1]);
}
