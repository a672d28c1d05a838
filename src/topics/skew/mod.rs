//! Load by partition and by key over the last minute, in fixed memory. Pure: the time is an argument.

mod diagnosis;
mod hot_keys;
pub mod planner;
mod remedy;
mod report;
mod splits;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use self::{hot_keys::HotKeys, splits::Splits};
pub use self::{
    remedy::{KeyToMove, PresentRouting, remedy},
    report::{Report, Shape, ratio},
    summary::Summary,
};
use crate::model::Via;

/// What the keys of all topics may take together. With many topics, each tracks fewer keys.
pub const MEMORY: usize = 32 << 20;
const SLICE_SECONDS: u64 = 10;
const SLICES: usize = 6;
/// Ten minutes of slices, for the status page.
const HISTORY: usize = 60;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub events: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.bytes += other.bytes;
    }
}

pub struct Sample<'a> {
    pub key: Option<&'a [u8]>,
    pub partition: u32,
    pub bytes: u32,
    pub via: Via,
}

#[derive(Default)]
struct Slice {
    /// Seconds since the start, in units of a slice.
    number: u64,
    partitions: Vec<Load>,
    rules: Vec<Load>,
    keys: HotKeys,
}

/// A slice that has ended, in brief.
#[derive(Clone, Copy)]
struct Past {
    number: u64,
    events: u64,
    busiest: u64,
}

#[derive(Default)]
pub struct Window {
    slices: [Slice; SLICES],
    history: VecDeque<Past>,
    splits: Splits,
    /// The second in which the routing last changed.
    cleared_at: Option<u64>,
}

impl Window {
    /// Tracks as many keys as fit. What has been counted is lost if that number changes.
    pub fn limit_memory(&mut self, bytes: usize) {
        let splits = Splits::within(bytes / 4);
        if splits.slots() != self.splits.slots() {
            self.splits = splits;
        }
        for slice in &mut self.slices {
            let keys = HotKeys::within(bytes * 3 / 4 / SLICES);
            if keys.capacity() != slice.keys.capacity() {
                *slice = Slice {
                    keys,
                    ..Slice::default()
                };
            }
        }
    }

    /// After a change of routing, the old loads would describe partitions that the keys have left.
    pub fn clear(&mut self, second: u64) {
        self.cleared_at = Some(second);
        for slice in &mut self.slices {
            self.history.push_back(slice.in_brief());
            slice.clear();
        }
        self.splits.clear();
    }

    /// Returns how many of the samples split a key, if `watch_splits` asks for that.
    pub fn record<'a>(
        &mut self,
        second: u64,
        watch_splits: bool,
        samples: impl Iterator<Item = Sample<'a>>,
    ) -> u64 {
        let number = second / SLICE_SECONDS;
        let slice = &mut self.slices[number as usize % SLICES];
        if slice.number < number {
            self.history.push_back(slice.in_brief());
            self.history
                .retain(|past| past.events > 0 && past.number + HISTORY as u64 >= number);
            slice.number = number;
            slice.clear();
        }
        let splits_before = self.splits.count;
        for Sample {
            key,
            partition,
            bytes,
            via,
        } in samples
        {
            let load = Load {
                events: 1,
                bytes: bytes.into(),
            };
            add_at(&mut slice.partitions, partition as usize, load);
            if let Via::Rule(rule) = via {
                add_at(&mut slice.rules, rule.into(), load);
            }
            if let Some(key) = key.filter(|_| via != Via::Broadcast) {
                let hash = xxhash_rust::xxh3::xxh3_64(key);
                slice.keys.add(hash, key, partition, load);
                if watch_splits {
                    self.splits.see(hash, key, partition);
                }
            }
        }
        self.splits.count - splits_before
    }

    /// The events of the last minute in the partition that has most.
    pub fn busiest_load(&self, second: u64) -> u64 {
        let mut totals = Vec::new();
        for slice in self.live(second) {
            for (partition, load) in slice.partitions.iter().enumerate() {
                add_at(&mut totals, partition, *load);
            }
        }
        totals.iter().map(|load| load.events).max().unwrap_or(0)
    }

    fn live(&self, second: u64) -> impl Iterator<Item = &Slice> + Clone {
        self.slices
            .iter()
            .filter(move |slice| slice.number + SLICES as u64 > second / SLICE_SECONDS)
    }
}

impl Slice {
    fn clear(&mut self) {
        self.partitions.clear();
        self.rules.clear();
        self.keys.clear();
    }

    fn in_brief(&self) -> Past {
        let events = self.partitions.iter().map(|load| load.events);
        Past {
            number: self.number,
            events: events.clone().sum(),
            busiest: events.max().unwrap_or(0),
        }
    }
}

#[inline]
fn add_at(loads: &mut Vec<Load>, index: usize, load: Load) {
    if loads.len() <= index {
        loads.resize(index + 1, Load::default());
    }
    loads[index] += load;
}
