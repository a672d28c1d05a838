//! What replicas do together, with Kafka as their only coordinator and store.

pub mod fleet;
pub mod owners;
pub mod peers;
