//! Maxwell's messages, one row each.

use super::{Change, OldImage, Operation, Row, Rows, TableName, column_names};
use crate::{
    json::Object,
    model::{RequestError, quote, reject},
};

pub fn read<'t>(message: &Object<'t>) -> Result<Change<'t>, RequestError> {
    let table = TableName::new([message.text("database"), None, message.text("table")]);
    let Some(kind) = message.text("type") else {
        reject!(InvalidEvent, "a Maxwell message has a `type`")
    };
    let operation = match &*kind {
        b"insert" | b"bootstrap-insert" => Operation::Insert,
        b"update" => Operation::Update,
        b"delete" => Operation::Delete,
        b"bootstrap-start" | b"bootstrap-complete" | b"heartbeat" => return Ok(Change::Nothing),
        kind if kind.starts_with(b"table-") || kind.starts_with(b"database-") => {
            return Ok(Change::Schema(table));
        }
        other => reject!(
            InvalidEvent,
            "{} is not a `type` of Maxwell's",
            quote(other)
        ),
    };
    let Some(image) = message.get("data") else {
        reject!(InvalidEvent, "a Maxwell row change has `data`")
    };
    Ok(Change::Rows(Rows {
        table: table.complete("`database` and `table`")?,
        operation,
        key_columns: message.get("primary_key_columns").and_then(column_names),
        rows: Box::new(std::iter::once(Row {
            image,
            old: message.get("old"),
        })),
        is_single: true,
        old_image: if operation == Operation::Update && message.get("old").is_none() {
            OldImage::Absent
        } else {
            OldImage::Whole
        },
        decimals: Vec::new(),
        rewrite,
    }))
}

/// Only the two halves of a key change are rewritten.
fn rewrite(message: &Object, operation: Operation, row: Row) -> Vec<u8> {
    let mut message = message.clone();
    message.0.retain(|(name, _)| **name != *b"old");
    if operation == Operation::Insert {
        return message.write_with(&[("type", b"\"insert\""), ("data", row.image)]);
    }
    // The insert follows, so the delete cannot be what ends the transaction.
    message.0.retain(|(name, _)| **name != *b"commit");
    let old_key =
        old_key_values(&message, row.image).filter(|_| message.get("primary_key").is_some());
    let mut changes = vec![("type", &b"\"delete\""[..]), ("data", row.image)];
    changes.extend(old_key.as_deref().map(|values| ("primary_key", values)));
    message.write_with(&changes)
}

fn old_key_values(message: &Object, image: &[u8]) -> Option<Vec<u8>> {
    let image = Object::parse(image)?;
    let columns = column_names(message.get("primary_key_columns")?)?;
    let values: Option<Vec<_>> = columns.iter().map(|column| image.raw(column)).collect();
    Some([b"[", &values?.join(&b',')[..], b"]"].concat())
}
