//! Notices a key that reaches two partitions.
//!
//! Each key's last partition is kept in a fixed table, where a newer key can displace it. So a split can be
//! missed among very many keys, but one that is reported is real.

use std::collections::VecDeque;

use super::{hot_keys::Shown, report::SplitKey};

const SLOTS: usize = 1 << 15;
const EXAMPLES: usize = 10;

#[derive(Default)]
pub struct Splits {
    pub last_seen: Vec<(u64, u32)>,
    pub count: u64,
    pub examples: VecDeque<SplitKey>,
}

impl Splits {
    pub fn see(&mut self, hash: u64, key: &[u8], partition: u32) {
        self.last_seen.resize(SLOTS, (0, 0));
        let (last_hash, last_partition) = std::mem::replace(
            &mut self.last_seen[hash as usize % SLOTS],
            (hash, partition),
        );
        if last_hash != hash || last_partition == partition {
            return;
        }
        self.count += 1;
        let key = Shown::new(key).text();
        if self.examples.iter().all(|example| example.key != key) {
            self.examples.truncate(EXAMPLES - 1);
            self.examples.push_front(SplitKey {
                key,
                partitions: [last_partition, partition],
            });
        }
    }
}
