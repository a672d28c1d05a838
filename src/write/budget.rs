//! The one memory budget. A request holds its share from before its body is read until Kafka reports.
//!
//! A topic may use three quarters of what the other topics leave free, so however many are greedy, the rest have room.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::model::{Events, RequestError, reject};

/// Each byte is in the request, and once more in the producer.
const COPIES: usize = 2;
/// An event's entry, its outcome, its framing in a batch and its part of the answer.
const EVENT_COST: usize = 320;
const REQUEST_COST: usize = 1024;

#[derive(Default)]
pub struct Budget {
    limit: AtomicUsize,
    used: Mutex<usize>,
    drained: watch::Sender<()>,
}

impl Budget {
    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, SeqCst);
    }

    pub fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    /// Signals when a watched account has given back all that it held.
    pub fn drained(&self) -> watch::Receiver<()> {
        self.drained.subscribe()
    }

    pub fn used(&self) -> usize {
        *self.used.lock()
    }

    pub fn free(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }
}

/// What one topic has borrowed.
pub struct Account {
    budget: Arc<Budget>,
    held: AtomicUsize,
    is_watched: AtomicBool,
}

impl Account {
    pub fn new(budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            budget,
            held: AtomicUsize::new(0),
            is_watched: AtomicBool::new(false),
        })
    }

    pub fn held(&self) -> usize {
        self.held.load(SeqCst)
    }

    /// Signals at once too, since the account may be empty already.
    pub fn set_watched(&self, is_watched: bool) {
        if !self.is_watched.swap(is_watched, SeqCst) && is_watched {
            self.budget.drained.send_replace(());
        }
    }

    /// A permit for a body of this size.
    pub fn take(self: &Arc<Self>, body_bytes: usize) -> Result<Permit, RequestError> {
        let mut permit = Permit {
            account: self.clone(),
            bytes: 0,
            working: 0,
        };
        permit.cover_body(body_bytes).map(|()| permit)
    }
}

pub struct Permit {
    account: Arc<Account>,
    bytes: usize,
    /// The part of `bytes` that is needed only while events are encoded.
    working: usize,
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What is left of the whole budget.
    pub fn free_bytes(&self) -> usize {
        self.account.budget.free()
    }

    pub fn cover_body(&mut self, bytes: usize) -> Result<(), RequestError> {
        self.grow_to(REQUEST_COST + COPIES * bytes)
    }

    pub fn cover_events(&mut self, events: &Events) -> Result<(), RequestError> {
        self.cover_decoded(
            events,
            events.list.iter().map(|event| event.size as usize).sum(),
        )
    }

    /// `record_bytes` is the sum of the events' sizes.
    pub fn cover_decoded(
        &mut self,
        events: &Events,
        record_bytes: usize,
    ) -> Result<(), RequestError> {
        let tables = size_of_val(&events.headers[..]) + size_of_val(&events.identities[..]);
        let messages = events.list.len() + events.skipped.len();
        self.grow_to(
            REQUEST_COST
                + events.body.len()
                + events.derived.len()
                + tables
                + record_bytes
                + EVENT_COST * messages,
        )
    }

    /// One event is encoded at a time, so the request holds the most that any has needed.
    pub fn cover_working_memory(&mut self, bytes: usize) -> Result<(), RequestError> {
        let limit = self.account.budget.limit();
        if bytes > limit / 2 {
            reject!(
                EventTooLarge,
                "it has so many values that checking it against its schema would take {bytes} bytes, over half of limits.memory of {limit}"
            );
        }
        let before = self.bytes;
        self.grow_to(before - self.working + bytes.saturating_sub(self.working))?;
        self.working += self.bytes - before;
        Ok(())
    }

    pub fn release_working_memory(&mut self) {
        let working = std::mem::take(&mut self.working);
        if working > 0 {
            self.give_back(working);
        }
    }

    fn give_back(&mut self, bytes: usize) {
        let mut used = self.account.budget.used.lock();
        *used -= bytes;
        self.bytes -= bytes;
        let is_empty = self.account.held.fetch_sub(bytes, SeqCst) == bytes;
        drop(used);
        if is_empty && self.account.is_watched.load(SeqCst) {
            self.account.budget.drained.send_replace(());
        }
    }

    fn grow_to(&mut self, bytes: usize) -> Result<(), RequestError> {
        let account = &self.account;
        let limit = self.account.budget.limit();
        // Nothing costs more than a topic may hold, so the largest allowed request fits an idle gateway.
        let more = (bytes + self.working)
            .min(limit / 4 * 3)
            .saturating_sub(self.bytes);
        if more > 0 {
            let mut used = account.budget.used.lock();
            if account.held() + more > limit.saturating_sub(*used + more).saturating_mul(3) {
                reject!(
                    Overloaded,
                    "the topic has used its share of limits.memory of {limit} bytes; nothing was written"
                );
            }
            *used += more;
            account.held.fetch_add(more, SeqCst);
            self.bytes += more;
        }
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.give_back(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_topics_leave_room_and_the_largest_body_fits_afterwards() {
        let budget = Arc::new(Budget::default());
        budget.set_limit(32 << 20);
        let accounts = [(); 3].map(|()| Account::new(budget.clone()));
        let greedy: Vec<_> = accounts[..2]
            .iter()
            .flat_map(|account| std::iter::from_fn(|| account.take(100_000).ok()))
            .collect();
        assert!(budget.used() > 24 << 20 && budget.used() < 32 << 20);
        assert!(accounts[2].take(100_000).is_ok());
        drop(greedy);
        assert!(accounts[0].take(16 << 20).is_ok());
        assert_eq!(budget.used(), 0);
    }
}
