//! An adaptive `linger.ms`.
//!
//! Callers often send again as soon as they are answered, and a Produce request costs a broker far more than an
//! event does. So the `Sender` waits briefly for as many requests as it has just answered. A lone caller is
//! itself the one request that is expected, and therefore never waits.

use std::time::{Duration, Instant};

const MAX_LINGER: Duration = Duration::from_millis(5);
/// Batches of this size, the Java client's `batch.size`, gain too little by waiting for more.
const ENOUGH_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct AdaptiveLinger {
    expected_requests: usize,
    /// What has arrived since the last wait ended.
    arrived_bytes: usize,
    until: Option<Instant>,
}

impl AdaptiveLinger {
    /// A Produce request that took `took` has answered this many callers.
    pub fn on_answered(&mut self, callers: usize, took: Duration, now: Instant) {
        if callers == 0 {
            return;
        }
        if self.until.is_none_or(|until| now >= until) {
            self.expected_requests = 0;
        }
        self.expected_requests += callers;
        self.until = Some(now + took.min(MAX_LINGER));
    }

    pub fn on_arrived(&mut self, bytes: usize) {
        self.expected_requests = self.expected_requests.saturating_sub(1);
        self.arrived_bytes += bytes;
    }

    /// Until when the ready partitions should wait. `None` lets them go.
    pub fn wait_until(&mut self, ready_partitions: usize, now: Instant) -> Option<Instant> {
        let is_worth_waiting =
            self.expected_requests > 0 && self.arrived_bytes < ready_partitions * ENOUGH_BYTES;
        let until = self.until.filter(|&until| is_worth_waiting && now < until);
        if until.is_none() {
            self.arrived_bytes = 0;
        }
        until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_ends_when_all_are_back_enough_has_come_or_the_time_has_passed() {
        let start = crate::testing::any_instant();
        let at = |ms| start + Duration::from_millis(ms);
        let mut linger = AdaptiveLinger::default();
        linger.on_answered(3, Duration::from_millis(3), at(3));
        linger.on_arrived(ENOUGH_BYTES);
        assert_eq!(linger.wait_until(2, at(4)), Some(at(6)));
        assert_eq!(linger.wait_until(1, at(4)), None);
        linger.on_arrived(10);
        assert_eq!(linger.wait_until(1, at(5)), Some(at(6)));
        assert_eq!(linger.wait_until(1, at(6)), None);
        // The caller that stayed away is forgotten, so the one that is answered now is alone.
        linger.on_answered(1, Duration::from_millis(94), at(100));
        assert_eq!(linger.wait_until(1, at(100)), Some(at(105)));
        linger.on_arrived(10);
        assert_eq!(linger.wait_until(1, at(100)), None);
    }
}
