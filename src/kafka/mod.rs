//! Everything that speaks to Kafka, and the only user of rdkafka.
//!
//! librdkafka describes the cluster, keeps groups, reads, and is the in-memory broker. Writing goes through
//! `producer`, since librdkafka sends a request for each partition where one for each broker will do.
#![allow(unsafe_code)]

mod admin;
mod client;
mod connection;
mod facts;
mod group;
mod health;
mod mock;
mod oauth;
mod producer;
mod properties;
mod reader;
mod settings;

pub use admin::Admin;
pub use facts::{Address, Partition, TopicFacts, TopicLimits};
pub use group::{Assignment, Group};
pub use health::Health;
pub use mock::MockBroker;
#[cfg(test)]
pub use producer::BaseSequence;
pub use producer::{
    Landing, Note, Producer, ProducerIdAndEpoch, Record, Report, Sequence, Shipment, Transactions,
    Verdict,
};
pub use reader::{Reader, Scan};
pub use settings::ClientSettings;
