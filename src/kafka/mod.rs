//! Everything that speaks to Kafka, and the only user of rdkafka. Publishing is a round in, reports out.
#![allow(unsafe_code)]

mod admin;
mod client;
mod connection;
mod facts;
mod group;
mod mock;
mod oauth;
mod producer;
mod reader;
mod transaction;

pub use admin::Admin;
pub use connection::{Connection, Health};
pub use facts::{Partition, TopicFacts, TopicLimits};
pub use group::{Assignment, Group};
pub use mock::MockBroker;
pub use producer::{Producer, Record, Report};
pub use reader::{Reader, Scan};
pub use transaction::{Note, Transactions};
