//! Membership of a consumer group that consumes nothing. Its assignment says who owns a partition.

use std::{ptr::NonNull, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    TopicPartitionList, bindings as rd,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    types::RDKafkaRespErr,
};

use super::{
    ClientSettings,
    client::{Context, text, without_values},
    reader::consumer_settings,
};

/// Partitions, with the member and the group's generation in which they were given.
pub struct Assignment {
    pub partitions: Vec<u32>,
    pub(super) generation: i32,
    pub(super) member: String,
    pub(super) instance: Option<String>,
}

impl Assignment {
    fn new(consumer: &BaseConsumer<Context<News>>, given: &TopicPartitionList) -> Option<Self> {
        // SAFETY: the consumer is live, and its metadata is copied before it is freed.
        let assignment = unsafe {
            let metadata = NonNull::new(rd::rd_kafka_consumer_group_metadata(
                consumer.client().native_ptr(),
            ))?
            .as_ptr();
            let instance = text(rd::rd_kafka_consumer_group_metadata_group_instance_id(
                metadata,
            ));
            let assignment = Self {
                partitions: given
                    .elements()
                    .iter()
                    .map(|entry| entry.partition() as u32)
                    .collect(),
                generation: rd::rd_kafka_consumer_group_metadata_generation_id(metadata),
                member: text(rd::rd_kafka_consumer_group_metadata_member_id(metadata)),
                instance: Some(instance).filter(|instance| !instance.is_empty()),
            };
            rd::rd_kafka_consumer_group_metadata_destroy(metadata);
            assignment
        };
        // Kafka fences nobody who names no generation, which is what an expired member is left with.
        Some(assignment).filter(|assignment| assignment.generation > 0)
    }
}

/// The newest change that has not been seen yet; `Some(None)` takes everything away.
type News = Mutex<Option<Option<Assignment>>>;

impl ConsumerContext for Context<News> {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        kind: RDKafkaRespErr,
        given: &mut TopicPartitionList,
    ) {
        let is_assignment = kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        // The consumer cannot join again before this callback answers, so its generation fits the partitions.
        *self.state.lock() = Some(Assignment::new(consumer, given).filter(|_| is_assignment));
        if is_assignment {
            consumer.assign(&TopicPartitionList::new())
        } else {
            consumer.unassign()
        }
        .ok();
    }
}

/// Dropping it leaves the group.
pub struct Group(BaseConsumer<Context<News>>);

impl Group {
    /// Members are sorted by `member`, so a replica that comes back gets the partitions that it had.
    pub fn join(
        connection: &ClientSettings,
        group: &str,
        topic: &str,
        member: &str,
    ) -> anyhow::Result<Self> {
        let mut settings = consumer_settings(connection, group, "read_committed");
        settings
            .set("client.id", member)
            .set("group.protocol", "classic")
            .set("partition.assignment.strategy", "range");
        settings
            .set("session.timeout.ms", "6000")
            .set("heartbeat.interval.ms", "250")
            .set("max.poll.interval.ms", "30000");
        let consumer: BaseConsumer<_> = settings
            .create_with_context(Context::new(connection, News::default()))
            .map_err(without_values)?;
        consumer.subscribe(&[topic])?;
        Ok(Self(consumer))
    }

    /// The latest change of assignment, if there was any. Nothing is given up between two calls.
    pub fn poll(&self) -> anyhow::Result<Option<Option<Assignment>>> {
        // Each call serves one event, which may be a log line.
        for _ in 0..4 {
            match self.0.poll(Duration::ZERO) {
                Some(Err(KafkaError::MessageConsumption(
                    code @ (RDKafkaErrorCode::GroupAuthorizationFailed
                    | RDKafkaErrorCode::InvalidSessionTimeout),
                ))) => {
                    anyhow::bail!("cannot join the group: {code}")
                }
                Some(Err(error @ KafkaError::MessageConsumptionFatal(_))) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        Ok(self.0.context().state.lock().take())
    }
}
