//! A window's contents as the skew route shows them.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use super::{
    HISTORY, Load, SLICE_SECONDS, SLICES, Summary, Window,
    diagnosis::{self, Diagnosis, Evidence},
    remedy::{KeyToMove, PresentRouting, Remedy, remedy},
    summary::KeyLoad,
};

use crate::{config::Policy, routing::Router};

const TOP: usize = 10;
/// From this share of a partition's events, a key has it to itself.
const ISOLATED_SHARE: f64 = 0.95;
/// Balancing leaves a hot key a few neighbours.
const ISOLATED_SHARE_IF_BALANCED: f64 = 0.85;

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
    pub is_balanced: bool,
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
    /// How many partitions the remedy would use, if it gives a key one of its own.
    #[serde(skip)]
    pub partitions_with_remedy: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy_warning: Option<String>,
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

impl<'a> Shape<'a> {
    /// `actual` is the topic's partition count in Kafka.
    pub fn of(router: &'a Router, actual: u32, show_key: &'a dyn Fn(&[u8]) -> Vec<u8>) -> Self {
        Self {
            partitions: router.needed_partitions().max(actual),
            reach_by_rule: router.reach_by_rule(actual),
            rule_names: &router.rule_names,
            show_key,
            otherwise: router.fallback_partitions(),
            is_balanced: router.policy == Policy::Balanced,
            routing: PresentRouting::of(router),
        }
    }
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
            partitions_with_remedy: None,
            remedy_warning: None,
            lag_error: None,
        };
        if self
            .cleared_at
            .is_some_and(|at| second < at + SLICE_SECONDS)
        {
            report.diagnosis = Diagnosis {
                code: "too_little_traffic",
                detail: "The routing has only just changed.".into(),
                advice: "",
            };
        }
        if shape.is_balanced && !report.diagnosis.advice.is_empty() {
            report.diagnosis.advice =
                "The topic balances itself, as far as its hottest key allows.";
        }
        if let Some(remedy) = find_remedy(&report, &summary, shape) {
            report.partitions_with_remedy =
                (remedy.isolated_keys > 0).then_some(remedy.events.len());
            report.remedy = Some(remedy.yaml);
        }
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
            // A change of the routing cuts a slice in two.
            let parts = known.iter().filter(|past| past.number == number);
            let (events, busiest) = parts.fold((0, 0), |(events, busiest), past| {
                (events + past.events, busiest + past.busiest)
            });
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

fn find_remedy(report: &Report, summary: &Summary, shape: &Shape) -> Option<Remedy> {
    let routing = shape.routing.as_ref().filter(|_| {
        matches!(
            report.diagnosis.code,
            "hot_key" | "colliding_keys" | "too_few_keys"
        )
    })?;
    let reachable = report.partitions.iter().filter(|listed| listed.reachable);
    let loads = reachable
        .clone()
        .map(|listed| {
            (
                listed.partition,
                summary.partitions[listed.partition as usize],
            )
        })
        .collect();
    let isolated = Vec::from_iter(
        reachable
            .filter(|listed| listed.isolated)
            .map(|listed| listed.partition),
    );
    // A key that is cut short, or is no text, cannot be written into a rule.
    let exact = summary
        .keys
        .iter()
        .filter(|key| !key.key.ends_with('…') && !key.key.contains("\\x"));
    let keys = Vec::from_iter(exact.map(|key| KeyToMove {
        text: &key.key,
        partition: key.partition,
        load: key.counted,
    }));
    remedy(routing, &loads, &isolated, &keys)
}

fn list_partitions(summary: &Summary, shape: &Shape) -> Vec<PartitionLoad> {
    let reach: hashbrown::HashSet<_> = shape.reach_by_rule.iter().flatten().collect();
    let mut partitions = Vec::new();
    for (partition, load) in (0..).zip(&summary.partitions) {
        // A hot key can make the others of a hashed partition look like nothing, so a rule must have set it apart.
        let is_set_apart = shape.is_balanced
            || (!shape.rule_names.is_empty()
                && !shape.otherwise.unwrap_or_default().contains(&partition));
        let least = if shape.is_balanced {
            ISOLATED_SHARE_IF_BALANCED
        } else {
            ISOLATED_SHARE
        };
        let has_all = |key: &KeyLoad| {
            key.partition == partition && share(key.counted.events, load.events) >= least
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
