//! Debezium's envelopes, with or without the schema wrapper.

use super::{Change, Operation, Row, Rows, TableName, object};
use crate::{
    json::Object,
    model::{RequestError, quote, reject},
};

fn is_wrapped(message: &Object) -> bool {
    message.raw(b"schema").is_some() && message.raw(b"payload").is_some()
}

pub fn read<'t>(message: &Object<'t>) -> Result<Change<'t>, RequestError> {
    let envelope = match message.get("payload") {
        _ if !is_wrapped(message) => message,
        Some(payload) => &object(payload, "`payload`")?,
        None => return Ok(Change::Nothing),
    };
    let source = envelope
        .get("source")
        .map(|source| object(source, "`source`"))
        .transpose()?
        .unwrap_or_default();
    let table = TableName::new([
        source.text("db"),
        source.text("schema"),
        source.text("table"),
    ]);
    let has = |name: &str| envelope.raw(name.as_bytes()).is_some();
    let (operation, member) = match envelope.text("op").as_deref() {
        Some(b"c" | b"r") => (Operation::Insert, "after"),
        Some(b"u") => (Operation::Update, "after"),
        Some(b"d") => (Operation::Delete, "before"),
        Some(b"t") => return Ok(Change::Schema(table)),
        Some(b"m") => return Ok(Change::Nothing),
        Some(other) => reject!(
            InvalidEvent,
            "{} is not an `op` of Debezium's",
            quote(other)
        ),
        None if has("ddl") || has("tableChanges") => return Ok(Change::Schema(table)),
        None if matches!(envelope.text("status").as_deref(), Some(b"BEGIN" | b"END")) => {
            return Ok(Change::Nothing);
        }
        None if has("ts_ms") && envelope.0.iter().all(|(name, _)| name.starts_with(b"ts_")) => {
            return Ok(Change::Nothing);
        }
        None => reject!(
            InvalidEvent,
            "a Debezium change has an `op`; send the envelope, not the flattened row"
        ),
    };
    Ok(Change::Rows(Rows {
        table: table.complete("`source.db` and `source.table`")?,
        operation,
        key_columns: None,
        // A table keyed as a whole needs no image, so a missing one is reported only when a row is keyed.
        rows: Box::new(std::iter::once(Row {
            image: envelope.get(member).unwrap_or(b"{}"),
            old: envelope.get("before"),
        })),
        is_single: true,
        rewrite,
    }))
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
