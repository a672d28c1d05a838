//! Notices a key that reaches two partitions.
//!
//! Each key's last partition is kept in a fixed table, where a newer key can displace it. So a split can be
//! missed among very many keys, but one that is reported is real.

use std::collections::VecDeque;

use super::{hot_keys::Shown, report::SplitKey};

const MAX_SLOTS: usize = 1 << 15;
const MIN_SLOTS: usize = 1 << 6;
const EXAMPLES: usize = 10;

pub struct Splits {
    slots: usize,
    pub last_seen: Vec<(u64, u32)>,
    pub count: u64,
    pub examples: VecDeque<SplitKey>,
}

impl Default for Splits {
    fn default() -> Self {
        Self::within(usize::MAX)
    }
}

impl Splits {
    pub fn within(bytes: usize) -> Self {
        let slots = 1
            << (bytes / size_of::<(u64, u32)>())
                .clamp(MIN_SLOTS, MAX_SLOTS)
                .ilog2();
        Self {
            slots,
            last_seen: Vec::new(),
            count: 0,
            examples: VecDeque::new(),
        }
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    pub fn clear(&mut self) {
        self.last_seen.clear();
        self.count = 0;
        self.examples.clear();
    }

    pub fn see(&mut self, hash: u64, key: &[u8], partition: u32) {
        self.last_seen.resize(self.slots, (0, 0));
        let (last_hash, last_partition) = std::mem::replace(
            &mut self.last_seen[hash as usize % self.slots],
            (hash, partition),
        );
        if last_hash != hash || last_partition == partition {
            return;
        }
        self.count += 1;
        let key = Shown::new(key).text(&<[u8]>::to_vec);
        if self.examples.iter().all(|example| example.key != key) {
            self.examples.truncate(EXAMPLES - 1);
            self.examples.push_front(SplitKey {
                key,
                partitions: [last_partition, partition],
            });
        }
    }
}
