use serde_json::{Value, json};

use super::*;

fn compile(
    schema_type: SchemaType,
    text: &str,
    references: &[(&str, &str)],
) -> Result<Serializer, String> {
    let references = references
        .iter()
        .map(|(name, text)| (name.to_string(), text.to_string()))
        .collect();
    Serializer::compile(
        &RegisteredSchema {
            id: 7,
            schema_type,
            text: text.into(),
            references,
        },
        None,
    )
}

fn avro(schema: Value) -> Serializer {
    compile(SchemaType::Avro, &schema.to_string(), &[]).unwrap()
}

/// What follows the id, or the error's detail.
fn payload(schema: &Serializer, json: &str, dialect: Dialect) -> Result<Vec<u8>, String> {
    let mut out = Vec::new();
    schema
        .encode(json.as_bytes(), dialect, &mut out)
        .map_err(|misfit| misfit.into_error("value", schema).detail)?;
    assert_eq!(out[..5], [0, 0, 0, 0, 7]);
    Ok(out[5..].to_vec())
}

fn round_trip(schema: &Serializer, json: &str) -> String {
    let framed = [
        &[0, 0, 0, 0, 7],
        &payload(schema, json, Dialect::Plain).unwrap()[..],
    ]
    .concat();
    String::from_utf8(schema.decode(&framed).unwrap()).unwrap()
}

#[track_caller]
fn assert_misfit(schema: &Serializer, json: &str, part: &str) {
    let detail = payload(schema, json, Dialect::Plain).unwrap_err();
    assert!(detail.contains(part), "{json}: {detail}");
}

fn record(fields: Value) -> Value {
    json!({"type": "record", "name": "R", "namespace": "n", "fields": fields})
}

#[test]
fn avro_has_the_bytes_of_its_specifications_examples() {
    let pair = avro(record(
        json!([{"name": "a", "type": "long"}, {"name": "b", "type": "string"}]),
    ));
    for json in [
        r#"{"a":27,"b":"foo"}"#,
        r#" { "b" : "f\u006fo", "a" : 2.7e1 } "#,
    ] {
        assert_eq!(
            payload(&pair, json, Dialect::Plain).unwrap(),
            b"\x36\x06foo"
        );
    }
    assert_eq!(
        payload(
            &avro(json!({"type": "array", "items": "long"})),
            "[3,27]",
            Dialect::Plain
        )
        .unwrap(),
        [4, 6, 0x36, 0]
    );
    let optional = avro(json!(["null", "string"]));
    assert_eq!(
        payload(&optional, r#""a""#, Dialect::Plain).unwrap(),
        b"\x02\x02a"
    );
    assert_eq!(
        payload(&optional, r#"{"string":"a"}"#, Dialect::AvroJson).unwrap(),
        b"\x02\x02a"
    );
    assert!(
        payload(&optional, r#""a""#, Dialect::AvroJson)
            .unwrap_err()
            .contains(r#"{"string": ...}"#)
    );
}

#[test]
fn no_long_or_decimal_passes_through_a_float() {
    let either = avro(json!(["double", "long"]));
    assert_eq!(round_trip(&either, "9007199254740993"), "9007199254740993");
    assert_eq!(
        round_trip(&either, "9007199254740993.0"),
        "9007199254740993"
    );
    assert_misfit(
        &avro(json!("long")),
        "9007199254740993.5",
        "expected a long",
    );
    assert_misfit(
        &avro(json!("long")),
        "9223372036854775808",
        "expected a long",
    );
    assert_misfit(&avro(json!("long")), "1e999999999", "expected a long");

    let amount =
        avro(json!({"type": "bytes", "logicalType": "decimal", "precision": 45, "scale": 2}));
    let long = "-1234567890123456789012345678901234567890123.45";
    assert_eq!(round_trip(&amount, long), long);
    assert_eq!(round_trip(&amount, "\"0.5\""), "0.50");
    assert_misfit(&amount, "0.005", "2 after it");
    assert_misfit(&amount, "1e43", "43 digits before");

    let message = compile(
        SchemaType::Protobuf,
        "syntax = 'proto3'; message M { int64 n = 1; double d = 2; }",
        &[],
    )
    .unwrap();
    assert_eq!(
        round_trip(&message, r#"{"n":9007199254740993.0,"d":1e19}"#),
        r#"{"n":"9007199254740993","d":1e+19}"#
    );
    for bad in [
        "9007199254740993.5",
        "-9223372036854775809",
        "9223372036854775808",
    ] {
        assert_misfit(&message, &format!(r#"{{"n":{bad}}}"#), "at /n");
    }
}

#[test]
fn times_come_as_numbers_or_as_text() {
    let logical = |base: &str, name: &str| avro(json!({"type": base, "logicalType": name}));
    assert_eq!(round_trip(&logical("int", "date"), r#""1969-12-31""#), "-1");
    assert_eq!(
        round_trip(&logical("int", "time-millis"), r#""00:00:01.5""#),
        "1500"
    );
    assert_eq!(
        round_trip(
            &logical("long", "timestamp-micros"),
            r#""1970-01-01T01:00:00.0000019+01:00""#
        ),
        "1"
    );
    assert_misfit(
        &logical("long", "timestamp-millis"),
        r#""2026-01-01T00:00:00""#,
        "with an offset",
    );
    assert_misfit(
        &logical("long", "local-timestamp-millis"),
        r#""2026-01-01T00:00:00+02:00""#,
        "without an offset",
    );
    assert_misfit(
        &logical("int", "date"),
        r#""2026-01-01T23:00:00-05:00""#,
        "a date such as",
    );
}

#[test]
fn defaults_fill_in_and_nothing_that_was_sent_is_dropped() {
    let schema = avro(record(json!([
        {"name": "id", "type": "string"},
        {"name": "raw", "type": "bytes", "default": "\u{ff}"},
        {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}, "default": "\u{1}"},
        {"name": "note", "type": ["null", "string"]},
        {"name": "next", "type": ["null", "R"], "default": null},
    ])));
    assert_eq!(
        round_trip(&schema, r#"{"note":"x","id":"a"}"#),
        r#"{"id":"a","raw":"/w==","price":0.01,"note":"x","next":null}"#
    );
    assert_misfit(
        &schema,
        r#"{"id":"a","next":{}}"#,
        "at /next/id: it is missing",
    );
    assert_misfit(
        &schema,
        r#"{"id":"a","nots":1}"#,
        "at /nots: the record has no such field; did you mean `note`?",
    );
    assert_misfit(&schema, r#"{"id":"a","id":"b"}"#, "named twice");
    assert_misfit(
        &schema,
        &format!(
            "{}null{}",
            r#"{"id":"a","next":"#.repeat(101),
            "}".repeat(101)
        ),
        "deeper than the limit of 100",
    );
}

#[test]
fn nested_unions_of_similar_records_are_refused_quickly() {
    let twin = |name: &str, next: Value| json!({"type": "record", "name": name, "fields": [{"name": "x", "type": next}]});
    let schema = avro(twin("A", json!(["A", twin("B", json!(["A", "B"]))])));
    assert_misfit(
        &schema,
        &format!("{}1{}", r#"{"x":"#.repeat(90), "}".repeat(90)),
        "look alike",
    );
}

#[test]
fn references_and_imports_come_from_the_registry_alone() {
    let item = r#"{"type":"record","name":"Item","namespace":"shop","fields":[{"name":"n","type":"int"}]}"#;
    let list = compile(
        SchemaType::Avro,
        r#"["null",{"type":"array","items":"shop.Item"}]"#,
        &[("shop.Item", item)],
    )
    .unwrap();
    assert_eq!(round_trip(&list, r#"[{"n":1}]"#), r#"[{"n":1}]"#);

    let checked = compile(
        SchemaType::Json,
        r#"{"items":{"$ref":"item.json"}}"#,
        &[("item.json", r#"{"type":"integer"}"#)],
    )
    .unwrap();
    assert_eq!(
        round_trip(&checked, "[12345678901234567890123]"),
        "[12345678901234567890123]"
    );
    assert_misfit(&checked, r#"[1,"2"]"#, "at /1");
    for target in ["http://127.0.0.1:1/schema.json", "file:///schema.json"] {
        assert!(
            compile(SchemaType::Json, &json!({"$ref": target}).to_string(), &[])
                .unwrap_err()
                .contains("not among the schema's references")
        );
    }
    assert!(
        compile(
            SchemaType::Protobuf,
            "syntax = 'proto3'; import 'Cargo.toml'; message M {}",
            &[]
        )
        .unwrap_err()
        .contains("not found")
    );
}

#[test]
fn protobuf_names_its_message_by_indexes() {
    let text = "syntax = 'proto2'; package p; import 'confluent/meta.proto'; message A {} message B { message C { required int32 n = 1; } }";
    let schema = RegisteredSchema {
        id: 7,
        schema_type: SchemaType::Protobuf,
        text: text.into(),
        references: Vec::new(),
    };
    assert_eq!(
        payload(
            &Serializer::compile(&schema, None).unwrap(),
            "{}",
            Dialect::Plain
        )
        .unwrap(),
        [0]
    );
    let nested = Serializer::compile(&schema, Some("p.B.C")).unwrap();
    assert_eq!(
        payload(&nested, r#"{"n":1}"#, Dialect::Plain).unwrap(),
        [4, 2, 0, 8, 1]
    );
    assert_eq!(round_trip(&nested, r#"{"n":1}"#), r#"{"n":1}"#);
    assert_misfit(&nested, "{}", "at /n: it is missing");
}

#[test]
fn a_schema_over_the_limits_is_refused() {
    let deep_json = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
    let deep_proto = "message A { // }\n".repeat(5000);
    for (schema_type, text) in [
        (SchemaType::Avro, &deep_json),
        (SchemaType::Json, &deep_json),
        (SchemaType::Protobuf, &deep_proto),
    ] {
        assert!(
            compile(schema_type, text, &[])
                .unwrap_err()
                .contains("deeper than the limit of 100")
        );
    }
    assert!(
        compile(SchemaType::Json, &" ".repeat(MAX_SCHEMA_BYTES + 1), &[])
            .unwrap_err()
            .contains("over the limit")
    );
}

#[test]
fn a_schema_at_the_limit_of_depth_compiles() {
    let avro = format!(
        "{}\"int\"{}",
        r#"{"type":"array","items":"#.repeat(100),
        "}".repeat(100)
    );
    let checked = format!("{}{{}}{}", r#"{"items":"#.repeat(99), "}".repeat(99));
    // Like protoc, its compiler has a lower limit for messages within messages.
    let proto = format!("{}{}", "message A { ".repeat(30), "}".repeat(30));
    for (schema_type, text) in [
        (SchemaType::Avro, avro),
        (SchemaType::Json, checked),
        (SchemaType::Protobuf, proto),
    ] {
        compile(schema_type, &text, &[]).unwrap();
    }
}
