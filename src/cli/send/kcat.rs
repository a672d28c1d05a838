//! Turns a line of `kcat -J` into a record.

use anyhow::{Context, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserializer, de};
use serde_json::{Value, json};

use crate::{
    json::{self, Object},
    model::{
        CALLER_HEADER, DEFERRED_HEADER, LATE_HEADER, ONCE_HEADER, REDRIVEN_HEADER, REQUEST_HEADER,
    },
};

/// They describe the first writing, and no caller may set them.
const GATEWAYS_HEADERS: [&str; 6] = [
    CALLER_HEADER,
    DEFERRED_HEADER,
    LATE_HEADER,
    ONCE_HEADER,
    REDRIVEN_HEADER,
    REQUEST_HEADER,
];

/// `None` for any other line.
pub fn envelope(line: &[u8]) -> Option<Object<'_>> {
    let object = json::is_value(line).then(|| Object::parse(line))??;
    let members = ["topic", "partition", "offset", "key", "payload"];
    members
        .iter()
        .all(|name| object.raw(name.as_bytes()).is_some())
        .then_some(object)
}

pub fn record(envelope: &Object) -> anyhow::Result<Vec<u8>> {
    let mut record = json!({});
    if let Some(key) = envelope.get("key") {
        record["key_base64"] = base64(key).context("`key`")?.into();
    }
    match envelope.get("payload") {
        Some(payload) => record["value_base64"] = base64(payload).context("`payload`")?.into(),
        None => record["tombstone"] = true.into(),
    }
    let timestamp = envelope
        .get("ts")
        .and_then(|raw| serde_json::from_slice::<i64>(raw).ok());
    if let Some(timestamp) = timestamp.filter(|&timestamp| timestamp > 0) {
        record["timestamp"] = timestamp.into();
    }
    if let Some(raw) = envelope.get("headers") {
        record["headers"] = headers(raw).context("`headers`")?.into();
    }
    Ok(serde_json::to_vec(&record)?)
}

/// kcat 1.7 lists names and values in turn, and earlier versions print an object.
fn headers(raw: &[u8]) -> anyhow::Result<Vec<Value>> {
    let mut pairs = Object::parse(raw).map_or(Vec::new(), |object| object.0);
    let list = Vec::from_iter(json::elements(raw).into_iter().flatten());
    for pair in list.chunks(2) {
        let (Some(name), &[_, value]) = (json::string(pair[0]), pair) else {
            bail!("it must list each header's name and then its value");
        };
        pairs.push((name, value));
    }
    let mut headers = Vec::new();
    for (name, value) in pairs {
        let name = str::from_utf8(&name).context("a name is not UTF-8")?;
        if !GATEWAYS_HEADERS.contains(&name) {
            let value = (!json::is_null(value)).then(|| base64(value)).transpose()?;
            headers.push(json!({"name": name, "value_base64": value}));
        }
    }
    Ok(headers)
}

/// kcat prints bytes that are not UTF-8 as they are, so its strings must be read as bytes.
fn base64(raw: &[u8]) -> anyhow::Result<String> {
    struct AsBase64;

    impl de::Visitor<'_> for AsBase64 {
        type Value = String;

        fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            out.write_str("a string, which kcat prints unless it is given `-s`")
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
            Ok(STANDARD.encode(bytes))
        }
    }

    Ok(serde_json::Deserializer::from_slice(raw).deserialize_bytes(AsBase64)?)
}
