//! Puts a new configuration in force, unless that could break a key's order or stop the writes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::timeout;

use super::{Gateway, LoadedConfig, Snapshot};
use crate::{
    config::{self, At, Config, ConfigErrors},
    kafka::{Client, TopicLimits},
    replicas::owners::OwnerSettings,
    topics::{ServedTopic, TopicEntry},
};

/// How long a start or a reload waits to compare topics with Kafka. Without an answer it goes on.
const CLUSTER_WAIT: Duration = Duration::from_millis(2500);

/// The topics that a new configuration is to run, each with its entry.
type Wanted = BTreeMap<String, Arc<TopicEntry>>;

pub enum ReloadError {
    /// The file has to change.
    Invalid(ConfigErrors),
    /// A paused topic still has requests under way.
    Draining(ConfigErrors),
    /// Kafka does not accept the new settings, though it may later.
    Unreachable(ConfigErrors),
}

/// What decides where a topic's keys go and who writes them. Changing either can reorder a key.
pub struct Guarded {
    fingerprint: String,
    key_fingerprint: String,
    has_moves: bool,
    partitions: Option<u32>,
    schemas: config::TopicSchemas,
    owner_settings: Option<OwnerSettings>,
}

impl Guarded {
    pub fn of(entry: &TopicEntry) -> Self {
        Self {
            fingerprint: entry.pipeline.fingerprint.clone(),
            key_fingerprint: entry.pipeline.key_fingerprint.clone(),
            has_moves: entry.settings.moves.is_some(),
            partitions: entry.settings.partition_count(),
            schemas: entry.settings.schema.clone(),
            owner_settings: OwnerSettings::of(&entry.settings),
        }
    }

    /// The entry as it would serve this topic, if Kafka and the registry answered as they last did.
    fn complete(
        &self,
        entry: &Arc<TopicEntry>,
        files: &ConfigErrors,
    ) -> Result<Arc<TopicEntry>, String> {
        let mut entry = entry.clone();
        if let Some(schema) = self
            .schemas
            .key_schema
            .clone()
            .filter(|_| self.schemas.key == entry.settings.schema.key)
        {
            entry = entry.with_key_schema(schema, files)?;
        }
        match self.partitions {
            Some(count) => entry.with_count(count, files),
            None => Ok(entry),
        }
    }

    fn is_compatible(&self, other: &Self) -> bool {
        let has_same_owners = match (&self.owner_settings, &other.owner_settings) {
            (Some(own), Some(other)) => own.is_compatible(other),
            (own, other) => own.is_none() && other.is_none(),
        };
        // The fleet goes on with the routing in force until it has moved the keys.
        let can_move = other.has_moves && self.key_fingerprint == other.key_fingerprint;
        (self.fingerprint == other.fingerprint || can_move) && has_same_owners
    }
}

impl Gateway {
    /// Compares the first configuration with Kafka, if it answers in time. A topic that does not fit answers 503
    /// by itself, so the start fails only if no topic could be served.
    pub async fn check_cluster(self: &Arc<Self>) -> Result<(), Box<ConfigErrors>> {
        timeout(CLUSTER_WAIT, self.registry.metadata.refresh())
            .await
            .ok();
        timeout(CLUSTER_WAIT, self.start_exact_names()).await.ok();
        let snapshot = self.snapshot();
        let mut errors = snapshot.loaded.errors.clone();
        let mut misfits = 0;
        for (name, served) in &snapshot.topics {
            let state = served.topic().state();
            // The routing in force may fit where the file's does not, and a move waits for missing partitions.
            if let Some(actual) = state.partition_count()
                && served.entry.settings.moves.is_none()
            {
                misfits += usize::from(!snapshot.loaded.compare(
                    name,
                    actual,
                    &state.limits,
                    &mut errors,
                ));
            }
        }
        if misfits == snapshot.loaded.entries.len() {
            return Err(Box::new(errors));
        }
        if misfits > 0 {
            tracing::error!(
                error = errors.to_string(),
                "some topics answer 503 until this is mended"
            );
        }
        Ok(())
    }

    pub async fn reload(&self, mut loaded: LoadedConfig) -> Result<(), Box<ReloadError>> {
        let _changing = self.changing.lock().await;
        let old = self.snapshot();
        let mut errors = loaded.errors.clone();
        refuse_restart_settings(&old.loaded.config, &loaded.config, &mut errors);
        if let (Some(schemas), Some(earlier)) = (&mut loaded.schemas, &old.loaded.schemas) {
            schemas.inherit(earlier);
        }
        // The cache is shared by now, and must not be filled from another registry.
        if !errors.is_empty() && registry_url(&old.loaded.config) != registry_url(&loaded.config) {
            return Err(Box::new(ReloadError::Invalid(errors)));
        }
        let wanted = self.wanted_topics(&loaded, &old, &mut errors).await;
        let changed = self.guarded_changes(&loaded, &wanted);
        let mut unpaused = BTreeSet::new();
        for name in &changed {
            // A topic that was removed and comes back otherwise is guarded too. It may only have been missing from
            // a file that was half written.
            let entry = entry_of(&loaded, name).expect("a name without an entry has no change");
            let is_paused = entry.settings.paused
                || old
                    .topics
                    .get(name)
                    .is_some_and(|served| served.topic().is_paused());
            if !is_paused && unpaused.insert(&entry.name) {
                let remedy =
                    "set `paused: true` on every replica first, and let consumers catch up";
                errors.add(&At::topic(&entry.name), format!("this changes the routing or the delivery, which could reorder keys; {remedy}"));
            }
        }
        let client = match self.registry.metadata.try_settings(&loaded.kafka).await {
            Ok(client) => client,
            Err(error) => {
                errors.add(
                    &At::top("kafka"),
                    format!("the new settings for Kafka cannot be used: {error}"),
                );
                return Err(Box::new(ReloadError::Unreachable(errors)));
            }
        };
        let is_new = |name: &String| !old.topics.contains_key(name);
        // One tenant's topic that does not fit answers 503 by itself, and must not keep the file from all the others.
        let is_listed_in_kafka =
            |name: &String| !wanted[name].is_pattern() && !wanted[name].settings.is_entrance();
        let unchecked: Vec<_> = wanted
            .keys()
            .filter(|name| is_new(name) || changed.contains(name))
            .filter(|name| is_listed_in_kafka(name))
            .cloned()
            .collect();
        timeout(
            CLUSTER_WAIT,
            compare_with_cluster(&client, &loaded, &unchecked, &mut errors),
        )
        .await
        .ok();
        if !errors.is_empty() {
            return Err(Box::new(ReloadError::Invalid(errors)));
        }

        let rerouted: Vec<_> = changed
            .iter()
            .filter_map(|name| old.topics.get(name))
            .map(|served| served.topic())
            .collect();
        for topic in &rerouted {
            topic.set_paused(true);
            if !topic.is_paused_and_drained() {
                errors.add(
                    &At::topic(topic.name()),
                    "the new routing waits until the paused topic has drained",
                );
            }
        }
        if !errors.is_empty() {
            return Err(Box::new(ReloadError::Draining(errors)));
        }
        for topic in rerouted {
            topic.skew().clear();
        }
        self.guarded
            .lock()
            .retain(|name, _| !changed.contains(name));
        self.put_in_force(loaded, &wanted, &old, &client).await;
        Ok(())
    }

    /// The listed topics, and those that run now and still have an entry.
    async fn wanted_topics(
        &self,
        loaded: &LoadedConfig,
        old: &Snapshot,
        errors: &mut ConfigErrors,
    ) -> Wanted {
        let mut wanted = loaded.listed();
        for (name, served) in &old.topics {
            let Some(entry) = loaded
                .entry_for(name)
                .filter(|_| !wanted.contains_key(name))
            else {
                continue;
            };
            // The entrance is stopped, and the topic starts with its first request.
            if served.entry.settings.is_entrance() {
                continue;
            }
            match self
                .complete(loaded, entry, name, &served.topic().state())
                .await
            {
                Ok(entry) => drop(wanted.insert(name.clone(), entry)),
                Err(error) if !entry.is_pattern() => errors.add(&At::topic(name), error.detail),
                Err(error) => {
                    tracing::warn!(topic = name, cause = error.detail, "a topic is stopped")
                }
            }
        }
        wanted
    }

    /// The topics and patterns that have been served in one way, and would now be served in another. A pattern
    /// counts even if none of its topics has run here, since they may run on other replicas.
    fn guarded_changes(&self, loaded: &LoadedConfig, wanted: &Wanted) -> Vec<String> {
        let mut changed = Vec::new();
        for (name, last) in self.guarded.lock().iter() {
            let entry = match (wanted.get(name), entry_of(loaded, name)) {
                (Some(entry), _) => Ok(entry.clone()),
                (None, Some(entry)) if config::is_pattern(name) => Ok(entry.clone()),
                (None, Some(entry)) => last.complete(entry, &loaded.errors),
                (None, None) => continue,
            };
            if !entry.is_ok_and(|entry| last.is_compatible(&Guarded::of(&entry))) {
                changed.push(name.clone());
            }
        }
        changed
    }

    async fn put_in_force(
        &self,
        loaded: LoadedConfig,
        wanted: &Wanted,
        old: &Snapshot,
        client: &Client,
    ) {
        if let (Some(auth), Some(earlier)) = (&loaded.auth, &old.loaded.auth) {
            auth.inherit(earlier);
        }
        self.registry.metadata.adopt_settings(client);
        let topics = self.registry.apply(&loaded.config, wanted).await;
        // A topic that is new or has grown should not answer 503 merely because Kafka has not been asked since.
        let is_unavailable =
            |served: &Arc<ServedTopic>| served.check_available(&served.topic().state()).is_err();
        if loaded.config.topic_names() != old.loaded.config.topic_names()
            || topics
                .values()
                .filter(|served| !served.entry.is_pattern())
                .any(is_unavailable)
        {
            timeout(CLUSTER_WAIT, self.registry.metadata.refresh())
                .await
                .ok();
        }
        for name in old.loaded.entries.keys() {
            if !loaded.entries.contains_key(name) && !old.topics.contains_key(name) {
                self.metrics.forget(name);
            }
        }
        for served in topics.values() {
            if served.entry.settings.paused {
                served.topic().set_paused(true);
            }
        }
        self.current
            .store(Arc::new(Snapshot::new(loaded, topics, self.fleet.as_ref())));
        self.on_new_snapshot();
    }
}

/// `name` is a topic's or a pattern's.
fn entry_of<'a>(loaded: &'a LoadedConfig, name: &str) -> Option<&'a Arc<TopicEntry>> {
    loaded.entries.get(name).or_else(|| loaded.entry_for(name))
}

async fn compare_with_cluster(
    client: &Client,
    loaded: &LoadedConfig,
    names: &[String],
    errors: &mut ConfigErrors,
) {
    if names.is_empty() {
        return;
    }
    let Ok(metadata) = client.metadata(Some(names)).await else {
        return;
    };
    let mut configs = client.topic_configs(names).await.unwrap_or_default();
    for (name, description) in &metadata.topics {
        if let (Ok(description), Some(topic)) = (description, loaded.config.topics.get(name)) {
            let limits = TopicLimits::new(&configs.remove(name).unwrap_or_default(), &topic.assume);
            loaded.compare(name, description.partitions.len() as u32, &limits, errors);
        }
    }
}

fn registry_url(config: &Config) -> Option<&str> {
    config
        .schema_registry
        .as_ref()
        .map(|registry| registry.url.as_str())
}

fn refuse_restart_settings(old: &Config, new: &Config, errors: &mut ConfigErrors) {
    for (at, differs) in [
        (At::top("listen"), old.listen != new.listen),
        (
            At::top("admin_listen"),
            old.admin_listen != new.admin_listen,
        ),
        (At::top("peers"), old.peers != new.peers),
        (At::top("fleet"), old.fleet != new.fleet),
        (At::top("log"), old.log != new.log),
        (
            At::top("schema_registry").to("url"),
            registry_url(old)
                .zip(registry_url(new))
                .is_some_and(|(old, new)| old != new),
        ),
        (
            At::top("cors_origins"),
            old.cors_origins != new.cors_origins,
        ),
        (
            At::top("kafka").to("producers"),
            old.kafka.producers != new.kafka.producers,
        ),
        (
            At::top("kafka").to("owner_group"),
            old.kafka.owner_group != new.kafka.owner_group,
        ),
    ] {
        if differs {
            errors.add(&at, "a change of this setting needs a restart");
        }
    }
}
