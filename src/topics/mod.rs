//! The registry of running topics.
//!
//! A topic is started when a configuration names it or a request reaches it through a pattern. It is changed in
//! place by reloads, and stopped once it is no longer wanted and its last request has ended. Nothing happens merely
//! because a value is dropped.

pub mod cluster_topics;
mod entry;
mod meter;
mod recent_errors;
mod served;
pub mod skew;
mod slice_loads;
mod topic;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use futures_util::future::join_all;
use tokio::sync::Mutex;

pub use self::{
    entry::TopicEntry,
    meter::{Counts, Meter},
    recent_errors::{RecentError, RecentErrors},
    served::{OverflowTopic, ServedTopic, Targets},
    slice_loads::SliceLoads,
    topic::Topic,
};
use crate::{
    config::{self, Config},
    kafka::{CachedTopic, Client, MetadataCache, TopicDescription, TopicState},
    model::{ErrorCode, RequestError},
    producer::{Producer, core::TopicKey},
    replicas::owners::{OwnedTopic, OwnerSettings, Owners},
    system,
    telemetry::metrics::Metrics,
    write::budget::Budget,
};

pub type ServedTopics = BTreeMap<String, Arc<ServedTopic>>;

struct Running {
    topic: Arc<Topic>,
    /// The `topic` label of its metrics.
    label: String,
    /// Set while the topic has `exactly_once` or `order_by`.
    ownership: Option<(OwnerSettings, Arc<OwnedTopic>)>,
    is_wanted: bool,
    /// Whether requests that name another topic may write to it.
    is_side_topic: bool,
    is_entrance: bool,
    /// For an overflow topic, the topic whose events it takes. It runs for as long as that one has a request.
    part_of: Option<String>,
}

type RunningTopics = BTreeMap<String, Running>;

pub struct Registry {
    pub metadata: Arc<MetadataCache>,
    pub producer: Producer,
    pub owners: Owners,
    pub budget: Arc<Budget>,
    pub metrics: Arc<Metrics>,
    pub errors: RecentErrors,
    started: Instant,
    /// Locked for the whole of a start or a stop, so that a name never has two lives at once.
    running: Mutex<RunningTopics>,
}

impl Registry {
    pub fn start(config: &Config, client: Arc<Client>, metrics: Arc<Metrics>) -> Arc<Self> {
        let metadata = MetadataCache::start(client);
        let producer = Producer::start(config, metadata.clone(), metrics.clone());
        let owners = Owners::new(config, producer.clone(), metadata.clone(), metrics.clone());
        Arc::new(Self {
            metadata,
            producer,
            owners,
            budget: Arc::default(),
            errors: RecentErrors::default(),
            metrics,
            started: system::now(),
            running: Mutex::default(),
        })
    }

    /// The clock of the skew windows.
    pub fn second(&self) -> u64 {
        system::elapsed(self.started).as_secs()
    }

    /// Starts and changes topics so that each of `wanted` is served by its entry. The others are stopped later.
    pub async fn apply(
        &self,
        config: &Config,
        wanted: &BTreeMap<String, Arc<TopicEntry>>,
    ) -> ServedTopics {
        self.budget.set_limit(config.limits.memory.0);
        self.producer.configure(config).await;
        let mut running = self.running.lock().await;
        for topic in running.values_mut() {
            topic.is_wanted = false;
        }
        for (_, name) in config.topics.values().flat_map(config::Topic::side_topics) {
            let side = self.want(&mut running, name, name, Source::Kafka).await;
            side.is_side_topic = true;
            if !wanted.contains_key(name) {
                self.metadata
                    .assume(side.topic.cached(), config::Assumed::default());
                self.change_ownership(side, None).await;
            }
        }
        let mut served = ServedTopics::new();
        for (name, entry) in wanted {
            let source = if entry.settings.is_entrance() {
                Source::Entrance
            } else {
                Source::Kafka
            };
            served.insert(
                name.clone(),
                self.serve(&mut running, config, name, entry, source).await,
            );
        }
        served
    }

    /// Starts one topic that Kafka has just described, or changes it if it still runs.
    pub async fn add(
        &self,
        config: &Config,
        name: &str,
        entry: &Arc<TopicEntry>,
        state: TopicState,
    ) -> Arc<ServedTopic> {
        let mut running = self.running.lock().await;
        self.serve(
            &mut running,
            config,
            name,
            entry,
            Source::Described(Box::new(state)),
        )
        .await
    }

    /// Lets the topic stop once its last request has ended.
    pub async fn release(&self, name: &str) {
        for (own, topic) in self.running.lock().await.iter_mut() {
            if own == name || topic.part_of.as_deref() == Some(name) {
                topic.is_wanted = topic.is_side_topic;
            }
        }
    }

    /// Stands in for a topic that has not been created yet, so that a request can be routed and checked first.
    /// Nothing can be written to it.
    pub async fn stand_in(&self, name: &str, entry: &Arc<TopicEntry>) -> Arc<ServedTopic> {
        let missing = RequestError::new(
            ErrorCode::UnknownTopic,
            "the topic has not been created yet",
        );
        let cached = CachedTopic::new(
            name,
            TopicState::new(Err(missing), Arc::default(), entry.settings.assume),
        );
        let topic = Arc::new(Topic::new(cached, TopicKey::default(), self.budget.clone()));
        let targets = targets(&*self.running.lock().await, topic, &entry.settings);
        Arc::new(ServedTopic::new(
            entry.clone(),
            entry.pipeline.clone(),
            targets,
            None,
            &entry.name,
            &self.metrics,
        ))
    }

    async fn serve(
        &self,
        running: &mut RunningTopics,
        config: &Config,
        name: &str,
        entry: &Arc<TopicEntry>,
        source: Source,
    ) -> Arc<ServedTopic> {
        let label = entry.label(name);
        let own = self.want(running, name, label, source).await;
        self.metadata
            .assume(own.topic.cached(), entry.settings.assume);
        self.change_ownership(own, OwnerSettings::of(&entry.settings))
            .await;
        own.topic.skew().limit_memory(skew_memory(config, entry));
        let ownership = own.ownership.clone();
        let topic = own.topic.clone();
        let overflow = self.serve_overflow(running, &topic, entry).await;
        let targets = targets(running, topic, &entry.settings);
        let served = ServedTopic::new(
            entry.clone(),
            entry.pipeline.clone(),
            targets,
            ownership,
            label,
            &self.metrics,
        );
        Arc::new(served.with_overflow(overflow))
    }

    async fn serve_overflow(
        &self,
        running: &mut RunningTopics,
        topic: &Topic,
        entry: &TopicEntry,
    ) -> Option<OverflowTopic> {
        let name = entry.settings.overflow_topic(topic.name())?;
        let label = entry.label(topic.name());
        let overflow = self
            .want(
                running,
                &name,
                &entry.settings.overflow_topic(label)?,
                Source::Kafka,
            )
            .await;
        overflow.part_of = Some(topic.name().to_owned());
        overflow.topic.cached().do_not_warn();
        self.metadata.assume(
            overflow.topic.cached(),
            entry.settings.assume.for_overflow(),
        );
        let keys = (topic.key(), overflow.topic.key());
        self.producer
            .tell(move |partitions, _| partitions.set_overflow_topic(keys.0, keys.1));
        self.change_ownership(overflow, OwnerSettings::of(&entry.settings))
            .await;
        let owned = overflow.ownership.as_ref().map(|(_, owned)| owned.clone());
        Some(OverflowTopic::new(
            overflow.topic.clone(),
            owned,
            overflow.label.clone(),
            label,
            &self.metrics,
        ))
    }

    async fn want<'a>(
        &self,
        running: &'a mut RunningTopics,
        name: &str,
        label: &str,
        source: Source,
    ) -> &'a mut Running {
        // A reload that makes an entrance of a topic, or the reverse, has waited until it was paused and drained.
        let is_entrance = matches!(source, Source::Entrance);
        if let Some(other) = running
            .get(name)
            .filter(|other| other.is_entrance != is_entrance)
        {
            self.stop_topic(name, other).await;
            running.remove(name);
        }
        if !running.contains_key(name) {
            running.insert(name.to_owned(), self.start_topic(name, label, source).await);
        }
        let topic = running.get_mut(name).expect("the topic has been started");
        topic.is_wanted = true;
        if topic.label != label {
            self.metrics.forget(name);
            topic.label = label.to_owned();
            self.producer.set_label(topic.topic.key(), label).await;
        }
        topic
    }

    async fn start_topic(&self, name: &str, label: &str, source: Source) -> Running {
        let is_entrance = matches!(source, Source::Entrance);
        let cached = match source {
            Source::Kafka => self.metadata.add_topic(name),
            Source::Described(state) => self.metadata.add_known_topic(name, *state),
            Source::Entrance => {
                let no_partitions = Ok(TopicDescription::default());
                CachedTopic::new(
                    name,
                    TopicState::new(no_partitions, Arc::default(), config::Assumed::default()),
                )
            }
        };
        let key = self.producer.add_topic(cached.clone(), label).await;
        Running {
            topic: Arc::new(Topic::new(cached, key, self.budget.clone())),
            label: label.to_owned(),
            ownership: None,
            is_wanted: true,
            is_side_topic: false,
            part_of: None,
            is_entrance,
        }
    }

    /// The old owner has stopped before the new one starts, or the two would fence each other.
    async fn change_ownership(&self, running: &mut Running, wanted: Option<OwnerSettings>) {
        if let (Some((settings, owned)), Some(wanted)) = (&mut running.ownership, &wanted)
            && settings.is_compatible(wanted)
        {
            owned.configure(wanted).await;
            *settings = wanted.clone();
            return;
        }
        let key = running.topic.key();
        if let Some((_, owned)) = running.ownership.take() {
            self.owners.stop(&owned).await;
        }
        match wanted {
            Some(settings) => {
                let cached = running.topic.cached().clone();
                let owned = self
                    .owners
                    .start(cached, key, &settings, &running.label)
                    .await;
                running.ownership = Some((settings, owned));
            }
            None => {
                self.producer
                    .with_partitions(move |partitions, _| partitions.set_filters(key, None))
                    .await
            }
        }
    }

    /// Stops the topics that are no longer wanted and have no request. The budget signals when another has none.
    pub async fn stop_unused(&self) {
        let mut running = self.running.lock().await;
        for topic in running.values().filter(|topic| !topic.is_wanted) {
            topic.topic.watch_drain();
        }
        let is_drained = |topic: &Running| topic.topic.queued_bytes() == 0;
        // A request is charged to the topic that it names, but may still write to that topic's side topics.
        let all_are_drained = running
            .values()
            .filter(|topic| !topic.is_wanted)
            .all(is_drained);
        let can_stop = |topic: &Running| {
            !topic.is_wanted
                && is_drained(topic)
                && (all_are_drained || (!topic.is_side_topic && topic.part_of.is_none()))
        };
        let unused: Vec<_> = running.extract_if(.., |_, topic| can_stop(topic)).collect();
        join_all(
            unused
                .iter()
                .map(|(name, topic)| self.stop_topic(name, topic)),
        )
        .await;
    }

    async fn stop_topic(&self, name: &str, running: &Running) {
        if let Some((_, owned)) = &running.ownership {
            self.owners.stop(owned).await;
        }
        self.producer.remove_topic(running.topic.key()).await;
        self.metadata.remove_topic(name);
        if running.label == name {
            self.metrics.forget(name);
        }
    }

    /// Gives up every owned partition, as the process ends.
    pub async fn hand_over(&self) {
        let running = self.running.lock().await;
        let owned = running
            .values()
            .filter_map(|topic| topic.ownership.as_ref());
        join_all(owned.map(|(_, owned)| self.owners.stop(owned))).await;
    }
}

/// Where a topic that starts gets its metadata from.
enum Source {
    Kafka,
    Described(Box<TopicState>),
    Entrance,
}

fn targets(running: &RunningTopics, own: Arc<Topic>, settings: &config::Topic) -> Targets {
    let side = |name: &str| Some(running.get(name)?.topic.clone());
    Targets::new(
        own,
        settings.dead_letter_topic().and_then(side),
        settings.schema_change_topic().and_then(side),
    )
}

/// Listed topics share one allowance, and the most that all patterns can run share another.
fn skew_memory(config: &Config, entry: &TopicEntry) -> usize {
    let sharers = if entry.is_pattern() {
        config
            .patterns
            .iter()
            .map(|pattern| config.topics[pattern].topic_limit())
            .sum()
    } else {
        config.topics.len() - config.patterns.len()
    };
    skew::MEMORY / sharers.max(1)
}
