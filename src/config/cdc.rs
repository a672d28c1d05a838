//! Settings for database change messages.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::choice::choice;

choice!(CdcKey: Row, Table);
choice!(UnknownTable: Reject, Table);

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Cdc {
    /// `row` keys by `database.table.primary-key`, and `table` by `database.table`.
    pub key: CdcKey,
    /// Where schema changes and truncates go. Flink needs `skip` or a topic of their own.
    pub ddl: Ddl,
    /// What becomes of a row whose key columns cannot be known; `table` keys it by `database.table`.
    pub unknown_table: UnknownTable,
    /// Follows each delete with a tombstone, for compacted topics.
    pub tombstones: bool,
    /// Keys of single tables, by `database.table` or `database.schema.table`.
    pub tables: BTreeMap<String, Table>,
    /// Makes `*` in a table's name match shards and partitions ahead of every other source of a key. Without it, a pattern only keys rows that would be refused.
    pub table_patterns: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ddl {
    #[default]
    Table,
    Broadcast,
    Skip,
    Topic(String),
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Table {
    /// The key columns, or `[]` for a table without any.
    pub columns: Option<Vec<String>>,
    /// A template over the row, to keep two tables together.
    pub key: Option<String>,
    /// On PostgreSQL, states that the replica identity covers the template's columns, so that a 0 or an empty text in a delete is real.
    pub identity_covers_key: bool,
}
