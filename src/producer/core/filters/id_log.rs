//! A partition's recent ids in the order written, with an index, in at most 32 bytes each.
//!
//! Ids expire oldest first, so nothing is ever deleted from the middle. Each bucket of the index names its newest
//! entry, and each entry the one before it in that bucket. A chain simply ends where it reaches expired entries.
//! A general hash table needs over twice the memory once it has doubled, and memory is what bounds the window.
//!
//! Nearly every id that is looked up is new, and the log is far larger than the CPU's cache. So each bucket also has
//! a Bloom filter of its entries, which rules a new id out without a wait for memory at each entry of the chain.

use std::collections::VecDeque;

/// Entries are allocated in chunks, since one growing array would again be half empty.
const CHUNK: usize = 256;
const MIN_BUCKETS: usize = 16;
/// With more entries than this to a bucket, its Bloom filter would let too many new ids through.
const MAX_ENTRIES_PER_BUCKET: usize = 5;

/// 96 bits of an id's hash.
pub type ShortHash = [u32; 3];

#[derive(Clone, Copy)]
struct Entry {
    hash: ShortHash,
    /// How many entries back the previous one of this bucket is, or 0 for none.
    previous: u32,
    value: [u32; 2],
}

#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
struct Bucket {
    /// The low bits of one more than the number of its newest entry.
    newest: u32,
    /// The `bloom_bits` of all its entries. Those of expired entries stay until the index is rebuilt.
    bloom_filter: u64,
}

/// Entries are numbered from 0 in the order that they were added.
#[derive(Default)]
pub struct IdLog {
    chunks: VecDeque<Vec<Entry>>,
    first: u64,
    end: u64,
    buckets: Vec<Bucket>,
    /// How many entries the buckets have taken, including those that have expired since.
    indexed: usize,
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
        if self.indexed >= MAX_ENTRIES_PER_BUCKET * self.buckets.len() {
            self.rebuild_index();
        }
        let previous = self.link(hash, self.end);
        if self.end.is_multiple_of(CHUNK as u64) {
            // A partition with few ids does not pay for a whole chunk.
            let capacity = if self.len() < CHUNK { 0 } else { CHUNK };
            self.chunks.push_back(Vec::with_capacity(capacity));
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
        let bucket = self.bucket_that_may_have(hash)?;
        let entries_since = (self.end as u32).wrapping_sub(bucket.newest);
        let mut number = self.end.checked_sub(u64::from(entries_since) + 1)?;
        while number >= self.first {
            let (chunk, place) = self.locate(number);
            let entry = &self.chunks[chunk][place];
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

    /// Brings the buckets of these hashes into the CPU's cache, and changes nothing.
    ///
    /// `find` and `push` would wait for memory at each bucket. In this short loop, the CPU waits for many at once.
    pub fn prefetch(&self, hashes: impl Iterator<Item = ShortHash>) {
        for hash in hashes {
            std::hint::black_box(self.buckets.get(self.bucket_of(hash)).copied());
        }
    }

    pub fn forget_before(&mut self, number: u64) {
        let (spent_chunks, _) = self.locate(number);
        self.chunks.drain(..spent_chunks);
        self.first = number;
        // With fewer than two entries to a bucket, an id could take more memory than it is charged.
        if self.buckets.len() > MIN_BUCKETS && self.len() < 2 * self.buckets.len() {
            self.rebuild_index();
        }
    }

    fn bucket_that_may_have(&self, hash: ShortHash) -> Option<&Bucket> {
        let bits = bloom_bits(hash);
        self.buckets
            .get(self.bucket_of(hash))
            .filter(|bucket| bucket.bloom_filter & bits == bits)
    }

    fn locate(&self, number: u64) -> (usize, usize) {
        let chunk = number / CHUNK as u64 - self.first / CHUNK as u64;
        (chunk as usize, (number % CHUNK as u64) as usize)
    }

    /// Scales 32 bits of the hash down to the number of buckets, which is faster than a division.
    fn bucket_of(&self, hash: ShortHash) -> usize {
        ((u64::from(hash[0]) * self.buckets.len() as u64) >> 32) as usize
    }

    /// Makes entry `number` its bucket's newest, and returns the distance to the one before.
    fn link(&mut self, hash: ShortHash, number: u64) -> u32 {
        self.indexed += 1;
        let place = self.bucket_of(hash);
        let bucket = &mut self.buckets[place];
        bucket.bloom_filter |= bloom_bits(hash);
        let own = (number as u32).wrapping_add(1);
        own.wrapping_sub(std::mem::replace(&mut bucket.newest, own))
    }

    /// Leaves the buckets half full, so that the log can double before this is needed again.
    fn rebuild_index(&mut self) {
        // An empty bucket names the entry before the first, which has expired.
        let empty = Bucket {
            newest: self.first as u32,
            bloom_filter: 0,
        };
        let count = 2 * self.len() / MAX_ENTRIES_PER_BUCKET;
        self.buckets = vec![empty; count.max(MIN_BUCKETS)];
        self.indexed = 0;
        for number in self.first..self.end {
            let (chunk, place) = self.locate(number);
            let hash = self.chunks[chunk][place].hash;
            self.chunks[chunk][place].previous = self.link(hash, number);
        }
    }
}

/// Up to four of 64 bits, chosen by a part of the hash that does not choose the bucket.
fn bloom_bits(hash: ShortHash) -> u64 {
    let mut bits = 0;
    for byte in hash[1].to_le_bytes() {
        bits |= 1 << (byte % 64);
    }
    bits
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
    fn the_bloom_filters_rule_out_most_new_ids_however_many_have_expired() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut log = IdLog::default();
        for _ in 0..100 {
            let mut let_through = 0;
            for _ in 0..1000 {
                let hash = [rng.u32(..), rng.u32(..), rng.u32(..)];
                let_through += usize::from(log.bucket_that_may_have(hash).is_some());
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
