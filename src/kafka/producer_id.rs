//! Producer ids and sequence numbers, and which cluster they belong to.

use kafka_protocol::{ResponseError, messages::InitProducerIdRequest};

use super::{BrokerConnection, KafkaError, TopicId, error::check, metadata::request_metadata};

/// A broker that has never given out an id must first fetch some from the controller.
const RETRIES_WHILE_LOADING: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerIdAndEpoch {
    pub id: i64,
    pub epoch: i16,
}

/// The numbers by which a broker recognises a batch that it has already stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BaseSequence {
    pub producer: ProducerIdAndEpoch,
    pub sequence: i32,
}

impl BaseSequence {
    pub fn start(producer: ProducerIdAndEpoch) -> Self {
        Self {
            producer,
            sequence: 0,
        }
    }

    /// Kafka's sequence numbers start again at 0 after the largest.
    pub fn after(self, records: usize) -> Self {
        Self {
            sequence: self.sequence.wrapping_add(records as i32) & i32::MAX,
            ..self
        }
    }
}

/// An id for an idempotent producer without a transactional id.
pub async fn init_producer_id(
    connection: &mut BrokerConnection,
) -> Result<ProducerIdAndEpoch, KafkaError> {
    let request = InitProducerIdRequest::default()
        .with_transactional_id(None)
        .with_transaction_timeout_ms(-1);
    let mut response = connection.send(&request).await?;
    for attempt in 1..=RETRIES_WHILE_LOADING {
        if response.error_code != ResponseError::CoordinatorLoadInProgress.code() {
            break;
        }
        tokio::time::sleep(connection.connector().retry.after(attempt)).await;
        response = connection.send(&request).await?;
    }
    check(response.error_code)?;
    Ok(ProducerIdAndEpoch {
        id: response.producer_id.0,
        epoch: response.producer_epoch,
    })
}

/// Tells whether a new connection leads to the cluster that gave out the producer ids in use.
///
/// A wiped cluster gives out the same ids again. A broker recognises a retry by id, epoch and sequence alone, so
/// two producers with one id have each other's batches acknowledged and dropped. The cluster id is not enough to
/// go by, since installers format every cluster with the same one. A topic's id is random.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterIdentity {
    cluster_id: Option<String>,
    topic_id: Option<TopicId>,
}

impl ClusterIdentity {
    /// Asks on the connection itself, since cached metadata may still describe the cluster that was wiped.
    /// `None` if the broker lacks the topic, which says nothing for its being the same cluster.
    pub async fn read(
        connection: &mut BrokerConnection,
        topic: &str,
    ) -> Result<Option<Self>, KafkaError> {
        let mut metadata = request_metadata(connection, Some(&[topic.to_owned()]), false).await?;
        let Some(Ok(description)) = metadata.topics.remove(topic) else {
            return Ok(None);
        };
        Ok(Some(Self {
            cluster_id: metadata.cluster_id,
            topic_id: description.id,
        }))
    }
}
