//! Membership of a consumer group that consumes nothing, by the classic protocol.
//!
//! A librdkafka consumer cannot say when the coordinator last confirmed its membership, which an owner's lease
//! counts from. It would also cost threads and connections for every group.

mod assignor;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kafka_protocol::{
    ResponseError,
    messages::{
        HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
        join_group_request::JoinGroupRequestProtocol,
    },
};

pub use self::assignor::decode_assignment;
use super::{
    Client, KafkaError,
    connection::RequestOptions,
    coordinator::{Coordinator, CoordinatorType},
    error::check,
};

/// The first is the lowest that brokers allow by default. They do not say what they allow, so each is tried in turn.
const SESSION_TIMEOUTS_S: [i32; 9] = [6, 10, 15, 20, 30, 45, 60, 120, 300];
/// How long the coordinator waits for a live member to join again.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(10);
/// A join is answered once every member has joined or been given up, and a new group waits 3 s more by default.
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

/// The topics that a member wants, each with the partition count that it knows of.
pub type Subscription = BTreeMap<String, u32>;
/// A member's partitions, by topic.
pub type Assignment = BTreeMap<String, Vec<u32>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    pub id: i32,
    pub member_id: String,
}

impl Generation {
    /// For a commit to a group that has no members.
    pub const NONE: Self = Self {
        id: -1,
        member_id: String::new(),
    };

    /// If so, the member has missed no assignment, and nobody else has had the partitions that it keeps.
    pub fn continues(&self, previous: &Generation) -> bool {
        self.member_id == previous.member_id && (previous.id..=previous.id + 1).contains(&self.id)
    }
}

pub struct GroupMember {
    coordinator: Coordinator,
    /// The start of the member id. Members are sorted by it, so a replica that comes back gets its partitions again.
    name: String,
    /// Empty until the coordinator has given one.
    member_id: String,
    /// How many of the session timeouts the coordinator has refused.
    refused_timeouts: usize,
}

impl GroupMember {
    pub fn new(client: Arc<Client>, group: &str, name: &str) -> Self {
        Self {
            coordinator: Coordinator::new(client, CoordinatorType::Group, group),
            name: name.to_owned(),
            refused_timeouts: 0,
            member_id: String::new(),
        }
    }

    /// Joins the group's next generation.
    pub async fn join(
        &mut self,
        subscription: &Subscription,
    ) -> Result<(Generation, Assignment), KafkaError> {
        let options = RequestOptions {
            timeout: Some(JOIN_TIMEOUT),
            client_id: Some(self.name.clone().into()),
        };
        let mut joined = self.send_join(subscription, &options).await?;
        while joined.error_code == ResponseError::InvalidSessionTimeout.code()
            && self.refused_timeouts + 1 < SESSION_TIMEOUTS_S.len()
        {
            self.refused_timeouts += 1;
            joined = self.send_join(subscription, &options).await?;
        }
        if joined.error_code == ResponseError::MemberIdRequired.code() {
            self.member_id = joined.member_id.to_string();
            joined = self.send_join(subscription, &options).await?;
        }
        if joined.error_code == ResponseError::UnknownMemberId.code() {
            self.member_id.clear();
        }
        check(joined.error_code)?;
        self.member_id = joined.member_id.to_string();

        // Only the group's leader is sent the members, and its assignments are the ones that count.
        let request = SyncGroupRequest::default()
            .with_group_id(self.coordinator.key().into())
            .with_generation_id(joined.generation_id)
            .with_member_id(joined.member_id.clone())
            .with_assignments(assignor::assign(&joined.members)?);
        let synced = self
            .coordinator
            .send_once(&request, &options, |response| response.error_code)
            .await?;
        let generation = Generation {
            id: joined.generation_id,
            member_id: self.member_id.clone(),
        };
        Ok((generation, assignor::decode_assignment(synced.assignment)?))
    }

    async fn send_join(
        &self,
        subscription: &Subscription,
        options: &RequestOptions,
    ) -> Result<JoinGroupResponse, KafkaError> {
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(assignor::NAME.into())
            .with_metadata(assignor::encode_subscription(subscription)?);
        let request = JoinGroupRequest::default()
            .with_group_id(self.coordinator.key().into())
            .with_session_timeout_ms(1000 * SESSION_TIMEOUTS_S[self.refused_timeouts])
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_member_id(self.member_id.clone().into())
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        // The caller acts on these.
        let other_error = |response: &JoinGroupResponse| match check(response.error_code) {
            Err(
                ResponseError::MemberIdRequired
                | ResponseError::UnknownMemberId
                | ResponseError::InvalidSessionTimeout,
            ) => 0,
            _ => response.error_code,
        };
        self.coordinator
            .send_once(&request, options, other_error)
            .await
    }

    pub async fn heartbeat(&self, generation: &Generation) -> Result<(), KafkaError> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.coordinator.key().into())
            .with_generation_id(generation.id)
            .with_member_id(generation.member_id.clone().into());
        let options = RequestOptions {
            timeout: Some(HEARTBEAT_TIMEOUT),
            client_id: None,
        };
        self.coordinator
            .send_once(&request, &options, |response| response.error_code)
            .await?;
        Ok(())
    }

    /// If this fails, the coordinator drops the member when its session times out.
    pub async fn leave(&mut self) {
        if self.member_id.is_empty() {
            return;
        }
        let request = LeaveGroupRequest::default()
            .with_group_id(self.coordinator.key().into())
            .with_member_id(std::mem::take(&mut self.member_id).into());
        let options = RequestOptions {
            timeout: Some(HEARTBEAT_TIMEOUT),
            client_id: None,
        };
        self.coordinator
            .send_once(&request, &options, |response| response.error_code)
            .await
            .ok();
    }
}
