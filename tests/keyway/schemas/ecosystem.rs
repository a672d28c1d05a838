//! What is stored is what Confluent's serializers would store, and one key has one encoding.

use rdkafka::Message;
use serde_json::{Value, json};

use super::{Registry, order};
use crate::support::{
    assert_contains, binary,
    cluster::Cluster,
    gateway::{Gateway, Reply},
    json_server, run,
};

struct Setup {
    cluster: Cluster,
    topic: String,
    registry: Registry,
    _host: Gateway,
}

impl Setup {
    async fn new() -> Self {
        let cluster = Cluster::shared().await;
        let (registry, _host) = Registry::alone().await;
        Self {
            topic: cluster.topic(12).await,
            cluster,
            registry,
            _host,
        }
    }

    async fn register(&self, role: &str, schema_type: &str, schema: impl ToString) -> u64 {
        self.registry
            .register(&format!("{}-{role}", self.topic), schema_type, schema)
            .await
    }

    async fn gateway(&self, settings: &str) -> Gateway {
        let Self {
            topic, registry, ..
        } = self;
        let file = format!(
            "schema_registry: {{url: '{}'}}\ntopics: {{{topic}: {{partitions: 12, {settings}}}}}",
            registry.url
        );
        self.cluster.gateway(&file).await
    }

    /// Each record's key and value.
    fn stored(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let bytes = |part: Option<&[u8]>| part.unwrap_or_default().to_vec();
        let records = self.cluster.read(&self.topic);
        records
            .iter()
            .map(|record| (bytes(record.key()), bytes(record.payload())))
            .collect()
    }

    fn find(&self, gateway: &Gateway, key: &str) -> String {
        let file = gateway.path("keyway.yaml");
        let ran = run(binary()
            .args(["find", "--topic", &self.topic, key, "--config"])
            .arg(file));
        ran.out + &ran.err
    }
}

async fn post_v2(gateway: &Gateway, topic: &str, format: &str, body: impl ToString) -> Reply {
    let request = gateway
        .client
        .post(gateway.url(&format!("/topics/{topic}")));
    let media_type = format!("application/vnd.kafka.{format}.v2+json");
    Reply::of(
        request
            .header("content-type", media_type)
            .body(body.to_string()),
    )
    .await
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn references_and_ids_are_resolved_in_their_context() {
    let setup = Setup::new().await;
    let money = |first: &str, second: &str| json!({"type": "record", "name": "Money", "fields": [{"name": first, "type": "int"}, {"name": second, "type": "int"}]});
    setup
        .registry
        .register("money", "AVRO", money("cents", "units"))
        .await;
    setup.registry.register("other", "AVRO", order(&[])).await;
    setup
        .registry
        .register(":.eu:money", "AVRO", money("units", "cents"))
        .await;
    let pay = order(&[json!({"name": "sum", "type": "Money"})]);
    let body = json!({"schema": pay.to_string(), "references": [{"name": "Money", "subject": "money", "version": 1}]});
    setup.registry.post(":.eu:pay-value", body).await;

    let gateway = setup
        .gateway("key: '{/id}', schema: {value: {subject: ':.eu:pay-value'}}")
        .await;
    let event = r#"{"id":"a","sum":{"units":1,"cents":2}}"#;
    gateway
        .post(&format!("{}/events", setup.topic), event)
        .await
        .ok();
    assert_eq!(setup.stored()[0].1, b"\0\0\0\0\x02\x02a\x02\x04");
    assert_contains(&setup.find(&gateway, "a"), event);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_key_has_one_encoding_however_it_is_written() {
    let shop = json!({"type": "object", "properties": {"shop": {"type": "string"}, "no": {"type": "integer"}}});
    let tagged = "syntax = 'proto3'; message K { map<string, string> tags = 1; }";
    for (schema_type, schema, keys, expected) in [
        (
            "JSON",
            shop.to_string(),
            [
                r#"{"shop": "s1", "no": 7}"#,
                r#"{"no":7.0,"shop":"s\u0031"}"#,
            ],
            &br#"{"shop":"s1","no":7}"#[..],
        ),
        (
            "PROTOBUF",
            tagged.into(),
            [
                r#"{"tags":{"b":"2","a":"","c":"3"}}"#,
                r#"{"tags":{"c":"3","a":"","b":"2"}}"#,
            ],
            b"\0\n\x05\n\x01a\x12\0\n\x06\n\x01b\x12\x012\n\x06\n\x01c\x12\x013",
        ),
        (
            "AVRO",
            r#""bytes""#.into(),
            [r#""azE=""#, r#""azE""#],
            b"k1",
        ),
    ] {
        let setup = Setup::new().await;
        setup.register("key", schema_type, schema).await;
        let gateway = setup.gateway("schema: {key: {version: 1}}").await;
        let records = keys
            .map(|key| format!(r#"{{"key":{key},"value":1}}"#))
            .join(",");
        gateway
            .post(
                &format!("{}/records", setup.topic),
                format!(r#"{{"records":[{records}]}}"#),
            )
            .await
            .ok();
        let key = [b"\0\0\0\0\x01", expected].concat();
        assert_eq!(setup.stored(), vec![(key, b"1".to_vec()); 2]);
    }
}

#[tokio::test]
async fn a_json_key_is_escaped_as_jackson_does() {
    let gateway =
        Gateway::dev("topics: {t: {partitions: 12, key: '{/k}', key_encoding: json}}").await;
    let native = gateway.post("t/events", json!({"k": "team-😀"})).await;
    assert_eq!(native.each("partition"), json!([7]));
    let proxied = post_v2(
        &gateway,
        "t",
        "json",
        json!({"records": [{"key": "team-😀", "value": {"k": "team-😀"}}]}),
    )
    .await;
    assert_eq!(proxied.ok()["offsets"][0]["partition"], 7);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_named_branch_is_keyed_stored_and_shown() {
    let setup = Setup::new().await;
    let event = |name: &str| json!({"type": "record", "name": name, "fields": [{"name": "id", "type": "string"}]});
    setup
        .register("value", "AVRO", json!([event("Opened"), event("Closed")]))
        .await;
    let gateway = setup.gateway("key: '{/id}', schema: {value: {}}").await;
    let route = format!("{}/events", setup.topic);
    gateway.post(&route, json!({"id": "a"})).await.refused(
        422,
        "schema_mismatch",
        "name the branch",
    );
    let mut request = gateway
        .request(&route, r#"{"Closed":{"id":"a"}}"#)
        .header("content-type", "application/json");
    for attribute in ["specversion", "id", "source", "type"] {
        request = request.header(format!("ce-{attribute}"), "1.0");
    }
    Reply::of(request).await.ok();
    assert_eq!(
        setup.stored(),
        [(b"a".to_vec(), b"\0\0\0\0\x01\x02\x02a".to_vec())]
    );
    assert_contains(&setup.find(&gateway, "a"), r#"{"Closed":{"id":"a"}}"#);
    let record = setup.cluster.read(&setup.topic).remove(0);
    let label = rdkafka::message::Headers::iter(record.headers().unwrap())
        .find(|header| header.key == "content-type");
    assert_eq!(label.unwrap().value, Some(&b"application/avro"[..]));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_callers_schema_must_be_of_the_topics_subjects() {
    let setup = Setup::new().await;
    let foreign = setup.registry.register("Order", "AVRO", order(&[])).await;
    let own = setup.register("value", "AVRO", r#""bytes""#).await;
    let body = |id: u64, value: Value| json!({"key_schema_id": id, "value_schema_id": id, "records": [{"key": value, "value": value}]});
    let gateway = setup.gateway("").await;
    let refused = post_v2(
        &gateway,
        &setup.topic,
        "avro",
        body(foreign, json!({"id": "a"})),
    )
    .await;
    assert_eq!(refused.json["error_code"], 42205, "{}", refused.text);
    post_v2(&gateway, &setup.topic, "avro", body(own, json!("hello")))
        .await
        .ok();
    assert_eq!(setup.stored()[0].1, b"\0\0\0\0\x02hello");
    assert_contains(
        &setup.find(&gateway, "hello"),
        "give its entry `schema.key`",
    );

    let by_record = setup
        .gateway("schema: {subject_name_strategy: record_name}")
        .await;
    post_v2(
        &by_record,
        &setup.topic,
        "avro",
        body(foreign, json!({"id": "a"})),
    )
    .await
    .ok();
}

#[tokio::test]
async fn only_what_may_succeed_later_is_retryable() {
    let (registry, _host) = Registry::alone().await;
    registry.register("t-value", "AVRO", r#""Undefined""#).await;
    let file = |url: &str, more: &str| {
        format!(
            "schema_registry: {{url: '{url}'}}\nrequest_timeout: 2s\ntopics: {{dead: {{partitions: 1}}, t: {{partitions: 1, key: '{{/id}}', schema: {{value: {{}}}}, {more}}}}}"
        )
    };
    let event = json!({"id": "a"});
    let gateway = Gateway::dev(&file(&registry.url, "")).await;
    gateway
        .post("t/events", &event)
        .await
        .refused(422, "invalid_schema", "\"Undefined\"");
    let gateway = Gateway::dev(&file(&registry.url, "on_invalid: {dead_letter: dead}")).await;
    assert_eq!(
        gateway.post("t/events", &event).await.each("status"),
        json!(["skipped"])
    );

    for status in [200, 404] {
        let gateway =
            Gateway::dev(&file(&json_server(move |_| (status, json!("<html>"))), "")).await;
        let body = json!({"value_schema_id": 1, "records": [{"value": event}]});
        assert_eq!(post_v2(&gateway, "t", "avro", body).await.status, 503);
    }

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let gateway = Gateway::dev(&file(
        &format!("http://{}", silent.local_addr().unwrap()),
        "",
    ))
    .await;
    let entries = Vec::from_iter(
        (1..=12).map(|id| json!({"id": id.to_string(), "value": {"schema_id": id, "data": event}})),
    );
    let request = gateway
        .client
        .post(gateway.url("/v3/clusters/c/topics/t/records:batch"));
    let reply = Reply::of(request.body(json!({"entries": entries}).to_string())).await;
    assert_eq!(reply.status, 503);
    assert_contains(&reply.text, "within request_timeout");
}
