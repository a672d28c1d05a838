//! A running Kafka topic: the state that outlives reloads.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    kafka::{CachedTopic, TopicState},
    model::RequestError,
    producer::core::TopicKey,
    system,
    topics::{Meter, skew, slice_loads::SliceCounter},
    write::budget::{Account, Budget, Permit},
};

pub struct Topic {
    cached: Arc<CachedTopic>,
    key: TopicKey,
    account: Arc<Account>,
    paused: AtomicBool,
    skew: Mutex<skew::Window>,
    meter: Mutex<Meter>,
    slice_loads: Mutex<SliceCounter>,
    /// When it was started, and how many milliseconds later its last request came.
    started: Instant,
    used_after_ms: AtomicU64,
}

impl Topic {
    pub(super) fn new(cached: Arc<CachedTopic>, key: TopicKey, budget: Arc<Budget>) -> Self {
        Self {
            started: system::now(),
            used_after_ms: AtomicU64::new(0),
            slice_loads: Mutex::default(),

            cached,
            key,
            account: Account::new(budget),
            paused: AtomicBool::new(false),
            skew: Mutex::default(),
            meter: Mutex::default(),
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

    pub fn meter(&self) -> MutexGuard<'_, Meter> {
        self.meter.lock()
    }

    pub fn slice_loads(&self) -> MutexGuard<'_, SliceCounter> {
        self.slice_loads.lock()
    }

    /// A share of the memory budget, for a body of this size.
    pub fn take_memory(&self, body_bytes: usize) -> Result<Permit, RequestError> {
        self.account.take(body_bytes)
    }

    pub fn mark_used(&self) {
        let after = system::elapsed(self.started);
        self.used_after_ms.store(after.as_millis() as u64, Relaxed);
    }

    /// Only the topics of patterns keep this up to date.
    pub fn used_at(&self) -> Instant {
        self.started + Duration::from_millis(self.used_after_ms.load(Relaxed))
    }

    /// Makes the budget signal when the topic's last request has ended.
    pub fn watch_drain(&self) {
        self.account.set_watched(true);
    }

    pub fn queued_bytes(&self) -> usize {
        self.account.held()
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(SeqCst)
    }

    pub fn set_paused(&self, paused: bool) {
        self.paused.store(paused, SeqCst);
        self.account.set_watched(paused);
    }

    /// A request looks at the pause only once it holds memory, so none can slip in after this has said yes.
    pub fn is_paused_and_drained(&self) -> bool {
        self.is_paused() && self.queued_bytes() == 0
    }
}
