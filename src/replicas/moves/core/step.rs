//! Which step comes next for a topic. Any replica may take it, and the first decision in the log wins.

use std::{collections::BTreeSet, time::Duration};

use super::{Cuts, Decision, Deferring, Move, RoutingRef, Stage, Verdict};
use crate::model::Queue;

#[derive(Debug, PartialEq)]
pub enum Step {
    Settled,
    Wait(String),
    /// Store the file's routing, and put it in force with no move.
    Adopt,
    /// Store the file's routing, and begin a move to it.
    Begin {
        is_paused: bool,
    },
    /// Store the file's routing, and plan to defer the keys that it moves.
    Defer,
    /// Read the pending partitions' end offsets.
    ReadCuts,
    /// Read the end offsets of all partitions, before which no copy will lie.
    ReadEnds,
    Propose(Box<Decision>),
}

/// What a replica's file says of a topic.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    pub fingerprint: &'a str,
    pub delivery: Option<&'a str>,
    pub has_moves: bool,
    pub overflow: Option<&'a str>,
    pub pace: Option<&'a str>,
    pub balance: Option<Balance>,
    /// Paused, with no request under way.
    pub is_paused: bool,
}

/// What `policy: balanced` is allowed to do.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Balance {
    Moves,
    DryRun,
}

impl Wish<'_> {
    fn matches(&self, fingerprint: &str, delivery: Option<&str>) -> bool {
        let deliveries = self.delivery.zip(delivery);
        self.fingerprint == fingerprint && deliveries.is_none_or(|(one, other)| one == other)
    }

    /// A balanced routing is content with any table that has been made for it.
    pub fn is(&self, routing: &RoutingRef) -> bool {
        let balanced = routing.balances.as_ref().filter(|_| self.balance.is_some());
        self.matches(
            balanced.unwrap_or(&routing.fingerprint),
            routing.delivery.as_deref(),
        )
    }

    /// Whether it wants a move to this routing to go on.
    pub fn wants(&self, to: &RoutingRef) -> bool {
        self.is(to) && (to.round.is_none() || self.balance == Some(Balance::Moves))
    }
}

/// A replica that may be writing to the topic, by its last heartbeat. This replica is among them.
pub struct Participant<'a> {
    pub name: &'a str,
    /// Version 0.1 takes part in the moves of topics that it does not serve, and has no wish for those.
    pub wish: Option<Wish<'a>>,
    pub is_version_0_1: bool,
    /// It has missed its heartbeats, but serves the topic without `moves`, and so may still be writing.
    pub is_silent: bool,
    pub groups: &'a [String],
    pub confirmed: u64,
    pub owns: &'a [u32],
    /// Why it cannot confirm yet.
    pub waits_for: Option<&'a str>,
}

/// All that the next step depends on.
pub struct Situation<'a> {
    pub own: Wish<'a>,
    pub own_key_fingerprint: &'a str,
    pub participants: &'a [Participant<'a>],
    /// Whether every replica has had the topic paused, and none has served it since.
    pub was_paused: bool,
    /// Whether this replica has taken part in that pause. One that starts later with another file may have it by mistake.
    pub has_paused: bool,
    /// Whether only a partition's owner writes to it.
    pub has_owners: bool,
    pub partition_count: u32,
    /// Whether Kafka's topic lacks partitions that the routing in force needs, so that nobody can serve it.
    pub is_stuck: bool,
    /// Whether the topic has been made again since the move's offsets were read.
    pub is_recreated: bool,
    /// Why Kafka's topic does not allow the file's routing, and why not the one that the move leads to.
    pub own_misfit: Option<String>,
    pub next_misfit: Option<String>,
    /// Whether the topic is compacted, and the file does not allow a live move all the same.
    pub is_compacted: bool,
    pub hold: Duration,
    /// How long ago this replica saw the present hold begin, or the last one end.
    pub elapsed: Duration,
    pub groups: &'a Verdict,
    pub cuts: Option<&'a Cuts>,
    pub now_second: i64,
    /// What keys left behind before this epoch second is of no more use.
    pub forget_before: i64,
    pub deferring: Deferring<'a>,
    /// Whether the load of a balanced topic calls for a round.
    pub has_round: bool,
}

pub(super) fn propose(decision: Decision) -> Step {
    Step::Propose(Box::new(decision))
}

pub(super) const COMPACTED: &str = "the topic is compacted, so a moved key would leave its old value behind; `moves.allow_compacted: true` accepts that";

impl Situation<'_> {
    pub fn next_step(&self, decision: &Decision) -> Step {
        if let Some(moving) = &decision.moving {
            return match moving.turn {
                Some(turn) => self.go_on_with_turn(decision, moving, turn),
                None => self.go_on(decision, moving),
            };
        }
        match self.step_of_deferrals(decision) {
            Some(step) => step,
            None if self.own.is(&decision.routing) => match self.stay(decision) {
                Step::Settled if self.may_begin_round() => self.begin(decision),
                step => step,
            },
            None => self.begin(decision),
        }
    }

    pub(super) fn wishes(&self) -> impl Iterator<Item = Wish<'_>> {
        let others = self.participants.iter().filter_map(|other| other.wish);
        others.chain([self.own])
    }

    /// Version 0.1 could not read the table.
    fn may_begin_round(&self) -> bool {
        self.has_round
            && self.dissenters().next().is_none()
            && !self.has_version_0_1()
            && self
                .wishes()
                .all(|wish| wish.balance == Some(Balance::Moves) && !wish.is_paused)
    }

    fn dissenters(&self) -> impl Iterator<Item = &Participant<'_>> {
        let differs = |wish: Wish| !wish.matches(self.own.fingerprint, self.own.delivery);
        let participants = self.participants.iter();
        participants.filter(move |other| other.wish.is_some_and(differs))
    }

    fn has_version_0_1(&self) -> bool {
        self.participants.iter().any(|other| other.is_version_0_1)
    }

    /// Whether every replica is paused, and wants what this one wants.
    pub fn all_are_paused_and_agree(&self) -> bool {
        self.dissenters().next().is_none() && self.wishes().all(|wish| wish.is_paused)
    }

    fn can_move_live(&self, decision: &Decision) -> bool {
        let in_force = &decision.routing;
        self.wishes().all(|wish| wish.has_moves)
            && self.own_key_fingerprint == in_force.key_fingerprint
            && self
                .own
                .matches(self.own.fingerprint, in_force.delivery.as_deref())
    }

    /// Whether a change that was made during a pause has yet to take over. Events must wait for it, or they would be
    /// keyed as the file no longer says.
    pub fn awaits_paused_change(&self, decision: &Decision) -> bool {
        self.was_paused
            && self.has_paused
            && decision.is_at_rest()
            && !self.own.is(&decision.routing)
            && !self.can_move_live(decision)
            && !self.has_running_dissenter()
    }

    fn has_running_dissenter(&self) -> bool {
        let mut wishes = self.dissenters().filter_map(|other| other.wish);
        wishes.any(|wish| !wish.is_paused)
    }

    fn stay(&self, decision: &Decision) -> Step {
        if decision.routing.delivery.is_none()
            && self.dissenters().next().is_none()
            && !self.has_version_0_1()
        {
            let mut next = decision.stay();
            next.routing.delivery = self.own.delivery.map(str::to_owned);
            return propose(next);
        }
        // Any new decision ends what a pause allows. A later edit would otherwise take over with no pause of its own.
        if self.was_paused && !self.own.is_paused {
            return propose(decision.stay());
        }
        if decision
            .left_when
            .values()
            .any(|&when| when < self.forget_before)
        {
            return propose(decision.forget_left_before(self.forget_before));
        }
        Step::Settled
    }

    fn begin(&self, decision: &Decision) -> Step {
        if self.was_paused
            && !self.own.is_paused
            && (!self.has_paused || self.has_running_dissenter())
        {
            return propose(decision.stay());
        }
        if let Some(dissenter) = self.dissenters().next() {
            return wait_for(dissenter, "has another routing in its file");
        }
        if let Some(cause) = &self.own_misfit {
            return Step::Wait(cause.clone());
        }
        let all_are_paused = self.all_are_paused_and_agree();
        if self.can_move_live(decision) && !self.is_stuck {
            if self.is_compacted {
                return Step::Wait(COMPACTED.into());
            }
            if self.own.overflow.is_some() {
                return self.why_not_defer(decision).map_or(Step::Defer, Step::Wait);
            }
            if decision.is_at_rest() {
                return Step::Begin { is_paused: false };
            }
        }
        if !decision.is_at_rest() {
            return Step::Wait(
                "the change waits until the deferred events have been copied".into(),
            );
        }
        // That version does not stop for a move, and would adopt the routing itself.
        if all_are_paused && self.has_version_0_1() {
            return Step::Adopt;
        }
        if all_are_paused || self.was_paused || self.is_stuck {
            return Step::Begin { is_paused: true };
        }
        Step::Wait(if self.own.fingerprint == decision.routing.fingerprint {
            "a changed `delivery`, `id`, `order_by` or `window` needs `paused: true` on every replica".into()
        } else if self.wishes().all(|wish| wish.has_moves) {
            "a changed key or delivery needs `paused: true` on every replica".into()
        } else {
            "a changed routing needs `moves` or `paused: true` on every replica".into()
        })
    }

    fn go_on(&self, decision: &Decision, moving: &Move) -> Step {
        // Once some keys have switched, the way back is a move of its own, which begins when this one has settled.
        if moving.switched.is_empty() && !self.wishes().any(|wish| wish.wants(&moving.to)) {
            return propose(decision.stay());
        }
        let can_start_over = self.own_misfit.is_none() && self.dissenters().next().is_none();
        if self.is_recreated && self.next_misfit.is_some() && can_start_over {
            return Step::Begin { is_paused: true };
        }
        let is_allowed = decision.is_paused()
            || self.wishes().all(|wish| wish.has_moves)
            || self.wishes().all(|wish| wish.is_paused);
        if moving.is_holding() && (self.elapsed >= self.hold || !is_allowed) {
            return propose(decision.release(self.groups.lag()));
        }
        if !is_allowed {
            return Step::Wait("the move needs `moves` or `paused: true` on every replica".into());
        }
        if moving.stage == Stage::Released
            && let Some(cause) = self.obstacle(decision)
        {
            return Step::Wait(cause);
        }
        if moving.stage == Stage::Released && !moving.is_preparing {
            if !decision.is_paused() && self.elapsed < moving.pause() {
                return Step::Wait(self.groups.last_wait());
            }
            return propose(decision.prepare());
        }
        if let Some(step) = self.wait_for_confirmations(decision, moving) {
            return step;
        }
        match &moving.stage {
            Stage::Released => propose(decision.enter(Stage::Holding)),
            Stage::Holding => propose(decision.enter(Stage::Draining)),
            Stage::Draining => self.cut(decision, moving),
            Stage::Cut(_) => self.switch(decision, moving),
        }
    }

    pub(super) fn wait_for_confirmations(
        &self,
        decision: &Decision,
        moving: &Move,
    ) -> Option<Step> {
        // A replica of version 0.1 that is alive while keys are deferred has started since, and serves nothing.
        let is_awaited = |other: &&Participant| {
            other.confirmed < moving.stage_version
                && !(other.is_version_0_1 && decision.is_deferring())
        };
        let behind = self.participants.iter().find(is_awaited)?;
        Some(wait_for(
            behind,
            behind.waits_for.unwrap_or("has not confirmed the hold"),
        ))
    }

    /// Why a hold would be in vain.
    fn obstacle(&self, decision: &Decision) -> Option<String> {
        let is_compacted = self.is_compacted && !decision.is_paused();
        self.next_misfit
            .clone()
            .or_else(|| is_compacted.then(|| COMPACTED.into()))
            .or_else(|| self.groups.obstacle.clone())
    }

    pub(super) fn cut(&self, decision: &Decision, moving: &Move) -> Step {
        // An owner that has stalled may have a batch on its way, whatever has become of its lease. That batch could
        // land behind the cut until a replica that has confirmed the hold has fenced the partition.
        if self.has_owners && (moving.turn.is_some() || !self.has_version_0_1()) {
            let owns = self.participants.iter().flat_map(|other| other.owns);
            let fenced: BTreeSet<u32> = owns.copied().collect();
            let mut unfenced = moving.pending.difference(&fenced);
            let exists = |&&partition: &&u32| {
                partition < self.partition_count || Queue::from_number(partition).is_some()
            };
            if let Some(&partition) = unfenced.find(exists) {
                let name = Queue::from_number(partition).map_or_else(
                    || partition.to_string(),
                    |queue| format!("{} of the overflow topic", queue.partition()),
                );
                return Step::Wait(format!(
                    "partition {name} has no owner that has confirmed the hold"
                ));
            }
        }
        match self.cuts {
            Some(cuts) if cuts.version == moving.stage_version => propose(decision.cut(cuts)),
            _ => Step::ReadCuts,
        }
    }

    fn switch(&self, decision: &Decision, moving: &Move) -> Step {
        if let Some(cause) = &self.groups.obstacle {
            return Step::Wait(cause.clone());
        }
        let mut read_to_cut = Vec::from_iter(moving.pending.iter().copied());
        read_to_cut.retain(|&partition| self.groups.has_finished(partition));
        let is_complete = read_to_cut.len() == moving.pending.len();
        // A paused topic gains nothing from a part, and could then no longer be changed back at once.
        if is_complete || !(read_to_cut.is_empty() || decision.is_paused()) {
            return propose(decision.switch(&read_to_cut, self.now_second));
        }
        Step::Wait(self.groups.last_wait())
    }
}

fn wait_for(replica: &Participant, what: &str) -> Step {
    let name = replica.name;
    Step::Wait(if replica.is_silent {
        format!(
            "the replica {name} has gone silent without `moves`, and may still be writing; the wait ends when it is back or its lease has lapsed"
        )
    } else {
        format!("the replica {name} {what}")
    })
}
