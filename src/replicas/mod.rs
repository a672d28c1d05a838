//! What replicas do together, with Kafka as their only coordinator and store.
//!
//! Each part keeps its decisions in a `core` that does no I/O and reads no clock. Observations go in, typed actions
//! come out, and the files beside the `core` carry them out.

pub mod balance;
pub mod fleet;
pub mod moves;
pub mod overflow;
pub mod owners;
pub mod peers;
