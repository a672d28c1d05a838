//! A replica's right to route the events of topics with `moves`.

use std::time::Instant;

/// While it lasts, no other replica counts this one as gone, and so no move goes on without its confirmation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lease {
    /// Counts the unbroken stretches. In a break, keys may have moved away from under a request.
    term: u64,
    until: Option<Instant>,
}

impl Lease {
    pub fn term_at(&self, now: Instant) -> Option<u64> {
        self.until
            .is_some_and(|until| now < until)
            .then_some(self.term)
    }

    /// To be called once the log has been applied up to an own heartbeat. `until` counts from when that was sent.
    pub fn extend(&mut self, until: Instant, now: Instant) {
        if self.term_at(now).is_none() {
            self.term += 1;
        }
        self.until = self.until.max(Some(until));
    }

    pub fn end(&mut self) {
        self.until = None;
    }
}
