use serde_json::{Value, json};

use super::*;

fn compile(
    schema_type: SchemaType,
    text: &str,
    references: &[(&str, &str)],
) -> Result<Arc<Serializer>, String> {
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

fn avro(schema: Value) -> Arc<Serializer> {
    compile(SchemaType::Avro, &schema.to_string(), &[]).unwrap()
}

/// What follows the id, or the error's detail.
fn payload(schema: &Serializer, json: &str, dialect: Dialect) -> Result<Vec<u8>, String> {
    let mut out = Vec::new();
    schema
        .encode(json.as_bytes(), Role::Value, dialect, &mut out)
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

#[test]
fn schemas_that_java_takes_are_usable() {
    let lenient = avro(json!({
        "type": "record", "name": "Value", "namespace": "db-server1.inventory", "doc": null,
        "fields": [
            {"name": "größe", "type": "string", "default": null, "doc": null},
            {"name": "n", "type": ["int", "null"], "default": "null"},
            {"name": "id", "type": {"type": "string", "logicalType": "uuid"}, "default": ""},
            {"name": "odd", "type": {"type": "int", "logicalType": "decimal"}, "default": 0},
            {"name": "later", "type": ["null", "Later"], "default": null},
            {"name": "defined", "type": ["null", {"type": "error", "name": "Later", "fields": []}], "default": null},
        ],
    }));
    assert_eq!(
        round_trip(&lenient, r#"{"größe":"x","n":1,"later":{}}"#),
        r#"{"größe":"x","n":1,"id":"","odd":0,"later":{},"defined":null}"#
    );
    assert_misfit(
        &lenient,
        r#"{"n":1}"#,
        "at /größe: it is missing, and the schema's default does not fit",
    );
    assert!(
        compile(SchemaType::Avro, r#"["null","Missing"]"#, &[])
            .unwrap_err()
            .contains("\"Missing\"")
    );

    for (schema, good, bad) in [
        (
            json!({"type": "string", "pattern": "(?i)^abc$"}),
            r#""aBc""#,
            r#""abd""#,
        ),
        (
            json!({"pattern": r"^\p{Alpha}[\p{Digit}_]++\Q.*\E\Z"}),
            r#""a1_.*""#,
            r#""é1.*""#,
        ),
        (
            json!({"$schema": "https://example.com/own#", "type": "integer"}),
            "1",
            "1.5",
        ),
        (
            json!({"$schema": "http://json-schema.org/draft-04/schema#", "required": [], "title": null, "maximum": 2, "exclusiveMaximum": true}),
            "1",
            "2",
        ),
        (
            json!({"$id": "https://example.com/a.json", "$ref": "#/definitions/n", "definitions": {"n": {"type": "null"}}}),
            "null",
            "1",
        ),
        (
            json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "prefixItems": [{"type": "null"}]}),
            "[null,1]",
            "[1]",
        ),
    ] {
        let checked = compile(SchemaType::Json, &schema.to_string(), &[])
            .unwrap_or_else(|error| panic!("{schema}: {error}"));
        assert_eq!(round_trip(&checked, good), good);
        assert_misfit(&checked, bad, "does not fit");
    }

    let names = "calendar_period color date datetime dayofweek decimal expr fraction interval latlng money month phone_number postal_address quaternion timeofday";
    let imports: String = names
        .split(' ')
        .map(|name| format!("import 'google/type/{name}.proto';"))
        .collect();
    let store = protobuf(
        &format!("{imports} message Store {{ google.type.LatLng at = 1; }}"),
        None,
    );
    assert_eq!(
        round_trip(&store, r#"{"at":{"latitude":1.5}}"#),
        r#"{"at":{"latitude":1.5,"longitude":0.0}}"#
    );
}

fn protobuf(body: &str, message: Option<&str>) -> Arc<Serializer> {
    let schema = RegisteredSchema {
        id: 7,
        schema_type: SchemaType::Protobuf,
        text: format!("syntax = 'proto3'; {body}"),
        references: Vec::new(),
    };
    Serializer::compile(&schema, message).unwrap()
}

#[test]
fn protobuf_keeps_what_was_sent() {
    let nested = protobuf(
        "message A { map<string, int32> tags = 1; message B { int32 n = 1; } message C {} }",
        Some("A.B"),
    );
    assert_eq!(
        payload(&nested, r#"{"n":1}"#, Dialect::Plain).unwrap(),
        [4, 0, 0, 8, 1]
    );
    assert_eq!(round_trip(&nested, r#"{"n":1}"#), r#"{"n":1}"#);

    let loose = protobuf(
        "import 'google/protobuf/struct.proto'; message M { google.protobuf.Struct s = 1; float f_g = 2; }",
        None,
    );
    assert_eq!(
        round_trip(&loose, r#"{"s":{"a":-1e19}}"#),
        r#"{"s":{"a":-1e+19},"f_g":0.0}"#
    );
    assert_misfit(&loose, r#"{"fG":1e40}"#, "at /fG");
    assert_misfit(&loose, r#"{"fG":1,"f_g":2}"#, "named twice");
}

#[test]
fn a_union_of_lookalikes_needs_its_branch_named() {
    let event = |name: &str, more: &[Value]| {
        let fields = [&[json!({"name": "id", "type": "string"})], more].concat();
        json!({"type": "record", "name": name, "namespace": "acct", "fields": fields})
    };
    let twins = avro(json!([event("Opened", &[]), event("Closed", &[])]));
    assert_misfit(&twins, r#"{"id":"a"}"#, r#"as in {"acct.Closed": ...}"#);
    let named = r#"{"acct.Closed":{"id":"a"}}"#;
    assert_eq!(
        payload(&twins, named, Dialect::Plain).unwrap(),
        b"\x02\x02a"
    );
    assert_eq!(
        twins.without_wrappers(named.as_bytes()).unwrap(),
        br#"{"id":"a"}"#
    );
    assert_eq!(
        twins.show(b"\0\0\0\0\x07\x02\x02a").unwrap(),
        named.as_bytes()
    );

    let optional = [json!({"name": "why", "type": "string", "default": ""})];
    let unequal = avro(json!([
        event("Wide", &optional),
        event("Wider", &optional),
        event("Exact", &[])
    ]));
    assert_eq!(
        payload(&unequal, r#"{"id":"a"}"#, Dialect::Plain).unwrap(),
        b"\x04\x02a"
    );

    let times = avro(json!(["long", {"type": "int", "logicalType": "date"}]));
    assert_misfit(&times, "5", "fits both `long` and `int`");
    assert_eq!(
        payload(&times, r#""9999-12-31""#, Dialect::Plain).unwrap(),
        [2, 0xc0, 0x82, 0xe6, 0x02]
    );
    let moment = avro(json!({"type": "long", "logicalType": "timestamp-millis"}));
    assert_eq!(
        round_trip(&moment, r#""9999-12-31T23:59:59.999Z""#),
        "253402300799999"
    );
}

#[test]
fn the_digits_of_a_decimal_are_not_taken_for_its_bytes() {
    let amount =
        avro(json!({"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 2}));
    for text in [r#""19.99""#, r#""1999""#, r#""B88=""#, r#""""#] {
        assert!(
            payload(&amount, text, Dialect::AvroJson)
                .unwrap_err()
                .contains("as a JSON number"),
            "{text}"
        );
    }
    for good in ["19.99", r#""\u0007\u00cf""#] {
        assert_eq!(
            payload(&amount, good, Dialect::AvroJson).unwrap(),
            [7, 0xcf]
        );
    }
}

#[test]
fn a_mismatch_deep_in_alternatives_is_explained_in_linear_time() {
    let node = |name: &str| json!({"type": "object", "properties": {"args": {"items": {"$ref": "#"}}, "op": {"pattern": name}}, "required": ["args"]});
    let schema = json!({"properties": {"rule": {"$ref": "#/definitions/rule"}}, "oneOf": [node("and"), node("or"), node("not"), {"required": ["leaf"]}], "definitions": {"rule": true}});
    let checked = compile(SchemaType::Json, &schema.to_string(), &[]).unwrap();
    let event = format!(
        "{}{{\"laef\":1}}{}",
        r#"{"op":"and","args":["#.repeat(40),
        "]}".repeat(40)
    );
    assert_misfit(&checked, &event, "exactly one of the schemas under `oneOf`");
}
