//! A window's contents as the skew route shows them.

use std::cmp::Reverse;

use serde::Serialize;

use super::{
    HISTORY, Load, SLICE_SECONDS, SLICES, Window, add_at,
    diagnosis::{self, Diagnosis, Evidence},
    hot_keys::HotKeys,
};

const TOP: usize = 10;

/// What the topic's routing allows.
pub struct Shape<'a> {
    /// How many partitions to list.
    pub partitions: u32,
    /// The partitions that each rule and then the fallback can reach.
    pub reach_by_rule: Vec<Vec<u32>>,
    pub rule_names: &'a [String],
    /// A stored key as people read it.
    pub show_key: &'a dyn Fn(&[u8]) -> Vec<u8>,
}

#[derive(Serialize)]
pub struct Report {
    pub window_seconds: u64,
    pub events: u64,
    pub bytes: u64,
    pub skew_ratio: f64,
    pub byte_skew_ratio: f64,
    pub diagnosis: Diagnosis,
    pub partitions: Vec<PartitionLoad>,
    pub hot_keys: Vec<HotKey>,
    pub hot_keys_by_bytes: Vec<HotKey>,
    pub split_keys: SplitKeys,
    pub history: Vec<Moment>,
}

#[derive(Serialize)]
pub struct PartitionLoad {
    pub partition: u32,
    pub events: u64,
    pub bytes: u64,
    pub reachable: bool,
}

#[derive(Clone, Serialize)]
pub struct HotKey {
    pub key: String,
    pub partition: u32,
    /// The key has at least this share.
    pub share: f64,
    /// Its true share is at most this much higher.
    pub error: f64,
}

#[derive(Serialize)]
pub struct SplitKeys {
    pub events: u64,
    pub examples: Vec<SplitKey>,
}

#[derive(Clone, Serialize)]
pub struct SplitKey {
    pub key: String,
    pub partitions: [u32; 2],
}

#[derive(Serialize)]
pub struct Moment {
    pub seconds_ago: u64,
    pub events_per_second: f64,
    pub skew_ratio: f64,
}

/// The busiest load over the mean; 0 without any load.
pub fn ratio(loads: impl IntoIterator<Item = u64>) -> f64 {
    let (count, total, busiest) = loads
        .into_iter()
        .fold((0, 0, 0), |(count, total, most), load| {
            (count + 1, total + load, load.max(most))
        });
    share(busiest * count, total)
}

pub(super) fn share(part: u64, total: u64) -> f64 {
    if total == 0 {
        0.0
    } else {
        part as f64 / total as f64
    }
}

impl Window {
    pub fn report(&self, second: u64, shape: &Shape) -> Report {
        let mut loads = vec![Load::default(); shape.partitions as usize];
        let mut rules = Vec::new();
        let mut total = Load::default();
        for slice in self.live(second) {
            for (index, &load) in slice.partitions.iter().enumerate() {
                add_at(&mut loads, index, load);
            }
            for (index, &load) in slice.rules.iter().enumerate() {
                add_at(&mut rules, index, load);
            }
        }
        for &load in loads.iter() {
            total += load;
        }
        let reach: hashbrown::HashSet<_> = shape.reach_by_rule.iter().flatten().collect();
        let listed = |(partition, load): (u32, &Load)| PartitionLoad {
            partition,
            events: load.events,
            bytes: load.bytes,
            reachable: load.events > 0 || reach.contains(&partition),
        };
        let partitions: Vec<_> = (0..).zip(&loads).map(listed).collect();
        let reachable: Vec<_> = partitions
            .iter()
            .filter(|load| load.reachable)
            .map(|load| load.partition)
            .collect();

        let mut keys = HotKeys::merge(self.live(second).map(|slice| &slice.keys));
        let distinct_keys = self
            .live(second)
            .all(|slice| slice.keys.is_exact())
            .then_some(keys.len());
        let mut evidence = |unit, measure: fn(&Load) -> u64| {
            keys.sort_unstable_by_key(|(entry, _)| Reverse(measure(&entry.counted)));
            let hot = keys.iter().take(TOP).map(|(entry, name)| {
                let [share, error] = [entry.counted, entry.missed]
                    .map(|load| share(measure(&load), measure(&total)));
                HotKey {
                    key: name.text(shape.show_key),
                    partition: entry.partition,
                    share,
                    error,
                }
            });
            let shares = |load: &Load| share(measure(load), measure(&total));
            Evidence {
                unit,
                events: total.events,
                distinct_keys,
                ratio: ratio(
                    reachable
                        .iter()
                        .map(|&partition| measure(&loads[partition as usize])),
                ),
                partitions: reachable
                    .iter()
                    .map(|&partition| (partition, shares(&loads[partition as usize])))
                    .collect(),
                rules: rules.iter().map(shares).collect(),
                keys: hot.collect(),
            }
        };
        let by_events = evidence("events", |load| load.events);
        let by_bytes = evidence("bytes", |load| load.bytes);
        Report {
            window_seconds: SLICES as u64 * SLICE_SECONDS,
            events: total.events,
            bytes: total.bytes,
            skew_ratio: by_events.ratio,
            byte_skew_ratio: by_bytes.ratio,
            diagnosis: diagnosis::diagnose(&by_events, &by_bytes, shape),
            hot_keys: by_events.keys,
            hot_keys_by_bytes: by_bytes.keys,
            split_keys: SplitKeys {
                events: self.splits.count,
                examples: self.splits.examples.iter().cloned().collect(),
            },
            history: self.moments(second / SLICE_SECONDS, reachable.len() as u64),
            partitions,
        }
    }

    /// The slices that have ended, oldest first.
    fn moments(&self, now: u64, reachable: u64) -> Vec<Moment> {
        let known: Vec<_> = self
            .history
            .iter()
            .copied()
            .chain(self.slices.iter().map(|slice| slice.in_brief()))
            .collect();
        let moment = |number| {
            let past = known
                .iter()
                .find(|past| past.number == number && past.events > 0);
            let (events, busiest) = past.map_or((0, 0), |past| (past.events, past.busiest));
            Moment {
                seconds_ago: (now - number) * SLICE_SECONDS,
                events_per_second: share(events, SLICE_SECONDS),
                skew_ratio: share(busiest * reachable, events),
            }
        };
        (now.saturating_sub(HISTORY as u64)..now)
            .map(moment)
            .collect()
    }
}
