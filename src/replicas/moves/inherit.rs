//! Reads the old partitions of moved keys, as far as [`super::core::Inheritance`] asks.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use futures_util::future::join_all;

use super::{
    core::{InheritQuestion, Progress, Until},
    offsets::{BACKOFF, TIMEOUT},
};
use crate::{
    kafka::{CachedTopic, KafkaError, MetadataCache, within},
    replicas::owners::{InheritError, OwnedTopic},
    routing::Home,
    system,
    write::pipeline::Pipeline,
};

/// A round that takes no longer has left so little behind that a hold can afford to read it.
const SHORT_ROUND: Duration = Duration::from_secs(1);
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
/// A frozen leader is given up after this long. What has been read by then is kept.
const LONGEST_ROUND: Duration = Duration::from_secs(10);

/// Goes on from `next_offsets` until it is dropped.
pub async fn inherit(
    metadata: &MetadataCache,
    topic: &CachedTopic,
    owned: &OwnedTopic,
    question: &InheritQuestion,
    routings: &[Arc<Pipeline>],
    next_offsets: BTreeMap<u32, i64>,
    report: impl Fn(Progress),
) {
    let reading = Reading {
        metadata,
        topic,
        owned,
        question,
        routings,
        next_offsets: next_offsets.into(),
        report,
    };
    let mut failures = 0;
    loop {
        let started = system::now();
        match tokio::time::timeout(LONGEST_ROUND, reading.read_round()).await {
            Ok(Ok(())) if system::elapsed(started) <= SHORT_ROUND => {
                failures = 0;
                (reading.report)(Progress::CaughtUp);
                tokio::time::sleep(PAUSE_BETWEEN_ROUNDS).await;
            }
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                failures += 1;
                (reading.report)(Progress::Failed(error.to_string()));
                metadata.request_refresh();
                tokio::time::sleep(BACKOFF.after(failures)).await;
            }
            Err(_) => metadata.request_refresh(),
        }
    }
}

struct Reading<'a, R> {
    metadata: &'a MetadataCache,
    topic: &'a CachedTopic,
    owned: &'a OwnedTopic,
    question: &'a InheritQuestion,
    routings: &'a [Arc<Pipeline>],
    next_offsets: parking_lot::Mutex<BTreeMap<u32, i64>>,
    report: R,
}

impl<R: Fn(Progress)> Reading<'_, R> {
    fn reached(&self, partition: u32, offset: i64) {
        self.next_offsets.lock().insert(partition, offset);
        (self.report)(Progress::Reached { partition, offset });
    }

    async fn read_round(&self) -> Result<(), InheritError> {
        let count = self
            .topic
            .state()
            .partition_count()
            .ok_or(KafkaError::NoLeader)?;
        let mut unread = Vec::new();
        for (&partition, &until) in &self.question.partitions {
            let next = self.next_offsets.lock().get(&partition).copied();
            match until {
                Until::Offset(end) if next >= Some(end) => {}
                Until::Offset(end) if partition >= count && !self.question.is_same_log => {
                    (self.report)(Progress::BeyondEnd {
                        partition,
                        offset: end,
                    })
                }
                Until::End if partition >= count => {}
                _ => unread.push(partition),
            }
        }
        let offsets = within(TIMEOUT, self.metadata.offsets(self.topic, unread)).await?;
        let readings = offsets
            .into_iter()
            .map(|(partition, offsets)| self.read_partition(partition, offsets));
        join_all(readings).await.into_iter().collect()
    }

    async fn read_partition(
        &self,
        partition: u32,
        offsets: Range<i64>,
    ) -> Result<(), InheritError> {
        let wanted_end = match self.question.partitions[&partition] {
            Until::Offset(end) => end,
            Until::End => offsets.end,
        };
        if offsets.end < wanted_end && self.question.is_same_log {
            return Err(KafkaError::StaleMetadata.into());
        }
        let next = self.next_offsets.lock().get(&partition).copied();
        let start = match next {
            Some(next) => next.max(offsets.start),
            None => self.owned.window_start(partition, &offsets).await?,
        };
        let has_left = |key: Option<&[u8]>| {
            let stays = |routing: &Arc<Pipeline>| matches!(routing.router.home(key), Home::At(home, _) if home == partition);
            // A routing that this replica cannot use may put any key elsewhere.
            self.routings.len() < self.question.routings.len() || !self.routings.iter().all(stays)
        };
        let end = wanted_end.min(offsets.end);
        let report = |offset| self.reached(partition, offset);
        self.owned
            .inherit(
                self.question.topic_id,
                partition,
                start..end,
                has_left,
                report,
            )
            .await?;
        self.reached(partition, end.max(start));
        if end < wanted_end {
            (self.report)(Progress::BeyondEnd {
                partition,
                offset: wanted_end,
            });
        }
        Ok(())
    }
}
