//! Which step comes next for the keys that are deferred, or should be.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    CopyTo, Decision, Deferral, Ends, Move, Participant, Phase, Situation, Stage, Step, Turn, Who,
    step::{COMPACTED, propose},
};
use crate::{
    model::Queue,
    replicas::overflow::core::Copied,
    routing::{TenantId, TenantParts},
};

/// A turn waits only for replicas, so its first hold is short. Each that runs out makes the next this much longer.
const FIRST_HOLD: Duration = Duration::from_millis(1500);
const LONGEST_PAUSE_MS: i64 = 16_000;

/// What the next step of a deferral depends on, besides the [`Situation`].
pub struct Deferring<'a> {
    /// The overflow topic as this replica's file names it, and its id and queues in Kafka.
    pub topic: Option<&'a str>,
    pub topic_id: Option<String>,
    pub queue_count: u32,
    /// Why that topic could lose events, or why either topic cannot take them.
    pub misfit: Option<String>,
    pub max_delay: Duration,
    /// Set on a topic with `pace`.
    pub tenant_parts: Option<&'a TenantParts>,
    /// The tenants that are above their rate, the worst first, and those that have been within the last seconds.
    pub floods: Vec<TenantId>,
    pub recent_floods: Vec<TenantId>,
    pub copied: BTreeMap<Queue, &'a Copied>,
    /// Why the keys of the deferred move should not begin to wait for the groups.
    pub too_far_behind: Option<String>,
    /// The ends of the topic's partitions, once they have been asked for.
    pub ends: Option<&'a Ends>,
    pub now_ms: i64,
}

pub fn turn_hold(decision: &Decision, longest: Duration) -> Duration {
    let failed_turns = decision
        .overflow
        .as_ref()
        .map_or(0, |overflow| overflow.failed_turns);
    (FIRST_HOLD * (1 + failed_turns)).min(longest)
}

/// `overflow` is the topic that this replica's file names.
pub fn why_replicas_cannot_defer(
    participants: &[Participant],
    overflow: Option<&str>,
) -> Option<String> {
    if let Some(old) = participants.iter().find(|other| other.is_version_0_1) {
        return Some(format!(
            "the replica {} runs version 0.1, which cannot defer keys; upgrade or stop it",
            old.name
        ));
    }
    let differs = |other: &&Participant| other.wish.is_some_and(|wish| wish.overflow != overflow);
    if let Some(other) = participants.iter().find(differs) {
        return Some(format!(
            "the replica {} has another `overflow` in its file",
            other.name
        ));
    }
    None
}

impl Situation<'_> {
    /// Why no more keys may be deferred just now.
    pub fn why_not_defer(&self, decision: &Decision) -> Option<String> {
        let deferring = &self.deferring;
        if let Some(cause) = why_replicas_cannot_defer(self.participants, deferring.topic) {
            return Some(cause);
        }
        if let Some(overflow) = &decision.overflow
            && Some(overflow.topic.as_str()) != deferring.topic
        {
            return Some(format!(
                "the overflow topic `{}` is still in use",
                overflow.topic
            ));
        }
        deferring.misfit.clone()
    }

    /// `None` if no deferral has anything to do, so that the routing's own step comes next. No move is under way.
    pub(super) fn step_of_deferrals(&self, decision: &Decision) -> Option<Step> {
        let moving = decision.deferral(Queue::FOR_MOVES);
        let of_move = moving.map(|deferral| self.step_of_deferred_move(decision, deferral));
        match of_move {
            None | Some(Step::Wait(_) | Step::ReadEnds) => {
                self.step_of_tenants(decision).or(of_move)
            }
            step => step,
        }
    }

    fn may_begin_turn(&self, decision: &Decision) -> bool {
        decision.overflow.as_ref().is_none_or(|overflow| {
            let pause = (500_i64 << overflow.failed_turns.min(8)).min(LONGEST_PAUSE_MS);
            overflow.failed_turns == 0
                || (self.deferring.now_ms - overflow.failed_at).abs() >= pause
        })
    }

    fn is_nearly_empty(&self, queue: Queue) -> bool {
        let copied = self.deferring.copied.get(&queue);
        copied.is_some_and(|copied| copied.is_nearly_done(self.deferring.now_ms))
    }

    fn step_of_tenants(&self, decision: &Decision) -> Option<Step> {
        let deferring = &self.deferring;
        let mut deferred = Vec::new();
        let mut leaving = None;
        let mut may_defer = self.wishes().all(|wish| wish.pace == self.own.pace)
            && self.why_not_defer(decision).is_none();
        for (queue, deferral) in decision.deferrals() {
            let Who::Tenant { parts, id } = &deferral.who else {
                continue;
            };
            deferred.push(id);
            // Under another `by`, a key could belong to two tenants, and pass from one queue to the other.
            may_defer &= deferring.tenant_parts == Some(parts);
            let is_flooding = deferring.recent_floods.contains(id);
            if deferral.phase != Phase::Planned {
                leaving =
                    leaving.or((!is_flooding && self.is_nearly_empty(queue)).then_some(queue));
            } else if !is_flooding || !may_defer {
                return Some(propose(decision.drop_plan(queue)));
            } else if self.may_begin_turn(decision) {
                let mut sources = BTreeSet::from_iter(0..self.partition_count);
                sources.extend(
                    decision
                        .deferral(Queue::FOR_MOVES)
                        .map(|_| Queue::FOR_MOVES.number()),
                );
                return Some(propose(decision.begin_turn(queue, false, sources)));
            }
        }
        if may_defer
            && let Some(&id) = deferring.floods.iter().find(|id| !deferred.contains(id))
            && let Some(queue) = decision.free_queue(deferring.queue_count)
            && let Some((topic, parts)) = deferring.topic.zip(deferring.tenant_parts)
        {
            return Some(propose(decision.plan(
                topic,
                queue,
                Who::Tenant {
                    parts: parts.clone(),
                    id,
                },
            )));
        }
        let queue = leaving.filter(|_| self.may_begin_turn(decision))?;
        Some(propose(decision.begin_turn(
            queue,
            true,
            [queue.number()].into(),
        )))
    }

    fn is_called_off(&self, deferral: &Deferral) -> bool {
        matches!(&deferral.who, Who::Moving { to, .. } if !self.wishes().any(|wish| wish.wants(to)))
    }

    fn step_of_deferred_move(&self, decision: &Decision, deferral: &Deferral) -> Step {
        let deferring = &self.deferring;
        let queue = Queue::FOR_MOVES;
        let Who::Moving { sources, .. } = &deferral.who else {
            return Step::Wait("the queue for moves has a tenant".into());
        };
        match &deferral.phase {
            Phase::Planned if self.is_called_off(deferral) || self.wishes().all(|wish| wish.overflow.is_none()) => {
                propose(decision.drop_plan(queue))
            }
            Phase::Planned => match self.why_not_enter(decision) {
                Some(cause) => Step::Wait(cause),
                None => propose(decision.begin_turn(queue, false, sources.clone())),
            },
            Phase::Waiting(cuts) => {
                let is_overdue = deferring.now_ms - deferral.since >= deferring.max_delay.as_millis() as i64;
                let groups = self.groups;
                let has_finished = groups.obstacle.is_none() && (self.is_recreated || cuts.keys().all(|&partition| groups.has_finished(partition)));
                let target = match self.is_called_off(deferral) {
                    false if has_finished => CopyTo::New,
                    false if !is_overdue => return Step::Wait(groups.obstacle.clone().unwrap_or_else(|| groups.wait_for_cuts())),
                    _ => CopyTo::Old,
                };
                deferring.ends.map_or(Step::ReadEnds, |ends| propose(decision.decide_target(target, ends.clone())))
            }
            Phase::Copying { .. } if self.is_nearly_empty(queue) && self.may_begin_turn(decision) => {
                propose(decision.begin_turn(queue, true, [queue.number()].into()))
            }
            Phase::Copying { target, .. } => Step::Wait(match deferring.copied.get(&queue).and_then(|copied| copied.error.as_ref()) {
                Some(cause) => format!("the deferred events cannot be copied: {cause}"),
                None if *target == CopyTo::New => "the deferred events are being copied to their new partitions".into(),
                None => "the move has been called off, and the deferred events are being copied back".into(),
            }),
        }
    }

    /// Deferring delays a key for every group until the slowest has passed the cut.
    fn why_not_enter(&self, decision: &Decision) -> Option<String> {
        let deferring = &self.deferring;
        let groups = self.groups;
        self.why_not_defer(decision)
            .or_else(|| self.next_misfit.clone())
            .or_else(|| self.is_compacted.then(|| COMPACTED.into()))
            .or_else(|| {
                groups
                    .obstacle
                    .clone()
                    .filter(|_| !groups.awaits_only_commits)
            })
            .or_else(|| deferring.too_far_behind.clone())
            .or_else(|| (!self.may_begin_turn(decision)).then(|| "the last hold ran out".into()))
    }

    pub(super) fn go_on_with_turn(&self, decision: &Decision, moving: &Move, turn: Turn) -> Step {
        let deferral = decision.deferral(turn.queue);
        // A replica of version 0.1 that has started meanwhile cannot read the decision, and would never confirm it.
        let is_unwanted = deferral.is_none_or(|deferral| self.is_called_off(deferral))
            || self.why_not_defer(decision).is_some();
        if !turn.is_leaving && is_unwanted && self.deferring.topic.is_some() {
            return propose(decision.drop_plan(turn.queue));
        }
        if moving.is_holding() && self.elapsed >= turn_hold(decision, self.hold) {
            return propose(decision.give_turn_up(self.deferring.now_ms));
        }
        if let Some(step) = self.wait_for_confirmations(decision, moving) {
            return step;
        }
        match &moving.stage {
            Stage::Released => propose(decision.enter(Stage::Holding)),
            Stage::Holding => propose(decision.enter(Stage::Draining)),
            Stage::Draining if self.awaits_copiers_fence(decision, moving, turn) => {
                Step::Wait("a tenant's copier has not fenced its predecessors".into())
            }
            Stage::Draining => self.cut(decision, moving),
            Stage::Cut(cuts) => {
                let topic_id = &self.deferring.topic_id;
                let has_reached_end = |copied: &&Copied| {
                    copied.topic_id == *topic_id
                        && Some(&copied.next) >= cuts.get(&turn.queue.number())
                };
                if turn.is_leaving
                    && !self
                        .deferring
                        .copied
                        .get(&turn.queue)
                        .is_some_and(has_reached_end)
                {
                    return Step::Wait("the copier has not reached the end of the queue".into());
                }
                if self.deferring.topic.is_none() {
                    return Step::Wait("this replica's file has no `overflow`".into());
                }
                propose(decision.finish_turn(turn, topic_id.clone(), self.deferring.now_ms))
            }
        }
    }

    /// A tenant's copy that is in doubt could land behind a move's cut, where its key's next event would overtake it.
    fn awaits_copiers_fence(&self, decision: &Decision, moving: &Move, turn: Turn) -> bool {
        let is_fenced = |queue| {
            self.deferring
                .copied
                .get(&queue)
                .is_some_and(|copied| copied.fenced_under >= moving.stage_version)
        };
        let mut copying = decision
            .deferrals()
            .filter(|(_, deferral)| matches!(deferral.phase, Phase::Copying { .. }));
        turn.queue == Queue::FOR_MOVES
            && !turn.is_leaving
            && copying.any(|(queue, _)| !is_fenced(queue))
    }
}
