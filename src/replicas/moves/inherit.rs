//! Reads the old partitions of moved keys, as far as [`super::core::Inheritance`] asks.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use futures_util::future::join_all;

use super::{
    core::{InheritQuestion, Progress, Until},
    offsets::{BACKOFF, TIMEOUT, offsets_of},
};
use crate::{
    kafka::{KafkaError, MetadataCache, TopicId, within},
    model::Queue,
    replicas::owners::InheritError,
    system,
    topics::ServedTopic,
    write::pipeline::Placing,
};

/// A round that takes no longer has left so little behind that a hold can afford to read it.
const SHORT_ROUND: Duration = Duration::from_secs(1);
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
/// A frozen leader is given up after this long. What has been read by then is kept.
const LONGEST_ROUND: Duration = Duration::from_secs(10);

/// Goes on from `next_offsets` until it is dropped.
pub async fn inherit(
    metadata: &MetadataCache,
    served: &ServedTopic,
    question: &InheritQuestion,
    placings: &[Placing],
    next_offsets: BTreeMap<u32, i64>,
    report: impl Fn(Progress),
) {
    let reading = Reading {
        metadata,
        served,
        question,
        placings,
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
    served: &'a ServedTopic,
    question: &'a InheritQuestion,
    placings: &'a [Placing],
    next_offsets: parking_lot::Mutex<BTreeMap<u32, i64>>,
    report: R,
}

impl<R: Fn(Progress)> Reading<'_, R> {
    fn reached(&self, partition: u32, offset: i64) {
        self.next_offsets.lock().insert(partition, offset);
        (self.report)(Progress::Reached { partition, offset });
    }

    /// The life of the partition's or queue's topic, and whether the question's offsets are known to be of it.
    fn life_of(&self, number: u32) -> (Option<TopicId>, bool) {
        match Queue::from_number(number) {
            Some(_) => (self.question.overflow_id, self.question.is_same_overflow),
            None => (self.question.topic_id, self.question.is_same_log),
        }
    }

    async fn read_round(&self) -> Result<(), InheritError> {
        let count = self
            .served
            .topic()
            .state()
            .partition_count()
            .ok_or(KafkaError::NoLeader)?;
        let mut unread = BTreeSet::new();
        for (&partition, &until) in &self.question.partitions {
            let next = self.next_offsets.lock().get(&partition).copied();
            let is_missing = match Queue::from_number(partition) {
                Some(_) => self.served.overflow.is_none(),
                None => partition >= count,
            };
            match until {
                Until::Offset(end) if next >= Some(end) => {}
                // That is the cut of a partition which a topic that was made again lacks. The move would wait for it for good.
                Until::Offset(0) if is_missing => self.reached(partition, 0),
                Until::Offset(offset) if is_missing && !self.life_of(partition).1 => {
                    (self.report)(Progress::BeyondEnd { partition, offset })
                }
                Until::End if is_missing => {}
                _ => drop(unread.insert(partition)),
            }
        }
        let offsets = within(TIMEOUT, offsets_of(self.metadata, self.served, &unread)).await?;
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
        let (topic_id, is_same_log) = self.life_of(partition);
        let (owned, index) = self
            .served
            .owner_of(partition)
            .ok_or(KafkaError::NoLeader)?;
        let wanted_end = match self.question.partitions[&partition] {
            Until::Offset(end) => end,
            Until::End => offsets.end,
        };
        if offsets.end < wanted_end && is_same_log {
            return Err(KafkaError::StaleMetadata.into());
        }
        let next = self.next_offsets.lock().get(&partition).copied();
        let start = match next {
            Some(next) => next.max(offsets.start),
            None => owned.window_start(index, &offsets).await?,
        };
        let has_left = |key: Option<&[u8]>| {
            let stays = |placing: &Placing| placing.place_of(key) == Some(partition);
            // A routing that this replica cannot use may put any key elsewhere.
            self.placings.is_empty() || !self.placings.iter().all(stays)
        };
        let end = wanted_end.min(offsets.end);
        let report = |offset| self.reached(partition, offset);
        owned
            .inherit(topic_id, index, start..end, has_left, report)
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
