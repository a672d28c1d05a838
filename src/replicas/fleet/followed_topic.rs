//! One topic of the file, as this replica follows the fleet's decisions about it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::task::JoinHandle;

use super::{
    Fleet,
    core::{Decision, FleetLog, RoutingRef, Step, Wanted, next_step},
    gate::{Gate, GateState, Placement},
    mover::{self, Progress},
    stored_routing,
};
use crate::{
    config::{self, ConfigErrors},
    producer::core::TopicKey,
    routing::KeyText,
    tasks,
    topics::ServedTopic,
    write::pipeline::Pipeline,
};

pub struct FileTopic {
    /// The topic under the file's routing.
    pub served: Arc<ServedTopic>,

    pub routing_parts: Vec<String>,
}

impl FileTopic {
    pub fn new(served: Arc<ServedTopic>, errors: &ConfigErrors) -> Arc<Self> {
        Arc::new(Self {
            routing_parts: stored_routing::store(&served.entry.settings, errors),
            served,
        })
    }

    pub fn settings(&self) -> &config::Topic {
        &self.served.entry.settings
    }

    pub fn wanted(&self) -> Wanted {
        Wanted {
            fingerprint: self.served.pipeline.fingerprint.clone(),
            key_fingerprint: self.served.pipeline.key_fingerprint.clone(),
            groups: self
                .settings()
                .moves
                .as_ref()
                .map(|moves| moves.groups.clone()),
            paused: self.served.topic().is_paused_and_drained(),
        }
    }
}

/// The ids and positions that moved keys have left in their old partitions, as far as the producer has them.
#[derive(Default)]
struct Inheritance {
    topic: TopicKey,
    /// For each partition, the offset up to which it has been read, and the one up to which it is being read.
    loaded: BTreeMap<u32, i64>,
    loading: BTreeMap<u32, (i64, JoinHandle<()>)>,
    /// Whether a move may have switched keys without this replica's confirmation.
    may_be_behind: bool,
}

pub struct FollowedTopic {
    pub gate: Arc<Gate>,
    /// `None` once the file no longer lists it. Its gate stays, since requests may still be under way.
    pub file: Option<Arc<FileTopic>>,
    pub progress: Progress,
    /// The version of the decision that the gate is open with.
    open_with: Option<u64>,
    /// By fingerprint, the pipelines of the routings that the last decision names.
    pipelines: BTreeMap<String, Arc<Pipeline>>,
    inheritance: Inheritance,
    /// The move, its attempt and whether it holds, and since when.
    phase: Option<(u64, u32, bool)>,
    phase_since: Instant,
    mover: Option<JoinHandle<()>>,
}

impl FollowedTopic {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self {
            gate,
            file: None,
            progress: Progress::default(),
            open_with: None,
            pipelines: BTreeMap::new(),
            inheritance: Inheritance::default(),
            phase: None,
            phase_since: Instant::now(),
            mover: None,
        }
    }

    pub fn forget_file(&mut self) {
        self.file = None;
        self.open_with = None;
        self.pipelines.clear();
    }

    pub fn set_file(&mut self, file: Arc<FileTopic>) {
        let topic = file.served.topic().key();
        if self.inheritance.topic != topic {
            self.inheritance = Inheritance {
                topic,
                may_be_behind: true,
                ..Inheritance::default()
            };
        }
        self.file = Some(file);
    }

    /// Whether the topic has left this replica with nothing that a move would have to wait for.
    pub fn is_finished(&self) -> bool {
        self.file.is_none() && self.gate.served().is_none() && self.gate.oldest_in_use().is_none()
    }

    pub fn on_new_lease(&mut self) {
        self.inheritance.may_be_behind = true;
    }

    pub fn wait(&mut self, cause: &str) {
        self.open_with = None;
        self.gate.set(GateState::Waiting(cause.to_owned()));
    }

    fn close(&mut self, cause: String) {
        self.open_with = None;
        self.gate.set(GateState::Closed(cause));
    }

    /// A topic without `moves` goes on with the routing that it knows.
    pub fn close_if_moves(&mut self, cause: &str) {
        let has_moves = self
            .file
            .as_ref()
            .is_some_and(|file| file.settings().moves.is_some());
        if has_moves || self.phase.is_some() || self.gate.served().is_none() {
            self.close(cause.to_owned());
        }
    }

    pub fn step(&self, name: &str, log: &FleetLog) -> Step {
        let Some(file) = &self.file else {
            return Step::Settled;
        };
        let hold = file
            .settings()
            .moves
            .as_ref()
            .map_or(Duration::ZERO, |moves| moves.hold.0);
        next_step(log, name, &file.wanted(), hold, self.phase_since.elapsed())
    }

    pub fn pipeline(&self, routing: &RoutingRef) -> Option<Arc<Pipeline>> {
        self.pipelines.get(&routing.fingerprint).cloned()
    }

    pub fn follow(&mut self, fleet: &Arc<Fleet>, name: &str, log: &FleetLog) {
        let Some(file) = self.file.clone() else {
            return self.close("the topic has been removed from the file".into());
        };
        match log.decision(name) {
            Some(decision) => self.open(fleet, name, &file, decision, log),
            None => self.wait("the fleet topic has no routing for this topic yet"),
        }
        let is_idle = self.mover.as_ref().is_none_or(JoinHandle::is_finished);
        if is_idle && self.step(name, log) != Step::Settled {
            self.mover = Some(tasks::spawn_supervised(
                "move",
                mover::run(fleet.clone(), name.to_owned()),
            ));
        }
    }

    fn open(
        &mut self,
        fleet: &Arc<Fleet>,
        name: &str,
        file: &FileTopic,
        decision: &Decision,
        log: &FleetLog,
    ) {
        if self.open_with == Some(decision.version) && !self.inheritance.may_be_behind {
            return;
        }
        let phase = decision
            .moving
            .as_ref()
            .map(|moving| (moving.to.version, moving.attempt, moving.is_holding()));
        if self.phase != phase {
            self.phase = phase;
            self.phase_since = Instant::now();
        }
        if let Err(cause) = self.build_pipelines(name, file, decision, log) {
            return self.close(cause);
        }
        self.load_inheritance(fleet, name, file, decision);
        if self.inheritance.may_be_behind && !self.inheritance.loading.is_empty() {
            return self.wait("the ids of moved keys are being read");
        }
        self.inheritance.may_be_behind = false;
        let pipeline = self.pipelines[&decision.routing.fingerprint].clone();
        if self
            .gate
            .served()
            .is_some_and(|served| served.pipeline.fingerprint != pipeline.fingerprint)
        {
            tracing::info!(
                topic = name,
                fingerprint = pipeline.fingerprint,
                "a new routing is in force"
            );
            file.served.topic().skew().clear();
        }
        let moving = decision.moving.clone().map(|moving| {
            let to = self.pipelines[&moving.to.fingerprint].clone();
            (moving, to)
        });
        self.gate.set(GateState::Open(Arc::new(Placement {
            version: decision.version,
            served: file.served.with_pipeline(pipeline, &fleet.registry.metrics),
            needs_lease: file.settings().moves.is_some() || moving.is_some(),
            moving,
        })));
        self.open_with = Some(decision.version);
    }

    fn build_pipelines(
        &mut self,
        name: &str,
        file: &FileTopic,
        decision: &Decision,
        log: &FleetLog,
    ) -> Result<(), String> {
        self.pipelines.retain(|fingerprint, _| {
            decision
                .routings()
                .any(|routing| routing.fingerprint == *fingerprint)
        });
        for routing in decision.routings() {
            let fingerprint = &routing.fingerprint;
            if *fingerprint == file.served.pipeline.fingerprint {
                self.pipelines
                    .insert(fingerprint.clone(), file.served.pipeline.clone());
            } else if !self.pipelines.contains_key(fingerprint) {
                let pipeline = log
                    .routing_text(name, routing)
                    .ok_or("a part of it is missing".to_owned())
                    .and_then(|text| {
                        stored_routing::pipeline(&text, name, file.settings(), fingerprint)
                    })
                    .map_err(|cause| {
                        format!("the fleet's routing {fingerprint} cannot be used: {cause}")
                    })?;
                self.pipelines.insert(fingerprint.clone(), pipeline);
            }
        }
        Ok(())
    }

    /// Every replica reads them, since any may come to own a moved key's new partition.
    fn load_inheritance(
        &mut self,
        fleet: &Arc<Fleet>,
        name: &str,
        file: &FileTopic,
        decision: &Decision,
    ) {
        let Some(owned) = file.served.owned() else {
            return;
        };
        let mut wanted = decision.left_at.clone();
        wanted.extend(
            decision
                .moving
                .iter()
                .filter_map(|moving| moving.cuts())
                .flatten(),
        );
        for (partition, end) in wanted {
            let Inheritance {
                loaded,
                loading,
                topic,
                ..
            } = &mut self.inheritance;
            if loaded.get(&partition) >= Some(&end)
                || loading
                    .get(&partition)
                    .is_some_and(|(until, _)| *until >= end)
            {
                continue;
            }
            let pipelines: Vec<_> = self.pipelines.values().cloned().collect();
            let may_have_left = move |key: Option<&[u8]>, value: Option<&[u8]>| {
                let stays = |pipeline: &Arc<Pipeline>| {
                    pipeline
                        .place(key.map(KeyText::bytes), value)
                        .is_some_and(|(_, home)| home == partition)
                };
                !pipelines.iter().all(stays)
            };
            let owned = owned.clone();
            let fleet = fleet.clone();
            let name = name.to_owned();
            let topic = *topic;
            let task = tasks::spawn_supervised("inheritance", async move {
                owned.inherit(partition, end, may_have_left).await;
                let mut state = fleet.state.lock();
                if let Some(followed) = state.topics.get_mut(&name)
                    && followed.inheritance.topic == topic
                    && followed
                        .inheritance
                        .loading
                        .get(&partition)
                        .is_some_and(|(until, _)| *until == end)
                {
                    followed.inheritance.loading.remove(&partition);
                    followed.inheritance.loaded.insert(partition, end);
                }
                fleet.follow_log(&mut state);
            });
            if let Some((_, superseded)) = loading.insert(partition, (end, task)) {
                superseded.abort();
            }
        }
    }

    /// The latest version that this replica can confirm, given that it has followed the log up to `decision`.
    pub fn confirmed(&self, decision: &Decision) -> u64 {
        if !self.inheritance.loading.is_empty() && self.file.is_some() {
            return 0;
        }
        self.gate.oldest_in_use().unwrap_or(decision.version)
    }
}
