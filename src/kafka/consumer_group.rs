//! Other people's consumer groups: which there are, and how far they have come on a topic.
//!
//! Groups are asked about in batches, by their coordinator, so that many groups cost Kafka few requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use kafka_protocol::{
    messages::{
        ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest,
        OffsetFetchRequest, ShareGroupDescribeRequest,
        offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics},
    },
    protocol::StrBytes,
};

use super::{
    Address, Client, GroupOffsets, KafkaError, ResponseError,
    coordinator::{Coordinator, CoordinatorType, first_error},
    error::{check, within},
    group::decode_assignment,
    metadata::topic_name,
};

/// Each request has its own, so that a distant or frozen broker costs only its own groups their answer.
const TIMEOUT: Duration = Duration::from_secs(5);
const GROUPS_PER_REQUEST: usize = 200;
/// The first version of OffsetFetch that takes several groups.
const BATCHED_OFFSET_FETCH: i16 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum GroupKind {
    #[default]
    Consumer,
    /// A Kafka Streams application, under either protocol.
    Streams,
    Share,
}

#[derive(Clone, Debug)]
pub struct ListedGroup {
    coordinator: Address,
    kind: GroupKind,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupProgress {
    pub kind: GroupKind,
    pub committed: BTreeMap<u32, i64>,
    pub members: Members,
}

/// The members of a group, as far as they read one topic.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Members {
    /// There are none, the group is rebalancing, or Kafka was not asked.
    #[default]
    None,
    /// The id of the member that has each partition.
    Assigned(BTreeMap<u32, String>),
    /// Kafka describes a KIP-848 group only to a user who may describe every topic that it reads.
    Hidden,
}

impl GroupProgress {
    pub fn member_with(&self, partition: u32) -> Option<&str> {
        match &self.members {
            Members::Assigned(members) => members.get(&partition).map(String::as_str),
            Members::None | Members::Hidden => None,
        }
    }

    pub fn reads_topic(&self) -> bool {
        !self.committed.is_empty() || matches!(self.members, Members::Assigned(_))
    }

    fn assign(&mut self, partition: u32, member: &str) {
        match &mut self.members {
            Members::Assigned(members) => drop(members.insert(partition, member.to_owned())),
            other => *other = Members::Assigned([(partition, member.to_owned())].into()),
        }
    }
}

/// By the group's name.
type Answers = BTreeMap<String, Result<GroupProgress, Arc<KafkaError>>>;

fn group_id(name: &str) -> GroupId {
    StrBytes::from(name.to_owned()).into()
}

impl Client {
    /// Each broker lists the groups that it coordinates. Without the Describe right on the cluster, it lists only
    /// those that this user may describe.
    pub async fn list_groups(&self) -> Result<BTreeMap<String, ListedGroup>, KafkaError> {
        let brokers = within(TIMEOUT, self.metadata(Some(&[]))).await?.brokers;
        let request = ListGroupsRequest::default();
        let questions = brokers
            .values()
            .map(|broker| within(TIMEOUT, self.send(broker, &request)));
        let mut groups = BTreeMap::new();
        for (broker, response) in brokers.values().zip(try_join_all(questions).await?) {
            check(response.error_code)?;
            for group in response.groups {
                let kind = match group.protocol_type.as_str() {
                    "streams" => GroupKind::Streams,
                    "share" => GroupKind::Share,
                    _ => GroupKind::Consumer,
                };
                let coordinator = broker.clone();
                groups.insert(
                    group.group_id.to_string(),
                    ListedGroup { coordinator, kind },
                );
            }
        }
        Ok(groups)
    }

    /// For a group that no broker lists. It fails if the user may not describe it.
    pub async fn locate_group(self: &Arc<Self>, name: &str) -> Result<ListedGroup, KafkaError> {
        let coordinator = Coordinator::new(self.clone(), CoordinatorType::Group, name);
        Ok(ListedGroup {
            coordinator: within(TIMEOUT, coordinator.find()).await?,
            kind: GroupKind::Consumer,
        })
    }

    /// A user who may describe a group of a name that nobody has granted may describe them all.
    pub async fn may_describe_all_groups(self: &Arc<Self>) -> Result<bool, KafkaError> {
        let name = format!("{:016x}", fastrand::u64(..));
        match self.locate_group(&name).await {
            Ok(_) => Ok(true),
            Err(KafkaError::Broker(ResponseError::GroupAuthorizationFailed)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// One group's offsets and members. A group that does not exist has neither.
    pub async fn group_progress(
        self: &Arc<Self>,
        name: &str,
        topic: &str,
        partition_count: u32,
    ) -> Result<GroupProgress, Arc<KafkaError>> {
        let groups = [(name.to_owned(), self.locate_group(name).await?)].into();
        let mut answers = self.group_offsets(&groups, topic, partition_count).await;
        self.add_members(&groups, topic, &mut answers).await;
        answers.remove(name).unwrap_or(Ok(GroupProgress::default()))
    }

    /// Each group's committed offsets on the topic.
    pub async fn group_offsets(
        self: &Arc<Self>,
        groups: &BTreeMap<String, ListedGroup>,
        topic: &str,
        partition_count: u32,
    ) -> Answers {
        let questions = by_coordinator(groups)
            .into_iter()
            .map(|(broker, names)| async move {
                let mut answers = Answers::new();
                for chunk in names.chunks(GROUPS_PER_REQUEST) {
                    let fetched = self.fetch_offsets(broker, chunk, topic, partition_count);
                    match within(TIMEOUT, fetched).await {
                        Ok(fetched) => answers.extend(fetched),
                        Err(KafkaError::Unsupported(_)) => {
                            for name in chunk {
                                let fetched = self.fetch_one(name, topic, partition_count).await;
                                answers.insert(name.to_string(), fetched.map_err(Arc::new));
                            }
                        }
                        Err(error) => fail_all(chunk, error, &mut answers),
                    }
                }
                answers
            });
        let mut answers: Answers = join_all(questions).await.into_iter().flatten().collect();
        for (name, answer) in &mut answers {
            if let (Ok(progress), Some(listed)) = (answer, groups.get(name)) {
                progress.kind = listed.kind;
            }
        }
        answers
    }

    async fn fetch_offsets(
        &self,
        broker: &Address,
        names: &[&str],
        topic: &str,
        partition_count: u32,
    ) -> Result<Answers, KafkaError> {
        let wanted = OffsetFetchRequestTopics::default()
            .with_name(topic_name(topic))
            .with_partition_indexes((0..partition_count as i32).collect());
        let mut request = OffsetFetchRequest::default();
        for name in names {
            let group = OffsetFetchRequestGroup::default().with_group_id(group_id(name));
            request
                .groups
                .push(group.with_topics(Some(vec![wanted.clone()])));
        }
        let mut connection = self.check_out(broker).await?;
        let response = connection
            .send_version(&request, BATCHED_OFFSET_FETCH)
            .await;
        self.check_in(broker, connection);
        let mut answers = Answers::new();
        // A group that the response leaves out must not pass for one without offsets.
        fail_all(
            names,
            KafkaError::malformed("the answer lacks the group"),
            &mut answers,
        );
        for group in response?.groups {
            let partitions = || group.topics.iter().flat_map(|topic| &topic.partitions);
            let codes = partitions().map(|partition| partition.error_code);
            let answer = match check(first_error(codes.chain([group.error_code]))) {
                Ok(()) | Err(ResponseError::GroupIdNotFound) => Ok(GroupProgress {
                    committed: partitions()
                        .filter(|partition| partition.committed_offset >= 0)
                        .map(|partition| {
                            (partition.partition_index as u32, partition.committed_offset)
                        })
                        .collect(),
                    ..GroupProgress::default()
                }),
                Err(error) => Err(Arc::new(error.into())),
            };
            answers.insert(group.group_id.to_string(), answer);
        }
        Ok(answers)
    }

    /// For brokers before Kafka 3.0.
    async fn fetch_one(
        self: &Arc<Self>,
        name: &str,
        topic: &str,
        partition_count: u32,
    ) -> Result<GroupProgress, KafkaError> {
        let offsets = GroupOffsets::new(self.clone(), name);
        let mut progress = GroupProgress::default();
        for (partition, committed) in offsets.fetch(topic, 0..partition_count).await? {
            progress.committed.insert(partition, committed.offset);
        }
        Ok(progress)
    }

    /// Adds to `answers` which members have the topic's partitions.
    pub async fn add_members(
        &self,
        groups: &BTreeMap<String, ListedGroup>,
        topic: &str,
        answers: &mut Answers,
    ) {
        for (broker, names) in by_coordinator(groups) {
            for chunk in names.chunks(GROUPS_PER_REQUEST) {
                let described = self.describe_members(broker, chunk, topic, answers);
                if let Err(error) = within(TIMEOUT, described).await {
                    fail_all(chunk, error, answers);
                }
            }
        }
    }

    /// Each of the three protocols has a request of its own, which passes over the groups of the others.
    async fn describe_members(
        &self,
        broker: &Address,
        names: &[&str],
        topic: &str,
        answers: &mut Answers,
    ) -> Result<(), KafkaError> {
        let mut undescribed: BTreeSet<_> = names.iter().map(|name| group_id(name)).collect();
        let request =
            DescribeGroupsRequest::default().with_groups(Vec::from_iter(undescribed.clone()));
        for group in unless_unsupported(self.send(broker, &request).await)?.groups {
            let Some(Ok(progress)) = answers.get_mut(group.group_id.as_str()) else {
                continue;
            };
            if group.group_state.as_str() != "Stable" {
                continue;
            }
            undescribed.remove(&group.group_id);
            if group.protocol_data.as_str() == "stream" {
                progress.kind = GroupKind::Streams;
            }
            if group.protocol_type.as_str() == "consumer" {
                for member in group.members {
                    let mut assignment = decode_assignment(member.member_assignment)?;
                    for partition in assignment.remove(topic).unwrap_or_default() {
                        progress.assign(partition, &member.member_id);
                    }
                }
            }
        }

        let is_shared = |id: &GroupId| matches!(answers.get(id.as_str()), Some(Ok(progress)) if progress.kind == GroupKind::Share);
        let (shared, others): (Vec<_>, Vec<_>) = undescribed.into_iter().partition(is_shared);
        if !others.is_empty() {
            let request = ConsumerGroupDescribeRequest::default().with_group_ids(others);
            for group in unless_unsupported(self.send(broker, &request).await)?.groups {
                let Some(Ok(progress)) = answers.get_mut(group.group_id.as_str()) else {
                    continue;
                };
                if group.error_code == ResponseError::TopicAuthorizationFailed.code() {
                    progress.members = Members::Hidden;
                }
                for member in &group.members {
                    for entry in &member.assignment.topic_partitions {
                        for &partition in entry
                            .partitions
                            .iter()
                            .filter(|_| entry.topic_name.as_str() == topic)
                        {
                            progress.assign(partition as u32, &member.member_id);
                        }
                    }
                }
            }
        }
        if !shared.is_empty() {
            let request = ShareGroupDescribeRequest::default().with_group_ids(shared);
            for group in unless_unsupported(self.send(broker, &request).await)?.groups {
                let mut subscribed = group
                    .members
                    .iter()
                    .flat_map(|member| &member.subscribed_topic_names);
                if subscribed.any(|name| name.as_str() == topic)
                    && let Some(Ok(progress)) = answers.get_mut(group.group_id.as_str())
                {
                    progress.members = Members::Assigned(BTreeMap::new());
                }
            }
        }
        Ok(())
    }
}

fn by_coordinator(groups: &BTreeMap<String, ListedGroup>) -> BTreeMap<&Address, Vec<&str>> {
    let mut by_broker = BTreeMap::<_, Vec<_>>::new();
    for (name, group) in groups {
        by_broker
            .entry(&group.coordinator)
            .or_default()
            .push(name.as_str());
    }
    by_broker
}

fn fail_all(names: &[&str], error: KafkaError, answers: &mut Answers) {
    let error = Arc::new(error);
    for name in names {
        answers.insert(name.to_string(), Err(error.clone()));
    }
}

fn unless_unsupported<T: Default>(result: Result<T, KafkaError>) -> Result<T, KafkaError> {
    match result {
        Err(KafkaError::Unsupported(_)) => Ok(T::default()),
        result => result,
    }
}
