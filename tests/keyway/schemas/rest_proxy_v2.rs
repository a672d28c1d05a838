use serde_json::{Value, json};

use super::{Registry, note, order};
use crate::support::gateway::{Gateway, Reply};

async fn produce(gateway: &Gateway, topic: &str, media_type: &str, body: Value) -> Reply {
    let request = gateway
        .client
        .post(gateway.url(&format!("/topics/{topic}")));
    Reply::of(
        request
            .header("content-type", format!("application/{media_type}"))
            .body(body.to_string()),
    )
    .await
}

const AVRO: &str = "vnd.kafka.avro.v2+json";

#[tokio::test]
async fn each_format_registers_its_schema_and_then_goes_by_its_id() {
    let gateway = Gateway::dev("topics: {'*': {partitions: 1, keyless: round_robin, create: {}, schema: {register: true}}}").await;
    for (id, format, schema, value) in [
        (
            1,
            "avro",
            order(&[note()]).to_string(),
            json!({"id": "a", "note": {"string": "n"}}),
        ),
        (
            2,
            "protobuf",
            "syntax = 'proto3'; message M { string id = 1; }".into(),
            json!({"id": "a"}),
        ),
        (
            3,
            "jsonschema",
            json!({"required": ["id"]}).to_string(),
            json!({"id": "a"}),
        ),
    ] {
        let media_type = format!("vnd.kafka.{format}.v2+json");
        let first = produce(
            &gateway,
            format,
            &media_type,
            json!({"value_schema": schema, "records": [{"value": value}]}),
        )
        .await
        .ok();
        assert_eq!(
            [&first["value_schema_id"], &first["key_schema_id"]],
            [&json!(id), &Value::Null]
        );
        let second = produce(
            &gateway,
            format,
            &media_type,
            json!({"records": [{"value": value}], "value_schema_id": id}),
        )
        .await
        .ok();
        assert_eq!(second["offsets"][0]["offset"], 1);
        let misfit = produce(
            &gateway,
            format,
            &media_type,
            json!({"records": [{"value": {"di": 1}}], "value_schema_id": id.to_string()}),
        )
        .await;
        assert_eq!(
            (misfit.status, &misfit.json["error_code"]),
            (422, &json!(42203))
        );
    }
}

#[tokio::test]
async fn a_schema_that_is_missing_unregistered_or_another_subjects_is_refused() {
    let gateway = Gateway::dev("topics: {open: {partitions: 1, keyless: round_robin}, fixed: {partitions: 1, key: '{/id}', schema: {value: {}}}}").await;
    let registry = Registry::of(&gateway).await;
    registry.register("fixed-value", "AVRO", order(&[])).await;
    let other = registry
        .register("other-value", "AVRO", order(&[note()]))
        .await;
    let records = json!([{"value": {"id": "a"}}]);
    for (topic, body, code, cause) in [
        ("open", json!({"records": records}), 42202, "value_schema"),
        (
            "open",
            json!({"records": [{"key": "k"}]}),
            42201,
            "key_schema",
        ),
        (
            "open",
            json!({"records": records, "value_schema": order(&[]).to_string()}),
            42205,
            "register: true",
        ),
        (
            "open",
            json!({"records": records, "value_schema_id": 99}),
            42205,
            "does not have it",
        ),
        (
            "fixed",
            json!({"records": records, "value_schema_id": other}),
            42205,
            "no version of the subject",
        ),
    ] {
        let reply = produce(&gateway, topic, AVRO, body).await;
        assert_eq!(
            (reply.status, &reply.json["error_code"]),
            (422, &json!(code)),
            "{}",
            reply.text
        );
        assert!(reply.text.contains(cause), "{}", reply.text);
    }
    assert_eq!(
        produce(&gateway, "fixed", AVRO, json!({"records": records}))
            .await
            .ok()["value_schema_id"],
        1
    );
}

#[tokio::test]
async fn a_key_template_reads_avros_json_without_its_wrappers() {
    let gateway =
        Gateway::dev("topics: {t: {partitions: 50, key: '{/note}', schema: {value: {}}}}").await;
    Registry::of(&gateway)
        .await
        .register("t-value", "AVRO", order(&[note()]))
        .await;
    let wrapped = produce(
        &gateway,
        "t",
        AVRO,
        json!({"records": [{"value": {"id": "a", "note": {"string": "n"}}}]}),
    )
    .await
    .ok();
    let plain = gateway.post("t/events", r#"{"id":"a","note":"n"}"#).await;
    assert_eq!(
        wrapped["offsets"][0]["partition"],
        plain.each("partition")[0]
    );
}

#[tokio::test]
async fn generic_and_v1_media_types_are_taken() {
    let gateway = Gateway::dev("topics: {t: {partitions: 1, keyless: round_robin}}").await;
    for media_type in [
        "vnd.kafka.v1+json",
        "vnd.kafka.v2+json",
        "vnd.kafka+json",
        "json",
        "octet-stream",
        "vnd.kafka.binary.v1+json",
    ] {
        produce(
            &gateway,
            "t",
            media_type,
            json!({"records": [{"value": "Zm9v"}]}),
        )
        .await
        .ok();
        assert_eq!(
            produce(
                &gateway,
                "t",
                media_type,
                json!({"records": [{"value": {}}]})
            )
            .await
            .status,
            400
        );
    }
    produce(
        &gateway,
        "t",
        "vnd.kafka.json.v1+json",
        json!({"records": [{"value": {}}]}),
    )
    .await
    .ok();
    assert_eq!(
        produce(&gateway, "t", "vnd.kafka.v3+json", json!({"records": [{}]}))
            .await
            .status,
        415
    );
}
