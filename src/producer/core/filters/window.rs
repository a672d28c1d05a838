//! What one partition's recent records say: their ids, and each key's last position.

use std::{collections::VecDeque, time::Duration};

use hashbrown::HashMap;

use super::{id_index::shorten, id_log::IdLog};
use crate::model::{KeyHash, OnceHeader, Position};

/// What is charged against `window_memory`. A position's charge is its slot in a table that has just doubled.
pub const ID_BYTES: usize = 32;
pub const POSITION_BYTES: usize = 96;
/// Ids expire a segment at a time, so one can outlast the window by this fraction of it.
const SEGMENTS: u32 = 64;

pub struct StoredId {
    pub offset: i64,
    pub checksum: u32,
}

/// The records of one stretch of time.
struct Segment {
    /// The number of its first entry in the id log. Entries hold their offsets relative to `first_offset`.
    first_entry: u64,
    first_offset: i64,
    last_second: u32,
    /// What its records took, or would take if they were kept.
    bytes: usize,
}

struct StoredPosition {
    position: Position,
    written_at: u32,
}

pub struct DedupWindow {
    seconds: u32,
    ids: IdLog,
    positions: HashMap<KeyHash, StoredPosition>,
    segments: VecDeque<Segment>,
    next_offset: i64,
    /// Unset once the window has outgrown `window_memory`. It then only counts, to tell when it would fit again.
    is_complete: bool,
}

impl DedupWindow {
    /// An empty window of a log that is known up to `next_offset`.
    pub fn new(length: Duration, next_offset: i64) -> Self {
        Self {
            seconds: length.as_secs_f64().ceil() as u32,
            ids: IdLog::default(),
            positions: HashMap::new(),
            segments: VecDeque::new(),
            next_offset,
            is_complete: true,
        }
    }

    /// The offset up to which the log has been taken in.
    pub fn next_offset(&self) -> i64 {
        self.next_offset
    }

    pub fn advance_to(&mut self, offset: i64) {
        self.next_offset = self.next_offset.max(offset);
    }

    /// Where the next owner must start reading.
    pub fn start_offset(&self) -> i64 {
        self.segments
            .front()
            .map_or(self.next_offset, |segment| segment.first_offset)
    }

    /// What it takes, or would take if it were complete.
    pub fn bytes(&self) -> usize {
        if self.is_complete {
            return self.stored_bytes();
        }
        self.segments.iter().map(|segment| segment.bytes).sum()
    }

    pub fn stored_bytes(&self) -> usize {
        self.ids.len() * ID_BYTES + self.positions.len() * POSITION_BYTES
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn keep_only_counts(&mut self) {
        self.is_complete = false;
        self.ids = IdLog::default();
        self.positions = HashMap::new();
        for segment in &mut self.segments {
            segment.first_entry = 0;
        }
    }

    fn is_live(&self, written_at: u32, now_seconds: u32) -> bool {
        written_at.saturating_add(self.seconds) >= now_seconds
    }

    pub fn find(&self, hash: u128, now_seconds: u32) -> Option<StoredId> {
        let (number, [checksum, relative_offset]) = self.ids.find(shorten(hash))?;
        let segment = &self.segments[self
            .segments
            .partition_point(|segment| segment.first_entry <= number)
            - 1];
        let offset = segment.first_offset + i64::from(relative_offset);
        self.is_live(segment.last_second, now_seconds)
            .then_some(StoredId { offset, checksum })
    }

    /// Makes it faster to find or remember these ids, if that follows soon.
    pub fn prefetch(&self, hashes: impl Iterator<Item = u128>) {
        self.ids.prefetch(hashes.map(shorten));
    }

    pub fn position(&self, key: KeyHash, now_seconds: u32) -> Option<Position> {
        let stored = self.positions.get(&key)?;
        self.is_live(stored.written_at, now_seconds)
            .then_some(stored.position)
    }

    /// Takes in a record that was just written or read back. Records must come in the order of their offsets.
    pub fn remember(
        &mut self,
        key: Option<&[u8]>,
        header: OnceHeader,
        offset: i64,
        now_seconds: u32,
    ) {
        self.next_offset = offset + 1;
        let written_at = header.written_at;
        if !self.is_live(written_at, now_seconds) {
            return;
        }
        let relative_offset = self.place_in_segment(offset, written_at);
        let mut bytes = header.identity.id.map_or(0, |_| ID_BYTES);
        if let Some(id) = header.identity.id.filter(|_| self.is_complete) {
            self.ids
                .push(shorten(id.hash), [id.checksum, relative_offset]);
        }
        if let Some(position) = header.identity.position.filter(|_| self.is_complete) {
            let key = KeyHash::of(key);
            // A late event that was written anyway does not turn its key back.
            let highest = self
                .position(key, written_at)
                .map_or(position, |last| last.max(position));
            let stored = StoredPosition {
                position: highest,
                written_at,
            };
            if self.positions.insert(key, stored).is_none() {
                bytes += POSITION_BYTES;
            }
        }
        if let Some(segment) = self.segments.back_mut() {
            segment.bytes += bytes;
        }
    }

    fn place_in_segment(&mut self, offset: i64, written_at: u32) -> u32 {
        if let Some(last) = self.segments.back()
            && written_at <= last.last_second
            && let Ok(relative_offset) = u32::try_from(offset - last.first_offset)
        {
            return relative_offset;
        }
        let last_second = written_at.saturating_add(self.seconds / SEGMENTS);
        self.segments.push_back(Segment {
            first_entry: self.ids.end(),
            first_offset: offset,
            last_second,
            bytes: 0,
        });
        0
    }

    /// Frees what has left the window.
    pub fn expire(&mut self, now_seconds: u32) {
        let expired = self
            .segments
            .iter()
            .take_while(|segment| !self.is_live(segment.last_second, now_seconds))
            .count();
        if expired == 0 {
            return;
        }
        self.segments.drain(..expired);
        self.ids.forget_before(
            self.segments
                .front()
                .map_or(self.ids.end(), |segment| segment.first_entry),
        );
        let oldest = now_seconds.saturating_sub(self.seconds);
        self.positions
            .retain(|_, stored| stored.written_at >= oldest);
        self.positions
            .shrink_to(self.positions.len() + self.positions.len() / 4);
    }
}
