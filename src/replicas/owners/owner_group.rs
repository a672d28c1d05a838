//! The consumer group that says which replica should own which partition. Safety rests on the fence, not on it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{
    OwnedTopic, Shared,
    core::{Membership, Next, OffsetMetadata},
};
use crate::{
    kafka::{
        Assignment, Generation, GroupMember, GroupOffsets, KafkaError, OffsetCommit, ResponseError,
        Subscription,
    },
    producer::core::{Now, Partitions},
    system, tasks,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(400);
/// How long a rebalance waits for the batches under way.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_BEFORE_JOINING_AGAIN: Duration = Duration::from_millis(5);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);

type Topics = BTreeMap<Arc<str>, Arc<OwnedTopic>>;

pub struct Joined {
    pub generation: Generation,
    assignment: Assignment,
}

pub struct OwnerGroup {
    name: String,
    offsets: Arc<GroupOffsets>,
    topics: watch::Sender<Topics>,
    /// `None` between two generations.
    membership: watch::Receiver<Option<Arc<Joined>>>,
}

impl OwnerGroup {
    pub(super) fn start(shared: Arc<Shared>, name: &str) -> Arc<Self> {
        let client = shared.metadata.client();
        let offsets = Arc::new(GroupOffsets::new(client.clone(), name));
        let (topics, wanted) = watch::channel(Topics::new());
        let (publish_membership, membership) = watch::channel(None);
        let task = GroupTask {
            name: name.to_owned(),
            member: GroupMember::new(client.clone(), name, shared.peers.replica_name()),
            offsets: offsets.clone(),
            metadata_changes: shared.metadata.changes(),
            shared,
            wanted,
            membership: publish_membership,
            topics: Vec::new(),
            subscription: Subscription::new(),
            core: Membership::default(),
        };
        tasks::spawn_supervised("owner group", task.run());
        Arc::new(Self {
            name: name.to_owned(),
            offsets,
            topics,
            membership,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn offsets(&self) -> &GroupOffsets {
        &self.offsets
    }

    pub fn add(&self, topic: Arc<OwnedTopic>) {
        self.topics
            .send_modify(|topics| drop(topics.insert(topic.cached.name().clone(), topic)));
    }

    pub fn remove(&self, topic: &str) {
        self.topics.send_modify(|topics| drop(topics.remove(topic)));
    }

    pub fn has_topics(&self) -> bool {
        !self.topics.borrow().is_empty()
    }

    /// Waits for a generation in which the partition is this replica's.
    pub async fn generation_with(&self, topic: &str, partition: u32) -> Generation {
        let has_partition = |membership: &Joined| {
            membership
                .assignment
                .get(topic)
                .is_some_and(|assigned| assigned.contains(&partition))
        };
        let mut changes = self.membership.clone();
        loop {
            if let Some(membership) = changes
                .borrow_and_update()
                .as_deref()
                .filter(|membership| has_partition(membership))
            {
                return membership.generation.clone();
            }
            if changes.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Commit {
    /// Tells the other replicas where the owner is.
    Address,
    /// Tells the next owner that it need not wait for this one to stop.
    Goodbye,
}

struct GroupTask {
    name: String,
    shared: Arc<Shared>,
    member: GroupMember,
    offsets: Arc<GroupOffsets>,
    wanted: watch::Receiver<Topics>,
    metadata_changes: watch::Receiver<()>,
    membership: watch::Sender<Option<Arc<Joined>>>,
    /// What the member last joined with.
    topics: Vec<Arc<OwnedTopic>>,
    subscription: Subscription,
    core: Membership,
}

impl GroupTask {
    async fn run(mut self) {
        loop {
            self.follow_wanted_topics().await;
            if self.subscription.is_empty() {
                if self.wanted.has_changed().is_err() {
                    return;
                }
                self.wait_for_news(Duration::MAX).await;
                continue;
            }
            match self.member.join(&self.subscription).await {
                Ok((generation, assignment)) => {
                    self.serve(Joined {
                        generation,
                        assignment,
                    })
                    .await
                }
                Err(error) => self.on_join_failed(&error).await,
            }
        }
    }

    async fn follow_wanted_topics(&mut self) {
        let wanted: Vec<_> = self.wanted.borrow_and_update().values().cloned().collect();
        self.subscription = self.subscription_for(&wanted);
        if self.subscription.is_empty() {
            self.member.leave().await;
        }
        for topic in std::mem::replace(&mut self.topics, wanted) {
            // A topic that is started again is added only after it has stopped.
            if !self.wanted.borrow().contains_key(topic.cached.name()) {
                topic.mark_stopped();
            }
        }
    }

    /// A topic that Kafka lacks for a moment keeps its last count, so that its partitions keep their owners.
    fn subscription_for(&self, topics: &[Arc<OwnedTopic>]) -> Subscription {
        let mut subscription = Subscription::new();
        for topic in topics {
            let name = topic.cached.name().to_string();
            if let Some(count) = topic
                .cached
                .state()
                .partition_count()
                .or(self.subscription.get(&name).copied())
            {
                subscription.insert(name, count);
            }
        }
        subscription
    }

    /// Says whether the topics or their partition counts have changed.
    async fn wait_for_news(&mut self, timeout: Duration) -> bool {
        tokio::select! {
            biased;
            _ = self.wanted.changed() => true,
            _ = self.metadata_changes.changed() => self.subscription_for(&self.topics) != self.subscription,
            () = tokio::time::sleep(timeout) => false,
        }
    }

    async fn on_join_failed(&mut self, error: &KafkaError) {
        use ResponseError::{
            GroupAuthorizationFailed, IllegalGeneration, RebalanceInProgress, UnknownMemberId,
        };
        let cause = match error.response_error() {
            Some(UnknownMemberId | RebalanceInProgress | IllegalGeneration) => {
                return tokio::time::sleep(PAUSE_BEFORE_JOINING_AGAIN).await;
            }
            Some(GroupAuthorizationFailed) => {
                "the gateway's Kafka user lacks the Read right on it".to_owned()
            }
            _ => error.to_string(),
        };
        for topic in &self.topics {
            topic.report_error(format!("cannot join the group `{}`: {cause}", self.name));
        }
        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
    }

    /// Owns one generation's partitions until that generation ends.
    async fn serve(&mut self, membership: Joined) {
        let membership = Arc::new(membership);
        let generation = &membership.generation;
        let is_continuous = self.core.on_joined(generation);
        self.membership.send_replace(Some(membership.clone()));
        let given = membership.clone();
        self.for_each_topic(move |topic, partitions, now| {
            let assigned = given
                .assignment
                .get(&**topic.cached.name())
                .map_or(&[][..], Vec::as_slice);
            topic.clear_error();
            topic.assign(assigned, is_continuous, partitions, now);
        })
        .await;

        let end = self.keep_lease(generation).await;
        self.membership.send_replace(None);
        if end == Next::HandOver {
            self.drain().await;
        }
        self.for_each_topic(|topic, partitions, now| partitions.end_lease(topic.key, now))
            .await;
        if end == Next::HandOver {
            tokio::time::timeout(DRAIN_TIMEOUT, self.commit(generation, Commit::Goodbye))
                .await
                .ok();
        }
    }

    /// Ends with how the generation has ended for this member.
    async fn keep_lease(&mut self, generation: &Generation) -> Next {
        let code = |error: KafkaError| error.response_error();
        loop {
            let sent_at = system::now();
            let answer = self.member.heartbeat(generation).await;
            let mut next = self.core.on_heartbeat(sent_at, answer.map_err(code));
            if next == Next::CommitAddress {
                let answer = self.commit(generation, Commit::Address).await;
                next = self.core.on_committed(sent_at, answer.map_err(code));
            }
            match next {
                Next::ExtendLease(until) => {
                    self.for_each_topic(move |topic, partitions, now| {
                        partitions.extend_lease(topic.key, until, now)
                    })
                    .await;
                }
                Next::CommitAddress | Next::Wait => {}
                Next::HandOver | Next::Stop => return next,
            }
            if self.wait_for_news(HEARTBEAT_INTERVAL).await {
                return Next::HandOver;
            }
        }
    }

    /// A batch that is still in flight when the member joins again would be left in doubt, and its successor would
    /// have to wait for this replica's lease.
    async fn drain(&self) {
        self.for_each_topic(|topic, partitions, now| partitions.drain(topic.key, now))
            .await;
        let keys: Vec<_> = self.topics.iter().map(|topic| topic.key).collect();
        let drained = self.shared.producer.wait_for(move |partitions, _| {
            let has_batches = keys.iter().any(|&key| partitions.has_batches(key));
            (!has_batches).then_some(())
        });
        tokio::time::timeout(DRAIN_TIMEOUT, drained).await.ok();
    }

    async fn commit(&self, generation: &Generation, kind: Commit) -> Result<(), KafkaError> {
        let commits = self.for_each_topic(move |topic, partitions, now| {
            let owner = (kind == Commit::Address).then_some(topic.shared.peers.address());
            let mut commits = Vec::new();
            // Kafka would refuse the commit for a topic that it lacks.
            let progress = topic
                .cached
                .state()
                .description
                .is_ok()
                .then(|| partitions.progress(topic.key, now));
            for progress in progress.unwrap_or_default() {
                if kind == Commit::Address || progress.is_quiet {
                    let committed = OffsetMetadata {
                        window_start: progress.window_start,
                        owner,
                    }
                    .at(progress.next_offset);
                    commits.push(OffsetCommit {
                        topic: topic.cached.name().clone(),
                        partition: progress.partition,
                        committed,
                    });
                }
            }
            commits
        });
        let commits: Vec<_> = commits.await.into_iter().flatten().collect();
        self.offsets.commit(generation, &commits).await
    }

    /// Runs `visit` on the producer's task. A topic that has stopped is left out, since its key may be in use again.
    async fn for_each_topic<R: Send + 'static>(
        &self,
        visit: impl Fn(&OwnedTopic, &mut Partitions, Now) -> R + Send + 'static,
    ) -> Vec<R> {
        let topics = self.topics.clone();
        let visit_all = move |partitions: &mut Partitions, now| {
            let running = topics.iter().filter(|topic| !topic.is_stopped());
            running.map(|topic| visit(topic, partitions, now)).collect()
        };
        self.shared.producer.with_partitions(visit_all).await
    }
}
