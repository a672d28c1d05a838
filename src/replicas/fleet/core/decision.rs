//! A topic's routing in force, and how far a move away from it has come.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// How many routings of the past stay in the fleet topic for `keyway find`.
const EARLIER_ROUTINGS: usize = 4;

/// Names a routing whose settings are in the fleet topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutingRef {
    pub fingerprint: String,
    /// Covers only how keys are made. Keys can move live only between routings that agree in this.
    pub key_fingerprint: String,
    /// The version and the writer of the decision that it was stored for.
    pub version: u64,
    pub writer: String,
    pub parts: u32,
}

/// Each decision holds the whole state, so that compaction may remove all earlier ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    /// Of the decisions with one version, the first in the log counts.
    pub version: u64,
    pub routing: RoutingRef,
    #[serde(rename = "move")]
    pub moving: Option<Move>,
    /// For each partition that keys have left, the offset before which their ids and positions lie.
    pub left_at: BTreeMap<u32, i64>,
    /// The routings that were in force before, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<RoutingRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub to: RoutingRef,
    /// The old routing's partitions whose keys have not switched yet, and those whose keys have.
    pub pending: BTreeSet<u32>,
    pub switched: BTreeSet<u32>,
    pub stage: Stage,
    /// The version at which this stage began, which is what replicas confirm.
    pub stage_version: u64,
    /// How many holds have begun.
    pub attempt: u32,
    /// How many in a row have ended without less lag than the one before, and the lag at the end of the last.
    pub fruitless_attempts: u32,
    pub last_lag: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The pending partitions' keys flow as before.
    Released,
    /// Replicas keep back the events that would leave a pending partition, and finish those routed earlier.
    Holding,
    /// An owner may have confirmed the hold before another replica forwarded it an earlier event. So all confirm
    /// once more.
    Draining,
    /// Each pending partition's end offset. No event of a moving key lies at or after it.
    Cut(BTreeMap<u32, i64>),
}

/// What becomes of an event that the two routings place differently.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Old,
    Held,
    New,
}

impl Move {
    /// `source` is the event's partition under the old routing.
    pub fn place(&self, source: u32) -> Place {
        if self.switched.contains(&source) {
            Place::New
        } else if self.is_holding() {
            Place::Held
        } else {
            Place::Old
        }
    }

    pub fn is_holding(&self) -> bool {
        self.stage != Stage::Released
    }

    pub fn cuts(&self) -> Option<&BTreeMap<u32, i64>> {
        match &self.stage {
            Stage::Cut(cuts) => Some(cuts),
            _ => None,
        }
    }
}

impl Decision {
    /// Puts a routing in force at once: the topic's first, or a new one while all replicas are paused.
    pub fn adopt(routing: RoutingRef, previous: Option<&Self>) -> Self {
        Self {
            version: routing.version,
            routing,
            moving: None,
            left_at: BTreeMap::new(),
            earlier: previous
                .map(|previous| previous.earlier_with(previous.routings()))
                .unwrap_or_default(),
        }
    }

    fn earlier_with<'a>(
        &'a self,
        replaced: impl IntoIterator<Item = &'a RoutingRef>,
    ) -> Vec<RoutingRef> {
        let mut earlier: Vec<_> = self.earlier.iter().chain(replaced).cloned().collect();
        earlier.split_off(earlier.len().saturating_sub(EARLIER_ROUTINGS))
    }

    fn next(&self, moving: Option<Move>) -> Self {
        Self {
            version: self.version + 1,
            moving,
            ..self.clone()
        }
    }

    pub fn begin(&self, to: RoutingRef, sources: BTreeSet<u32>) -> Self {
        self.next(Some(Move {
            to,
            pending: sources,
            switched: BTreeSet::new(),
            stage: Stage::Released,
            stage_version: self.version + 1,
            attempt: 0,
            fruitless_attempts: 0,
            last_lag: None,
        }))
    }

    pub fn cancel(&self) -> Self {
        self.next(None)
    }

    pub fn enter(&self, stage: Stage) -> Self {
        let mut next = self.next(self.moving.clone());
        if let Some(moving) = &mut next.moving {
            moving.attempt += u32::from(stage == Stage::Holding);
            moving.stage = stage;
            moving.stage_version = next.version;
        }
        next
    }

    /// Gives the hold up. `lag` is what the groups still had to read, if that is known.
    pub fn release(&self, lag: Option<u64>) -> Self {
        let mut next = self.enter(Stage::Released);
        if let Some(moving) = &mut next.moving {
            let has_fallen = lag
                .zip(moving.last_lag)
                .is_some_and(|(now, before)| now < before);
            moving.fruitless_attempts = if has_fallen {
                0
            } else {
                moving.fruitless_attempts + 1
            };
            moving.last_lag = lag;
        }
        next
    }

    /// Lets the keys of partitions that every group has read to their cut go to their new places.
    pub fn switch(&self, read_to_cut: &[u32]) -> Self {
        let mut next = self.next(self.moving.clone());
        let Some(moving) = &mut next.moving else {
            return next;
        };
        for partition in read_to_cut {
            if let Some(&cut) = moving.cuts().and_then(|cuts| cuts.get(partition)) {
                next.left_at.insert(*partition, cut);
                moving.pending.remove(partition);
                moving.switched.insert(*partition);
            }
        }
        if moving.pending.is_empty() {
            next.routing = moving.to.clone();
            next.moving = None;
            next.earlier = self.earlier_with([&self.routing]);
        }
        next
    }

    /// Every stored routing that a replica needs to follow this decision.
    pub fn routings(&self) -> impl Iterator<Item = &RoutingRef> {
        std::iter::once(&self.routing).chain(self.moving.as_ref().map(|moving| &moving.to))
    }
}
