//! How long a replica may go on writing without word from the fleet topic.
//!
//! While a lease lasts, no other replica counts this one out, and so no key moves without its confirmation. Topics
//! with `moves` go by the short lease. The others go by the long one, which does not run out while the fleet topic
//! is down for everyone.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

const SHORTEST_LONG_LEASE: Duration = Duration::from_secs(60);

/// Every replica works this out for the others too, so it is part of the format.
pub fn long_lease(short: Duration) -> Duration {
    SHORTEST_LONG_LEASE.max(2 * short)
}

/// From which heartbeat on the other replicas know that this one serves a topic.
#[derive(Clone, Copy)]
pub struct Claim {
    since: u64,
    /// From which one on they know that it does so without `moves`, and so wait for its long lease.
    long_since: Option<u64>,
}

impl Claim {
    /// `next_heartbeat` will be the first to say what the file says now.
    pub fn new(earlier: Option<Self>, has_moves: bool, next_heartbeat: u64) -> Self {
        let long_since = earlier.and_then(|claim| claim.long_since);
        Self {
            since: earlier.map_or(next_heartbeat, |claim| claim.since),
            long_since: (!has_moves).then(|| long_since.unwrap_or(next_heartbeat)),
        }
    }

    pub fn awaits_heartbeat_after(self, number: u64) -> bool {
        self.since > number || self.long_since > Some(number)
    }
}

pub struct Leases {
    pub length: Duration,
    /// The number of each own heartbeat that has not been read back, and when it was sent.
    unread: VecDeque<(u64, Instant)>,
    read_back: Option<ReadBack>,
    /// Since when Kafka has said that the fleet topic cannot be written.
    down_since: Option<Instant>,
}

struct ReadBack {
    number: u64,
    unbroken_since: Instant,
    short_until: Instant,
    long_until: Instant,
}

impl Leases {
    pub fn new(length: Duration) -> Self {
        Self {
            length,
            unread: VecDeque::new(),
            read_back: None,
            down_since: None,
        }
    }

    pub fn on_sent(&mut self, number: u64, now: Instant) {
        self.unread
            .retain(|(_, sent_at)| now < *sent_at + self.length);
        self.unread.push_back((number, now));
    }

    /// To be called once the log has been applied up to this heartbeat. A lease counts from when that was sent,
    /// which is before anyone else can have read it.
    pub fn on_read_back(&mut self, number: u64, now: Instant) {
        while let Some((number, sent_at)) = self.unread.pop_front_if(|(sent, _)| *sent <= number) {
            self.down_since = None;
            self.read_back = Some(ReadBack {
                number,
                unbroken_since: self.unbroken_since(now).unwrap_or(now),
                short_until: sent_at + self.length,
                long_until: sent_at + long_lease(self.length),
            });
        }
    }

    /// Heartbeats that were sent to a fleet topic that has since been lost prove nothing when their copies are read.
    pub fn on_new_log(&mut self) {
        self.unread.clear();
    }

    /// `asked_at` is when Kafka was asked, if it has answered that nobody can write to the fleet topic.
    ///
    /// Nothing can be decided during such an outage. It also breaks the others' short leases, after which they wait
    /// for a whole long one before they count this replica out. So the long lease may be extended, unless it has
    /// already run out.
    pub fn on_outage(&mut self, asked_at: Option<Instant>, now: Instant) {
        let Some(asked_at) = asked_at else {
            self.down_since = None;
            return;
        };
        let down_since = *self.down_since.get_or_insert(asked_at);
        if let Some(read_back) = &mut self.read_back
            && asked_at >= down_since + self.length
            && now < read_back.long_until
        {
            read_back.long_until = read_back.long_until.max(asked_at + long_lease(self.length));
        }
    }

    /// Until an own heartbeat has been read back, the log may hold later decisions.
    pub fn has_caught_up(&self) -> bool {
        self.read_back.is_some()
    }

    /// `None` without a short lease.
    pub fn unbroken_since(&self, now: Instant) -> Option<Instant> {
        let valid = self
            .read_back
            .as_ref()
            .filter(|last| now < last.short_until);
        valid.map(|last| last.unbroken_since)
    }

    pub fn end_of(&self, claim: Claim) -> Option<Instant> {
        let last = self
            .read_back
            .as_ref()
            .filter(|last| last.number >= claim.since)?;
        Some(match claim.long_since {
            Some(since) if last.number >= since => last.long_until,
            _ => last.short_until,
        })
    }
}
