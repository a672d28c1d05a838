//! What the fleet topic's records mean, and what one replica makes of them: its leases, each topic's routing in force,
//! and its part in every move.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod action;
mod followed_topic;
mod last_routing;
mod leases;
mod log;
mod participants;
mod questions;
mod record;
#[cfg(test)]
mod released;
mod replica;
pub mod stored_routing;
mod tables;

pub use self::{
    action::{Action, Admission, Opening, Purpose, TopicAction},
    followed_topic::{FollowedTopic, Observed, REPORT_TENANTS_EVERY},
    last_routing::LastRouting,
    log::FleetLog,
    questions::{Answer, Job, Kind, Question},
    record::Record,
    replica::{File, Replica},
};
