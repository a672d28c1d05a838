//! How far someone else's consumer group has come on a topic.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, DescribeGroupsRequest,
    DescribeGroupsResponse, ListGroupsRequest,
};

use super::{
    Client, GroupOffsets, KafkaError, ResponseError,
    coordinator::{Coordinator, CoordinatorType, first_error},
    group::decode_assignment,
};

/// A consumer that is given a partition without a committed offset first asks the broker where to start. By this
/// time it has, and so will not skip what is written next.
pub const ASSIGNMENT_SETTLES_IN: std::time::Duration = std::time::Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupProgress {
    pub committed: BTreeMap<u32, i64>,
    /// The partitions that a member has, while the group is not rebalancing.
    pub assigned: BTreeSet<u32>,
}

pub struct ConsumerGroup {
    coordinator: Coordinator,
    offsets: GroupOffsets,
}

impl ConsumerGroup {
    pub fn new(client: Arc<Client>, name: &str) -> Self {
        Self {
            coordinator: Coordinator::new(client.clone(), CoordinatorType::Group, name),
            offsets: GroupOffsets::new(client, name),
        }
    }

    /// A group that does not exist has made no progress.
    pub async fn progress(
        &self,
        topic: &str,
        partition_count: u32,
    ) -> Result<GroupProgress, KafkaError> {
        let committed = unless_missing(self.offsets.fetch(topic, 0..partition_count).await)?;
        let mut assigned = unless_missing(self.classic_assignment(topic).await)?;
        if assigned.is_empty() {
            assigned = unless_missing(self.consumer_protocol_assignment(topic).await)?;
        }
        Ok(GroupProgress {
            committed: committed
                .into_iter()
                .map(|(partition, committed)| (partition, committed.offset))
                .collect(),
            assigned,
        })
    }

    async fn classic_assignment(&self, topic: &str) -> Result<BTreeSet<u32>, KafkaError> {
        let request =
            DescribeGroupsRequest::default().with_groups(vec![self.coordinator.key().into()]);
        let error_code = |response: &DescribeGroupsResponse| {
            first_error(response.groups.iter().map(|group| group.error_code))
        };
        let mut assigned = BTreeSet::new();
        for group in self.coordinator.send(&request, error_code).await?.groups {
            if group.group_state.as_str() == "Stable" && group.protocol_type.as_str() == "consumer"
            {
                for member in group.members {
                    assigned.extend(
                        decode_assignment(member.member_assignment)?
                            .remove(topic)
                            .unwrap_or_default(),
                    );
                }
            }
        }
        Ok(assigned)
    }

    /// For a group with `group.protocol=consumer` (KIP-848), which DescribeGroups does not show.
    async fn consumer_protocol_assignment(&self, topic: &str) -> Result<BTreeSet<u32>, KafkaError> {
        let request = ConsumerGroupDescribeRequest::default()
            .with_group_ids(vec![self.coordinator.key().into()]);
        let error_code = |response: &ConsumerGroupDescribeResponse| {
            first_error(response.groups.iter().map(|group| group.error_code))
        };
        let response = self.coordinator.send(&request, error_code).await?;
        let mut assigned = BTreeSet::new();
        for member in response
            .groups
            .iter()
            .filter(|group| group.group_state.as_str() == "Stable")
            .flat_map(|group| &group.members)
        {
            for entry in member
                .assignment
                .topic_partitions
                .iter()
                .filter(|entry| entry.topic_name.as_str() == topic)
            {
                assigned.extend(entry.partitions.iter().map(|&partition| partition as u32));
            }
        }
        Ok(assigned)
    }
}

/// Each broker lists the groups that it coordinates, and of those only the ones that this client may describe.
pub async fn list_groups(client: &Client) -> Result<BTreeSet<String>, KafkaError> {
    let mut names = BTreeSet::new();
    for broker in client.metadata(Some(&[])).await?.brokers.values() {
        let response = client.send(broker, &ListGroupsRequest::default()).await?;
        if let Some(error) = ResponseError::try_from_code(response.error_code) {
            return Err(KafkaError::Broker(error));
        }
        names.extend(
            response
                .groups
                .iter()
                .map(|group| group.group_id.to_string()),
        );
    }
    Ok(names)
}

fn unless_missing<T: Default>(result: Result<T, KafkaError>) -> Result<T, KafkaError> {
    match result {
        Err(
            KafkaError::Unsupported(_)
            | KafkaError::Broker(ResponseError::GroupIdNotFound | ResponseError::UnsupportedVersion),
        ) => Ok(T::default()),
        result => result,
    }
}
