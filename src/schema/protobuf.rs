//! Protobuf, from and to its canonical JSON mapping.

use std::{borrow::Cow, collections::HashMap};

use prost_reflect::{
    Cardinality, DynamicMessage, MessageDescriptor, ReflectMessage, SerializeOptions, Value,
    prost::Message,
};
use protox::file::{File, FileResolver, GoogleFileResolver};

use super::{
    MAX_DEPTH, Misfit,
    avro::{read_long, write_long},
};
use crate::{
    config::RegisteredSchema,
    json::{Decimal, Scanner},
};

const ROOT_FILE: &str = "schema.proto";

/// Files that Confluent's registry lets a schema import without a reference.
const BUILT_IN: [(&str, &str); 5] = [
    (
        "confluent/meta.proto",
        r#"syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
    ),
    (
        "confluent/type/decimal.proto",
        r#"syntax = "proto3"; package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"#,
    ),
    (
        "google/type/date.proto",
        r#"syntax = "proto3"; package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"#,
    ),
    (
        "google/type/money.proto",
        r#"syntax = "proto3"; package google.type; message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }"#,
    ),
    (
        "google/type/timeofday.proto",
        r#"syntax = "proto3"; package google.type; message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }"#,
    ),
];

pub struct Protobuf {
    message: MessageDescriptor,
    /// The message's place in its file, as the framing has it.
    indexes: Vec<u8>,
    has_required_fields: bool,
}

/// The only place where an import is looked up, so that no schema can make the gateway read a file.
struct Files(HashMap<String, String>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match self.0.get(name) {
            Some(text) => File::from_source(name, text),
            None => GoogleFileResolver::new().open_file(name),
        }
    }
}

impl Protobuf {
    pub fn compile(schema: &RegisteredSchema, message: Option<&str>) -> Result<Self, String> {
        let mut files: HashMap<_, _> = BUILT_IN
            .iter()
            .map(|(name, text)| (name.to_string(), text.to_string()))
            .collect();
        files.extend(schema.references.iter().cloned());
        files.insert(ROOT_FILE.into(), schema.text.clone());
        if files.values().any(|text| nesting(text) > MAX_DEPTH) {
            return Err(format!(
                "it is nested deeper than the limit of {MAX_DEPTH} for schemas"
            ));
        }
        let mut compiler = protox::Compiler::with_file_resolver(Files(files));
        let pool = compiler
            .open_file(ROOT_FILE)
            .map_err(|error| error.to_string())?
            .descriptor_pool();
        let file = pool.get_file_by_name(ROOT_FILE).ok_or("it has no file")?;
        let message = match message {
            None => file.messages().next().ok_or("it defines no message")?,
            Some(name) => [name.to_owned(), format!("{}.{name}", file.package_name())]
                .iter()
                .filter_map(|name| pool.get_message_by_name(name))
                .find(|message| message.parent_file() == file)
                .ok_or_else(|| format!("it defines no message `{name}`"))?,
        };
        // A path alternates between the number of a field of the descriptor, and an index into that field.
        let path: Vec<_> = message.path().iter().skip(1).step_by(2).collect();
        let mut indexes = Vec::new();
        if path == [&0] {
            indexes.push(0);
        } else {
            write_long(path.len() as i64, &mut indexes);
            for &index in path {
                write_long(index.into(), &mut indexes);
            }
        }
        let has_required_fields = pool.all_messages().any(|message| {
            message
                .fields()
                .any(|field| field.cardinality() == Cardinality::Required)
        });
        Ok(Self {
            message,
            indexes,
            has_required_fields,
        })
    }

    pub fn name(&self) -> &str {
        self.message.full_name()
    }

    pub fn only_field(&self) -> Option<String> {
        let mut fields = self.message.fields();
        fields
            .next()
            .filter(|_| fields.next().is_none())
            .map(|field| field.name().to_owned())
    }

    pub fn encode(&self, json: &[u8], out: &mut Vec<u8>) -> Result<(), Misfit> {
        let json = with_exact_numbers(json)?;
        let mut deserializer = serde_json::Deserializer::from_slice(&json);
        let mut track = serde_path_to_error::Track::new();
        let tracked = serde_path_to_error::Deserializer::new(&mut deserializer, &mut track);
        let message =
            DynamicMessage::deserialize(self.message.clone(), tracked).map_err(|error| {
                let path = track.path();
                let step = |step: &serde_path_to_error::Segment| {
                    format!("/{}", step.to_string().trim_matches(['[', ']']))
                };
                let cause = error.to_string();
                Misfit {
                    path: path.iter().map(step).collect(),
                    cause: cause
                        .rsplit_once(" at line ")
                        .map_or(&*cause, |(cause, _)| cause)
                        .to_owned(),
                }
            })?;
        if self.has_required_fields {
            check_required(&message)?;
        }
        out.extend_from_slice(&self.indexes);
        message
            .encode(out)
            .map_err(|error| Misfit::new(error.to_string()))
    }

    pub fn decode(&self, mut payload: &[u8]) -> Result<Vec<u8>, String> {
        let count = read_long(&mut payload)?;
        let mut index = || {
            if count == 0 {
                Ok(0)
            } else {
                read_long(&mut payload).map(|index| index as usize)
            }
        };
        let mut message = self.message.parent_file().messages().nth(index()?);
        for _ in 1..count {
            let index = index()?;
            message = message.and_then(|outer| outer.child_messages().nth(index));
        }
        let message = message.ok_or("its message indexes name no message of the schema")?;
        let decoded =
            DynamicMessage::decode(message, payload).map_err(|error| error.to_string())?;
        let mut json = Vec::new();
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .skip_default_fields(false);
        decoded
            .serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options)
            .map_err(|error| error.to_string())?;
        Ok(json)
    }
}

/// Java's parser refuses a proto2 message that lacks one.
fn check_required(message: &DynamicMessage) -> Result<(), Misfit> {
    for field in message.descriptor().fields() {
        if field.cardinality() == Cardinality::Required && !message.has_field(&field) {
            return Err(
                Misfit::new("it is missing, and the field is required").within(field.name())
            );
        }
    }
    for (field, value) in message.fields() {
        let values: Vec<_> = match value {
            Value::List(items) => items.iter().collect(),
            Value::Map(entries) => entries.values().collect(),
            one => vec![one],
        };
        for inner in values.into_iter().filter_map(Value::as_message) {
            check_required(inner).map_err(|misfit| misfit.within(field.name()))?;
        }
    }
    Ok(())
}

/// serde reads `9007199254740993.0` as a float, which would give an integer field a neighbouring number. So a whole
/// number is written as plain digits. One that only its float makes whole is put in quotes, which a float field
/// takes and an integer field refuses.
fn with_exact_numbers(json: &[u8]) -> Result<Cow<'_, [u8]>, Misfit> {
    let mut scanner = Scanner::new(json, MAX_DEPTH);
    let mut changes = Vec::new();
    find_inexact_numbers(&mut scanner, &mut changes)?;
    scanner.finish()?;
    if changes.is_empty() {
        return Ok(json.into());
    }
    let mut exact = Vec::with_capacity(json.len());
    let mut copied = 0;
    for (range, text) in changes {
        exact.extend_from_slice(&json[copied..range.start]);
        exact.extend_from_slice(text.as_bytes());
        copied = range.end;
    }
    exact.extend_from_slice(&json[copied..]);
    Ok(exact.into())
}

fn find_inexact_numbers(
    scanner: &mut Scanner,
    changes: &mut Vec<(std::ops::Range<usize>, String)>,
) -> Result<(), Misfit> {
    let raw = match scanner.peek() {
        Some(b'{') => return scanner.members(|scanner, _| find_inexact_numbers(scanner, changes)),
        Some(b'[') => return scanner.elements(|scanner| find_inexact_numbers(scanner, changes)),
        Some(b'-' | b'0'..=b'9') => scanner.value()?,
        _ => return Ok(scanner.value().map(drop)?),
    };
    let text = String::from_utf8_lossy(raw);
    let float: f64 = text.parse().unwrap_or(f64::NAN);
    let is_integer = text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok();
    if is_integer || float.fract() != 0.0 || float.abs() > u64::MAX as f64 {
        return Ok(());
    }
    let replacement = match Decimal::parse(raw).and_then(|number| number.whole()) {
        Some(0) => return Ok(()),
        Some(whole) if (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&whole) => {
            whole.to_string()
        }
        _ => format!("\"{text}\""),
    };
    changes.push((
        scanner.position() - raw.len()..scanner.position(),
        replacement,
    ));
    Ok(())
}

/// How deep a `.proto` file's brackets go. Its parser recurses on them, and has no limit of its own.
fn nesting(text: &str) -> usize {
    let mut rest = text.as_bytes();
    let mut depth: usize = 0;
    let mut deepest = 0;
    let after = |text: &'_ [u8], end: &[u8]| {
        memchr::memmem::find(text, end).map_or(text.len(), |at| at + end.len())
    };
    while let [first, tail @ ..] = rest {
        rest = match (first, tail) {
            (b'/', [b'/', comment @ ..]) => &comment[after(comment, b"\n")..],
            (b'/', [b'*', comment @ ..]) => &comment[after(comment, b"*/")..],
            (b'"' | b'\'', _) => {
                let mut is_escaped = false;
                let is_end = |byte: &u8| {
                    let is_end = byte == &b'\n' || (byte == first && !is_escaped);
                    is_escaped = *byte == b'\\' && !is_escaped;
                    is_end
                };
                &tail[tail.iter().position(is_end).map_or(tail.len(), |at| at + 1)..]
            }
            _ => tail,
        };
        match first {
            b'{' | b'[' | b'<' => depth += 1,
            b'}' | b']' | b'>' => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
