//! What the `Sender` asks its driver to do.

use std::sync::Arc;

use super::{Recovery, RequestId, TopicKey};
use crate::{
    kafka::{Address, Produce},
    model::Attempt,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProduceId(pub(super) u64);

pub enum Action {
    /// Close the broker's idle connections and open a new one. Report with `on_connected` or `on_connect_failed`.
    Connect {
        broker: Address,
        needs_producer_id: bool,
        topic: Arc<str>,
    },
    /// Send this on an idle connection, and report with `on_response`.
    Produce {
        id: ProduceId,
        broker: Address,
        produce: Produce,
    },
    /// Fence the partition and read its log. Report with `on_recovered`.
    Recover(Recovery),
    RefreshMetadata {
        with_configs: bool,
    },
    /// Tell the caller, with one entry for each of the request's indexes.
    Answer {
        request: RequestId,
        attempts: Vec<Attempt>,
    },
    /// Nothing of the request is undecided any more, so its memory is free.
    /// `late_outcomes` counts, by `Outcome::rank`, the events that were decided after the answer.
    Release {
        request: RequestId,
        late_outcomes: [u64; 3],
    },
    Count {
        topic: TopicKey,
        partition: u32,
        counts: Counts,
    },
}

/// What a partition has done since it was last counted.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub batches: u64,
    pub written_events: u64,
    pub written_bytes: u64,
    pub duplicates: u64,
    pub late_events: u64,
    /// Times that the partition went on under another epoch or id after a failed batch.
    pub new_epochs: u64,
}
