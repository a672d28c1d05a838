//! Callers that share a topic, or an entrance, and cannot touch each other.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use rdkafka::Message;
use serde_json::{Value, json};

use crate::{
    moves::Deployment,
    support::{
        assert_contains,
        cluster::{Cluster, header_values},
        gateway::{Gateway, Reply},
        keyway,
    },
};

/// One name is the start of the other.
const TENANTS: [&str; 2] = ["acme", "acme2"];
pub const AUTH: &str = "auth: {tokens: [
  {name: acme-prod, token: token-of-acme, topics: ['*'], claims: {tenant: acme}},
  {name: acme2-prod, token: token-of-acme2, topics: ['*'], claims: {tenant: acme2}},
  {name: dotted, token: token-of-dotted, topics: ['*'], claims: {tenant: acme.1}},
  {name: operator, token: token-of-operator, topics: ['*'], admin: true}]}";

async fn post(gateway: &Gateway, tenant: &str, route: &str, body: Value) -> Reply {
    Reply::of(
        gateway
            .request(route, body.to_string())
            .bearer_auth(format!("token-of-{tenant}")),
    )
    .await
}

/// A request in which `tenant` names keys, partitions, ids and headers at random. Each record says who sent it.
fn attempt(
    rng: &mut fastrand::Rng,
    gateway: &Gateway,
    topic: &str,
    tenant: &str,
    id: usize,
) -> reqwest::RequestBuilder {
    let k = rng.u8(..2);
    let other = TENANTS[usize::from(tenant == TENANTS[0])];
    let key = [
        format!("{tenant}.{k}"),
        format!("{other}.{k}"),
        format!("{k}"),
        other.to_owned(),
    ][rng.usize(..4)]
    .clone();
    let value = [
        json!({"k": k}),
        json!({"k": format!("{other}.{k}")}),
        json!({"tenant": other}),
        Value::Null,
    ][rng.usize(..4)]
    .clone();
    let forged = ["keyway-caller", "Keyway-Caller", "x-note", "x-note"][rng.usize(..4)];
    let partition = rng.bool().then(|| rng.u8(..3));
    let native =
        |route: &str, body: Value| gateway.request(&format!("{topic}/{route}"), body.to_string());
    let proxy = |path: String, media_type: &str, body: Value| {
        gateway
            .client
            .post(gateway.url(&path))
            .header("content-type", media_type)
            .body(body.to_string())
    };
    let base64 = |text: &str| STANDARD.encode(text);
    let headers = json!([{"name": forged, "value": other}]);
    let v3 = json!({"id": "1", "key": {"type": "STRING", "data": key}, "value": {"type": "JSON", "data": value}, "partition_id": partition, "headers": [{"name": forged, "value": base64(other)}]});
    let request = match rng.u8(..11) {
        0 => native("events", json!([value])),
        1 => native(&format!("events?key={key}"), json!([value])),
        2 => native("events", json!([value])).header("keyway-key", &key),
        3 => native("records", json!({"records": [{"key": key, "value": value, "partition": partition, "headers": headers, "id": id}]})),
        4 => native("records", json!({"records": [{"key_base64": base64(&key), "tombstone": true, "partition": partition}]})),
        5 => native("events", json!({"specversion": "1.0", "id": id.to_string(), "source": "/s", "type": "t", "partitionkey": key, "data": value})).header("content-type", "application/cloudevents+json"),
        6 => native("events", value).header("ce-specversion", "1.0").header("ce-id", id).header("ce-source", "/b").header("ce-type", "t").header("ce-partitionkey", &key),
        7 => proxy(format!("/topics/{topic}"), "application/vnd.kafka.json.v2+json", json!({"records": [{"key": key, "value": value, "headers": [{"key": forged, "value": base64(other)}]}]})),
        8 => proxy(format!("/topics/{topic}/partitions/1"), "application/vnd.kafka.binary.v2+json", json!({"records": [{"key": base64(&key), "value": null}]})),
        9 => proxy(format!("/v3/clusters/c/topics/{topic}/records"), "application/json", v3),
        _ => proxy(format!("/v3/clusters/c/topics/{topic}/records:batch"), "application/json", json!({"entries": [v3]})),
    };
    request
        .bearer_auth(format!("token-of-{tenant}"))
        .header("x-sender", tenant)
        .header("keyway-caller", other)
        .header("idempotency-key", id)
}

async fn try_every_way(settings: &str) {
    let mut deployment = Deployment::new(Cluster::shared().await, 3, 2).await;
    deployment.edit(&format!("partitions: 3, key: '{{caller:tenant}}.{{/k}}', caller_header: true, copy_headers: [x-sender], {settings}"));
    for replica in &mut deployment.replicas {
        let file = std::fs::read_to_string(replica.path("keyway.yaml")).unwrap();
        replica.write("keyway.yaml", file + AUTH);
        replica.start().await;
    }
    let Deployment {
        topic,
        cluster,
        replicas,
        ..
    } = &deployment;
    let mut rng = fastrand::Rng::with_seed(29);
    let mut statuses = BTreeSet::new();
    for id in 0..400 {
        // Both send the same id, and each only once, so any duplicate or conflict would be the other's doing.
        let seed = rng.u64(..);
        for tenant in TENANTS {
            let reply = Reply::of(attempt(
                &mut fastrand::Rng::with_seed(seed),
                &replicas[rng.usize(..2)],
                topic,
                tenant,
                id,
            ))
            .await;
            assert!(
                !reply.text.contains("duplicate")
                    && !reply.text.contains("id_conflict")
                    && reply.status < 500,
                "{}",
                reply.text
            );
            statuses.insert(reply.status);
        }
    }
    assert!(
        statuses.is_superset(&[200, 403, 422].into()),
        "{statuses:?}"
    );
    let records = cluster.read(topic);
    assert!(records.len() > 100 && records.iter().any(|record| record.payload().is_none()));
    for record in &records {
        let sender = &header_values(record, "x-sender")[0];
        assert!(
            record
                .key()
                .unwrap()
                .starts_with(format!("{sender}.").as_bytes()),
            "{record:?}"
        );
        assert_eq!(
            header_values(record, "keyway-caller"),
            [format!("{sender}-prod")]
        );
    }

    let config = replicas[0].path("keyway.yaml");
    assert_contains(
        &keyway(
            &format!("find --config {} --topic {topic} acme2.1", config.display()),
            &[],
        )
        .out,
        "(tombstone)",
    );
    assert_eq!(
        keyway(
            &format!("plan --config {} --topic {topic}", config.display()),
            &[]
        )
        .err,
        ""
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn two_tenants_try_every_way_to_name_a_key_and_stay_apart() {
    try_every_way("delivery: exactly_once, pace: {by: '{caller:tenant}', rate: 100000}").await;
    try_every_way("allow_partition: true").await;
}

#[tokio::test]
async fn a_rule_reads_the_caller_and_places_its_tombstones_too() {
    let routing = "{policy: rules, rules: [{when: {caller: tenant, equals: acme}, partition: 2}], otherwise: {partition: 0}}";
    let gateway = Gateway::dev(&format!("{AUTH}\ntopics: {{t: {{partitions: 3, key: '{{caller:tenant}}.{{/k}}', routing: {routing}, on_invalid: {{dead_letter: dead}}}}}}")).await;
    let records =
        |key: &str| json!({"records": [{"value": {"k": 1}}, {"key": key, "tombstone": true}]});
    assert_eq!(
        post(&gateway, "acme", "t/records", records("acme.1"))
            .await
            .each("partition"),
        json!([2, 2])
    );
    assert_eq!(
        post(&gateway, "acme2", "t/records?dry_run", records("acme2.1"))
            .await
            .each("partition"),
        json!([0, 0])
    );
    post(&gateway, "acme", "t/records", records("acme2.1"))
        .await
        .refused(403, "forbidden", "start with \"acme.\"");
    post(&gateway, "dotted", "t/events", json!({"k": 1}))
        .await
        .refused(403, "forbidden", "separator");
    post(&gateway, "operator", "t/events?key=acme.1", json!({}))
        .await
        .refused(403, "forbidden", "lacks the claim `tenant`");
    post(&gateway, "acme", "t/redrive", json!({}))
        .await
        .refused(400, "malformed", "keyway redrive");
    let envelope = json!({"letter": "dead@0", "request": {"caller": {"tenant": "acme2"}}, "is_dry_run": false});
    let forged = gateway
        .request("t/redrive", r#"{"k":1}"#)
        .bearer_auth("token-of-acme")
        .header("keyway-redrive", STANDARD.encode(envelope.to_string()));
    Reply::of(forged).await.refused(403, "forbidden", "admin");
    let tried = gateway
        .client
        .post(gateway.admin_url("/v1/topics/t/route?key=acme.1"))
        .bearer_auth("token-of-operator");
    assert_eq!(
        Reply::of(tried.body(r#"{"k":1}"#)).await.each("partition"),
        json!([2])
    );
}

#[tokio::test]
async fn a_destination_that_is_named_after_a_tenant_is_that_tenants_alone() {
    let gateway = Gateway::dev(&format!("{AUTH}\ntopics: {{t-in: {{destination: 't-{{caller:tenant}}'}}, 't-*': {{partitions: 1, key: '{{/k}}', create: {{}}}}}}")).await;
    assert_eq!(
        post(&gateway, "acme2", "t-in/events", json!({"k": 1}))
            .await
            .each("topic"),
        json!(["t-acme2"])
    );
    post(&gateway, "acme2", "t-acme2/events", json!({"k": 1}))
        .await
        .ok();
    for topic in ["t-acme2", "t-nobody"] {
        post(
            &gateway,
            "acme",
            &format!("{topic}/events"),
            json!({"k": 1}),
        )
        .await
        .refused(403, "forbidden", "not the caller's own");
    }
    post(&gateway, "operator", "t-in/events", json!({"k": 1}))
        .await
        .refused(403, "forbidden", "`tenant`");
    let listed = Reply::of(
        gateway
            .client
            .get(gateway.url("/v1/topics"))
            .bearer_auth("token-of-acme"),
    )
    .await;
    assert!(!listed.ok().to_string().contains("acme2"));
}

#[test]
fn a_file_that_would_not_keep_tenants_apart_is_refused() {
    for (auth, topic, cause) in [
        ("", "key: '{caller:name}.{/k}'", "need `auth`"),
        ("", "caller_header: true", "need `auth`"),
        (
            AUTH,
            "key: '{caller:name}.{/k}', keyless: round_robin",
            "belong to no caller",
        ),
        (AUTH, "key: '{/k}.{caller:name}'", "put `caller:` before"),
        (AUTH, "copy_headers: [Keyway-Caller]", "the gateway's own"),
    ] {
        let file = format!(
            "kafka: {{brokers: [127.0.0.1:1]}}\n{auth}\ntopics: {{t: {{partitions: 1, {topic}}}}}"
        );
        assert_contains(
            &keyway("check --offline --config k.yaml", &[("k.yaml", &file)]).err,
            cause,
        );
    }
}
