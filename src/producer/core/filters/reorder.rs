//! `order_by`: holds the events that have come before their turn.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use hashbrown::HashMap;

use crate::{
    config::{OrderBy, UnknownKey},
    model::{ErrorCode, KeyHash, Outcome, Position},
    producer::core::partition::QueuedEvent,
};

#[derive(Debug, PartialEq)]
pub enum Turn {
    /// The event is known to be next, so it need not wait.
    Next,
    /// An earlier event of its key may still arrive.
    Early,
    /// Its key has already passed this position.
    Late,
}

/// Where an event stands, given its key's last position in the log or in the batch.
pub fn turn(order_by: &OrderBy, last: Option<Position>, position: Position) -> Turn {
    let Some(last) = last else {
        let start = order_by.first().map(Position::from_count);
        return if start == Some(position) {
            Turn::Next
        } else {
            Turn::Early
        };
    };
    if position < last {
        Turn::Late
    } else if !order_by.contiguous {
        // Timestamps have gaps and ties, so nothing can prove that an event is next.
        Turn::Early
    } else if position == last {
        Turn::Late
    } else if position == last.successor() {
        Turn::Next
    } else {
        Turn::Early
    }
}

/// A held event's position, and a number that keeps equal positions in the order of their arrival.
type Place = (Position, u64);

#[derive(Clone, Copy)]
struct Timer {
    due: Instant,
    key: KeyHash,
    place: Place,
}

pub enum WaitEnd {
    /// Events were released, or the timer's event had already left.
    Passed,
    Failed(QueuedEvent, Outcome),
}

#[derive(Default)]
pub struct ReorderBuffer {
    held: HashMap<KeyHash, BTreeMap<Place, QueuedEvent>>,
    /// Every wait is equally long, so these are in order.
    timers: VecDeque<Timer>,
    arrivals: u64,
}

impl ReorderBuffer {
    pub fn events(&self) -> impl Iterator<Item = &QueuedEvent> {
        self.held.values().flat_map(BTreeMap::values)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn hold(&mut self, event: QueuedEvent, key: KeyHash, position: Position, until: Instant) {
        self.arrivals += 1;
        let place = (position, self.arrivals);
        self.held.entry(key).or_default().insert(place, event);
        self.timers.push_back(Timer {
            due: until,
            key,
            place,
        });
    }

    /// Ends the waits of the events that `is_wanted` picks. Their timers find nothing when they are due.
    pub fn take_out(&mut self, is_wanted: impl Fn(&QueuedEvent) -> bool) -> Vec<QueuedEvent> {
        let mut taken = Vec::new();
        self.held.retain(|_, held| {
            taken.extend(
                held.extract_if(.., |_, event| is_wanted(event))
                    .map(|(_, event)| event),
            );
            !held.is_empty()
        });
        taken
    }

    /// The key of the first wait that is over.
    pub fn next_due(&self, now: Instant) -> Option<KeyHash> {
        self.timers
            .front()
            .filter(|timer| timer.due <= now)
            .map(|timer| timer.key)
    }

    pub fn release_up_to(
        &mut self,
        key: KeyHash,
        position: Position,
        wait_is_over: bool,
        released: &mut Vec<QueuedEvent>,
    ) {
        let Some(held) = self.held.get_mut(&key) else {
            return;
        };
        for (_, event) in held.extract_if(..=(position, u64::MAX), |_, _| true) {
            released.push(QueuedEvent {
                wait_is_over,
                ..event
            });
        }
        if held.is_empty() {
            self.held.remove(&key);
        }
    }

    /// Ends the wait that [`Self::next_due`] has found. `last` is the last position of its key.
    pub fn end_wait(
        &mut self,
        order_by: &OrderBy,
        last: Option<Position>,
        released: &mut Vec<QueuedEvent>,
    ) -> WaitEnd {
        let Some(timer) = self.timers.pop_front() else {
            return WaitEnd::Passed;
        };
        let Some(held) = self.held.get_mut(&timer.key) else {
            return WaitEnd::Passed;
        };
        let Some(&event) = held.get(&timer.place) else {
            return WaitEnd::Passed;
        };
        let outcome = match last {
            None if order_by.unknown_key == UnknownKey::Reject => {
                Outcome::NotWritten(ErrorCode::UnknownKey)
            }
            _ if !order_by.contiguous => {
                self.release_up_to(timer.key, timer.place.0, true, released);
                return WaitEnd::Passed;
            }
            Some(last) => Outcome::Early {
                missing: last.successor().to_count().unwrap_or(i64::MAX),
            },
            None => {
                // The lowest number held becomes the key's beginning. This timer then comes up again.
                let (lowest, _) = held.keys().next().copied().unwrap_or(timer.place);
                self.timers.push_front(timer);
                self.release_up_to(timer.key, lowest, true, released);
                return WaitEnd::Passed;
            }
        };
        held.remove(&timer.place);
        if held.is_empty() {
            self.held.remove(&timer.key);
        }
        WaitEnd::Failed(event, outcome)
    }
}
