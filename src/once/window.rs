//! What one partition's recent records say: their ids, and each key's last position. Pure.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::stamp::OnceHeader;

/// What is charged for an entry: its slot in a table that has just doubled.
pub const ID_BYTES: usize = 80;
pub const POSITION_BYTES: usize = 96;
/// How many times within a window expired entries are swept out.
const SWEEPS: u32 = 32;

/// A hash of a key, which may be long.
pub type KeyHash = [u64; 2];

pub fn key_hash(key: Option<&[u8]>) -> KeyHash {
    let hash = xxhash_rust::xxh3::xxh3_128(key.unwrap_or_default());
    [(hash >> 64) as u64, hash as u64]
}

#[derive(Clone, Copy)]
pub struct Seen {
    pub offset: i64,
    pub content: u32,
    written: u32,
}

pub struct Window {
    seconds: u32,
    ids: HashMap<[u64; 2], Seen>,
    /// The position's bytes, which need no padding as an `i128` would, and when it was written.
    positions: HashMap<KeyHash, ([u8; 16], u32)>,
    /// The first offset of each stretch of time, with the last second in it.
    stretches: VecDeque<(i64, u32)>,
    swept: u32,
    /// The offset after the last one that is known.
    pub next: i64,
}

impl Window {
    pub fn new(length: std::time::Duration, next: i64) -> Self {
        let (ids, positions, stretches) = Default::default();
        Self {
            seconds: length.as_secs_f64().ceil() as u32,
            ids,
            positions,
            stretches,
            swept: 0,
            next,
        }
    }

    fn is_live(&self, written: u32, now: u32) -> bool {
        written.saturating_add(self.seconds) >= now
    }

    pub fn seen(&self, id: &[u64; 2], now: u32) -> Option<Seen> {
        self.ids
            .get(id)
            .copied()
            .filter(|seen| self.is_live(seen.written, now))
    }

    pub fn position(&self, key: &KeyHash, now: u32) -> Option<i128> {
        self.positions
            .get(key)
            .filter(|(_, written)| self.is_live(*written, now))
            .map(|(bytes, _)| i128::from_le_bytes(*bytes))
    }

    /// Takes in a committed record, just written or read back.
    pub fn remember(
        &mut self,
        key: Option<&[u8]>,
        OnceHeader { written, mark }: OnceHeader,
        offset: i64,
        now: u32,
    ) {
        self.next = offset + 1;
        if !self.is_live(written, now) {
            return;
        }
        let step = self.seconds.div_ceil(SWEEPS);
        if self
            .stretches
            .back()
            .is_none_or(|(_, last)| written > *last)
        {
            self.stretches
                .push_back((offset, written.saturating_add(step)));
        }
        if let Some((id, content)) = mark.id {
            self.ids.insert(
                id,
                Seen {
                    offset,
                    content,
                    written,
                },
            );
        }
        if let Some(position) = mark.position {
            // A late event that was written anyway does not turn its key back.
            let key = key_hash(key);
            let highest = self
                .position(&key, written)
                .map_or(position, |last| last.max(position));
            self.positions.insert(key, (highest.to_le_bytes(), written));
        }
    }

    pub fn sweep(&mut self, now: u32) {
        if now < self.swept + self.seconds.div_ceil(SWEEPS) {
            return;
        }
        self.swept = now;
        let oldest = now.saturating_sub(self.seconds);
        self.ids.retain(|_, seen| seen.written >= oldest);
        self.positions.retain(|_, (_, written)| *written >= oldest);
        self.stretches.retain(|(_, last)| *last >= oldest);
        self.ids.shrink_to(self.ids.len() + self.ids.len() / 4);
        self.positions
            .shrink_to(self.positions.len() + self.positions.len() / 4);
    }

    /// Where a successor must start reading.
    pub fn start(&self) -> i64 {
        self.stretches
            .front()
            .map_or(self.next, |(offset, _)| *offset)
    }

    pub fn bytes(&self) -> usize {
        self.ids.len() * ID_BYTES + self.positions.len() * POSITION_BYTES
    }
}
