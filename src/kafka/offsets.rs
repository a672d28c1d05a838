//! A consumer group's committed offsets.

use std::{collections::BTreeMap, sync::Arc};

use kafka_protocol::messages::{
    HeartbeatRequest, OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest,
    OffsetFetchResponse,
    offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic},
    offset_fetch_request::OffsetFetchRequestTopic,
};

use super::{
    Client, Generation, KafkaError, ResponseError,
    coordinator::{Coordinator, CoordinatorType, first_error},
    metadata::topic_name,
};

/// The coordinator stores a commit as one batch, which must fit its `message.max.bytes`.
const PARTITIONS_PER_COMMIT: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct CommittedOffset {
    pub offset: i64,
    pub metadata: String,
}

pub struct OffsetCommit {
    pub topic: Arc<str>,
    pub partition: u32,
    pub committed: CommittedOffset,
}

pub struct GroupOffsets {
    coordinator: Coordinator,
}

impl GroupOffsets {
    pub fn new(client: Arc<Client>, group: &str) -> Self {
        Self {
            coordinator: Coordinator::new(client, CoordinatorType::Group, group),
        }
    }

    /// The offsets of those partitions that have one.
    pub async fn fetch(
        &self,
        topic: &str,
        partitions: impl IntoIterator<Item = u32>,
    ) -> Result<BTreeMap<u32, CommittedOffset>, KafkaError> {
        let indexes = partitions
            .into_iter()
            .map(|partition| partition as i32)
            .collect();
        let topic = OffsetFetchRequestTopic::default()
            .with_name(topic_name(topic))
            .with_partition_indexes(indexes);
        let request = OffsetFetchRequest::default()
            .with_group_id(self.coordinator.key().into())
            .with_topics(Some(vec![topic]));
        let error_code = |response: &OffsetFetchResponse| {
            let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
            first_error(
                partitions
                    .map(|partition| partition.error_code)
                    .chain([response.error_code]),
            )
        };
        let response = self.coordinator.send(&request, error_code).await?;
        let mut offsets = BTreeMap::new();
        for partition in response.topics.iter().flat_map(|topic| &topic.partitions) {
            if partition.committed_offset >= 0 {
                let metadata = partition.metadata.as_deref().unwrap_or_default().to_owned();
                offsets.insert(
                    partition.partition_index as u32,
                    CommittedOffset {
                        offset: partition.committed_offset,
                        metadata,
                    },
                );
            }
        }
        Ok(offsets)
    }

    /// Whether the Kafka user has the right to join the group. It sends a heartbeat for a member that does not exist.
    pub async fn may_join(&self) -> Result<bool, KafkaError> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.coordinator.key().into())
            .with_member_id("keyway-check".into());
        match self
            .coordinator
            .send(&request, |response| response.error_code)
            .await
        {
            Err(KafkaError::Broker(ResponseError::GroupAuthorizationFailed)) => Ok(false),
            Ok(_) | Err(KafkaError::Broker(_)) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Kafka refuses the commit unless `generation` is the group's current one.
    pub async fn commit(
        &self,
        generation: &Generation,
        commits: &[OffsetCommit],
    ) -> Result<(), KafkaError> {
        for chunk in commits.chunks(PARTITIONS_PER_COMMIT) {
            let topics = chunk.chunk_by(|a, b| a.topic == b.topic).map(topic_entry);
            let request = OffsetCommitRequest::default()
                .with_group_id(self.coordinator.key().into())
                .with_generation_id_or_member_epoch(generation.id)
                .with_member_id(generation.member_id.clone().into())
                .with_topics(topics.collect());
            let error_code = |response: &OffsetCommitResponse| {
                first_error(
                    response
                        .topics
                        .iter()
                        .flat_map(|topic| &topic.partitions)
                        .map(|partition| partition.error_code),
                )
            };
            self.coordinator.send(&request, error_code).await?;
        }
        Ok(())
    }
}

fn topic_entry(commits: &[OffsetCommit]) -> OffsetCommitRequestTopic {
    let partition = |commit: &OffsetCommit| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(commit.partition as i32)
            .with_committed_offset(commit.committed.offset)
            .with_committed_metadata(Some(commit.committed.metadata.clone().into()))
    };
    OffsetCommitRequestTopic::default()
        .with_name(topic_name(&commits[0].topic))
        .with_partitions(commits.iter().map(partition).collect())
}
