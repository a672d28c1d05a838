//! Starts a topic when a request first reaches it through a pattern, and stops it when it is idle.
//!
//! An entry with an exact name starts in the same way if it needs an answer first, such as Kafka's partition count.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use super::{Gateway, Guarded, LoadedConfig, Snapshot};
use crate::{
    kafka::TopicState,
    model::{ErrorCode, RequestError, quote, reject},
    tasks,
    topics::{ServedTopic, TopicEntry},
};

const TEND_EVERY: Duration = Duration::from_millis(500);
/// A replica's heartbeat lists every topic that it runs, and must fit one record.
const MAX_TOPICS_IN_FLEET: usize = 2500;

/// What to do about a topic that Kafka lacks, where its entry has `create`.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenMissing {
    Report,
    Create,
}

pub enum Start {
    /// The topic was in the current snapshot a moment ago.
    Running,
    /// Kafka lacks the topic, and this entry could create it.
    Creatable(Arc<TopicEntry>),
}

fn missing(name: &str) -> RequestError {
    RequestError::new(
        ErrorCode::UnknownTopic,
        format!("the topic {} does not exist in Kafka", quote(name)),
    )
}

impl Snapshot {
    fn check_room(&self, entry: &TopicEntry) -> Result<(), RequestError> {
        if !entry.is_pattern() {
            return Ok(());
        }
        let limit = entry.settings.topic_limit();
        if self.topics.len() >= limit && self.running_under(&entry.name) >= limit {
            reject!(
                TooManyTopics,
                "{limit} topics that match `{}` are in use, which is its `max_topics`",
                entry.name
            );
        }
        if self.gates.len() >= MAX_TOPICS_IN_FLEET {
            reject!(
                TooManyTopics,
                "{MAX_TOPICS_IN_FLEET} topics are in use, which is the limit for a replica in a fleet"
            );
        }
        Ok(())
    }

    pub fn running_under(&self, entry: &str) -> usize {
        self.topics
            .values()
            .filter(|served| served.entry.name == entry)
            .count()
    }
}

impl Gateway {
    /// The caller's right to the name has been checked.
    pub async fn start_topic(
        self: &Arc<Self>,
        name: &str,
        when_missing: WhenMissing,
    ) -> Result<Start, RequestError> {
        let snapshot = self.snapshot();
        if snapshot.topics.contains_key(name) {
            return Ok(Start::Running);
        }
        let Some(entry) = snapshot.loaded.entry_for(name).cloned() else {
            reject!(UnknownTopic, "the topic {} is not configured", quote(name))
        };
        let exists = self.cluster_topics.exists(name).await?;
        if !exists && entry.settings.create.is_none() {
            return Err(missing(name));
        }
        snapshot.check_room(&entry)?;
        if !exists {
            self.cluster_topics
                .check_creation(&snapshot.loaded.config, &entry, name)?;
            if when_missing == WhenMissing::Report {
                return Ok(Start::Creatable(entry));
            }
        }
        let gateway = self.clone();
        let name = name.to_owned();
        // A start that was cut off halfway would leave a topic that runs and is in no snapshot.
        tasks::run_to_completion(async move {
            let result = gateway
                .describe_and_start(&snapshot.loaded, &entry, &name, when_missing)
                .await;
            if let Err(error) = &result {
                gateway.cluster_topics.remember_error(&name, error);
            }
            result
        })
        .await
    }

    async fn describe_and_start(
        &self,
        loaded: &Arc<LoadedConfig>,
        entry: &Arc<TopicEntry>,
        name: &str,
        when_missing: WhenMissing,
    ) -> Result<Start, RequestError> {
        let _turn = self.cluster_topics.questions.acquire().await;
        if self.snapshot().topics.contains_key(name) {
            return Ok(Start::Running);
        }
        // Requests that waited for their turn share the failure of the one before them.
        self.cluster_topics.exists(name).await?;
        let state = match self.cluster_topics.describe(name, entry).await? {
            Some(state) => state,
            None => {
                self.cluster_topics.forget(name);
                match (&entry.settings.create, when_missing) {
                    (None, _) => return Err(missing(name)),
                    (Some(_), WhenMissing::Report) => return Ok(Start::Creatable(entry.clone())),
                    (Some(_), WhenMissing::Create) => {
                        self.cluster_topics
                            .create(&loaded.config, entry, name)
                            .await?
                    }
                }
            }
        };
        let entry = self.complete(loaded, entry, name, &state).await?;

        let _changing = self.changing.lock().await;
        let snapshot = self.snapshot();
        // After a reload the entry may be another, and the request looks the topic up again.
        if Arc::ptr_eq(&snapshot.loaded, loaded) && !snapshot.topics.contains_key(name) {
            snapshot.check_room(&entry)?;
            self.put_in_snapshot(&snapshot, name, &entry, state).await;
        }
        Ok(Start::Running)
    }

    /// Fills in what the entry leaves to the schema registry and to Kafka.
    pub(super) async fn complete(
        &self,
        loaded: &LoadedConfig,
        entry: &Arc<TopicEntry>,
        name: &str,
        state: &TopicState,
    ) -> Result<Arc<TopicEntry>, RequestError> {
        let entry = loaded.with_key_schema(entry, name).await?;
        if !entry.settings.follows_kafka() {
            return Ok(entry);
        }
        let description = state.description.as_ref().map_err(RequestError::clone)?;
        // In a fleet this is only the count that is wanted. Keys stay where they are until a move takes them on.
        let count = match self.fleet {
            Some(_) => description.partitions.len() as u32,
            None => self.cluster_topics.first_count(name, description),
        };
        entry.with_count(count, &loaded.errors).map_err(|cause| {
            let detail = format!("the topic `{name}` is unavailable, since its {count} partitions do not fit its routing: {cause}");
            RequestError::new(ErrorCode::TopicUnavailable, detail)
        })
    }

    /// Only while `changing` is held.
    async fn put_in_snapshot(
        &self,
        current: &Snapshot,
        name: &str,
        entry: &Arc<TopicEntry>,
        state: TopicState,
    ) {
        let served = self
            .registry
            .add(&current.loaded.config, name, entry, state)
            .await;
        served.topic().set_paused(entry.settings.paused);
        let mut next = current.clone();
        if let Some(fleet) = &self.fleet {
            next.gates.insert(
                name.to_owned(),
                fleet.add_topic(&current.loaded.errors, &served),
            );
        }
        next.topics.insert(name.to_owned(), served);
        self.guarded
            .lock()
            .insert(name.to_owned(), Guarded::of(entry));
        self.current.store(Arc::new(next));
    }

    /// The topic with the snapshot that it runs in, for a route that only describes it.
    pub async fn running_topic(
        self: &Arc<Self>,
        name: &str,
    ) -> Result<(Arc<Snapshot>, Arc<ServedTopic>), RequestError> {
        loop {
            let snapshot = self.snapshot();
            if let Some(served) = snapshot.topics.get(name).cloned() {
                return Ok((snapshot, served));
            }
            if let Start::Creatable(_) = self.start_topic(name, WhenMissing::Report).await? {
                return Err(missing(name));
            }
        }
    }

    /// The names that are served, whether or not they run just now.
    pub async fn servable_names(&self) -> Vec<String> {
        let snapshot = self.snapshot();
        let config = &snapshot.loaded.config;
        let mut names: Vec<_> = snapshot.topics.keys().cloned().collect();
        if !config.patterns.is_empty() {
            names.extend(self.cluster_topics.names().await);
        }
        names.retain(|name| config.entry_name(name).is_some());
        names.sort();
        names.dedup();
        names
    }

    /// Starts the entries with an exact name that could not be started before.
    pub(super) async fn start_exact_names(self: &Arc<Self>) {
        let snapshot = self.snapshot();
        for (name, entry) in &snapshot.loaded.entries {
            if !entry.is_pattern() && !snapshot.topics.contains_key(name) {
                self.start_topic(name, WhenMissing::Report).await.ok();
            }
        }
    }

    async fn stop_idle_topics(&self) {
        let _changing = self.changing.lock().await;
        let current = self.snapshot();
        let mut idle = Vec::new();
        for (name, served) in &current.topics {
            let settings = &served.entry.settings;
            let is_deleted = served.topic().cached().is_missing()
                && current.loaded.entries[&served.entry.name]
                    .settings
                    .starts_on_demand(&served.entry.name);
            let is_idle = served.entry.is_pattern()
                && served.topic().idle_time() >= settings.idle_limit().0
                && !current.gates.get(name).is_some_and(|gate| gate.is_moving());
            if is_deleted || is_idle {
                idle.push(name);
            }
        }
        if idle.is_empty() {
            return;
        }
        let mut next = Snapshot::clone(&current);
        for name in &idle {
            next.topics.remove(*name);
            next.gates.remove(*name);
        }
        self.current.store(Arc::new(next.clone()));
        // A request takes memory and then looks the topic up again. So one that has found it holds memory by now,
        // and the topic stays for its sake. Any later one waits for this lock and starts the topic again.
        for name in idle {
            let served = &current.topics[name];
            let is_deleted = served.topic().cached().is_missing();
            if served.topic().queued_bytes() > 0 && !is_deleted {
                next.topics.insert(name.clone(), served.clone());
                next.gates.extend(
                    current
                        .gates
                        .get(name)
                        .map(|gate| (name.clone(), gate.clone())),
                );
                continue;
            }
            if is_deleted {
                self.cluster_topics.forget(name);
                self.guarded.lock().remove(name);
            }
            if let Some(fleet) = &self.fleet {
                fleet.remove_topic(name);
            }
            self.registry.release(name).await;
        }
        self.current.store(Arc::new(next));
    }

    /// In a fleet, a topic that follows Kafka's count wants a new routing as soon as it has grown.
    async fn follow_growth(&self) {
        let _changing = self.changing.lock().await;
        let before = self.snapshot();
        for (name, served) in &before.topics {
            let entry = &before.loaded.entries[&served.entry.name];
            let state = served.topic().state();
            if entry.settings.follows_kafka()
                && state.partition_count() > served.entry.settings.partition_count()
                && let Ok(grown) = self.complete(&before.loaded, entry, name, &state).await
            {
                self.put_in_snapshot(&self.snapshot(), name, &grown, TopicState::clone(&state))
                    .await;
            }
        }
    }
}

pub(super) async fn keep_tending(gateway: Weak<Gateway>) {
    loop {
        tokio::time::sleep(TEND_EVERY).await;
        let Some(gateway) = gateway.upgrade() else {
            return;
        };
        gateway.start_exact_names().await;
        gateway.stop_idle_topics().await;
        if gateway.fleet.is_some() {
            gateway.follow_growth().await;
        }
    }
}
