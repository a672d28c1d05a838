//! Whether a consumer group is ready for a plan's move, and how long it would take.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;

use super::{Lag, Plan, Spread};
use crate::{
    cli::open_topic,
    kafka::{Client, GroupProgress, TopicReader},
    replicas::moves::core::{ReadingSpeed, Survey, count_members, too_few_members},
    server::gateway::LoadedConfig,
    write::pipeline::Pipeline,
};

/// A consumer's default commit interval. A group is watched for up to two of them.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(5);

impl Plan {
    /// Says whether the group is ready for the move.
    pub(super) async fn add_group(
        &mut self,
        loaded: &LoadedConfig,
        name: &str,
        pipeline: &Pipeline,
    ) -> anyhow::Result<bool> {
        let reader = open_topic(&loaded.kafka, &self.topic).await?;
        let client = Client::new(&loaded.kafka)?;
        let progress = client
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
        let lag = lag(&reader, &progress.committed, &self.left_partitions).await?;
        let is_ready = unknown.is_empty() && lag.iter().all(|lag| lag.records == 0);
        if lag.iter().any(|lag| lag.records > 0) {
            self.move_seconds = self
                .time_to_read(&client, &reader, name, progress.clone())
                .await?
                .map(|time| time.as_secs());
        }
        let used = |spread: &Spread| spread.events.iter().filter(|&&events| events > 0).count();
        let grown = Some(used(&self.after)).filter(|&count| count > used(&self.before));
        let partitions = self
            .suggestion
            .as_ref()
            .and_then(|suggestion| suggestion.partitions)
            .or(grown);
        self.warning = count_members(&progress)
            .zip(partitions)
            .and_then(|(members, partitions)| too_few_members(name, members, partitions));
        self.lag = Some(lag);
        self.unknown_to_group = Some(unknown);
        Ok(is_ready)
    }

    /// `None` if the group does not commit meanwhile.
    async fn time_to_read(
        &self,
        client: &Arc<Client>,
        reader: &TopicReader,
        name: &str,
        mut progress: GroupProgress,
    ) -> anyhow::Result<Option<Duration>> {
        let sources = BTreeSet::from_iter(self.left_partitions.iter().copied());
        let mut speed = ReadingSpeed::new(false);
        for look in 0..3 {
            if look > 0 {
                tokio::time::sleep(LOOK_AGAIN_AFTER).await;
                progress = client
                    .group_progress(name, &self.topic, reader.partition_count())
                    .await?;
            }
            let survey = Survey {
                groups: [(name.to_owned(), Ok(progress.clone()))].into(),
                offsets: reader.offsets().await?,
                ..Survey::default()
            };
            speed.on_survey(&survey, &sources, &survey.ends(), Instant::now());
            if speed.time_left().is_some() || count_members(&progress).is_none() {
                break;
            }
        }
        Ok(speed.time_left())
    }
}

async fn lag(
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
