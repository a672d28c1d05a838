//! A window's contents as the skew route shows them.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use super::{
    HISTORY, Load, SLICE_SECONDS, SLICES, Summary, Window,
    diagnosis::{self, Diagnosis, Evidence},
    remedy::{PresentRouting, remedy},
    summary::KeyLoad,
};

const TOP: usize = 10;
/// From this share of a partition's events, a key has it to itself.
const ISOLATED_SHARE: f64 = 0.95;

/// What the topic's routing allows.
pub struct Shape<'a> {
    /// How many partitions to list.
    pub partitions: u32,
    /// The partitions that each rule and then the fallback can reach.
    pub reach_by_rule: Vec<Vec<u32>>,
    pub rule_names: &'a [String],
    /// A stored key as people read it.
    pub show_key: &'a dyn Fn(&[u8]) -> Vec<u8>,
    /// The partitions of the keys that no rule takes, in the order that they are hashed over.
    pub otherwise: Option<&'a [u32]>,
    /// `None` where rules cannot place keys.
    pub routing: Option<PresentRouting>,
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
    /// Always this replica's.
    pub history: Vec<Moment>,
    /// The busiest partition over the mean, among those that one key does not have to itself.
    pub shared_skew_ratio: f64,
    /// Settings for the topic that would help.
    pub remedy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag_error: Option<String>,
}

#[derive(Serialize)]
pub struct PartitionLoad {
    pub partition: u32,
    pub events: u64,
    pub bytes: u64,
    pub reachable: bool,
    /// Whether one key has it to itself.
    pub isolated: bool,
    /// By consumer group, in the fleet's report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag: Option<BTreeMap<String, u64>>,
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
    /// `others` are other replicas' summaries of the same topic.
    pub fn report(&self, second: u64, shape: &Shape, others: &[Summary]) -> Report {
        let mut summary = self.summary(second, shape.show_key);
        for other in others {
            summary.add(other);
        }
        let count = summary.partitions.len().max(shape.partitions as usize);
        summary.partitions.resize(count, Load::default());
        let partitions = list_partitions(&summary, shape);
        let total = summary.total();
        let by_events = evidence(&summary, &partitions, "events", |load| load.events);
        let by_bytes = evidence(&summary, &partitions, "bytes", |load| load.bytes);
        let reachable = partitions.iter().filter(|load| load.reachable);
        let mut report = Report {
            window_seconds: SLICES as u64 * SLICE_SECONDS,
            events: total.events,
            bytes: total.bytes,
            skew_ratio: ratio(reachable.clone().map(|load| load.events)),
            byte_skew_ratio: ratio(reachable.clone().map(|load| load.bytes)),
            shared_skew_ratio: by_events.ratio,
            diagnosis: diagnosis::diagnose(&by_events, &by_bytes, shape),
            hot_keys: by_events.keys,
            hot_keys_by_bytes: by_bytes.keys,
            split_keys: SplitKeys {
                events: self.splits.count,
                examples: self.splits.examples.iter().cloned().collect(),
            },
            history: self.moments(second / SLICE_SECONDS, reachable.count() as u64),
            partitions,
            remedy: None,
            lag_error: None,
        };
        report.remedy = remedy(&report, shape);
        report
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

fn list_partitions(summary: &Summary, shape: &Shape) -> Vec<PartitionLoad> {
    let reach: hashbrown::HashSet<_> = shape.reach_by_rule.iter().flatten().collect();
    let mut partitions = Vec::new();
    for (partition, load) in (0..).zip(&summary.partitions) {
        // A hot key can make the others of a hashed partition look like nothing, so a rule must have set it apart.
        let is_set_apart = !shape.rule_names.is_empty()
            && !shape.otherwise.unwrap_or_default().contains(&partition);
        let has_all = |key: &KeyLoad| {
            key.partition == partition && share(key.counted.events, load.events) >= ISOLATED_SHARE
        };
        partitions.push(PartitionLoad {
            partition,
            events: load.events,
            bytes: load.bytes,
            reachable: load.events > 0 || reach.contains(&partition),
            isolated: is_set_apart && summary.keys.iter().any(has_all),
            lag: None,
        });
    }
    partitions
}

/// No routing can do more for a key than give it a partition, so such a one is left out of the ratio.
fn evidence(
    summary: &Summary,
    partitions: &[PartitionLoad],
    unit: &'static str,
    measure: fn(&Load) -> u64,
) -> Evidence {
    let total = summary.total();
    let share_of = |load: &Load| share(measure(load), measure(&total));
    let mut keys: Vec<_> = summary.keys.iter().collect();
    keys.sort_unstable_by_key(|key| Reverse(measure(&key.counted)));
    let hot_key = |key: &KeyLoad| HotKey {
        key: key.key.clone(),
        partition: key.partition,
        share: share_of(&key.counted),
        error: share_of(&key.missed),
    };
    let shared = partitions
        .iter()
        .zip(&summary.partitions)
        .filter(|(listed, _)| listed.reachable && !listed.isolated);
    Evidence {
        unit,
        events: shared.clone().map(|(_, load)| load.events).sum(),
        distinct_keys: summary.distinct_keys,
        ratio: ratio(shared.clone().map(|(_, load)| measure(load))),
        partitions: shared
            .map(|(listed, load)| (listed.partition, share_of(load)))
            .collect(),
        isolated: partitions
            .iter()
            .filter(|listed| listed.isolated)
            .map(|listed| listed.partition)
            .collect(),
        rules: summary.rules.iter().map(share_of).collect(),
        keys: keys.into_iter().take(TOP).map(hot_key).collect(),
    }
}
