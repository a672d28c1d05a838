//! The registry of running topics.
//!
//! A topic is started when a configuration first names it, changed in place by reloads, and stopped once no
//! configuration names it and its last request has ended. Nothing happens merely because a value is dropped.

mod served;
mod topic;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::sync::Mutex;

pub use self::{
    served::{ServedTopic, Targets},
    topic::Topic,
};
use crate::{
    budget::Budget,
    cluster::{OwnedTopic, OwnerSettings, Owners},
    config::Config,
    formats::Decoder,
    kafka::{Client, MetadataCache},
    metrics::Metrics,
    producer::Producer,
    skew, tasks,
};

const STOP_UNUSED_EVERY: Duration = Duration::from_millis(250);

pub type ServedTopics = BTreeMap<String, Arc<ServedTopic>>;

struct Entry {
    topic: Arc<Topic>,
    /// Set while the topic has `exactly_once` or `order_by`.
    ownership: Option<(OwnerSettings, Arc<OwnedTopic>)>,
    /// Whether the configuration in force names it.
    is_wanted: bool,
}

pub struct Registry {
    pub metadata: Arc<MetadataCache>,
    pub producer: Producer,
    pub owners: Owners,
    pub budget: Arc<Budget>,
    pub metrics: Arc<Metrics>,
    started: Instant,
    /// Locked for the whole of a start or a stop, so that a name never has two lives at once.
    entries: Mutex<BTreeMap<String, Entry>>,
}

impl Registry {
    pub fn start(config: &Config, client: Arc<Client>, metrics: Arc<Metrics>) -> Arc<Self> {
        let metadata = MetadataCache::start(client);
        let producer = Producer::start(config, metadata.clone(), metrics.clone());
        let owners = Owners::new(config, producer.clone(), metadata.clone(), metrics.clone());
        let registry = Arc::new(Self {
            metadata,
            producer,
            owners,
            budget: Arc::default(),
            metrics,
            started: Instant::now(),
            entries: Mutex::default(),
        });
        tasks::spawn_supervised("topics", keep_stopping_unused(Arc::downgrade(&registry)));
        registry
    }

    /// The clock of the skew windows.
    pub fn second(&self) -> u64 {
        self.started.elapsed().as_secs()
    }

    /// Starts and changes topics to match the configuration. Those that it does not name are stopped later.
    pub async fn apply(
        &self,
        config: &Config,
        decoders: &BTreeMap<String, Arc<Decoder>>,
    ) -> ServedTopics {
        self.budget.set_limit(config.limits.memory.0);
        self.producer.configure(config).await;
        let mut entries = self.entries.lock().await;
        for entry in entries.values_mut() {
            entry.is_wanted = false;
        }
        for name in config.topic_names() {
            if !entries.contains_key(&name) {
                let topic = self.start_topic(&name).await;
                entries.insert(
                    name.clone(),
                    Entry {
                        topic,
                        ownership: None,
                        is_wanted: true,
                    },
                );
            }
            let entry = entries.get_mut(&name).expect("the topic has been started");
            entry.is_wanted = true;
            let settings = config.topics.get(&name);
            self.metadata.assume(
                entry.topic.cached(),
                settings.map(|topic| topic.assume).unwrap_or_default(),
            );
            self.change_ownership(entry, settings.and_then(OwnerSettings::of))
                .await;
        }

        let mut served = ServedTopics::new();
        let skew_memory = skew::MEMORY / config.topics.len().max(1);
        for (name, settings) in &config.topics {
            let topic = |name: &str| entries[name].topic.clone();
            let targets = Targets::new(
                topic(name),
                settings.dead_letter_topic().map(topic),
                settings.schema_change_topic().map(topic),
            );
            entries[name].topic.skew().limit_memory(skew_memory);
            let ownership = entries[name].ownership.clone();
            served.insert(
                name.clone(),
                Arc::new(ServedTopic::new(
                    decoders[name].clone(),
                    targets,
                    ownership,
                    &self.metrics,
                )),
            );
        }
        served
    }

    async fn start_topic(&self, name: &str) -> Arc<Topic> {
        let cached = self.metadata.add_topic(name);
        let key = self.producer.add_topic(cached.clone()).await;
        Arc::new(Topic::new(cached, key, self.budget.clone(), &self.metrics))
    }

    /// The old owner has stopped before the new one starts, or the two would fence each other.
    async fn change_ownership(&self, entry: &mut Entry, wanted: Option<OwnerSettings>) {
        if let (Some((running, owned)), Some(wanted)) = (&mut entry.ownership, &wanted)
            && running.is_compatible(wanted)
        {
            owned.configure(wanted).await;
            *running = wanted.clone();
            return;
        }
        let key = entry.topic.key();
        if let Some((_, owned)) = entry.ownership.take() {
            self.owners.stop(&owned).await;
        }
        match wanted {
            Some(settings) => {
                let owned = self
                    .owners
                    .start(entry.topic.cached().clone(), key, &settings)
                    .await;
                entry.ownership = Some((settings, owned));
            }
            None => {
                self.producer
                    .with_partitions(move |partitions, _| partitions.set_filters(key, None))
                    .await
            }
        }
    }

    async fn stop_unused(&self) {
        let mut entries = self.entries.lock().await;
        // A request is charged to the topic that it names, but may still write to that topic's side topics.
        if entries
            .values()
            .any(|entry| !entry.is_wanted && entry.topic.queued_bytes() > 0)
        {
            return;
        }
        let unused: Vec<_> = entries
            .extract_if(.., |_, entry| !entry.is_wanted)
            .collect();
        join_all(
            unused
                .iter()
                .map(|(name, entry)| self.stop_topic(name, entry)),
        )
        .await;
    }

    async fn stop_topic(&self, name: &str, entry: &Entry) {
        if let Some((_, owned)) = &entry.ownership {
            self.owners.stop(owned).await;
        }
        self.producer.remove_topic(entry.topic.key()).await;
        self.metadata.remove_topic(name);
        self.metrics.forget(name);
    }

    /// Gives up every owned partition, as the process ends.
    pub async fn hand_over(&self) {
        let entries = self.entries.lock().await;
        let owned = entries
            .values()
            .filter_map(|entry| entry.ownership.as_ref());
        join_all(owned.map(|(_, owned)| self.owners.stop(owned))).await;
    }
}

async fn keep_stopping_unused(registry: Weak<Registry>) {
    loop {
        tokio::time::sleep(STOP_UNUSED_EVERY).await;
        let Some(registry) = registry.upgrade() else {
            return;
        };
        registry.stop_unused().await;
    }
}
