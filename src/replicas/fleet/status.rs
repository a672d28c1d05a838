//! The fleet and its moves, as the admin routes show them.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Fleet, QueueStatus};
use crate::{
    model::Queue,
    replicas::moves::{
        GroupWatcher,
        core::{GroupQuestion, Phase},
    },
    system,
};

const LAG_TIMEOUT: Duration = Duration::from_secs(3);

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
                    .is_none_or(|decision| decision.routing.fingerprint != wanted.fingerprint)
                {
                    wants.insert(topic.clone(), wanted.fingerprint.clone());
                }
            }
            replicas.push(Replica {
                name: member.heartbeat.name.clone(),
                version: member.heartbeat.version.clone(),
                last_seen_seconds: system::elapsed(member.read_at).as_secs_f64(),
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
        };
        let Some(decision) = decision else {
            return Some(status);
        };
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
        }
        Some(status)
    }

    /// For each partition of a topic with `moves`, how far each group that a move would wait for is from its end.
    pub async fn lag(&self, topic: &str) -> Result<BTreeMap<u32, BTreeMap<String, u64>>, String> {
        let Some((mut watcher, count)) = self.group_watcher(topic) else {
            return Ok(BTreeMap::new());
        };
        let survey = tokio::time::timeout(LAG_TIMEOUT, watcher.look()).await;
        let survey = survey.map_err(|_| "Kafka does not answer")??;
        let mut none = BTreeMap::new();
        for (name, progress) in &survey.groups {
            progress
                .as_ref()
                .map_err(|cause| format!("the group `{name}` cannot be described: {cause}"))?;
            none.insert(name.clone(), 0);
        }
        if none.is_empty() {
            return Ok(BTreeMap::new());
        }
        let mut lag: BTreeMap<_, _> = (0..count)
            .map(|partition| (partition, none.clone()))
            .collect();
        for unread in survey.unread(&survey.ends()) {
            lag.entry(unread.partition)
                .or_default()
                .insert(unread.group, unread.records);
        }
        Ok(lag)
    }

    fn group_watcher(&self, topic: &str) -> Option<(GroupWatcher, u32)> {
        let state = self.state.lock();
        let served = &state.running.get(topic)?.served;
        let moves = served.entry.settings.moves.as_ref()?;
        let count = served.topic().state().partition_count().unwrap_or(0);
        let question = GroupQuestion {
            named: moves.group_names().map(str::to_owned).collect(),
            ignored: state.replica.file.ignored_groups(topic, &served.entry),
            partitions: (0..count).collect(),
            cuts: None,
            tells_markers: true,
        };
        let cached = served.topic().cached().clone();
        Some((
            GroupWatcher::new(self.registry.metadata.clone(), cached, question),
            count,
        ))
    }
}
