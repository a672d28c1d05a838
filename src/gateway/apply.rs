//! Puts a configuration in force, at the start or on a reload, unless that could break a key's order.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use super::{Gateway, Served, Setup, Snapshot};
use crate::{
    config::{At, Config, ConfigErrors},
    ingest::Ingest,
    metrics::Metrics,
    once::{Once, Promises},
};

/// How long a start or a reload waits to compare new topics with Kafka. Without an answer it goes on.
const CLUSTER_WAIT: Duration = Duration::from_millis(2500);

pub struct Rejected {
    pub errors: ConfigErrors,
    /// Whether waiting is all that it takes, since a paused topic is still draining.
    pub is_temporary: bool,
}

/// Owners whose promises are unchanged are taken over from `old`, with their windows.
pub(super) fn snapshot(
    setup: Setup,
    old: Option<&Snapshot>,
    ingest: &Ingest,
    metrics: &Metrics,
) -> Snapshot {
    let mut topics = BTreeMap::new();
    for (name, config) in &setup.config.topics {
        let mut served = Served::new(name, config, setup.decoders[name].clone(), ingest, metrics);
        served.once = Promises::of(config).map(|promises| {
            let running = old
                .and_then(|old| old.topics.get(name)?.once.clone())
                .filter(|once| once.promises == promises);
            running.unwrap_or_else(|| {
                Once::start(
                    promises,
                    served.topic().clone(),
                    &setup.config,
                    ingest,
                    metrics,
                )
            })
        });
        topics.insert(name.clone(), served);
    }
    Snapshot { topics, setup }
}

impl Gateway {
    /// Compares the first configuration with Kafka, if it answers in time.
    pub fn check_cluster(&self) -> Result<(), Box<ConfigErrors>> {
        let current = self.current.load_full();
        let mut errors = current.setup.errors.clone();
        self.compare_with_cluster(&current.setup, current.topics.keys().collect(), &mut errors);
        if errors.is_empty() {
            Ok(())
        } else {
            Err(Box::new(errors))
        }
    }

    pub fn reload(&self, setup: Setup) -> Result<(), Box<Rejected>> {
        let (old, mut errors) = (self.current.load_full(), setup.errors.clone());
        refuse_restart_settings(&old.setup.config, &setup.config, &mut errors);
        // Changing who writes a partition can reorder keys just as moving them does.
        let placing = |setup: &Setup, name: &String| {
            Some((
                setup.decoders.get(name)?.fingerprint.clone(),
                Promises::of(&setup.config.topics[name]),
            ))
        };
        let changed = |name: &&String| placing(&old.setup, name) != placing(&setup, name);
        let changed: Vec<_> = setup.decoders.keys().filter(changed).collect();
        // Holding the states keeps what is learnt of new topics until the snapshot takes them over.
        let states: Vec<_> = setup
            .topic_names()
            .iter()
            .map(|name| self.ingest.topic(name))
            .collect();
        self.compare_with_cluster(&setup, changed.clone(), &mut errors);

        let rerouted: Vec<_> = changed
            .into_iter()
            .filter_map(|name| Some((name, old.topics.get(name)?.topic())))
            .collect();
        for (name, topic) in &rerouted {
            if !topic.paused.load(SeqCst) && !setup.config.topics[*name].paused {
                let way_out =
                    "set `paused: true` on every replica first, and let consumers catch up";
                errors.add(
                    &At::topic(name),
                    format!("this changes the routing or the delivery, which could reorder keys; {way_out}"),
                );
            }
        }
        if !errors.is_empty() {
            return Err(Box::new(Rejected {
                errors,
                is_temporary: false,
            }));
        }
        rerouted
            .iter()
            .for_each(|(_, topic)| topic.paused.store(true, SeqCst));
        for (name, _) in rerouted
            .iter()
            .filter(|(_, topic)| !topic.is_paused_and_drained())
        {
            errors.add(
                &At::topic(name),
                "the new routing waits until the paused topic has drained",
            );
        }
        if !errors.is_empty() {
            return Err(Box::new(Rejected {
                errors,
                is_temporary: true,
            }));
        }
        rerouted
            .iter()
            .for_each(|(_, topic)| *topic.skew.lock() = Default::default());

        setup
            .auth
            .iter()
            .zip(&old.setup.auth)
            .for_each(|(auth, earlier)| auth.inherit(earlier));
        self.current.store(Arc::new(snapshot(
            setup,
            Some(&old),
            &self.ingest,
            &self.metrics,
        )));
        self.configure();
        drop(states);
        Ok(())
    }

    /// Brings the state that outlives snapshots in line with the current one.
    pub(super) fn configure(&self) {
        let current = self.current.load();
        let config = &current.setup.config;
        self.ingest.configure(config, &current.setup.connection);
        for (name, served) in &current.topics {
            let partitions = served
                .decoder
                .router
                .highest
                .as_ref()
                .map_or(0, |(highest, _)| highest + 1);
            served.topic().update(|view| {
                (view.assumed, view.configured_partitions) =
                    (config.topics[name].assume, partitions)
            });
            // Resuming comes after the new snapshot, so that no request pairs it with the old routing.
            served
                .topic()
                .paused
                .store(config.topics[name].paused, SeqCst);
        }
    }

    fn compare_with_cluster(&self, setup: &Setup, names: Vec<&String>, errors: &mut ConfigErrors) {
        if !names.is_empty() {
            self.ingest.observer.refresh(CLUSTER_WAIT);
        }
        for name in names {
            let view = self.ingest.topic(name).view.load();
            view.actual_partitions()
                .into_iter()
                .for_each(|actual| setup.compare(name, actual, &view.limits, errors));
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
        (At::top("log"), old.log != new.log),
        (
            At::top("cors_origins"),
            old.cors_origins != new.cors_origins,
        ),
        (
            At::top("kafka").to("producers"),
            old.kafka.producers != new.kafka.producers,
        ),
    ] {
        if differs {
            errors.add(&at, "a change of this setting needs a restart");
        }
    }
}
