//! Counts a topic's events by tenant on one replica, in memory that does not grow with the number of tenants.
//!
//! Every count is a lower bound, so no tenant is ever taken for faster than it is.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::routing::TenantId;

/// A tenant that shares its slot with others is undercounted by their events, for one second.
const SLOTS: usize = 4096;
const MAX_WATCHED: usize = 256;
const MAX_REPORTED: usize = 32;
/// How many seconds of a tenant's past are judged.
const SECONDS: i64 = 30;

/// A tenant's events by epoch second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts(pub BTreeMap<i64, u64>);

impl Counts {
    pub fn add(&mut self, other: &Self) {
        for (&second, count) in &other.0 {
            *self.0.entry(second).or_default() += count;
        }
    }

    /// The most by which any stretch of the last `seconds` is over `rate`. One more second's worth is allowed, since a
    /// tenant that keeps to its rate may send all of it at once.
    pub fn excess(&self, rate: f64, now_second: i64, seconds: i64) -> f64 {
        let mut sum = 0.0;
        let mut most = f64::MIN;
        for (second, &count) in self.0.range(now_second - seconds + 1..=now_second).rev() {
            sum += count as f64;
            most = most.max(sum - rate * (now_second - second + 2) as f64);
        }
        most
    }

    /// Whether the tenant is over its rate, and still is in the last moments.
    pub fn is_flood(&self, rate: f64, now_second: i64) -> bool {
        self.was_over(rate, now_second, 2) && self.excess(rate, now_second, SECONDS) > 0.0
    }

    /// Whether any one of the last `seconds` has had more than `rate`.
    pub fn was_over(&self, rate: f64, now_second: i64, seconds: i64) -> bool {
        self.0
            .range(now_second - seconds + 1..)
            .any(|(_, &count)| count as f64 > rate)
    }
}

#[derive(Clone, Copy, Default)]
struct Slot {
    tag: u32,
    count: u32,
}

#[derive(Default)]
pub struct Meter {
    second: i64,
    /// Each slot holds the tenant that has had most of its events this second, with its lead.
    slots: Vec<Slot>,
    watched: HashMap<Vec<u8>, Counts>,
    /// A tenant is watched from this many events in a second on.
    watch_from: u32,
}

impl Meter {
    /// `share` is the rate from which one replica's part could matter to the fleet's sum.
    pub fn set_share(&mut self, share: f64) {
        self.watch_from = (share as u32).max(1);
    }

    pub fn begin(&mut self, second: i64) {
        if self.second != second || self.slots.is_empty() {
            self.second = second;
            self.slots.clear();
            self.slots.resize(SLOTS, Slot::default());
            self.watched.retain(|_, counts| {
                counts
                    .0
                    .retain(|&counted, _| (second - SECONDS..=second).contains(&counted));
                !counts.0.is_empty()
            });
        }
    }

    /// Gives the tenant's counts if it is watched.
    pub fn count(&mut self, tenant: &[u8], events: u32) -> Option<&Counts> {
        // With the second as the seed, no two tenants share a slot for long.
        let hash = xxh3_64_with_seed(tenant, self.second as u64);
        let slot = &mut self.slots[hash as usize % SLOTS];
        let tag = (hash >> 32) as u32;
        if slot.tag != tag && slot.count >= events {
            slot.count -= events;
            return None;
        }
        slot.count = if slot.tag == tag {
            slot.count.saturating_add(events)
        } else {
            events - slot.count
        };
        slot.tag = tag;
        let count = u64::from(slot.count);
        if slot.count < self.watch_from {
            return None;
        }
        if self.watched.len() >= MAX_WATCHED
            && !self.watched.contains_key(tenant)
            && !self.make_room(count)
        {
            return None;
        }
        let counts = self.watched.entry_ref(tenant).or_default();
        let known = counts.0.entry(self.second).or_default();
        *known = count.max(*known);
        Some(counts)
    }

    /// Looking for the slowest tenant takes a while, so only one that is far above the threshold does it.
    fn make_room(&mut self, count: u64) -> bool {
        if count < 4 * u64::from(self.watch_from) {
            return false;
        }
        let peak = |counts: &Counts| {
            counts
                .0
                .range(self.second - 1..)
                .map(|(_, &count)| count)
                .max()
        };
        let slowest = self
            .watched
            .iter()
            .min_by_key(|(name, counts)| (peak(counts), *name));
        let slower = slowest
            .filter(|(_, counts)| peak(counts) < Some(count))
            .map(|(name, _)| name.clone());
        slower.is_some_and(|name| self.watched.remove(&name).is_some())
    }

    /// The tenants that the other replicas should hear of.
    pub fn report(&self, now_second: i64) -> BTreeMap<TenantId, Counts> {
        let excess = |counts: &Counts| counts.excess(self.watch_from.into(), now_second, SECONDS);
        let mut report = Vec::from_iter(
            self.watched
                .iter()
                .filter(|(_, counts)| excess(counts) > 0.0),
        );
        report.sort_by(|one, other| {
            excess(other.1)
                .total_cmp(&excess(one.1))
                .then(one.0.cmp(other.0))
        });
        let fastest = report.into_iter().take(MAX_REPORTED);
        fastest
            .map(|(name, counts)| (TenantId::of(name), counts.clone()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_found_among_many_tenants_and_nobody_else_is() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut meter = Meter::default();
        meter.set_share(25.0);
        for second in 0..5 {
            meter.begin(second);
            meter.count(b"steady", 100);
            for _ in 0..50_000 {
                let tenant = if rng.u32(..100) == 0 {
                    0
                } else {
                    rng.u32(1..1_000_000)
                };
                meter.count(&tenant.to_be_bytes(), 1);
            }
        }
        let mut floods = meter.report(4);
        floods.retain(|_, counts| counts.is_flood(100.0, 4));
        assert_eq!(Vec::from_iter(floods.into_keys()), [TenantId::of(&[0; 4])]);
        assert!(meter.watched.len() <= MAX_WATCHED);
    }
}
