//! A topic's routing in force, and how far a move away from it has come.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Not,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{OverflowState, Turn};
use crate::model::Queue;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

/// How many routings of the past stay in the fleet topic for `keyway find`.
const EARLIER_ROUTINGS: usize = 4;

/// Names a routing whose settings are in the fleet topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutingRef {
    pub fingerprint: String,
    /// Covers only how keys are made. Keys can move live only between routings that agree in this.
    pub key_fingerprint: String,
    /// Covers `delivery`, `id`, `order_by` and `window`. Version 0.1 does not write it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delivery: Option<String>,
    /// The version and the writer of the decision that it was stored for.
    pub version: u64,
    pub writer: String,
    pub parts: u32,
    /// Set where it has a table of slices, to the fingerprint of the file's balanced routing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub balances: Option<String>,
    /// Set where a round of balancing has made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub round: Option<RoundNote>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundNote {
    /// When it was planned, in RFC 3339.
    pub at: String,
    /// What moves, and why.
    pub account: String,
}

/// Each decision holds the whole state, so that compaction may remove all earlier ones.
///
/// A replica drops the fields that it does not know when it writes the next decision. So a new field may make a move
/// safer or cheaper, but the move must be right without it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    /// Of the decisions with one version, the first in the log counts.
    pub version: u64,
    pub routing: RoutingRef,
    #[serde(rename = "move")]
    pub moving: Option<Move>,
    /// For each partition that keys have left, the offset before which their ids and positions lie.
    pub left_at: BTreeMap<u32, i64>,
    /// For each of those partitions, the epoch second in which keys last left it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub left_when: BTreeMap<u32, i64>,
    /// The life of the topic that the offsets belong to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic_id: Option<String>,
    /// The routings that were in force before, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<RoutingRef>,
    /// Set while keys are deferred, or have left a queue within the window. Such a decision is written in version 2 of
    /// the format, so that no replica can drop it unread.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overflow: Option<OverflowState>,
    /// For each queue that is no longer in use, the offset before which its records may be deleted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub spent: BTreeMap<Queue, i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub to: RoutingRef,
    /// Of the partitions that keys can leave, those whose keys have not switched yet, and those whose keys have.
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
    /// Set just before a hold, while replicas do all that they can with nobody waiting.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_preparing: bool,
    /// Set where the topic takes no events until the move has settled, so that anything about it may change.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_paused: bool,
    /// Set where keys switch to or from a queue, and no group is waited for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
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

/// The end offsets of the pending partitions.
#[derive(Clone, Debug, PartialEq)]
pub struct Cuts {
    /// That of the decision under which they were read.
    pub version: u64,
    pub offsets: BTreeMap<u32, i64>,
    pub topic_id: Option<String>,
}

impl Move {
    /// Tells one move of a topic from another.
    pub fn id(&self) -> u64 {
        self.turn.map_or(self.to.version, |turn| turn.id)
    }

    pub fn sources(&self) -> BTreeSet<u32> {
        &self.pending | &self.switched
    }

    /// How long to wait before the next hold. Every hold delays the moving keys, so those that achieve nothing become rare.
    pub fn pause(&self) -> Duration {
        if self.attempt == 0 {
            return Duration::ZERO;
        }
        (FIRST_PAUSE * (1 << self.fruitless_attempts.min(16))).min(LONGEST_PAUSE)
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
    /// Puts a routing in force with no move: the topic's first, or one that nothing is known to come before.
    pub fn adopt(routing: RoutingRef, previous: Option<&Self>) -> Self {
        Self {
            version: routing.version,
            routing,
            moving: None,
            left_at: BTreeMap::new(),
            left_when: BTreeMap::new(),
            topic_id: None,
            overflow: None,
            spent: BTreeMap::new(),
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

    pub(super) fn next(&self, moving: Option<Move>) -> Self {
        Self {
            version: self.version + 1,
            moving,
            ..self.clone()
        }
    }

    pub fn begin(&self, to: RoutingRef, sources: BTreeSet<u32>, is_paused: bool) -> Self {
        self.next(Some(Move {
            to,
            pending: sources,
            switched: BTreeSet::new(),
            stage: Stage::Released,
            stage_version: self.version + 1,
            attempt: 0,
            fruitless_attempts: 0,
            last_lag: None,
            is_preparing: false,
            is_paused,
            turn: None,
        }))
    }

    /// The routing in force stays, and any move is called off.
    pub fn stay(&self) -> Self {
        self.next(None)
    }

    /// Whether the topic takes no events until the move has settled.
    pub fn is_paused(&self) -> bool {
        self.moving.as_ref().is_some_and(|moving| {
            moving.is_paused || moving.to.key_fingerprint != self.routing.key_fingerprint
        })
    }

    /// The partitions that keys have left since this epoch second, each with the offset before which they did.
    pub fn left_since(&self, second: i64) -> BTreeMap<u32, i64> {
        let mut left_at = self.left_at.clone();
        left_at.retain(|partition, _| {
            self.left_when
                .get(partition)
                .is_none_or(|&when| when >= second)
        });
        left_at
    }

    pub fn forget_left_before(&self, second: i64) -> Self {
        let mut next = self.next(self.moving.clone());
        next.left_at = self.left_since(second);
        next.left_when.retain(|_, when| *when >= second);
        for (number, &offset) in self
            .left_at
            .iter()
            .filter(|(number, _)| !next.left_at.contains_key(number))
        {
            // The copier of a queue that is in use again deletes these records with its own.
            let unused =
                Queue::from_number(*number).filter(|&queue| self.deferral(queue).is_none());
            next.spent.extend(unused.map(|queue| (queue, offset)));
        }
        next.drop_idle_overflow();
        next
    }

    pub fn prepare(&self) -> Self {
        let mut next = self.enter(Stage::Released);
        if let Some(moving) = &mut next.moving {
            moving.is_preparing = true;
        }
        next
    }

    pub fn cut(&self, cuts: &Cuts) -> Self {
        let mut next = self.enter(Stage::Cut(cuts.offsets.clone()));
        if self.topic_id.is_some() && self.topic_id != cuts.topic_id {
            next.left_at.clear();
            next.left_when.clear();
        }
        next.topic_id = cuts.topic_id.clone();
        next
    }

    pub fn enter(&self, stage: Stage) -> Self {
        let mut next = self.next(self.moving.clone());
        if let Some(moving) = &mut next.moving {
            moving.attempt += u32::from(stage == Stage::Holding);
            moving.stage = stage;
            moving.is_preparing = false;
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
    pub fn switch(&self, read_to_cut: &[u32], now_second: i64) -> Self {
        let mut next = self.next(self.moving.clone());
        let Some(moving) = &mut next.moving else {
            return next;
        };
        for partition in read_to_cut {
            if let Some(&cut) = moving.cuts().and_then(|cuts| cuts.get(partition)) {
                next.left_at.insert(*partition, cut);
                next.left_when.insert(*partition, now_second);
                moving.pending.remove(partition);
                moving.switched.insert(*partition);
            }
        }
        if moving.pending.is_empty() {
            next.routing = moving.to.clone();
            next.moving = None;
            if next.routing != self.routing {
                next.earlier = self.earlier_with([&self.routing]);
            }
            if let Some(overflow) = &mut next.overflow {
                overflow.placing = self.moving.as_ref().map_or(0, Move::id);
            }
        }
        next
    }

    /// Every stored routing that a replica needs to follow this decision.
    pub fn routings(&self) -> impl Iterator<Item = &RoutingRef> {
        let deferred = self.deferred_move().map(|(_, to, _)| to);
        std::iter::once(&self.routing).chain(self.held_move().map(|moving| &moving.to).or(deferred))
    }

    /// Tells one way of placing keys from another: first the one in force, and then the one that a move leads to.
    pub fn placings(&self) -> impl Iterator<Item = u64> {
        let in_force = self
            .overflow
            .as_ref()
            .map_or(self.routing.version, |overflow| overflow.placing);
        std::iter::once(in_force).chain(self.moving.as_ref().map(Move::id))
    }
}
