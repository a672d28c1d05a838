//! Database change messages. Each dialect reads a message into a [`Change`]; keying and splitting are shared.

mod canal;
mod debezium;
mod keyer;
mod maxwell;
mod postgres;
mod row_key;

use std::borrow::Cow;

use self::row_key::{RowKeys, TableName};
use super::reader::{Destination, Draft, Reader};
use crate::{
    config::{self, At, ConfigErrors, Ddl, Format, Policy},
    json::{self, Found, Object},
    model::{RequestError, Skip, quote, reject},
    routing::{Fingerprint, KeyText},
};

#[derive(Debug)]
pub struct Changes {
    pub format: Format,
    keys: RowKeys,
    ddl: Option<Ddl>,
    has_one_partition: bool,
    tombstones: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Insert,
    Update,
    Delete,
}

enum Change<'t> {
    /// A heartbeat, a transaction marker or the like.
    Nothing,
    Schema(TableName<'t>),
    Truncate(TableName<'t>),
    Rows(Rows<'t>),
}

struct Rows<'t> {
    table: TableName<'t>,
    operation: Operation,
    /// The key columns, where the message names them.
    key_columns: Option<Vec<Cow<'t, [u8]>>>,
    rows: Box<dyn Iterator<Item = Row<'t>> + 't>,
    is_single: bool,
    old_image: OldImage<'t>,
    /// The columns that hold a number in base64, each with its scale.
    decimals: Vec<(Cow<'t, [u8]>, i16)>,
    /// Writes the message again with one row under the given operation.
    rewrite: fn(&Object, Operation, Row) -> Vec<u8>,
}

/// What the image before an update or a delete can be trusted with.
#[derive(Clone, Copy)]
enum OldImage<'t> {
    Whole,
    /// Nothing shows that MySQL has logged more than the changed columns, as with `binlog_row_image=MINIMAL`.
    MaybeMinimal,
    /// An update without earlier values, which Maxwell sends under a minimal image.
    Absent,

    /// Only the columns of PostgreSQL's replica identity are real. `schema` is Debezium's, where it sends one.
    ReplicaIdentity {
        schema: Option<&'t [u8]>,
    },
}

#[derive(Clone, Copy)]
struct Row<'t> {
    /// The new image, or for a delete the removed one.
    image: &'t [u8],
    /// For an update, earlier values of some or all columns.
    old: Option<&'t [u8]>,
}

impl Changes {
    pub fn build(topic: &config::Topic, at: &At, errors: &mut ConfigErrors) -> Option<Self> {
        if topic.format == Format::Plain {
            if topic.cdc.is_some() && !errors.is_incomplete(&at.to("format")) {
                errors.add(
                    &at.to("cdc"),
                    "has no effect without a `format` of canal, debezium or maxwell",
                );
            }
            return None;
        }
        if topic.key.is_some() || topic.key_regex.is_some() {
            errors.add(
                &at.to("key"),
                "`format` keys each row itself; put a template under `cdc.tables` instead",
            );
        }
        let cdc = topic.cdc.clone().unwrap_or_default();
        let keys = RowKeys::build(
            &cdc,
            topic.outranking_table_pattern().is_some(),
            &at.to("cdc"),
            errors,
        );
        Some(Self {
            format: topic.format,
            keys,
            ddl: cdc.ddl,
            has_one_partition: topic.routing.policy == Policy::Pinned
                || topic.partition_count() == Some(1),
            tombstones: cdc.tombstones,
        })
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        print.add("cdc", "");
        self.keys.describe(print);
    }

    /// Adds the records of one validated message. `draft` holds what they all share.
    pub fn split(&self, text: &[u8], draft: &Draft, out: &mut Reader) -> Result<(), RequestError> {
        if json::is_null(text.trim_ascii()) {
            return out.skip(Skip::NoRows);
        }
        let Some(message) = Object::parse(text) else {
            reject!(
                InvalidEvent,
                "a {} message is an object, not {}",
                config::word(self.format),
                json::kind(text)
            )
        };
        let change = match self.format {
            Format::Canal => canal::read(&message),
            Format::Maxwell => maxwell::read(&message),
            Format::Debezium | Format::Plain => debezium::read(&message, draft.attributes),
        };
        let is_wrapped = draft
            .value
            .is_some_and(|whole| crate::text::without_bom(whole).trim_ascii() != text.trim_ascii());
        let mut writer = Writer {
            draft,
            original: text,
            is_wrapped,
            out,
        };
        match change? {
            Change::Nothing => writer.out.skip(Skip::NoRows),
            Change::Rows(rows) => self.split_rows(&message, rows, &mut writer),
            Change::Schema(table) => self.write_schema_change(&table, &mut writer),
            Change::Truncate(table) => {
                self.check_truncate(&table)?;
                self.write_schema_change(&table, &mut writer)
            }
        }
    }

    /// In another partition than the rows, a truncate could be applied after a later insert, and erase it.
    fn check_truncate(&self, table: &TableName) -> Result<(), RequestError> {
        let is_with_rows =
            self.has_one_partition || self.keys.is_by_table(table, self.format == Format::Canal);
        if self.ddl.is_none() && !is_with_rows {
            reject!(
                InvalidEvent,
                "a truncate of {} cannot be in order with rows in other partitions; set `cdc.ddl` to `broadcast`, `skip`, `table` or a topic",
                quote(table.text())
            );
        }
        Ok(())
    }

    fn write_schema_change(
        &self,
        table: &TableName,
        writer: &mut Writer,
    ) -> Result<(), RequestError> {
        let destination = match self.ddl {
            Some(Ddl::Skip) => return writer.out.skip(Skip::SchemaChange),
            Some(Ddl::Table) | None => Destination::Routed,
            Some(Ddl::Broadcast) => Destination::EveryPartition,
            Some(Ddl::Topic(_)) => Destination::SchemaChanges,
        };
        let text = Some(writer.original);
        let follows_table = writer.out.format.is_sorted_by_table;
        if !follows_table || matches!(destination, Destination::SchemaChanges) {
            return writer.write(table, &table.key(), text, destination);
        }
        let tables = table.each_table();
        // A statement such as `CREATE DATABASE` has no table whose topic could take it.
        if tables.is_empty() {
            return writer.out.skip(Skip::SchemaChange);
        }
        for table in &tables {
            writer.write(table, &table.key(), text, destination)?;
        }
        Ok(())
    }

    fn split_rows(
        &self,
        message: &Object,
        mut change: Rows,
        writer: &mut Writer,
    ) -> Result<(), RequestError> {
        let keyer = self
            .keys
            .for_table(&change.table, change.key_columns.take())?;
        if matches!(change.old_image, OldImage::MaybeMinimal) && !self.keys.is_stated(&change.table)
        {
            reject!(
                MissingKey,
                "the update names no key column of {0}, which is what a minimal row image gives; set `binlog_row_image=FULL`, or if the table has no key, add `{0}: {{columns: []}}` under `cdc.tables`",
                quote(change.table.text())
            );
        }
        if matches!(change.old_image, OldImage::Absent)
            && !keyer.is_constant()
            && !keyer.names_one_row()
        {
            reject!(
                MissingKey,
                "the update has no `old`, so it may have changed the key unseen; set `binlog_row_image=FULL`"
            );
        }
        let operation = change.operation;
        let rewrite = change.rewrite;
        let headers = writer.out.headers;
        let original = writer.original;
        let mut write = |key: &[u8], operation, value: &[u8]| {
            writer.write(&change.table, key, Some(value), Destination::Routed)?;
            // A tombstone under a key that other rows share would delete those too.
            if self.tombstones && operation == Operation::Delete && keyer.names_one_row() {
                writer.write(&change.table, key, None, Destination::Routed)?;
            }
            Ok::<_, RequestError>(())
        };
        if keyer.is_constant() {
            return write(&change.table.key(), operation, original);
        }
        for row in change.rows {
            let image = object(row.image, "a row")?;
            let old = row
                .old
                .filter(|_| operation == Operation::Update)
                .map(|old| object(old, "an old image"))
                .transpose()?;
            if let OldImage::ReplicaIdentity { schema } = change.old_image
                && (old.is_some() || operation == Operation::Delete)
                && !self.keys.identity_covers_key(&change.table)
            {
                match &old {
                    Some(old) => keyer.check_old_image(old, Some(&image), schema)?,
                    None => keyer.check_old_image(&image, None, schema)?,
                }
            }
            let key_of =
                |image: &Object, raw: &[u8]| match with_plain_decimals(image, &change.decimals) {
                    Some(plain) => keyer.key(&object(&plain, "a row")?, &plain, headers),
                    None => keyer.key(image, raw, headers),
                };
            let key = key_of(&image, row.image)?;
            // A message may list an unchanged key column as old, so the keys themselves are compared.
            if let Some(old) = old.filter(|old| keyer.reads_any_of(old)) {
                let before = overlay(&image, &old);
                let old_key = key_of(&object(&before, "a row")?, &before)?;
                if old_key != key {
                    write(
                        &old_key,
                        Operation::Delete,
                        &rewrite(
                            message,
                            Operation::Delete,
                            Row {
                                image: &before,
                                old: None,
                            },
                        ),
                    )?;
                    write(
                        &key,
                        Operation::Insert,
                        &rewrite(message, Operation::Insert, Row { old: None, ..row }),
                    )?;
                    continue;
                }
            }
            if change.is_single {
                write(&key, operation, original)?;
            } else {
                write(&key, operation, &rewrite(message, operation, row))?;
            }
        }
        Ok(())
    }
}

struct Writer<'w, 'a> {
    draft: &'w Draft<'w>,
    original: &'w [u8],
    is_wrapped: bool,
    out: &'w mut Reader<'a>,
}

impl Writer<'_, '_> {
    fn write(
        &mut self,
        table: &TableName,
        key: &[u8],
        value: Option<&[u8]>,
        destination: Destination,
    ) -> Result<(), RequestError> {
        let draft = self.draft;
        if let Some(given) = draft
            .key
            .as_ref()
            .filter(|given| !given.text.is_empty() && *given.text != *key)
        {
            let [given, key] = [&*given.text, key].map(crate::model::quote);
            reject!(
                KeyMismatch,
                "the key {given} differs from {key}, which the change gives"
            );
        }
        let mut fields = Found::default();
        if let Some(value) = value.filter(|_| !self.out.format.pointers.is_empty()) {
            self.out.read_fields(value, &mut fields)?;
        }
        let data = value;
        // An unsplit message keeps whatever it came wrapped in, such as a CloudEvent.
        let value = match value {
            Some(value) if std::ptr::eq(value, self.original) => draft.value,
            Some(_) if debezium::has_operation_attribute(draft.attributes) => {
                reject!(
                    InvalidEvent,
                    "this update changes the key and must be split, which Debezium's CloudEvents do not allow; use its JSON format"
                )
            }
            Some(_) if self.is_wrapped => {
                reject!(
                    InvalidEvent,
                    "this change must be split, which a structured CloudEvent does not allow; use binary mode"
                )
            }
            value => value,
        };
        self.out.add(
            Draft {
                key: Some(KeyText::string(key)),
                value,
                destination,
                data,
                table: table.parts(),
                ..*draft
            },
            &fields,
        )
    }
}

fn object<'t>(raw: &'t [u8], what: &str) -> Result<Object<'t>, RequestError> {
    let Some(object) = Object::parse(raw) else {
        reject!(
            InvalidEvent,
            "{what} must be an object, not {}",
            json::kind(raw)
        )
    };
    Ok(object)
}

/// The row with digits in its decimal columns, so that a key is the same whichever type its column has.
fn with_plain_decimals(image: &Object, decimals: &[(Cow<[u8]>, i16)]) -> Option<Vec<u8>> {
    if decimals.is_empty() {
        return None;
    }
    let scales: hashbrown::HashMap<_, _> = decimals
        .iter()
        .map(|(name, scale)| (&**name, *scale))
        .collect();
    let digits_of = |(name, raw): &(Cow<[u8]>, &[u8])| {
        postgres::scaled(&json::string(raw)?, *scales.get(&**name)?)
    };
    let digits = Vec::from_iter(image.0.iter().map(digits_of));
    let members = image
        .0
        .iter()
        .zip(&digits)
        .map(|((name, raw), digits)| (name.clone(), digits.as_deref().unwrap_or(raw)));
    Some(Object(members.collect()).write_with(&[]))
}

/// The row as it was before an update.
fn overlay(image: &Object, old: &Object) -> Vec<u8> {
    let mut earlier: hashbrown::HashMap<_, _> =
        old.0.iter().map(|(name, value)| (name, *value)).collect();
    let columns = image
        .0
        .iter()
        .map(|(name, value)| (name.clone(), earlier.remove(name).unwrap_or(value)));
    Object(columns.collect()).write_with(&[])
}

/// Column names from a JSON list; `None` unless it is a list of strings.
fn column_names(raw: &[u8]) -> Option<Vec<Cow<'_, [u8]>>> {
    json::elements(raw)?
        .take(json::MAX_MEMBERS)
        .map(json::string)
        .collect()
}
