//! The table of a balanced topic, which cuts the hash space into slices that can move between partitions one by one.

use std::collections::BTreeSet;

use super::{Router, hash::place};
use crate::config::{Hash, Policy, SliceTable};

/// Each replica's load by slice must fit one record of the fleet topic.
pub const MAX_BALANCED_PARTITIONS: u32 = 256;
const SLICES_PER_PARTITION: u32 = 64;

impl SliceTable {
    /// It places every key as `policy: hash` does.
    pub fn first(partitions: u32) -> Self {
        Self {
            base: partitions,
            homes: (0..partitions * SLICES_PER_PARTITION)
                .map(|slice| slice % partitions)
                .collect(),
        }
    }

    pub fn slice_of(&self, hash: Hash, key: &[u8]) -> usize {
        let count = self.homes.len() as u32;
        (match hash {
            // It takes no remainder, so a second hash has to divide each of its partitions.
            Hash::Jump => {
                place(hash, key, self.base)
                    + self.base * place(Hash::Murmur2, key, count / self.base)
            }
            _ => place(hash, key, count),
        }) as usize
    }

    /// The table for another partition count. Only the slices of partitions that are dropped move.
    pub fn resized(&self, partitions: u32) -> Self {
        let mut homes = self.homes.clone();
        // Slice `s` becomes `s` and `s + count`, which moves no key.
        while 2 * homes.len() <= (partitions * SLICES_PER_PARTITION) as usize {
            homes.extend_from_within(..);
        }
        let mut counts = vec![0; partitions as usize];
        for &home in homes.iter().filter(|&&home| home < partitions) {
            counts[home as usize] += 1;
        }
        for home in homes.iter_mut().filter(|home| **home >= partitions) {
            *home = (0..partitions)
                .min_by_key(|&partition| counts[partition as usize])
                .unwrap_or(0);
            counts[*home as usize] += 1;
        }
        Self {
            base: self.base,
            homes,
        }
    }

    /// The partitions that lose a slice to `next`, if the two divide the hash space alike.
    fn left_for(&self, next: &Self) -> Option<BTreeSet<u32>> {
        let (one, other) = (&self.homes, &next.homes);
        let homes = one
            .iter()
            .cycle()
            .zip(other.iter().cycle())
            .take(one.len().max(other.len()));
        (self.base == next.base).then(|| {
            homes
                .filter(|(old, new)| old != new)
                .map(|(&old, _)| old)
                .collect()
        })
    }
}

impl Router {
    /// The table that places keys as this routing does, if there is one.
    fn as_table(&self) -> Option<SliceTable> {
        let count = self
            .partitions
            .filter(|&count| self.policy == Policy::Hash && count <= MAX_BALANCED_PARTITIONS);
        self.slices.clone().or(count.map(SliceTable::first))
    }

    /// For a balanced routing, the table that keeps the keys where `earlier` has them, as far as it can.
    pub fn table_after(&self, earlier: &Router) -> Option<SliceTable> {
        let count = self
            .partitions
            .filter(|_| self.slices.is_some() && self.hash == earlier.hash)?;
        Some(earlier.as_table()?.resized(count))
    }

    pub(super) fn slices_left_for(&self, next: &Router) -> Option<BTreeSet<u32>> {
        self.as_table()
            .filter(|_| self.hash == next.hash)?
            .left_for(&next.as_table()?)
    }

    /// `None` while it places keys as `policy: hash` would, and so has that fingerprint.
    pub(super) fn changed_table(&self) -> Option<&SliceTable> {
        self.slices.as_ref().filter(|&table| {
            self.partitions
                .is_none_or(|count| count != table.base || *table != SliceTable::first(count))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_starts_as_the_hash_and_only_dropped_partitions_lose_keys() {
        for hash in [Hash::Murmur2, Hash::Crc32, Hash::Fnv1a, Hash::Jump] {
            let first = SliceTable::first(6);
            let (grown, shrunk) = (first.resized(50), first.resized(4));
            assert_eq!(
                (
                    grown.homes.len(),
                    first.left_for(&grown),
                    first.left_for(&shrunk)
                ),
                (8 * 6 * 64, Some([].into()), Some([4, 5].into()))
            );
            for key in (0..2000).map(|number| format!("key-{number}")) {
                let [at_first, when_grown, when_shrunk] = [&first, &grown, &shrunk]
                    .map(|table| table.homes[table.slice_of(hash, key.as_bytes())]);
                assert_eq!([at_first, when_grown], [place(hash, key.as_bytes(), 6); 2]);
                assert!(when_shrunk < 4 && (at_first >= 4 || when_shrunk == at_first));
            }
        }
    }
}
