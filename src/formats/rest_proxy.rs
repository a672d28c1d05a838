//! Produce bodies of REST Proxy v2, with Strimzi's `text` format, headers and timestamps.

use std::borrow::Cow;

use http::HeaderMap;

use super::{
    assemble::{Assembler, Draft},
    media::Media,
    records::{binary, each_record, header_list, number, present, read_members, string},
};
use crate::{
    config::KeyEncoding,
    json::{self, Found, Object},
    model::{RequestError, quote, reject},
    routing::KeyText,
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
}

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Result<Self, RequestError> {
        let media = Media::of(headers).essence().to_ascii_lowercase();
        match media
            .strip_prefix("application/vnd.kafka.")
            .and_then(|rest| rest.strip_suffix(".v2+json"))
        {
            Some("json") => Ok(Self::Json),
            Some("binary") => Ok(Self::Binary),
            Some("text") => Ok(Self::Text),
            Some(format @ ("avro" | "jsonschema" | "protobuf")) => {
                reject!(
                    UnsupportedMediaType,
                    "the schema format {format} is not offered; serialize in the sender and use the binary format"
                )
            }
            _ => reject!(
                UnsupportedMediaType,
                "{} is not application/vnd.kafka.json.v2+json, nor its binary or text kin",
                quote(media)
            ),
        }
    }
}

pub(super) fn decode(
    text: &[u8],
    encoding: Encoding,
    path_partition: Option<u32>,
    out: &mut Assembler,
) -> Result<(), RequestError> {
    let mut fields = Found::default();
    let mut count = 0;
    each_record(text, &SCHEMA_MEMBERS, out, |scanner, out| {
        count += 1;
        let (original, members) = read_members(scanner, &MEMBERS, out, &mut fields)?;
        out.message(original, |out| {
            let [key, value, partition, headers, timestamp] = members?.map(present);
            let headers = header_list(headers, &["key", "value"], |_, [_, value]| {
                value
                    .map(|raw| binary(raw, "headers.value").map(Cow::Owned))
                    .transpose()
            })?;
            let draft = Draft {
                key: key.map(|raw| record_key(raw, encoding, out)).transpose()?,
                headers: &headers,
                timestamp: number(timestamp, "timestamp")?,
                partition: number(partition, "partition")?.or(path_partition),
                ..Draft::default()
            };
            match value {
                Some(raw) if encoding != Encoding::Json => {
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

fn embedded<'t>(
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

fn record_key<'t>(
    raw: &'t [u8],
    encoding: Encoding,
    out: &Assembler,
) -> Result<KeyText<'t>, RequestError> {
    if encoding != Encoding::Json {
        return embedded(raw, encoding, "key").map(KeyText::bytes);
    }
    // Rewriting reads a nested key once for each level, so a hopeless one is refused first.
    let limit = out.context.limits.key.0;
    if raw.len() / LONGEST_ESCAPE > limit {
        reject!(
            KeyTooLarge,
            "`key` has {} bytes, over limits.key of {limit}",
            raw.len()
        );
    }
    match out.decoder.key_encoding {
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
            rewrite(raw, &mut key)?;
            Ok(KeyText::bytes(key))
        }
    }
}

/// Writes JSON as Confluent's proxy does after parsing it, since those are the bytes that it hashes.
fn rewrite(raw: &[u8], out: &mut Vec<u8>) -> Result<(), RequestError> {
    if let Some(object) = Object::parse(raw) {
        out.push(b'{');
        for (index, (name, value)) in object.0.iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            json::write_string(out, name);
            out.push(b':');
            rewrite(value, out)?;
        }
        out.push(b'}');
    } else if let Some(elements) = json::elements(raw) {
        out.push(b'[');
        for (index, element) in elements.enumerate() {
            out.extend((index > 0).then_some(b','));
            rewrite(element, out)?;
        }
        out.push(b']');
    } else if raw.starts_with(b"\"") {
        json::write_string(out, &string(raw, "key")?);
    } else if raw == b"-0" {
        out.push(b'0');
    } else if matches!(raw[0], b'-' | b'0'..=b'9') && raw.iter().any(|byte| b".eE".contains(byte)) {
        match String::from_utf8_lossy(raw).parse::<f64>() {
            Ok(fraction) if fraction.is_finite() => out.extend(java_double(fraction).bytes()),
            _ => reject!(
                InvalidKey,
                "the number {} in `key` is out of range",
                quote(raw)
            ),
        }
    } else {
        out.extend_from_slice(raw);
    }
    Ok(())
}

/// Java's `Double.toString`.
fn java_double(number: f64) -> String {
    let with_point = |digits: &str| {
        if digits.contains('.') {
            digits.to_owned()
        } else {
            format!("{digits}.0")
        }
    };
    if number == 0.0 || (1e-3..1e7).contains(&number.abs()) {
        return with_point(&number.to_string());
    }
    let scientific = format!("{number:E}");
    let (mantissa, exponent) = scientific.split_once('E').unwrap_or((&scientific, "0"));
    format!("{}E{exponent}", with_point(mantissa))
}
