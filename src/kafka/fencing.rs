//! Shuts a partition's former writers out, with one empty transaction.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kafka_protocol::{
    ResponseError,
    messages::{
        AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, DescribeProducersRequest,
        EndTxnRequest, InitProducerIdRequest, ProduceRequest,
        add_partitions_to_txn_request::AddPartitionsToTxnTopic,
        describe_producers_request::TopicRequest,
        produce_request::{PartitionProduceData, TopicProduceData},
    },
};

use super::{
    BaseSequence, BatchRecords, Client, KafkaError, PartitionLog, ProducerIdAndEpoch,
    coordinator::{Coordinator, CoordinatorType, first_error},
    error::check,
    metadata::topic_name,
};
use crate::{
    config::Compression,
    model::{Event, Events},
    system,
};

/// The transaction holds no records, so this only bounds how long its coordinator remembers it as open.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(8);
const FAR_OFF_SEQUENCE: i32 = 1 << 30;

/// A transactional id. Whoever initialises it gets the same producer id, with a higher epoch than anyone before.
pub struct Fence {
    coordinator: Coordinator,
}

impl Fence {
    pub fn new(client: Arc<Client>, transactional_id: &str) -> Self {
        Self {
            coordinator: Coordinator::new(client, CoordinatorType::Transaction, transactional_id),
        }
    }

    /// Epoch 0 comes with a new producer id: the transactional id is new, has expired, or has run out of epochs.
    pub async fn next_epoch(&self) -> Result<ProducerIdAndEpoch, KafkaError> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.coordinator.key().into()))
            .with_transaction_timeout_ms(TRANSACTION_TIMEOUT.as_millis() as i32);
        let response = self
            .coordinator
            .send(&request, |response| response.error_code)
            .await?;
        Ok(ProducerIdAndEpoch {
            id: response.producer_id.0,
            epoch: response.producer_epoch,
        })
    }

    /// Writes an abort marker to the partition. Until then only the coordinator knows the new epoch, and the
    /// partition's leader goes on taking batches of the former one.
    pub async fn write_marker(
        &self,
        producer: ProducerIdAndEpoch,
        topic: &str,
        partition: u32,
    ) -> Result<(), KafkaError> {
        self.write_markers(producer, topic, &[partition].into())
            .await
    }

    pub async fn write_markers(
        &self,
        producer: ProducerIdAndEpoch,
        topic: &str,
        partitions: &BTreeSet<u32>,
    ) -> Result<(), KafkaError> {
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(
                partitions
                    .iter()
                    .map(|&partition| partition as i32)
                    .collect(),
            );
        let add = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.coordinator.key().into())
            .with_v3_and_below_producer_id(producer.id.into())
            .with_v3_and_below_producer_epoch(producer.epoch)
            .with_v3_and_below_topics(vec![topic]);
        let error_code = |response: &AddPartitionsToTxnResponse| {
            let partitions = response
                .results_by_topic_v3_and_below
                .iter()
                .flat_map(|topic| &topic.results_by_partition);
            first_error(partitions.map(|partition| partition.partition_error_code))
        };
        self.coordinator.send(&add, error_code).await?;

        let abort = EndTxnRequest::default()
            .with_transactional_id(self.coordinator.key().into())
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_committed(false);
        self.coordinator
            .send(&abort, |response| response.error_code)
            .await?;
        // The first response comes before the marker is written. A repeat gets CONCURRENT_TRANSACTIONS until it is.
        self.coordinator
            .send(&abort, |response| response.error_code)
            .await?;
        Ok(())
    }
}

/// Whether a cluster refuses an idempotent batch of an epoch that a marker has superseded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FenceSupport {
    Enforced,
    NotEnforced,
    /// The broker does not show its producer state, without which the probe's batch could be written.
    Unknown,
}

/// Sends a batch at a former epoch and a far-off sequence. Kafka refuses it for its epoch. A broker that checks
/// only sequences refuses it too, with another error, so nothing is written but a marker.
pub async fn probe(log: &PartitionLog, transactional_id: &str) -> Result<FenceSupport, KafkaError> {
    match describe_producers(log).await {
        Err(KafkaError::Unsupported(_)) => return Ok(FenceSupport::Unknown),
        result => result?,
    };
    let fence = Fence::new(log.client.clone(), transactional_id);
    let former = fence.next_epoch().await?;
    let current = fence.next_epoch().await?;
    fence
        .write_marker(current, &log.topic, log.partition)
        .await?;
    if former.id != current.id || !describe_producers(log).await?.contains(&current) {
        return Ok(FenceSupport::Unknown);
    }

    let batch = probe_batch().encode(
        BaseSequence {
            producer: former,
            sequence: FAR_OFF_SEQUENCE,
        },
        Compression::None,
        None,
    );
    let partition = PartitionProduceData::default()
        .with_index(log.partition as i32)
        .with_records(Some(batch));
    let topic = TopicProduceData::default()
        .with_name(topic_name(&log.topic))
        .with_partition_data(vec![partition]);
    let request = ProduceRequest::default()
        .with_transactional_id(None)
        .with_acks(-1)
        .with_timeout_ms(1000)
        .with_topic_data(vec![topic]);
    let response = log.client.send(&log.leader, &request).await?;
    let partitions = response
        .responses
        .iter()
        .flat_map(|topic| &topic.partition_responses);
    match check(first_error(
        partitions.map(|partition| partition.error_code),
    )) {
        Err(ResponseError::InvalidProducerEpoch | ResponseError::ProducerFenced) => {
            Ok(FenceSupport::Enforced)
        }
        Err(error) if error.is_retriable() => Err(error.into()),
        _ => Ok(FenceSupport::NotEnforced),
    }
}

fn probe_batch() -> BatchRecords {
    let mut events = Events::default();
    // A compacted topic would refuse a record without a key before it looked at the epoch.
    let key = Some(events.intern(b"keyway-probe"));
    events.push(Event {
        key,
        ..Event::default()
    });
    let mut batch = BatchRecords::new(system::epoch_ms());
    batch.begin_request(Arc::new(events));
    batch.push(0, false);
    batch
}

async fn describe_producers(log: &PartitionLog) -> Result<Vec<ProducerIdAndEpoch>, KafkaError> {
    let topic = TopicRequest::default()
        .with_name(topic_name(&log.topic))
        .with_partition_indexes(vec![log.partition as i32]);
    let response = log
        .client
        .send(
            &log.leader,
            &DescribeProducersRequest::default().with_topics(vec![topic]),
        )
        .await?;
    let mut producers = Vec::new();
    for partition in response.topics.iter().flat_map(|topic| &topic.partitions) {
        check(partition.error_code)?;
        for state in &partition.active_producers {
            producers.push(ProducerIdAndEpoch {
                id: state.producer_id.0,
                epoch: state.producer_epoch as i16,
            });
        }
    }
    Ok(producers)
}
