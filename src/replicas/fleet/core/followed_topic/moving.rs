//! A replica's part in one topic's move: what it asks, and what it can confirm.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{Context, FollowedTopic, Observed};
use crate::{
    config::Moves,
    kafka::TopicState,
    producer::core::Now,
    replicas::{
        fleet::core::{Answer, Kind, Question, TopicAction, record::Heartbeat},
        moves::core::{Cuts, Decision, Move, RoutingRef, Stage, Step, turn_hold},
    },
    write::pipeline::{Pipeline, Placing},
};

/// What this replica has seen of the present move.
pub(super) struct Moving {
    id: u64,
    /// The attempt and whether it holds, and since when.
    phase: (u32, bool),
    phase_since: Instant,
    owned: BTreeSet<u32>,
    pub cuts: Option<Cuts>,
    pub cut_error: Option<String>,
}

impl Moving {
    pub fn elapsed(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.phase_since)
    }

    pub fn stage_ends_at(&self, decision: &Decision, settings: Option<&Moves>) -> Option<Instant> {
        let decided = decision.moving.as_ref()?;
        let hold = Moves::hold_of(settings);
        Some(
            self.phase_since
                + match (decided.is_holding(), decided.turn) {
                    (true, Some(_)) => turn_hold(decision, hold),
                    (true, None) => hold,
                    (false, _) => decided.pause(),
                },
        )
    }

    pub fn on_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Owned(partitions) => self.owned.extend(partitions),
            Answer::Cuts(Ok(cuts)) => self.cuts = Some(cuts),
            Answer::Cuts(Err(cause)) => self.cut_error = Some(cause),
            _ => {}
        }
    }
}

/// The partitions of `from` that have keys which `to` puts elsewhere. With another kind of key, that is any.
fn partitions_left(from: &Pipeline, to: &Pipeline, actual: u32) -> BTreeSet<u32> {
    let mut left = if from.key_fingerprint == to.key_fingerprint {
        from.router.partitions_left_for(&to.router, actual)
    } else {
        from.router.reach(actual).into_iter().collect()
    };
    left.retain(|&partition| partition < actual);
    left
}

impl FollowedTopic {
    /// The partitions that a move to this routing takes keys from.
    pub(super) fn sources(
        &self,
        decision: &Decision,
        to: &Pipeline,
        kafka: &TopicState,
    ) -> BTreeSet<u32> {
        let actual = kafka.partition_count().unwrap_or(0);
        match self.pipeline(&decision.routing) {
            Some(in_force) if decision.moving.is_none() => partitions_left(in_force, to, actual),
            _ => (0..actual).collect(),
        }
    }

    /// The partitions that it brings keys to, which are those that the way back would take keys from.
    pub(super) fn targets(
        &self,
        decision: &Decision,
        to: &RoutingRef,
        actual: u32,
    ) -> BTreeSet<u32> {
        let Some(next) = self.pipeline(to) else {
            return (0..actual).collect();
        };
        // Kafka may not have all of them yet.
        let count = actual.max(next.router.needed_partitions());
        match self.pipeline(&decision.routing) {
            Some(in_force) => partitions_left(next, in_force, count),
            None => next.router.reach(count).into_iter().collect(),
        }
    }

    pub(super) fn follow_move(
        &mut self,
        decision: &Decision,
        context: &Context,
        observed: &Observed,
    ) {
        self.ask_to_inherit(decision, context.now);
        let Some(decided) = &decision.moving else {
            if self.moving.take().is_some() {
                self.ask(Kind::Owned, None);
            }
            return;
        };
        let now = context.now.instant;
        let phase = (decided.attempt, decided.is_holding());
        let mut moving = match self
            .moving
            .take()
            .filter(|moving| moving.id == decided.id())
        {
            Some(moving) => moving,
            None => Moving {
                id: decided.id(),
                phase,
                phase_since: now,
                owned: BTreeSet::new(),
                cuts: None,
                cut_error: None,
            },
        };
        if std::mem::replace(&mut moving.phase, phase) != phase {
            moving.phase_since = now;
        }

        // An answer counts only if it was given after this replica's own requests had ended.
        let is_drained =
            decided.stage == Stage::Draining && observed.drained_before >= decided.stage_version;
        let version = decided.stage_version;
        let is_asked = is_drained && self.entry.settings.needs_owner();
        if self.ask(Kind::Owned, is_asked.then_some(Question::Owned { version })) || !is_asked {
            moving.owned.clear();
        }
        self.moving = Some(moving);
    }

    fn ask_to_inherit(&mut self, decision: &Decision, now: Now) {
        let mut question = None;
        if self.entry.settings.needs_owner() {
            question = self
                .inheritance
                .question(decision, &self.left_within_window(decision, now));
        }
        let asked = self.questions.ask(
            Kind::Inherit,
            question.clone().map(Question::Inherit),
            &mut self.actions,
        );
        if let (Some((number, mut job)), Some(question)) = (asked, question) {
            job.next_offsets = self.inheritance.begin(&question);
            if let Ok(routings) = self.routings(decision) {
                let sides = [false, true].into_iter().take(question.placings.len());
                job.placings = sides
                    .map(|is_after_move| Placing {
                        routings: routings.clone(),
                        is_after_move,
                    })
                    .collect();
            }
            self.actions.push(TopicAction::Ask { number, job });
        }
    }

    /// The offsets are read only while every condition for the cut holds, so that no moving key's event lies after them.
    pub(super) fn ask_for_cuts(&mut self, decision: &Decision, step: &Step) {
        let is_due = match step {
            Step::ReadCuts => true,
            Step::Propose(next) => next
                .moving
                .as_ref()
                .is_some_and(|next| next.cuts().is_some()),
            _ => false,
        };
        let draining = decision
            .moving
            .as_ref()
            .filter(|decided| is_due && decided.stage == Stage::Draining);
        let question = draining.map(|decided| Question::Cuts {
            version: decided.stage_version,
            // Keys that enter a queue begin at its end.
            partitions: &decided.pending
                | &decided
                    .turn
                    .iter()
                    .map(|turn| turn.queue.number())
                    .collect(),
        });
        let is_new = self.ask(Kind::Cuts, question);
        if let Some(moving) = self
            .moving
            .as_mut()
            .filter(|_| is_new || draining.is_none())
        {
            moving.cuts = None;
            moving.cut_error = None;
        }
    }

    /// Adds what this replica can say of the topic's move, given that it has followed the log up to `decision`.
    pub(in super::super) fn confirm(
        &self,
        decision: &Decision,
        decided: &Move,
        now: Now,
        heartbeat: &mut Heartbeat,
    ) {
        let drained_before = self
            .observed
            .as_ref()
            .map_or(0, |observed| observed.drained_before);
        let mut confirmed = drained_before.min(decision.version);
        let left_at = self.left_within_window(decision, now);
        if self.entry.settings.needs_owner()
            && !self.is_removed
            && !self.inheritance.can_confirm(decision, &left_at)
        {
            confirmed = confirmed.min(decided.stage_version - 1);
            heartbeat
                .waits
                .insert(self.name.clone(), self.inheritance_wait());
        } else if confirmed < decided.stage_version && decided.is_preparing {
            heartbeat.waits.insert(
                self.name.clone(),
                "has earlier requests that Kafka has not answered".into(),
            );
        }
        heartbeat.confirmed.insert(self.name.clone(), confirmed);
        if let Some(moving) = self
            .moving
            .as_ref()
            .filter(|moving| !moving.owned.is_empty())
        {
            heartbeat
                .owns
                .insert(self.name.clone(), moving.owned.iter().copied().collect());
        }
    }
}
