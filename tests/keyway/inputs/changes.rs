//! Change messages in the shapes that Debezium 3.7 gives them.

use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    gateway::{Gateway, Reply},
    keyway,
};

const DRY_RUN: &str = "t/events?dry_run=true";

fn topic(cdc: &str) -> String {
    format!("topics: {{t: {{partitions: 12, format: debezium, cdc: {{{cdc}}}}}}}")
}

fn change(op: &str, before: Value, after: Value) -> Value {
    let source =
        json!({"connector": "postgresql", "db": "shop", "schema": "public", "table": "lines"});
    json!({"before": before, "after": after, "source": source, "op": op})
}

fn delete(order_id: &Value) -> Value {
    change("d", json!({"id": 7, "order_id": order_id}), Value::Null)
}

#[tokio::test]
async fn a_delete_whose_key_is_a_filler_is_refused_for_every_column_type() {
    let gateway = Gateway::dev(&topic("tables: {shop.public.lines: {key: '{/order_id}'}}")).await;
    let fillers = json!([
        0, 0.0, "0.00", "", false, "00000000-0000-0000-0000-000000000000", "1970-01-01T00:00:00Z",
        "1970-01-01", "00:00:00Z", "{}", "AA==", "P0Y0M0DT0H0M0S", {"scale": 0, "value": "AA=="}, null
    ]);
    for filler in fillers.as_array().unwrap() {
        let insert = change("c", Value::Null, json!({"id": 7, "order_id": 42}));
        let reply = gateway
            .post("t/events", json!([insert, delete(filler)]))
            .await;
        assert_eq!(
            (reply.status, reply.json.get("results")),
            (422, None),
            "{filler}"
        );
        assert_contains(&reply.text, "REPLICA IDENTITY");
    }
    let only_the_key = change("d", json!({"note": null, "order_id": 42}), Value::Null);
    assert_eq!(
        gateway.post(DRY_RUN, only_the_key).await.each("key")[0],
        "42"
    );

    let mut from_mysql = delete(&json!(0));
    from_mysql["source"]["connector"] = json!("mysql");
    assert_eq!(gateway.post(DRY_RUN, from_mysql).await.each("key")[0], "0");
}

#[tokio::test]
async fn a_columns_default_is_a_filler_too_where_the_schema_states_it() {
    let gateway = Gateway::dev(&topic("tables: {shop.public.lines: {key: '{/order_id}'}}")).await;
    let columns = json!([{"field": "id"}, {"field": "order_id", "default": 5}]);
    let schema = json!({"type": "struct", "fields": [{"field": "before", "fields": columns}]});
    gateway
        .post(
            "t/events",
            json!({"schema": schema, "payload": delete(&json!(5))}),
        )
        .await
        .refused(422, "invalid_key", "REPLICA IDENTITY");
}

#[tokio::test]
async fn a_zero_is_a_key_where_the_identity_is_said_to_cover_it() {
    let entry = "tables: {shop.public.lines: {key: '{/order_id}', identity_covers_key: true}}";
    let gateway = Gateway::dev(&topic(entry)).await;
    assert_eq!(
        gateway.post(DRY_RUN, delete(&json!(0))).await.each("key")[0],
        "0"
    );
}

#[tokio::test]
async fn a_numeric_key_is_its_digits() {
    let insert = change(
        "c",
        Value::Null,
        json!({"id": {"scale": 0, "value": "A+k="}}),
    );
    for (entry, key) in [
        ("columns: [id]", "shop.public.lines.1001"),
        ("key: '{/id}'", "1001"),
    ] {
        let gateway = Gateway::dev(&topic(&format!(
            "tables: {{shop.public.lines: {{{entry}}}}}"
        )))
        .await;
        assert_eq!(
            gateway.post(DRY_RUN, &insert).await.each("key"),
            json!([key])
        );
    }
}

#[tokio::test]
async fn a_pattern_keys_shards_and_never_moves_keys_unasked() {
    let pattern = "tables: {'sh*.public.line*': {columns: [id]}}";
    let insert = change("c", Value::Null, json!({"id": 3}));
    let key = async |file: &str| {
        Gateway::dev(file)
            .await
            .post(DRY_RUN, &insert)
            .await
            .each("key")
    };
    assert_eq!(key(&topic(pattern)).await, json!(["shop.public.lines.3"]));

    let outranking = topic(&format!("{pattern}, unknown_table: table"));
    let file = format!("kafka: {{brokers: [127.0.0.1:1]}}\n{outranking}");
    let refusal = keyway("check --offline --config k.yaml", &[("k.yaml", &file)]).err;
    assert_contains(&refusal, "remove it to keep them where they are");
    let pin = refusal
        .split("pin `")
        .nth(1)
        .unwrap()
        .split('`')
        .next()
        .unwrap();
    let pinned = outranking.replace("partitions: 12", &format!("partitions: 12, {pin}"));
    assert_eq!(key(&pinned).await, json!(["shop.public.lines.3"]));
}

#[tokio::test]
async fn debeziums_cloudevents_are_keyed_as_changes_or_by_a_template() {
    let event = json!({
        "specversion": "1.0", "id": "name:pg;lsn:1", "source": "/debezium/postgresql/pg",
        "type": "io.debezium.connector.postgresql.DataChangeEvent", "datacontenttype": "application/json",
        "iodebeziumop": "c", "iodebeziumdb": "shop", "iodebeziumschema": "public", "iodebeziumtable": "lines",
        "iodebeziumtxId": "7", "iodebeziumtxid": null,
        "data": {"schema": {"type": "struct"}, "payload": {"before": null, "after": {"id": 42}}},
    });
    for (settings, key) in [
        (
            topic("tables: {shop.public.lines: {columns: [id]}}"),
            "shop.public.lines.42",
        ),
        (
            "topics: {t: {partitions: 12, key: '{/payload/after/id}'}}".to_owned(),
            "42",
        ),
    ] {
        let gateway = Gateway::dev(&settings).await;
        let request = gateway
            .client
            .post(gateway.url(&format!("/v1/topics/{DRY_RUN}")))
            .header("content-type", "application/cloudevents+json")
            .body(event.to_string());
        assert_eq!(Reply::of(request).await.each("key"), json!([key]));
    }
}

#[tokio::test]
async fn mongodbs_connector_is_named_as_unsupported() {
    let gateway = Gateway::dev(&topic("tables: {shop.carts: {columns: [_id]}}")).await;
    let source = json!({"connector": "mongodb", "db": "shop", "collection": "carts"});
    gateway
        .post(
            "t/events",
            json!({"after": "{\"_id\": 1}", "source": source, "op": "c"}),
        )
        .await
        .refused(422, "invalid_event", "MongoDB");
}
