use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{
    formats::Form,
    model::{ErrorCode, Events, RequestError, Skip, Target},
    testing::{damaged, seeded},
    write::pipeline::{
        Pipeline,
        tests::{assert_refused, decode, pipeline, texts},
    },
};

fn topic(format: &str, cdc: &str) -> Pipeline {
    pipeline(&format!(
        "{{partitions: 12, format: {format}, cdc: {{{cdc}}}}}"
    ))
}

fn send(pipeline: &Pipeline, body: impl AsRef<[u8]>) -> Result<Events, RequestError> {
    decode(
        pipeline,
        Form::Events,
        &[("content-type", "application/json")],
        body,
    )
}

const COLUMNS: &str = "tables: {shop.t: {columns: [id]}}";
const CANAL_UPDATE: &str = r#"{"database":"shop","table":"t","type":"UPDATE","pkNames":["id"],"es":1.50,"data":[{"id":"2","v":"é"},{"id":"5","v":"y"}],"old":[{"id":"1"},{"id":"5","v":"x"}]}"#;
const DEBEZIUM_UPDATE: &str = r#"{"schema":{},"payload":{"op":"u","before":{"id":1,"v":1.50},"after":{"id":2,"v":1.50},"source":{"db":"shop","table":"t"}}}"#;
const MAXWELL_UPDATE: &str = r#"{"database":"shop","table":"t","type":"update","commit":true,"primary_key":[2],"primary_key_columns":["id"],"data":{"id":2},"old":{"id":1}}"#;

#[test]
fn rows_are_split_and_a_key_change_becomes_a_delete_and_an_insert() {
    let events = send(&topic("canal", "tombstones: true"), CANAL_UPDATE).unwrap();
    assert_eq!(
        texts(&events, Events::key),
        ["shop.t.1", "shop.t.1", "shop.t.2", "shop.t.5"]
    );
    let record = |kind, rest| {
        format!(
            r#"{{"database":"shop","table":"t","type":"{kind}","pkNames":["id"],"es":1.50,"data":{rest}}}"#
        )
    };
    let expected = [
        record("DELETE", r#"[{"id":"1","v":"é"}],"old":null"#),
        "<null>".into(),
        record("INSERT", r#"[{"id":"2","v":"é"}],"old":null"#),
        record(
            "UPDATE",
            r#"[{"id":"5","v":"y"}],"old":[{"id":"5","v":"x"}]"#,
        ),
    ];
    assert_eq!(texts(&events, Events::value), expected);

    let halves = texts(
        &send(&topic("debezium", COLUMNS), DEBEZIUM_UPDATE).unwrap(),
        Events::value,
    );
    assert!(
        halves[0].starts_with(
            r#"{"schema":{},"payload":{"op":"d","before":{"id":1,"v":1.50},"after":null"#
        ),
        "{halves:?}"
    );
    assert!(halves[1].contains(r#""op":"c","before":null,"after":{"id":2,"v":1.50}"#));
    let halves = texts(
        &send(&topic("maxwell", ""), MAXWELL_UPDATE).unwrap(),
        Events::value,
    );
    assert!(
        halves[0].ends_with(
            r#""type":"delete","primary_key":[1],"primary_key_columns":["id"],"data":{"id":1}}"#
        ),
        "{halves:?}"
    );
}

#[test]
fn other_messages_are_stored_byte_for_byte_under_an_escaped_key() {
    let message = r#"{ "database":"a.b", "table":"t", "type":"DELETE", "pkNames":["x","y"], "data":[ {"y":"c\\d","x":"1.5"} ] }"#;
    let keys = |cdc| {
        let events = send(&topic("canal", cdc), message).unwrap();
        assert_eq!(texts(&events, Events::value), [message]);
        texts(&events, Events::key).concat()
    };
    assert_eq!(keys(""), r"a\.b.t.1\.5.c\\d");
    assert_eq!(keys("key: table"), r"a\.b.t");
    assert_eq!(keys("tables: {a.b.t: {columns: []}}"), r"a\.b.t");
    assert_eq!(keys(r#"tables: {a.b.t: {key: "order-{/x}"}}"#), "order-1.5");
}

#[test]
fn key_columns_are_never_guessed() {
    assert_refused(
        send(&topic("debezium", ""), DEBEZIUM_UPDATE),
        ErrorCode::UnknownTable,
        "\"shop.t\": {columns: [...]}` under the topic's `cdc.tables`",
    );
    assert_eq!(
        texts(
            &send(&topic("debezium", "unknown_table: table"), DEBEZIUM_UPDATE).unwrap(),
            Events::key
        ),
        ["shop.t"]
    );
    let wide = json!({"database": "a", "table": "b", "type": "INSERT", "pkNames": vec!["id"; 65], "data": [{"id": "1"}]});
    assert_refused(
        send(&topic("canal", ""), wide.to_string()),
        ErrorCode::InvalidKey,
        "65 key columns",
    );
    let imageless = r#"{"op":"d","before":null,"source":{"db":"shop","table":"t"}}"#;
    assert_refused(
        send(&topic("debezium", COLUMNS), imageless),
        ErrorCode::MissingKey,
        "the key column \"id\" of \"shop.t\"",
    );
}

#[test]
fn schema_changes_follow_the_setting_and_markers_never_stop_the_sender() {
    let truncate = r#"{"op":"t","source":{"db":"shop","schema":"public","table":"t"}}"#;
    let with = |ddl| send(&topic("debezium", &format!("ddl: {ddl}")), truncate).unwrap();
    assert_eq!(texts(&with("table"), Events::key), ["shop.public.t"]);
    assert!(
        with("broadcast")
            .list
            .iter()
            .map(|event| event.partition)
            .eq(0..12)
    );
    assert_eq!(with("skip").skipped, [(0, Skip::SchemaChange)]);
    assert_eq!(with("{topic: ddl}").list[0].target, Target::SchemaChanges);
    for (format, markers) in [
        (
            "debezium",
            r#"[{"ts_ms":1},{"status":"BEGIN","id":"1"},null,{"schema":null,"payload":null}]"#,
        ),
        (
            "canal",
            r#"{"type":"QUERY","isDdl":false,"data":null} null {"type":"MHEARTBEAT"}"#,
        ),
        (
            "maxwell",
            r#"{"database":"shop","table":"t","type":"bootstrap-start","data":{}}"#,
        ),
    ] {
        let events = send(&topic(format, ""), markers).unwrap();
        assert_eq!(
            (events.list.len(), events.skipped.len()),
            (0, events.messages as usize)
        );
    }
}

type Table = BTreeMap<u64, u64>;

/// Random changes to a table of `id` and `v`: for each, the row before and after.
fn changes(rng: &mut fastrand::Rng, table: &mut Table) -> Vec<[Option<(u64, u64)>; 2]> {
    let mut change = |version| {
        let id = rng.u64(..12);
        let other = rng.u64(..12);
        let before = table.remove_entry(&id);
        let new_id = if before.is_some() && !table.contains_key(&other) && rng.bool() {
            other
        } else {
            id
        };
        let after = (before.is_none() || rng.u8(..4) > 0).then_some((new_id, version));
        table.extend(after);
        [before, after]
    };
    (0..60).map(&mut change).collect()
}

fn messages(format: &str, changes: &[[Option<(u64, u64)>; 2]]) -> Value {
    let row =
        |row: &Option<(u64, u64)>| row.map_or(Value::Null, |(id, v)| json!({"id": id, "v": v}));
    let kind = |[before, after]: &[Option<_>; 2]| {
        usize::from(before.is_some()) + usize::from(after.is_none())
    };
    let image = |[before, after]: &[Option<(u64, u64)>; 2]| row(&after.or(*before));
    let runs = changes.chunk_by(|a, b| format == "canal" && kind(a) == kind(b));
    let message = |run: &[[Option<(u64, u64)>; 2]]| {
        let ([before, after], kind) = (&run[0], kind(&run[0]));
        let [op, name] = [["c", "insert"], ["u", "update"], ["d", "delete"]][kind];
        match format {
            "debezium" => {
                json!({"op": op, "before": row(before), "after": row(after), "source": {"db": "shop", "table": "t"}})
            }
            "maxwell" => {
                json!({"database": "shop", "table": "t", "type": name, "data": image(&run[0]), "old": row(before)})
            }
            _ => {
                let (data, old): (Value, Value) = (
                    run.iter().map(image).collect(),
                    run.iter().map(|change| row(&change[0])).collect(),
                );
                json!({"database": "shop", "table": "t", "type": name.to_uppercase(), "data": data, "old": old})
            }
        }
    };
    runs.map(message).collect()
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_stream_replays_to_its_table_one_partition_after_another(seed: u64) {
let mut rng = fastrand::Rng::with_seed(seed);
let mut source = Table::new();
        let changes = changes(&mut rng, &mut source);
        for format in ["canal", "debezium", "maxwell"] {
            let events = send(&topic(format, COLUMNS), messages(format, &changes).to_string()).unwrap();
let mut order = Vec::from_iter(0..12);
let mut target = Table::new();
            rng.shuffle(&mut order);
            for event in order.into_iter().flat_map(|partition| events.list.iter().filter(move |event| event.partition == partition)) {
                let record: Value = serde_json::from_slice(events.value(event).unwrap()).unwrap();
                let row = [&record["data"][0], &record["data"], &record["after"], &record["before"]].into_iter().find(|row| row.is_object()).unwrap();
                let id = row["id"].as_u64().unwrap();
                match record["op"].as_str().or(record["type"].as_str()).unwrap() {
                    "d" | "delete" | "DELETE" => target.remove(&id),
                    _ => target.insert(id, row["v"].as_u64().unwrap()),
                };
            }
            prop_assert_eq!(&target, &source, "{}", format);
        }
    }

    #[test]
    fn damaged_messages_are_refused_or_give_valid_records(seed: u64) {
        for (format, message) in [("canal", CANAL_UPDATE), ("debezium", DEBEZIUM_UPDATE), ("maxwell", MAXWELL_UPDATE)] {
            let pipeline = topic(format, COLUMNS);
            for events in (0..20).filter_map(|step| send(&pipeline, damaged(message.as_bytes(), seed ^ step)).ok()) {
                prop_assert!(texts(&events, Events::value).iter().all(|value| serde_json::from_str::<&serde_json::value::RawValue>(value).is_ok()));
            }
        }
    }
}
