//! `keyway plan`

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;

use super::{Census, Lag};
use crate::{
    cli::{Usage, open_topic, print, progress},
    kafka::{Client, TopicReader},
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
    /// Read only the newest N records of each partition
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
            is_good = self.add_group(&loaded, group, &pipeline, &mut plan).await?;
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
        let entry = loaded.entry_for(&self.topic);
        if entry.is_some_and(|entry| entry.settings.follows_kafka() || entry.settings.is_entrance())
        {
            let cause = format!(
                "{} gives `{}` no partition count; plan with a file that states one",
                path.display(),
                self.topic
            );
            return Err(Usage(cause).into());
        }
        let pipeline = match entry {
            Some(entry) => Some(
                loaded
                    .with_key_schema(entry, &self.topic)
                    .await
                    .map_err(|error| anyhow::anyhow!(error.detail))?
                    .pipeline
                    .clone(),
            ),
            None => None,
        };
        Ok((
            loaded,
            pipeline.ok_or_else(|| {
                Usage(format!("{} has no topic `{}`", path.display(), self.topic))
            })?,
        ))
    }

    /// Says whether the group is ready for the move.
    async fn add_group(
        &self,
        loaded: &LoadedConfig,
        name: &str,
        pipeline: &Pipeline,
        plan: &mut super::Plan,
    ) -> anyhow::Result<bool> {
        let reader = open_topic(&loaded.kafka, &self.topic).await?;
        let progress = Client::new(&loaded.kafka)?
            .group_progress(name, &self.topic, reader.partition_count())
            .await
            .with_context(|| format!("cannot describe the group `{name}`"))?;
        anyhow::ensure!(
            !progress.committed.is_empty(),
            "the group `{name}` has no offset on `{}`; is its name right?",
            self.topic
        );

        let mut unknown = pipeline.router.reach(reader.partition_count());
        unknown.retain(|partition| !progress.committed.contains_key(partition));
        // A member takes an assignment up only at its next poll. In a fleet, the change itself waits for that.
        if loaded.config.fleet.is_some() {
            unknown.retain(|&partition| progress.member_with(partition).is_none());
        }
        let lag = self
            .lag(&reader, &progress.committed, &plan.left_partitions)
            .await?;
        let is_ready = unknown.is_empty() && lag.iter().all(|lag| lag.records == 0);
        plan.lag = Some(lag);
        plan.unknown_to_group = Some(unknown);
        Ok(is_ready)
    }

    async fn lag(
        &self,
        reader: &TopicReader,
        committed: &BTreeMap<u32, i64>,
        partitions: &[u32],
    ) -> anyhow::Result<Vec<Lag>> {
        let mut unread = reader.offsets().await?;
        unread.retain(|partition, _| partitions.contains(partition));
        for (partition, range) in &mut unread {
            if let Some(&committed) = committed.get(partition) {
                range.start = range.start.max(committed);
            }
        }
        // Records are counted, since offsets also go to transaction markers that a group may never commit past.
        let mut counts: BTreeMap<_, _> = unread.keys().map(|&partition| (partition, 0)).collect();
        reader
            .read(&unread, |partition, _| {
                *counts.entry(partition).or_default() += 1
            })
            .await?;
        Ok(counts
            .into_iter()
            .map(|(partition, records)| Lag { partition, records })
            .collect())
    }

    async fn read_topic(
        &self,
        reader: &TopicReader,
        pipeline: &Pipeline,
    ) -> anyhow::Result<Census> {
        let mut ranges = reader.offsets().await?;
        if let Some(last) = self.last {
            for range in ranges.values_mut() {
                range.start = range.start.max(range.end - i64::from(last));
            }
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
            census.add_record(
                pipeline,
                partition,
                record.key,
                record.value,
                record.timestamp,
            );
            bar.inc(1);
        });
        read.await
            .with_context(|| format!("cannot read `{}`", self.topic))?;
        Ok(census)
    }
}
