//! The fleet and its moves, as the admin routes show them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Fleet, groups::Groups};
use crate::topics::skew::Summary;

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
}

#[derive(Serialize, Deserialize)]
pub struct SourcePartition {
    pub partition: u32,
    /// `waiting`, `holding` or `switched`.
    pub state: String,
    pub cut: Option<i64>,
    /// The records that each group had left before the cut, at the last look.
    pub unread: BTreeMap<String, u64>,
}

impl Fleet {
    pub fn status(&self) -> FleetStatus {
        let error = self.error();
        let state = self.state.lock();
        let mut replicas = Vec::new();
        for (id, member) in &state.log.members {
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
                last_seen_seconds: member.read_at.elapsed().as_secs_f64(),
                is_self: *id == self.id,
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
        let error = self.error();
        let state = self.state.lock();
        let followed = state.topics.get(topic)?;
        let decision = state.log.decision(topic).filter(|_| state.has_caught_up);
        let mut status = MoveStatus {
            state: MoveState::Waiting,
            from: decision.map(|decision| decision.routing.fingerprint.clone()),
            to: followed.file.as_ref()?.served.pipeline.fingerprint.clone(),
            reason: error.or_else(|| followed.progress.reason.clone()),
            partitions: Vec::new(),
        };
        let Some(moving) = decision.and_then(|decision| decision.moving.as_ref()) else {
            if status.from.as_ref() == Some(&status.to) {
                status.state = MoveState::Settled;
                status.reason = None;
            }
            return Some(status);
        };
        status.to = moving.to.fingerprint.clone();
        if moving.is_holding() {
            status.state = MoveState::Moving;
        }
        for &partition in moving.pending.union(&moving.switched) {
            let stage = if moving.switched.contains(&partition) {
                "switched"
            } else if moving.is_holding() {
                "holding"
            } else {
                "waiting"
            };
            let unread = followed
                .progress
                .unread
                .iter()
                .flatten()
                .filter(|unread| unread.partition == partition);
            status.partitions.push(SourcePartition {
                partition,
                state: stage.into(),
                cut: moving.cuts().and_then(|cuts| cuts.get(&partition).copied()),
                unread: unread
                    .map(|unread| (unread.group.clone(), unread.records))
                    .collect(),
            });
        }
        Some(status)
    }

    pub fn other_replicas_loads(&self, topic: &str) -> Vec<Summary> {
        self.state.lock().log.loads(topic, &self.id, Instant::now())
    }

    /// For each partition, how far each listed group is from its end.
    pub async fn lag(&self, topic: &str) -> Result<BTreeMap<u32, BTreeMap<String, u64>>, String> {
        let file = self
            .state
            .lock()
            .topics
            .get(topic)
            .and_then(|followed| followed.file.clone());
        let Some(file) = file else {
            return Ok(BTreeMap::new());
        };
        let names: BTreeSet<_> = file.wanted().groups.into_iter().flatten().collect();
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let cached = file.served.topic().cached();
        let partitions = 0..cached.state().partition_count().unwrap_or(0);
        let mut groups = Groups::new(self.registry.metadata.clone(), cached.clone());
        let unread = tokio::time::timeout(LAG_TIMEOUT, async {
            let ends = groups.end_offsets(partitions.clone()).await?;
            groups.unread(&names, &ends).await
        });
        let none: BTreeMap<_, _> = names.iter().map(|name| (name.clone(), 0)).collect();
        let mut lag: BTreeMap<_, _> = partitions
            .clone()
            .map(|partition| (partition, none.clone()))
            .collect();
        for unread in unread.await.map_err(|_| "Kafka does not answer")?? {
            lag.entry(unread.partition)
                .or_default()
                .insert(unread.group, unread.records);
        }
        Ok(lag)
    }
}
