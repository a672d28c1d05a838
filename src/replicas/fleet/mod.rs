//! The fleet: replicas that agree on each topic's routing through one compacted topic, and move keys live.
//!
//! The file says which routing is wanted, and the fleet topic says which is in force.

pub mod core;
mod fleet_topic;
mod followed_topic;
mod gate;
mod groups;
mod history;
mod membership;
mod mover;
mod status;
mod stored_routing;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use self::{
    core::{FleetLog, Lease, Record},
    fleet_topic::FleetTopic,
    followed_topic::{FileTopic, FollowedTopic},
};
pub use self::{
    fleet_topic::check_configs,
    gate::{Gate, Placement, RoutingLease},
    history::{Period, remembered_routings},
    status::{MoveState, MoveStatus},
};
use crate::{
    config::{self, ConfigErrors},
    tasks,
    topics::{Registry, ServedTopic, ServedTopics},
};

pub struct Fleet {
    /// New for each process, so that a restarted replica never answers for what its former self routed.
    id: String,
    name: String,
    lease_length: Duration,
    registry: Arc<Registry>,
    topic: FleetTopic,
    lease: Arc<Mutex<Lease>>,
    gates_changed: watch::Sender<()>,
    /// Wakes the task that writes heartbeats.
    state_changed: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    log: FleetLog,
    topics: BTreeMap<String, FollowedTopic>,
    /// The number of each own heartbeat that has not been read back, and when it was sent.
    unread_heartbeats: VecDeque<(u64, Instant)>,
    /// Whether an own heartbeat has ever been read back. Until then the log may hold later decisions.
    has_caught_up: bool,
    /// Why the fleet topic cannot be read or written just now.
    read_error: Option<String>,
    is_replaced: bool,
    has_left: bool,
}

impl State {
    /// Why the log, as it has been read, cannot be trusted.
    fn lasting_error(&self) -> Option<String> {
        if self.is_replaced {
            return Some("it was deleted and made again, so the replicas must be restarted".into());
        }
        self.log.error()
    }
}

impl Fleet {
    pub async fn start(settings: &config::Fleet, registry: Arc<Registry>) -> Arc<Self> {
        let id = format!("{:016x}", fastrand::u64(..));
        // Kubernetes and Docker set HOSTNAME to the name that an operator knows the replica by.
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "keyway".into());
        let fleet = Arc::new(Self {
            name: format!("{host}-{id:.4}"),
            id,
            lease_length: settings.lease.0,
            topic: FleetTopic::start(registry.clone(), &settings.topic).await,
            registry,
            lease: Arc::default(),
            gates_changed: watch::Sender::new(()),
            state_changed: Notify::new(),
            state: Mutex::default(),
        });
        tasks::spawn_supervised("fleet", fleet.clone().take_part());
        fleet
    }

    /// Takes the file's topics, and gives the gate of each.
    pub fn configure(
        self: &Arc<Self>,
        errors: &ConfigErrors,
        topics: &ServedTopics,
    ) -> BTreeMap<String, Arc<Gate>> {
        let mut state = self.state.lock();
        for followed in state.topics.values_mut() {
            followed.forget_file();
        }
        let mut gates = BTreeMap::new();
        for (name, served) in topics {
            gates.insert(name.clone(), self.set_file(&mut state, served, errors));
        }
        self.follow_log(&mut state);
        gates
    }

    /// Takes one more topic, or a new routing that is wanted for one.
    pub fn add_topic(
        self: &Arc<Self>,
        errors: &ConfigErrors,
        served: &Arc<ServedTopic>,
    ) -> Arc<Gate> {
        let mut state = self.state.lock();
        let gate = self.set_file(&mut state, served, errors);
        self.follow_log(&mut state);
        gate
    }

    pub fn remove_topic(self: &Arc<Self>, name: &str) {
        let mut state = self.state.lock();
        if let Some(followed) = state.topics.get_mut(name) {
            followed.forget_file();
        }
        self.follow_log(&mut state);
    }

    fn set_file(
        &self,
        state: &mut State,
        served: &Arc<ServedTopic>,
        errors: &ConfigErrors,
    ) -> Arc<Gate> {
        let new = || FollowedTopic::new(Gate::new(self.lease.clone(), self.gates_changed.clone()));
        let followed = state
            .topics
            .entry(served.topic().name().to_owned())
            .or_insert_with(new);
        followed.forget_file();
        followed.set_file(FileTopic::new(served.clone(), errors));
        followed.gate.clone()
    }

    /// Brings every gate up to the log, and starts the work that the decisions ask for.
    fn follow_log(self: &Arc<Self>, state: &mut State) {
        let error = state.lasting_error().map(|cause| self.explain(&cause));
        let waiting = match &state.read_error {
            _ if state.has_caught_up => None,
            Some(cause) => Some(self.explain(cause)),
            None => Some("the fleet topic has not been read yet".to_owned()),
        };
        for (name, followed) in &mut state.topics {
            match (&error, &waiting) {
                (Some(error), _) => followed.close_if_moves(error),
                (None, Some(cause)) => followed.wait(cause),
                (None, None) => followed.follow(self, name, &state.log),
            }
        }
        state.topics.retain(|_, followed| !followed.is_finished());
        self.state_changed.notify_one();
    }

    fn explain(&self, cause: &str) -> String {
        format!(
            "the fleet topic `{}` cannot be used: {cause}",
            self.topic.name()
        )
    }

    pub fn error(&self) -> Option<String> {
        let state = self.state.lock();
        let cause = state.lasting_error().or_else(|| state.read_error.clone())?;
        Some(self.explain(&cause))
    }

    pub fn has_caught_up(&self) -> bool {
        self.state.lock().has_caught_up
    }

    pub fn has_lease(&self) -> bool {
        self.lease.lock().term_at(Instant::now()).is_some()
    }

    async fn write(&self, records: &[Record]) -> bool {
        let records: Vec<_> = records
            .iter()
            .map(|record| (record.key(), Some(record.value())))
            .collect();
        self.topic.write(records).await
    }

    /// Spares the others the wait for this replica's lease. To be called once it has nothing undecided.
    pub async fn leave(&self) {
        self.state.lock().has_left = true;
        self.lease.lock().end();
        self.write(&[Record::Gone {
            replica: self.id.clone(),
            heartbeat: u64::MAX,
        }])
        .await;
    }
}
