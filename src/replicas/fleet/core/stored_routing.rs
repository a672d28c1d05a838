//! A routing as the fleet topic holds it: the settings that place keys, with their lookup tables.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::FleetLog;
use crate::{
    config::{self, At, ConfigErrors},
    replicas::moves::core::RoutingRef,
    write::pipeline::Pipeline,
};

/// Well below the default `max.message.bytes`.
const PART_BYTES: usize = 256 << 10;

/// A member of `cdc` that only the stored form has.
const PATTERNS_COME_FIRST: &str = "table_patterns";

#[derive(Serialize, Deserialize)]
struct StoredRouting {
    /// As in the configuration file, but only those that differ from their default. A release can then read a
    /// later one's routing unless that uses a new setting.
    settings: Value,
    tables: BTreeMap<PathBuf, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key_schema: Option<(config::SubjectVersion, config::RegisteredSchema)>,
}

/// The parts of its text. `errors` has read the topic's lookup tables.
pub fn store(topic: &config::Topic, errors: &ConfigErrors) -> Vec<String> {
    let mut settings = placing_settings(topic);
    let defaults = placing_settings(&config::Topic::default());
    if let Some(settings) = settings.as_object_mut() {
        settings.retain(|name, value| *value != defaults[name]);
    }
    remove_nulls(&mut settings);
    if topic.outranking_table_pattern().is_some() {
        settings["cdc"][PATTERNS_COME_FIRST] = true.into();
    }
    let mut tables = BTreeMap::new();
    for path in topic
        .routing
        .rules
        .iter()
        .filter_map(|rule| rule.lookup.as_ref())
    {
        let content = errors.table(path).unwrap_or_default();
        tables.insert(path.clone(), String::from_utf8_lossy(content).into_owned());
    }
    let key_schema = topic
        .schema
        .key
        .clone()
        .zip(topic.schema.key_schema.clone());
    let text = json!(StoredRouting {
        settings,
        tables,
        key_schema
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
        Some(text) => build(&text, topic, file, fingerprint),
        None => Err("a part of it is missing".into()),
    };
    pipeline.map_err(|cause| format!("the fleet's routing {fingerprint} cannot be used: {cause}"))
}

fn build(
    text: &str,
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
        ..file.clone()
    };
    (topic.schema.key, topic.schema.key_schema) = stored.key_schema.unzip();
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
    let tables = stored
        .tables
        .into_iter()
        .map(|(path, text)| (path, text.into_bytes().into()));
    let mut errors = ConfigErrors::with_tables("the fleet topic", tables.collect());
    let mut pipeline = Pipeline::build(&topic, &At::topic(name), &mut errors);
    if !errors.is_empty() {
        return Err(errors.to_string());
    }
    if has_other_fingerprint {
        pipeline.fingerprint = fingerprint.to_owned();
    }
    if pipeline.fingerprint != fingerprint {
        return Err(format!("it gives the fingerprint {}", pipeline.fingerprint));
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
    let has_comments = stored.tables.values().any(|text| text.contains("# "));
    Ok((placing, has_idle_flag || has_comments))
}
