//! The consumer group of `keyway verify --group`.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use parking_lot::Mutex;

use super::{Landed, Payloads};
use crate::kafka::{Client, ClientSettings, Members, ProcessingGroup};

/// These members poll all the time, so by then each has asked where its partitions end, and will skip nothing.
const ASSIGNMENT_SETTLES_IN: Duration = Duration::from_secs(3);
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// A group that has processed nothing for this long has skipped what it still lacks.
const SILENCE: Duration = Duration::from_secs(15);
const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct GroupOptions {
    /// Let keys move, and judge the order in which this consumer group processes them; list it in `moves.groups`
    #[arg(long, value_name = "NAME")]
    pub group: Option<String>,
    /// The group's members, each slower than the last
    #[arg(long, default_value_t = 3, requires = "group", value_parser = clap::value_parser!(u32).range(1..=64))]
    members: u32,
    /// How often the group commits
    #[arg(long, default_value = "5s", requires = "group")]
    commit_interval: humantime::Duration,
    /// How long each member takes over a record, so that the group can fall behind
    #[arg(long, default_value = "0s", requires = "group")]
    work: humantime::Duration,
}

pub struct Processing {
    group: ProcessingGroup,
    processed: Arc<Mutex<Vec<Landed>>>,
}

impl Processing {
    /// Returns once the members have every partition, since they start at its end.
    pub async fn start(
        settings: &ClientSettings,
        name: &str,
        topic: &str,
        options: &GroupOptions,
        offsets: &BTreeMap<u32, Range<i64>>,
        payloads: Payloads,
    ) -> anyhow::Result<Self> {
        let processed = Arc::<Mutex<Vec<Landed>>>::default();
        let list = processed.clone();
        let work = *options.work;
        let group = ProcessingGroup::start(
            settings,
            name,
            topic,
            options.members,
            *options.commit_interval,
            move |record| {
                std::thread::sleep(work);
                list.lock().extend(payloads.landed(
                    record.key,
                    record.value,
                    record.partition,
                    record.offset,
                ));
            },
        )?;
        let client = Client::new(settings)?;
        let started = Instant::now();
        let mut incomplete_at = started;
        while incomplete_at.elapsed() < ASSIGNMENT_SETTLES_IN {
            ensure!(
                started.elapsed() < JOIN_TIMEOUT,
                "the group `{name}` was not given the topic's partitions"
            );
            let progress = client
                .group_progress(name, topic, offsets.len() as u32)
                .await;
            if !progress.is_ok_and(|progress| matches!(progress.members, Members::Assigned(members) if members.len() >= offsets.len())) {
                incomplete_at = Instant::now();
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        Ok(Self { group, processed })
    }

    /// What was processed, in that order, once the group has come to the last of these records in each partition.
    pub async fn finish(self, log: &[Landed]) -> anyhow::Result<Vec<Landed>> {
        let mut awaited: BTreeMap<_, _> = log
            .iter()
            .map(|record| (record.partition, record.offset))
            .collect();
        let mut seen = 0;
        let mut progressed_at = Instant::now();
        while !awaited.is_empty() && progressed_at.elapsed() < SILENCE {
            tokio::time::sleep(LOOK_EVERY).await;
            let processed = self.processed.lock();
            for record in &processed[seen..] {
                progressed_at = Instant::now();
                if awaited.get(&record.partition) == Some(&record.offset) {
                    awaited.remove(&record.partition);
                }
            }
            seen = processed.len();
        }
        self.group.stop().await?;
        Ok(std::mem::take(&mut self.processed.lock()))
    }
}
