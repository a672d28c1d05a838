//! The fleet and its moves, as the admin routes show them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Fleet, QueueStatus};
use crate::{
    model::Queue,
    replicas::moves::core::{Phase, RoundNote},
    system,
};

#[derive(Serialize)]
pub struct FleetStatus {
    pub topic: String,
    pub error: Option<String>,
    pub replicas: Vec<Replica>,
}

#[derive(Serialize)]
pub struct Replica {
    name: String,
    version: String,
    last_seen_seconds: f64,
    /// Whether it has missed several heartbeats, so that its part of the loads and errors is missing.
    is_silent: bool,
    is_self: bool,
    /// The fingerprint in its file, for each topic where that is not the routing in force.
    wants: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveState {
    Settled,
    Waiting,
    Moving,
}

#[derive(Serialize, Deserialize)]
pub struct MoveStatus {
    pub state: MoveState,
    /// The fingerprint of the routing in force, once that is known.
    pub from: Option<String>,
    pub to: String,
    pub reason: Option<String>,
    pub partitions: Vec<SourcePartition>,
    /// Set while the moving keys' events wait in the overflow topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deferred: Option<QueueStatus>,
    /// On a balanced topic, the last rounds and any that is under way, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rounds: Vec<RoundNote>,
    /// What a round would do now. Under `dry_run`, none begins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_round: Option<String>,
    /// Why the file on disk is not the one that this replica goes by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reload_error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SourcePartition {
    pub partition: u32,
    /// `waiting`, `holding`, `deferred` or `switched`.
    pub state: String,
    pub cut: Option<i64>,
    /// The records that each group had left before the cut, at the last look.
    pub unread: BTreeMap<String, u64>,
}

impl Fleet {
    pub fn status(&self) -> FleetStatus {
        let state = &self.state.lock().replica;
        let error = state.error();
        let mut replicas = Vec::new();
        for (id, member) in state
            .log
            .members
            .iter()
            .filter(|(_, member)| !member.is_gone)
        {
            let mut wants = BTreeMap::new();
            for (topic, wanted) in &member.heartbeat.wanted {
                if state
                    .log
                    .decision(topic)
                    .is_none_or(|decision| !wanted.wish().is(&decision.routing))
                {
                    wants.insert(topic.clone(), wanted.fingerprint.clone());
                }
            }
            replicas.push(Replica {
                name: member.heartbeat.name.clone(),
                version: member.heartbeat.version.clone(),
                last_seen_seconds: system::elapsed(member.read_at).as_secs_f64(),
                is_silent: member.is_gone
                    || system::elapsed(member.read_at).as_millis() as u64
                        > member.heartbeat.lease_ms / 3,
                is_self: *id == state.id,
                wants,
            });
        }
        replicas.sort_by(|a, b| a.name.cmp(&b.name));
        FleetStatus {
            topic: self.topic.name().to_owned(),
            error,
            replicas,
        }
    }

    pub fn move_status(&self, topic: &str) -> Option<MoveStatus> {
        let state = self.state.lock();
        let topic = state.name_in_fleet(topic);
        let state = &state.replica;
        let error = state.error();
        let followed = state.topics.get(topic)?;
        let decision = state.log.decision(topic).filter(|_| state.has_caught_up());
        let mut status = MoveStatus {
            state: MoveState::Waiting,
            from: decision.map(|decision| decision.routing.fingerprint.clone()),
            to: followed.entry.pipeline.fingerprint.clone(),
            reason: error.or_else(|| followed.reason.clone()),
            partitions: Vec::new(),
            deferred: None,
            rounds: Vec::new(),
            next_round: None,
            reload_error: None,
        };
        let Some(decision) = decision else {
            return Some(status);
        };
        status.rounds = decision
            .earlier
            .iter()
            .chain(decision.routings())
            .filter_map(|routing| routing.round.clone())
            .collect();
        let source = |partition: u32, state: &str, cuts: Option<&BTreeMap<u32, i64>>| {
            let unread = followed
                .unread()
                .iter()
                .filter(|unread| unread.partition == partition);
            SourcePartition {
                partition,
                state: state.into(),
                cut: cuts.and_then(|cuts| cuts.get(&partition).copied()),
                unread: unread
                    .map(|unread| (unread.group.clone(), unread.records))
                    .collect(),
            }
        };
        if let Some(moving) = decision.held_move() {
            status.to = moving.to.fingerprint.clone();
            if moving.is_holding() {
                status.state = MoveState::Moving;
            }
            for partition in moving.sources() {
                let stage = match (moving.switched.contains(&partition), moving.is_holding()) {
                    (true, _) => "switched",
                    (false, true) => "holding",
                    (false, false) => "waiting",
                };
                status
                    .partitions
                    .push(source(partition, stage, moving.cuts()));
            }
        } else if let Some((deferral, to, sources)) = decision.deferred_move() {
            status.to = to.fingerprint.clone();
            status.deferred =
                QueueStatus::of(topic, followed, &state.log, Queue::FOR_MOVES, deferral);
            let (move_state, stage, cuts) = match &deferral.phase {
                Phase::Planned => (MoveState::Waiting, "waiting", None),
                Phase::Waiting(cuts) => (MoveState::Moving, "deferred", Some(cuts)),
                Phase::Copying { .. } => (MoveState::Moving, "deferred", None),
            };
            status.state = move_state;
            status.partitions.extend(
                sources
                    .iter()
                    .map(|&partition| source(partition, stage, cuts)),
            );
        // What a tenant's deferral waits for says nothing of the routing.
        } else if followed.wish().is(&decision.routing)
            && (followed.reason.is_none() || decision.overflow.is_some())
        {
            status.state = MoveState::Settled;
            status.reason = None;
            status.next_round = followed.next_round().map(str::to_owned);
        }
        Some(status)
    }
}
