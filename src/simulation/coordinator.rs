//! The model of a group coordinator, by the classic protocol.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::{
    ResponseError,
    messages::{
        consumer_protocol_assignment::TopicPartition, describe_groups_response::*,
        join_group_response::*, offset_commit_response::*, offset_fetch_response::*, *,
    },
    protocol::{Encodable, StrBytes},
};
use tokio::time::sleep;

use super::{broker::Connection, scenario::TOPIC};
use crate::system;

const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(50);

struct Member {
    subscription: Bytes,
    assignment: Option<Bytes>,
    seen_at: Instant,
    has_joined: bool,
}

#[derive(Default)]
pub struct Group {
    generation: i32,
    members: BTreeMap<StrBytes, Member>,
    /// Set during a rebalance, with when it began.
    rebalancing_since: Option<Instant>,
    pub offsets: BTreeMap<(String, u32), (i64, StrBytes)>,
    /// For the model consumers, which do not speak the protocol: the partitions that their one member has.
    pub assigned: Option<u32>,
}

impl Group {
    fn start_rebalance(&mut self) {
        self.rebalancing_since.get_or_insert_with(system::now);
    }

    /// Does what the passing of time asks for.
    fn tick(&mut self) {
        let count = self.members.len();
        let is_overdue = self
            .rebalancing_since
            .is_some_and(|since| system::elapsed(since) > REBALANCE_TIMEOUT);
        self.members.retain(|_, member| {
            member.has_joined || (!is_overdue && system::elapsed(member.seen_at) < SESSION_TIMEOUT)
        });
        if self.members.len() < count {
            self.start_rebalance();
        }
        if self.rebalancing_since.is_some() && self.members.values().all(|member| member.has_joined)
        {
            self.rebalancing_since = None;
            self.generation += 1;
            for member in self.members.values_mut() {
                member.has_joined = false;
                member.assignment = None;
                member.seen_at = system::now();
            }
        }
    }

    fn check_member(&mut self, member_id: &StrBytes, generation: i32) -> Result<(), ResponseError> {
        let member = self
            .members
            .get_mut(member_id)
            .ok_or(ResponseError::UnknownMemberId)?;
        member.seen_at = system::now();
        (generation == self.generation)
            .then_some(())
            .ok_or(ResponseError::IllegalGeneration)
    }

    fn check_stable(&mut self, member_id: &StrBytes, generation: i32) -> Result<(), ResponseError> {
        self.check_member(member_id, generation)?;
        self.rebalancing_since
            .map_or(Ok(()), |_| Err(ResponseError::RebalanceInProgress))
    }

    fn committed(&self, topic: &str, partition: i32) -> (i64, StrBytes) {
        let key = (topic.to_owned(), partition as u32);
        self.offsets
            .get(&key)
            .cloned()
            .unwrap_or((-1, StrBytes::default()))
    }
}

pub fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

impl Connection {
    fn with_group<T>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Group) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        let mut cluster = self.world.cluster.borrow_mut();
        if cluster.coordinator(name) != self.broker {
            return Err(ResponseError::NotCoordinator);
        }
        let group = cluster.groups.entry(name.to_owned()).or_default();
        group.tick();
        work(group)
    }

    pub async fn join_group(&self, request: JoinGroupRequest) -> JoinGroupResponse {
        let protocol = &request.protocols[0];
        let mut id = request.member_id.clone();
        let mut joined = self.with_group(&request.group_id, |group| {
            if id.is_empty() {
                id = format!("replica-{}-{:08x}", self.replica, fastrand::u32(..)).into();
            } else if !group.members.contains_key(&id) {
                return Err(ResponseError::UnknownMemberId);
            }
            let member = Member {
                subscription: protocol.metadata.clone(),
                assignment: None,
                seen_at: system::now(),
                has_joined: true,
            };
            group.members.insert(id.clone(), member);
            group.start_rebalance();
            Ok(None)
        });
        while let Ok(None) = joined {
            sleep(LOOK_EVERY).await;
            joined = self.with_group(&request.group_id, |group| {
                let member = group
                    .members
                    .get(&id)
                    .ok_or(ResponseError::UnknownMemberId)?;
                let leader = group.members.keys().next().unwrap();
                let mut response = JoinGroupResponse::default()
                    .with_generation_id(group.generation)
                    .with_leader(leader.clone())
                    .with_member_id(id.clone());
                for (member_id, member) in group.members.iter().filter(|_| *leader == id) {
                    let described =
                        JoinGroupResponseMember::default().with_member_id(member_id.clone());
                    response
                        .members
                        .push(described.with_metadata(member.subscription.clone()));
                }
                Ok((!member.has_joined).then_some(response))
            });
        }
        let error_code = code(&joined);
        let response = joined.ok().flatten().unwrap_or_default();
        response
            .with_error_code(error_code)
            .with_protocol_name(Some(protocol.name.clone()))
    }

    pub async fn sync_group(&self, request: SyncGroupRequest) -> SyncGroupResponse {
        loop {
            let synced = self.with_group(&request.group_id, |group| {
                group.check_stable(&request.member_id, request.generation_id)?;
                for given in &request.assignments {
                    group.members.get_mut(&given.member_id).unwrap().assignment =
                        Some(given.assignment.clone());
                }
                Ok(group.members[&request.member_id].assignment.clone())
            });
            if synced != Ok(None) {
                let response = SyncGroupResponse::default().with_error_code(code(&synced));
                return response.with_assignment(synced.ok().flatten().unwrap_or_default());
            }
            sleep(LOOK_EVERY).await;
        }
    }

    pub fn heartbeat(&self, request: HeartbeatRequest) -> HeartbeatResponse {
        let checked = self.with_group(&request.group_id, |group| {
            group.check_stable(&request.member_id, request.generation_id)
        });
        HeartbeatResponse::default().with_error_code(code(&checked))
    }

    pub fn leave_group(&self, request: LeaveGroupRequest) -> LeaveGroupResponse {
        let left = self.with_group(&request.group_id, |group| {
            group
                .members
                .remove(&request.member_id)
                .ok_or(ResponseError::UnknownMemberId)?;
            group.start_rebalance();
            Ok(())
        });
        LeaveGroupResponse::default().with_error_code(code(&left))
    }

    pub fn offset_commit(&self, request: OffsetCommitRequest) -> OffsetCommitResponse {
        let mut response = OffsetCommitResponse::default();
        for topic in &request.topics {
            let mut answered = OffsetCommitResponseTopic::default().with_name(topic.name.clone());
            for partition in &topic.partitions {
                let index = partition.partition_index as u32;
                let exists = self
                    .world
                    .cluster
                    .borrow_mut()
                    .partition(&topic.name, index)
                    .is_some();
                let committed = self.with_group(&request.group_id, |group| {
                    if !request.member_id.is_empty() {
                        group.check_member(
                            &request.member_id,
                            request.generation_id_or_member_epoch,
                        )?;
                    }
                    exists
                        .then_some(())
                        .ok_or(ResponseError::UnknownTopicOrPartition)?;
                    let metadata = partition.committed_metadata.clone().unwrap_or_default();
                    group.offsets.insert(
                        (topic.name.to_string(), index),
                        (partition.committed_offset, metadata),
                    );
                    Ok(())
                });
                let entry =
                    OffsetCommitResponsePartition::default().with_partition_index(index as i32);
                answered
                    .partitions
                    .push(entry.with_error_code(code(&committed)));
            }
            response.topics.push(answered);
        }
        response
    }

    /// Before version 8 it names one group, and from then on several.
    pub fn offset_fetch(&self, request: OffsetFetchRequest) -> OffsetFetchResponse {
        let mut response = OffsetFetchResponse::default();
        for topic in request.topics.iter().flatten() {
            let mut answered = OffsetFetchResponseTopic::default().with_name(topic.name.clone());
            let fetched = self.with_group(&request.group_id, |group| {
                for &index in &topic.partition_indexes {
                    let (offset, metadata) = group.committed(&topic.name, index);
                    let entry = OffsetFetchResponsePartition::default().with_partition_index(index);
                    answered.partitions.push(
                        entry
                            .with_committed_offset(offset)
                            .with_metadata(Some(metadata)),
                    );
                }
                Ok(())
            });
            response.error_code = code(&fetched);
            response.topics.push(answered);
        }
        for wanted in &request.groups {
            let topic = &wanted.topics.as_ref().unwrap()[0];
            let mut answered = OffsetFetchResponseTopics::default().with_name(topic.name.clone());
            let fetched = self.with_group(&wanted.group_id, |group| {
                for &index in &topic.partition_indexes {
                    let entry =
                        OffsetFetchResponsePartitions::default().with_partition_index(index);
                    answered
                        .partitions
                        .push(entry.with_committed_offset(group.committed(&topic.name, index).0));
                }
                Ok(())
            });
            let group = OffsetFetchResponseGroup::default().with_group_id(wanted.group_id.clone());
            response.groups.push(
                group
                    .with_topics(vec![answered])
                    .with_error_code(code(&fetched)),
            );
        }
        response
    }

    pub fn list_groups(&self, _: ListGroupsRequest) -> ListGroupsResponse {
        let cluster = self.world.cluster.borrow();
        let mut response = ListGroupsResponse::default();
        for name in cluster
            .groups
            .keys()
            .filter(|name| cluster.coordinator(name) == self.broker)
        {
            let listed = list_groups_response::ListedGroup::default();
            response
                .groups
                .push(listed.with_group_id(StrBytes::from(name.clone()).into()));
        }
        response
    }

    pub fn describe_groups(&self, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
        let mut response = DescribeGroupsResponse::default();
        for name in request.groups {
            let assigned = self.with_group(&name, |group| Ok(group.assigned));
            let mut described = DescribedGroup::default()
                .with_group_id(name)
                .with_error_code(code(&assigned));
            if let Ok(Some(count)) = assigned {
                let partitions = TopicPartition::default()
                    .with_topic(StrBytes::from(TOPIC).into())
                    .with_partitions((0..count as i32).collect());
                let mut assignment = BytesMut::new();
                assignment.put_i16(0);
                let message = ConsumerProtocolAssignment::default()
                    .with_assigned_partitions(vec![partitions]);
                message.encode(&mut assignment, 0).unwrap();
                let member = DescribedGroupMember::default().with_member_id("consumer".into());
                described
                    .members
                    .push(member.with_member_assignment(assignment.freeze()));
                described.group_state = "Stable".into();
                described.protocol_type = "consumer".into();
            }
            response.groups.push(described);
        }
        response
    }
}
