//! The records of REST Proxy v3, as a stream or a batch has them.

use std::borrow::Cow;

use super::{
    reader::{Draft, Reader},
    records::{binary, header_list, known_members, number, present, string},
    rest_proxy::{self, Encoding},
    schemas::MAX_CHOICES,
};
use crate::{
    config::{Limits, Role, SchemaType, SubjectNameStrategy},
    json::{self, Decimal, Object, Scanner},
    model::{RequestError, quote, reject},
    schema::{Choice, Naming, Which},
    text,
};

const MEMBERS: [&str; 6] = ["key", "value", "partition_id", "headers", "timestamp", "id"];
const DATA_MEMBERS: [&str; 7] = [
    "data",
    "type",
    "subject",
    "subject_name_strategy",
    "schema",
    "schema_id",
    "schema_version",
];
const MAX_ID_BYTES: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// A stretch of a stream: records back to back.
    Stream,
    Batch,
}

/// A record's key or value.
pub struct Data<'t> {
    /// `None` for null.
    pub raw: Option<&'t [u8]>,
    pub format: DataFormat,
}

pub enum DataFormat {
    Embedded(Encoding),
    Schema(Choice),
}

/// Each record's text.
pub fn records<'t>(
    text: &'t [u8],
    layout: Layout,
    limits: &Limits,
) -> Result<Vec<&'t [u8]>, RequestError> {
    let mut scanner = Scanner::new(text, limits.depth);
    let mut records = Vec::new();
    if layout == Layout::Stream {
        while scanner.peek().is_some() {
            records.push(scanner.value()?);
        }
        return Ok(records);
    }
    let [entries] = known_members(scanner.value()?, &["entries"], "the body")?;
    scanner.finish()?;
    let listed = entries.and_then(json::elements).into_iter().flatten();
    records.extend(listed.take(limits.events + 1));
    if records.len() > limits.events {
        reject!(
            TooManyEvents,
            "the request has more than limits.events of {}",
            limits.events
        );
    }
    if records.is_empty() {
        reject!(EmptyBody, "`entries` must be a list of at least one record");
    }
    let mut ids = hashbrown::HashSet::new();
    for (index, record) in records.iter().enumerate() {
        let is_legal = |id: &Cow<[u8]>| {
            (1..=MAX_ID_BYTES).contains(&id.len())
                && id
                    .iter()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
        };
        match batch_id(record).filter(is_legal) {
            Some(id) if ids.insert(id.clone()) => {}
            Some(id) => reject!(InvalidEvent, "two entries have the `id` {}", quote(id)),
            None => reject!(
                InvalidEvent,
                "entry {index} needs an `id` of 1 to {MAX_ID_BYTES} letters, digits, `-` and `_`"
            ),
        }
    }
    Ok(records)
}

pub fn batch_id(record: &[u8]) -> Option<Cow<'_, [u8]>> {
    json::string(Object::parse(record)?.get("id")?)
}

/// `None` if the record has no such member, or one that cannot be read.
pub fn data_of(record: &[u8], role: Role) -> Option<Data<'_>> {
    data(Object::parse(record)?.get(&role.to_string())?, role).ok()
}

pub(super) fn choices(text: &[u8], layout: Layout, limits: &Limits) -> Vec<Choice> {
    let mut choices = Vec::new();
    for record in records(text, layout, limits).unwrap_or_default() {
        for role in [Role::Key, Role::Value] {
            if let Some(Data {
                raw: Some(_),
                format: DataFormat::Schema(choice),
            }) = data_of(record, role)
                && choices.len() < MAX_CHOICES
                && !choices.contains(&choice)
            {
                choices.push(choice);
            }
        }
    }
    choices
}

fn data(raw: &[u8], role: Role) -> Result<Data<'_>, RequestError> {
    let [data, kind, subject, strategy, schema, id, version] =
        known_members(raw, &DATA_MEMBERS, &format!("`{role}`"))?.map(present);
    let text = |raw: Option<&[u8]>, member: &str| {
        raw.map(|raw| string(raw, member).map(|text| String::from_utf8_lossy(&text).into_owned()))
            .transpose()
    };
    let embedded = |encoding| {
        if [subject, strategy, schema, id, version]
            .iter()
            .any(Option::is_some)
        {
            reject!(
                Malformed,
                "the `type` of `{role}` takes no subject and no schema"
            );
        }
        Ok(Data {
            raw: data,
            format: DataFormat::Embedded(encoding),
        })
    };
    let schema_type = match text(kind, "type")?.as_deref() {
        Some("BINARY") => return embedded(Encoding::Binary),
        Some("STRING") => return embedded(Encoding::Text),
        Some("JSON") => return embedded(Encoding::Json),
        Some("AVRO") => Some(SchemaType::Avro),
        Some("JSONSCHEMA") => Some(SchemaType::Json),
        Some("PROTOBUF") => Some(SchemaType::Protobuf),
        None => None,
        Some(other) => reject!(
            Malformed,
            "`type` is {}; expected BINARY, STRING, JSON, AVRO, JSONSCHEMA or PROTOBUF",
            quote(other)
        ),
    };
    let naming = match (
        text(subject, "subject")?,
        text(strategy, "subject_name_strategy")?.as_deref(),
    ) {
        (Some(subject), None) => Naming::Subject(subject),
        (None, None) => Naming::Unstated,
        (None, Some("TOPIC_NAME")) => Naming::Strategy(SubjectNameStrategy::TopicName),
        (None, Some("RECORD_NAME")) => Naming::Strategy(SubjectNameStrategy::RecordName),
        (None, Some("TOPIC_RECORD_NAME")) => Naming::Strategy(SubjectNameStrategy::TopicRecordName),
        _ => reject!(
            Malformed,
            "give `subject`, or a `subject_name_strategy` of TOPIC_NAME, RECORD_NAME or TOPIC_RECORD_NAME"
        ),
    };
    let which = match (
        text(schema, "schema")?,
        number(id.map(rest_proxy::unquoted), "schema_id")?,
        number(version, "schema_version")?,
    ) {
        (None, None, None) => Which::Unstated,
        (Some(_), None, None) if schema_type.is_none() => {
            reject!(Malformed, "`schema` needs a `type`")
        }
        (Some(text), None, None) => Which::Text(text),
        (None, Some(id), None) => Which::Id(id),
        (None, None, Some(version)) => Which::Version(version),
        _ => reject!(
            Malformed,
            "give only one of `schema`, `schema_id` and `schema_version`"
        ),
    };
    Ok(Data {
        raw: data,
        format: DataFormat::Schema(Choice {
            role,
            schema_type,
            naming,
            which,
        }),
    })
}

pub(super) fn decode(text: &[u8], layout: Layout, out: &mut Reader) -> Result<(), RequestError> {
    for record in records(text, layout, out.limits)? {
        out.message(record, |out| push(record, out))?;
    }
    Ok(())
}

fn push(record: &[u8], out: &mut Reader) -> Result<(), RequestError> {
    // The key comes first, so that it is known whose later events must wait if anything else is wrong.
    let key = match Object::parse(record)
        .and_then(|record| record.get("key"))
        .map(|raw| data(raw, Role::Key))
        .transpose()?
    {
        Some(Data {
            raw: Some(raw),
            format: DataFormat::Embedded(encoding),
        }) => Some(rest_proxy::record_key(raw, encoding, out)?),
        Some(Data {
            raw: Some(raw),
            format: DataFormat::Schema(choice),
        }) => Some(rest_proxy::framed_key(raw, &choice, out)?),
        _ => None,
    };
    let sent_value =
        Object::parse(record).and_then(|record| Object::parse(record.get("value")?)?.get("data"));
    out.note_key_in(key.as_ref(), sent_value.unwrap_or_default());
    let [_, value, partition, headers, timestamp, _] =
        known_members(record, &MEMBERS, "a record")?.map(present);
    let headers = header_list(headers, &["name", "value"], |_, [_, value]| {
        value
            .map(|raw| binary(raw, "headers.value").map(Cow::Owned))
            .transpose()
    })?;
    let draft = Draft {
        key,
        headers: &headers,
        timestamp: timestamp.map(epoch_ms).transpose()?,
        partition: number(partition.map(rest_proxy::unquoted), "partition_id")?,
        ..Draft::default()
    };
    match value.map(|raw| data(raw, Role::Value)).transpose()? {
        Some(Data {
            raw: Some(raw),
            format: DataFormat::Schema(choice),
        }) => rest_proxy::push_framed(draft, raw, &choice, out),
        Some(Data {
            raw: Some(raw),
            format: DataFormat::Embedded(encoding),
        }) => {
            let bytes = if encoding == Encoding::Json {
                raw.into()
            } else {
                rest_proxy::embedded(raw, encoding, "value.data")?
            };
            out.push_unread(
                Draft {
                    value: Some(&bytes),
                    ..draft
                },
                Some(&bytes),
            )
        }
        _ => out.push_unread(draft, None),
    }
}

/// REST Proxy reads a bare number as seconds.
fn epoch_ms(raw: &[u8]) -> Result<i64, RequestError> {
    let millis = match json::string(raw) {
        Some(text) => text::rfc3339(&text).map(|time| time.as_millisecond()),
        None => Decimal::parse(raw).and_then(|seconds| seconds.scaled(3)?.try_into().ok()),
    };
    match millis {
        Some(millis) => Ok(millis),
        None => reject!(
            InvalidTimestamp,
            "`timestamp` is {}; it must be an RFC 3339 time with an offset",
            quote(raw)
        ),
    }
}
