//! Entrances on the in-memory broker.

use serde_json::{Value, json};

use crate::support::gateway::{Gateway, Reply};

const BY_TENANT: &str = "topics:\n  in: {destination: 'tenant-{/tenant}'}\n  tenant-*: {partitions: 4, key: '{/id}', create: {}}";

fn lines(tenants: &[&str]) -> String {
    tenants
        .iter()
        .map(|tenant| format!("{}\n", json!({"tenant": tenant, "id": "k"})))
        .collect()
}

#[tokio::test]
async fn one_request_reaches_many_topics_and_each_key_keeps_its_order() {
    let gateway = Gateway::dev(BY_TENANT).await;
    let reply = gateway
        .post("in/events", lines(&["b", "a", "b", "c", "a", "b"]))
        .await;
    assert_eq!(
        reply.each("topic"),
        json!([
            "tenant-b", "tenant-a", "tenant-b", "tenant-c", "tenant-a", "tenant-b"
        ])
    );
    assert_eq!(reply.each("offset"), json!([0, 0, 1, 0, 1, 2]));
    let direct = gateway.post("tenant-a/events", lines(&["a"])).await;
    assert_eq!(direct.each("partition")[0], reply.each("partition")[1]);
    gateway.finish().await;
}

#[tokio::test]
async fn one_bad_event_refuses_the_whole_request() {
    let gateway = Gateway::dev(BY_TENANT).await;
    for (bad, code, detail) in [
        (
            r#"{"id":"k"}"#,
            "unroutable",
            "event 1: no destination: /tenant",
        ),
        (
            r#"{"tenant":"x/../y","id":"k"}"#,
            "unroutable",
            "is no topic's name",
        ),
        (r#"{"tenant":"z"}"#, "missing_key", "event 1: no key"),
    ] {
        gateway
            .post("in/events", lines(&["a"]) + bad)
            .await
            .refused(422, code, detail);
    }
    assert_eq!(gateway.get("/topics").await.ok(), json!(["in"]));
    gateway.finish().await;
}

#[tokio::test]
async fn a_destination_must_be_served_and_be_no_entrance() {
    let gateway = Gateway::dev("topics:\n  in: {destination: '{/tenant}'}\n  '*': {partitions: 1, key: '{/id}', create: {}}").await;
    for (name, detail) in [
        ("in", "an entrance itself"),
        ("__consumer_offsets", "matches no entry"),
    ] {
        gateway
            .post("in/events", lines(&[name]))
            .await
            .refused(422, "unroutable", detail);
    }
}

#[tokio::test]
async fn the_caller_needs_the_right_to_both_names() {
    let auth = "auth: {tokens: [{name: a, token: a, topics: [in, tenant-a]}, {name: b, token: b, topics: [tenant-a]}]}\n";
    let gateway = Gateway::dev(&format!("{auth}{BY_TENANT}")).await;
    let send = async |token: &str, tenants: &[&str]| {
        Reply::of(
            gateway
                .request("in/events", lines(tenants))
                .bearer_auth(token),
        )
        .await
    };
    send("b", &["a"]).await.refused(403, "forbidden", "\"in\"");
    send("a", &["a", "b"])
        .await
        .refused(403, "forbidden", "tenant-b");
    assert_eq!(send("a", &["a"]).await.each("offset"), json!([0]));
}

#[tokio::test]
async fn the_dead_letter_topic_takes_what_the_entrance_or_a_destination_cannot() {
    let gateway = Gateway::dev(
        "topics:\n  in: {destination: 't-{/tenant}', on_invalid: {dead_letter: dead}}\n  t-a: {partitions: 1, key: '{/id}'}\n  t-*: {partitions: 1}",
    )
    .await;
    let body = lines(&["a", "absent"]) + "{\"tenant\":\"a\"}\n{\"id\":1}\n" + &lines(&["a"]);
    let reply = gateway.post("in/events", body).await;
    assert_eq!(
        reply.each("status"),
        json!(["written", "skipped", "skipped", "skipped", "written"])
    );
    assert_eq!(
        reply.each("topic"),
        json!(["t-a", "dead", "dead", "dead", "t-a"])
    );
    assert_eq!(reply.each("offset"), json!([0, 0, 1, 2, 1]));
    gateway.finish().await;
}

#[tokio::test]
async fn cloudevents_choose_their_topic_by_an_attribute() {
    let gateway = Gateway::dev("topics:\n  in: {destination: 'ce.{ce:type}'}\n  ce.*: {partitions: 2, key: '{ce:subject}.{/n}', create: {}}").await;
    let event = |kind: &str| json!({"specversion": "1.0", "id": "1", "source": "s", "type": kind, "subject": "k", "data": {"n": 7}});
    let batch = gateway.request(
        "in/events?dry_run",
        json!([event("paid"), event("sent")]).to_string(),
    );
    let reply = Reply::of(batch.header("content-type", "application/cloudevents-batch+json")).await;
    assert_eq!(reply.each("topic"), json!(["ce.paid", "ce.sent"]));
    assert_eq!(reply.each("key"), json!(["k.7", "k.7"]));
}

async fn route_changes(format: &str, changes: Value) -> Reply {
    let gateway = Gateway::dev(&format!(
        "topics:\n  in: {{format: {format}, destination: 'cdc.{{cdc:database}}.{{cdc:table}}', cdc: {{unknown_table: table}}}}\n  cdc.*: {{partitions: 3, create: {{}}}}"
    ))
    .await;
    gateway.post("in/events", changes).await
}

#[tokio::test]
async fn canals_rows_and_schema_changes_go_to_their_tables_topics() {
    let reply = route_changes("canal", json!([
        {"database": "shop", "table": "a", "type": "INSERT", "pkNames": ["id"], "data": [{"id": "1"}, {"id": "2"}]},
        {"database": "shop", "table": "b", "type": "ALTER", "isDdl": true},
        {"database": "shop", "table": "", "type": "QUERY", "isDdl": true},
    ]))
    .await;
    assert_eq!(
        reply.each("status"),
        json!(["written", "written", "skipped"])
    );
    assert_eq!(reply.each("records")[0][1]["topic"], "cdc.shop.a");
    assert_eq!(reply.each("topic")[1], "cdc.shop.b");
}

#[tokio::test]
async fn maxwells_rows_and_schema_changes_go_to_their_tables_topics() {
    let reply = route_changes(
        "maxwell",
        json!([
            {"database": "shop", "table": "a", "type": "insert", "data": {"id": 1}},
            {"database": "shop", "table": "b", "type": "table-alter"},
        ]),
    )
    .await;
    assert_eq!(reply.each("topic"), json!(["cdc.shop.a", "cdc.shop.b"]));
}

#[tokio::test]
async fn a_statement_of_debeziums_goes_to_every_table_that_it_names() {
    let reply = route_changes("debezium", json!([
        {"op": "c", "source": {"db": "shop", "schema": "public", "table": "a"}, "after": {"id": 1}},
        {"ddl": "DROP TABLE a, b", "source": {"db": "shop", "table": "a,b"}},
    ]))
    .await;
    assert_eq!(reply.each("topic")[0], "cdc.shop.a");
    let records = &reply.each("records")[1];
    assert_eq!(
        [&records[0]["topic"], &records[1]["topic"]],
        ["cdc.shop.a", "cdc.shop.b"]
    );
}

#[tokio::test]
async fn a_key_from_the_entrance_takes_the_destinations_encoding() {
    let gateway = Gateway::dev("topics:\n  in: {destination: 't-{/tenant}', key: '{/id}'}\n  t-a: {partitions: 4, key_encoding: json}").await;
    let reply = gateway
        .post(
            "in/events?dry_run",
            r#"[{"tenant":"a","id":7},{"tenant":"a","id":"7"}]"#,
        )
        .await;
    assert_eq!(reply.each("key"), json!(["7", "\"7\""]));
}
