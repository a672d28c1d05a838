//! Adds up the attempts to write a request's events.

use crate::model::{Attempt, ErrorCode, Events, FailedKeys, Outcome};

/// What a request's attempts have come to so far.
pub struct Progress<'a> {
    events: &'a Events,
    pub outcomes: Vec<Outcome>,
    failed_keys: FailedKeys,
}

impl<'a> Progress<'a> {
    /// `never_taken` is what an event fails with if no replica takes it in time.
    pub fn new(events: &'a Events, never_taken: ErrorCode) -> Self {
        Self {
            events,
            outcomes: vec![Outcome::NotWritten(never_taken); events.list.len()],
            failed_keys: FailedKeys::default(),
        }
    }

    /// Returns the events that should be offered again.
    pub fn record(&mut self, indexes: &[u32], attempts: &[Attempt]) -> Vec<u32> {
        let mut retries = Vec::new();
        for (&index, attempt) in indexes.iter().zip(attempts) {
            let outcome = &mut self.outcomes[index as usize];
            *outcome = attempt.merge(*outcome);
            // Nearly every event is written, and then its id need not be fetched from memory.
            if matches!(attempt, Attempt::Finished(Outcome::Written { .. })) {
                continue;
            }
            if attempt.should_retry(self.events.identity(index).id.is_some()) {
                retries.push(index);
            } else if let Some(code) = outcome.failure() {
                self.failed_keys.record(self.events, index, code);
            }
        }
        // An owner can fail one event and then hand the rest back. The next owner would not know of that failure,
        // and would write the key's later events behind a gap.
        retries.retain(|&index| {
            let Some(code) = self.failed_keys.code_for(self.events, index) else {
                return true;
            };
            let outcome = &mut self.outcomes[index as usize];
            *outcome = Attempt::Finished(Outcome::NotWritten(code)).merge(*outcome);
            false
        });
        retries
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Event;

    #[test]
    fn an_event_that_is_handed_back_is_not_offered_again_behind_a_failed_one_of_its_key() {
        let mut events = Events::default();
        for key in [b"a", b"a", b"b"] {
            let key = Some(events.intern(key));
            events.push(Event {
                key,
                ..Event::default()
            });
        }
        let conflict = Outcome::NotWritten(ErrorCode::IdConflict);
        let mut progress = Progress::new(&events, ErrorCode::NoOwner);
        let retries = progress.record(
            &[0, 1, 2],
            &[
                Attempt::Finished(conflict),
                Attempt::NotTaken,
                Attempt::NotTaken,
            ],
        );
        assert_eq!(retries, [2]);
        assert_eq!(
            progress.outcomes[..2],
            [
                conflict,
                Outcome::NotWritten(ErrorCode::EarlierEventRefused)
            ]
        );
    }
}
