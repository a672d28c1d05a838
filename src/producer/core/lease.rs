//! The time within which a request's events may be sent.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

const ENDED: u64 = 0;

/// One unbroken stretch of a replica's lease on a topic's routing. While it lasts, no key moves without this
/// replica's word. The fleet sets its end, and every request that was placed within it shares it.
#[derive(Debug)]
pub struct LeaseTerm {
    began: Instant,
    nanos: AtomicU64,
}

impl LeaseTerm {
    pub fn new(now: Instant, end: Instant) -> Self {
        let term = Self {
            began: now,
            nanos: AtomicU64::new(u64::MAX),
        };
        term.set_end(end);
        term
    }

    fn nanos_at(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.began).as_nanos() as u64
    }

    /// Once this has said no, it never says yes again. An event that was handed back could otherwise be overtaken by
    /// the next one of its key.
    pub fn is_valid(&self, now: Instant) -> bool {
        let is_valid = self.nanos_at(now) < self.nanos.load(Relaxed);
        if !is_valid {
            self.nanos.store(ENDED, Relaxed);
        }
        is_valid
    }

    pub fn set_end(&self, end: Instant) {
        let unless_ended = |nanos| (nanos != ENDED).then(|| self.nanos_at(end));
        self.nanos.fetch_update(Relaxed, Relaxed, unless_ended).ok();
    }
}
