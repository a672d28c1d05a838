//! The key of a changed row.

use std::{borrow::Cow, collections::BTreeMap};

use http::HeaderMap;

use crate::{
    config::{self, At, CdcKey, ConfigErrors, UnknownTable},
    json::{self, Found, Object, Pointers},
    model::{RequestError, quote, reject},
    routing::{Fingerprint, Subject, Template},
};

/// Twice what any database allows. It keeps the work for a row in proportion to the row.
const MAX_KEY_COLUMNS: usize = 64;

/// Database, schema and table, as far as the message names them.
pub struct TableName<'t>(Vec<Cow<'t, [u8]>>);

impl<'t> TableName<'t> {
    pub fn new(parts: impl IntoIterator<Item = Option<Cow<'t, [u8]>>>) -> Self {
        Self(
            parts
                .into_iter()
                .flatten()
                .filter(|part| !part.is_empty())
                .collect(),
        )
    }

    /// A table that rows belong to must be named in full.
    pub fn complete(self, members: &str) -> Result<Self, RequestError> {
        if self.0.len() < 2 {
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
        self.0.iter().for_each(|part| append(&mut key, part));
        if key.is_empty() { b".".to_vec() } else { key }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.join(&b'.')).into_owned()
    }
}

fn append(key: &mut Vec<u8>, part: &[u8]) {
    key.extend((!key.is_empty()).then_some(b'.'));
    for &byte in part {
        key.extend(matches!(byte, b'.' | b'\\').then_some(b'\\'));
        key.push(byte);
    }
}

#[derive(Debug)]
enum TableKey {
    Columns(Vec<String>),
    Template(Template, Pointers),
}

#[derive(Debug)]
pub struct RowKeys {
    by: CdcKey,
    unknown_table: UnknownTable,
    tables: BTreeMap<String, TableKey>,
}

/// Keys the rows of one table.
pub enum Keyer<'k> {
    /// The table's key, and the columns that follow it.
    Columns(Vec<u8>, Vec<Cow<'k, [u8]>>),
    Template(&'k Template, &'k Pointers),
}

impl RowKeys {
    pub fn build(cdc: &config::Cdc, at: &At, errors: &mut ConfigErrors) -> Self {
        if cdc.tombstones && cdc.key == CdcKey::Table {
            errors.add(
                &at.to("tombstones"),
                "with `key: table`, a tombstone would delete the whole table; use `key: row`",
            );
        }
        let mut tables = BTreeMap::new();
        for (name, table) in &cdc.tables {
            let (at, mut pointers) = (at.to("tables").to(name), Pointers::default());
            let key = match (&table.columns, &table.key) {
                _ if !name.contains('.') => {
                    Err("name the table with its database, as in `shop.products`".to_owned())
                }
                (Some(columns), None) => Ok(TableKey::Columns(columns.clone())),
                (None, Some(text)) => Template::parse(text, &mut pointers)
                    .map(|template| TableKey::Template(template, pointers)),
                _ if errors.is_incomplete(&at) => continue,
                _ => Err("give exactly one of `columns` and `key`".to_owned()),
            };
            tables.extend(errors.ok(&at, key).map(|key| (name.clone(), key)));
        }
        Self {
            by: cdc.key,
            unknown_table: cdc.unknown_table,
            tables,
        }
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        print.add("by", config::word(self.by));
        print.add("unknown_table", config::word(self.unknown_table));
        for (name, key) in &self.tables {
            print.add("table", name);
            match key {
                TableKey::Columns(columns) => columns
                    .iter()
                    .for_each(|column| print.add("column", column)),
                TableKey::Template(template, _) => print.add("key", template.to_string()),
            }
        }
    }

    pub fn for_table<'k>(
        &'k self,
        table: &TableName,
        named: Option<Vec<Cow<'k, [u8]>>>,
    ) -> Result<Keyer<'k>, RequestError> {
        let configured = (!self.tables.is_empty())
            .then(|| self.tables.get(&table.text()))
            .flatten();
        let columns = match (configured, named) {
            (Some(TableKey::Template(template, pointers)), _) => {
                return Ok(Keyer::Template(template, pointers));
            }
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
        Ok(Keyer::Columns(table.key(), columns))
    }
}

impl Keyer<'_> {
    /// Whether all the table's rows share one key.
    pub fn is_constant(&self) -> bool {
        matches!(self, Keyer::Columns(_, columns) if columns.is_empty())
    }

    pub fn names_one_row(&self) -> bool {
        matches!(self, Keyer::Columns(_, columns) if !columns.is_empty())
    }

    pub fn reads_any_of(&self, image: &Object) -> bool {
        match self {
            Keyer::Columns(_, columns) => columns.iter().any(|column| image.raw(column).is_some()),
            Keyer::Template(..) => true,
        }
    }

    /// `image` is `raw`, parsed.
    pub fn key(
        &self,
        image: &Object,
        raw: &[u8],
        request_headers: &HeaderMap,
    ) -> Result<Vec<u8>, RequestError> {
        match self {
            Keyer::Columns(table, columns) => {
                let mut key = Vec::with_capacity(table.len() + 48);
                key.extend_from_slice(table);
                for column in columns {
                    let place = || format!("the key column {} of {}", quote(column), quote(table));
                    match image
                        .raw(column)
                        .filter(|raw| !json::is_null(raw))
                        .map(|raw| (json::scalar(raw), raw))
                    {
                        _ if image.names_twice(column) => {
                            reject!(InvalidKey, "{} is named twice", place())
                        }
                        Some((Some(text), _)) => append(&mut key, &text),
                        Some((None, raw)) => {
                            reject!(InvalidKey, "{} is {}", place(), json::kind(raw))
                        }
                        None => reject!(MissingKey, "{} is missing or null in the row", place()),
                    }
                }
                Ok(key)
            }
            Keyer::Template(template, pointers) => {
                let mut fields = Found::default();
                pointers.read_whole(raw, usize::MAX, &mut fields)?;
                if let Some(slot) = fields.twice() {
                    reject!(InvalidKey, "the row names {} twice", pointers.text(slot));
                }
                let subject = Subject {
                    fields: &fields,
                    value: Some(raw),
                    record_headers: &[],
                    request_headers,
                    attributes: &[],
                };
                Ok(template
                    .render(&subject, &mut Vec::new())
                    .map_err(|error| error.within("no key in the row"))?
                    .text
                    .into_owned())
            }
        }
    }
}
