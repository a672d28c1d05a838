//! A librdkafka consumer for `keyway verify`, which should not judge the gateway by the gateway's own code.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use rdkafka::{
    Message, Offset, TopicPartitionList, bindings as rd,
    consumer::{BaseConsumer, Consumer as _},
    error::{KafkaError as RdError, RDKafkaErrorCode},
    message::BorrowedMessage,
};

use super::{
    ClientSettings, KafkaError,
    librdkafka::{c_string, without_values},
    oauth::TokenSource,
};

const POLL: Duration = Duration::from_millis(100);
const SILENCE: Duration = Duration::from_secs(60);
const STORE_POSITIONS_EVERY: Duration = Duration::from_millis(500);

pub struct Consumer {
    consumer: BaseConsumer,
    tokens: Option<Arc<TokenSource>>,
    token_expires_ms: i64,
    positions_stored_at: Instant,
}

pub struct ConsumedRecord<'a> {
    pub partition: u32,
    pub offset: i64,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> From<&'a BorrowedMessage<'a>> for ConsumedRecord<'a> {
    fn from(message: &'a BorrowedMessage<'a>) -> Self {
        Self {
            partition: message.partition() as u32,
            offset: message.offset(),
            key: message.key().unwrap_or_default(),
            value: message.payload().unwrap_or_default(),
        }
    }
}

impl Consumer {
    /// `isolation` is a value of `isolation.level`. It joins no group and commits nothing.
    pub fn new(settings: &ClientSettings, isolation: &str) -> Result<Self, KafkaError> {
        let mut config = settings.for_librdkafka();
        config
            .set("group.id", "keyway-verify")
            .set("isolation.level", isolation)
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "earliest")
            .set("fetch.wait.max.ms", "20")
            .set("fetch.queue.backoff.ms", "5")
            .set("fetch.error.backoff.ms", "100");
        Ok(Self {
            consumer: config.create().map_err(without_values)?,
            tokens: settings.tokens(),
            token_expires_ms: 0,
            positions_stored_at: Instant::now(),
        })
    }

    /// A member with librdkafka's default offset reset, which commits only what it has processed.
    pub(super) fn in_group(
        settings: &ClientSettings,
        group: &str,
        topic: &str,
        commit_interval: Duration,
    ) -> Result<Self, KafkaError> {
        let mut config = settings.for_librdkafka();
        config
            .set("group.id", group)
            .set("enable.auto.offset.store", "false")
            .set(
                "auto.commit.interval.ms",
                commit_interval.as_millis().to_string(),
            )
            .set("topic.metadata.refresh.interval.ms", "2000");
        let consumer: BaseConsumer = config.create().map_err(without_values)?;
        consumer.subscribe(&[topic]).map_err(without_values)?;
        Ok(Self {
            consumer,
            tokens: settings.tokens(),
            token_expires_ms: 0,
            positions_stored_at: Instant::now(),
        })
    }

    pub(super) async fn process_next(
        &mut self,
        process: impl FnOnce(ConsumedRecord),
    ) -> Result<(), KafkaError> {
        self.renew_token().await?;
        if let Some(Ok(message)) = self.consumer.poll(POLL) {
            process((&message).into());
            // This fails if the partition has just been revoked. Its next reader then repeats the record.
            self.consumer.store_offset_from_message(&message).ok();
        }
        // A position can be past a marker, which no record shows. Committing it tells a move that the member reads there.
        if self.positions_stored_at.elapsed() >= STORE_POSITIONS_EVERY {
            self.positions_stored_at = Instant::now();
            if let Ok(positions) = self.consumer.position() {
                self.consumer.store_offsets(&positions).ok();
            }
        }
        Ok(())
    }

    /// Visits every record in the given ranges of offsets. It blocks the thread while it waits.
    pub async fn read(
        &mut self,
        topic: &str,
        ranges: &BTreeMap<u32, Range<i64>>,
        mut visit: impl FnMut(ConsumedRecord),
    ) -> Result<(), KafkaError> {
        let mut unfinished = BTreeMap::new();
        let mut starts = TopicPartitionList::new();
        for (&partition, range) in ranges.iter().filter(|(_, range)| !range.is_empty()) {
            starts
                .add_partition_offset(topic, partition as i32, Offset::Offset(range.start))
                .map_err(without_values)?;
            unfinished.insert(partition as i32, range.end);
        }
        self.consumer.assign(&starts).map_err(without_values)?;
        let mut progressed = Instant::now();
        while !unfinished.is_empty() {
            self.renew_token().await?;
            let (partition, next) = match self.consumer.poll(POLL) {
                Some(Ok(message)) => {
                    if unfinished
                        .get(&message.partition())
                        .is_some_and(|&end| message.offset() < end)
                    {
                        visit((&message).into());
                    }
                    (message.partition(), message.offset() + 1)
                }
                // Transaction markers leave offsets that no record has.
                Some(Err(RdError::PartitionEOF(partition))) => {
                    (partition, self.position(topic, partition))
                }
                Some(Err(RdError::MessageConsumption(
                    RDKafkaErrorCode::TopicAuthorizationFailed,
                ))) => {
                    return Err(KafkaError::Settings(format!(
                        "the Kafka user lacks the Read right on `{topic}`"
                    )));
                }
                _ if progressed.elapsed() > SILENCE => return Err(KafkaError::Timeout(SILENCE)),
                _ => continue,
            };
            progressed = Instant::now();
            if unfinished.get(&partition).is_some_and(|&end| next >= end) {
                unfinished.remove(&partition);
            }
        }
        Ok(())
    }

    fn position(&self, topic: &str, partition: i32) -> i64 {
        let positions = self.consumer.position().unwrap_or_default();
        positions
            .find_partition(topic, partition)
            .and_then(|entry| entry.offset().to_raw())
            .unwrap_or(-1)
    }

    /// rdkafka's own callback cannot pass a token's extensions, which hosted services need.
    async fn renew_token(&mut self) -> Result<(), KafkaError> {
        let Some(tokens) = &self.tokens else {
            return Ok(());
        };
        let token = tokens.token().await?;
        if token.expires_ms == self.token_expires_ms {
            return Ok(());
        }
        self.token_expires_ms = token.expires_ms;
        let value = c_string(&token.value);
        let extensions: Vec<_> = token
            .extensions
            .iter()
            .flat_map(|(name, value)| [c_string(name), c_string(value)])
            .collect();
        let mut pointers: Vec<_> = extensions.iter().map(|part| part.as_ptr()).collect();
        let mut message = [0; 512];
        // SAFETY: every pointer is to a live local, and librdkafka copies what it keeps.
        let code = unsafe {
            rd::rd_kafka_oauthbearer_set_token(
                self.consumer.client().native_ptr(),
                value.as_ptr(),
                token.expires_ms,
                c"keyway".as_ptr(),
                pointers.as_mut_ptr(),
                pointers.len(),
                message.as_mut_ptr(),
                message.len(),
            )
        };
        if code != rd::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR {
            return Err(KafkaError::Authentication(
                "the OAuth token or an extension is malformed".into(),
            ));
        }
        Ok(())
    }
}
