//! A lookup table in memory: little more than its keys, and only once however many topics use it.

use std::{collections::BTreeMap, sync::Arc};

use hashbrown::{HashTable, hash_table::Entry};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Fingerprint, KeyText, Keying,
    table::{self, Doubt},
};
use crate::{config::TableFile, model::quote, shared::SharedByContent};

/// Before each key stand its length and its partition, in four bytes each.
const HEAD_BYTES: usize = 8;

static TABLES: SharedByContent<Lookup> = SharedByContent::new();

#[derive(Default)]
pub struct Lookup {
    rows: Vec<u8>,
    /// Where each row begins.
    starts: HashTable<u32>,
    /// Each partition that a row names, with the first line that does.
    pub partitions: BTreeMap<u64, u64>,
    pub doubt: Doubt,
    /// What became of each fingerprint that the rows were added to. The topics of a pattern all come with the same.
    described: Mutex<BTreeMap<String, Fingerprint>>,
}

impl std::fmt::Debug for Lookup {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "a table of {} keys", self.starts.len())
    }
}

fn row_at(rows: &[u8], start: u32) -> (&[u8], u32) {
    let number =
        |at: usize| u32::from_le_bytes([rows[at], rows[at + 1], rows[at + 2], rows[at + 3]]);
    let start = start as usize;
    (
        &rows[start + HEAD_BYTES..][..number(start) as usize],
        number(start + 4),
    )
}

impl Lookup {
    pub fn of(file: &TableFile, keying: &Keying) -> Result<Arc<Self>, String> {
        let encoding = keying.encoding_name();
        TABLES.get_or_build([file.hash.as_bytes(), encoding.as_bytes()], || {
            Self::read(&file.content()?, keying)
        })
    }

    fn read(content: &[u8], keying: &Keying) -> Result<Self, String> {
        // A literal keeps the quotes that a table under `key_encoding: json` spells out.
        let stored = |key: &str| {
            let encoded = keying.encode(KeyText::literal(key.as_bytes()));
            encoded.map(Vec::from).map_err(|error| error.detail)
        };
        // Growing would need twice the memory for a moment.
        let lines = memchr::memchr_iter(b'\n', content).count() + 1;
        let mut lookup = Self {
            rows: Vec::with_capacity(content.len() + lines * HEAD_BYTES),
            starts: HashTable::with_capacity(lines.min(content.len() / 4)),
            ..Self::default()
        };
        lookup.doubt = table::read_lookup(content, |row| {
            let key = stored(row.key)?;
            if !lookup.insert(&key, row.number as u32)? {
                let mut first = None;
                table::read_lookup(content, |earlier| {
                    first = first
                        .or((stored(earlier.key).as_ref() == Ok(&key)).then_some(earlier.line));
                    Ok(())
                })?;
                return Err(format!(
                    "the key {} is already on line {}",
                    quote(row.key),
                    first.unwrap_or(row.line)
                ));
            }
            lookup.partitions.entry(row.number).or_insert(row.line);
            if lookup.partitions.len() > super::MAX_PARTITIONS as usize {
                return Err(format!("partition {} does not exist", row.number));
            }
            Ok(())
        })?;
        lookup.rows.shrink_to_fit();
        Ok(lookup)
    }

    /// Says whether the key is new.
    fn insert(&mut self, key: &[u8], partition: u32) -> Result<bool, String> {
        let rows = &self.rows;
        let start =
            u32::try_from(rows.len()).map_err(|_| "the stored keys come to more than 4 GiB")?;
        let is_key = |&start: &u32| row_at(rows, start).0 == key;
        let Entry::Vacant(vacant) = self.starts.entry(xxh3_64(key), is_key, |&start| {
            xxh3_64(row_at(rows, start).0)
        }) else {
            return Ok(false);
        };
        vacant.insert(start);
        self.rows.extend((key.len() as u32).to_le_bytes());
        self.rows.extend(partition.to_le_bytes());
        self.rows.extend_from_slice(key);
        Ok(true)
    }

    pub fn get(&self, key: &[u8]) -> Option<u32> {
        let start = self
            .starts
            .find(xxh3_64(key), |&start| row_at(&self.rows, start).0 == key)?;
        Some(row_at(&self.rows, *start).1)
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.starts.iter().map(|&start| row_at(&self.rows, start).0)
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        let mut described = self.described.lock();
        let after = described.entry(print.finish()).or_insert_with(|| {
            let mut print = print.clone();
            let mut starts = Vec::from_iter(self.starts.iter().copied());
            starts.sort_unstable_by_key(|&start| row_at(&self.rows, start).0);
            for (key, partition) in starts.into_iter().map(|start| row_at(&self.rows, start)) {
                print.add("lookup", key);
                print.add("partition", partition.to_le_bytes());
            }
            print
        });
        *print = after.clone();
    }
}
