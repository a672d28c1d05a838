//! A running Kafka topic: the state that outlives reloads.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use prometheus::{Histogram, IntCounter};

use crate::{
    budget::{Account, Budget, Permit},
    kafka::{CachedTopic, TopicState},
    metrics::Metrics,
    model::{Event, Outcome, RequestError},
    producer::core::TopicKey,
    skew,
};

const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Topic {
    cached: Arc<CachedTopic>,
    key: TopicKey,
    account: Arc<Account>,
    paused: AtomicBool,
    skew: Mutex<skew::Window>,
    outcomes: [IntCounter; 3],
    publish_seconds: Histogram,
    expired: IntCounter,
    held_requests: IntCounter,
    warned_of_expired_at: Mutex<Option<Instant>>,
}

impl Topic {
    pub(super) fn new(
        cached: Arc<CachedTopic>,
        key: TopicKey,
        budget: Arc<Budget>,
        metrics: &Metrics,
    ) -> Self {
        let name = &**cached.name();
        Self {
            outcomes: Outcome::STATUSES
                .map(|status| metrics.events.with_label_values(&[name, status])),
            publish_seconds: metrics.publish_seconds.with_label_values(&[name]),
            expired: metrics.expired.with_label_values(&[name]),
            held_requests: metrics.held_requests.with_label_values(&[name]),
            warned_of_expired_at: Mutex::default(),
            cached,
            key,
            account: Account::new(budget),
            paused: AtomicBool::new(false),
            skew: Mutex::default(),
        }
    }

    pub fn name(&self) -> &str {
        self.cached.name()
    }

    pub fn key(&self) -> TopicKey {
        self.key
    }

    pub fn cached(&self) -> &Arc<CachedTopic> {
        &self.cached
    }

    pub fn state(&self) -> Arc<TopicState> {
        self.cached.state()
    }

    pub fn skew(&self) -> MutexGuard<'_, skew::Window> {
        self.skew.lock()
    }

    /// A share of the memory budget, for a body of this size.
    pub fn take_memory(&self, body_bytes: usize) -> Result<Permit, RequestError> {
        self.account.take(body_bytes)
    }

    pub fn queued_bytes(&self) -> usize {
        self.account.held()
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(SeqCst)
    }

    pub fn set_paused(&self, paused: bool) {
        self.paused.store(paused, SeqCst);
    }

    /// A request looks at the pause only once it holds memory, so none can slip in after this has said yes.
    pub fn is_paused_and_drained(&self) -> bool {
        self.is_paused() && self.queued_bytes() == 0
    }

    /// A backfill may mean to write old events. Kafka deletes a segment by its newest timestamp, though.
    pub fn count_expired<'a>(&self, events: impl Iterator<Item = &'a Event>) {
        let mut timestamps = events
            .map(|event| event.timestamp)
            .filter(|&timestamp| timestamp != 0)
            .peekable();
        if timestamps.peek().is_none() {
            return;
        }
        let limits = self.state().limits;
        let Some(retention_ms) = limits.retention_ms.filter(|_| !limits.uses_log_append_time)
        else {
            return;
        };
        let oldest_kept = jiff::Timestamp::now()
            .as_millisecond()
            .saturating_sub(retention_ms);
        let count = timestamps
            .filter(|&timestamp| timestamp < oldest_kept)
            .count();
        if count == 0 {
            return;
        }
        self.expired.inc_by(count as u64);
        let mut warned_at = self.warned_of_expired_at.lock();
        if warned_at.is_none_or(|last| last.elapsed() >= WARN_EVERY) {
            *warned_at = Some(Instant::now());
            tracing::warn!(
                topic = self.name(),
                retention_ms,
                "events are older than the topic's retention.ms, so Kafka may delete them at once"
            );
        }
    }

    pub fn count_held_request(&self) {
        self.held_requests.inc();
    }

    /// Counts what a caller is told.
    pub fn count_outcomes(&self, outcomes: &[Outcome], elapsed: Duration) {
        let mut counts = [0; 3];
        for outcome in outcomes {
            counts[outcome.rank()] += 1;
        }
        for (counter, count) in self.outcomes.iter().zip(counts) {
            if count > 0 {
                counter.inc_by(count);
            }
        }
        self.publish_seconds.observe(elapsed.as_secs_f64());
    }
}
