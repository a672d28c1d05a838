//! Schemas: the registry's client, and JSON to and from Avro, Protobuf and checked JSON in Confluent's framing.

mod avro;
mod cache;
mod choice;
mod json_schema;
mod misfit;
mod protobuf;
mod registry;
mod subject_list;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

use self::{avro::Avro, json_schema::JsonSchema, protobuf::Protobuf};
pub use self::{
    cache::{Schemas, Versioned},
    choice::{Choice, Naming, Which},
    misfit::Misfit,
    registry::{RegistryClient, RegistryError, split_context},
};
use crate::{
    config::{RegisteredSchema, Role, SchemaType},
    json::Scanner,
    model::{RequestError, reject},
    shared::SharedByContent,
};

/// A schema together with all that it refers to.
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Of a schema's text, and of a value that is checked against one.
const MAX_DEPTH: usize = 100;
/// The first byte of Confluent's framing. The schema's id follows it.
const MAGIC: u8 = 0;

/// The most that a byte of a schema's text has been measured to take once it is compiled.
const COMPILED_GROWTH: usize = 100;
/// The same for each value within an event, while it is checked against a JSON Schema or turned into Protobuf.
const TOKEN_BYTES: usize = 128;
const MESSAGE_BYTES: usize = 640;

/// The topics of a pattern often have one schema under many subjects.
static SERIALIZERS: SharedByContent<Serializer> = SharedByContent::new();

/// How a caller writes Avro's unions and bytes in JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// A union's value stands bare, and bytes are base64.
    Plain,
    /// Avro's own JSON encoding, which REST Proxy takes.
    AvroJson,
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
    pub registered: RegisteredSchema,
    codec: Codec,
}

impl fmt::Debug for Serializer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "schema {}", self.id)
    }
}

impl Serializer {
    /// `message` chooses among a Protobuf file's messages.
    pub fn compile(schema: &RegisteredSchema, message: Option<&str>) -> Result<Arc<Self>, String> {
        let head = format!("{} {:?} {message:?}", schema.id, schema.schema_type);
        let references = schema
            .references
            .iter()
            .flat_map(|(name, text)| [name, text]);
        let source = [&head, &schema.text]
            .into_iter()
            .chain(references)
            .map(String::as_bytes);
        SERIALIZERS.get_or_build(source, || Self::build(schema, message))
    }

    fn build(schema: &RegisteredSchema, message: Option<&str>) -> Result<Self, String> {
        let size = text_bytes(schema);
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
            registered: schema.clone(),
            codec,
        })
    }

    /// An upper bound on the memory that it takes.
    fn memory(&self) -> usize {
        COMPILED_GROWTH * text_bytes(&self.registered)
    }

    /// An upper bound on the memory that [`Self::encode`] needs for a moment. Avro builds no tree.
    pub fn working_memory(&self, json: &[u8]) -> usize {
        let each = match self.codec {
            Codec::Avro(_) => return 0,
            Codec::Protobuf(_) => MESSAGE_BYTES,
            Codec::Json(_) => TOKEN_BYTES,
        };
        let mut values = 0;
        count_values(&mut Scanner::new(json, MAX_DEPTH), &mut values).ok();
        each * values
    }

    /// Replaces `out` with the framed form of `json`, which may be any bytes. Equal keys get equal bytes.
    pub fn encode(
        &self,
        json: &[u8],
        role: Role,
        dialect: Dialect,
        out: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        if str::from_utf8(json).is_err() {
            return Err(Misfit::new("it is not JSON in UTF-8"));
        }
        out.clear();
        out.push(MAGIC);
        out.extend(self.id.to_be_bytes());
        match &self.codec {
            Codec::Avro(avro) => avro.encode(json, dialect, out).map(drop),
            Codec::Protobuf(protobuf) => protobuf.encode(json, role == Role::Key, out),
            Codec::Json(schema) => schema.encode(json, role == Role::Key, out),
        }
    }

    /// Plain JSON without the objects that only name a union's branch, if it has any.
    pub fn without_wrappers(&self, json: &[u8]) -> Option<Vec<u8>> {
        let Codec::Avro(
            avro @ Avro {
                has_lookalikes: true,
                ..
            },
        ) = &self.codec
        else {
            return None;
        };
        str::from_utf8(json).ok()?;
        let wrappers = avro.encode(json, Dialect::Plain, &mut Vec::new()).ok();
        let mut bare = Vec::with_capacity(json.len());
        let mut copied = 0;
        for wrapper in wrappers.filter(|wrappers| !wrappers.is_empty())? {
            bare.extend_from_slice(&json[copied..wrapper.start]);
            copied = wrapper.end;
        }
        bare.extend_from_slice(&json[copied..]);
        Some(bare)
    }

    /// Whether version 0.1 gave keys other bytes in this schema, so that they are in other partitions.
    pub fn has_second_key_encoding(&self) -> bool {
        match &self.codec {
            Codec::Avro(avro) => avro.is_just_bytes(),
            Codec::Protobuf(protobuf) => protobuf.follows_map(),
            Codec::Json(schema) => schema.has_structure(),
        }
    }

    /// Plain JSON, from bytes that are framed with this schema's id.
    pub fn decode(&self, framed: &[u8]) -> Result<Vec<u8>, String> {
        self.decode_naming(framed, false)
    }

    /// The same, but it names the branch of a union where the value alone does not tell.
    pub fn show(&self, framed: &[u8]) -> Result<Vec<u8>, String> {
        self.decode_naming(framed, true)
    }

    fn decode_naming(&self, framed: &[u8], names_branches: bool) -> Result<Vec<u8>, String> {
        let payload = match unframe(framed) {
            Some((id, payload)) if id == self.id => payload,
            _ => return Err(format!("it is not framed with schema {}", self.id)),
        };
        match &self.codec {
            Codec::Avro(avro) => avro.decode(payload, names_branches),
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

/// Whether a key is more likely framed than a big-endian number. As a number of 64 bits it would be over 16 million.
pub fn looks_framed(key: &[u8]) -> bool {
    unframe(key).is_some_and(|(id, payload)| (1..1 << 24).contains(&id) && !payload.is_empty())
}

/// A key's tree is not charged to the budget, so one that is far over `limits.key` must not get that far.
pub fn check_structured_key(text: &[u8]) -> Result<(), RequestError> {
    const MAX_VALUES: usize = 4096;
    let mut values = 0;
    if text.len() > MAX_VALUES {
        count_values(&mut Scanner::new(text, MAX_DEPTH), &mut values).ok();
    }
    if values > MAX_VALUES || text.len() > MAX_SCHEMA_BYTES {
        reject!(
            KeyTooLarge,
            "a key with a schema may have {MAX_VALUES} JSON values and {MAX_SCHEMA_BYTES} bytes"
        );
    }
    Ok(())
}

/// Checks that text is one JSON value within the limit on depth.
fn check_json(text: &[u8]) -> Result<(), Misfit> {
    let mut scanner = Scanner::new(text, MAX_DEPTH);
    scanner.value()?;
    Ok(scanner.finish()?)
}

fn text_bytes(schema: &RegisteredSchema) -> usize {
    let references = schema.references.iter().map(|(_, text)| text.len());
    schema.text.len() + references.sum::<usize>()
}

fn count_values(scanner: &mut Scanner, count: &mut usize) -> Result<(), crate::json::Error> {
    *count += 1;
    match scanner.peek() {
        Some(b'{') => scanner.members(|scanner, _| count_values(scanner, count)),
        Some(b'[') => scanner.elements(|scanner| count_values(scanner, count)),
        _ => scanner.value().map(drop),
    }
}
