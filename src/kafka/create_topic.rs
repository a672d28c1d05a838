//! CreateTopics, for the fleet topic. Keyway creates no other.

use kafka_protocol::{
    messages::{
        CreateTopicsRequest,
        create_topics_request::{CreatableTopic, CreatableTopicConfig},
    },
    protocol::StrBytes,
};

use super::{
    Client, KafkaError, ResponseError, coordinator::first_error, error::check, metadata::topic_name,
};

const TIMEOUT_MS: i32 = 5000;

impl Client {
    /// Makes a topic of one partition. It is no error if another replica has just done so.
    pub async fn create_topic(
        &self,
        name: &str,
        copies: i16,
        configs: &[(&'static str, &'static str)],
    ) -> Result<(), KafkaError> {
        let config = |&(name, value)| {
            CreatableTopicConfig::default()
                .with_name(StrBytes::from_static_str(name))
                .with_value(Some(StrBytes::from_static_str(value)))
        };
        let topic = CreatableTopic::default()
            .with_name(topic_name(name))
            .with_num_partitions(1)
            .with_replication_factor(copies)
            .with_configs(configs.iter().map(config).collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(TIMEOUT_MS);
        let response = self.send_to_any(&request).await?;
        match check(first_error(
            response.topics.iter().map(|topic| topic.error_code),
        )) {
            Ok(()) | Err(ResponseError::TopicAlreadyExists) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
