//! What a move asks of the consumer groups whose order must hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use futures_util::future::try_join_all;

use crate::{
    kafka::{
        ASSIGNMENT_SETTLES_IN, CachedTopic, ConsumerGroup, GroupProgress, KafkaError, MetadataCache,
    },
    text::counted,
};

/// How far one group is from one partition's cut.
pub struct Unread {
    pub group: String,
    pub partition: u32,
    pub records: u64,
}

pub struct Groups {
    metadata: Arc<MetadataCache>,
    topic: Arc<CachedTopic>,
    groups: BTreeMap<String, ConsumerGroup>,
    /// Since when each partition has been seen assigned in each group, without a break.
    assigned_since: BTreeMap<(String, u32), Instant>,
}

impl Groups {
    pub fn new(metadata: Arc<MetadataCache>, topic: Arc<CachedTopic>) -> Self {
        Self {
            metadata,
            topic,
            groups: BTreeMap::new(),
            assigned_since: BTreeMap::new(),
        }
    }

    async fn progress(&mut self, name: &str) -> Result<GroupProgress, String> {
        let client = self.metadata.client();
        let group = self
            .groups
            .entry(name.to_owned())
            .or_insert_with(|| ConsumerGroup::new(client.clone(), name));
        let count = self.topic.state().partition_count().unwrap_or(0);
        let progress = group.progress(self.topic.name(), count).await;
        progress.map_err(|error| format!("the group `{name}` cannot be described: {error}"))
    }

    /// A group with `auto.offset.reset=latest` would skip the first records of a partition that it has not met.
    /// librdkafka commits nothing for an empty partition, so there an assignment that has stood must do.
    pub async fn check_known(
        &mut self,
        names: &BTreeSet<String>,
        partitions: &[u32],
    ) -> Result<(), String> {
        let mut obstacle = None;
        for name in names {
            let progress = self.progress(name).await?;
            self.assigned_since.retain(|(group, partition), _| {
                group != name || progress.assigned.contains(partition)
            });
            for &partition in &progress.assigned {
                self.assigned_since
                    .entry((name.clone(), partition))
                    .or_insert_with(Instant::now);
            }
            let is_known = |partition: &u32| {
                let since = self.assigned_since.get(&(name.clone(), *partition));
                progress.committed.contains_key(partition)
                    || since.is_some_and(|at| at.elapsed() >= ASSIGNMENT_SETTLES_IN)
            };
            let unknown: Vec<_> = partitions
                .iter()
                .filter(|partition| !is_known(partition))
                .collect();
            if progress == GroupProgress::default() {
                obstacle = Some(format!(
                    "the group `{name}` has no offsets and no members on this topic; is its name right?"
                ));
            } else if !unknown.is_empty() {
                obstacle = Some(format!(
                    "the group `{name}` does not read partitions {unknown:?} yet; consumers meet new partitions at their next metadata refresh, which by default can take five minutes"
                ));
            }
        }
        obstacle.map_or(Ok(()), Err)
    }

    /// What each group has left before these offsets. Nothing is listed where it has read all.
    pub async fn unread(
        &mut self,
        names: &BTreeSet<String>,
        ends: &BTreeMap<u32, i64>,
    ) -> Result<Vec<Unread>, String> {
        let mut unread = Vec::new();
        for name in names {
            let progress = self.progress(name).await?;
            let left = ends.iter().map(|(&partition, &end)| {
                self.records_before(partition, progress.committed.get(&partition).copied(), end)
            });
            let left = try_join_all(left)
                .await
                .map_err(|error| format!("the topic's offsets cannot be read: {error}"))?;
            for (&partition, records) in ends.keys().zip(left).filter(|(_, records)| *records > 0) {
                unread.push(Unread {
                    group: name.clone(),
                    partition,
                    records,
                });
            }
        }
        Ok(unread)
    }

    async fn records_before(
        &self,
        partition: u32,
        committed: Option<i64>,
        end: i64,
    ) -> Result<u64, KafkaError> {
        if committed >= Some(end) {
            return Ok(0);
        }
        let log = self.metadata.partition_log(&self.topic, partition)?;
        let offsets = log.offsets().await?;
        let start = offsets.start.max(committed.unwrap_or(0));
        if start >= end {
            return Ok(0);
        }
        // A group may never commit past transaction markers that no record follows. Without the Read right, the
        // move waits for such a record.
        if offsets.end == end
            && log
                .has_record_in(start..end)
                .await
                .is_ok_and(|has_record| !has_record)
        {
            return Ok(0);
        }
        Ok((end - start) as u64)
    }

    pub async fn end_offsets(
        &self,
        partitions: impl Iterator<Item = u32>,
    ) -> Result<BTreeMap<u32, i64>, String> {
        let ends = partitions.map(|partition| async move {
            let log = self.metadata.partition_log(&self.topic, partition)?;
            Ok::<_, KafkaError>((partition, log.end_offset().await?))
        });
        match try_join_all(ends).await {
            Ok(ends) => Ok(ends.into_iter().collect()),
            Err(error) => {
                self.metadata.request_refresh();
                Err(format!("the topic's offsets cannot be read: {error}"))
            }
        }
    }
}

/// Names the group that is furthest behind.
pub fn describe(unread: &[Unread]) -> Option<String> {
    let Unread {
        group,
        partition,
        records,
    } = unread.iter().max_by_key(|unread| unread.records)?;
    Some(format!(
        "the group `{group}` has {} left to read on partition {partition}",
        counted(*records, "record")
    ))
}
