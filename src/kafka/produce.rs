//! One Produce request, and what its response says of each batch.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use hashbrown::HashMap;
use kafka_protocol::{
    ResponseError,
    messages::{
        ProduceRequest,
        produce_request::{PartitionProduceData, TopicProduceData},
        produce_response::PartitionProduceResponse,
    },
};

use super::{
    BaseSequence, BatchRecords, BrokerConnection, KafkaError,
    connection::Connector,
    error::check,
    health::Health,
    log::{LATEST, list_offsets},
    metadata::topic_name,
};
use crate::{config::Compression, model::ErrorCode};

const ACKS_ALL: i16 = -1;
/// Compressing more than this would hold up the other work of a thread that serves HTTP.
const COMPRESS_INLINE_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct PartitionBatch {
    pub topic: Arc<str>,
    pub partition: u32,
    pub base_sequence: BaseSequence,
    /// A batch without records asks only for the offset that it would have had: the end of the log.
    pub records: Arc<BatchRecords>,
}

#[derive(Clone)]
pub struct Produce {
    pub batches: Vec<PartitionBatch>,
    /// How long the broker may wait for its followers.
    pub timeout: Duration,
}

pub struct ProduceResult {
    /// In the order of the batches.
    pub responses: Vec<PartitionResponse>,
    /// How long a quota forbids the next request.
    pub throttle: Duration,
}

/// What came of one attempt to write one batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PartitionResponse {
    /// With the first record's offset.
    Written(i64),
    /// An earlier attempt was stored, and the broker no longer knows where.
    AlreadyWritten,
    /// The connection was found closed before anything was sent.
    NotSent,
    /// A passing error that the broker gives before it appends.
    NotAppended,
    /// No response, or a passing error. Even after NOT_LEADER the batch can be in the log (KAFKA-13574).
    Retriable,
    /// The broker will never take this batch, and has not stored this copy.
    Refused(ErrorCode),
    /// The broker expects another epoch or sequence, and has not stored this copy.
    OutOfSequence,
    /// The broker does not know the producer id with this epoch, and has not stored this copy.
    UnknownProducer,
    /// An error that says nothing about the log.
    Indeterminate,
}

impl ProduceResult {
    pub fn all(response: PartitionResponse, produce: &Produce) -> Self {
        Self {
            responses: vec![response; produce.batches.len()],
            throttle: Duration::ZERO,
        }
    }
}

impl Produce {
    pub fn size(&self) -> usize {
        self.batches.iter().map(|batch| batch.records.size()).sum()
    }

    pub async fn send(&self, connection: &mut BrokerConnection, health: &Health) -> ProduceResult {
        let mut result = ProduceResult::all(PartitionResponse::Retriable, self);
        let mut sent = self.write(connection, health, &mut result).await;
        if sent.is_ok() {
            sent = self.read_end_offsets(connection, &mut result).await;
        }
        if let Err(error) = sent {
            health.report("a batch got no answer", &error);
        }
        result
    }

    async fn write(
        &self,
        connection: &mut BrokerConnection,
        health: &Health,
        result: &mut ProduceResult,
    ) -> Result<(), KafkaError> {
        let connector = connection.connector().clone();
        let request =
            if connector.compression == Compression::None || self.size() <= COMPRESS_INLINE_BYTES {
                self.encode(&connector)
            } else {
                let produce = self.clone();
                let encoded = tokio::task::spawn_blocking(move || produce.encode(&connector));
                encoded.await.map_err(std::io::Error::from)?
            };
        if request.topic_data.is_empty() {
            return Ok(());
        }
        let response = connection.send(&request).await?;
        result.throttle = Duration::from_millis(response.throttle_time_ms.max(0) as u64);
        // A broker answers in an order of its own.
        let mut answered = HashMap::with_capacity(self.batches.len());
        for topic in &response.responses {
            for partition in &topic.partition_responses {
                answered.insert((topic.name.as_str(), partition.index as u32), partition);
            }
        }
        for (batch, response) in self.batches.iter().zip(&mut result.responses) {
            if let Some(answer) = answered.get(&(&*batch.topic, batch.partition)) {
                *response = interpret(batch, answer, health);
            }
        }
        Ok(())
    }

    async fn read_end_offsets(
        &self,
        connection: &mut BrokerConnection,
        result: &mut ProduceResult,
    ) -> Result<(), KafkaError> {
        let is_question = |batch: &PartitionBatch| batch.records.is_empty();
        let wanted: Vec<_> = self
            .batches
            .iter()
            .filter(|batch| is_question(batch))
            .map(|batch| (&*batch.topic, batch.partition))
            .collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let ends = list_offsets(connection, &wanted, LATEST).await?;
        let questions = self
            .batches
            .iter()
            .zip(&mut result.responses)
            .filter(|(batch, _)| is_question(batch));
        for ((_, response), end) in questions.zip(ends) {
            *response = end.map_or(PartitionResponse::NotAppended, PartitionResponse::Written);
        }
        Ok(())
    }

    fn encode(&self, connector: &Connector) -> ProduceRequest {
        let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
        for batch in self
            .batches
            .iter()
            .filter(|batch| !batch.records.is_empty())
        {
            let records = batch.records.encode(
                batch.base_sequence,
                connector.compression,
                connector.compression_level,
            );
            let data = PartitionProduceData::default()
                .with_index(batch.partition as i32)
                .with_records(Some(records));
            by_topic.entry(&batch.topic).or_default().push(data);
        }
        let topics = by_topic.into_iter().map(|(name, partitions)| {
            TopicProduceData::default()
                .with_name(topic_name(name))
                .with_partition_data(partitions)
        });
        ProduceRequest::default()
            .with_transactional_id(None)
            .with_acks(ACKS_ALL)
            .with_timeout_ms(self.timeout.min(connector.request_timeout).as_millis() as i32)
            .with_topic_data(topics.collect())
    }
}

fn interpret(
    batch: &PartitionBatch,
    answer: &PartitionProduceResponse,
    health: &Health,
) -> PartitionResponse {
    let error = match check(answer.error_code) {
        Ok(()) if answer.base_offset >= 0 => return PartitionResponse::Written(answer.base_offset),
        Ok(()) => return PartitionResponse::Indeterminate,
        Err(error) => error,
    };
    let response = classify(error);
    let mut message = format!(
        "a batch for {}-{} failed: {error}",
        batch.topic, batch.partition
    );
    if let Some(explanation) = &answer.error_message {
        message += &format!(": {:.300}", explanation.escape_debug().to_string());
    }
    if matches!(
        response,
        PartitionResponse::OutOfSequence | PartitionResponse::UnknownProducer
    ) {
        // This can be the only sign that a broker has lost acknowledged records, so no other error may hide it.
        tracing::warn!(
            error = message,
            "the broker does not expect the producer's sequence"
        );
    }
    health.record(message, false);
    response
}

/// Only errors that a broker gives before it appends may say that the batch is not in the log.
fn classify(error: ResponseError) -> PartitionResponse {
    use ResponseError::*;
    match error {
        MessageTooLarge | RecordListTooLarge => {
            PartitionResponse::Refused(ErrorCode::EventTooLarge)
        }
        InvalidTimestamp => PartitionResponse::Refused(ErrorCode::InvalidTimestamp),
        InvalidRecord
        | CorruptMessage
        | UnsupportedCompressionType
        | UnsupportedForMessageFormat
        | PolicyViolation => PartitionResponse::Refused(ErrorCode::BrokerRefused),
        TopicAuthorizationFailed | ClusterAuthorizationFailed => {
            PartitionResponse::Refused(ErrorCode::TopicUnavailable)
        }
        OutOfOrderSequenceNumber | InvalidProducerEpoch | ProducerFenced => {
            PartitionResponse::OutOfSequence
        }
        UnknownProducerId | InvalidProducerIdMapping => PartitionResponse::UnknownProducer,
        DuplicateSequenceNumber => PartitionResponse::AlreadyWritten,
        NotEnoughReplicas | BrokerNotAvailable => PartitionResponse::NotAppended,
        _ if error.is_retriable() => PartitionResponse::Retriable,
        _ => PartitionResponse::Indeterminate,
    }
}
