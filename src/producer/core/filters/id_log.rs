//! A partition's recent ids in the order written, with an index, in at most 32 bytes each.
//!
//! Ids expire oldest first, so nothing is ever deleted from the middle. Each bucket of the index names its newest
//! entry, and each entry the one before it in that bucket. A chain simply ends where it reaches expired entries.
//! A general hash table needs over twice the memory once it has doubled, and memory is what bounds the window.

use std::collections::VecDeque;

use super::id_index::{IdIndex, ShortHash};

/// Entries are allocated in chunks, since one growing array would again be half empty. A new chunk takes this
/// fraction of the log. Many small ones would lie scattered over the heap, and slow every other allocation down.
const CHUNKS: usize = 64;
const MIN_CHUNK_ENTRIES: usize = 16;

#[derive(Clone, Copy)]
struct Entry {
    hash: ShortHash,
    /// How many entries back the previous one of this bucket is, or 0 for none.
    previous: u32,
    value: [u32; 2],
}

struct Chunk {
    /// The number of its first entry.
    first: u64,
    entries: Vec<Entry>,
}

/// Entries are numbered from 0 in the order that they were added.
#[derive(Default)]
pub struct IdLog {
    chunks: VecDeque<Chunk>,
    first: u64,
    end: u64,
    index: IdIndex,
}

impl IdLog {
    pub fn with_capacity(entries: usize) -> Self {
        let chunk = Chunk {
            first: 0,
            entries: Vec::with_capacity(entries),
        };
        Self {
            chunks: VecDeque::from([chunk]),
            first: 0,
            end: 0,
            index: IdIndex::new(entries, 0),
        }
    }

    pub fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    /// The number that the next entry will have.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn push(&mut self, hash: ShortHash, value: [u32; 2]) {
        if self.index.is_full() {
            self.rebuild_index();
        }
        let entry = Entry {
            hash,
            previous: self.index.add(hash, self.end),
            value,
        };
        match self.chunks.back_mut() {
            Some(last) if last.entries.len() < last.entries.capacity() => last.entries.push(entry),
            _ => {
                let mut entries = Vec::with_capacity((self.len() / CHUNKS).max(MIN_CHUNK_ENTRIES));
                entries.push(entry);
                self.chunks.push_back(Chunk {
                    first: self.end,
                    entries,
                });
            }
        }
        self.end += 1;
    }

    /// The number and value of the newest entry with this hash.
    pub fn find(&self, hash: ShortHash) -> Option<(u64, [u32; 2])> {
        let mut number = self.index.newest_candidate(hash, self.end)?;
        while number >= self.first {
            let entry = self.entry(number);
            if entry.hash == hash {
                return Some((number, entry.value));
            }
            if entry.previous == 0 {
                break;
            }
            number = number.checked_sub(entry.previous.into())?;
        }
        None
    }

    /// Makes it faster to find or push these hashes, if that follows soon.
    pub fn prefetch(&self, hashes: impl Iterator<Item = ShortHash>) {
        self.index.prefetch(hashes);
    }

    pub fn forget_before(&mut self, number: u64) {
        self.first = number;
        let spent_chunks = self
            .chunks
            .partition_point(|chunk| chunk.first + chunk.entries.len() as u64 <= number);
        self.chunks.drain(..spent_chunks);
        if self.index.is_too_large_for(self.len()) {
            self.trim_chunks();
            self.rebuild_index();
        }
    }

    /// The first and the last chunk may have been sized for a far longer log.
    fn trim_chunks(&mut self) {
        if let Some(oldest) = self.chunks.front_mut() {
            oldest.entries.drain(..(self.first - oldest.first) as usize);
            oldest.entries.shrink_to_fit();
            oldest.first = self.first;
        }
        if let Some(newest) = self.chunks.back_mut() {
            newest.entries.shrink_to_fit();
        }
        self.chunks.shrink_to_fit();
    }

    fn entry(&self, number: u64) -> &Entry {
        let chunk = &self.chunks[self.chunks.partition_point(|chunk| chunk.first <= number) - 1];
        &chunk.entries[(number - chunk.first) as usize]
    }

    fn rebuild_index(&mut self) {
        self.index = IdIndex::new(self.len(), self.first);
        for chunk in &mut self.chunks {
            for (number, entry) in (chunk.first..).zip(&mut chunk.entries) {
                if number >= self.first {
                    entry.previous = self.index.add(entry.hash, number);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    impl IdLog {
        fn allocated_bytes(&self) -> usize {
            let entries: usize = self
                .chunks
                .iter()
                .map(|chunk| chunk.entries.capacity())
                .sum();
            entries * size_of::<Entry>()
                + self.chunks.capacity() * size_of::<Chunk>()
                + self.index.allocated_bytes()
        }
    }

    #[test]
    fn it_finds_what_a_hash_map_finds_also_where_the_numbers_pass_32_bits() {
        for start in [0, (1 << 32) - 2500] {
            let mut rng = fastrand::Rng::with_seed(start);
            let mut log = IdLog {
                first: start,
                end: start,
                ..IdLog::default()
            };
            let mut model = HashMap::new();
            for step in 0..30_000 {
                let hash = [rng.u32(..4000).wrapping_mul(0x9e37_79b9), rng.u32(..2), 0];
                let expected = model
                    .get(&hash)
                    .copied()
                    .filter(|(number, _)| *number >= log.first);
                log.prefetch([hash].into_iter());
                assert_eq!(log.find(hash), expected, "step {step}");
                model.insert(hash, (log.end(), [step, 0]));
                log.push(hash, [step, 0]);
                if rng.u32(..2000) == 0 {
                    log.forget_before(rng.u64(log.first..=log.end));
                }
            }
        }
    }

    #[test]
    fn the_bloom_filters_rule_out_most_new_ids_however_many_have_expired() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut log = IdLog::default();
        for _ in 0..100 {
            let mut let_through = 0;
            for _ in 0..1000 {
                let hash = [rng.u32(..), rng.u32(..), rng.u32(..)];
                let_through += usize::from(log.index.newest_candidate(hash, log.end).is_some());
                log.push(hash, [0, 0]);
            }
            assert!(let_through < 25, "{let_through} of 1000");
            log.forget_before(log.end.saturating_sub(5000));
        }
    }

    #[test]
    fn an_id_takes_no_more_than_it_is_charged() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut log = IdLog::default();
        for _ in 0..40 {
            for _ in 0..rng.usize(10_000..40_000) {
                log.push([rng.u32(..), 0, 0], [0, 0]);
            }
            log.forget_before(rng.u64(log.first..=log.end - 10_000));
            assert!(log.allocated_bytes() <= crate::producer::core::ID_BYTES * log.len());
        }
    }
}
