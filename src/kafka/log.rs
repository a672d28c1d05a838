//! Reads a partition's log: ListOffsets and Fetch.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use hashbrown::HashSet;
use kafka_protocol::{
    ResponseError,
    messages::{
        ApiKey, DeleteRecordsRequest, FetchRequest, ListOffsetsRequest,
        delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic},
        fetch_request::{FetchPartition, FetchTopic},
        fetch_response::PartitionData,
        list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
    },
};

use super::{
    Address, BrokerConnection, Client, KafkaError, StoredBatch, StoredRecord, TopicDescription,
    TopicId,
    error::check,
    metadata::{request_metadata, topic_name},
};
use crate::system;

/// The timestamps by which ListOffsets is asked for the two ends of a log.
pub const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
/// A broker takes any other replica id for a follower's.
const CONSUMER: i32 = -1;
const READ_COMMITTED: i8 = 1;
const FETCH_BYTES: i32 = 1 << 20;
/// How long a broker holds a Fetch that has nothing to return.
const FETCH_WAIT: Duration = Duration::from_millis(250);

/// A transaction that stays open inside a range holds the reader up until it ends.
const SILENCE: Duration = Duration::from_secs(60);

/// The offsets that these partitions hold now. Each leader is asked once for each end, however many it leads.
pub async fn offsets_by_leader(
    client: &Client,
    topic: &str,
    description: &TopicDescription,
    partitions: impl IntoIterator<Item = u32>,
) -> Result<BTreeMap<u32, Range<i64>>, KafkaError> {
    let mut by_leader = BTreeMap::<_, Vec<_>>::new();
    for partition in partitions {
        let leader = description.leader(partition).ok_or(KafkaError::NoLeader)?;
        by_leader
            .entry(leader)
            .or_default()
            .push((topic, partition));
    }
    let questions = by_leader
        .into_iter()
        .map(|(leader, partitions)| offsets_at_leader(client, leader, partitions));
    Ok(try_join_all(questions)
        .await?
        .into_iter()
        .flatten()
        .collect())
}

async fn offsets_at_leader(
    client: &Client,
    leader: &Address,
    partitions: Vec<(&str, u32)>,
) -> Result<Vec<(u32, Range<i64>)>, KafkaError> {
    let mut connection = client.check_out(leader).await?;
    let starts = list_offsets(&mut connection, &partitions, EARLIEST).await?;
    let ends = list_offsets(&mut connection, &partitions, LATEST).await?;
    client.check_in(leader, connection);
    let mut offsets = Vec::new();
    for ((&(_, partition), start), end) in partitions.iter().zip(starts).zip(ends) {
        offsets.push((partition, start?..end?));
    }
    Ok(offsets)
}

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

    pub(super) async fn offset_at(&self, timestamp: i64) -> Result<i64, KafkaError> {
        let partitions = [(&*self.topic, self.partition)];
        let mut offsets = self
            .client
            .with_connection(&self.leader, async |connection| {
                list_offsets(connection, &partitions, timestamp).await
            })
            .await?;
        Ok(offsets.remove(0)?)
    }

    /// The topic's id as the leader knows it. Cached metadata can still describe a topic that has been deleted.
    pub async fn topic_id(&self) -> Result<Option<TopicId>, KafkaError> {
        let names = [self.topic.to_string()];
        let mut connection = self.client.check_out(&self.leader).await?;
        let mut metadata = request_metadata(&mut connection, Some(&names), false).await?;
        self.client.check_in(&self.leader, connection);
        let described = metadata.topics.remove(&names[0]);
        Ok(described.ok_or(KafkaError::NoLeader)??.id)
    }

    /// Kafka's brokers write markers through this request. A broker that does not offer it may have none in its logs.
    pub async fn offers_markers(&self) -> Result<bool, KafkaError> {
        let connection = self.client.check_out(&self.leader).await?;
        let offers = connection.offers(ApiKey::WriteTxnMarkers);
        self.client.check_in(&self.leader, connection);
        Ok(offers)
    }

    pub async fn delete_before(&self, offset: i64) -> Result<(), KafkaError> {
        let partition = DeleteRecordsPartition::default()
            .with_partition_index(self.partition as i32)
            .with_offset(offset);
        let topic = DeleteRecordsTopic::default()
            .with_name(topic_name(&self.topic))
            .with_partitions(vec![partition]);
        let request = DeleteRecordsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(2000);
        let response = self.client.send(&self.leader, &request).await?;
        for partition in response.topics.iter().flat_map(|topic| &topic.partitions) {
            check(partition.error_code)?;
        }
        Ok(())
    }

    /// With an end of `i64::MAX`, the reader follows the log for good.
    pub fn read(&self, offsets: Range<i64>) -> LogReader {
        LogReader {
            log: self.clone(),
            unread: offsets,
            fetch_bytes: FETCH_BYTES,
            progressed_at: system::now(),
        }
    }
}

/// What one Fetch gave of a reader's range. It may be nothing.
pub struct Fetched {
    batches: Vec<StoredBatch>,
    pub offsets: Range<i64>,
    /// Where the log ended at that moment.
    pub log_end: i64,
}

impl Fetched {
    /// With the markers. The first batch may begin before the range.
    pub fn batches(&self) -> impl Iterator<Item = &StoredBatch> {
        let batches = self.batches.iter();
        batches.filter(|batch| batch.base_offset < self.offsets.end)
    }

    /// The records that a consumer would be given.
    pub fn records(&self) -> impl Iterator<Item = StoredRecord<'_>> {
        let records = self.batches().flat_map(StoredBatch::records);
        records.filter(|record| self.offsets.contains(&record.offset))
    }
}

/// The one reader of Kafka's logs. It reads as a consumer with `isolation.level=read_committed` does.
pub struct LogReader {
    log: PartitionLog,
    unread: Range<i64>,
    fetch_bytes: i32,
    progressed_at: Instant,
}

impl LogReader {
    /// A broker gives the first batch whole, and then no more than this.
    pub fn with_fetch_bytes(self, fetch_bytes: i32) -> Self {
        Self {
            fetch_bytes,
            ..self
        }
    }

    /// `None` at the end of the range.
    pub async fn next(&mut self) -> Result<Option<Fetched>, KafkaError> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let start = self.unread.start;
        let data = self.request().await?;
        let log_end = data.high_watermark;
        let batches = self.committed_batches(data)?;
        if self.unread.start > start {
            self.progressed_at = system::now();
        } else if self.unread.end != i64::MAX && system::elapsed(self.progressed_at) > SILENCE {
            return Err(KafkaError::Timeout(SILENCE));
        }
        Ok(Some(Fetched {
            batches,
            log_end: log_end.max(self.unread.start),
            offsets: start..self.unread.start.min(self.unread.end),
        }))
    }

    fn committed_batches(&mut self, data: PartitionData) -> Result<Vec<StoredBatch>, KafkaError> {
        let mut unstarted_aborts = data.aborted_transactions.unwrap_or_default();
        unstarted_aborts.sort_by_key(|aborted| std::cmp::Reverse(aborted.first_offset));
        let mut aborting_producers = HashSet::new();
        let mut bytes = data.records.unwrap_or_default();
        let mut batches = Vec::new();
        while let Some(batch) = StoredBatch::take_from(&mut bytes)? {
            self.unread.start = self.unread.start.max(batch.next_offset);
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
            .with_fetch_offset(self.unread.start)
            .with_partition_max_bytes(self.fetch_bytes);
        let topic = FetchTopic::default()
            .with_topic(topic_name(&log.topic))
            .with_partitions(vec![partition]);
        let request = FetchRequest::default()
            .with_max_wait_ms(FETCH_WAIT.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(self.fetch_bytes)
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
