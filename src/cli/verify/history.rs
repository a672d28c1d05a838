//! What was sent and answered, and what the log holds.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Told {
    Written {
        partition: u32,
        offset: i64,
    },
    /// As a deferred event is answered, and a repeat whose key has moved since it was written.
    WrittenSomewhere,
    NotWritten,
    /// Also where no answer came.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub key: u32,
    /// The event's place among its key's. With the key, it identifies the event.
    pub number: u32,
    pub told: Told,
}

/// One request, with all the attempts that were made at it.
#[derive(Clone, Debug, Default)]
pub struct Exchange {
    pub events: Vec<Sent>,
    /// The longest that any attempt waited.
    pub took: Duration,
    /// Since the start of the run.
    pub ended: Duration,
    /// An attempt was answered 200 although one of its events was not written.
    pub false_success: bool,
    /// Two attempts were told different places for this event.
    pub disputed: Option<usize>,
    /// An attempt had no answer, or one other than 200.
    pub failed: bool,
    /// The most events that an attempt was told are deferred.
    pub deferred: usize,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// Each key's partition, as the gateways' dry runs gave it. Empty where keys may move.
    pub homes: Vec<u32>,
    pub exchanges: Vec<Exchange>,
}

/// A record of this run. Those of one partition are listed in the log's order.
#[derive(Clone, Copy, Debug)]
pub struct Landed {
    pub key: u32,
    pub number: u32,
    pub partition: u32,
    pub offset: i64,
    pub is_intact: bool,
}
