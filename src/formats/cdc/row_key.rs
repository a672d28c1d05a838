//! How each table's rows are keyed.

use std::{borrow::Cow, collections::BTreeMap};

use super::keyer::{Keyer, RowTemplate};
use crate::{
    config::{self, At, CdcKey, ConfigErrors, Format, UnknownTable},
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

    fn text(&self) -> String {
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
pub struct RowKeys {
    by: CdcKey,
    unknown_table: UnknownTable,
    tables: BTreeMap<String, TableKey>,
    patterns_come_first: bool,
}

impl RowKeys {
    pub fn build(cdc: &config::Cdc, format: Format, at: &At, errors: &mut ConfigErrors) -> Self {
        if cdc.tombstones && cdc.key == CdcKey::Table {
            errors.add(
                &at.to("tombstones"),
                "with `key: table`, a tombstone would delete the whole table; use `key: row`",
            );
        }
        let keys_unlisted_tables = format != Format::Debezium
            || cdc.key == CdcKey::Table
            || cdc.unknown_table == UnknownTable::Table;
        let mut tables = BTreeMap::new();
        for (name, table) in &cdc.tables {
            let at = at.to("tables").to(name);
            if name.contains('*') && keys_unlisted_tables && !cdc.table_patterns {
                let remedy =
                    "set `cdc.table_patterns: true`, which moves their keys, or remove the entry";
                errors.add_ambiguity(&at, format!("this pattern has no effect on rows that are already keyed in another way; {remedy}"));
            }
            if !errors.is_incomplete(&at)
                && let Some(key) = errors.ok(&at, TableKey::build(name, table))
            {
                tables.insert(name.clone(), key);
            }
        }
        Self {
            by: cdc.key,
            unknown_table: cdc.unknown_table,
            tables,
            patterns_come_first: cdc.table_patterns,
        }
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        print.add("by", config::word(self.by));
        print.add("unknown_table", config::word(self.unknown_table));
        for (name, key) in &self.tables {
            print.add("table", name);
            match key {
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
        let has_other_key = named.is_some()
            || self.by == CdcKey::Table
            || self.unknown_table == UnknownTable::Table;
        // The first release ignored patterns. Letting one outrank the key that such rows have had would move them.
        let columns = match (
            self.entry(table, self.patterns_come_first || !has_other_key),
            named,
        ) {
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

    /// An exact name wins, and then the longest pattern.
    fn entry(&self, table: &TableName, with_patterns: bool) -> Option<&TableKey> {
        if self.tables.is_empty() {
            return None;
        }
        let name = table.text();
        let exact = self.tables.get(&name);
        if exact.is_some() || !with_patterns {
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
            (Some(_), None) if table.identity_covers_key => {
                Err("`identity_covers_key` has no effect without a `key` template".into())
            }
            (Some(columns), None) => Ok(Self::Columns(columns.clone())),
            (None, Some(text)) => {
                let mut pointers = Pointers::default();
                let template = Template::parse(text, &mut pointers)?;
                Ok(Self::Template(RowTemplate {
                    template,
                    pointers,
                    identity_covers_key: table.identity_covers_key,
                }))
            }
            _ => Err("give exactly one of `columns` and `key`".into()),
        }
    }
}
