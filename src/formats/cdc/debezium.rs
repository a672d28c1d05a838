//! Debezium's envelopes, with or without the schema wrapper, and its CloudEvents.

use std::borrow::Cow;

use super::{Change, OldImage, Operation, Row, Rows, TableName, object};
use crate::{
    json::{self, Object},
    model::{RequestError, quote, reject},
    routing::Named,
};

/// In Debezium's CloudEvents, the data has only `before` and `after`. The rest is in attributes with this prefix.
const ATTRIBUTE_PREFIX: &[u8] = b"iodebezium";

fn is_wrapped(message: &Object) -> bool {
    message.raw(b"schema").is_some() && message.raw(b"payload").is_some()
}

pub fn read<'t>(message: &Object<'t>, attributes: &'t [Named]) -> Result<Change<'t>, RequestError> {
    let envelope = match message.get("payload") {
        _ if !is_wrapped(message) => message,
        Some(payload) => &object(payload, "`payload`")?,
        None => return Ok(Change::Nothing),
    };
    let attribute = |name: &str| {
        let (_, value) = attributes
            .iter()
            .find(|(own, _)| own.strip_prefix(ATTRIBUTE_PREFIX) == Some(name.as_bytes()))?;
        value.as_deref().map(Cow::Borrowed)
    };
    let source = envelope
        .get("source")
        .map(|source| object(source, "`source`"))
        .transpose()?
        .unwrap_or_default();
    let source_text = |name: &str| source.text(name).or_else(|| attribute(name));
    let connector = source_text("connector").unwrap_or_default();
    if &*connector == b"mongodb" {
        reject!(
            InvalidEvent,
            "Debezium's MongoDB connector is not supported, since its deletes do not carry the document's id"
        );
    }
    let table = TableName::new([
        // The Vitess connector leaves `db` empty.
        source_text("db")
            .filter(|db| !db.is_empty())
            .or_else(|| source_text("keyspace")),
        source_text("schema"),
        source_text("table"),
    ]);
    let has = |name: &str| envelope.raw(name.as_bytes()).is_some();
    let (operation, member) = match envelope.text("op").or_else(|| attribute("op")).as_deref() {
        Some(b"c" | b"r") => (Operation::Insert, "after"),
        Some(b"u") => (Operation::Update, "after"),
        Some(b"d") => (Operation::Delete, "before"),
        Some(b"t") => return Ok(Change::Truncate(table)),
        Some(b"m") => return Ok(Change::Nothing),
        Some(other) => reject!(
            InvalidEvent,
            "{} is not an `op` of Debezium's",
            quote(other)
        ),
        None if envelope.text("ddl").is_some_and(|ddl| is_truncate(&ddl)) => {
            return Ok(Change::Truncate(table));
        }
        None if has("ddl") || has("tableChanges") => return Ok(Change::Schema(table)),
        None if is_transaction_marker(envelope) || is_heartbeat(envelope) => {
            return Ok(Change::Nothing);
        }
        None => reject!(
            InvalidEvent,
            "a Debezium change has an `op`; send the envelope, not the flattened row"
        ),
    };
    let schema = message.get("schema").filter(|_| is_wrapped(message));
    let old_image = match &*connector {
        b"postgresql" => OldImage::ReplicaIdentity { schema },
        _ => OldImage::Whole,
    };
    // A table that is keyed as a whole needs no image, so a missing one is reported only when a row is keyed.
    let row = Row {
        image: envelope.get(member).unwrap_or(b"{}"),
        old: envelope.get("before"),
    };
    Ok(Change::Rows(Rows {
        table: table.complete("`source.db` and `source.table`")?,
        operation,
        key_columns: None,
        rows: Box::new(std::iter::once(row)),
        is_single: true,
        old_image,
        decimals: schema.and_then(decimal_columns).unwrap_or_default(),
        rewrite,
    }))
}

/// The columns that come as the base64 of an unscaled number, each with its scale.
fn decimal_columns(schema: &[u8]) -> Option<Vec<(Cow<'_, [u8]>, i16)>> {
    const DECIMAL: &[u8] = b"org.apache.kafka.connect.data.Decimal";
    memchr::memmem::find(schema, DECIMAL)?;
    let is_row =
        |field: &Object| matches!(field.text("field").as_deref(), Some(b"before" | b"after"));
    let row = fields_of(&Object::parse(schema)?)?.find(is_row)?;
    let decimals =
        fields_of(&row)?.filter(|column| column.text("name").as_deref() == Some(DECIMAL));
    let with_scale = decimals.take(json::MAX_MEMBERS).map(|column| {
        let scale = Object::parse(column.get("parameters")?)?.text("scale")?;
        Some((
            column.text("field")?,
            str::from_utf8(&scale).ok()?.parse().ok()?,
        ))
    });
    with_scale.collect()
}

pub fn fields_of<'t>(schema: &Object<'t>) -> Option<impl Iterator<Item = Object<'t>> + use<'t>> {
    Some(json::elements(schema.get("fields")?)?.filter_map(Object::parse))
}

fn is_truncate(statement: &[u8]) -> bool {
    let verb = statement.trim_ascii_start().get(..8);
    verb.is_some_and(|verb| verb.eq_ignore_ascii_case(b"truncate"))
}

fn is_transaction_marker(envelope: &Object) -> bool {
    matches!(envelope.text("status").as_deref(), Some(b"BEGIN" | b"END"))
}

fn is_heartbeat(envelope: &Object) -> bool {
    envelope.raw(b"ts_ms").is_some() && envelope.0.iter().all(|(name, _)| name.starts_with(b"ts_"))
}

/// Whether the operation is in the attributes, where a rewritten message could not change it.
pub fn has_operation_attribute(attributes: &[Named]) -> bool {
    attributes
        .iter()
        .any(|(name, _)| name.strip_prefix(ATTRIBUTE_PREFIX) == Some(b"op"))
}

/// Only the two halves of a key change are rewritten.
fn rewrite(message: &Object, operation: Operation, row: Row) -> Vec<u8> {
    let changes: [(&str, &[u8]); 3] = match operation {
        Operation::Delete => [("op", b"\"d\""), ("before", row.image), ("after", b"null")],
        _ => [("op", b"\"c\""), ("before", b"null"), ("after", row.image)],
    };
    match message
        .get("payload")
        .filter(|_| is_wrapped(message))
        .and_then(Object::parse)
    {
        Some(envelope) => message.write_with(&[("payload", &envelope.write_with(&changes))]),
        None => message.write_with(&changes),
    }
}
