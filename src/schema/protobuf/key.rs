//! The one form of a Protobuf key, which is what protoc's own libraries write when asked to be deterministic.
//!
//! A map has no order of its own, and any other would hash to another partition.

use prost_reflect::{
    DynamicMessage, FieldDescriptor, Kind, Value,
    prost::{
        Message,
        encoding::{WireType, encode_key, encode_varint},
    },
};

pub fn write(message: &DynamicMessage, out: &mut Vec<u8>) {
    let mut rest = message.clone();
    for (field, value) in message.fields() {
        write_field(&field, value, out);
        rest.clear_field(&field);
    }
    // Only extensions are left.
    out.extend(rest.encode_to_vec());
}

fn write_field(field: &FieldDescriptor, value: &Value, out: &mut Vec<u8>) {
    match (value, field.kind()) {
        (Value::Map(entries), Kind::Message(entry)) => {
            let mut entries = Vec::from_iter(entries);
            entries.sort_by_key(|(key, _)| *key);
            for (key, value) in entries {
                let mut bytes = Vec::new();
                write_entry_part(
                    &entry.map_entry_key_field(),
                    &key.clone().into(),
                    &mut bytes,
                );
                write_entry_part(&entry.map_entry_value_field(), value, &mut bytes);
                write_delimited(field, &bytes, out);
            }
        }
        (Value::List(items), Kind::Message(_)) if !field.is_group() => {
            for item in items {
                write_field(field, item, out);
            }
        }
        (Value::Message(inner), _) if !field.is_group() => {
            let mut bytes = Vec::new();
            write(inner, &mut bytes);
            write_delimited(field, &bytes, out);
        }
        _ => {
            let mut alone = DynamicMessage::new(field.parent_message().clone());
            alone.set_field(field, value.clone());
            out.extend(alone.encode_to_vec());
        }
    }
}

/// An entry has its key and its value even where they are the default.
fn write_entry_part(field: &FieldDescriptor, value: &Value, out: &mut Vec<u8>) {
    let start = out.len();
    write_field(field, value, out);
    if out.len() == start {
        let wire_type = field.kind().wire_type();
        encode_key(field.number(), wire_type, out);
        let zeros = match wire_type {
            WireType::SixtyFourBit => 8,
            WireType::ThirtyTwoBit => 4,
            _ => 1,
        };
        out.resize(out.len() + zeros, 0);
    }
}

fn write_delimited(field: &FieldDescriptor, bytes: &[u8], out: &mut Vec<u8>) {
    encode_key(field.number(), WireType::LengthDelimited, out);
    encode_varint(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
}
