//! The large lookup tables in the fleet topic. Each is there once, however many routings name it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::Record;
use crate::config::TableFile;

/// Well below the default `max.message.bytes`.
pub const PART_BYTES: usize = 256 << 10;
/// A table that no routing names is removed after this. A new routing counts on it for only half as long, so that no
/// tombstone is on its way by then.
const KEPT_UNUSED: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
pub struct TableRef {
    hash: String,
    bytes: usize,
    parts: u32,
}

impl TableRef {
    pub fn to(file: &TableFile) -> Self {
        Self {
            hash: file.hash.clone(),
            bytes: file.bytes,
            parts: file.compressed.len().div_ceil(PART_BYTES) as u32,
        }
    }
}

struct Table {
    parts: BTreeMap<u32, Vec<u8>>,
    /// When it was last written, or last seen to be named by a routing.
    used_at: Instant,
}

/// By the hash of their content.
#[derive(Default)]
pub struct Tables(BTreeMap<String, Table>);

impl Tables {
    pub fn on_part(&mut self, hash: String, part: u32, bytes: Vec<u8>, now: Instant) {
        let table = self.0.entry(hash).or_insert_with(|| Table {
            parts: BTreeMap::new(),
            used_at: now,
        });
        table.parts.insert(part, bytes);
        table.used_at = now;
    }

    pub fn on_tombstone(&mut self, hash: &str, part: u32) {
        if let Some(table) = self.0.get_mut(hash) {
            table.parts.remove(&part);
        }
        self.0.retain(|_, table| !table.parts.is_empty());
    }

    pub fn note_uses(&mut self, is_named: impl Fn(&str) -> bool, now: Instant) {
        for (_, table) in self.0.iter_mut().filter(|(hash, _)| is_named(hash)) {
            table.used_at = now;
        }
    }

    pub fn is_garbage(&self, hash: &str, now: Instant) -> bool {
        self.0
            .get(hash)
            .is_none_or(|table| now > table.used_at + KEPT_UNUSED)
    }

    /// What has to be written before a routing can name this table. It is empty if the table is there.
    pub fn missing_parts(&self, file: &TableFile, now: Instant) -> Vec<Record> {
        let table = self
            .0
            .get(&file.hash)
            .filter(|table| now < table.used_at + KEPT_UNUSED / 2);
        let parts = (0..).zip(file.compressed.chunks(PART_BYTES));
        let is_there = |part, bytes: &[u8]| {
            table
                .and_then(|table| table.parts.get(&part))
                .is_some_and(|stored| stored == bytes)
        };
        let missing = parts.filter(|&(part, bytes)| !is_there(part, bytes));
        missing
            .map(|(part, bytes)| record(&file.hash, part, bytes))
            .collect()
    }

    /// `None` if a part is missing.
    pub fn file(&self, wanted: &TableRef) -> Option<TableFile> {
        let table = self.0.get(&wanted.hash)?;
        let mut compressed = Vec::new();
        for part in 0..wanted.parts {
            compressed.extend_from_slice(table.parts.get(&part)?);
        }
        Some(TableFile {
            hash: wanted.hash.clone(),
            bytes: wanted.bytes,
            compressed,
        })
    }

    pub fn records(&self) -> impl Iterator<Item = Record> {
        let tables = self.0.iter();
        tables.flat_map(|(hash, table)| {
            table
                .parts
                .iter()
                .map(|(&part, bytes)| record(hash, part, bytes))
        })
    }
}

fn record(hash: &str, part: u32, bytes: &[u8]) -> Record {
    Record::TablePart {
        hash: hash.to_owned(),
        part,
        bytes: bytes.to_vec(),
    }
}
