//! CreateTopics, for the fleet topic and for entries with `create`.

use kafka_protocol::{
    messages::{
        CreateTopicsRequest,
        create_topics_request::{CreatableTopic, CreatableTopicConfig},
    },
    protocol::StrBytes,
};

use super::{Client, KafkaError, ResponseError, error::check, metadata::topic_name};

const TIMEOUT_MS: i32 = 5000;

/// `None` leaves a number to the brokers' default.
pub struct NewTopic<'a> {
    pub name: &'a str,
    pub partitions: Option<u32>,
    pub replicas: Option<i16>,
    pub configs: Vec<(&'a str, &'a str)>,
}

#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    #[error("the gateway's Kafka user lacks the Create right")]
    Denied,
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Kafka(#[from] KafkaError),
}

impl Client {
    /// It is no error if another replica has just created the topic.
    pub async fn create_topic(&self, new: &NewTopic<'_>) -> Result<(), CreateError> {
        self.send_creation(new, false).await
    }

    /// Asks whether the topic could be created, and creates nothing.
    pub async fn try_creating(&self, new: &NewTopic<'_>) -> Result<(), CreateError> {
        self.send_creation(new, true).await
    }

    async fn send_creation(
        &self,
        new: &NewTopic<'_>,
        validate_only: bool,
    ) -> Result<(), CreateError> {
        let config = |&(name, value): &(&str, &str)| {
            CreatableTopicConfig::default()
                .with_name(StrBytes::from(name.to_owned()))
                .with_value(Some(StrBytes::from(value.to_owned())))
        };
        let topic = CreatableTopic::default()
            .with_name(topic_name(new.name))
            .with_num_partitions(new.partitions.map_or(-1, |count| count as i32))
            .with_replication_factor(new.replicas.unwrap_or(-1))
            .with_configs(new.configs.iter().map(config).collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_validate_only(validate_only)
            .with_timeout_ms(TIMEOUT_MS);
        // In a cluster with ZooKeeper, every other broker answers NOT_CONTROLLER.
        let response = match self.metadata(Some(&[])).await?.controller {
            Some(controller) => self.send(&controller, &request).await?,
            None => self.send_to_any(&request).await?,
        };
        let Some(result) = response.topics.first() else {
            return Err(CreateError::Refused("Kafka's answer names no topic".into()));
        };
        match (check(result.error_code), &result.error_message) {
            (Ok(()) | Err(ResponseError::TopicAlreadyExists), _) => Ok(()),
            (
                Err(
                    ResponseError::TopicAuthorizationFailed
                    | ResponseError::ClusterAuthorizationFailed,
                ),
                _,
            ) => Err(CreateError::Denied),
            // It names the setting that the broker does not accept.
            (Err(error), Some(message)) if !message.is_empty() && !error.is_retriable() => Err(
                CreateError::Refused(format!("{} ({error})", message.as_str())),
            ),
            (Err(error), _) => Err(KafkaError::from(error).into()),
        }
    }
}
