//! A topic's state, which outlives reloads: what Kafka says of it, its share of memory, its load.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Instant,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use prometheus::{Histogram, IntCounter};

use super::{Account, Budget};
use crate::{
    config::Assumed,
    kafka::{Address, TopicFacts, TopicLimits},
    metrics::Metrics,
    model::{ErrorCode, Outcome, RequestError},
    skew::Window,
};

pub struct Topic {
    pub name: String,
    pub account: Arc<Account>,
    pub view: ArcSwap<View>,
    pub paused: AtomicBool,
    pub skew: Mutex<Window>,
    pub(super) outcomes: [IntCounter; 3],
    pub(super) late_outcomes: [IntCounter; 3],
    pub(super) waves: IntCounter,
    pub(super) publish_seconds: Histogram,
    metrics: Arc<Metrics>,
    updating: Mutex<()>,
}

/// The gateway's copy of what Kafka last said. Requests never wait for a fresher one.
#[derive(Clone)]
pub struct View {
    pub facts: Result<TopicFacts, RequestError>,
    /// The topic's settings in Kafka; empty where they cannot be read.
    pub settings: BTreeMap<String, String>,
    pub assumed: Assumed,
    pub configured_partitions: u32,
    pub limits: TopicLimits,
    /// One entry for each partition in Kafka.
    pub writable: Vec<bool>,
    /// One entry for each partition that has been configured or seen.
    pub lanes: Vec<Arc<LaneStats>>,
}

/// What others may see of a lane.
pub struct LaneStats {
    pub partition: u32,
    /// The memory of the requests that wait for this lane.
    pub pinned: AtomicUsize,
    pub oldest: Mutex<Option<Instant>>,
    pub events: IntCounter,
    pub bytes: IntCounter,
}

impl Topic {
    pub fn new(name: &str, budget: Arc<Budget>, metrics: Arc<Metrics>) -> Self {
        let (settings, assumed) = (BTreeMap::new(), Assumed::default());
        let view = View {
            facts: Err(RequestError::new(
                ErrorCode::KafkaUnavailable,
                "Kafka has not answered yet",
            )),
            limits: TopicLimits::new(&settings, &assumed),
            settings,
            assumed,
            configured_partitions: 0,
            writable: Vec::new(),
            lanes: Vec::new(),
        };
        Self {
            name: name.to_owned(),
            account: Account::new(budget),
            view: ArcSwap::from_pointee(view),
            paused: AtomicBool::new(false),
            skew: Mutex::default(),
            outcomes: Outcome::STATUSES
                .map(|status| metrics.events.with_label_values(&[name, status])),
            late_outcomes: Outcome::STATUSES
                .map(|status| metrics.late_outcomes.with_label_values(&[name, status])),
            waves: metrics.waves.with_label_values(&[name]),
            publish_seconds: metrics.publish_seconds.with_label_values(&[name]),
            metrics,
            updating: Mutex::default(),
        }
    }

    /// Changes what is known, and works out what follows from it.
    pub fn update(&self, change: impl FnOnce(&mut View)) {
        let _alone = self.updating.lock();
        let mut view = View::clone(&self.view.load());
        change(&mut view);
        view.limits = TopicLimits::new(&view.settings, &view.assumed);
        let partitions = view.facts.iter().flat_map(|facts| &facts.partitions);
        view.writable = partitions
            .map(|partition| partition.is_writable(&view.limits))
            .collect();
        for partition in
            view.lanes.len() as u32..view.configured_partitions.max(view.writable.len() as u32)
        {
            let labels = [self.name.as_str(), &partition.to_string()];
            view.lanes.push(Arc::new(LaneStats {
                partition,
                pinned: AtomicUsize::new(0),
                oldest: Mutex::default(),
                events: self.metrics.partition_events.with_label_values(&labels),
                bytes: self.metrics.partition_bytes.with_label_values(&labels),
            }));
        }
        self.view.store(Arc::new(view));
    }

    pub fn unavailable(&self, cause: &str) -> RequestError {
        RequestError::new(
            ErrorCode::TopicUnavailable,
            format!("the topic `{}` is unavailable: {cause}", self.name),
        )
    }

    /// A request looks at the pause only once it holds memory, so none can slip in after this says yes.
    pub fn is_paused_and_drained(&self) -> bool {
        self.paused.load(SeqCst) && self.account.held() == 0
    }

    /// Counts what a caller is told.
    pub fn count(&self, outcomes: &[Outcome], elapsed: std::time::Duration) {
        let mut counts = [0; 3];
        outcomes
            .iter()
            .for_each(|outcome| counts[outcome.rank()] += 1);
        self.outcomes
            .iter()
            .zip(counts)
            .filter(|(_, count)| *count > 0)
            .for_each(|(counter, count)| counter.inc_by(count));
        self.publish_seconds.observe(elapsed.as_secs_f64());
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        self.metrics.forget(&self.name);
    }
}

impl View {
    pub fn is_writable(&self, partition: u32) -> bool {
        self.writable.get(partition as usize) == Some(&true)
    }

    /// Where to write the partition, if it can be written and was seen by the settings that `source` stands for.
    pub fn leader(&self, partition: u32, source: u64) -> Option<&Address> {
        let facts = self
            .facts
            .as_ref()
            .ok()
            .filter(|facts| facts.source == source && self.is_writable(partition))?;
        facts
            .brokers
            .get(&facts.partitions[partition as usize].leader?)
    }

    /// The partition count in Kafka, if it is known.
    pub fn actual_partitions(&self) -> Option<u32> {
        self.facts
            .as_ref()
            .ok()
            .map(|facts| facts.partitions.len() as u32)
    }
}
