//! Puts a new configuration in force, unless that could break a key's order or stop the writes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Gateway, LoadedConfig, Snapshot, guard};
use crate::{
    config::{At, Config, ConfigErrors},
    kafka::{Client, TopicLimits},
    topics::{ServedTopic, TopicEntry},
};

/// How long a start or a reload waits to compare topics with Kafka. Without an answer it goes on.
const CLUSTER_WAIT: Duration = Duration::from_millis(2500);

const LOOK_FOR_PAUSE_EVERY: Duration = Duration::from_millis(20);

/// The topics that a new configuration is to run, each with its entry.
pub(super) type Wanted = BTreeMap<String, Arc<TopicEntry>>;

pub enum ReloadError {
    /// The file has to change.
    Invalid(ConfigErrors),
    /// A paused topic still has requests under way, or a topic has deferred events.
    Draining(ConfigErrors),
    /// Kafka does not accept the new settings, though it may later.
    Unreachable(ConfigErrors),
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
        guard::refuse_unpaused(&changed, &old, &loaded, &mut errors);

        if errors.is_empty() {
            self.refuse_stranding(&changed, &old, &loaded, &mut errors);
            if !errors.is_empty() {
                return Err(Box::new(ReloadError::Draining(errors)));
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
        let unchecked = unchecked_topics(&wanted, &changed, &old);
        let compared = compare_with_cluster(&client, &loaded, &unchecked, &mut errors);
        timeout(CLUSTER_WAIT, compared).await.ok();
        if !errors.is_empty() {
            return Err(Box::new(ReloadError::Invalid(errors)));
        }

        guard::pause_and_refuse_undrained(&changed, &old, &mut errors);
        if !errors.is_empty() {
            return Err(Box::new(ReloadError::Draining(errors)));
        }
        timeout(
            CLUSTER_WAIT,
            self.wait_for_pauses_on_record(&changed, &wanted),
        )
        .await
        .ok();
        for name in &changed {
            self.guarded.lock().remove(name);
            if let Some(served) = old.topics.get(name) {
                served.topic().skew().clear(self.second());
            }
        }
        self.put_in_force(loaded, &wanted, &old, &client).await;
        Ok(())
    }

    /// One edit may both change a topic and resume it. Were it to come before the fleet topic knows of the pause, the
    /// change would wait for another.
    async fn wait_for_pauses_on_record(&self, changed: &[String], wanted: &Wanted) {
        let Some(fleet) = &self.fleet else { return };
        for name in changed {
            let is_resumed = wanted.get(name).is_some_and(|entry| !entry.settings.paused);
            while is_resumed && !fleet.has_recorded_pause(name) {
                tokio::time::sleep(LOOK_FOR_PAUSE_EVERY).await;
            }
        }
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
        self.current.store(Arc::new(Snapshot::new(
            loaded,
            topics,
            &self.registry,
            self.fleet.as_ref(),
        )));
        self.on_new_snapshot();
    }
}

/// The listed topics that are new or changed. One tenant's topic that does not fit answers 503 by itself, and must not
/// keep the file from all the others, so those of patterns are left out.
fn unchecked_topics(wanted: &Wanted, changed: &[String], old: &Snapshot) -> Vec<String> {
    let mut names = Vec::new();
    for (name, entry) in wanted {
        let is_listed_in_kafka = !entry.is_pattern() && !entry.settings.is_entrance();
        if is_listed_in_kafka && (changed.contains(name) || !old.topics.contains_key(name)) {
            names.push(name.clone());
        }
    }
    names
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
