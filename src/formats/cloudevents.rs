//! CloudEvents 1.0 over HTTP, written by the Kafka binding in the mode that they came in.

use std::borrow::Cow;

use http::{HeaderMap, header::CONTENT_TYPE};

use super::{
    media::{Kind, Media},
    plain::each_value,
    reader::{Draft, Reader},
    records,
};
use crate::{
    json::{self, Object},
    model::{RequestError, Skip, quote, reject},
    routing::{Named, is_attribute_name},
};

const STRUCTURED: &[u8] = b"application/cloudevents+json; charset=UTF-8";

pub enum Mode {
    Binary,
    /// One event or a batch: Debezium labels its arrays as single events, so the body decides.
    Structured,
}

pub fn mode(media: &Media, headers: &HeaderMap) -> Option<Mode> {
    if media.starts_with("application/cloudevents") {
        return Some(Mode::Structured);
    }
    headers
        .contains_key("ce-specversion")
        .then_some(Mode::Binary)
}

pub fn binary(body: &[u8], media: &Media, out: &mut Reader) -> Result<(), RequestError> {
    let request = out.headers;
    let body = if media.kind() == Kind::Json {
        crate::text::without_bom(body)
    } else {
        body
    };
    out.message(body, |out| {
        let mut attributes = Vec::<Named>::new();
        for (header, value) in request {
            let Some(name) = header.as_str().strip_prefix("ce-") else {
                continue;
            };
            // The name becomes a record header. A structured event is not rewritten, so there an odd one harms nothing.
            if !is_attribute_name(name.as_bytes()) {
                reject!(InvalidEvent, "{} is not a CloudEvents attribute name, which has only a-z and 0-9", quote(name));
            }
            if name == "datacontenttype" {
                reject!(
                    InvalidEvent,
                    "in binary mode, `Content-Type` takes the place of `ce-datacontenttype`"
                );
            }
            let Some(value) = header_text(value.as_bytes()) else {
                reject!(InvalidEvent, "`{header}` is not percent-encoded UTF-8; some SDKs send Latin-1 or a bare `%` in binary mode, so use structured mode with those")
            };
            attributes.push((name.as_bytes().into(), Some(value.into())));
        }
        let mut headers: Vec<Named> = attributes
            .iter()
            .map(|(name, value)| ([b"ce_", &**name].concat().into(), value.clone()))
            .collect();
        if let Some(content_type) = request
            .get(CONTENT_TYPE)
            .map(|value| Cow::Borrowed(value.as_bytes()))
        {
            headers.push((b"content-type".into(), Some(content_type.clone())));
            attributes.push((b"datacontenttype".into(), Some(content_type)));
        }
        // Without data the value is empty, where the binding has null: a forgotten value never deletes.
        push(body, Some(body), &headers, &attributes, out)
    })
}

pub fn structured(body: &[u8], media: &Media, out: &mut Reader) -> Result<(), RequestError> {
    if media.kind() != Kind::Json {
        reject!(
            UnsupportedMediaType,
            "structured CloudEvents must be JSON, not {}",
            quote(media.essence())
        );
    }
    let headers = [(b"content-type".into(), Some(STRUCTURED.into()))];
    each_value(out.scanner(media.text(body)?), |scanner| {
        let raw = scanner.value().map_err(|error| out.here(error))?;
        out.message(raw, |out| {
            // Debezium's tombstones stand among its events as the word null.
            if json::is_null(raw) && out.format.cdc.is_some() {
                return out.skip(Skip::NoRows);
            }
            let Some(event) = Object::parse(raw) else {
                reject!(
                    InvalidEvent,
                    "a CloudEvent is an object, not {}",
                    json::kind(raw)
                )
            };
            let mut attributes = Vec::new();
            for (name, raw) in event
                .0
                .iter()
                .filter(|(name, _)| !matches!(&**name, b"data" | b"data_base64"))
            {
                match json::scalar(raw) {
                    None if !json::is_null(raw) => {
                        reject!(
                            InvalidEvent,
                            "the attribute {} is {}",
                            quote(name),
                            json::kind(raw)
                        )
                    }
                    value => attributes.push((name.clone(), value)),
                }
            }
            push(raw, data(&event)?.as_deref(), &headers, &attributes, out)
        })
    })
}

/// The data as binary mode would carry it, so that a template gives one key in both modes.
fn data<'t>(event: &Object<'t>) -> Result<Option<Cow<'t, [u8]>>, RequestError> {
    let content_type = event.text("datacontenttype");
    let is_json = content_type
        .is_none_or(|text| Media::parse(&String::from_utf8_lossy(&text)).kind() == Kind::Json);
    match (event.get("data"), event.get("data_base64")) {
        _ if event.names_twice(b"data") => {
            reject!(InvalidEvent, "the member `data` is named twice")
        }
        (Some(_), Some(_)) => reject!(
            InvalidEvent,
            "a CloudEvent has `data` or `data_base64`, not both"
        ),
        (Some(raw), _) => Ok((!is_json)
            .then(|| json::string(raw))
            .flatten()
            .or(Some(raw.into()))),
        (_, raw) => raw
            .map(|raw| records::binary(raw, "data_base64").map(Cow::Owned))
            .transpose(),
    }
}

fn push(
    value: &[u8],
    data: Option<&[u8]>,
    headers: &[Named],
    attributes: &[Named],
    out: &mut Reader,
) -> Result<(), RequestError> {
    let mut names = hashbrown::HashSet::with_capacity(attributes.len());
    for (name, _) in attributes {
        if !names.insert(name) {
            reject!(InvalidEvent, "the attribute {} is named twice", quote(name));
        }
    }
    let get = |wanted: &str| {
        attributes
            .iter()
            .find(|(name, _)| **name == *wanted.as_bytes())?
            .1
            .as_deref()
    };
    if let Some(missing) = ["specversion", "id", "source", "type"]
        .into_iter()
        .find(|name| get(name).is_none_or(<[u8]>::is_empty))
    {
        reject!(
            InvalidEvent,
            "the CloudEvent lacks the required attribute `{missing}`"
        );
    }
    if let Some(version) = get("specversion").filter(|version| *version != b"1.0") {
        reject!(
            InvalidEvent,
            "`specversion` is {}; only 1.0 is supported",
            quote(version)
        );
    }
    let id = get("id").zip(get("source")).map(Into::into);
    out.push_unread(
        Draft {
            value: Some(value),
            id,
            default_key: get("partitionkey"),
            headers,
            attributes,
            ..Draft::default()
        },
        data,
    )
}

/// Undoes HTTP quoting, and then one round of percent-encoding.
fn header_text(value: &[u8]) -> Option<Vec<u8>> {
    let mut unquoted = value.to_vec();
    if let [b'"', inner @ .., b'"'] = value {
        let mut bytes = inner.iter().copied();
        unquoted = std::iter::from_fn(|| {
            bytes.next().and_then(|byte| {
                if byte == b'\\' {
                    bytes.next()
                } else {
                    Some(byte)
                }
            })
        })
        .collect();
    }
    Some(
        percent_encoding::percent_decode(&unquoted)
            .decode_utf8()
            .ok()?
            .into_owned()
            .into_bytes(),
    )
}
