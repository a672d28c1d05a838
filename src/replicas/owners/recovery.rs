//! Carries out the steps of a [`Takeover`] on Kafka.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    OwnedTopic,
    core::{OffsetMetadata, Step, Survey, Takeover},
    fence_probe, group_name, transactional_id,
};
use crate::{
    kafka::{
        Backoff, CommittedOffset, Generation, GroupOffsets, KafkaError, OffsetCommit, PartitionLog,
        ResponseError, fencing::Fence,
    },
    model::UnknownHeaderVersion,
    producer::core::{Recovery, RecoveryId},
    system,
};

pub(super) const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(50),
    max: Duration::from_secs(1),
};

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("{}", explain(.0))]
    Kafka(#[from] KafkaError),
    #[error("{0}")]
    Header(#[from] UnknownHeaderVersion),
    #[error(
        "its log ends before the marker that was just written, so its leader may be out of date"
    )]
    NoMarker,
}

fn explain(error: &KafkaError) -> String {
    let lacks = |right: &str| format!("the gateway's Kafka user lacks the {right}");
    match error.response_error() {
        Some(ResponseError::TransactionalIdAuthorizationFailed) => lacks(
            "Write right on the transactional ids that begin with `keyway.`, the topic and a dot",
        ),
        Some(ResponseError::TopicAuthorizationFailed) => lacks("Read or Write right on the topic"),
        Some(ResponseError::GroupAuthorizationFailed) => lacks("Read right on the owners' group"),
        _ => error.to_string(),
    }
}

struct PartitionRecovery {
    topic: Arc<OwnedTopic>,
    id: RecoveryId,
    partition: u32,
    takeover: Takeover,
}

/// Tries until it succeeds. It is dropped if the partition goes to another replica.
pub async fn run(topic: Arc<OwnedTopic>, request: Recovery) {
    let started = system::now();
    let mut recovery = PartitionRecovery {
        id: request.id,
        partition: request.partition,
        takeover: Takeover::new(request, topic.window, started),
        topic: topic.clone(),
    };
    let mut failures = 0;
    while let Err(error) = recovery.attempt().await {
        failures += 1;
        topic.shared.metadata.request_refresh();
        // One failure is usual when a rebalance or a leader's move comes in between.
        if failures > 1 {
            topic.report_error(format!("cannot take a partition over: {error}"));
        }
        tokio::time::sleep(BACKOFF.after(failures)).await;
    }
    topic.report_rebuilt(system::elapsed(started));
    let key = topic.key;
    let recovered = recovery.takeover.finish();
    topic.shared.producer.tell(move |partitions, now| {
        partitions.on_recovered(key, recovery.partition, recovery.id, recovered, now)
    });
}

impl PartitionRecovery {
    async fn attempt(&mut self) -> Result<(), RecoveryError> {
        let topic = self.topic.clone();
        let name = topic.cached.name();
        // Waiting for a turn can take long enough for the generation to end, so it is asked for again.
        topic.group.generation_with(name, self.partition).await;
        let mut fence_turn = Some(topic.shared.fences.acquire().await);
        let generation = topic.group.generation_with(name, self.partition).await;
        let client = topic.shared.metadata.client().clone();
        let fence = Fence::new(client, &transactional_id(name, self.partition));

        let survey = self.survey().await?;
        let mut step = self.takeover.on_survey(survey);
        loop {
            step = match step {
                Step::Commit(window) => {
                    self.commit(&generation, window).await?;
                    self.takeover.on_committed()
                }
                Step::NextEpoch => self.takeover.on_next_epoch(fence.next_epoch().await?),
                Step::WriteMarker(producer) => {
                    fence.write_marker(producer, name, self.partition).await?;
                    drop(fence_turn.take());
                    self.takeover.on_marker_written()
                }
                Step::Read { from, not_before } => {
                    tokio::time::sleep_until(not_before.into()).await;
                    self.read_to_end(from).await?;
                    let hides_markers = self.broker_hides_markers().await?;
                    self.takeover.on_read(hides_markers)
                }
                Step::Fail => return Err(RecoveryError::NoMarker),
                Step::Finish => break,
            };
        }
        fence_probe::probe_once(&topic.shared, &self.log()?);
        Ok(())
    }

    fn log(&self) -> Result<PartitionLog, KafkaError> {
        let metadata = &self.topic.shared.metadata;
        metadata.partition_log(&self.topic.cached, self.partition)
    }

    async fn survey(&self) -> Result<Survey, KafkaError> {
        let log = self.log()?;
        Ok(Survey {
            committed: self.topic.committed_offset(self.partition).await?,
            offsets: log.offsets().await?,
            topic_id: log.topic_id().await?,
        })
    }

    async fn commit(&self, generation: &Generation, window: Range<i64>) -> Result<(), KafkaError> {
        let metadata = OffsetMetadata {
            window_start: window.start,
            owner: Some(self.topic.shared.peers.address()),
        };
        let commit = OffsetCommit {
            topic: self.topic.cached.name().clone(),
            partition: self.partition,
            committed: metadata.at(window.end),
        };
        let offsets = self.topic.group.offsets();
        offsets.commit(generation, &[commit]).await
    }

    async fn read_to_end(&mut self, from: i64) -> Result<(), RecoveryError> {
        let shared = self.topic.shared.clone();
        let log = self.log()?;
        let mut turn = shared.reads.acquire().await;
        let mut reader = log.read(from..log.end_offset().await?);
        while let Some(fetched) = reader.next().await? {
            let now_seconds = (system::epoch_ms() / 1000) as u32;
            self.takeover.on_fetched(&fetched, now_seconds)?;
            self.keep_within_memory().await;
            // A long read must not keep a partition with a short one waiting.
            drop((fetched, turn));
            turn = shared.reads.acquire().await;
        }
        Ok(())
    }

    /// A replica that inherits the partitions of several others may be given more ids than it has room for.
    async fn keep_within_memory(&mut self) {
        let key = self.topic.key;
        let partition = self.partition;
        let id = self.id;
        let window = self.takeover.window();
        let bytes = window.stored_bytes();
        let producer = &self.topic.shared.producer;
        let fits = producer.with_partitions(move |partitions, now| {
            partitions.charge_reading(key, partition, id, bytes, now)
        });
        if bytes > 0 && !fits.await {
            window.keep_only_counts();
        }
    }

    async fn broker_hides_markers(&self) -> Result<bool, KafkaError> {
        let shared = &self.topic.shared;
        if self.takeover.has_seen_marker() {
            shared.has_seen_marker.store(true, Relaxed);
            return Ok(false);
        }
        shared.metadata.refresh().await;
        Ok(!shared.has_seen_marker.load(Relaxed) && !self.log()?.offers_markers().await?)
    }
}

impl OwnedTopic {
    /// With `kafka.owner_group`, the topic's own group says where the window begins until the shared one does.
    pub(super) async fn committed_offset(
        &self,
        partition: u32,
    ) -> Result<Option<CommittedOffset>, KafkaError> {
        let name = self.cached.name();
        let committed = self
            .group
            .offsets()
            .fetch(name, [partition])
            .await?
            .remove(&partition);
        let own_group = group_name(None, name);
        if committed.is_some() || self.group.name() == own_group {
            return Ok(committed);
        }
        match GroupOffsets::new(self.shared.metadata.client().clone(), &own_group)
            .fetch(name, [partition])
            .await
        {
            Ok(mut offsets) => Ok(offsets.remove(&partition)),
            Err(KafkaError::Broker(ResponseError::GroupIdNotFound)) => Ok(None),
            // Without that group's word, only reading the whole log is safe.
            Err(KafkaError::Broker(ResponseError::GroupAuthorizationFailed)) => Ok(Some(
                OffsetMetadata {
                    window_start: 0,
                    owner: None,
                }
                .at(0),
            )),
            Err(error) => Err(error),
        }
    }
}
