//! The `Sender`: every decision about what is written when, for plain and `exactly_once` topics alike.
//!
//! It opens no socket, takes no lock and reads no clock. Its driver passes in the time with every call, carries
//! out the [`Action`]s, and reports what came of them. The simulation drives this same code.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod action;
mod broker;
mod filters;
mod lease;
mod linger;
mod partition;
mod producer_ids;
mod requests;
mod sender;
#[cfg(test)]
pub mod simulation;

use std::time::{Duration, Instant};

pub use self::{
    action::*,
    filters::{DedupWindow, FilterSettings, ID_BYTES},
    lease::LeaseTerm,
    partition::{Recovered, Recovery, RecoveryId},
    requests::{PendingEvents, RequestId},
    sender::{NotInherited, PartitionOverloaded, Partitions, Sender, TopicStatus},
};
use crate::kafka::Backoff;

slotmap::new_key_type! {
    pub struct TopicKey;
    pub struct PartitionKey;
}

/// The time, by both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For deadlines and leases.
    pub instant: Instant,
    /// For what is stored in records.
    pub epoch_ms: i64,
}

impl Now {
    pub fn epoch_seconds(self) -> u32 {
        (self.epoch_ms / 1000) as u32
    }
}

#[derive(Clone, Copy)]
pub struct SenderSettings {
    pub max_connections_per_broker: usize,
    /// How long a batch is tried before its events are `unknown`.
    pub abandon_after: Duration,
    /// How long a broker may wait for its followers on a batch's first attempt, at least.
    pub first_produce_timeout: Duration,
    pub retry: Backoff,
    pub reconnect: Backoff,
}
