//! `keyway check`

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::anyhow;

use super::{KAFKA_TIMEOUT, load, print};
use crate::{
    config::At,
    gateway::Setup,
    kafka::{Admin, Producer, TopicLimits},
};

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
    pub fn run(self) -> anyhow::Result<bool> {
        let setup = load(&self.config)?;
        if self.show {
            print(format!("{:#}\n", setup.shown));
        }
        for (name, decoder) in &setup.decoders {
            print(format!(
                "{name}: {}, fingerprint {}\n",
                crate::config::word(decoder.router.policy),
                decoder.fingerprint
            ));
        }
        let is_good = self.offline || matches_cluster(&setup)?;
        if is_good {
            print(format!(
                "{} is good{}.\n",
                self.config.display(),
                if self.offline {
                    "; Kafka was not asked"
                } else {
                    ", and matches the cluster"
                }
            ));
        }
        Ok(is_good)
    }
}

fn matches_cluster(setup: &Setup) -> anyhow::Result<bool> {
    let (admin, names, mut errors) = (
        Admin::new(&setup.connection, KAFKA_TIMEOUT)?,
        setup.topic_names(),
        setup.errors.clone(),
    );
    let topics = admin
        .topics(&names, true)
        .map_err(|cause| anyhow!("cannot use Kafka: {cause}"))?;
    let settings = admin.settings(&names).unwrap_or_default();
    let leaders = topics.values().flatten().flat_map(|facts| {
        facts
            .partitions
            .iter()
            .filter_map(|it| facts.brokers.get_key_value(&it.leader?))
    });
    for (id, broker) in BTreeMap::from_iter(leaders) {
        let unwritable = |error| format!("cannot write to broker {id} at {broker}: {error:#}");
        errors.ok(
            &At::top("kafka"),
            Producer::probe(&setup.connection, broker).map_err(unwritable),
        );
    }
    for (name, facts) in topics {
        let Some(facts) = errors.ok(&At::topic(&name), facts) else {
            continue;
        };
        let actual = facts.partitions.len() as u32;

        let config = setup.config.topics.get(&name).cloned().unwrap_or_default();
        let note = |text: String| print(format!("note: {name}: {text}\n"));
        if let Some(configured) = config.partitions.filter(|&configured| configured < actual) {
            note(format!(
                "Kafka has {actual} partitions, and keys stay on the first {configured}"
            ));
        }
        if !settings.contains_key(&name) {
            note("its settings cannot be read without the DescribeConfigs right, so those under `assume` apply".into());
        }
        let limits = TopicLimits::new(
            &settings.get(&name).cloned().unwrap_or_default(),
            &config.assume,
        );
        setup.compare(&name, actual, &limits, &mut errors);
        let stalled: Vec<_> = (0..actual)
            .filter(|&index| !facts.partitions[index as usize].is_writable(&limits))
            .collect();
        if !stalled.is_empty() {
            errors.add(
                &At::topic(&name),
                format!("partitions {stalled:?} have no leader, or too few in-sync replicas"),
            );
        }
        if settings.contains_key(&name)
            && limits.min_in_sync < 2
            && facts
                .partitions
                .iter()
                .any(|partition| partition.replicas.len() > 1)
        {
            note(
                "min.insync.replicas is 1, so an acknowledged event can be on one broker only"
                    .into(),
            );
        }
    }
    if !errors.is_empty() {
        eprintln!("{errors}");
    }
    Ok(errors.is_empty())
}
