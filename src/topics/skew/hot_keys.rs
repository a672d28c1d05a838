//! The heaviest keys of a stream, by lossy counting.
//!
//! A key is counted exactly from when it enters the table. A full table drops all but its heaviest keys, and
//! `floor` rises to the most that a dropped key can have had. So no absent key has had more than `floor`.

use hashbrown::{HashMap, HashTable};

use super::Load;

const MAX_CAPACITY: usize = 1024;
const MIN_CAPACITY: usize = 16;
/// A key's text, and its entry in a table that is half empty.
const BYTES_PER_KEY: usize = 232;
const SHOWN_BYTES: usize = 126;

/// The start of a key.
#[derive(Clone, Copy)]
#[repr(C)] // In this order, a short key and its length share a cache line.
pub struct Shown {
    len: u8,
    is_cut: bool,
    bytes: [u8; SHOWN_BYTES],
}

impl Shown {
    pub fn new(key: &[u8]) -> Self {
        let mut shown = Self {
            len: 0,
            is_cut: false,
            bytes: [0; SHOWN_BYTES],
        };
        shown.set(key);
        shown
    }

    fn set(&mut self, key: &[u8]) {
        let len = key.len().min(SHOWN_BYTES);
        self.bytes[..len].copy_from_slice(&key[..len]);
        self.len = len as u8;
        self.is_cut = len < key.len();
    }

    /// Bytes that are not UTF-8 appear as `\xNN`.
    pub fn text(&self, show_key: &dyn Fn(&[u8]) -> Vec<u8>) -> String {
        let shown = show_key(&self.bytes[..self.len.into()]);
        let chunks = shown.utf8_chunks();
        let text: String = chunks
            .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
            .collect();
        if self.is_cut { text + "…" } else { text }
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    hash: u64,
    pub counted: Load,
    /// The most that the key can have had while it was not counted.
    pub missed: Load,
    pub partition: u32,
    /// Where the key's text is. It is kept apart so that counting touches little memory.
    name: u16,
}

pub struct HotKeys {
    capacity: usize,
    table: HashTable<Entry>,
    names: Vec<Shown>,
    free_names: Vec<u16>,
    floor: Load,
}

impl Default for HotKeys {
    fn default() -> Self {
        Self::within(usize::MAX)
    }
}

impl HotKeys {
    pub fn within(bytes: usize) -> Self {
        let capacity = 1
            << (bytes / BYTES_PER_KEY)
                .clamp(MIN_CAPACITY, MAX_CAPACITY)
                .ilog2();
        Self {
            capacity,
            table: HashTable::new(),
            names: Vec::new(),
            free_names: Vec::new(),
            floor: Load::default(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    pub fn add(&mut self, hash: u64, key: &[u8], partition: u32, load: Load) {
        if let Some(entry) = self.table.find_mut(hash, |entry| entry.hash == hash) {
            entry.counted += load;
            entry.partition = partition;
            return;
        }
        if self.table.len() == self.capacity {
            self.evict();
        }
        let name = self.free_names.pop().unwrap_or(self.names.len() as u16);
        match self.names.get_mut(usize::from(name)) {
            Some(reused) => reused.set(key),
            None => self.names.push(Shown::new(key)),
        }
        self.table.insert_unique(
            hash,
            Entry {
                hash,
                counted: load,
                missed: self.floor,
                partition,
                name,
            },
            |entry| entry.hash,
        );
    }

    #[cold]
    fn evict(&mut self) {
        // This many keys stay by their events, and as many again by their bytes.
        let staying = self.capacity / 8;
        let cutoff = |mut all: Vec<u64>| *all.select_nth_unstable(self.capacity - staying).1;
        let events = cutoff(self.table.iter().map(Entry::most_events).collect());
        let bytes = cutoff(self.table.iter().map(Entry::most_bytes).collect());
        // Emptying the table and putting a few back is cheaper than removing most of its entries.
        let mut kept = Vec::with_capacity(2 * staying);
        for entry in self.table.drain() {
            if entry.most_events() > events || entry.most_bytes() > bytes {
                kept.push(entry);
            } else {
                self.free_names.push(entry.name);
            }
        }
        for entry in kept {
            self.table
                .insert_unique(entry.hash, entry, |entry| entry.hash);
        }
        self.floor = Load {
            events: events.max(self.floor.events),
            bytes: bytes.max(self.floor.bytes),
        };
    }

    pub fn clear(&mut self) {
        self.table.clear();
        self.names.clear();
        self.free_names.clear();
        self.floor = Load::default();
    }

    pub fn floor(&self) -> Load {
        self.floor
    }

    pub fn is_exact(&self) -> bool {
        self.floor == Load::default()
    }

    /// The sum of several tables. A table that lacks a key may have missed up to its floor.
    pub fn merge<'a>(tables: impl Iterator<Item = &'a Self> + Clone) -> Vec<(Entry, &'a Shown)> {
        let mut floors = Load::default();
        for keys in tables.clone() {
            floors += keys.floor;
        }
        let mut merged = HashMap::new();
        for (keys, entry) in
            tables.flat_map(|keys| keys.table.iter().map(move |entry| (keys, entry)))
        {
            let unseen = (
                Entry {
                    counted: Load::default(),
                    missed: floors,
                    ..*entry
                },
                &keys.names[usize::from(entry.name)],
            );
            let (sum, _) = merged.entry(entry.hash).or_insert(unseen);
            sum.counted += entry.counted;
            sum.missed.events -= keys.floor.events - entry.missed.events;
            sum.missed.bytes -= keys.floor.bytes - entry.missed.bytes;
        }
        merged.into_values().collect()
    }

    #[cfg(test)]
    pub fn memory(&self) -> usize {
        self.table.allocation_size()
            + self.names.capacity() * size_of::<Shown>()
            + self.free_names.capacity() * 2
    }
}

impl Entry {
    fn most_events(&self) -> u64 {
        self.counted.events + self.missed.events
    }

    fn most_bytes(&self) -> u64 {
        self.counted.bytes + self.missed.bytes
    }
}
