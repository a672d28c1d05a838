//! Copies deferred events from their queue in the overflow topic to their partitions, once each and in order.
//!
//! Which keys are deferred is decided as any move is, in [`super::moves`]. A deferral is two moves, of which
//! neither waits for a group.
//!
//! 1. The replicas hold the keys' requests, confirm that, and cut their partitions. The keys then switch to a queue.
//! 2. The target is decided once, in the fleet topic. It is the new partition when the groups have committed the cut,
//!    and otherwise the old one.
//! 3. One replica copies the queue. It first fences its predecessors with a transaction marker on every partition, and
//!    reads the partitions' tails to learn what they have copied. It reports its place only after Kafka has answered.
//!    Copies are no part of a transaction, so any `isolation.level` sees each once.
//! 4. When the queue is nearly empty, the replicas hold the keys again, wait for the copier to reach its end, and switch
//!    them to the target.

mod chunk;
mod copier;
pub mod core;
mod queue;
mod session;

pub use self::{
    copier::copy,
    queue::{delete_spent, read_tenant},
};
