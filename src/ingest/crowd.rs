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

#[derive(Default)]
pub struct Crowd {
    away: usize,
    until: Option<Instant>,
}

impl Crowd {
    pub fn answered(&mut self, callers: usize, round: Range<Instant>) {
        if callers > 0 {
            self.away = callers + self.awaited_until(round.end).map_or(0, |_| self.away);
            self.until = Some(round.end + (round.end - round.start).min(MAX_WAIT));
        }
    }

    pub fn arrived(&mut self) {
        self.away = self.away.saturating_sub(1);
    }

    pub fn awaited_until(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|&until| self.away > 0 && now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_ends_when_all_are_back_or_a_rounds_time_has_passed() {
        let (start, mut crowd) = (Instant::now(), Crowd::default());
        let at = |ms| start + Duration::from_millis(ms);
        crowd.answered(2, at(0)..at(3));
        crowd.arrived();
        assert_eq!((crowd.awaited_until(at(4)), crowd.awaited_until(at(6))), (Some(at(6)), None));
        // The caller that stayed away is forgotten, so the other is alone from now on.
        crowd.answered(1, at(6)..at(100));
        assert_eq!(crowd.awaited_until(at(100)), Some(at(105)));
        crowd.arrived();
        assert_eq!(crowd.awaited_until(at(100)), None);
    }
}
