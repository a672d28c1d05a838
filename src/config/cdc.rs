//! Settings for database change messages.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Format, Topic, choice::choice};

choice!(CdcKey: Row, Table);
choice!(UnknownTable: Reject, Table);

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Cdc {
    /// `row` keys by `database.table.primary-key`, and `table` by `database.table`.
    pub key: CdcKey,
    /// Where schema changes and truncates go. Unset, that is `table`, but a truncate of a table that is keyed by row is refused. Flink needs `skip` or a topic of their own.
    pub ddl: Option<Ddl>,
    /// What becomes of a row whose key columns cannot be known; `table` keys it by `database.table`.
    pub unknown_table: UnknownTable,
    /// Follows each delete with a tombstone, for compacted topics.
    pub tombstones: bool,
    /// Keys of single tables, by `database.table` or `database.schema.table`. A `*` stands for any text; an exact name wins, and then the longest pattern.
    pub tables: BTreeMap<String, Table>,
    /// Set only in a stored routing in which patterns key just the rows that have no other key.
    #[serde(skip)]
    pub patterns_come_last: bool,
}

impl Topic {
    /// A pattern under `cdc.tables`, if it can take rows from the key that the message or a default would give them.
    pub fn outranking_table_pattern(&self) -> Option<&str> {
        let cdc = self.cdc.as_ref().filter(|cdc| !cdc.patterns_come_last)?;
        let has_other_keys = self.format != Format::Debezium
            || cdc.key == CdcKey::Table
            || cdc.unknown_table == UnknownTable::Table;
        let mut names = cdc.tables.keys().map(String::as_str);
        names.find(|name| has_other_keys && name.contains('*'))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ddl {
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
    /// On PostgreSQL, states that the replica identity covers the key's columns, so that whatever a delete has in them is real.
    pub identity_covers_key: bool,
}
