//! Tells whether a new connection leads to the cluster that gave out the producer id.
//!
//! A wiped cluster hands out the same producer ids again. A broker recognises a retry by id, epoch and sequence
//! alone, so two producers with one id have each other's batches acknowledged and dropped.

use kafka_protocol::{
    messages::{MetadataRequest, metadata_request::MetadataRequestTopic},
    protocol::StrBytes,
};

use crate::kafka::connection::BrokerConnection;

/// The cluster id is not enough, since installers format every cluster with the same one. Topic ids are random.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterIdentity {
    pub topic: String,
    cluster_id: Option<String>,
    /// 0 where the broker has no topic ids, and `None` where it lacks the topic.
    topic_id: Option<u128>,
}

impl ClusterIdentity {
    /// Asks on the connection itself, since cached metadata may still describe the cluster that was wiped.
    pub async fn read(link: &mut BrokerConnection, topic: String) -> anyhow::Result<Self> {
        let wanted =
            MetadataRequestTopic::default().with_name(Some(StrBytes::from(topic.clone()).into()));
        let request = MetadataRequest::default()
            .with_topics(Some(vec![wanted]))
            .with_allow_auto_topic_creation(false);
        let response = link.ask(&request).await?;
        let described = response
            .topics
            .first()
            .filter(|topic| topic.error_code == 0);
        let topic_id = described.map(|topic| topic.topic_id.as_u128());
        Ok(Self {
            topic,
            cluster_id: response.cluster_id.map(|id| id.to_string()),
            topic_id,
        })
    }

    /// A topic that is missing both times proves nothing.
    pub fn is_same_cluster(&self, other: &Self) -> bool {
        self.topic_id.is_some() && self == other
    }
}
