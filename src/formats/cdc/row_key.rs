//! How each table's rows are keyed.

use std::{borrow::Cow, collections::BTreeMap};

use super::keyer::{Keyer, RowTemplate};
use crate::{
    config::{self, At, CdcKey, ConfigErrors, UnknownTable},
    json::Pointers,
    model::{RequestError, quote, reject},
    routing::{Fingerprint, Template},
    text,
};

/// Twice what any database allows. It keeps the work for a row in proportion to the row.
const MAX_KEY_COLUMNS: usize = 64;

/// Database, schema and table, as far as the message names them.
#[derive(Clone)]
pub struct TableName<'t>([Option<Cow<'t, [u8]>>; 3]);

impl<'t> TableName<'t> {
    pub fn new(parts: [Option<Cow<'t, [u8]>>; 3]) -> Self {
        Self(parts.map(|part| part.filter(|part| !part.is_empty())))
    }

    pub fn parts(&self) -> [Option<&[u8]>; 3] {
        self.0.each_ref().map(Option::as_deref)
    }

    /// Debezium names all the tables of a statement such as `DROP TABLE a, b` in one text.
    pub fn each_table(&self) -> Vec<TableName<'_>> {
        let [database, schema, tables] = self.parts().map(|part| part.map(Cow::Borrowed));
        let Some(Cow::Borrowed(tables)) = tables else {
            return Vec::new();
        };
        let named = |table: &'_ [u8]| {
            TableName::new([
                database.clone(),
                schema.clone(),
                Some(table.to_vec().into()),
            ])
        };
        tables.split(|&byte| byte == b',').map(named).collect()
    }

    /// A table that rows belong to must be named in full.
    pub fn complete(self, members: &str) -> Result<Self, RequestError> {
        if self.0.iter().flatten().count() < 2 {
            reject!(
                InvalidEvent,
                "a row change must name its table in {members}"
            );
        }
        Ok(self)
    }

    /// A statement that names no table at all is keyed by a lone dot, which no table can be.
    pub fn key(&self) -> Vec<u8> {
        let mut key = Vec::with_capacity(64);
        for part in self.0.iter().flatten() {
            append(&mut key, part);
        }
        if key.is_empty() { b".".to_vec() } else { key }
    }

    pub fn text(&self) -> String {
        let parts: Vec<_> = self.parts().into_iter().flatten().collect();
        String::from_utf8_lossy(&parts.join(&b'.')).into_owned()
    }
}

pub fn append(key: &mut Vec<u8>, part: &[u8]) {
    key.extend((!key.is_empty()).then_some(b'.'));
    for &byte in part {
        key.extend(matches!(byte, b'.' | b'\\').then_some(b'\\'));
        key.push(byte);
    }
}

#[derive(Debug)]
enum TableKey {
    Columns(Vec<String>),
    Template(RowTemplate),
}

#[derive(Debug)]
struct TableEntry {
    key: TableKey,
    identity_covers_key: bool,
}

#[derive(Debug)]
pub struct RowKeys {
    by: CdcKey,
    unknown_table: UnknownTable,
    tables: BTreeMap<String, TableEntry>,
    patterns_come_first: bool,
}

impl RowKeys {
    pub fn build(
        cdc: &config::Cdc,
        patterns_come_first: bool,
        at: &At,
        errors: &mut ConfigErrors,
    ) -> Self {
        if cdc.tombstones && cdc.key == CdcKey::Table {
            errors.add(
                &at.to("tombstones"),
                "with `key: table`, a tombstone would delete the whole table; use `key: row`",
            );
        }
        let mut tables = BTreeMap::new();
        for (name, table) in &cdc.tables {
            let at = at.to("tables").to(name);
            if !errors.is_incomplete(&at)
                && let Some(key) = errors.ok(&at, TableKey::build(name, table))
            {
                tables.insert(
                    name.clone(),
                    TableEntry {
                        key,
                        identity_covers_key: table.identity_covers_key,
                    },
                );
            }
        }
        Self {
            by: cdc.key,
            unknown_table: cdc.unknown_table,
            tables,
            patterns_come_first,
        }
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        print.add("by", config::word(self.by));
        print.add("unknown_table", config::word(self.unknown_table));
        for (name, entry) in &self.tables {
            print.add("table", name);
            match &entry.key {
                TableKey::Columns(columns) => {
                    for column in columns {
                        print.add("column", column);
                    }
                }
                TableKey::Template(row) => print.add("key", row.template.to_string()),
            }
        }
        if self.patterns_come_first {
            print.add("table_patterns", "");
        }
    }

    /// `named` are the key columns that the message itself names.
    pub fn for_table<'k>(
        &'k self,
        table: &TableName,
        named: Option<Vec<Cow<'k, [u8]>>>,
    ) -> Result<Keyer<'k>, RequestError> {
        let entry = self.entry(table, named.is_some());
        let columns = match (entry.map(|entry| &entry.key), named) {
            (Some(TableKey::Template(template)), _) => return Ok(Keyer::Template(template)),
            (Some(TableKey::Columns(columns)), _) => columns
                .iter()
                .map(|column| column.as_bytes().into())
                .collect(),
            _ if self.by == CdcKey::Table => Vec::new(),
            (None, Some(columns)) if columns.len() > MAX_KEY_COLUMNS => {
                reject!(
                    InvalidKey,
                    "the message names {} key columns, over the limit of {MAX_KEY_COLUMNS}",
                    columns.len()
                )
            }
            (None, Some(columns)) => columns,
            (None, None) if self.unknown_table == UnknownTable::Table => Vec::new(),
            (None, None) => reject!(
                UnknownTable,
                "the message does not name the key columns of {0}; add `{0}: {{columns: [...]}}` under the topic's \
                 `cdc.tables`, or set `cdc.unknown_table: table`",
                quote(table.text())
            ),
        };
        Ok(Keyer::Columns {
            table_key: table.key(),
            columns,
        })
    }

    /// Whether the file says that the table's old rows have all of their key.
    pub fn identity_covers_key(&self, table: &TableName) -> bool {
        self.entry(table, false)
            .is_some_and(|entry| entry.identity_covers_key)
    }

    /// Whether the file gives the table's key, so that it does not matter which columns a message names.
    pub fn is_stated(&self, table: &TableName) -> bool {
        self.by == CdcKey::Table || self.entry(table, true).is_some()
    }

    /// Whether all the table's rows are certain to share one key. `may_be_named` says that messages name key columns.
    pub fn is_by_table(&self, table: &TableName, may_be_named: bool) -> bool {
        match self.entry(table, may_be_named).map(|entry| &entry.key) {
            Some(key) => matches!(key, TableKey::Columns(columns) if columns.is_empty()),
            None => {
                self.by == CdcKey::Table
                    || (self.unknown_table == UnknownTable::Table && !may_be_named)
            }
        }
    }

    /// An exact name wins, and then the longest pattern.
    fn entry(&self, table: &TableName, is_named: bool) -> Option<&TableEntry> {
        if self.tables.is_empty() {
            return None;
        }
        let name = table.text();
        let exact = self.tables.get(&name);
        let has_other_key =
            is_named || self.by == CdcKey::Table || self.unknown_table == UnknownTable::Table;
        if exact.is_some() || (has_other_key && !self.patterns_come_first) {
            return exact;
        }
        let matching = self
            .tables
            .iter()
            .filter(|(pattern, _)| text::matches_pattern(pattern, &name));
        matching
            .max_by_key(|(pattern, _)| pattern.len())
            .map(|(_, key)| key)
    }
}

impl TableKey {
    fn build(name: &str, table: &config::Table) -> Result<Self, String> {
        if !name.contains('.') {
            return Err("name the table with its database, as in `shop.products`".into());
        }
        match (&table.columns, &table.key) {
            (Some(columns), None) => Ok(Self::Columns(columns.clone())),
            (None, Some(text)) => {
                let mut pointers = Pointers::default();
                let template = Template::parse(text, &mut pointers)?;
                Ok(Self::Template(RowTemplate { template, pointers }))
            }
            _ => Err("give exactly one of `columns` and `key`".into()),
        }
    }
}
