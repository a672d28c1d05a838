//! Reads a partition's log: ListOffsets and Fetch.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use hashbrown::HashSet;
use kafka_protocol::{
    ResponseError,
    messages::{
        FetchRequest, ListOffsetsRequest,
        fetch_request::{FetchPartition, FetchTopic},
        fetch_response::PartitionData,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
    },
};

use super::{
    Address, BrokerConnection, Client, KafkaError, StoredBatch, error::check, metadata::topic_name,
};

/// The timestamps by which ListOffsets is asked for the two ends of a log.
pub const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
/// A broker takes any other replica id for a follower's.
const CONSUMER: i32 = -1;
const READ_COMMITTED: i8 = 1;
const FETCH_BYTES: i32 = 1 << 20;
/// How long a broker holds a Fetch that has nothing to return.
const FETCH_WAIT: Duration = Duration::from_millis(250);

/// One offset for each of `partitions`, in their order. The latest is the high watermark.
pub async fn list_offsets(
    connection: &mut BrokerConnection,
    partitions: &[(&str, u32)],
    timestamp: i64,
) -> Result<Vec<Result<i64, ResponseError>>, KafkaError> {
    let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
    for &(topic, partition) in partitions {
        by_topic.entry(topic).or_default().push(
            ListOffsetsPartition::default()
                .with_partition_index(partition as i32)
                .with_timestamp(timestamp),
        );
    }
    let topics = by_topic.into_iter().map(|(name, partitions)| {
        ListOffsetsTopic::default()
            .with_name(topic_name(name))
            .with_partitions(partitions)
    });
    let request = ListOffsetsRequest::default()
        .with_replica_id(CONSUMER.into())
        .with_topics(topics.collect());
    let response = connection.send(&request).await?;
    let mut offsets = BTreeMap::new();
    for topic in &response.topics {
        for partition in &topic.partitions {
            let offset = check(partition.error_code).map(|()| partition.offset);
            offsets.insert(
                (topic.name.as_str(), partition.partition_index as u32),
                offset,
            );
        }
    }
    let missing = Err(ResponseError::UnknownTopicOrPartition);
    Ok(partitions
        .iter()
        .map(|partition| offsets.get(partition).copied().unwrap_or(missing))
        .collect())
}

/// A partition at the broker that leads it. After an error, the caller looks the leader up again.
#[derive(Clone)]
pub struct PartitionLog {
    pub client: Arc<Client>,
    pub leader: Address,
    pub topic: Arc<str>,
    pub partition: u32,
}

impl PartitionLog {
    pub async fn end_offset(&self) -> Result<i64, KafkaError> {
        self.offset_at(LATEST).await
    }

    /// The offsets that the partition holds now.
    pub async fn offsets(&self) -> Result<Range<i64>, KafkaError> {
        Ok(self.offset_at(EARLIEST).await?..self.offset_at(LATEST).await?)
    }

    async fn offset_at(&self, timestamp: i64) -> Result<i64, KafkaError> {
        let partitions = [(&*self.topic, self.partition)];
        let mut offsets = self
            .client
            .with_connection(&self.leader, async |connection| {
                list_offsets(connection, &partitions, timestamp).await
            })
            .await?;
        Ok(offsets.remove(0)?)
    }

    /// Whether a consumer would be given any record from these offsets, where markers take up some.
    pub async fn has_record_in(&self, offsets: Range<i64>) -> Result<bool, KafkaError> {
        let mut reader = self.read_from(offsets.start);
        while reader.position() < offsets.end {
            let before = reader.position();
            let batches = reader.fetch().await?;
            let has_record = batches
                .iter()
                .any(|batch| !batch.is_marker() && batch.base_offset < offsets.end);
            // A reader that does not advance waits at an open transaction, whose records may yet count.
            if has_record || reader.position() == before {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn read_from(&self, offset: i64) -> LogReader {
        LogReader {
            log: self.clone(),
            position: offset,
        }
    }
}

/// Reads as a consumer with `isolation.level=read_committed` does, so it waits at an open transaction.
pub struct LogReader {
    log: PartitionLog,
    position: i64,
}

impl LogReader {
    /// The offset after the last batch that was read.
    pub fn position(&self) -> i64 {
        self.position
    }

    /// The next batches, markers included, or none if nothing came for a moment.
    /// The first may begin before the offset that was asked for.
    pub async fn fetch(&mut self) -> Result<Vec<StoredBatch>, KafkaError> {
        let data = self.request().await?;
        let mut unstarted_aborts = data.aborted_transactions.unwrap_or_default();
        unstarted_aborts.sort_by_key(|aborted| std::cmp::Reverse(aborted.first_offset));
        let mut aborting_producers = HashSet::new();
        let mut bytes = data.records.unwrap_or_default();
        let mut batches = Vec::new();
        while let Some(batch) = StoredBatch::take_from(&mut bytes)? {
            self.position = self.position.max(batch.next_offset);
            while let Some(aborted) =
                unstarted_aborts.pop_if(|aborted| aborted.first_offset < batch.next_offset)
            {
                aborting_producers.insert(aborted.producer_id.0);
            }
            let producer_id = batch.base_sequence.producer.id;
            if batch.is_marker() {
                aborting_producers.remove(&producer_id);
            } else if batch.is_transactional() && aborting_producers.contains(&producer_id) {
                continue;
            }
            batches.push(batch);
        }
        Ok(batches)
    }

    async fn request(&self) -> Result<PartitionData, KafkaError> {
        let log = &self.log;
        let partition = FetchPartition::default()
            .with_partition(log.partition as i32)
            .with_fetch_offset(self.position)
            .with_partition_max_bytes(FETCH_BYTES);
        let topic = FetchTopic::default()
            .with_topic(topic_name(&log.topic))
            .with_partitions(vec![partition]);
        let request = FetchRequest::default()
            .with_max_wait_ms(FETCH_WAIT.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(FETCH_BYTES)
            .with_isolation_level(READ_COMMITTED)
            .with_topics(vec![topic]);
        let response = log.client.send(&log.leader, &request).await?;
        check(response.error_code)?;
        if response.throttle_time_ms > 0 {
            tokio::time::sleep(Duration::from_millis(response.throttle_time_ms as u64)).await;
        }
        // A throttled response names no partition.
        let data = response
            .responses
            .into_iter()
            .flat_map(|topic| topic.partitions)
            .next()
            .unwrap_or_default();
        check(data.error_code)?;
        Ok(data)
    }
}
