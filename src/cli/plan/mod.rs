//! What a routing would do to a set of keys. Pure: the keys come from a file or from a topic.

mod census;
mod command;
mod group;
pub mod recognise;
mod render;
mod suggest;

use serde::Serialize;

pub use self::{
    census::Census,
    command::Command,
    render::{describe_producer, render},
};
use self::{recognise::Producer, suggest::Suggestion};
use crate::{topics::skew, write::pipeline::Pipeline};

const EXAMPLES: usize = 5;

/// One key's traffic, and where it goes.
pub struct KeyLoad {
    /// As it is stored today.
    pub key: Vec<u8>,
    /// For each partition that has the key today, its events there.
    pub before: Vec<(u32, u64)>,
    /// Of its keys and values, where they come from a topic.
    pub bytes: u64,
    /// The timestamp and partition of its newest record, where the keys come from a topic.
    pub newest: Option<(i64, u32)>,
    /// The key's bytes and partition under the new routing, where they can be known.
    pub after: Option<(Vec<u8>, u32)>,
}

#[derive(Serialize)]
pub struct Plan {
    pub topic: String,
    pub fingerprint: String,
    pub keys: u64,
    pub events: u64,
    pub moved_keys: u64,
    pub moved_key_share: f64,
    pub moved_traffic_share: f64,
    /// Keys that are on several partitions already.
    pub split_keys: u64,
    /// Keys that the new routing refuses, or whose partition depends on more than is known.
    pub unplaced_keys: u64,
    /// Records that have no key and give none.
    pub keyless_events: u64,
    pub hottest_key: Option<HottestKey>,
    pub examples: Vec<Move>,
    pub before: Spread,
    pub after: Spread,
    /// The partitions that keys leave.
    pub left_partitions: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old_producer: Option<Producer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag: Option<Vec<Lag>>,
    /// Partitions of the new routing that the group does not read yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unknown_to_group: Option<Vec<u32>>,
    /// How long the group needs for its lag, at the speed that it has just shown. It is left out if it has not committed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub move_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<Suggestion>,
}

#[derive(Serialize)]
pub struct HottestKey {
    pub key: String,
    pub share: f64,
}

#[derive(Serialize)]
pub struct Move {
    pub key: String,
    pub from: Vec<u32>,
    pub to: u32,
    pub events: u64,
}

#[derive(Serialize)]
pub struct Spread {
    pub skew_ratio: f64,
    /// By partition.
    pub events: Vec<u64>,
}

#[derive(Serialize)]
pub struct Lag {
    pub partition: u32,
    pub records: u64,
}

/// A key that is not text is shown in hex.
fn show_key(key: &[u8]) -> String {
    match str::from_utf8(key) {
        Ok(text) if !text.contains('\0') => text.to_owned(),
        _ => format!("0x{}", const_hex::encode(key)),
    }
}

impl KeyLoad {
    fn events(&self) -> u64 {
        self.before.iter().map(|(_, events)| events).sum()
    }

    /// A key that an earlier move has taken to its place stays, wherever its older records are.
    fn leaves(&self) -> impl Iterator<Item = u32> {
        let home = self.newest.map(|(_, partition)| partition);
        let to = self
            .after
            .as_ref()
            .map(|(_, partition)| *partition)
            .filter(|&to| Some(to) != home);
        self.before
            .iter()
            .map(|(partition, _)| *partition)
            .filter(move |&from| to.is_some_and(|to| to != from))
    }
}

impl Spread {
    fn new(loads: impl Iterator<Item = (u32, u64)>, reach: &[u32]) -> Self {
        let mut events = Vec::new();
        for (partition, load) in reach.iter().map(|&partition| (partition, 0)).chain(loads) {
            events.resize(events.len().max(partition as usize + 1), 0);
            events[partition as usize] += load;
        }
        let counted = (0..)
            .zip(&events)
            .filter(|(partition, load)| **load > 0 || reach.binary_search(partition).is_ok());
        Self {
            skew_ratio: skew::ratio(counted.map(|(_, load)| *load)),
            events,
        }
    }
}

impl Census {
    /// `reach_before` is what today's routing can reach, and `actual` the partition count in Kafka, or 0.
    pub fn plan(
        &self,
        topic: &str,
        pipeline: &Pipeline,
        reach_before: &[u32],
        actual: u32,
        suggest: bool,
    ) -> Plan {
        let mut moved: Vec<_> = self
            .keys
            .values()
            .filter(|key| key.leaves().next().is_some())
            .collect();
        moved.sort_by_key(|key| (std::cmp::Reverse(key.events()), &key.key));
        let keys = self.keys.len() as u64;
        let events = self.keys.values().map(KeyLoad::events).sum::<u64>();
        let example = |key: &&KeyLoad| {
            let from = key.before.iter().map(|(partition, _)| *partition).collect();
            Some(Move {
                key: show_key(&key.key),
                from,
                to: key.after.as_ref()?.1,
                events: key.events(),
            })
        };
        let after = self
            .keys
            .values()
            .filter_map(|key| Some((key.after.as_ref()?.1, key.events())));
        let left: std::collections::BTreeSet<_> =
            moved.iter().flat_map(|key| key.leaves()).collect();
        Plan {
            topic: topic.to_owned(),
            fingerprint: pipeline.fingerprint.clone(),
            keys,
            events,
            moved_keys: moved.len() as u64,
            moved_key_share: moved.len() as f64 / keys.max(1) as f64,
            moved_traffic_share: moved.iter().map(|key| key.events()).sum::<u64>() as f64
                / events.max(1) as f64,
            split_keys: self
                .keys
                .values()
                .filter(|key| key.before.len() > 1)
                .count() as u64,
            unplaced_keys: self.keys.values().filter(|key| key.after.is_none()).count() as u64,
            keyless_events: self.keyless,
            hottest_key: self
                .keys
                .values()
                .max_by_key(|key| (key.events(), &key.key))
                .map(|key| HottestKey {
                    key: show_key(&key.key),
                    share: key.events() as f64 / events.max(1) as f64,
                }),
            examples: moved.iter().take(EXAMPLES).filter_map(example).collect(),
            before: Spread::new(
                self.keys
                    .values()
                    .flat_map(|key| key.before.iter().copied()),
                reach_before,
            ),
            after: Spread::new(after, &pipeline.router.reach(actual)),
            left_partitions: left.into_iter().collect(),
            old_producer: self
                .is_from_topic
                .then(|| recognise::producer(self.keys.values(), actual))
                .flatten(),
            lag: None,
            unknown_to_group: None,
            move_seconds: None,
            warning: None,
            suggestion: suggest
                .then(|| suggest::suggest(self.keys.values(), &pipeline.router, actual)),
        }
    }
}
