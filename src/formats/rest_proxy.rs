//! Produce bodies of REST Proxy v2, with Strimzi's `text` format, headers and timestamps.

use std::borrow::Cow;

use http::HeaderMap;

use super::{
    media::Media,
    reader::{Draft, Reader},
    records::{binary, each_record, header_list, number, present, read_members, string},
};
use crate::{
    config::{KeyEncoding, Role, SchemaType},
    json::{self, Found, Object, Scanner},
    model::{ErrorCode, RequestError, quote, reject},
    routing::KeyText,
    schema::{Choice, Naming, Which},
};

const MEMBERS: [&str; 5] = ["key", "value", "partition", "headers", "timestamp"];
/// `\u0041` is one byte of a key.
const LONGEST_ESCAPE: usize = 6;
const SCHEMA_MEMBERS: [&str; 4] = [
    "key_schema",
    "value_schema",
    "key_schema_id",
    "value_schema_id",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Json,
    Binary,
    Text,
    Schema(SchemaType),
}

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Result<Self, RequestError> {
        let media = Media::of(headers).essence().to_ascii_lowercase();
        let vendor = media
            .strip_prefix("application/vnd.kafka")
            .and_then(|rest| rest.strip_suffix("+json"));
        let format = vendor.map(|rest| {
            rest.strip_suffix(".v2")
                .or(rest.strip_suffix(".v1"))
                .unwrap_or(rest)
        });
        match (format, media.as_str()) {
            (Some(".json"), _) => Ok(Self::Json),
            (Some(".text"), _) => Ok(Self::Text),
            (Some(".avro"), _) => Ok(Self::Schema(SchemaType::Avro)),
            (Some(".protobuf"), _) => Ok(Self::Schema(SchemaType::Protobuf)),
            (Some(".jsonschema"), _) => Ok(Self::Schema(SchemaType::Json)),
            // The proxies take a type that names no format as binary.
            (Some(".binary" | ""), _) | (_, "application/json" | "application/octet-stream") => {
                Ok(Self::Binary)
            }
            _ => reject!(
                UnsupportedMediaType,
                "{} is not application/vnd.kafka.json.v2+json, nor the same with binary, text, avro, protobuf or jsonschema",
                quote(media)
            ),
        }
    }
}

pub(super) fn decode(
    text: &[u8],
    encoding: Encoding,
    path_partition: Option<u32>,
    out: &mut Reader,
) -> Result<(), RequestError> {
    let mut fields = Found::default();
    let mut count = 0;
    let choice = |role| match encoding {
        Encoding::Schema(schema_type) => choice(text, role, schema_type, out),
        _ => Ok(None),
    };
    let key_schema = choice(Role::Key)?;
    let value_schema = choice(Role::Value)?;
    each_record(text, &SCHEMA_MEMBERS, out, |scanner, out| {
        count += 1;
        let (original, members) = read_members(scanner, &MEMBERS, out, &mut fields)?;
        if let (Encoding::Schema(_), Ok([key, value, ..])) = (encoding, &members) {
            if present(*key).is_some() && key_schema.is_none() {
                reject!(
                    MissingKeySchema,
                    "the request has keys, and neither `key_schema` nor `key_schema_id`"
                );
            }
            if present(*value).is_some() && value_schema.is_none() {
                reject!(
                    MissingValueSchema,
                    "the request has values, and neither `value_schema` nor `value_schema_id`"
                );
            }
        }
        out.message(original, |out| {
            let [key, value, partition, headers, timestamp] = members?.map(present);
            let headers = header_list(headers, &["key", "value"], |_, [_, value]| {
                value
                    .map(|raw| binary(raw, "headers.value").map(Cow::Owned))
                    .transpose()
            })?;
            let draft = Draft {
                key: match (key, &key_schema) {
                    (Some(raw), Some(choice)) => Some(framed_key(raw, choice, out)?),
                    (key, _) => key.map(|raw| record_key(raw, encoding, out)).transpose()?,
                },
                headers: &headers,
                timestamp: number(timestamp, "timestamp")?,
                partition: number(partition.map(unquoted), "partition")?.or(path_partition),
                ..Draft::default()
            };
            match (value, &value_schema) {
                (Some(raw), Some(choice)) => push_framed(draft, raw, choice, out),
                (Some(raw), None) if encoding != Encoding::Json => {
                    let bytes = embedded(raw, encoding, "value")?;
                    out.push_unread(
                        Draft {
                            value: Some(&bytes),
                            ..draft
                        },
                        Some(&bytes),
                    )
                }
                _ => out.push_read(Draft { value, ..draft }, &fields),
            }
        })
    })?;
    if count == 0 {
        reject!(EmptyBody, "`records` is empty");
    }
    Ok(())
}

/// The proxies also take a number in quotes.
pub(super) fn unquoted(raw: &[u8]) -> &[u8] {
    match raw {
        [b'"', digits @ .., b'"'] => digits,
        _ => raw,
    }
}

/// What the body's members say about the schema of its keys or its values.
fn stated_choice(
    body: &Object,
    role: Role,
    schema_type: SchemaType,
) -> Result<Choice, RequestError> {
    let id_member = format!("{role}_schema_id");
    let text_member = format!("{role}_schema");
    let id = body.get(&id_member).map(unquoted);
    let which = match (number(id, &id_member)?, body.get(&text_member)) {
        (Some(id), _) => Which::Id(id),
        (None, Some(raw)) => {
            Which::Text(String::from_utf8_lossy(&string(raw, &text_member)?).into_owned())
        }
        (None, None) => Which::Unstated,
    };
    Ok(Choice {
        role,
        schema_type: Some(schema_type),
        naming: Naming::Unstated,
        which,
    })
}

pub(super) fn choices(text: &[u8], schema_type: SchemaType, depth: usize) -> Vec<Choice> {
    let body = Scanner::new(text, depth)
        .value()
        .ok()
        .and_then(Object::parse)
        .unwrap_or_default();
    let stated = |role| stated_choice(&body, role, schema_type).ok();
    [Role::Key, Role::Value]
        .into_iter()
        .filter_map(stated)
        .collect()
}

/// `None` if neither the body nor the topic names a schema. One that cannot be used fails the whole request, since
/// it is no fault of any one record.
fn choice(
    text: &[u8],
    role: Role,
    schema_type: SchemaType,
    out: &Reader,
) -> Result<Option<Choice>, RequestError> {
    let body = Object::parse(out.scanner(text).value()?).unwrap_or_default();
    let choice = stated_choice(&body, role, schema_type)?;
    let schemas = out.schemas;
    if !schemas.chosen.iter().any(|(known, _)| *known == choice) {
        return Ok(None);
    }
    schemas.get(&choice)?;
    Ok(Some(choice))
}

pub(super) fn framed_key<'t>(
    raw: &[u8],
    choice: &Choice,
    out: &Reader,
) -> Result<KeyText<'t>, RequestError> {
    out.frame(choice, raw).map(KeyText::bytes)
}

/// Templates read the value as the native routes would get it, without the wrappers of Avro's unions, so that a key
/// does not depend on the route.
pub(super) fn push_framed(
    draft: Draft,
    raw: &[u8],
    choice: &Choice,
    out: &mut Reader,
) -> Result<(), RequestError> {
    let schemas = out.schemas;
    let serializer = &schemas.get(choice)?.serializer;
    let framed = out.frame(choice, raw)?;
    let is_wrapped = serializer.schema_type == SchemaType::Avro && !out.format.pointers.is_empty();
    let plain = is_wrapped
        .then(|| serializer.decode(&framed).ok())
        .flatten();
    out.push_unread(
        Draft {
            value: Some(raw),
            framed: Some(&framed),
            ..draft
        },
        Some(plain.as_deref().unwrap_or(raw)),
    )
}

pub(super) fn embedded<'t>(
    raw: &'t [u8],
    encoding: Encoding,
    member: &str,
) -> Result<Cow<'t, [u8]>, RequestError> {
    if encoding == Encoding::Binary {
        binary(raw, member).map(Cow::Owned)
    } else {
        string(raw, member)
    }
}

pub(super) fn record_key<'t>(
    raw: &'t [u8],
    encoding: Encoding,
    out: &Reader,
) -> Result<KeyText<'t>, RequestError> {
    if encoding != Encoding::Json {
        return embedded(raw, encoding, "key").map(KeyText::bytes);
    }
    // Rewriting reads a nested key once for each level, so a hopeless one is refused first.
    let limit = out.limits.key.0;
    if raw.len() / LONGEST_ESCAPE > limit {
        reject!(
            KeyTooLarge,
            "`key` has {} bytes, over limits.key of {limit}",
            raw.len()
        );
    }
    if out.format.has_key_schema {
        return Ok(KeyText::from_json(raw).unwrap_or(KeyText::literal(raw)));
    }
    match out.format.key_encoding {
        None => reject!(
            InvalidKey,
            "the topic must state its `key_encoding` before it takes keys in the json format: `json` keeps a \
             string's quotes and so REST Proxy's partitions, and `text` drops them"
        ),
        Some(encoding)
            if encoding != KeyEncoding::Json
                && let Some(key) = KeyText::from_json(raw) =>
        {
            Ok(key)
        }
        _ => {
            let mut key = Vec::with_capacity(raw.len());
            json::jackson::rewrite(raw, &mut key).map_err(|cause| {
                RequestError::new(ErrorCode::InvalidKey, format!("in `key`, {cause}"))
            })?;
            Ok(KeyText::bytes(key))
        }
    }
}
