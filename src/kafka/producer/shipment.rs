//! Waves for one broker, as one Produce request, and what its answer says of each.

use std::time::Duration;

use hashbrown::HashMap;
use kafka_protocol::{
    ResponseError::{self, *},
    messages::{
        ProduceRequest, TransactionalId,
        produce_request::{PartitionProduceData, TopicProduceData},
        produce_response::PartitionProduceResponse,
    },
    protocol::StrBytes,
};

use super::{BaseSequence, Record, Verdict, batch::Draft};
use crate::{
    config::Compression,
    kafka::connection::{BrokerConnection, Connector, check},
    model::ErrorCode,
};

/// A broker answers for all partitions at once, so one that waits for a follower holds up the others.
/// Each further attempt may wait twice as long, up to `request.timeout.ms`.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// The Java client's default, which hosted services are sized for.
const MAX_BYTES: usize = 1 << 20;
/// Compressing more than this would hold up the thread's other work.
const COMPRESS_INLINE: usize = 16 << 10;

#[derive(Default)]
pub struct Shipment {
    topics: Vec<(String, Vec<(u32, Draft)>)>,
    /// In the order of `topics`.
    waves: Vec<Vec<usize>>,
    size: usize,
    attempts: u32,
}

/// A verdict for each wave, by its id, and how long the broker wants to be left alone.
pub type Answer = (Vec<(usize, Verdict)>, Duration);

impl Shipment {
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    /// The bytes that another wave may have. The first may have any size.
    pub fn room(&self) -> usize {
        if self.is_empty() {
            usize::MAX
        } else {
            MAX_BYTES.saturating_sub(self.size)
        }
    }

    pub fn fits<'a>(&self, records: impl Iterator<Item = Record<'a>>) -> bool {
        records
            .map(|record| record.event.wire_size())
            .sum::<usize>()
            <= self.room()
    }

    /// Adds a wave, whose verdict will carry `id`. `attempts` counts this one too.
    pub fn add<'a>(
        &mut self,
        id: usize,
        (topic, partition): (&str, u32),
        (numbering, attempts): (BaseSequence, u32),
        records: impl Iterator<Item = Record<'a>> + Clone,
    ) {
        let draft = Draft::new(numbering, jiff::Timestamp::now().as_millisecond(), records);
        (self.size, self.attempts) = (self.size + draft.size(), self.attempts.max(attempts));
        let place = self
            .topics
            .iter()
            .rposition(|(name, _)| name == topic)
            .unwrap_or_else(|| {
                self.topics.push((topic.to_owned(), Vec::new()));
                self.waves.push(Vec::new());
                self.topics.len() - 1
            });
        self.topics[place].1.push((partition, draft));
        self.waves[place].push(id);
    }

    pub(super) async fn send(
        mut self,
        link: &mut BrokerConnection,
        transaction: Option<TransactionalId>,
    ) -> Answer {
        let (waves, connector) = (std::mem::take(&mut self.waves), link.connector.clone());
        let exchange = async {
            let request = if connector.compression.0 == Compression::None
                || self.size <= COMPRESS_INLINE
            {
                self.request(&connector, transaction)
            } else {
                let connector = connector.clone();
                tokio::task::spawn_blocking(move || self.request(&connector, transaction)).await?
            };
            anyhow::Ok((link.ask(&request).await?, request))
        };
        let waves = waves.into_iter().flatten();
        let (answer, request) = match exchange.await {
            Ok(exchanged) => exchanged,
            Err(error) => {
                connector
                    .health
                    .note(format!("a batch got no answer: {error:#}"), false);
                return (
                    waves.map(|id| (id, Verdict::Passing)).collect(),
                    Duration::ZERO,
                );
            }
        };
        // A broker answers in an order of its own.
        let answered: HashMap<_, _> = (answer.responses.iter())
            .flat_map(|topic| {
                topic
                    .partition_responses
                    .iter()
                    .map(|part| ((topic.name.as_str(), part.index), part))
            })
            .collect();
        let asked = (request.topic_data.iter()).flat_map(|topic| {
            topic
                .partition_data
                .iter()
                .map(|part| (topic.name.as_str(), part.index))
        });
        let verdicts = asked.map(|place| {
            answered
                .get(&place)
                .map_or(Verdict::Passing, |part| judge(part, &connector))
        });
        (
            waves.zip(verdicts).collect(),
            Duration::from_millis(answer.throttle_time_ms.max(0) as u64),
        )
    }

    fn request(
        self,
        connector: &Connector,
        transaction: Option<TransactionalId>,
    ) -> ProduceRequest {
        let partition = |(partition, draft): (u32, Draft)| {
            let records = draft.seal(connector.compression, transaction.is_some());
            PartitionProduceData::default()
                .with_index(partition as i32)
                .with_records(Some(records))
        };
        let topic = |(name, drafts): (String, Vec<_>)| {
            let partitions = drafts.into_iter().map(partition).collect();
            TopicProduceData::default()
                .with_name(StrBytes::from(name).into())
                .with_partition_data(partitions)
        };
        let wait = (FIRST_WAIT * (1 << self.attempts.saturating_sub(1).min(10)))
            .min(connector.request_timeout);
        ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(wait.as_millis() as i32)
            .with_topic_data(self.topics.into_iter().map(topic).collect())
            .with_transactional_id(transaction)
    }
}

fn judge(answer: &PartitionProduceResponse, connector: &Connector) -> Verdict {
    match check(answer.error_code) {
        Ok(()) if answer.base_offset >= 0 => Verdict::Written(answer.base_offset),
        Ok(()) => Verdict::Unclear,
        Err(error) => {
            connector
                .health
                .note(format!("a batch failed: {error}"), false);
            verdict_on(error)
        }
    }
}

/// Only errors that a broker gives before it appends are refusals.
fn verdict_on(error: ResponseError) -> Verdict {
    match error {
        MessageTooLarge | RecordListTooLarge => Verdict::Refused(ErrorCode::EventTooLarge),
        InvalidTimestamp => Verdict::Refused(ErrorCode::InvalidTimestamp),
        InvalidRecord | CorruptMessage | UnsupportedCompressionType => {
            Verdict::Refused(ErrorCode::BrokerRefused)
        }
        TopicAuthorizationFailed => Verdict::Refused(ErrorCode::TopicUnavailable),
        OutOfOrderSequenceNumber | UnknownProducerId | InvalidProducerEpoch => {
            Verdict::OutOfSequence
        }
        _ if error.is_retriable() => Verdict::Passing,
        _ => Verdict::Unclear,
    }
}
