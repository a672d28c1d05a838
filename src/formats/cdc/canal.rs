//! Canal's flat messages, which can hold many rows.

use super::{Change, OldImage, Operation, Row, Rows, TableName, column_names};
use crate::{
    json::{self, Object},
    model::{RequestError, quote, reject},
};

pub fn read<'t>(message: &Object<'t>) -> Result<Change<'t>, RequestError> {
    let table = TableName::new([message.text("database"), None, message.text("table")]);
    let Some(kind) = message.text("type") else {
        reject!(InvalidEvent, "a Canal message has a `type`")
    };
    let operation = match &*kind {
        b"TRUNCATE" => return Ok(Change::Truncate(table)),
        _ if message.get("isDdl") == Some(b"true") => return Ok(Change::Schema(table)),
        b"CREATE" | b"ALTER" | b"ERASE" | b"RENAME" | b"CINDEX" | b"DINDEX" => {
            return Ok(Change::Schema(table));
        }
        b"QUERY" | b"GTID" | b"XACOMMIT" | b"XAROLLBACK" | b"MHEARTBEAT" | b"TIDB_WATERMARK" => {
            return Ok(Change::Nothing);
        }
        // Alibaba's hosted Canal labels its first copy of a table INIT.
        b"INSERT" | b"INIT" => Operation::Insert,
        b"UPDATE" => Operation::Update,
        b"DELETE" => Operation::Delete,
        other => reject!(InvalidEvent, "{} is not a `type` of Canal's", quote(other)),
    };
    let list = |name| match message.get(name).map(|raw| (json::elements(raw), raw)) {
        Some((None, raw)) => reject!(
            InvalidEvent,
            "`{name}` is {}; Canal has a list there",
            json::kind(raw)
        ),
        list => Ok(list
            .and_then(|(elements, _)| elements)
            .into_iter()
            .flatten()),
    };
    // Rows are not collected, so that a message with too many is refused before it takes memory.
    let data = list("data")?;
    let mut old = list("old")?;
    let is_single = match data.clone().take(2).count() {
        0 => return Ok(Change::Nothing),
        count => count == 1,
    };
    if operation == Operation::Update
        && let olds @ 1.. = old.clone().count()
    {
        let rows = data.clone().count();
        if rows != olds {
            reject!(InvalidEvent, "`data` has {rows} rows but `old` has {olds}");
        }
    }
    let key_columns = match message.raw(b"pkNames") {
        // Null is Canal's word for a table without a key.
        Some(b"null") => Some(Vec::new()),
        raw => raw.and_then(column_names),
    };

    let is_keyless_update =
        operation == Operation::Update && key_columns.as_ref().is_some_and(Vec::is_empty);
    let old_image =
        if is_keyless_update && !shows_whole_row(data.clone().next(), old.clone().next()) {
            OldImage::MaybeMinimal
        } else {
            OldImage::Whole
        };

    let rows = Box::new(data.map(move |image| Row {
        image,
        old: old.next().filter(|raw| !json::is_null(raw)),
    }));
    Ok(Change::Rows(Rows {
        table: table.complete("`database` and `table`")?,
        operation,
        key_columns,
        rows,
        is_single,
        old_image,
        decimals: Vec::new(),
        rewrite,
    }))
}

/// Under a minimal image, an update of a table with a key has only its changed columns, and no earlier value.
fn shows_whole_row(new: Option<&[u8]>, old: Option<&[u8]>) -> bool {
    let [Some(new), Some(old)] = [new, old].map(|image| image.and_then(Object::parse)) else {
        return false;
    };
    let has_earlier_value = old.0.iter().any(|(_, value)| !json::is_null(value));
    has_earlier_value || (1..new.0.len()).contains(&old.0.len())
}

fn rewrite(message: &Object, operation: Operation, row: Row) -> Vec<u8> {
    let kind: &[u8] = match operation {
        Operation::Insert => b"\"INSERT\"",
        Operation::Update => b"\"UPDATE\"",
        Operation::Delete => b"\"DELETE\"",
    };
    let listed = |raw: &[u8]| [b"[", raw, b"]"].concat();
    message.write_with(&[
        ("type", kind),
        ("data", &listed(row.image)),
        ("old", &row.old.map_or(b"null".to_vec(), listed)),
    ])
}
