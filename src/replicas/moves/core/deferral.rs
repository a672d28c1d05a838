//! The keys that wait in a topic's overflow topic, as a decision has them.
//!
//! A deferral is two moves, here called its turns: one switches its keys to a queue, and one switches them back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Decision, Move, RoutingRef};
use crate::{
    model::Queue,
    routing::{TenantId, TenantParts},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverflowState {
    pub topic: String,
    /// The life of that topic that the queues' offsets belong to.
    pub topic_id: Option<String>,
    pub deferrals: BTreeMap<Queue, Deferral>,
    /// The id of the last move that has settled.
    pub placing: u64,
    /// How many turns in a row have run out of time, and the epoch millisecond at which the last did.
    pub failed_turns: u32,
    pub failed_at: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deferral {
    /// The version of the decision that it first stood in. Its records have it in their header.
    pub id: u64,
    pub who: Who,
    pub phase: Phase,
    /// The epoch millisecond at which its keys switched to the queue, and the queue's end before that.
    pub since: i64,
    pub start: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Who {
    /// The keys that this routing takes from these partitions.
    Moving {
        to: RoutingRef,
        sources: BTreeSet<u32>,
    },
    Tenant {
        parts: TenantParts,
        id: TenantId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Its keys flow as before.
    Planned,
    /// Its keys go to the queue, while the groups read up to these cuts.
    Waiting(BTreeMap<u32, i64>),
    /// The target is decided, and never changes.
    Copying { target: CopyTo, ends: Ends },
}

/// For each partition of the topic, an offset before which none of the outstanding copies lies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ends {
    /// The life of the topic that they belong to.
    pub topic_id: Option<String>,
    pub offsets: BTreeMap<u32, i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyTo {
    Old,
    New,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    /// The version of the decision that began it.
    pub id: u64,
    pub queue: Queue,
    pub is_leaving: bool,
}

impl Decision {
    pub fn deferrals(&self) -> impl Iterator<Item = (Queue, &Deferral)> {
        let deferrals = self
            .overflow
            .iter()
            .flat_map(|overflow| &overflow.deferrals);
        deferrals.map(|(&queue, deferral)| (queue, deferral))
    }

    pub fn deferral(&self, queue: Queue) -> Option<&Deferral> {
        self.overflow.as_ref()?.deferrals.get(&queue)
    }

    pub fn turn(&self) -> Option<Turn> {
        self.moving.as_ref()?.turn
    }

    /// Whether any event may be waiting in the overflow topic.
    pub fn is_deferring(&self) -> bool {
        self.deferrals()
            .any(|(_, deferral)| deferral.phase != Phase::Planned)
    }

    /// The deferrals whose keys go to their queue, or do so from the end of the turn under way.
    pub fn queues_in_use(&self) -> impl Iterator<Item = (Queue, &Deferral)> {
        let turn = self.turn().map(|turn| turn.queue);
        self.deferrals().filter(move |(queue, deferral)| {
            deferral.phase != Phase::Planned || turn == Some(*queue)
        })
    }

    /// The move under way, unless it is only a deferral's turn.
    pub fn held_move(&self) -> Option<&Move> {
        self.moving.as_ref().filter(|moving| moving.turn.is_none())
    }

    /// The routing that keys are deferred for, or are planned to be.
    pub fn deferred_move(&self) -> Option<(&Deferral, &RoutingRef, &BTreeSet<u32>)> {
        let deferral = self.deferral(Queue::FOR_MOVES)?;
        match &deferral.who {
            Who::Moving { to, sources } => Some((deferral, to, sources)),
            Who::Tenant { .. } => None,
        }
    }

    /// One for a tenant, in an overflow topic with this many partitions.
    pub fn free_queue(&self, count: u32) -> Option<Queue> {
        Queue::all(count).find(|&queue| queue != Queue::FOR_MOVES && self.deferral(queue).is_none())
    }

    pub fn is_at_rest(&self) -> bool {
        self.moving.is_none() && self.deferrals().next().is_none()
    }

    fn with_deferrals(mut self, change: impl FnOnce(&mut OverflowState)) -> Self {
        if let Some(overflow) = &mut self.overflow {
            change(overflow);
        }
        self.drop_idle_overflow();
        self
    }

    pub(super) fn drop_idle_overflow(&mut self) {
        let has_left_queue = self
            .left_at
            .keys()
            .any(|&number| Queue::from_number(number).is_some());
        self.overflow
            .take_if(|overflow| overflow.deferrals.is_empty() && !has_left_queue);
    }

    /// Takes a queue for keys that flow as before for now.
    pub fn plan(&self, topic: &str, queue: Queue, who: Who) -> Self {
        let mut next = self.next(None);
        let new = || OverflowState {
            topic: topic.to_owned(),
            topic_id: None,
            deferrals: BTreeMap::new(),
            placing: self.routing.version,
            failed_turns: 0,
            failed_at: 0,
        };
        let deferral = Deferral {
            id: next.version,
            who,
            phase: Phase::Planned,
            since: 0,
            start: 0,
        };
        next.spent.remove(&queue);
        let overflow = next.overflow.get_or_insert_with(new);
        overflow.topic = topic.to_owned();
        overflow.deferrals.insert(queue, deferral);
        next
    }

    /// Only for a deferral that is still planned. It ends any turn.
    pub fn drop_plan(&self, queue: Queue) -> Self {
        self.next(None)
            .with_deferrals(|overflow| drop(overflow.deferrals.remove(&queue)))
    }

    /// `sources` are the partitions and queues that its keys are written to now.
    pub fn begin_turn(&self, queue: Queue, is_leaving: bool, sources: BTreeSet<u32>) -> Self {
        let to = match self.deferral(queue) {
            Some(Deferral {
                who: Who::Moving { to, .. },
                phase:
                    Phase::Copying {
                        target: CopyTo::New,
                        ..
                    },
                ..
            }) => to,
            _ => &self.routing,
        };
        let mut next = self.begin(to.clone(), sources, false);
        if let Some(moving) = &mut next.moving {
            moving.is_preparing = true;
            moving.turn = Some(Turn {
                id: next.version,
                queue,
                is_leaving,
            });
        }
        next
    }

    /// The keys flow on as they did before the turn.
    pub fn give_turn_up(&self, now_ms: i64) -> Self {
        self.next(None).with_deferrals(|overflow| {
            overflow.failed_turns += 1;
            overflow.failed_at = now_ms;
        })
    }

    /// To be called at the turn's cut. `topic_id` is the overflow topic's.
    pub fn finish_turn(&self, turn: Turn, topic_id: Option<String>, now_ms: i64) -> Self {
        let moving = self.moving.as_ref();
        let mut cuts = moving
            .and_then(|moving| moving.cuts())
            .cloned()
            .unwrap_or_default();
        let sources = Vec::from_iter(
            moving
                .iter()
                .flat_map(|moving| moving.pending.iter().copied()),
        );
        let start = cuts.get(&turn.queue.number()).copied().unwrap_or(0);
        cuts.retain(|&number, _| Queue::from_number(number).is_none());
        self.switch(&sources, now_ms / 1000)
            .with_deferrals(|overflow| {
                overflow.failed_turns = 0;
                overflow.topic_id = topic_id;
                if turn.is_leaving {
                    overflow.deferrals.remove(&turn.queue);
                } else if let Some(deferral) = overflow.deferrals.get_mut(&turn.queue) {
                    deferral.since = now_ms;
                    deferral.start = start;
                    deferral.phase = match deferral.who {
                        Who::Moving { .. } => Phase::Waiting(cuts),
                        Who::Tenant { .. } => Phase::Copying {
                            target: CopyTo::Old,
                            ends: Ends {
                                topic_id: self.topic_id.clone(),
                                offsets: cuts,
                            },
                        },
                    };
                }
            })
    }

    /// `ends` were read before this decision, and so before any copy.
    pub fn decide_target(&self, target: CopyTo, ends: Ends) -> Self {
        self.next(None).with_deferrals(|overflow| {
            if let Some(deferral) = overflow.deferrals.get_mut(&Queue::FOR_MOVES) {
                deferral.phase = Phase::Copying { target, ends };
            }
        })
    }
}
