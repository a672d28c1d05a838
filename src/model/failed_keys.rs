//! The No gap promise: once an event has failed, no later event of its key and request may be written.

use hashbrown::HashMap;

use super::{ErrorCode, Events, KeyHash, Position, Target};

/// Where an event stands among those of its key: by its `order_by` field if it has one, and then as sent.
type Rank = (Option<Position>, u32);

/// The keys of one request that have a failed event.
#[derive(Default)]
pub struct FailedKeys {
    first_failures: HashMap<(Target, u32, KeyHash), (Rank, ErrorCode)>,
}

impl FailedKeys {
    pub fn record(&mut self, events: &Events, index: u32, code: ErrorCode) {
        let rank = rank(events, index);
        // `order_by` refuses an event for its own position or id, which leaves no hole in the key's positions.
        let is_own_matter = matches!(
            code,
            ErrorCode::Late
                | ErrorCode::IdConflict
                | ErrorCode::UnknownKey
                | ErrorCode::MissingPredecessor
        );
        if rank.0.is_some() && is_own_matter {
            return;
        }
        let first = self
            .first_failures
            .entry(key(events, index))
            .or_insert((rank, code));
        if rank < first.0 {
            *first = (rank, code);
        }
    }

    /// The code that the event must fail with, if it follows a failed one.
    pub fn code_for(&self, events: &Events, index: u32) -> Option<ErrorCode> {
        if self.first_failures.is_empty() {
            return None;
        }
        let &(failed, code) = self.first_failures.get(&key(events, index))?;
        if rank(events, index) <= failed {
            return None;
        }
        Some(match code {
            // The same code keeps the answer a 429, which tells the caller to slow down.
            ErrorCode::WindowFull | ErrorCode::Overloaded => code,
            _ if code.retryable() => ErrorCode::EarlierEventFailed,
            _ => ErrorCode::EarlierEventRefused,
        })
    }
}

fn key(events: &Events, index: u32) -> (Target, u32, KeyHash) {
    let event = events.get(index);
    (
        event.target,
        event.partition,
        KeyHash::of(events.key(event)),
    )
}

fn rank(events: &Events, index: u32) -> Rank {
    (events.identity(index).position, index)
}
