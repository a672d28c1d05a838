//! The key of a changed row, once it is known how its table is keyed.

use std::borrow::Cow;

use http::HeaderMap;

use super::{postgres, row_key::append};
use crate::{
    json::{self, Found, Object, Pointers},
    model::{ErrorCode, RequestError, quote, reject},
    routing::{Subject, Template},
};

const IDENTITY_REMEDY: &str =
    "run `ALTER TABLE ... REPLICA IDENTITY FULL`, or use an index that covers the key";

#[derive(Debug)]
pub struct RowTemplate {
    pub template: Template,
    pub pointers: Pointers,
}

pub enum Keyer<'k> {
    Columns {
        table_key: Vec<u8>,
        columns: Vec<Cow<'k, [u8]>>,
    },
    Template(&'k RowTemplate),
}

impl Keyer<'_> {
    /// Whether all the table's rows share one key.
    pub fn is_constant(&self) -> bool {
        matches!(self, Keyer::Columns { columns, .. } if columns.is_empty())
    }

    pub fn names_one_row(&self) -> bool {
        matches!(self, Keyer::Columns { columns, .. } if !columns.is_empty())
    }

    pub fn reads_any_of(&self, image: &Object) -> bool {
        match self {
            Keyer::Columns { columns, .. } => {
                columns.iter().any(|column| image.raw(column).is_some())
            }
            Keyer::Template(_) => true,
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
            Keyer::Columns { table_key, columns } => key_from_columns(table_key, columns, image),
            Keyer::Template(template) => match template.render(raw, request_headers) {
                // Rows are rewritten only once they have proved to need it.
                Err(error) if error.code == ErrorCode::InvalidKey => {
                    template.render(&with_plain_numerics(image), request_headers)
                }
                result => result,
            },
        }
    }

    /// Each part of the key, with the columns that it can be read from.
    fn columns(&self) -> Vec<Vec<String>> {
        match self {
            Keyer::Columns { columns, .. } => columns
                .iter()
                .map(|column| vec![String::from_utf8_lossy(column).into_owned()])
                .collect(),
            Keyer::Template(row) => row.template.top_level_fields().collect(),
        }
    }

    /// Refuses an old image of PostgreSQL's whose key may be made of Debezium's fillers. The delete would go to
    /// another partition than its row. `new` is the image after an update, which vouches for what it shares.
    pub fn check_old_image(
        &self,
        old: &Object,
        new: Option<&Object>,
        schema: Option<&[u8]>,
    ) -> Result<(), RequestError> {
        let key_columns = self.columns();
        for alternatives in &key_columns {
            let present = alternatives
                .iter()
                .find_map(|column| Some((column, old.get(column)?)));
            let Some((column, value)) = present else {
                let column = quote(&alternatives[0]);
                if new.is_some() {
                    continue;
                }
                reject!(
                    MissingKey,
                    "the old row lacks the key column {column}, as PostgreSQL's do outside the replica identity; {IDENTITY_REMEDY}"
                );
            };
            let may_be_default = match schema {
                Some(schema) => postgres::column_default(schema, column.as_bytes()) == Some(value),
                // Only the schema tells a default from a value. But some column is real, so a lone value must be.
                None => {
                    old.0
                        .iter()
                        .filter(|(_, value)| !json::is_null(value) && !postgres::is_zero(value))
                        .count()
                        > 1
                }
            };
            if (postgres::is_zero(value) || may_be_default)
                && new.and_then(|new| new.get(column)) != Some(value)
            {
                reject!(
                    InvalidKey,
                    "the old row has {} in the key column {}, which may be what Debezium fills in outside PostgreSQL's replica identity; \
                     if the column is in the primary key, say `identity_covers_key: true` in the table's entry, and otherwise first {IDENTITY_REMEDY}",
                    quote(value),
                    quote(column)
                );
            }
        }
        Ok(())
    }
}

fn key_from_columns(
    table_key: &[u8],
    columns: &[Cow<[u8]>],
    image: &Object,
) -> Result<Vec<u8>, RequestError> {
    let mut key = Vec::with_capacity(table_key.len() + 48);
    key.extend_from_slice(table_key);
    for column in columns {
        let place = || format!("the key column {} of {}", quote(column), quote(table_key));
        if image.names_twice(column) {
            reject!(InvalidKey, "{} is named twice", place());
        }
        let Some(raw) = image.raw(column).filter(|raw| !json::is_null(raw)) else {
            reject!(MissingKey, "{} is missing or null in the row", place())
        };
        let Some(text) = json::scalar(raw).or_else(|| postgres::numeric(raw).map(Cow::Owned))
        else {
            reject!(InvalidKey, "{} is {}", place(), json::kind(raw))
        };
        refuse_placeholder(&text)?;
        append(&mut key, &text);
    }
    Ok(key)
}

fn refuse_placeholder(text: &[u8]) -> Result<(), RequestError> {
    if postgres::has_unavailable(text) {
        reject!(
            InvalidKey,
            "a key column holds Debezium's placeholder for an unchanged large value; {IDENTITY_REMEDY}"
        );
    }
    Ok(())
}

fn with_plain_numerics(image: &Object) -> Vec<u8> {
    let numerics: Vec<_> = image
        .0
        .iter()
        .map(|(_, value)| postgres::numeric(value))
        .collect();
    let members = image
        .0
        .iter()
        .zip(&numerics)
        .map(|((name, value), numeric)| (name.clone(), numeric.as_deref().unwrap_or(value)));
    Object(members.collect()).write_with(&[])
}

impl RowTemplate {
    fn render(&self, row: &[u8], request_headers: &HeaderMap) -> Result<Vec<u8>, RequestError> {
        let mut fields = Found::default();
        self.pointers.read_whole(row, usize::MAX, &mut fields)?;
        if let Some(slot) = fields.twice() {
            reject!(
                InvalidKey,
                "the row names {} twice",
                self.pointers.text(slot)
            );
        }
        let subject = Subject {
            fields: &fields,
            value: Some(row),
            record_headers: &[],
            request_headers,
            attributes: &[],
            caller: None,
        };
        let mut joined = Vec::new();
        let key = self
            .template
            .render(&subject, &mut joined)
            .map_err(|error| error.within("no key in the row"))?;
        refuse_placeholder(&key.text)?;
        Ok(key.text.into_owned())
    }
}
