//! The callers that have just been answered, who are likely to send again at once.
//!
//! A request costs a broker far more than an event does, so it pays to let them share the next round.
//! A lone caller is its own whole crowd, and so is never waited for. Pure.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

/// A crowd is waited for as long as its last round took, and never longer than this.
const MAX_WAIT: Duration = Duration::from_millis(5);

/// Waves of this size, the Java client's default for a batch, gain too little by waiting for more.
const ENOUGH_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Crowd {
    away: usize,
    /// What has arrived since the last round began.
    bytes: usize,
    until: Option<Instant>,
}

impl Crowd {
    pub fn answered(&mut self, callers: usize, round: Range<Instant>) {
        if callers > 0 {
            self.away = callers
                + if self.until.is_some_and(|until| round.end < until) {
                    self.away
                } else {
                    0
                };
            self.until = Some(round.end + (round.end - round.start).min(MAX_WAIT));
        }
    }

    pub fn arrived(&mut self, bytes: usize) {
        (self.away, self.bytes) = (self.away.saturating_sub(1), self.bytes + bytes);
    }

    /// Until when this many waiting waves should be held back. `None` lets them go.
    pub fn hold(&mut self, waves: usize, now: Instant) -> Option<Instant> {
        let until = self
            .until
            .filter(|&until| self.away > 0 && now < until && self.bytes < waves * ENOUGH_BYTES);
        if until.is_none() {
            self.bytes = 0;
        }
        until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_ends_when_all_are_back_enough_has_come_or_a_rounds_time_has_passed() {
        let (start, mut crowd) = (Instant::now(), Crowd::default());
        let at = |ms| start + Duration::from_millis(ms);
        crowd.answered(3, at(0)..at(3));
        crowd.arrived(ENOUGH_BYTES);
        assert_eq!(
            [crowd.hold(2, at(4)), crowd.hold(1, at(4))],
            [Some(at(6)), None]
        );
        crowd.arrived(10);
        assert_eq!(
            [crowd.hold(1, at(5)), crowd.hold(1, at(6))],
            [Some(at(6)), None]
        );
        // The caller that stayed away is forgotten, so the one that is answered now is alone.
        crowd.answered(1, at(6)..at(100));
        assert_eq!(crowd.hold(1, at(100)), Some(at(105)));
        crowd.arrived(10);
        assert_eq!(crowd.hold(1, at(100)), None);
    }
}
