//! Takes a partition over: fences its former writers, and then reads what they wrote.
//!
//! The same steps settle a batch that is in doubt. After the marker, no copy of it can land, so the log is final.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    OwnedTopic, fence_probe, group_name, offset_metadata::OffsetMetadata, owner_group::LEASE,
    transactional_id,
};
use crate::{
    kafka::{
        Backoff, CommittedOffset, Generation, GroupOffsets, KafkaError, OffsetCommit, PartitionLog,
        ProducerIdAndEpoch, ResponseError, StoredBatch, fencing::Fence,
    },
    model::{ONCE_HEADER, OnceHeader, UnknownHeaderVersion},
    producer::core::{DedupWindow, Recovered, Recovery},
};

/// By this time a former owner's lease has run out, and what it sent last has had a second to arrive.
const PREDECESSOR_STOPS_WITHIN: Duration = LEASE.saturating_add(Duration::from_secs(1));
const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(50),
    max: Duration::from_secs(1),
};
/// How often the end of the log is asked for when the marker is not before it. Some brokers show no markers.
const LOOKS_FOR_MARKER: usize = 3;

#[derive(Debug, thiserror::Error)]
pub(super) enum RecoveryError {
    #[error("{}", explain(.0))]
    Kafka(#[from] KafkaError),
    #[error("{0}")]
    Header(#[from] UnknownHeaderVersion),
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

/// What the group's offset metadata said before this recovery replaced it.
#[derive(Clone, Copy, PartialEq)]
enum Predecessor {
    None,
    SaidGoodbye,
    MayBeSending,
}

/// What is learnt is kept from one attempt to the next, since the first attempt destroys some of the evidence.
struct PartitionRecovery {
    topic: Arc<OwnedTopic>,
    request: Recovery,
    started: Instant,
    predecessor: Option<Predecessor>,
    /// Whether the producer id is new, so that its marker does not fence the predecessor's.
    has_new_producer_id: bool,
    batch_offset: Option<i64>,
}

/// Tries until it succeeds. It is aborted if the partition goes to another replica.
pub async fn run(topic: Arc<OwnedTopic>, request: Recovery) {
    let mut recovery = PartitionRecovery {
        topic,
        request,
        started: Instant::now(),
        predecessor: None,
        has_new_producer_id: false,
        batch_offset: None,
    };
    let mut failures = 0;
    let recovered = loop {
        match recovery.attempt().await {
            Ok(recovered) => break recovered,
            Err(error) => {
                failures += 1;
                recovery.topic.shared.metadata.request_refresh();
                // One failure is usual when a rebalance or a leader's move comes in between.
                if failures > 1 {
                    recovery
                        .topic
                        .report_error(format!("cannot take a partition over: {error}"));
                }
                tokio::time::sleep(BACKOFF.after(failures)).await;
            }
        }
    };
    recovery.topic.report_rebuilt(recovery.started.elapsed());
    let Recovery {
        id,
        topic,
        partition,
        ..
    } = recovery.request;
    let producer = &recovery.topic.shared.producer;
    producer
        .with_partitions(move |partitions, now| {
            partitions.on_recovered(topic, partition, id, recovered, now)
        })
        .await;
}

impl PartitionRecovery {
    async fn attempt(&mut self) -> Result<Recovered, RecoveryError> {
        let shared = self.topic.shared.clone();
        let producer = self.fence().await?;
        let predecessor_stops_at = self.started + PREDECESSOR_STOPS_WITHIN;
        let may_be_sending = self.predecessor == Some(Predecessor::MayBeSending);
        if may_be_sending && self.has_new_producer_id {
            tokio::time::sleep_until(predecessor_stops_at.into()).await;
        }
        for _ in 0..LOOKS_FOR_MARKER {
            if self.read_to_end(producer).await? {
                break;
            }
            // A broker that no longer leads the partition, and does not know it, reports an end that is too early.
            shared.metadata.refresh().await;
        }
        fence_probe::probe_once(&shared, &self.log()?);
        Ok(Recovered {
            producer,
            window: self
                .request
                .window
                .take()
                .expect("fencing has set the window's start"),
            batch_offset: self.batch_offset,
            predecessor_stops_at: (may_be_sending && self.request.is_takeover)
                .then_some(predecessor_stops_at),
        })
    }

    fn log(&self) -> Result<PartitionLog, KafkaError> {
        self.topic
            .shared
            .metadata
            .partition_log(&self.topic.cached, self.request.partition)
    }

    async fn fence(&mut self) -> Result<ProducerIdAndEpoch, RecoveryError> {
        let topic = self.topic.clone();
        let name = topic.cached.name();
        let partition = self.request.partition;
        // Waiting for a turn can take long enough for the generation to end, so it is asked for again.
        topic.group.generation_with(name, partition).await;
        let _turn = topic.shared.fences.acquire().await;
        let generation = topic.group.generation_with(name, partition).await;

        let log = self.log()?;
        let committed = self.committed_offset().await?;
        let offsets = log.offsets().await?;
        self.choose_window_start(committed.as_ref(), &offsets);
        // Kafka takes this commit only from a current member. So an owner that was fenced does not fence back
        // unless the group still gives it the partition.
        self.commit(&generation).await?;

        let fence = Fence::new(log.client.clone(), &transactional_id(name, partition));
        let producer = fence.next_epoch().await?;
        if producer.epoch == 0 {
            self.has_new_producer_id = true;
        } else if self.predecessor == Some(Predecessor::None) && !self.has_new_producer_id {
            // There have been owners, though the group has no offset: it was deleted, or they were in another group.
            self.predecessor = Some(Predecessor::MayBeSending);
            self.request.window = Some(DedupWindow::new(topic.window, offsets.start));
            self.commit(&generation).await?;
        }
        fence.write_marker(producer, name, partition).await?;
        Ok(producer)
    }

    /// With `kafka.owner_group`, the topic's own group says where the window begins until the shared one does.
    async fn committed_offset(&self) -> Result<Option<CommittedOffset>, KafkaError> {
        let name = self.topic.cached.name();
        let partition = self.request.partition;
        let committed = self
            .topic
            .group
            .offsets()
            .fetch(name, [partition])
            .await?
            .remove(&partition);
        let own_group = group_name(None, name);
        if committed.is_some() || self.topic.group.name() == own_group {
            return Ok(committed);
        }
        match GroupOffsets::new(self.log()?.client, &own_group)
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

    fn choose_window_start(&mut self, committed: Option<&CommittedOffset>, offsets: &Range<i64>) {
        let metadata = committed.and_then(|committed| OffsetMetadata::parse(&committed.metadata));
        self.predecessor
            .get_or_insert(match (committed, &metadata) {
                (None, _) => Predecessor::None,
                (_, Some(OffsetMetadata { owner: None, .. })) => Predecessor::SaidGoodbye,
                _ => Predecessor::MayBeSending,
            });
        if self
            .request
            .window
            .take_if(|window| window.next_offset() > offsets.end)
            .is_some()
        {
            self.request.is_new_log = true;
        }
        let start = match (committed, metadata) {
            _ if self.request.is_new_log => offsets.start,
            // An owner commits before its first write, so without an offset no record has a header yet.
            (None, _) => offsets.end,
            (_, Some(metadata)) if metadata.window_start <= offsets.end => metadata.window_start,
            // The offset was reset by hand, or belongs to a topic of the same name that was deleted.
            _ => offsets.start,
        };
        let window = self
            .request
            .window
            .get_or_insert_with(|| DedupWindow::new(self.topic.window, start));
        window.advance_to(offsets.start);
    }

    async fn commit(&self, generation: &Generation) -> Result<(), KafkaError> {
        let Some(window) = &self.request.window else {
            return Ok(());
        };
        let metadata = OffsetMetadata {
            window_start: window.start_offset(),
            owner: Some(self.topic.shared.peers.address()),
        };
        let commit = OffsetCommit {
            topic: self.topic.cached.name().clone(),
            partition: self.request.partition,
            committed: metadata.at(window.next_offset()),
        };
        self.topic
            .group
            .offsets()
            .commit(generation, &[commit])
            .await
    }

    /// Says whether the marker was among what it read. It waits for a transaction that is still open, since one
    /// of a release that writes in transactions may yet commit.
    async fn read_to_end(&mut self, producer: ProducerIdAndEpoch) -> Result<bool, RecoveryError> {
        let shared = self.topic.shared.clone();
        let mut turn = shared.reads.acquire().await;
        let log = self.log()?;
        let end = log.end_offset().await?;
        let mut reader = log.read_from(
            self.request
                .window
                .as_ref()
                .map_or(end, DedupWindow::next_offset),
        );
        let mut has_seen_marker = false;
        while reader.position() < end {
            let batches = reader.fetch().await?;
            for batch in &batches {
                has_seen_marker |= batch.is_marker() && batch.base_sequence.producer == producer;
                self.take_in(batch)?;
            }
            if let Some(window) = &mut self.request.window {
                window.advance_to(reader.position());
            }
            // A long read must not keep a partition with a short one waiting.
            drop(turn);
            turn = shared.reads.acquire().await;
        }
        Ok(has_seen_marker)
    }

    fn take_in(&mut self, batch: &StoredBatch) -> Result<(), UnknownHeaderVersion> {
        if !batch.is_marker() && Some(batch.base_sequence) == self.request.batch_in_doubt {
            self.batch_offset = Some(batch.base_offset);
        }
        let Some(window) = &mut self.request.window else {
            return Ok(());
        };
        let now_seconds = jiff::Timestamp::now().as_second() as u32;
        for record in batch.records() {
            if record.offset >= window.next_offset()
                && let Some(header) = record.header(ONCE_HEADER)
                && let Some(header) = OnceHeader::decode(header)?
            {
                window.remember(record.key, header, record.offset, now_seconds);
            }
        }
        Ok(())
    }
}
