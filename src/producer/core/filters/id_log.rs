//! A partition's recent ids in the order written, with an index, in at most 30 bytes each.
//!
//! Ids expire oldest first, so nothing is ever deleted from the middle. Each bucket of the index names its newest
//! entry, and each entry the one before it in that bucket. A chain simply ends where it reaches expired entries.
//! A general hash table needs over twice the memory once it has doubled, and memory is what bounds the window.

use std::collections::VecDeque;

/// Entries are allocated in chunks, since one growing array would again be half empty.
const CHUNK: usize = 256;
const MIN_BUCKETS: usize = 16;
/// Few chains are longer than this.
const PREFETCHED_ENTRIES: usize = 4;

/// 96 bits of an id's hash.
pub type ShortHash = [u32; 3];

#[derive(Clone, Copy)]
struct Entry {
    hash: ShortHash,
    /// How many entries back the previous one of this bucket is, or 0 for none.
    previous: u32,
    value: [u32; 2],
}

/// Entries are numbered from 0 in the order that they were added.
#[derive(Default)]
pub struct IdLog {
    chunks: VecDeque<Vec<Entry>>,
    first: u64,
    end: u64,
    /// The low bits of one more than the number of each bucket's newest entry. The length is a power of two.
    buckets: Vec<u32>,
}

impl IdLog {
    pub fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    /// The number that the next entry will have.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn push(&mut self, hash: ShortHash, value: [u32; 2]) {
        if self.len() >= 2 * self.buckets.len() {
            self.rebuild_index();
        }
        let previous = self.link(hash, self.end);
        if self.end.is_multiple_of(CHUNK as u64) {
            self.chunks.push_back(Vec::new());
        }
        self.chunks
            .back_mut()
            .expect("a chunk was added for its first entry")
            .push(Entry {
                hash,
                previous,
                value,
            });
        self.end += 1;
    }

    /// The number and value of the newest entry with this hash.
    pub fn find(&self, hash: ShortHash) -> Option<(u64, [u32; 2])> {
        let mut number = self.newest_in_bucket(hash)?;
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

    /// Brings what `find` will read for these hashes into the CPU's cache, and changes nothing.
    ///
    /// The log is far larger than that cache, so `find` alone would wait for memory at each step of a chain. Here
    /// all the chains take each step together, and the CPU waits once for all of them.
    pub fn prefetch(&self, hashes: impl Iterator<Item = ShortHash>) {
        let mut numbers: Vec<_> = hashes
            .filter_map(|hash| self.newest_in_bucket(hash))
            .collect();
        for _ in 0..PREFETCHED_ENTRIES {
            numbers.retain(|number| (self.first..self.end).contains(number));
            for number in &mut numbers {
                *number = number.wrapping_sub(self.entry(*number).previous.into());
            }
        }
        std::hint::black_box(numbers);
    }

    pub fn forget_before(&mut self, number: u64) {
        let (spent_chunks, _) = self.locate(number);
        self.chunks.drain(..spent_chunks);
        self.first = number;
        if self.buckets.len() > MIN_BUCKETS && 3 * self.len() < 2 * self.buckets.len() {
            self.rebuild_index();
        }
    }

    fn newest_in_bucket(&self, hash: ShortHash) -> Option<u64> {
        let newest = *self.buckets.get(self.bucket(hash))?;
        let entries_since = (self.end as u32).wrapping_sub(newest);
        self.end.checked_sub(u64::from(entries_since) + 1)
    }

    fn entry(&self, number: u64) -> &Entry {
        let (chunk, place) = self.locate(number);
        &self.chunks[chunk][place]
    }

    fn locate(&self, number: u64) -> (usize, usize) {
        let chunk = number / CHUNK as u64 - self.first / CHUNK as u64;
        (chunk as usize, (number % CHUNK as u64) as usize)
    }

    fn bucket(&self, hash: ShortHash) -> usize {
        hash[0] as usize & self.buckets.len().wrapping_sub(1)
    }

    /// Makes entry `number` its bucket's newest, and returns the distance to the one before.
    ///
    /// A bucket that has been empty for 2^32 entries seems to name a live one. That only joins two chains.
    fn link(&mut self, hash: ShortHash, number: u64) -> u32 {
        let bucket = self.bucket(hash);
        let own = (number as u32).wrapping_add(1);
        own.wrapping_sub(std::mem::replace(&mut self.buckets[bucket], own))
    }

    /// Leaves between one and two entries to a bucket.
    fn rebuild_index(&mut self) {
        let count = 1 << self.len().max(MIN_BUCKETS).ilog2();
        // An empty bucket names the entry before the first, which has expired.
        self.buckets = vec![self.first as u32; count];
        for number in self.first..self.end {
            let (chunk, place) = self.locate(number);
            let hash = self.chunks[chunk][place].hash;
            self.chunks[chunk][place].previous = self.link(hash, number);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    impl IdLog {
        fn allocated_bytes(&self) -> usize {
            let entries: usize = self.chunks.iter().map(Vec::capacity).sum();
            entries * size_of::<Entry>()
                + self.chunks.capacity() * size_of::<Vec<Entry>>()
                + size_of_val(&self.buckets[..])
        }
    }

    #[test]
    fn it_finds_what_a_hash_map_finds_also_where_the_numbers_pass_32_bits() {
        for start in [0, (1 << 32) - 10 * CHUNK as u64] {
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
