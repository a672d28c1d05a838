use rdkafka::Message;
use serde_json::json;

use super::{Registry, note, order};
use crate::support::{
    assert_contains, cluster::Cluster, eventually, gateway::Gateway, json_server, keyway,
};

const ORDERS: &str = "topics: {orders: {partitions: 4, key: '{/id}', schema: {value: {}}}}";

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_new_version_is_followed_and_turns_no_retry_into_a_conflict() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let (registry, _host) = Registry::alone().await;
    let subject = format!("{topic}-value");
    registry.register(&subject, "AVRO", order(&[])).await;
    let gateway = cluster
        .gateway(&format!(
            "schema_registry: {{url: '{}', refresh: 100ms}}\ntopics:\n  {topic}: \
             {{partitions: 1, key: '{{/id}}', id: '{{/id}}', delivery: exactly_once, schema: {{value: {{}}}}}}",
            registry.url
        ))
        .await;
    let route = format!("{topic}/events");
    eventually("the first event is written", async || {
        gateway.post(&route, r#"{"id":"a"}"#).await.status == 200
    })
    .await;
    registry.register(&subject, "AVRO", order(&[note()])).await;
    eventually("the new field is taken", async || {
        gateway
            .post(&route, r#"{"id":"b","note":"n"}"#)
            .await
            .status
            == 200
    })
    .await;
    assert_eq!(
        gateway
            .post(&route, r#"{"id":"a"}"#)
            .await
            .each("duplicate"),
        json!([true])
    );
    let records = cluster.read(&topic);
    let values: Vec<_> = records
        .iter()
        .map(|record| record.payload().unwrap())
        .collect();
    assert_eq!(
        values,
        [&b"\0\0\0\0\x01\x02a"[..], b"\0\0\0\0\x02\x02b\x02\x02n"]
    );
}

#[tokio::test]
async fn a_misfit_names_its_event_and_field_or_goes_to_the_dead_letter_topic() {
    let lenient = "lenient: {partitions: 1, key: '{/id}', schema: {value: {subject: orders-value}}, on_invalid: {dead_letter: dead}}";
    let gateway = Gateway::dev(&ORDERS.replace("{orders:", &format!("{{{lenient}, orders:"))).await;
    Registry::of(&gateway)
        .await
        .register("orders-value", "AVRO", order(&[note()]))
        .await;
    let events = r#"[{"id":"a"},{"id":"b","note":5}]"#;
    gateway.post("orders/events", events).await.refused(
        422,
        "schema_mismatch",
        "event 1: the value does not fit schema 1 at /note",
    );
    gateway
        .post("orders/events?key=k", "plain text")
        .await
        .refused(422, "schema_mismatch", "it is not JSON");
    assert_eq!(
        gateway.post("lenient/events", events).await.each("status"),
        json!(["written", "skipped"])
    );
    gateway
        .post(
            "orders/records",
            json!({"records": [{"key": "a", "tombstone": true}]}),
        )
        .await
        .ok();
    gateway.finish().await;
}

#[tokio::test]
async fn known_schemas_are_served_while_the_registry_is_down_and_unknown_ones_get_503() {
    let (registry, host) = Registry::alone().await;
    registry.register("orders-value", "AVRO", order(&[])).await;
    let settings = format!(
        "schema_registry: {{url: '{}', refresh: 100ms}}\ntopics: {{'*': {{partitions: 1, key: '{{/id}}', create: {{}}, schema: {{value: {{}}}}}}}}",
        registry.url
    );
    let gateway = Gateway::dev(&settings).await;
    gateway.post("orders/events", r#"{"id":"a"}"#).await.ok();
    gateway
        .post("absent/events", r#"{"id":"a"}"#)
        .await
        .refused(503, "schema_unavailable", "`absent-value`");
    drop(host);
    gateway
        .reloads("success", || {
            gateway.configure(&format!("{settings}\nrequest_timeout: 9s"))
        })
        .await;
    eventually("a refresh has failed", async || {
        gateway.post("orders/events", r#"{"id":"a"}"#).await.ok();
        gateway.log().contains("stays in use")
    })
    .await;
    gateway.post("orders/events", r#"{"id":"a"}"#).await.ok();
    gateway.post("other/events", r#"{"id":"a"}"#).await.refused(
        503,
        "schema_unavailable",
        "schema registry cannot be reached",
    );
}

#[tokio::test]
async fn the_registry_gets_basic_or_bearer_credentials() {
    let url = json_server(|authorization| match authorization {
        "Basic dTpodW50ZXIy" | "Bearer hunter2" => (
            200,
            json!({"id": 9, "version": 1, "schema": order(&[]).to_string()}),
        ),
        _ => (401, json!({"error_code": 401, "message": "Unauthorized"})),
    });
    for (credentials, status) in [
        ("username: u, password: hunter2", 200),
        ("token: hunter2", 200),
        ("token: hunter2x", 503),
    ] {
        let gateway = Gateway::dev(&format!(
            "schema_registry: {{url: '{url}', {credentials}}}\n{ORDERS}"
        ))
        .await;
        let reply = gateway.post("orders/events", r#"{"id":"a"}"#).await;
        assert_eq!(reply.status, status, "{}", reply.text);
        assert!(!(reply.text + &gateway.log()).contains("hunter2"));
    }
}

#[tokio::test]
async fn a_key_schema_frames_keys_however_they_come_and_rules_read_their_text() {
    let (registry, _host) = Registry::alone().await;
    registry.register("t-key", "AVRO", json!("long")).await;
    let rules =
        "routing: {policy: rules, rules: [{name: seven, when: {key: {in: [7]}}, partition: 3}]}";
    let gateway = Gateway::dev(&format!(
        "schema_registry: {{url: '{}'}}\ntopics: {{t: {{partitions: 4, key: '{{/id}}', schema: {{key: {{version: 1}}}}, {rules}}}}}",
        registry.url
    ))
    .await;
    for (route, body) in [
        ("t/events?dry_run", r#"{"id":7}"#),
        ("t/events?dry_run&key=7", "{}"),
        ("t/events?dry_run", r#"{"id":"7"}"#),
    ] {
        let routed = gateway.post(route, body).await.ok()["results"][0].take();
        assert_eq!(
            [&routed["key"], &routed["key_base64"], &routed["rule"]],
            ["7", "AAAAAAEO", "seven"]
        );
    }
    gateway.post("t/events", r#"{"id":"x"}"#).await.refused(
        422,
        "schema_mismatch",
        "the key does not fit",
    );
}

#[tokio::test]
async fn the_id_of_a_key_schema_is_in_the_fingerprint_and_guards_a_reload() {
    let (registry, _host) = Registry::alone().await;
    registry.register("t-key", "AVRO", json!("long")).await;
    registry.register("t-key", "AVRO", json!("string")).await;
    registry.register("same-key", "AVRO", json!("long")).await;
    let settings = |key: &str| {
        format!(
            "schema_registry: {{url: '{}'}}\ntopics: {{t: {{partitions: 4, schema: {{key: {key}}}}}}}",
            registry.url
        )
    };
    let gateway = Gateway::dev(&settings("{version: 1}")).await;
    gateway.post("t/events?key=1", "x").await.ok();
    gateway
        .reloads("failure", || gateway.configure(&settings("{version: 2}")))
        .await;
    gateway
        .reloads("success", || {
            gateway.configure(&settings("{subject: same-key, version: 1}"))
        })
        .await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_replica_with_another_key_schema_frames_keys_as_the_fleet_does() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let fleet = Cluster::fresh_name();
    let (registry, _host) = Registry::alone().await;
    registry.register("k", "AVRO", json!("string")).await;
    registry
        .register("k", "AVRO", json!(["null", "string"]))
        .await;
    for version in [1, 2] {
        let schema = format!("schema: {{key: {{subject: k, version: {version}}}}}");
        let settings = format!(
            "fleet: {{topic: {fleet}}}\nschema_registry: {{url: '{}'}}\ntopics: {{{topic}: {{partitions: 1, {schema}}}}}",
            registry.url
        );
        cluster
            .gateway(&settings)
            .await
            .post(&format!("{topic}/events?key=a"), "x")
            .await
            .ok();
    }
    let records = cluster.read(&topic);
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| record.key().unwrap())),
        [b"\0\0\0\0\x01\x02a"; 2]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn check_tests_subjects_and_rights() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let (registry, _host) = Registry::alone().await;
    let check = |url: &str| {
        let file = format!(
            "kafka: {{{}}}\nschema_registry: {{url: '{url}'}}\ntopics: {{{topic}: {{partitions: 1, schema: {{value: {{subject: s}}}}}}}}",
            cluster.listener(0)
        );
        keyway("check --config k.yaml", &[("k.yaml", &file)])
    };
    assert_contains(
        &check(&registry.url).err,
        "the subject `s`, since the schema registry does not have it",
    );
    assert_contains(
        &check(&json_server(|_| (403, json!({})))).err,
        "denies it to the gateway",
    );
    registry
        .register("s", "PROTOBUF", "syntax = 'proto3'; message M {}")
        .await;
    assert_contains(
        &check(&registry.url).out,
        "values have schema 1, which is Protobuf",
    );
}

#[test]
fn check_names_what_is_wrong_with_the_settings() {
    for (settings, schema, cause) in [
        ("", "{value: {}}", "needs a registry"),
        (
            "schema_registry: {url: 'http://r'}",
            "{key: {}}",
            "give `version` a number",
        ),
        (
            "schema_registry: {url: 'http://r', token: t}",
            "{}",
            "must be `https`",
        ),
        (
            "schema_registry: {url: 'https://u:hunter2@r'}",
            "{}",
            "as `username` and `password`",
        ),
        (
            "schema_registry: {url: 'registry:8081'}",
            "{}",
            "expected a URL",
        ),
    ] {
        let file = format!(
            "kafka: {{brokers: ['127.0.0.1:1']}}\n{settings}\ntopics: {{t: {{partitions: 1, schema: {schema}}}}}"
        );
        let ran = keyway("check --offline --config k.yaml", &[("k.yaml", &file)]);
        assert_contains(&ran.err, cause);
        assert!(!ran.err.contains("hunter2"));
    }
}
