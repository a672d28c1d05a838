//! Schemas: the registry's client, and JSON to and from Avro, Protobuf and checked JSON in Confluent's framing.

mod avro;
mod cache;
mod choice;
mod json_schema;
mod protobuf;
mod registry;
#[cfg(test)]
mod tests;

use std::fmt;

use self::{avro::Avro, json_schema::JsonSchema, protobuf::Protobuf};
pub use self::{
    cache::{Schemas, Versioned},
    choice::{Choice, Naming, Which},
    registry::{RegistryClient, RegistryError},
};
use crate::{
    config::{RegisteredSchema, SchemaType},
    json::{self, Scanner},
    model::{ErrorCode, RequestError},
};

/// A schema together with all that it refers to.
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Of a schema's text, and of a value that is checked against one.
const MAX_DEPTH: usize = 100;
/// The first byte of Confluent's framing. The schema's id follows it.
const MAGIC: u8 = 0;

/// How a caller writes Avro's unions and bytes in JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// A union's value stands bare, and bytes are base64.
    Plain,
    /// Avro's own JSON encoding, which REST Proxy takes.
    AvroJson,
}

/// Where and why a value does not fit.
#[derive(Debug)]
pub struct Misfit {
    /// A JSON pointer.
    path: String,
    cause: String,
}

impl Misfit {
    fn new(cause: impl Into<String>) -> Self {
        Self {
            path: String::new(),
            cause: cause.into(),
        }
    }

    fn within(mut self, step: impl fmt::Display) -> Self {
        self.path = format!("/{step}{}", self.path);
        self
    }

    pub fn into_error(self, what: impl fmt::Display, schema: &Serializer) -> RequestError {
        // Both can quote the caller's text, of any length.
        let short = |text: &str| {
            text.chars()
                .take(300)
                .flat_map(escape_control)
                .collect::<String>()
        };
        let place = if self.path.is_empty() {
            String::new()
        } else {
            format!(" at {}", short(&self.path))
        };
        let detail = format!(
            "the {what} does not fit schema {}{place}: {}",
            schema.id,
            short(&self.cause)
        );
        RequestError::new(ErrorCode::SchemaMismatch, detail)
    }
}

fn escape_control(character: char) -> Vec<char> {
    if character.is_control() {
        character.escape_default().collect()
    } else {
        vec![character]
    }
}

impl From<json::Error> for Misfit {
    fn from(error: json::Error) -> Self {
        Self::new(match error {
            json::Error::Syntax { at, expected } => {
                format!("it is not JSON; expected {expected} at byte {at}")
            }
            json::Error::TooDeep { limit } => {
                format!("it is nested deeper than the limit of {limit} for schemas")
            }
        })
    }
}

enum Codec {
    Avro(Avro),
    Protobuf(Protobuf),
    Json(JsonSchema),
}

/// One registered schema, ready for use.
pub struct Serializer {
    pub id: u32,
    pub schema_type: SchemaType,
    codec: Codec,
}

impl fmt::Debug for Serializer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "schema {}", self.id)
    }
}

impl Serializer {
    /// `message` chooses among a Protobuf file's messages.
    pub fn compile(schema: &RegisteredSchema, message: Option<&str>) -> Result<Self, String> {
        let size = schema.text.len()
            + schema
                .references
                .iter()
                .map(|(_, text)| text.len())
                .sum::<usize>();
        if size > MAX_SCHEMA_BYTES {
            return Err(format!(
                "with its references it has {size} bytes, over the limit of {MAX_SCHEMA_BYTES}"
            ));
        }
        let codec = match (schema.schema_type, message) {
            (SchemaType::Protobuf, _) => Codec::Protobuf(Protobuf::compile(schema, message)?),
            (_, Some(_)) => {
                return Err("it is no Protobuf schema, so `message` cannot apply".into());
            }
            (SchemaType::Avro, None) => Codec::Avro(Avro::compile(schema)?),
            (SchemaType::Json, None) => Codec::Json(JsonSchema::compile(schema)?),
        };
        Ok(Self {
            id: schema.id,
            schema_type: schema.schema_type,
            codec,
        })
    }

    /// Replaces `out` with the framed form of `json`, which may be any bytes.
    pub fn encode(&self, json: &[u8], dialect: Dialect, out: &mut Vec<u8>) -> Result<(), Misfit> {
        if str::from_utf8(json).is_err() {
            return Err(Misfit::new("it is not JSON in UTF-8"));
        }
        out.clear();
        out.push(MAGIC);
        out.extend(self.id.to_be_bytes());
        match &self.codec {
            Codec::Avro(avro) => avro.encode(json, dialect, out),
            Codec::Protobuf(protobuf) => protobuf.encode(json, out),
            Codec::Json(schema) => schema.encode(json, out),
        }
    }

    /// Plain JSON, from bytes that are framed with this schema's id.
    pub fn decode(&self, framed: &[u8]) -> Result<Vec<u8>, String> {
        let payload = match unframe(framed) {
            Some((id, payload)) if id == self.id => payload,
            _ => return Err(format!("it is not framed with schema {}", self.id)),
        };
        match &self.codec {
            Codec::Avro(avro) => avro.decode(payload),
            Codec::Protobuf(protobuf) => protobuf.decode(payload),
            Codec::Json(_) => Ok(payload.to_vec()),
        }
    }

    /// The full name of the record or message, or a JSON Schema's title.
    pub fn record_name(&self) -> Option<&str> {
        match &self.codec {
            Codec::Avro(avro) => avro.record_name(),
            Codec::Protobuf(protobuf) => Some(protobuf.name()),
            Codec::Json(schema) => schema.title(),
        }
    }

    /// The field's name, if the schema is a record or message with just one.
    pub fn only_field(&self) -> Option<String> {
        match &self.codec {
            Codec::Avro(avro) => avro.only_field().map(str::to_owned),
            Codec::Protobuf(protobuf) => protobuf.only_field(),
            Codec::Json(_) => None,
        }
    }
}

/// The schema's id and what follows it.
pub fn unframe(framed: &[u8]) -> Option<(u32, &[u8])> {
    let (id, payload) = framed.strip_prefix(&[MAGIC])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), payload))
}

/// Checks that text is one JSON value within the limit on depth.
fn check_json(text: &[u8]) -> Result<(), Misfit> {
    let mut scanner = Scanner::new(text, MAX_DEPTH);
    scanner.value()?;
    Ok(scanner.finish()?)
}
