//! The index of an id log: for each bucket of hashes, its newest entry and a Bloom filter of all its entries.
//!
//! Nearly every id that is looked up is new, and the log is far larger than the CPU's cache. The filter rules a new
//! id out with one read of memory, where following the bucket's entries would wait for memory at each one.

const MIN_BUCKETS: usize = 16;
/// With more entries than this to a bucket, its Bloom filter would let too many new ids through.
const MAX_ENTRIES_PER_BUCKET: usize = 5;
/// With fewer, an id could take more memory than it is charged.
const MIN_ENTRIES_PER_BUCKET: usize = 2;

/// 96 bits of an id's hash.
pub type ShortHash = [u32; 3];

pub fn shorten(hash: u128) -> ShortHash {
    [hash as u32, (hash >> 32) as u32, (hash >> 64) as u32]
}

#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
struct Bucket {
    /// The low bits of one more than the number of its newest entry.
    newest: u32,
    /// The `bloom_bits` of all its entries. Those of expired entries stay until the index is built again.
    bloom_filter: u64,
}

#[derive(Default)]
pub struct IdIndex {
    buckets: Vec<Bucket>,
    /// How many entries it has taken, including those that have expired since.
    added: usize,
}

impl IdIndex {
    /// An empty index that `entries` will fill by half. The oldest of them has the number `first`.
    pub fn new(entries: usize, first: u64) -> Self {
        // An empty bucket names the entry before the first, which has expired.
        let empty = Bucket {
            newest: first as u32,
            bloom_filter: 0,
        };
        let count = 2 * entries / MAX_ENTRIES_PER_BUCKET;
        Self {
            buckets: vec![empty; count.max(MIN_BUCKETS)],
            added: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.added >= MAX_ENTRIES_PER_BUCKET * self.buckets.len()
    }

    pub fn is_too_large_for(&self, entries: usize) -> bool {
        self.buckets.len() > MIN_BUCKETS && entries < MIN_ENTRIES_PER_BUCKET * self.buckets.len()
    }

    /// Makes entry `number` its bucket's newest, and returns the distance to the one before.
    pub fn add(&mut self, hash: ShortHash, number: u64) -> u32 {
        self.added += 1;
        let place = self.place_of(hash);
        let bucket = &mut self.buckets[place];
        bucket.bloom_filter |= bloom_bits(hash);
        let own = (number as u32).wrapping_add(1);
        own.wrapping_sub(std::mem::replace(&mut bucket.newest, own))
    }

    /// The newest entry of the hash's bucket, unless none there can have the hash. `end` is the log's next number.
    pub fn newest_candidate(&self, hash: ShortHash, end: u64) -> Option<u64> {
        let bucket = self.buckets.get(self.place_of(hash))?;
        let bits = bloom_bits(hash);
        if bucket.bloom_filter & bits != bits {
            return None;
        }
        let entries_since = (end as u32).wrapping_sub(bucket.newest);
        end.checked_sub(u64::from(entries_since) + 1)
    }

    /// Brings the buckets of these hashes into the CPU's cache, and changes nothing.
    ///
    /// The other calls would wait for memory at each bucket. In this short loop, the CPU waits for many at once.
    pub fn prefetch(&self, hashes: impl Iterator<Item = ShortHash>) {
        for hash in hashes {
            std::hint::black_box(self.buckets.get(self.place_of(hash)).copied());
        }
    }

    /// Scales 32 bits of the hash down to the number of buckets, which is faster than a division.
    fn place_of(&self, hash: ShortHash) -> usize {
        ((u64::from(hash[0]) * self.buckets.len() as u64) >> 32) as usize
    }

    #[cfg(test)]
    pub fn allocated_bytes(&self) -> usize {
        size_of_val(&self.buckets[..])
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
