//! Copies deferred events from their queue in the overflow topic to their partitions, once each and in order.
//!
//! Which keys are deferred is decided as any move is, in [`super::moves`].

mod chunk;
mod copier;
pub mod core;
mod queue;
mod session;

pub use self::{
    copier::copy,
    queue::{delete_spent, read_tenant},
};
