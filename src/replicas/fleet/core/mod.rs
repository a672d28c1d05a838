//! What the fleet topic's records mean, and which step of a move comes next.
//!
//! Nothing here does I/O or reads a clock. The tasks in `fleet` and the simulation drive this same code.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod decision;
mod lease;
mod log;
mod record;
#[cfg(test)]
mod released;
#[cfg(test)]
mod simulation;
mod step;

pub use self::{
    decision::{Decision, Move, Place, RoutingRef, Stage},
    lease::Lease,
    log::FleetLog,
    record::{Heartbeat, Record, Wanted},
    step::{Step, next_step},
};
