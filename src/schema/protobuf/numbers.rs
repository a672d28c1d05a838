//! Keeps what was sent from changing on its way through serde.
//!
//! serde reads `9007199254740993.0` as a float, which would give an integer field a neighbouring number. It also
//! turns a number that is too large for a `float` into infinity, and lets the last of two members win.

use std::{borrow::Cow, ops::Range};

use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use crate::{
    json::{Decimal, Object, Scanner},
    schema::{MAX_DEPTH, Misfit},
};

/// Stretches of the text, each with the digits that take its place.
type Changes = Vec<(Range<usize>, i128)>;

/// The text with plain digits in every integer field.
pub fn made_exact<'a>(
    json: &'a [u8],
    message: &MessageDescriptor,
) -> Result<Cow<'a, [u8]>, Misfit> {
    let mut scanner = Scanner::new(json, MAX_DEPTH);
    let mut changes = Changes::new();
    read_value(&mut scanner, &Kind::Message(message.clone()), &mut changes)?;
    scanner.finish()?;
    if changes.is_empty() {
        return Ok(json.into());
    }
    let mut exact = Vec::with_capacity(json.len());
    let mut copied = 0;
    for (range, whole) in changes {
        exact.extend_from_slice(&json[copied..range.start]);
        exact.extend(whole.to_string().bytes());
        copied = range.end;
    }
    exact.extend_from_slice(&json[copied..]);
    Ok(exact.into())
}

/// What does not fit its kind at all is passed over, for serde to report.
fn read_value(scanner: &mut Scanner, kind: &Kind, changes: &mut Changes) -> Result<(), Misfit> {
    match (kind, scanner.peek()) {
        (Kind::Message(message), first) => {
            match message.full_name().strip_prefix("google.protobuf.") {
                Some("Struct" | "Value" | "ListValue") => Ok(scanner.value().map(drop)?),
                Some("Any") => read_any(scanner, message, changes),
                Some(name)
                    if name.ends_with("Value")
                        && let Some(wrapped) = message.get_field_by_name("value") =>
                {
                    read_value(scanner, &wrapped.kind(), changes)
                }
                _ if first == Some(b'{') => read_message(scanner, message, changes),
                _ => Ok(scanner.value().map(drop)?),
            }
        }
        (_, Some(b'-' | b'0'..=b'9')) => read_number(scanner, kind, changes),
        _ => Ok(scanner.value().map(drop)?),
    }
}

fn read_any(
    scanner: &mut Scanner,
    any: &MessageDescriptor,
    changes: &mut Changes,
) -> Result<(), Misfit> {
    let url = Object::parse(scanner.clone().value()?).and_then(|object| object.text("@type"));
    let url = String::from_utf8_lossy(url.as_deref().unwrap_or_default());
    match any
        .parent_pool()
        .get_message_by_name(url.rsplit('/').next().unwrap_or_default())
    {
        Some(packed) => read_message(scanner, &packed, changes),
        None => Ok(scanner.value().map(drop)?),
    }
}

fn read_message(
    scanner: &mut Scanner,
    message: &MessageDescriptor,
    changes: &mut Changes,
) -> Result<(), Misfit> {
    let mut seen = Vec::new();
    scanner.members(|scanner, name| {
        let name = String::from_utf8_lossy(&name);
        let Some(field) = message
            .get_field_by_json_name(&name)
            .or_else(|| message.get_field_by_name(&name))
        else {
            return Ok(scanner.value().map(drop)?);
        };
        seen.push(field.number());
        read_field(scanner, &field, changes).map_err(|misfit| misfit.within(name))
    })?;
    seen.sort_unstable();
    let twice = seen.windows(2).find(|pair| pair[0] == pair[1]);
    match twice.and_then(|pair| message.get_field(pair[0])) {
        Some(field) => Err(Misfit::new("it is named twice").within(field.name())),
        None => Ok(()),
    }
}

fn read_field(
    scanner: &mut Scanner,
    field: &FieldDescriptor,
    changes: &mut Changes,
) -> Result<(), Misfit> {
    match (field.kind(), scanner.peek()) {
        (Kind::Message(entry), Some(b'{')) if field.is_map() => {
            let kind = entry.map_entry_value_field().kind();
            scanner.members(|scanner, _| read_value(scanner, &kind, changes))
        }
        (kind, Some(b'[')) if field.is_list() => {
            scanner.elements(|scanner| read_value(scanner, &kind, changes))
        }
        (kind, _) => read_value(scanner, &kind, changes),
    }
}

fn read_number(scanner: &mut Scanner, kind: &Kind, changes: &mut Changes) -> Result<(), Misfit> {
    let raw = scanner.value()?;
    let text = String::from_utf8_lossy(raw);
    let out_of_range = || {
        Misfit::new(format!(
            "the number {text:.80} does not fit the field's type"
        ))
    };
    match kind {
        Kind::Float if !text.parse().is_ok_and(f32::is_finite) => Err(out_of_range()),
        Kind::Float | Kind::Double | Kind::Bool | Kind::String | Kind::Bytes => Ok(()),
        _ if text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok() => Ok(()),
        _ => {
            let fits = |whole: &i128| (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(whole);
            let whole = Decimal::parse(raw)
                .and_then(|number| number.whole())
                .filter(fits);
            changes.push((
                scanner.position() - raw.len()..scanner.position(),
                whole.ok_or_else(out_of_range)?,
            ));
            Ok(())
        }
    }
}
