//! What a replica's core asks its driver to do.

use std::sync::Arc;

use super::{Job, Kind};
use crate::{
    model::RequestError, producer::core::LeaseTerm, replicas::moves::core::Move,
    write::pipeline::Routings,
};

#[expect(
    clippy::large_enum_variant,
    reason = "an action is carried out at once, and never stored"
)]
pub enum Action {
    /// Write these keys and values to the fleet topic, and report with `on_written`. `None` is a tombstone.
    Write {
        purpose: Purpose,
        records: Vec<(String, Option<Vec<u8>>)>,
    },
    Topic {
        name: String,
        action: TopicAction,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Heartbeat,
    /// One record at a time, so that a decision is never in the log without the routing that it names.
    Proposal,
    /// In the same way, to a fleet topic that has been made again.
    Restoration,
    Upkeep,
}

pub enum TopicAction {
    /// From now on, let requests in by this. `version` is the decision's.
    SetGate {
        version: u64,
        admission: Admission,
    },
    /// Work on this in place of the last job of its kind, and report with `on_answer` and this number.
    Ask {
        number: u64,
        job: Job,
    },
    StopAsking(Kind),
    /// Nothing more will be said of the topic.
    Remove,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "nearly every one is open")]
pub enum Admission {
    Open(Opening),
    /// Requests wait, and get this error if they cannot wait any longer.
    Waiting(RequestError),
    Closed(RequestError),
}

#[derive(Clone)]
pub struct Opening {
    pub routings: Routings,
    pub moving: Option<Move>,
    /// Whether a forwarded event could have been placed by a routing that no longer holds for its key.
    pub checks_forwarded: bool,
    /// Whether another tenant could be deferred.
    pub may_defer: bool,
    /// What the round of balancing did that has made the routing in force.
    pub round: Option<String>,
    pub term: Arc<LeaseTerm>,
}
