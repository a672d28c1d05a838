//! Finds the groups that read a topic, and asks Kafka how far they have come.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    core::{GroupQuestion, Survey},
    offsets::TIMEOUT,
};
use crate::{
    kafka::{
        CachedTopic, GroupProgress, KafkaError, ListedGroup, MetadataCache, ResponseError,
        fencing::Fence, within,
    },
    system,
    text::matches_pattern,
};

/// Looking for groups asks about every group of the cluster, so it is done seldom.
const LOOK_FOR_GROUPS_EVERY: Duration = Duration::from_secs(30);
/// Kafka does not announce commits. During a hold, callers wait for the next look.
const LOOK_DURING_HOLD_EVERY: Duration = Duration::from_millis(200);
/// Before a hold, the pause between looks grows to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A group that is further from the cut has records left, whatever markers are among them.
const MAX_TRAILING_MARKERS: i64 = 1000;
const MARKER_FETCH_BYTES: i32 = 4 << 10;

const MAX_PROMPTS: u32 = 50;

pub struct GroupWatcher {
    metadata: Arc<MetadataCache>,
    topic: Arc<CachedTopic>,
    question: GroupQuestion,
    /// The groups that count, and when they were looked for.
    groups: BTreeMap<String, ListedGroup>,
    found_at: Option<Instant>,
    survey: Survey,
    /// For a partition, an offset that a record is known to lie before, and not far from the cut.
    record_before: BTreeMap<u32, i64>,
}

fn explain(error: &KafkaError) -> String {
    match error.response_error() {
        Some(ResponseError::GroupAuthorizationFailed) => {
            "the gateway's Kafka user lacks the Describe right on it".into()
        }
        _ => error.to_string(),
    }
}

impl GroupWatcher {
    pub fn new(
        metadata: Arc<MetadataCache>,
        topic: Arc<CachedTopic>,
        question: GroupQuestion,
    ) -> Self {
        Self {
            metadata,
            topic,
            question,
            groups: BTreeMap::new(),
            found_at: None,
            survey: Survey::default(),
            record_before: BTreeMap::new(),
        }
    }

    /// Reports each look until it is dropped.
    pub async fn watch(mut self, report: impl Fn(Result<Survey, String>)) {
        let started = system::now();
        let mut failures = 0;
        loop {
            let survey = self.look().await.cloned();
            let is_whole = survey
                .as_ref()
                .is_ok_and(|survey| survey.groups.values().all(Result::is_ok));
            failures = if is_whole { 0 } else { (failures + 1).min(5) };
            if !is_whole {
                // A coordinator may have moved.
                self.found_at = None;
            }
            report(survey);
            let pause = match self.question.cuts {
                Some(_) => LOOK_DURING_HOLD_EVERY,
                None => LOOK_DURING_HOLD_EVERY.max(system::elapsed(started) / 20),
            };
            tokio::time::sleep((pause * (1 << failures)).min(LONGEST_PAUSE)).await;
        }
    }

    pub async fn look(&mut self) -> Result<&Survey, String> {
        let count = self.topic.state().partition_count();
        let count = count.ok_or("Kafka does not describe the topic")?;
        let is_first_look = self.found_at.is_none();
        if self
            .found_at
            .is_none_or(|at| system::elapsed(at) >= LOOK_FOR_GROUPS_EVERY)
        {
            let found = self.find_groups(count).await;
            found.map_err(|error| format!("the consumer groups cannot be listed: {error}"))?;
            self.found_at = Some(system::now());
        } else {
            self.ask_known_groups(count).await;
        }
        if is_first_look || self.question.cuts.is_none() {
            let partitions = Vec::from_iter(self.question.partitions.range(..count).copied());
            let offsets = within(TIMEOUT, self.metadata.offsets(&self.topic, partitions)).await;
            self.survey.offsets =
                offsets.map_err(|error| format!("the topic's offsets cannot be read: {error}"))?;
        }
        if let Some((_, cuts)) = self.question.cuts.clone() {
            self.look_for_markers(&cuts).await;
        } else if self.question.tells_markers {
            self.survey.only_markers_from.clear();
            self.look_for_markers(&self.survey.ends()).await;
        }
        Ok(&self.survey)
    }

    async fn find_groups(&mut self, partition_count: u32) -> Result<(), KafkaError> {
        let client = self.metadata.client();
        let topic = self.topic.name();
        let named = &self.question.named;
        let mut survey = Survey::default();
        let mut groups = match client.list_groups().await {
            Err(KafkaError::Unsupported(_)) => BTreeMap::new(),
            listed => {
                survey.sees_all = client.may_describe_all_groups().await?;
                listed?
            }
        };
        let is_ignored = |name: &str| {
            self.question
                .ignored
                .iter()
                .any(|pattern| matches_pattern(pattern, name))
        };
        groups.retain(|name, _| named.contains(name) || !is_ignored(name));
        for name in named {
            if !groups.contains_key(name) {
                match client.locate_group(name).await {
                    Ok(group) => drop(groups.insert(name.clone(), group)),
                    Err(error) => drop(survey.groups.insert(name.clone(), Err(explain(&error)))),
                }
            }
        }
        let mut answers = client.group_offsets(&groups, topic, partition_count).await;
        client.add_members(&groups, topic, &mut answers).await;
        for (name, answer) in answers {
            let is_denied = |error: &KafkaError| {
                error.response_error() == Some(ResponseError::GroupAuthorizationFailed)
            };
            match answer {
                Ok(progress) if !progress.reads_topic() && !named.contains(&name) => {}
                Err(error) if is_denied(&error) && !named.contains(&name) => {
                    survey.sees_all = false
                }
                answer => drop(
                    survey
                        .groups
                        .insert(name, answer.map_err(|error| explain(&error))),
                ),
            }
        }
        groups.retain(|name, _| survey.groups.contains_key(name));
        self.groups = groups;
        self.survey.sees_all = survey.sees_all;
        self.survey.groups = survey.groups;
        Ok(())
    }

    async fn ask_known_groups(&mut self, partition_count: u32) {
        let client = self.metadata.client();
        let topic = self.topic.name();
        let mut answers = client
            .group_offsets(&self.groups, topic, partition_count)
            .await;
        let is_in_hold = self.question.cuts.is_some();
        if !is_in_hold {
            client.add_members(&self.groups, topic, &mut answers).await;
        }
        for (name, answer) in answers {
            let answer = match (answer, self.survey.groups.remove(&name)) {
                (Ok(new), Some(Ok(known))) if is_in_hold => Ok(GroupProgress {
                    committed: new.committed,
                    ..known
                }),
                (answer, _) => answer.map_err(|error| explain(&error)),
            };
            self.survey.groups.insert(name, answer);
        }
    }

    /// Finds out whether a group that stands just before a cut has only markers left. No offset is read twice.
    async fn look_for_markers(&mut self, cuts: &BTreeMap<u32, i64>) {
        for left in self.survey.unread(cuts) {
            let partition = left.partition;
            let cut = cuts[&partition];
            let next = cut - left.records as i64;
            if cut - next > MAX_TRAILING_MARKERS || self.record_before.get(&partition) > Some(&next)
            {
                continue;
            }
            let end = self
                .survey
                .only_markers_from
                .get(&partition)
                .copied()
                .unwrap_or(cut);
            match within(TIMEOUT, self.find_record(partition, next..end)).await {
                Ok(None) => drop(
                    self.survey
                        .only_markers_from
                        .insert(partition, next.min(end)),
                ),
                Ok(Some(before)) => drop(self.record_before.insert(partition, before)),
                // Without the Read right, the move waits until the group commits past the markers.
                Err(_) => drop(self.record_before.insert(partition, next + 1)),
            }
        }
    }

    /// The offset after one of the records in this range, if there is any.
    async fn find_record(
        &self,
        partition: u32,
        offsets: std::ops::Range<i64>,
    ) -> Result<Option<i64>, KafkaError> {
        let log = self.metadata.partition_log(&self.topic, partition)?;
        let mut reader = log.read(offsets).with_fetch_bytes(MARKER_FETCH_BYTES);
        while let Some(fetched) = reader.next().await? {
            if let Some(record) = fetched.records().last() {
                return Ok(Some(record.offset + 1));
            }
        }
        Ok(None)
    }
}

/// Writes a marker to each of these partitions now and then. librdkafka commits nothing for a partition in which it
/// has met nothing, but does commit past a marker. That shows that its application has taken the partition up, and
/// keeps the group from skipping the partition's first records if it restarts.
pub async fn prompt_commits(
    metadata: &MetadataCache,
    topic: &str,
    transactional_id: &str,
    partitions: &BTreeSet<u32>,
    every: Duration,
) {
    let fence = Fence::new(metadata.client().clone(), transactional_id);
    for _ in 0..MAX_PROMPTS {
        tokio::time::sleep(every).await;
        let prompt = async {
            let producer = fence.next_epoch().await?;
            fence.write_markers(producer, topic, partitions).await
        };
        if let Err(error) = prompt.await
            && !error.is_retriable()
        {
            tracing::info!(topic, %error, "no marker can be written, so a group without an offset is waited for longer");
            return;
        }
    }
}
