//! `keyway check`

mod fleet;
mod overflow;
mod owners;
mod schemas;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Context;

use super::{load, print};
use crate::{
    config::{self, At, ConfigErrors, Delivery},
    kafka::{
        Address, BrokerConnection, Client, KafkaError, TopicConfigs, TopicDescription, TopicLimits,
        init_producer_id,
    },
    replicas::owners::OwnerSettings,
    server::gateway::LoadedConfig,
};

/// From this many topics with owners, one group for all saves enough heartbeats to be worth the setting.
const ADVISE_OWNER_GROUP_FROM: usize = 10;

#[derive(clap::Args)]
pub struct Check {
    /// The configuration file
    #[arg(long, value_name = "FILE", env = "KEYWAY_CONFIG")]
    config: PathBuf,
    /// Check the file alone, without Kafka
    #[arg(long)]
    offline: bool,
    /// Also print the file's settings, without their secrets
    #[arg(long)]
    show: bool,
}

impl Check {
    pub async fn run(self) -> anyhow::Result<bool> {
        let loaded = load(&self.config)?;
        if self.show {
            print(format!("{:#}\n", loaded.shown));
        }
        describe(&loaded);
        let mut errors = loaded.errors.clone();
        if !self.offline {
            let mut check = ClusterCheck {
                client: Client::new(&loaded.kafka)?,
                loaded: &loaded,
                errors: &mut errors,
                has_probed: false,
            };
            check.run().await.context("cannot use Kafka")?;
        }
        if !errors.is_empty() {
            eprintln!("{errors}");
            return Ok(false);
        }
        let ending = if self.offline {
            "; Kafka was not asked"
        } else {
            ", and matches the cluster"
        };
        print(format!("{} is good{ending}.\n", self.config.display()));
        Ok(true)
    }
}

fn note(subject: &str, text: impl std::fmt::Display) {
    print(format!("note: {subject}: {text}\n"));
}

fn describe(loaded: &LoadedConfig) {
    let config = &loaded.config;
    for (name, entry) in &loaded.entries {
        let way = match &entry.settings.destination {
            Some(destination) => format!("entrance to {destination}"),
            None => config::word(entry.pipeline.router.policy),
        };
        let fingerprint = match entry.settings.schema.key {
            Some(_) => "depends on the id of its key schema",
            None => &entry.pipeline.fingerprint,
        };
        print(format!("{name}: {way}, fingerprint {fingerprint}\n"));
    }
    for (name, entry) in &loaded.entries {
        if entry.settings.follows_kafka() {
            note(
                name,
                match entry.settings.moves {
                    None => {
                        "with `partitions: follow` and no `moves`, keys stay where they are when the topic grows, until it is paused"
                    }
                    Some(_) => {
                        "with `partitions: follow`, keys are moved live when the topic grows"
                    }
                },
            );
            continue;
        }
        let pipeline = &entry.pipeline;
        let reach = pipeline.router.reach(0);
        let unused: Vec<_> = (0..pipeline.router.partitions.unwrap_or(0))
            .filter(|partition| !reach.contains(partition))
            .collect();
        if pipeline.router.policy == config::Policy::Rules && !unused.is_empty() {
            note(
                name,
                format_args!(
                    "partitions {unused:?} get no key, since neither a rule nor `otherwise` lists them"
                ),
            );
        }
    }
    let mut owned_topics = 0;
    for (name, topic) in &config.topics {
        let Some(settings) = OwnerSettings::of(topic) else {
            continue;
        };
        owned_topics += 1;
        if settings.delivery == Delivery::ExactlyOnce {
            note(
                name,
                format_args!(
                    "`window_memory` sustains {} events a second on each replica",
                    settings.sustained_rate()
                ),
            );
        }
    }
    if owned_topics > 0 && config.peers.is_none() {
        note(
            "peers",
            "without this setting, only one replica can serve topics with `exactly_once` or `order_by`",
        );
    }
    if owned_topics >= ADVISE_OWNER_GROUP_FROM && config.kafka.owner_group.is_none() {
        note(
            "kafka",
            format_args!(
                "{owned_topics} topics have a consumer group each; with `kafka.owner_group` they share one"
            ),
        );
    }
}

/// Notes a topic that one broker's loss would take with it.
fn fewest_replicas(name: &str, description: &TopicDescription) -> usize {
    let counts = description
        .partitions
        .iter()
        .map(|partition| partition.replicas.len());
    let fewest = counts.min().unwrap_or(0);
    if fewest == 1 {
        note(
            name,
            "it has one replica, so what it holds is lost with that broker's disk",
        );
    }
    fewest
}

struct ClusterCheck<'a> {
    loaded: &'a LoadedConfig,
    client: Arc<Client>,
    errors: &'a mut ConfigErrors,
    has_probed: bool,
}

impl ClusterCheck<'_> {
    async fn run(&mut self) -> Result<(), KafkaError> {
        let names = self.topic_names().await?;
        schemas::run(self.loaded, &names, self.errors).await;
        let metadata = self.client.metadata(Some(&names)).await?;
        let configs = self.client.topic_configs(&names).await.unwrap_or_default();
        let mut leaders = BTreeMap::new();
        let mut tried_entries = BTreeSet::new();
        for (name, description) in metadata.topics {
            let Some(description) = self.errors.ok(
                &At::topic(&name),
                description.and_then(TopicDescription::require_write),
            ) else {
                continue;
            };
            leaders.extend(
                description
                    .partitions
                    .iter()
                    .filter_map(|partition| partition.leader.clone()),
            );
            self.check_topic(&name, &description, configs.get(&name));
            // Trying rights takes a while, so one topic stands for its pattern.
            if let Some(entry) = self.loaded.entry_for(&name)
                && tried_entries.insert(&entry.name)
            {
                if entry.settings.needs_owner() {
                    self.check_ownership(&name, &description).await;
                }
                if let Some(moves) = &entry.settings.moves {
                    self.check_moves(&name, &description, moves).await?;
                }
                self.check_overflow(&name, &description, &entry.settings)
                    .await?;
            }
        }
        self.check_fleet_topic().await?;
        let has_plain_topics = names.iter().any(|name| {
            !self
                .loaded
                .entry_for(name)
                .is_some_and(|entry| entry.settings.needs_owner())
        });
        for (id, broker) in leaders {
            if let Err(error) = self.connect_as_writer(&broker, has_plain_topics).await {
                self.errors.add(
                    &At::top("kafka"),
                    format!("cannot write to broker {id} at {broker}: {error}"),
                );
            }
        }
        Ok(())
    }

    /// The topics that the file names, and those in Kafka that its patterns match.
    async fn topic_names(&self) -> Result<Vec<String>, KafkaError> {
        let config = &self.loaded.config;
        let mut names = config.topic_names();
        let mut in_kafka = BTreeMap::new();
        for (name, topic) in config
            .topics
            .iter()
            .filter(|(name, topic)| topic.starts_on_demand(name))
        {
            if in_kafka.is_empty() {
                in_kafka = self.client.metadata(None).await?.topics;
            }
            let matching: Vec<_> = in_kafka
                .keys()
                .filter(|other| config.entry_name(other) == Some(name))
                .cloned()
                .collect();
            if config::is_pattern(name) {
                note(
                    name,
                    format_args!(
                        "{} topics in Kafka match it, and `max_topics` is {}",
                        matching.len(),
                        topic.topic_limit()
                    ),
                );
            } else if matching.is_empty() && topic.create.is_none() {
                names.push(name.clone());
            }
            names.extend(matching);
        }
        Ok(names)
    }

    async fn connect_as_writer(
        &self,
        broker: &Address,
        needs_producer_id: bool,
    ) -> Result<(), KafkaError> {
        let mut connection = BrokerConnection::open(self.client.connector(), broker).await?;
        if needs_producer_id {
            init_producer_id(&mut connection).await?;
        }
        Ok(())
    }

    fn check_topic(
        &mut self,
        name: &str,
        description: &TopicDescription,
        configs: Option<&TopicConfigs>,
    ) {
        let at = At::topic(name);
        let topic = self
            .loaded
            .entry_for(name)
            .map(|entry| entry.settings.clone())
            .unwrap_or_default();
        let actual = description.partitions.len() as u32;
        if let Some(configured) = topic
            .partition_count()
            .filter(|&configured| configured < actual)
        {
            note(
                name,
                format_args!(
                    "Kafka has {actual} partitions, and keys stay on the first {configured}"
                ),
            );
        }
        let limits = TopicLimits::new(configs.unwrap_or(&TopicConfigs::new()), &topic.assume);
        self.loaded.compare(name, actual, &limits, self.errors);
        let stalled: Vec<_> = (0..actual)
            .filter(|&index| !limits.can_write(&description.partitions[index as usize]))
            .collect();
        if !stalled.is_empty() {
            self.errors.add(
                &at,
                format!("partitions {stalled:?} have no leader, or too few in-sync replicas"),
            );
        }
        let replicas = fewest_replicas(name, description);
        let Some(configs) = configs else {
            note(
                name,
                "its settings cannot be read without the DescribeConfigs right, so those under `assume` apply",
            );
            if topic.needs_owner() && topic.assume.retention.is_none() {
                let remedy = "grant the DescribeConfigs right, or state the topic's retention as `assume.retention`";
                self.errors.add(&at, format!("its retention cannot be read, so Kafka may erase records within `window`; {remedy}"));
            }
            return;
        };
        if limits.min_in_sync < 2 && replicas > 1 {
            note(
                name,
                "min.insync.replicas is 1, so an acknowledged event can be on one broker only",
            );
        }
        if limits.min_in_sync > replicas {
            let finding = format!(
                "min.insync.replicas is {}, but a partition has {replicas} replicas",
                limits.min_in_sync
            );
            // Brokers do not say their version. Kafka 4.0, which caps the setting, also dropped this other one.
            if configs.contains_key("message.format.version") {
                self.errors.add(
                    &at,
                    format!("{finding}, so a broker before Kafka 3.7 refuses every write"),
                );
            } else {
                note(name, finding);
            }
        }
    }
}
