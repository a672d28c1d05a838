//! The running gateway: the configuration in force, and the topics that it serves.

mod deliveries;
mod gauges;
mod guard;
mod lag;
mod life_cycle;
mod loaded;
mod on_demand;
mod reload;
mod tls;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::guard::Guarded;
pub use self::{
    deliveries::Place,
    loaded::{Adjust, LoadedConfig},
    on_demand::{Start, WhenMissing},
    reload::ReloadError,
};
pub use crate::topics::cluster_topics::CreateInMemory;
use crate::{
    config::Auth,
    kafka::{Client, KafkaError},
    model::RequestError,
    producer::core::TopicStatus,
    replicas::fleet::{Fleet, Gate, note_without_fleet},
    tasks,
    telemetry::metrics::Metrics,
    topics::{Registry, ServedTopic, ServedTopics, cluster_topics::ClusterTopics},
    write::budget::Account,
};

const LOOK_AT_BUDGET_EVERY: Duration = Duration::from_millis(10);

/// One configuration with the topics that run under it. A reload swaps in another, and so does a topic that starts
/// or stops.
#[derive(Clone)]
pub struct Snapshot {
    pub loaded: Arc<LoadedConfig>,
    /// Under the file's routing.
    pub topics: ServedTopics,
    /// One for each topic in a fleet, and otherwise none.
    pub gates: BTreeMap<String, Arc<Gate>>,
}

impl Snapshot {
    /// The topic under the routing in force, which in a fleet need not be the file's.
    pub fn in_force(&self, served: &Arc<ServedTopic>) -> Arc<ServedTopic> {
        let gate = self.gates.get(served.topic().name());
        gate.and_then(|gate| gate.served())
            .unwrap_or_else(|| served.clone())
    }

    fn new(
        loaded: LoadedConfig,
        topics: ServedTopics,
        registry: &Registry,
        fleet: Option<&Arc<Fleet>>,
    ) -> Self {
        let gates = fleet
            .map(|fleet| fleet.configure(&loaded.config, &loaded.errors, &loaded.entries, &topics));
        for served in topics.values().filter(|_| fleet.is_none()) {
            note_without_fleet(&registry.metadata, served);
        }
        Self {
            loaded: Arc::new(loaded),
            topics,
            gates: gates.unwrap_or_default(),
        }
    }

    /// Why the topic cannot take events, if it cannot.
    pub fn unavailable(&self, served: &Arc<ServedTopic>) -> Option<RequestError> {
        let gate_error = || self.gates.get(served.topic().name())?.error();
        self.in_force(served)
            .check_available(&served.topic().state())
            .err()
            .or_else(gate_error)
    }
}

pub struct Gateway {
    pub registry: Arc<Registry>,
    pub metrics: Arc<Metrics>,
    pub fleet: Option<Arc<Fleet>>,
    current: ArcSwap<Snapshot>,
    /// Held from reading the current snapshot until its successor is in place, so that no change is lost.
    changing: tokio::sync::Mutex<()>,
    /// Wakes the task that tends the topics.
    topics_changed: Notify,
    cluster_topics: ClusterTopics,
    lags: lag::Lags,
    /// Lends memory to the requests whose topic has yet to start.
    pub starting: Arc<Account>,
    /// Lends memory to streams, for what they have read and for reports that have yet to be sent.
    pub streams: Arc<Account>,
    pub deliveries: deliveries::Deliveries,
    /// How each topic was last served, even if it has since been removed.
    guarded: Mutex<BTreeMap<String, Guarded>>,
    is_serving: AtomicBool,
    is_stopping: AtomicBool,
    /// Why the file on disk is not the one in force.
    reload_error: Mutex<Option<String>>,
}

impl Gateway {
    pub async fn start(
        loaded: LoadedConfig,
        create_in_memory: Option<CreateInMemory>,
    ) -> Result<Arc<Self>, KafkaError> {
        let metrics = Arc::<Metrics>::default();
        metrics
            .build
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1.0);
        metrics.start_rejections("");
        let registry =
            Registry::start(&loaded.config, Client::new(&loaded.kafka)?, metrics.clone());
        let topics = registry.apply(&loaded.config, &loaded.listed()).await;
        let fleet = match &loaded.config.fleet {
            Some(settings) => Some(Fleet::start(settings, registry.clone()).await),
            None => None,
        };
        let gateway = Self {
            changing: tokio::sync::Mutex::default(),
            cluster_topics: ClusterTopics::new(
                registry.metadata.client().clone(),
                create_in_memory,
            ),
            starting: Account::new(registry.budget.clone()),
            streams: Account::new(registry.budget.clone()),
            current: ArcSwap::from_pointee(Snapshot::new(
                loaded,
                topics,
                &registry,
                fleet.as_ref(),
            )),
            registry,
            metrics,
            topics_changed: Notify::new(),
            lags: lag::Lags::default(),
            deliveries: Default::default(),
            fleet,
            guarded: Mutex::default(),
            is_serving: false.into(),
            is_stopping: false.into(),
            reload_error: Mutex::default(),
        };
        gateway.on_new_snapshot();
        let gateway = Arc::new(gateway);
        tasks::spawn_supervised("topics", gateway.clone().tend_topics());
        tasks::spawn_supervised("lag", gateway.clone().watch_lags());
        Ok(gateway)
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    /// Faster than [`Self::snapshot`], since it leaves the shared reference count alone. A thread has only a few
    /// such fast borrows at a time, so none should be held across an `await`.
    pub fn borrow_snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.current.load()
    }

    /// Resuming comes after the new snapshot is in place, so that no request pairs it with the old routing.
    fn on_new_snapshot(&self) {
        let snapshot = self.snapshot();

        if let Some(Auth::Callers(callers)) = &snapshot.loaded.config.auth {
            for hook in callers
                .webhooks
                .iter()
                .filter(|hook| hook.retry_time().is_some())
            {
                self.metrics.start_deliveries(&hook.name);
            }
        }

        let mut guarded = self.guarded.lock();
        for (name, entry) in &snapshot.loaded.entries {
            self.metrics.start_rejections(name);
            if entry.is_pattern() {
                guarded.insert(name.clone(), Guarded::of(entry));
            }
        }
        for (name, served) in &snapshot.topics {
            guarded.insert(name.clone(), Guarded::of(&served.entry));
            served.topic().set_paused(served.entry.settings.paused);
        }
        self.topics_changed.notify_one();
    }

    /// The producer's view of each of the snapshot's topics, in their order.
    pub async fn topic_statuses(&self, snapshot: &Snapshot) -> Vec<TopicStatus> {
        let keys: Vec<_> = snapshot
            .topics
            .values()
            .map(|served| served.topic().key())
            .collect();
        self.registry
            .producer
            .with_partitions(move |partitions, _| {
                keys.iter().map(|&key| partitions.status(key)).collect()
            })
            .await
    }

    /// The clock of the skew windows.
    pub fn second(&self) -> u64 {
        self.registry.second()
    }

    pub fn mark_serving(&self) {
        self.is_serving.store(true, Relaxed);
    }

    pub fn mark_stopping(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// Waits until the events of callers that have hung up are decided too, and then tells the other replicas.
    pub async fn leave_fleet(&self) {
        while self.registry.budget.used() > 0 {
            tokio::time::sleep(LOOK_AT_BUDGET_EVERY).await;
        }
        if let Some(fleet) = &self.fleet {
            fleet.leave().await;
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub fn reload_error(&self) -> Option<String> {
        self.reload_error.lock().clone()
    }

    pub fn set_reload_error(&self, error: Option<String>) {
        *self.reload_error.lock() = error;
    }

    /// Why no traffic should be sent here. A later outage of Kafka is no reason, since every replica would have it.
    pub fn unready(&self) -> Option<&'static str> {
        if self.is_stopping() {
            Some("stopping")
        } else if !self.registry.metadata.cluster().was_ever_up {
            Some("waiting for Kafka's first answer")
        } else if self
            .fleet
            .as_ref()
            .is_some_and(|fleet| !fleet.has_caught_up())
        {
            Some("waiting for the fleet topic")
        } else if !self.is_serving.load(Relaxed) {
            Some("starting")
        } else {
            None
        }
    }
}
