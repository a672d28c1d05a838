//! A routing as the fleet topic holds it: the settings that place keys, with their lookup tables.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    FleetLog,
    tables::{PART_BYTES, TableRef},
};
use crate::{
    config::{self, At, ConfigErrors, TableFile},
    replicas::moves::core::RoutingRef,
    routing::table,
    write::pipeline::Pipeline,
};

/// A larger lookup table is stored by itself, so that many topics can share it.
const MAX_INLINE_TABLE_BYTES: usize = 64 << 10;

/// A member of `cdc` that only the stored form has.
const PATTERNS_COME_FIRST: &str = "table_patterns";

#[derive(Serialize, Deserialize)]
struct StoredRouting {
    /// As in the configuration file, but only those that differ from their default. A release can then read a
    /// later one's routing unless that uses a new setting.
    settings: Value,
    tables: BTreeMap<PathBuf, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shared_tables: BTreeMap<PathBuf, TableRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key_schema: Option<(config::SubjectVersion, config::RegisteredSchema)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slices: Option<config::SliceTable>,
}

/// The parts of its text. `errors` has read the topic's lookup tables.
pub fn store(topic: &config::Topic, errors: &ConfigErrors) -> Vec<String> {
    let mut settings = placing_settings(topic);
    // Until a slice has moved, every release can read it as the `hash` that it is.
    if topic.routing.policy == config::Policy::Balanced && topic.routing.slices.is_none() {
        settings["routing"] = json!(config::Routing {
            hash: topic.routing.hash,
            ..config::Routing::default()
        });
    }
    let defaults = placing_settings(&config::Topic::default());
    if let Some(settings) = settings.as_object_mut() {
        settings.retain(|name, value| *value != defaults[name]);
    }
    remove_nulls(&mut settings);
    if topic.outranking_table_pattern().is_some() {
        settings["cdc"][PATTERNS_COME_FIRST] = true.into();
    }
    let mut tables = BTreeMap::new();
    let mut shared = BTreeMap::new();
    for (path, file) in lookup_tables(topic, errors) {
        if file.bytes > MAX_INLINE_TABLE_BYTES {
            shared.insert(path.clone(), TableRef::to(file));
        } else {
            tables.insert(path.clone(), rows_only(&file.content().unwrap_or_default()));
        }
    }
    let key_schema = topic
        .schema
        .key
        .clone()
        .zip(topic.schema.key_schema.clone());
    let text = json!(StoredRouting {
        settings,
        tables,
        shared_tables: shared,
        key_schema,
        slices: topic.routing.slices.clone()
    })
    .to_string();
    let mut rest = text.as_str();
    let mut parts = Vec::new();
    while !rest.is_empty() {
        let (part, after) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
        parts.push(part.to_owned());
        rest = after;
    }
    parts
}

fn lookup_tables<'a>(
    topic: &'a config::Topic,
    errors: &'a ConfigErrors,
) -> impl Iterator<Item = (&'a PathBuf, &'a TableFile)> {
    let paths = topic
        .routing
        .rules
        .iter()
        .filter_map(|rule| rule.lookup.as_ref());
    paths.filter_map(|path| Some((path, errors.table(path)?)))
}

/// The tables that must be in the fleet topic before the routing is.
pub fn shared_tables<'a>(
    topic: &'a config::Topic,
    errors: &'a ConfigErrors,
) -> impl Iterator<Item = (&'a PathBuf, &'a TableFile)> {
    lookup_tables(topic, errors).filter(|(_, file)| file.bytes > MAX_INLINE_TABLE_BYTES)
}

/// Without titles, notes and comments. Version 0.1 would count a row that is commented out, and get another fingerprint.
fn rows_only(content: &[u8]) -> String {
    let mut text = String::from("key,partition\n");
    let written = table::read_lookup(content, |row| {
        text += &format!("\"{}\",{}\n", row.key.replace('"', "\"\""), row.number);
        Ok(())
    });
    written.expect("the table has been read before");
    text
}

fn placing_settings(topic: &config::Topic) -> Value {
    json!({
        "partitions": topic.partitions,
        "key": topic.key,
        "key_regex": topic.key_regex,
        "key_encoding": topic.key_encoding,
        "keyless": topic.keyless,
        "routing": topic.routing,
        "allow_partition": topic.allow_partition,
        "allow_split_keys": topic.allow_split_keys,
        "format": topic.format,
        "cdc": topic.cdc,
        "destination": topic.destination,
        "replace_illegal_characters": topic.replace_illegal_characters,
    })
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            for member in members.values_mut() {
                remove_nulls(member);
            }
        }
        Value::Array(items) => {
            for item in items {
                remove_nulls(item);
            }
        }
        _ => {}
    }
}

/// A pipeline that places keys as the stored routing does, and follows the file in all else.
pub fn load(
    log: &FleetLog,
    topic: &str,
    routing: &RoutingRef,
    file: &config::Topic,
) -> Result<Arc<Pipeline>, String> {
    let fingerprint = &routing.fingerprint;
    let pipeline = match log.routing_text(topic, routing) {
        Some(text) => build(&text, log, topic, file, fingerprint),
        None => Err("a part of it is missing".into()),
    };
    pipeline.map_err(|cause| format!("the fleet's routing {fingerprint} cannot be used: {cause}"))
}

fn build(
    text: &str,
    log: &FleetLog,
    name: &str,
    file: &config::Topic,
    fingerprint: &str,
) -> Result<Arc<Pipeline>, String> {
    let stored: StoredRouting = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let (placing, has_other_fingerprint) = migrate(&stored)?;
    if placing.is_entrance() != file.is_entrance() {
        return Err("the name is an entrance in one routing and a topic in the other; pause it on every replica".into());
    }
    let mut topic = config::Topic {
        partitions: placing.partitions,
        key: placing.key,
        key_regex: placing.key_regex,
        key_encoding: placing.key_encoding,
        keyless: placing.keyless,
        routing: placing.routing,
        allow_partition: placing.allow_partition,
        allow_split_keys: placing.allow_split_keys,
        format: placing.format,
        cdc: placing.cdc,
        destination: placing.destination,
        replace_illegal_characters: placing.replace_illegal_characters,
        ..file.clone()
    };
    topic.routing.slices = stored.slices;
    (topic.schema.key, topic.schema.key_schema) = stored.key_schema.unzip();
    // The file's `pace.by` names parts of the file's key.
    topic.pace.take_if(|_| topic.key != file.key);
    // Only the side topics that the file names are running.
    if let Some(cdc) = &mut topic.cdc {
        cdc.ddl = file.cdc.as_ref().and_then(|cdc| cdc.ddl.clone());
    }
    // What the file states of a table's replica identity is true whichever routing is in force.
    for (name, table) in topic.cdc.iter_mut().flat_map(|cdc| &mut cdc.tables) {
        let own = file.cdc.as_ref().and_then(|cdc| cdc.tables.get(name));
        table.identity_covers_key |= own.is_some_and(|own| {
            own.identity_covers_key && own.columns == table.columns && own.key == table.key
        });
    }
    let mut tables = HashMap::new();
    for (path, text) in stored.tables {
        tables.insert(path, Arc::new(TableFile::new(text.as_bytes())));
    }
    for (path, wanted) in stored.shared_tables {
        let file = log
            .tables
            .file(&wanted)
            .ok_or("a part of its lookup table is missing")?;
        tables.insert(path, Arc::new(file));
    }
    let mut errors = ConfigErrors::with_tables("the fleet topic", tables);
    let mut pipeline = Pipeline::build(&topic, &At::topic(name), &mut errors);
    if !errors.is_empty() {
        return Err(errors.to_string());
    }
    if has_other_fingerprint {
        pipeline.fingerprint = fingerprint.to_owned();
    }
    if pipeline.fingerprint != fingerprint {
        return Err(format!(
            "this version stores its keys as other bytes, and gives it the fingerprint {}; set `paused: true` on every replica until the change has settled",
            pipeline.fingerprint
        ));
    }
    Ok(Arc::new(pipeline))
}

/// The settings as a file would have them today. The flag says that version 0.1 gave them another fingerprint: it
/// counted `table_patterns` where that changed nothing, and a table's rows that are commented out.
fn migrate(stored: &StoredRouting) -> Result<(config::Topic, bool), String> {
    let mut settings = stored.settings.clone();
    let cdc = settings.get_mut("cdc").and_then(Value::as_object_mut);
    let patterns_come_first =
        cdc.and_then(|cdc| cdc.remove(PATTERNS_COME_FIRST)) == Some(true.into());
    let mut placing: config::Topic =
        serde_json::from_value(settings).map_err(|error| error.to_string())?;
    if let Some(cdc) = &mut placing.cdc {
        cdc.patterns_come_last = !patterns_come_first;
    }
    let has_idle_flag = patterns_come_first && placing.outranking_table_pattern().is_none();
    let has_comment = |line: &str| {
        line.split([',', ';', '|', '\t'])
            .any(|cell| cell.trim_matches([' ', '"', '\u{feff}']).starts_with("# "))
    };
    let has_comments = stored
        .tables
        .values()
        .any(|text| text.lines().any(has_comment));
    Ok((placing, has_idle_flag || has_comments))
}
