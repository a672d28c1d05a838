//! What the cluster says about its brokers and topics: Metadata and DescribeConfigs.

use std::{collections::BTreeMap, fmt, sync::Arc};

use kafka_protocol::{
    ResponseError,
    messages::{
        DescribeConfigsRequest, MetadataRequest, TopicName,
        describe_configs_request::DescribeConfigsResource, metadata_request::MetadataRequestTopic,
        metadata_response::MetadataResponseTopic,
    },
    protocol::StrBytes,
};

use super::{BrokerConnection, Client, KafkaError, error::check};

const DEFAULT_PORT: u16 = 9092;
/// The first version of Metadata that can list the caller's rights.
const AUTHORIZED_OPERATIONS_VERSION: i16 = 8;
/// Bits of those rights.
const READ: i32 = 1 << 3;
const WRITE: i32 = 1 << 4;
const DELETE: i32 = 1 << 6;
const TOPIC_RESOURCE: i8 = 2;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub host: Arc<str>,
    pub port: u16,
}

impl Address {
    pub fn new(host: &str, port: i32) -> Self {
        Self {
            host: host.into(),
            port: port as u16,
        }
    }

    /// An entry of `bootstrap.servers`, in any form that librdkafka takes: `[PROTOCOL://]HOST[:PORT]`.
    pub fn parse(entry: &str) -> Option<Self> {
        let entry = entry
            .split_once("://")
            .map_or(entry, |(_, rest)| rest)
            .trim()
            .trim_end_matches('/');
        if entry.is_empty() {
            return None;
        }
        let (host, port) = match entry.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, port.parse().ok()?)
            }
            _ => (entry, DEFAULT_PORT),
        };
        let host = if host.is_empty() {
            "localhost"
        } else {
            host.trim_matches(['[', ']'])
        };
        Some(Self {
            host: host.into(),
            port,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

/// Changes when a topic is deleted and made again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicId(pub u128);

impl fmt::Display for TopicId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:032x}", self.0)
    }
}

pub struct ClusterMetadata {
    pub cluster_id: Option<String>,
    pub brokers: BTreeMap<i32, Address>,
    /// Under KRaft it is any broker, which passes requests on.
    pub controller: Option<Address>,
    pub topics: BTreeMap<String, Result<TopicDescription, TopicError>>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum TopicError {
    #[error("it does not exist in Kafka")]
    Missing,
    #[error("the gateway's Kafka user lacks the Describe and Write rights on it")]
    Denied,
    #[error("the gateway's Kafka user lacks the Write right on it")]
    ReadOnly,
    #[error("Kafka answers {0}")]
    Other(ResponseError),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TopicDescription {
    /// Brokers before Kafka 2.8, and some of other makers, have no topic ids.
    pub id: Option<TopicId>,
    pub partitions: Vec<PartitionDescription>,
    /// The Kafka user's rights as bits, where the broker lists them.
    pub rights: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartitionDescription {
    pub leader: Option<(i32, Address)>,
    pub leader_epoch: i32,
    pub replicas: Vec<i32>,
    pub in_sync: Vec<i32>,
}

impl TopicDescription {
    /// The counts of its partitions and of their replicas.
    pub fn shape(&self) -> (usize, usize) {
        let replicas = self
            .partitions
            .first()
            .map_or(0, |first| first.replicas.len());
        (self.partitions.len(), replicas)
    }

    pub fn leader(&self, partition: u32) -> Option<&Address> {
        let (_, address) = self.partitions.get(partition as usize)?.leader.as_ref()?;
        Some(address)
    }

    pub fn may_read(&self) -> bool {
        self.rights.is_none_or(|rights| rights & READ != 0)
    }

    pub fn may_delete(&self) -> bool {
        self.rights.is_none_or(|rights| rights & DELETE != 0)
    }

    pub fn require_write(self) -> Result<Self, TopicError> {
        if self.rights.is_some_and(|rights| rights & WRITE == 0) {
            return Err(TopicError::ReadOnly);
        }
        Ok(self)
    }

    /// A broker that is cut off from the controller goes on describing the leaders of that moment.
    /// Without topic ids, a lower epoch could as well belong to a topic that was made again.
    pub fn is_older_than(&self, known: &Self) -> bool {
        if self.id.is_none() || self.id != known.id {
            return false;
        }
        let mut pairs = self.partitions.iter().zip(&known.partitions);
        self.partitions.len() < known.partitions.len()
            || pairs.any(|(new, known)| new.leader_epoch < known.leader_epoch)
    }

    fn from_response(
        topic: &MetadataResponseTopic,
        brokers: &BTreeMap<i32, Address>,
    ) -> Result<Self, TopicError> {
        match check(topic.error_code) {
            Ok(()) => {}
            Err(ResponseError::UnknownTopicOrPartition) => return Err(TopicError::Missing),
            Err(ResponseError::TopicAuthorizationFailed) => return Err(TopicError::Denied),
            Err(other) => return Err(TopicError::Other(other)),
        }
        let mut partitions = vec![PartitionDescription::default(); topic.partitions.len()];
        for described in &topic.partitions {
            let Some(partition) = partitions.get_mut(described.partition_index as usize) else {
                continue;
            };
            let leader_id = described.leader_id.0;
            *partition = PartitionDescription {
                leader: brokers
                    .get(&leader_id)
                    .map(|address| (leader_id, address.clone())),
                leader_epoch: described.leader_epoch,
                replicas: described
                    .replica_nodes
                    .iter()
                    .map(|broker| broker.0)
                    .collect(),
                in_sync: described.isr_nodes.iter().map(|broker| broker.0).collect(),
            };
        }
        Ok(Self {
            id: (!topic.topic_id.is_nil()).then(|| TopicId(topic.topic_id.as_u128())),
            partitions,
            // Brokers that keep no rights send 0 or the lowest number.
            rights: Some(topic.topic_authorized_operations).filter(|&rights| rights > 0),
        })
    }
}

pub fn topic_name(name: &str) -> TopicName {
    StrBytes::from(name.to_owned()).into()
}

/// `None` asks for every topic. To list rights, a broker tries each, and audit logs record those that it denies.
pub async fn request_metadata(
    connection: &mut BrokerConnection,
    names: Option<&[String]>,
    wants_rights: bool,
) -> Result<ClusterMetadata, KafkaError> {
    let wanted = |name: &String| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
    let lists_rights = wants_rights
        && connection.version_of::<MetadataRequest>()? >= AUTHORIZED_OPERATIONS_VERSION;
    let request = MetadataRequest::default()
        .with_topics(names.map(|names| names.iter().map(wanted).collect()))
        .with_allow_auto_topic_creation(false)
        .with_include_topic_authorized_operations(lists_rights);
    let response = connection.send(&request).await?;
    let brokers: BTreeMap<_, _> = response
        .brokers
        .iter()
        .map(|broker| (broker.node_id.0, Address::new(&broker.host, broker.port)))
        .collect();
    let mut topics = BTreeMap::new();
    for topic in &response.topics {
        if let Some(name) = &topic.name {
            topics.insert(
                name.to_string(),
                TopicDescription::from_response(topic, &brokers),
            );
        }
    }
    Ok(ClusterMetadata {
        cluster_id: response.cluster_id.map(|id| id.to_string()),
        controller: brokers.get(&response.controller_id.0).cloned(),
        brokers,
        topics,
    })
}

/// A topic's configuration in Kafka, by property name.
pub type TopicConfigs = BTreeMap<String, String>;

impl Client {
    /// `None` asks for every topic, without the rights on them.
    pub async fn metadata(&self, names: Option<&[String]>) -> Result<ClusterMetadata, KafkaError> {
        self.ask_any(|broker| self.metadata_from(broker, names, names.is_some()))
            .await
    }

    pub(super) async fn metadata_from(
        &self,
        broker: Address,
        names: Option<&[String]>,
        wants_rights: bool,
    ) -> Result<ClusterMetadata, KafkaError> {
        self.with_connection(&broker, async |connection| {
            request_metadata(connection, names, wants_rights).await
        })
        .await
    }

    /// The configurations of those topics that let the gateway read them.
    pub async fn topic_configs(
        &self,
        names: &[String],
    ) -> Result<BTreeMap<String, TopicConfigs>, KafkaError> {
        let resource = |name: &String| {
            DescribeConfigsResource::default()
                .with_resource_type(TOPIC_RESOURCE)
                .with_resource_name(name.clone().into())
                .with_configuration_keys(None)
        };
        let request =
            DescribeConfigsRequest::default().with_resources(names.iter().map(resource).collect());
        let response = match self.send_to_any(&request).await {
            Err(KafkaError::Unsupported(_)) => return Ok(BTreeMap::new()),
            response => response?,
        };
        let mut readable = BTreeMap::new();
        for result in response
            .results
            .iter()
            .filter(|result| result.error_code == 0)
        {
            let entries = result.configs.iter().map(|entry| {
                (
                    entry.name.to_string(),
                    entry.value.as_deref().unwrap_or_default().to_owned(),
                )
            });
            readable.insert(result.resource_name.to_string(), entries.collect());
        }
        Ok(readable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bootstrap_entries_are_read_as_librdkafka_reads_them() {
        for (entry, host, port) in [
            ("kafka:9093", "kafka", 9093),
            ("kafka", "kafka", 9092),
            ("SASL_SSL://kafka:9093", "kafka", 9093),
            ("[::1]:9093", "::1", 9093),
            ("::1", "::1", 9092),
        ] {
            assert_eq!(
                Address::parse(entry),
                Some(Address::new(host, port)),
                "{entry}"
            );
        }
    }
}
