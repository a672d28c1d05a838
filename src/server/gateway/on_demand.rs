//! Starts a topic when a request first reaches it through a pattern.
//!
//! An entry with an exact name starts in the same way if it needs an answer first, such as Kafka's partition count.

use std::{collections::BTreeMap, sync::Arc};

use super::{Gateway, Guarded, LoadedConfig, Snapshot};
use crate::{
    kafka::{TopicDescription, TopicState},
    model::{ErrorCode, RequestError, quote, reject},
    replicas::fleet::note_without_fleet,
    tasks,
    topics::{ServedTopic, TopicEntry},
};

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
    /// Counts all the topics that one request would create, so that none is made for a request that is refused.
    pub fn check_creation(&self, names: &[String]) -> Result<(), RequestError> {
        let loaded = &self.snapshot().loaded;
        let mut by_entry = BTreeMap::<_, Vec<_>>::new();
        for name in names {
            by_entry
                .entry(loaded.config.entry_name(name))
                .or_default()
                .push(name.as_str());
        }
        for (entry, names) in by_entry {
            if let Some(entry) = entry.and_then(|entry| loaded.entries.get(entry)) {
                self.cluster_topics
                    .check_creation(&loaded.config, entry, &names)?;
            }
        }
        Ok(())
    }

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
                .check_creation(&snapshot.loaded.config, &entry, &[name])?;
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
        // This is only the count that is wanted. Keys stay where they are until a move takes them on.
        let count = description.partitions.len() as u32;
        entry.with_count(count, &loaded.errors).map_err(|cause| {
            let detail = format!("the topic `{name}` is unavailable, since its {count} partitions do not fit its routing: {cause}");
            RequestError::new(ErrorCode::TopicUnavailable, detail)
        })
    }

    /// Only while `changing` is held.
    pub(super) async fn put_in_snapshot(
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
        served.topic().mark_used();
        let mut next = current.clone();
        match &self.fleet {
            Some(fleet) => drop(next.gates.insert(name.to_owned(), fleet.add_topic(&served))),
            None => note_without_fleet(&self.registry.metadata, &served),
        }
        next.topics.insert(name.to_owned(), served);
        self.guarded
            .lock()
            .insert(name.to_owned(), Guarded::of(entry));
        self.current.store(Arc::new(next));
        self.topics_changed.notify_one();
    }

    /// The topic with the snapshot that it runs in, for a route that only describes it.
    pub async fn running_topic(
        self: &Arc<Self>,
        name: &str,
    ) -> Result<(Arc<Snapshot>, Arc<ServedTopic>), RequestError> {
        loop {
            let snapshot = self.snapshot();
            if let Some(served) = snapshot.topics.get(name).cloned() {
                if let Some(gate) = snapshot.gates.get(name) {
                    gate.wait_for_first_routing().await;
                }
                return Ok((snapshot, served));
            }
            if let Start::Creatable(_) = self.start_topic(name, WhenMissing::Report).await? {
                return Err(missing(name));
            }
        }
    }

    /// The counts of a topic's partitions and replicas, without starting it. They are 0 while Kafka has not said them.
    pub fn shape_of(&self, name: &str) -> (usize, usize) {
        let running = self
            .snapshot()
            .topics
            .get(name)
            .map(|served| served.topic().state());
        let described = running
            .as_ref()
            .and_then(|state| state.description.as_ref().ok());
        described.map_or_else(
            || self.cluster_topics.shape_of(name),
            TopicDescription::shape,
        )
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
}
