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
    Connection,
    client::{Context, without_values},
    reader::consumer_settings,
};

/// Partitions, with the proof of the group's generation in which they were given.
pub struct Assignment {
    pub partitions: Vec<u32>,
    pub(super) proof: NonNull<rd::rd_kafka_consumer_group_metadata_t>,
}

// SAFETY: the proof is plain data that this value owns.
unsafe impl Send for Assignment {}
// SAFETY: it is only ever read.
unsafe impl Sync for Assignment {}

impl Drop for Assignment {
    fn drop(&mut self) {
        // SAFETY: the proof is owned.
        unsafe { rd::rd_kafka_consumer_group_metadata_destroy(self.proof.as_ptr()) }
    }
}

/// The newest change that has not been seen yet; `Some(None)` takes everything away.
type News = Mutex<Option<Option<Assignment>>>;

impl ConsumerContext for Context<News> {
    fn rebalance(&self, consumer: &BaseConsumer<Self>, kind: RDKafkaRespErr, given: &mut TopicPartitionList) {
        let is_assignment = kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        let partitions = given.elements().iter().map(|entry| entry.partition() as u32).collect();
        // SAFETY: the consumer is live. It cannot join again before this callback answers, so the proof fits.
        let proof = NonNull::new(unsafe { rd::rd_kafka_consumer_group_metadata(consumer.client().native_ptr()) });
        // Kafka fences nobody whose proof has no generation, which is what an expired member is left with.
        // SAFETY: the proof is live.
        let is_member = |given: &Assignment| unsafe { rd::rd_kafka_consumer_group_metadata_generation_id(given.proof.as_ptr()) } > 0;
        *self.state.lock() =
            Some(proof.map(|proof| Assignment { partitions, proof }).filter(|given| is_assignment && is_member(given)));
        if is_assignment { consumer.assign(&TopicPartitionList::new()) } else { consumer.unassign() }.ok();
    }
}

/// Dropping it leaves the group.
pub struct Group(BaseConsumer<Context<News>>);

impl Group {
    /// Members are sorted by `member`, so a replica that comes back gets the partitions that it had.
    pub fn join(connection: &Connection, group: &str, topic: &str, member: &str) -> anyhow::Result<Self> {
        let mut settings = consumer_settings(connection, group, "read_committed");
        settings
            .set("client.id", member)
            .set("group.protocol", "classic")
            .set("partition.assignment.strategy", "range");
        settings
            .set("session.timeout.ms", "6000")
            .set("heartbeat.interval.ms", "250")
            .set("max.poll.interval.ms", "30000");
        let consumer: BaseConsumer<_> =
            settings.create_with_context(Context::new(connection, News::default())).map_err(without_values)?;
        consumer.subscribe(&[topic])?;
        Ok(Self(consumer))
    }

    /// The latest change of assignment, if there was any. Nothing is given up between two calls.
    pub fn poll(&self) -> anyhow::Result<Option<Option<Assignment>>> {
        // Each call serves one event, which may be a log line.
        for _ in 0..4 {
            match self.0.poll(Duration::ZERO) {
                Some(Err(KafkaError::MessageConsumption(
                    code @ (RDKafkaErrorCode::GroupAuthorizationFailed | RDKafkaErrorCode::InvalidSessionTimeout),
                ))) => {
                    anyhow::bail!("cannot join the group: {code}")
                }
                Some(Err(error @ KafkaError::MessageConsumptionFatal(_))) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(self.0.context().state.lock().take())
    }
}
