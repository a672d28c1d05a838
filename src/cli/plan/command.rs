//! `keyway plan`

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;

use super::Census;
use crate::{
    cli::{Usage, open_topic, print, progress},
    kafka::{Client, TopicReader},
    replicas::fleet::{self, Period},
    server::gateway::LoadedConfig,
    write::pipeline::Pipeline,
};

#[derive(clap::Args)]
pub struct Command {
    /// The file with the routing to try
    #[arg(long, value_name = "FILE", env = "KEYWAY_CONFIG")]
    config: PathBuf,
    /// The topic
    #[arg(long)]
    topic: String,
    /// The file with today's routing; needs --keys
    #[arg(long, value_name = "OLD_FILE", requires = "keys")]
    from: Option<PathBuf>,
    /// Keys to try in place of the topic's records: one a line, or a .csv of key and count
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// Read only the newest N records of each partition, and let them stand for all that it holds
    #[arg(long, value_name = "N", conflicts_with = "keys")]
    last: Option<u32>,
    /// Exit 0 only once this consumer group has read the partitions that keys leave, and knows those that they go to
    #[arg(long)]
    group: Option<String>,
    /// Print a rule table that evens the load while moving few keys
    #[arg(long)]
    suggest: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Command {
    /// Against a topic, a key that would move is a finding; with `--group`, only a group that is not ready is.
    pub async fn run(self) -> anyhow::Result<bool> {
        let (loaded, pipeline) = self.load(&self.config).await?;
        let mut plan = if let Some(path) = &self.keys {
            let (_, old) = self
                .load(self.from.as_ref().unwrap_or(&self.config))
                .await?;
            let is_table = path
                .extension()
                .is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
            let census = std::fs::read(path)
                .map_err(|error| error.to_string())
                .and_then(|content| Census::from_file(&content, is_table, &old, &pipeline));
            let census = census.map_err(|why| Usage(format!("{}: {why}", path.display())))?;
            census.plan(
                &self.topic,
                &pipeline,
                &old.router.reach(0),
                0,
                self.suggest,
            )
        } else {
            let reader = open_topic(&loaded.kafka, &self.topic).await?;
            let actual = reader.partition_count();
            self.read_topic(&reader, &pipeline).await?.plan(
                &self.topic,
                &pipeline,
                &[],
                actual,
                self.suggest,
            )
        };
        let mut is_good = self.keys.is_some() || plan.moved_keys + plan.unplaced_keys == 0;
        if let Some(group) = &self.group {
            is_good = plan.add_group(&loaded, group, &pipeline).await?;
        }
        print(if self.json {
            format!("{:#}\n", serde_json::json!(plan))
        } else {
            super::render(&plan)
        });
        Ok(is_good)
    }

    /// A pinned fingerprint is set aside, since finding out what a change does comes before pinning it.
    async fn load(&self, path: &Path) -> anyhow::Result<(LoadedConfig, Arc<Pipeline>)> {
        let loaded = LoadedConfig::load(path, &|config| {
            config
                .topics
                .values_mut()
                .for_each(|topic| topic.fingerprint = None)
        })?;
        let no_topic = || {
            Usage(format!(
                "{} has no topic `{}` that holds records",
                path.display(),
                self.topic
            ))
        };
        let mut entry = loaded
            .entry_for(&self.topic)
            .filter(|entry| !entry.settings.is_entrance())
            .ok_or_else(no_topic)?
            .clone();
        if entry.settings.follows_kafka() {
            let count = open_topic(&loaded.kafka, &self.topic)
                .await?
                .partition_count();
            entry = entry.with_count(count, &loaded.errors).map_err(Usage)?;
        }
        entry = loaded
            .with_key_schema(&entry, &self.topic)
            .await
            .map_err(|error| anyhow::anyhow!(error.detail))?;
        if let Some(settings) = loaded
            .config
            .fleet
            .as_ref()
            .filter(|_| entry.pipeline.router.slices.is_some() && self.keys.is_none())
        {
            let remembered = fleet::remembered(
                Client::new(&loaded.kafka)?,
                &settings.topic,
                &self.topic,
                &entry.settings,
            )
            .await;
            let mut routings = remembered
                .context("cannot read the table of slices from the fleet topic")?
                .routings
                .into_iter();
            let in_force = routings
                .find(|(period, _)| *period == Period::InForce)
                .and_then(|(_, pipeline)| pipeline.ok());
            if let Some(table) =
                in_force.and_then(|in_force| entry.pipeline.router.table_after(&in_force.router))
            {
                entry = entry.with_slices(table);
            }
        }
        Ok((loaded, entry.pipeline.clone()))
    }

    async fn read_topic(
        &self,
        reader: &TopicReader,
        pipeline: &Pipeline,
    ) -> anyhow::Result<Census> {
        let mut ranges = reader.offsets().await?;
        let mut weights = BTreeMap::new();
        for (&partition, range) in &mut ranges {
            let held = (range.end - range.start) as u64;
            let read = held.min(self.last.map_or(u64::MAX, u64::from));
            range.start = range.end - read as i64;
            // The same number from each partition would make any topic look even.
            weights.insert(partition, (held as f64 / read.max(1) as f64, 0.0));
        }
        let bar = progress(
            ranges
                .values()
                .map(|range| (range.end - range.start) as u64)
                .sum(),
            "reading",
        );
        let mut census = Census::default();
        let read = reader.read(&ranges, |partition, record| {
            let (each, sum) = weights.get_mut(&partition).expect("each partition has one");
            let before = std::mem::replace(sum, *sum + *each);
            let weight = (sum.round() - f64::round(before)) as u64;
            census.add_record(
                pipeline,
                partition,
                record.key,
                record.value,
                record.timestamp,
                weight,
            );
            bar.inc(1);
        });
        read.await
            .with_context(|| format!("cannot read `{}`", self.topic))?;
        Ok(census)
    }
}
