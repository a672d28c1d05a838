//! A topic as one version of the configuration serves it. A request keeps to the version that it began with.

use std::{sync::Arc, time::Duration};

use prometheus::{Histogram, IntCounter};

use super::{Topic, TopicEntry};
use crate::{
    kafka::TopicState,
    model::{Events, Outcome, Queue, RequestError, Skip, Target, Via},
    producer::core::TopicKey,
    replicas::owners::{OwnedTopic, OwnerSettings},
    telemetry::metrics::Metrics,
    topics::skew::{Report, Sample, Shape, Summary},
    write::pipeline::Pipeline,
};

/// The topics that one request can write to.
#[derive(Clone)]
pub struct Targets {
    /// By `Target`. The request's own topic stands in for one that is not configured, and so is never used.
    topics: [Arc<Topic>; 3],
    keys: [TopicKey; 3],
}

impl Targets {
    pub(super) fn new(
        own: Arc<Topic>,
        dead_letter: Option<Arc<Topic>>,
        schema_changes: Option<Arc<Topic>>,
    ) -> Self {
        let topics = [
            own.clone(),
            dead_letter.unwrap_or_else(|| own.clone()),
            schema_changes.unwrap_or(own),
        ];
        Self {
            keys: topics.each_ref().map(|topic| topic.key()),
            topics,
        }
    }

    pub fn get(&self, target: Target) -> &Arc<Topic> {
        &self.topics[target as usize]
    }

    pub fn keys(&self) -> [TopicKey; 3] {
        self.keys
    }
}

/// Where a topic's deferred events wait. It has owners whenever that topic does.
#[derive(Clone)]
pub struct OverflowTopic {
    pub topic: Arc<Topic>,
    pub owned: Option<Arc<OwnedTopic>>,
    /// The `topic` label of its own metrics.
    pub label: String,
    deferred: IntCounter,
}

impl OverflowTopic {
    pub(super) fn new(
        topic: Arc<Topic>,
        owned: Option<Arc<OwnedTopic>>,
        label: String,
        of_label: &str,
        metrics: &Metrics,
    ) -> Self {
        let deferred = metrics.deferred.with_label_values(&[of_label]);
        Self {
            topic,
            owned,
            label,
            deferred,
        }
    }

    pub fn count_deferred(&self, events: usize) {
        self.deferred.inc_by(events as u64);
    }
}

pub struct ServedTopic {
    pub entry: Arc<TopicEntry>,
    /// The entry's, unless the fleet has another routing in force.
    pub pipeline: Arc<Pipeline>,
    /// The `topic` label of its metrics.
    pub label: String,
    pub targets: Targets,
    pub overflow: Option<OverflowTopic>,
    ownership: Option<(OwnerSettings, Arc<OwnedTopic>)>,
    rule_matches: Vec<IntCounter>,
    skipped: [IntCounter; 3],
    split_keys: IntCounter,
    outcomes: [IntCounter; 3],
    publish_seconds: Histogram,

    held_requests: IntCounter,
    forwarded: Option<IntCounter>,
}

impl ServedTopic {
    pub(super) fn new(
        entry: Arc<TopicEntry>,
        pipeline: Arc<Pipeline>,
        targets: Targets,
        ownership: Option<(OwnerSettings, Arc<OwnedTopic>)>,
        label: &str,
        metrics: &Metrics,
    ) -> Self {
        metrics.start_rejections(label);
        let rule_counter = |rule: &String| metrics.rule_matches.with_label_values(&[label, rule]);
        Self {
            rule_matches: pipeline
                .router
                .rule_names
                .iter()
                .map(rule_counter)
                .collect(),
            skipped: Skip::ALL.map(|why| metrics.skipped.with_label_values(&[label, why.as_str()])),
            split_keys: metrics.split_keys.with_label_values(&[label]),
            outcomes: Outcome::STATUSES
                .map(|status| metrics.events.with_label_values(&[label, status])),
            publish_seconds: metrics.publish_seconds.with_label_values(&[label]),

            held_requests: metrics.held_requests.with_label_values(&[label]),
            forwarded: ownership
                .is_some()
                .then(|| metrics.forwarded.with_label_values(&[label])),
            label: label.to_owned(),
            entry,
            pipeline,
            targets,
            ownership,
            overflow: None,
        }
    }

    /// The same topic under another routing than its file's.
    pub fn with_pipeline(
        self: &Arc<Self>,
        pipeline: Arc<Pipeline>,
        metrics: &Metrics,
    ) -> Arc<Self> {
        if Arc::ptr_eq(&pipeline, &self.pipeline) {
            return self.clone();
        }
        let served = Self::new(
            self.entry.clone(),
            pipeline,
            self.targets.clone(),
            self.ownership.clone(),
            &self.label,
            metrics,
        );
        Arc::new(served.with_overflow(self.overflow.clone()))
    }

    pub(super) fn with_overflow(self, overflow: Option<OverflowTopic>) -> Self {
        Self { overflow, ..self }
    }

    pub fn topic(&self) -> &Arc<Topic> {
        self.targets.get(Target::Own)
    }

    pub fn owner_settings(&self) -> Option<&OwnerSettings> {
        self.ownership.as_ref().map(|(settings, _)| settings)
    }

    pub fn owned(&self) -> Option<&Arc<OwnedTopic>> {
        self.ownership.as_ref().map(|(_, owned)| owned)
    }

    /// For the number of a partition or a queue, the owners of its topic and its partition there.
    pub fn owner_of(&self, number: u32) -> Option<(&Arc<OwnedTopic>, u32)> {
        match Queue::from_number(number) {
            Some(queue) => Some((self.overflow.as_ref()?.owned.as_ref()?, queue.partition())),
            None => Some((self.owned()?, number)),
        }
    }

    /// The partitions that the routing names or that Kafka has, whichever are more.
    pub fn partition_count(&self) -> u32 {
        self.pipeline
            .router
            .needed_partitions()
            .max(self.topic().state().partition_count().unwrap_or(0))
    }

    /// Why the topic, as Kafka has it, cannot take events under this configuration.
    pub fn check_available(&self, state: &TopicState) -> Result<(), RequestError> {
        let actual = state
            .description
            .as_ref()
            .map_err(RequestError::clone)?
            .partitions
            .len() as u32;
        let needed = self.pipeline.router.needed_partitions();
        let cached = self.topic().cached();
        if actual < needed {
            return Err(cached.unavailable(format_args!(
                "it has {actual} partitions, and the routing needs partition {}",
                needed - 1
            )));
        }
        if let Some(settings) = self.owner_settings() {
            settings
                .spare_retention_ms(&state.limits)
                .map_err(|cause| cached.unavailable(cause))?;
        }
        Ok(())
    }

    /// Counts admitted events towards rules, skipped messages and skew.
    pub fn observe(&self, events: &Events, second: u64) {
        for run in events
            .list
            .chunk_by(|a, b| (a.via, a.target) == (b.via, b.target))
        {
            let count = run.len() as u64;
            match (run[0].via, run[0].target) {
                (Via::Rule(rule), _) => self.rule_matches[usize::from(rule)].inc_by(count),
                (_, Target::DeadLetter) => self.skipped[Skip::DeadLettered as usize].inc_by(count),
                _ => {}
            }
        }
        for (_, why) in &events.skipped {
            self.skipped[*why as usize].inc();
        }
        let own = events
            .list
            .iter()
            .filter(|event| event.target == Target::Own);
        let router = &self.pipeline.router;
        if let Some(table) = &router.slices {
            let keyed = own
                .clone()
                .filter(|event| event.via == Via::Policy)
                .filter_map(|event| Some((events.key(event)?, event.size)));
            self.topic().slice_loads().count(
                table,
                keyed.map(|(key, size)| (table.slice_of(router.hash, key), size)),
            );
        }
        let samples = own.map(|event| Sample {
            key: events.key(event),
            partition: event.partition,
            bytes: event.size,
            via: event.via,
        });
        let splits =
            self.topic()
                .skew()
                .record(second, self.pipeline.router.may_split_keys, samples);
        if splits > 0 {
            self.split_keys.inc_by(splits);
        }
    }

    pub fn count_held_request(&self) {
        self.held_requests.inc();
    }

    pub fn count_forwarded(&self, events: usize) {
        if let Some(forwarded) = &self.forwarded {
            forwarded.inc_by(events as u64);
        }
    }

    /// Counts what a caller is told.
    pub fn count_outcomes(&self, outcomes: &[Outcome], elapsed: Duration) {
        let mut counts = [0; 3];
        for outcome in outcomes {
            counts[outcome.rank()] += 1;
        }
        for (rank, count) in counts
            .into_iter()
            .enumerate()
            .filter(|(_, count)| *count > 0)
        {
            self.outcomes[rank].inc_by(count);
        }
        self.publish_seconds.observe(elapsed.as_secs_f64());
    }

    pub fn load_summary(&self, second: u64) -> Summary {
        let keying = &self.pipeline.router.keying;
        let mut summary = self
            .topic()
            .skew()
            .summary(second, &|key| keying.shown(key).into_owned());
        summary.routing = Some(self.pipeline.fingerprint.clone());
        summary
    }

    /// The report of this replica together with the `others`.
    pub fn skew(&self, second: u64, others: &[Summary]) -> Report {
        let router = &self.pipeline.router;
        let actual = self.topic().state().partition_count().unwrap_or(0);
        let show_key = |key: &[u8]| router.keying.shown(key).into_owned();
        let shape = Shape::of(router, actual, &show_key);
        self.topic().skew().report(second, &shape, others)
    }
}
