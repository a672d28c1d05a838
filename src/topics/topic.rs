//! A running Kafka topic: the state that outlives reloads.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    kafka::{CachedTopic, TopicState},
    model::{Event, RequestError},
    producer::core::TopicKey,
    topics::skew,
    write::budget::{Account, Budget, Permit},
};

const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Topic {
    cached: Arc<CachedTopic>,
    key: TopicKey,
    account: Arc<Account>,
    paused: AtomicBool,
    skew: Mutex<skew::Window>,
    /// Whether a request has come since [`Self::idle_time`] last looked.
    was_used: AtomicBool,
    seen_in_use_at: Mutex<Instant>,
    /// Rejected requests by their code, and failed events by their status. Metrics have these only by pattern.
    errors: Mutex<BTreeMap<&'static str, u64>>,
    warned_of_expired_at: Mutex<Option<Instant>>,
}

impl Topic {
    pub(super) fn new(cached: Arc<CachedTopic>, key: TopicKey, budget: Arc<Budget>) -> Self {
        Self {
            was_used: AtomicBool::new(true),
            seen_in_use_at: Mutex::new(Instant::now()),
            errors: Mutex::default(),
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
        self.was_used.store(true, SeqCst);
        self.account.take(body_bytes)
    }

    /// How long no request has held memory, as far as the calls of this function have seen.
    pub fn idle_time(&self) -> Duration {
        let mut seen_in_use_at = self.seen_in_use_at.lock();
        if self.was_used.swap(false, SeqCst) || self.queued_bytes() > 0 {
            *seen_in_use_at = Instant::now();
        }
        seen_in_use_at.elapsed()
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
    pub fn count_expired<'a>(&self, events: impl Iterator<Item = &'a Event>) -> u64 {
        let mut timestamps = events
            .map(|event| event.timestamp)
            .filter(|&timestamp| timestamp != 0)
            .peekable();
        if timestamps.peek().is_none() {
            return 0;
        }
        let limits = self.state().limits;
        let Some(retention_ms) = limits.retention_ms.filter(|_| !limits.uses_log_append_time)
        else {
            return 0;
        };
        let oldest_kept = jiff::Timestamp::now()
            .as_millisecond()
            .saturating_sub(retention_ms);
        let count = timestamps
            .filter(|&timestamp| timestamp < oldest_kept)
            .count();
        if count == 0 {
            return 0;
        }

        let mut warned_at = self.warned_of_expired_at.lock();
        if warned_at.is_none_or(|last| last.elapsed() >= WARN_EVERY) {
            *warned_at = Some(Instant::now());
            tracing::warn!(
                topic = self.name(),
                retention_ms,
                "events are older than the topic's retention.ms, so Kafka may delete them at once"
            );
        }
        count as u64
    }

    pub fn count_error(&self, name: &'static str, count: u64) {
        *self.errors.lock().entry(name).or_default() += count;
    }

    pub fn errors(&self) -> BTreeMap<&'static str, u64> {
        self.errors.lock().clone()
    }
}
