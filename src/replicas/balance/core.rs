//! Whether a balanced topic's load calls for a round, and which slices it moves.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    config::SliceTable,
    text::counted,
    topics::{
        SliceLoads,
        skew::{
            Load,
            planner::{Goal, Item, Planner, Weight},
        },
    },
};

/// Replicas report their loads for periods of this length, counted from the epoch.
pub const PERIOD_MS: i64 = 5000;
/// A partition must have been too busy in each of so many parts of the time that is judged, so that no burst counts.
const PARTS: i64 = 4;
/// In periods. The longer gives a slow topic enough events to tell skew from chance.
const PART_LENGTHS: [i64; 2] = [1, 3];
/// Chance exceeds this many standard deviations about once in a million looks at a partition.
const DEVIATIONS: f64 = 4.75;
const EVENTS_TO_JUDGE: u64 = 50;
const MOST_SLICES_PERCENT: usize = 9;
const LEAST_GAIN: f64 = 0.001;

/// The sums of all replicas' reports, for the last periods.
#[derive(Default)]
pub struct SliceHistory {
    shape: (u32, usize),
    periods: BTreeMap<i64, Vec<Load>>,
}

impl SliceHistory {
    pub fn add(&mut self, period: i64, report: &SliceLoads) {
        if std::mem::replace(&mut self.shape, report.shape) != report.shape {
            self.periods.clear();
        }
        let loads = self
            .periods
            .entry(period)
            .or_insert_with(|| vec![Load::default(); report.shape.1.min(1 << 16)]);
        for &(slice, events, bytes) in &report.loads {
            if let Some(load) = loads.get_mut(slice as usize) {
                *load += Load { events, bytes };
            }
        }
        self.periods
            .retain(|&known, _| (known - period).abs() <= PARTS * PART_LENGTHS[1]);
    }

    /// Each part's load by slice, the latest first. `None` unless each has had events.
    fn parts(&self, last_period: i64, length: i64) -> Option<Vec<Vec<Load>>> {
        let part = |number| {
            let end = last_period - number * length;
            let mut periods = self
                .periods
                .range(end - length + 1..=end)
                .map(|(_, loads)| loads);
            let mut sums = periods.next()?.clone();
            for (slice, &load) in periods.flat_map(|loads| loads.iter().enumerate()) {
                sums[slice] += load;
            }
            Some(sums)
        };
        (0..PARTS).map(part).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Round {
    pub table: SliceTable,
    /// What moves, and why.
    pub account: String,
}

pub struct Balancer<'a> {
    pub table: &'a SliceTable,
    pub partitions: u32,
    pub tolerance: f64,
    /// The slices that have moved lately. They stay, so that nothing can swing back and forth.
    pub resting: &'a BTreeSet<usize>,
}

impl Balancer<'_> {
    pub fn plan(&self, history: &SliceHistory, last_period: i64) -> Option<Round> {
        if history.shape != (self.table.base, self.table.homes.len()) {
            return None;
        }
        PART_LENGTHS.into_iter().find_map(|length| {
            let parts = history.parts(last_period, length)?;
            let steady = Vec::from_iter(
                (0..self.table.homes.len())
                    .map(|slice| without_burst(parts.iter().map(|part| part[slice]))),
            );
            self.plan_from(&steady, &parts)
        })
    }

    /// For a load by slice that is taken not to change.
    pub fn plan_for_steady(&self, loads: &[Load]) -> Option<Round> {
        self.plan_from(loads, &[])
    }

    fn planner(&self, loads: &[Load]) -> Planner {
        let total = sum(loads.iter().copied());
        let mut by_partition = vec![Load::default(); self.partitions as usize];
        let mut items = Vec::new();
        for (slice, (&home, &load)) in self.table.homes.iter().zip(loads).enumerate() {
            by_partition[home as usize] += load;
            items.push(Item {
                partition: home as usize,
                weight: Weight::of(load, total),
                may_move: !self.resting.contains(&slice),
            });
        }
        let loads = by_partition
            .into_iter()
            .map(|load| Weight::of(load, total))
            .collect();
        Planner {
            loads,
            items,
            isolated: Vec::new(),
        }
    }

    fn plan_from(&self, steady: &[Load], parts: &[Vec<Load>]) -> Option<Round> {
        let events = sum(steady.iter().copied()).events;
        if events < EVENTS_TO_JUDGE * u64::from(self.partitions) {
            return None;
        }
        let mut planner = self.planner(steady);
        let (floor, peak) = (planner.floor(), planner.peak());
        let by_part = Vec::from_iter(parts.iter().map(|part| self.planner(part)));
        // Events that come in batches, or differ much in size, vary by more than their number suggests.
        let is_too_busy = |&partition: &usize| {
            let excess = |planner: &Planner| planner.cost(partition) - floor;
            let spread = by_part
                .iter()
                .map(|part| (excess(part) - excess(&planner)).powi(2))
                .sum::<f64>()
                / (PARTS * (PARTS - 1)) as f64;
            let chance = DEVIATIONS * (floor / events as f64).sqrt().max(spread.sqrt() / 2.0);
            let least = (self.tolerance - 1.0) * floor;
            excess(&planner) > least.max(chance)
                && by_part.iter().all(|part| excess(part) > least / 2.0)
        };
        let has_too_busy = planner.shared().any(|partition| is_too_busy(&partition));
        let to_fill = self.nearly_unused(&planner);
        if !has_too_busy && to_fill.is_empty() {
            return None;
        }
        let why = match planner.busiest().filter(|_| has_too_busy) {
            Some(busiest) => format!(
                "partition {busiest} has had {:.2} times the least that the busiest can have",
                peak / floor
            ),
            None => format!("partitions {to_fill:?} are nearly unused"),
        };
        // Aiming below the tolerance keeps the next round away.
        let ratio = if has_too_busy {
            1.0 + (self.tolerance - 1.0) / 2.0
        } else {
            f64::INFINITY
        };
        let most_moves = self.table.homes.len() * MOST_SLICES_PERCENT / 100;
        let moves = planner.even_out(&Goal {
            ratio,
            least_gain: LEAST_GAIN,
            most_moves,
            to_fill,
        });
        let homes = Vec::from_iter(planner.items.iter().map(|item| item.partition as u32));
        let (from, to): (BTreeSet<u32>, BTreeSet<u32>) = self
            .table
            .homes
            .iter()
            .zip(&homes)
            .filter(|(old, new)| old != new)
            .map(|(&old, &new)| (old, new))
            .unzip();
        let account = format!(
            "{why}; moving {} of {} from partitions {:?} to {:?} leaves the busiest at {:.2}",
            counted(moves as u64, "slice"),
            homes.len(),
            Vec::from_iter(from),
            Vec::from_iter(to),
            planner.peak() / floor
        );
        (moves > 0).then_some(Round {
            table: SliceTable {
                base: self.table.base,
                homes,
            },
            account,
        })
    }

    /// Partitions that are new, or whose hot key has cooled since its neighbours left.
    fn nearly_unused(&self, planner: &Planner) -> Vec<usize> {
        let mut slices = vec![0; self.partitions as usize];
        for &home in &self.table.homes {
            slices[home as usize] += 1;
        }
        let few = self.table.homes.len() / self.partitions as usize / 4;
        let typical = planner.median().max(planner.mean() / 2.0);
        planner
            .shared()
            .filter(|&partition| slices[partition] < few && planner.cost(partition) < typical / 2.0)
            .collect()
    }
}

fn sum(loads: impl Iterator<Item = Load>) -> Load {
    let mut total = Load::default();
    for load in loads {
        total += load;
    }
    total
}

/// One slice's load over the parts. Its highest counts for at most three times the next, with room for chance.
fn without_burst(parts: impl Iterator<Item = Load>) -> Load {
    let mut parts = Vec::from_iter(parts);
    parts.sort_by_key(|load| std::cmp::Reverse(load.events));
    if parts[0].events > 3 * parts[1].events + 10 {
        parts[0] = parts[1];
    }
    sum(parts.into_iter())
}

#[cfg(test)]
mod tests;
