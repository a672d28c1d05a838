//! Puts a new configuration in force, unless that could break a key's order or stop the writes.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Gateway, Setup, Snapshot};
use crate::{
    cluster::OwnerSettings,
    config::{At, Config, ConfigErrors},
    kafka::{Client, TopicLimits},
    topics::ServedTopic,
};

/// How long a start or a reload waits to compare topics with Kafka. Without an answer it goes on.
const CLUSTER_WAIT: Duration = Duration::from_millis(2500);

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
    owner_settings: Option<OwnerSettings>,
}

impl Guarded {
    pub fn of(setup: &Setup, topic: &str) -> Self {
        Self {
            fingerprint: setup.decoders[topic].fingerprint.clone(),
            key_fingerprint: setup.decoders[topic].key_fingerprint.clone(),
            has_moves: setup.config.topics[topic].moves.is_some(),
            owner_settings: OwnerSettings::of(&setup.config.topics[topic]),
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
    pub async fn check_cluster(&self) -> Result<(), Box<ConfigErrors>> {
        timeout(CLUSTER_WAIT, self.registry.metadata.refresh())
            .await
            .ok();
        let snapshot = self.snapshot();
        let mut errors = snapshot.setup.errors.clone();
        let mut misfits = 0;
        for (name, served) in &snapshot.topics {
            let state = served.topic().state();
            // The routing in force may fit where the file's does not, and a move waits for missing partitions.
            if let Some(actual) = state.partition_count()
                && snapshot.setup.config.topics[name].moves.is_none()
            {
                misfits += usize::from(!snapshot.setup.compare(
                    name,
                    actual,
                    &state.limits,
                    &mut errors,
                ));
            }
        }
        if misfits == snapshot.topics.len() {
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

    pub async fn reload(&self, setup: Setup) -> Result<(), Box<ReloadError>> {
        let old = self.snapshot();
        let mut errors = setup.errors.clone();
        refuse_restart_settings(&old.setup.config, &setup.config, &mut errors);
        let changed = self.guarded_changes(&setup);
        for name in &changed {
            // A topic that was removed and comes back otherwise is guarded too. It may only have been missing from
            // a file that was half written.
            let is_paused = setup.config.topics[name].paused
                || old
                    .topics
                    .get(name)
                    .is_some_and(|served| served.topic().is_paused());
            if !is_paused {
                let remedy =
                    "set `paused: true` on every replica first, and let consumers catch up";
                errors.add(&At::topic(name), format!("this changes the routing or the delivery, which could reorder keys; {remedy}"));
            }
        }
        let client = match self.registry.metadata.try_settings(&setup.kafka).await {
            Ok(client) => client,
            Err(error) => {
                errors.add(
                    &At::top("kafka"),
                    format!("the new settings for Kafka cannot be used: {error}"),
                );
                return Err(Box::new(ReloadError::Unreachable(errors)));
            }
        };
        let is_new = |name: &&String| !old.topics.contains_key(*name);
        let unchecked: Vec<_> = setup
            .decoders
            .keys()
            .filter(is_new)
            .chain(&changed)
            .cloned()
            .collect();
        timeout(
            CLUSTER_WAIT,
            compare_with_cluster(&client, &setup, &unchecked, &mut errors),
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
        self.put_in_force(setup, &old, &client).await;
        Ok(())
    }

    fn guarded_changes(&self, setup: &Setup) -> Vec<String> {
        let guarded = self.guarded.lock();
        let has_changed = |name: &&String| {
            guarded
                .get(*name)
                .is_some_and(|last| !last.is_compatible(&Guarded::of(setup, name)))
        };
        setup.decoders.keys().filter(has_changed).cloned().collect()
    }

    async fn put_in_force(&self, setup: Setup, old: &Snapshot, client: &Client) {
        if let (Some(auth), Some(earlier)) = (&setup.auth, &old.setup.auth) {
            auth.inherit(earlier);
        }
        self.registry.metadata.adopt_settings(client);
        let topics = self.registry.apply(&setup.config, &setup.decoders).await;
        // A topic that is new or has grown should not answer 503 merely because Kafka has not been asked since.
        let is_unavailable =
            |served: &Arc<ServedTopic>| served.check_available(&served.topic().state()).is_err();
        if setup.config.topic_names() != old.setup.config.topic_names()
            || topics.values().any(is_unavailable)
        {
            timeout(CLUSTER_WAIT, self.registry.metadata.refresh())
                .await
                .ok();
        }
        for (name, served) in &topics {
            if setup.config.topics[name].paused {
                served.topic().set_paused(true);
            }
        }
        self.current
            .store(Arc::new(Snapshot::new(setup, topics, self.fleet.as_ref())));
        self.on_new_snapshot();
    }
}

async fn compare_with_cluster(
    client: &Client,
    setup: &Setup,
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
        if let (Ok(description), Some(topic)) = (description, setup.config.topics.get(name)) {
            let limits = TopicLimits::new(&configs.remove(name).unwrap_or_default(), &topic.assume);
            setup.compare(name, description.partitions.len() as u32, &limits, errors);
        }
    }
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
