//! Protobuf, from and to its canonical JSON mapping.

mod files;
mod key;
mod numbers;

use prost_reflect::{
    Cardinality, DynamicMessage, MessageDescriptor, ReflectMessage, SerializeOptions, Value,
    prost::Message,
};

use super::{
    Misfit,
    avro::{read_long, write_long},
};
use crate::config::RegisteredSchema;

pub struct Protobuf {
    message: MessageDescriptor,
    /// The message's place in its file, as the framing has it.
    indexes: Vec<u8>,
    has_required_fields: bool,
}

impl Protobuf {
    pub fn compile(schema: &RegisteredSchema, message: Option<&str>) -> Result<Self, String> {
        let file = files::compile(schema)?;
        let pool = file.parent_pool();
        let message = match message {
            None => file.messages().next().ok_or("it defines no message")?,
            Some(name) => [name.to_owned(), format!("{}.{name}", file.package_name())]
                .iter()
                .filter_map(|name| pool.get_message_by_name(name))
                .find(|message| message.parent_file() == file)
                .ok_or_else(|| format!("it defines no message `{name}`"))?,
        };
        let path = path_of(&message);
        let mut indexes = Vec::new();
        if path == [0] {
            indexes.push(0);
        } else {
            write_long(path.len() as i64, &mut indexes);
            for index in path {
                write_long(index as i64, &mut indexes);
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

    /// Whether the indexes differ from the message's path in its descriptor.
    pub fn follows_map(&self) -> bool {
        let in_descriptor = self.message.path().iter().skip(1).step_by(2);
        !in_descriptor
            .map(|&index| index as usize)
            .eq(path_of(&self.message))
    }

    pub fn encode(&self, json: &[u8], is_key: bool, out: &mut Vec<u8>) -> Result<(), Misfit> {
        let json = numbers::made_exact(json, &self.message)?;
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
                let mut misfit = Misfit::new(
                    cause
                        .rsplit_once(" at line ")
                        .map_or(&*cause, |(cause, _)| cause),
                );
                misfit.path = path.iter().map(step).collect();
                misfit
            })?;
        if self.has_required_fields {
            check_required(&message)?;
        }
        out.extend_from_slice(&self.indexes);
        if is_key {
            key::write(&message, out);
            return Ok(());
        }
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
            message = message.and_then(|outer| declared_in(&outer).nth(index));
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

/// A map's entries are messages in a descriptor, but Confluent's indexes count only those that the text declares.
fn declared_in(outer: &MessageDescriptor) -> impl Iterator<Item = MessageDescriptor> {
    outer.child_messages().filter(|inner| !inner.is_map_entry())
}

/// The message's place in its file, and in each message around it.
fn path_of(message: &MessageDescriptor) -> Vec<usize> {
    let Some(outer) = message.parent_message() else {
        return Vec::from_iter(
            message
                .parent_file()
                .messages()
                .position(|other| other == *message),
        );
    };
    let mut path = path_of(&outer);
    path.extend(declared_in(&outer).position(|other| other == *message));
    path
}
