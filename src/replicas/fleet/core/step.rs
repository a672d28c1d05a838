//! Which step of a move comes next. Any replica may take it, and the first decision in the log wins.

use std::{collections::BTreeSet, time::Duration};

use super::{Decision, FleetLog, Move, Stage, Wanted};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
pub enum Step {
    Settled,
    Wait(String),
    /// Store the file's routing, and put it in force at once.
    Adopt,
    /// Store the file's routing, and begin a move to it.
    Begin,
    Propose(Box<Decision>),
    /// Begin a hold if these groups know every partition of the new routing. Not before `is_due`, though.
    HoldIfReady {
        groups: BTreeSet<String>,
        is_due: bool,
    },
    /// Read the pending partitions' end offsets.
    Cut,
    /// Switch the pending partitions that these groups have read to their cut.
    SwitchIfRead {
        groups: BTreeSet<String>,
    },
    Release,
}

/// `elapsed` is how long ago this replica saw the present hold begin, or the last one end.
pub fn next_step(
    log: &FleetLog,
    topic: &str,
    own: &Wanted,
    hold: Duration,
    elapsed: Duration,
) -> Step {
    let Some(decision) = log.decision(topic) else {
        return Step::Adopt;
    };
    let mut wishes = vec![("this replica", own)];
    for member in log.members.values() {
        if let Some(wanted) = member.heartbeat.wanted.get(topic) {
            wishes.push((&member.heartbeat.name, wanted));
        }
    }
    let is_in_force = own.fingerprint == decision.routing.fingerprint;
    if is_in_force && decision.moving.is_none() {
        return Step::Settled;
    }
    let dissenter = wishes
        .iter()
        .find(|(_, wanted)| wanted.fingerprint != own.fingerprint);
    let groups = all_groups(&wishes);
    let can_move_live = groups.is_some() && own.key_fingerprint == decision.routing.key_fingerprint;
    if !can_move_live && dissenter.is_none() && wishes.iter().all(|(_, wanted)| wanted.paused) {
        return Step::Adopt;
    }
    let Some(moving) = &decision.moving else {
        return match dissenter {
            Some((name, _)) => Step::Wait(format!("the file of {name} has another routing")),
            None if can_move_live => Step::Begin,
            None if groups.is_some() => {
                Step::Wait("a changed key needs `paused: true` on every replica".into())
            }
            None => Step::Wait(
                "a changed routing needs `moves` or `paused: true` on every replica".into(),
            ),
        };
    };
    // Once some keys have switched, the way back is a move of its own, which begins when this one has settled.
    let is_unwanted = wishes
        .iter()
        .all(|(_, wanted)| wanted.fingerprint != moving.to.fingerprint);
    if is_unwanted && moving.switched.is_empty() {
        return Step::Propose(Box::new(decision.cancel()));
    }
    if moving.is_holding() && (elapsed >= hold || groups.is_none()) {
        return Step::Release;
    }
    let Some(groups) = groups else {
        return Step::Wait("the move needs `moves` on every replica".into());
    };
    match (&moving.stage, unconfirmed(log, topic, moving)) {
        (Stage::Released, _) => Step::HoldIfReady {
            groups,
            is_due: elapsed >= pause(moving),
        },
        (_, Some(name)) => Step::Wait(format!("the replica {name} has not confirmed the hold")),
        (Stage::Holding, None) => Step::Propose(Box::new(decision.enter(Stage::Draining))),
        (Stage::Draining, None) => Step::Cut,
        (Stage::Cut(_), None) => Step::SwitchIfRead { groups },
    }
}

/// Every group that any replica lists, or `None` if one of them lacks `moves`.
fn all_groups(wishes: &[(&str, &Wanted)]) -> Option<BTreeSet<String>> {
    let mut groups = BTreeSet::new();
    for (_, wanted) in wishes {
        groups.extend(wanted.groups.clone()?);
    }
    Some(groups)
}

/// Replicas that do not list the topic count too, since a reload can add it before their next heartbeat.
fn unconfirmed<'a>(log: &'a FleetLog, topic: &str, moving: &Move) -> Option<&'a str> {
    let mut heartbeats = log.members.values().map(|member| &member.heartbeat);
    let behind = heartbeats
        .find(|heartbeat| heartbeat.confirmed.get(topic) < Some(&moving.stage_version))?;
    Some(&behind.name)
}

/// Every hold delays the moving keys, so holds that achieve nothing become rare.
fn pause(moving: &Move) -> Duration {
    if moving.attempt == 0 {
        return Duration::ZERO;
    }
    (FIRST_PAUSE * (1 << moving.fruitless_attempts.min(16))).min(LONGEST_PAUSE)
}
