//! Works out how a topic's records were placed.

use serde::Serialize;

use super::KeyLoad;
use crate::{
    config::{Hash, KeyEncoding},
    routing::hash::place,
    schema,
};

/// Candidates are narrowed on this many keys, and the best one is then tried on all.
const SAMPLE: usize = 500;
/// Below this share of keys, a candidate is chance and not an explanation.
const CONVINCING: f64 = 0.9;

#[derive(Serialize)]
pub struct Producer {
    pub hash: Hash,
    pub partitions: u32,
    pub key_encoding: KeyEncoding,
    /// Whether the keys begin as Confluent's framing does.
    pub has_key_schema: bool,
    /// The share of keys that lie where this puts them.
    pub explains: f64,
}

pub fn producer<'a>(
    keys: impl ExactSizeIterator<Item = &'a KeyLoad> + Clone,
    actual: u32,
) -> Option<Producer> {
    let fitting = |hash, count, most| {
        let fits = |key: &&KeyLoad| {
            key.before
                .iter()
                .any(|(partition, _)| *partition == place(hash, &key.key, count))
        };
        keys.clone().take(most).filter(fits).count()
    };
    // Of equally good candidates the last wins: today's count, and the commonest hash.
    let candidates = (1..=actual).flat_map(|count| {
        [Hash::Jump, Hash::Fnv1a, Hash::Crc32, Hash::Murmur2].map(|hash| (hash, count))
    });
    let (hash, partitions) =
        candidates.max_by_key(|&(hash, count)| fitting(hash, count, SAMPLE))?;
    let explains = fitting(hash, partitions, usize::MAX) as f64 / keys.len() as f64;
    let mostly = |fits: fn(&[u8]) -> bool| {
        2 * keys.clone().filter(|key| fits(&key.key)).count() > keys.len()
    };
    let has_key_schema = mostly(schema::looks_framed);
    let key_encoding = if has_key_schema {
        KeyEncoding::Text
    } else if mostly(|key| matches!(key, [b'"', .., b'"'])) {
        KeyEncoding::Json
    } else if mostly(|key| key.len() == 8 && !is_text(key)) {
        KeyEncoding::Long
    } else if mostly(|key| key.len() == 4 && !is_text(key)) {
        KeyEncoding::Int
    } else {
        KeyEncoding::Text
    };
    (explains >= CONVINCING).then_some(Producer {
        hash,
        partitions,
        key_encoding,
        has_key_schema,
        explains,
    })
}

fn is_text(key: &[u8]) -> bool {
    str::from_utf8(key).is_ok_and(|text| !text.contains(char::is_control))
}
