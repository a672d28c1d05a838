//! A window's last minute in brief, which replicas can exchange and add up.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use super::{Load, Window, add_at, hot_keys::HotKeys};

/// How many keys are listed by each of the two measures.
const LISTED_KEYS: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub(super) partitions: Vec<Load>,
    pub(super) rules: Vec<Load>,
    pub(super) keys: Vec<KeyLoad>,
    /// The most that a key which is not listed can have had.
    unlisted: Load,
    /// Known only while the keys are few.
    pub(super) distinct_keys: Option<usize>,
    /// The fingerprint that it was counted under. Version 0.1 leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routing: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyLoad {
    pub key: String,
    pub partition: u32,
    pub(super) counted: Load,
    /// The most that it can have had while it was not counted.
    pub(super) missed: Load,
}

fn add_all(sums: &mut Vec<Load>, loads: &[Load]) {
    for (index, &load) in loads.iter().enumerate() {
        add_at(sums, index, load);
    }
}

impl Window {
    pub fn summary(&self, second: u64, show_key: &dyn Fn(&[u8]) -> Vec<u8>) -> Summary {
        let mut summary = Summary::default();
        for slice in self.live(second) {
            add_all(&mut summary.partitions, &slice.partitions);
            add_all(&mut summary.rules, &slice.rules);
            summary.unlisted += slice.keys.floor();
        }
        let mut keys = HotKeys::merge(self.live(second).map(|slice| &slice.keys));
        summary.distinct_keys = self
            .live(second)
            .all(|slice| slice.keys.is_exact())
            .then_some(keys.len());
        let measures: [fn(&Load) -> u64; 2] = [|load| load.events, |load| load.bytes];
        for measure in measures {
            keys.sort_unstable_by_key(|(entry, _)| Reverse(measure(&entry.counted)));
            for (entry, name) in keys.drain(..keys.len().min(LISTED_KEYS)) {
                summary.keys.push(KeyLoad {
                    key: name.text(show_key),
                    partition: entry.partition,
                    counted: entry.counted,
                    missed: entry.missed,
                });
            }
        }
        for (entry, _) in keys {
            summary.leave_unlisted(entry.counted, entry.missed);
        }
        summary
    }
}

impl Summary {
    pub(super) fn total(&self) -> Load {
        let mut total = Load::default();
        for &load in &self.partitions {
            total += load;
        }
        total
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    pub fn key_names(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().map(|key| key.key.as_str())
    }

    /// A key that gets no name counts among those that are not listed.
    pub fn rename_keys(&mut self, rename: impl Fn(&str) -> Option<String>) {
        for mut key in std::mem::take(&mut self.keys) {
            match rename(&key.key) {
                Some(name) => {
                    key.key = name;
                    self.keys.push(key);
                }
                None => self.leave_unlisted(key.counted, key.missed),
            }
        }
    }

    fn leave_unlisted(&mut self, counted: Load, missed: Load) {
        self.unlisted.events = self.unlisted.events.max(counted.events + missed.events);
        self.unlisted.bytes = self.unlisted.bytes.max(counted.bytes + missed.bytes);
    }

    /// Adds another replica's. Replicas see much the same keys, so the larger number of keys stands for both.
    pub fn add(&mut self, other: &Self) {
        add_all(&mut self.partitions, &other.partitions);
        add_all(&mut self.rules, &other.rules);
        let mut others: BTreeMap<_, _> = other.keys.iter().map(|key| (&key.key, key)).collect();
        for key in &mut self.keys {
            match others.remove(&key.key) {
                Some(same) => {
                    key.counted += same.counted;
                    key.missed += same.missed;
                }
                None => key.missed += other.unlisted,
            }
        }
        for mut key in others.into_values().cloned() {
            key.missed += self.unlisted;
            self.keys.push(key);
        }
        self.unlisted += other.unlisted;
        self.distinct_keys = self
            .distinct_keys
            .zip(other.distinct_keys)
            .map(|(own, other)| own.max(other));
    }
}
