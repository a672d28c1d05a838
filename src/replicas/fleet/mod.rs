//! The fleet: replicas that agree on each topic's routing through one compacted topic.
//!
//! The file says which routing is wanted, and the fleet topic says which is in force. [`core::Replica`] makes every
//! decision. This handle and its tasks give it what they observe, and carry out what it asks for.

pub mod core;
mod fleet_topic;
mod gate;
mod history;
mod jobs;
mod loads;
mod overflow_status;
mod routing_note;
mod status;
mod task;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use xxhash_rust::xxh3::xxh3_64;

use self::{
    core::{Action, Admission, Kind, Observed, Opening, Replica, TopicAction},
    fleet_topic::FleetTopic,
};
pub use self::{
    fleet_topic::{RIGHTS_REMEDY, check_configs},
    gate::{Gate, RoutingLease},
    history::{Period, Remembered, remembered},
    overflow_status::{OverflowStatus, QueueStatus, Reason},
    routing_note::{ROUTING_GROUP, note_without_fleet},
    status::{MoveState, MoveStatus},
};
use crate::{
    config::{self, Config, ConfigErrors},
    crypto::HmacKey,
    replicas::{balance::core::PERIOD_MS, peers::CLOCK_SKEW},
    system, tasks,
    topics::{Registry, ServedTopic, ServedTopics, TopicEntry},
};

pub struct Fleet {
    registry: Arc<Registry>,
    topic: FleetTopic,
    /// Tells the fleet's task that there is something new to act on.
    changed: Arc<Notify>,
    /// The topics that have deferrals, whether or not they run here.
    deferring: watch::Sender<BTreeSet<String>>,
    state: Mutex<State>,
}

struct State {
    replica: Replica,
    /// By their names in the fleet topic.
    running: BTreeMap<String, Running>,
    /// That name, for each entrance whose own is another.
    entrance_names: BTreeMap<String, String>,
    /// `peers.secret`, where the file has one.
    secret: Option<HmacKey>,
    /// The period in which the loads by slice were last taken.
    period: i64,
    /// Since when the fleet topic could not be read, and what has been logged of that.
    failing_since: Option<std::time::Instant>,
    logged_error: Option<String>,
}

impl State {
    fn name_in_fleet<'a>(&'a self, name: &'a str) -> &'a str {
        self.entrance_names.get(name).map_or(name, String::as_str)
    }
}

/// What the actions about one topic are carried out on.
struct Running {
    /// The topic under the file's routing.
    served: Arc<ServedTopic>,
    gate: Arc<Gate>,
    jobs: BTreeMap<Kind, tasks::Scoped>,
}

/// Patterns of the consumer groups whose offsets say nothing of what an application has processed.
pub fn own_groups(config: &Config) -> Vec<String> {
    let mut groups = vec![ROUTING_GROUP.to_owned(), "console-consumer-*".to_owned()];
    groups.extend(config.kafka.owner_group.clone());
    groups
}

impl Fleet {
    pub async fn start(settings: &config::Fleet, registry: Arc<Registry>) -> Arc<Self> {
        let id = format!("{:016x}", fastrand::u64(..));
        // Kubernetes and Docker set HOSTNAME to the name that an operator knows the replica by.
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "keyway".into());
        let name = format!("{host}-{id:.4}");
        let replica = Replica::new(id, name, &settings.topic, settings.lease.0, system::now());
        let fleet = Arc::new(Self {
            topic: FleetTopic::start(registry.clone(), &settings.topic).await,
            registry,
            changed: Arc::default(),
            deferring: watch::Sender::default(),
            state: Mutex::new(State {
                replica,
                running: BTreeMap::new(),
                entrance_names: BTreeMap::new(),
                secret: None,
                period: system::epoch_ms() / PERIOD_MS,
                failing_since: None,
                logged_error: None,
            }),
        });
        fleet.start_tasks();
        fleet
    }

    /// Takes a file with its entries and the topics that run, and gives the gate of each. `tables` has read its
    /// lookup tables.
    pub fn configure(
        self: &Arc<Self>,
        config: &Config,
        tables: &ConfigErrors,
        entries: &BTreeMap<String, Arc<TopicEntry>>,
        topics: &ServedTopics,
    ) -> BTreeMap<String, Arc<Gate>> {
        let mut state = self.state.lock();
        let patterns = config
            .patterns
            .iter()
            .map(|pattern| entries[pattern].clone());
        state.replica.set_patterns(patterns.collect());
        state.entrance_names.clear();
        state.secret = config
            .peers
            .as_ref()
            .map(|peers| HmacKey::sha256(peers.secret.expose().as_bytes()));
        let file = &mut state.replica.file;
        file.is_fleet_implied = config.fleet.as_ref().is_some_and(|fleet| fleet.is_implied);
        file.tables = tables.clone();
        file.own_groups = own_groups(config);
        file.forward_lasts = config.request_timeout.0 + CLOCK_SKEW;
        let mut gates = BTreeMap::new();
        for (name, served) in topics {
            gates.insert(name.clone(), self.set_topic(&mut state, served));
        }
        // A reload may resume a topic as soon as this returns, so the gates must be up to date by then.
        self.advance(&mut state);
        self.changed.notify_one();
        gates
    }

    /// Takes one more topic, or a new routing that is wanted for one.
    pub fn add_topic(&self, served: &Arc<ServedTopic>) -> Arc<Gate> {
        self.update(|state| self.set_topic(state, served))
    }

    pub fn remove_topic(&self, name: &str) {
        self.update(|state| state.replica.remove_topic(name));
    }

    fn set_topic(&self, state: &mut State, served: &Arc<ServedTopic>) -> Arc<Gate> {
        let own_name = served.topic().name();
        // An entrance is no topic in Kafka, so two deployments may well have given theirs the same name.
        if let Some(destination) = served.pipeline.destination()
            && state.replica.file.is_fleet_implied
        {
            let fixed = Vec::from_iter(destination.fixed_texts().1).join("*");
            let name = format!("{own_name}@{:016x}", xxh3_64(fixed.as_bytes()));
            state.entrance_names.insert(own_name.to_owned(), name);
        }
        let name = &state.name_in_fleet(own_name).to_owned();
        let running = state
            .running
            .entry(name.to_owned())
            .or_insert_with(|| Running {
                served: served.clone(),
                gate: Gate::new(self.changed.clone()),
                jobs: BTreeMap::new(),
            });
        let earlier = std::mem::replace(&mut running.served, served.clone());
        let is_same_producer = earlier.topic().key() == served.topic().key();
        state
            .replica
            .set_topic(name, served.entry.clone(), is_same_producer);
        running.gate.clone()
    }

    /// Passes an observation in. The fleet's task then acts on it.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let result = change(&mut self.state.lock());
        self.changed.notify_one();
        result
    }

    /// Lets the core take steps until no gate changes, since what it may confirm depends on what the gates then say.
    fn advance(self: &Arc<Self>, state: &mut State) {
        let decisions = state
            .replica
            .log
            .decisions()
            .filter(|(_, decision)| decision.overflow.is_some());
        let deferring = BTreeSet::from_iter(decisions.map(|(name, _)| name.clone()));
        self.deferring
            .send_if_modified(|known| std::mem::replace(known, deferring) != *known);
        loop {
            let now = crate::producer::now();
            let period = now.epoch_ms / PERIOD_MS;
            let has_period_ended = std::mem::replace(&mut state.period, period) != period;
            for (name, Running { served, gate, .. }) in &state.running {
                let mut tenants = BTreeMap::new();
                if let Some(pace) = &served.entry.settings.pace {
                    let mut meter = served.topic().meter();
                    // If no replica has more, the fleet has at most half of the rate.
                    meter.set_share(
                        f64::from(pace.rate.get())
                            / (2 * state.replica.log.members.len().max(1)) as f64,
                    );
                    tenants = meter.report(now.epoch_ms / 1000);
                }
                let observed = Observed {
                    overflow: served
                        .overflow
                        .as_ref()
                        .map(|overflow| overflow.topic.state()),
                    tenants,
                    slices: has_period_ended
                        .then(|| served.topic().slice_loads().take())
                        .flatten(),
                    kafka: served.topic().state(),
                    is_paused: served.entry.settings.paused
                        && served.topic().is_paused_and_drained(),
                    drained_before: gate.drained_before(),
                    has_requests: gate.has_requests(),
                };
                state.replica.observe(name, observed);
            }
            state
                .replica
                .on_outage(self.topic.outage_seen_at(), now.instant);
            let mut has_set_gate = false;
            for action in state.replica.advance(self.topic.check().is_ok(), now) {
                match action {
                    Action::Write { purpose, records } => self.start_writing(purpose, records),
                    Action::Topic { name, action } => {
                        has_set_gate |= matches!(action, TopicAction::SetGate { .. });
                        self.carry_out(&mut state.running, name, action);
                    }
                }
            }
            if !has_set_gate {
                return;
            }
        }
    }

    fn carry_out(
        self: &Arc<Self>,
        topics: &mut BTreeMap<String, Running>,
        name: String,
        action: TopicAction,
    ) {
        let Some(running) = topics.get_mut(&name) else {
            return;
        };
        match action {
            TopicAction::SetGate { version, admission } => {
                self.set_gate(running, version, admission)
            }
            TopicAction::Ask { number, job } => {
                let kind = job.question.kind();
                let work = jobs::run(
                    self.clone(),
                    running.served.clone(),
                    running.gate.clone(),
                    name,
                    number,
                    job,
                );
                running
                    .jobs
                    .insert(kind, tasks::spawn_scoped("fleet job", work));
            }
            TopicAction::StopAsking(kind) => drop(running.jobs.remove(&kind)),
            TopicAction::Remove => drop(topics.remove(&name)),
        }
    }

    fn set_gate(&self, running: &Running, version: u64, admission: Admission) {
        let Running { served, gate, .. } = running;
        if served.owned().is_some() {
            let is_holding = match &admission {
                Admission::Open(opening) => opening
                    .moving
                    .as_ref()
                    .is_some_and(|moving| moving.is_holding()),
                Admission::Waiting(_) | Admission::Closed(_) => false,
            };
            let key = served.topic().key();
            let producer = &self.registry.producer;
            producer.tell(move |partitions, now| partitions.set_move_holding(key, is_holding, now));
        }
        gate.set(version, admission, |opening: &Opening| {
            let pipeline = opening.routings.in_force.clone();
            let fingerprint = &pipeline.fingerprint;
            if *fingerprint != served.pipeline.fingerprint && served.entry.settings.moves.is_none() {
                tracing::warn!(topic = served.topic().name(), in_force = fingerprint, file = served.pipeline.fingerprint,
                    "keys are placed by the routing in force, and not by this replica's file; add `moves: {{}}`, or pause the topic on every replica");
            }
            if gate
                .served()
                .is_some_and(|last| last.pipeline.fingerprint != *fingerprint)
            {
                tracing::info!(
                    topic = served.topic().name(),
                    fingerprint, round = opening.round.as_deref(), "a new routing is in force"
                );
                served.topic().skew().clear(self.registry.second());
            }
            served.with_pipeline(pipeline, &self.registry.metrics)
        });
    }

    pub fn has_caught_up(&self) -> bool {
        self.state.lock().replica.has_caught_up()
    }

    pub fn has_lease(&self) -> bool {
        self.state.lock().replica.has_lease(system::now())
    }

    pub fn is_moving(&self, topic: &str) -> bool {
        let state = self.state.lock();
        let decision = state.replica.log.decision(topic);
        decision.is_some_and(|decision| decision.moving.is_some() || decision.overflow.is_some())
    }

    /// Whether a file with this routing asks for no move: it is the one in force, or none is and so nothing is written.
    pub fn needs_no_move(&self, topic: &str, fingerprint: &str) -> bool {
        let state = self.state.lock();
        let name = state.name_in_fleet(topic);
        let replica = &state.replica;
        replica.has_caught_up()
            && replica.topics.contains_key(name)
            && replica.log.decision(name).is_none_or(|decision| {
                decision.is_at_rest() && decision.routing.fingerprint == fingerprint
            })
    }

    pub fn deferring_topics(&self) -> watch::Receiver<BTreeSet<String>> {
        self.deferring.subscribe()
    }

    /// The overflow topic that this replica cannot stop using, and whether events may be waiting in it.
    pub fn needed_overflow(&self, topic: &str) -> Option<(String, bool)> {
        let replica = &self.state.lock().replica;
        let decision = replica.log.decision(topic)?;
        let needed = replica.topics.get(topic)?.needed_overflow(decision)?;
        Some((needed.to_owned(), decision.queues_in_use().next().is_some()))
    }

    /// Whether a change of the topic could now rely on its pause, or has already begun.
    pub fn has_recorded_pause(&self, topic: &str) -> bool {
        let state = self.state.lock();
        let name = state.name_in_fleet(topic);
        let log = &state.replica.log;
        let is_changing = log
            .decision(name)
            .is_some_and(|decision| decision.moving.is_some());
        is_changing
            || state
                .replica
                .topics
                .get(name)
                .is_none_or(|topic| log.was_paused(topic.entry_name(), name))
    }

    /// Spares the others the wait for this replica's leases. To be called once it has nothing undecided.
    pub async fn leave(self: &Arc<Self>) {
        let record = {
            let mut state = self.state.lock();
            let record = state.replica.leave();
            self.advance(&mut state);
            record
        };
        self.topic.write([record.pair()]).await;
    }
}
