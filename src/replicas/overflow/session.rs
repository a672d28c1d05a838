//! Makes a copier the only one that can write, and finds out what its predecessors have written.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::core::Cursor;
use crate::{
    kafka::{
        CachedTopic, KafkaError, MetadataCache, PartitionLog, ProducerIdAndEpoch, fencing::Fence,
        within,
    },
    model::{DEFERRED_HEADER, DeferredHeader, Queue},
    producer::FencedWriter,
    replicas::moves::{TIMEOUT, core::Ends},
    topics::{Registry, ServedTopic},
};

const READS_AT_ONCE: usize = 4;
/// A new producer id fences nobody, so a predecessor is given this long to lose its lease.
const WAIT_WITHOUT_FENCE: Duration = Duration::from_secs(10);

pub struct Session {
    pub writer: FencedWriter,
    fence: Fence,
    /// The last that the transactional id has given this copier.
    producer: ProducerIdAndEpoch,
}

fn transactional_id(topic: &str, queue: Queue) -> String {
    format!("keyway.{topic}.copy-{}", queue.partition())
}

impl Session {
    pub async fn start(
        registry: &Registry,
        served: &ServedTopic,
        queue: Queue,
        cursor: &mut Cursor,
    ) -> Result<Self, KafkaError> {
        let metadata = &registry.metadata;
        let topic = served.topic().cached();
        let partitions = BTreeSet::from_iter(
            0..topic
                .state()
                .partition_count()
                .ok_or(KafkaError::NoLeader)?,
        );
        let fence = Fence::new(
            metadata.client().clone(),
            &transactional_id(topic.name(), queue),
        );
        let producer = within(TIMEOUT, fence.next_epoch()).await?;
        if producer.epoch == 0 && cursor.copied.fenced_under > 0 {
            tokio::time::sleep(WAIT_WITHOUT_FENCE).await;
        }
        // Whatever a predecessor still has on its way is refused from here on, so the reading misses nothing.
        within(
            2 * TIMEOUT,
            fence.write_markers(producer, topic.name(), &partitions),
        )
        .await?;
        let ends = read_ends(metadata, topic).await?;
        read_copies(metadata, topic, &ends, producer, cursor).await?;
        cursor.on_all_known(ends);
        let partitions = Vec::from_iter(partitions);
        let writer = FencedWriter::start(
            &registry.producer,
            topic,
            &served.label,
            partitions,
            producer,
        )
        .await;
        Ok(Self {
            writer,
            fence,
            producer,
        })
    }

    /// The partitions' ends, if no other copier can have written before them. A successor then need not read all that
    /// callers have written meanwhile to the partitions that get no copies.
    pub async fn ends_if_alone(
        &mut self,
        metadata: &MetadataCache,
        topic: &Arc<CachedTopic>,
    ) -> Result<Option<Ends>, KafkaError> {
        let ends = read_ends(metadata, topic).await?;
        let next = within(TIMEOUT, self.fence.next_epoch()).await?;
        let last = std::mem::replace(&mut self.producer, next);
        Ok((next.id == last.id && next.epoch - 1 == last.epoch).then_some(ends))
    }
}

async fn read_ends(metadata: &MetadataCache, topic: &Arc<CachedTopic>) -> Result<Ends, KafkaError> {
    let count = topic
        .state()
        .partition_count()
        .ok_or(KafkaError::NoLeader)?;
    let offsets = within(TIMEOUT, metadata.offsets(topic, 0..count)).await?;
    let topic_id = within(TIMEOUT, metadata.partition_log(topic, 0)?.topic_id()).await?;
    Ok(Ends {
        topic_id: topic_id.map(|id| id.to_string()),
        offsets: offsets
            .into_iter()
            .map(|(partition, offsets)| (partition, offsets.end))
            .collect(),
    })
}

async fn read_copies(
    metadata: &MetadataCache,
    topic: &Arc<CachedTopic>,
    ends: &Ends,
    producer: ProducerIdAndEpoch,
    cursor: &mut Cursor,
) -> Result<(), KafkaError> {
    let cursor = Mutex::new(cursor);
    let mut readings = Vec::new();
    for (&partition, &end) in &ends.offsets {
        let from = cursor.lock().unknown_from(&ends.topic_id, partition);
        readings.push(read_partition(
            metadata.partition_log(topic, partition)?,
            from..end,
            producer,
            &cursor,
        ));
    }
    stream::iter(readings)
        .buffered(READS_AT_ONCE)
        .try_collect()
        .await
}

async fn read_partition(
    log: PartitionLog,
    offsets: std::ops::Range<i64>,
    producer: ProducerIdAndEpoch,
    cursor: &Mutex<&mut Cursor>,
) -> Result<(), KafkaError> {
    let first = within(TIMEOUT, log.offsets()).await?.start;
    let mut reader = log.read(offsets.start.max(first)..offsets.end);
    let mut has_seen_marker = false;
    while let Some(fetched) = within(TIMEOUT, reader.next()).await? {
        has_seen_marker |= fetched
            .batches()
            .any(|batch| batch.is_marker() && batch.base_sequence.producer == producer);
        let mut cursor = cursor.lock();
        for header in fetched
            .records()
            .filter_map(|record| DeferredHeader::decode(record.header(DEFERRED_HEADER)?))
        {
            cursor.on_copy(&header);
        }
    }
    // A leader whose log lacks the marker is out of date, and may lack copies too.
    if !has_seen_marker && within(TIMEOUT, log.offers_markers()).await? {
        return Err(KafkaError::StaleMetadata);
    }
    Ok(())
}
