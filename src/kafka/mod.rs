//! Everything that speaks to Kafka.
//!
//! The gateway speaks the protocol itself, with the messages of the `kafka-protocol` crate, so that every request
//! takes the same connections and the same login. librdkafka parses the user's properties, is the in-memory
//! broker, and is the independent consumer that `keyway verify` judges by.
#![allow(unsafe_code)]

mod aws_context;
mod aws_iam;
mod client;
mod connection;
mod consumer;
mod consumer_group;
mod coordinator;
mod create_topic;
mod error;
pub mod fencing;
mod group;
mod health;
mod librdkafka;
mod log;
mod metadata;
mod metadata_cache;
mod mock;
mod oauth;
mod offsets;
mod oidc;
mod processing_group;
mod produce;
mod producer_id;
mod properties;
mod record_batch;
mod settings;
mod topic_limits;
mod topic_reader;

pub use kafka_protocol::ResponseError;

pub use self::{
    client::Client,
    connection::{Backoff, BrokerConnection},
    consumer::Consumer,
    consumer_group::{GroupKind, GroupProgress, ListedGroup, Members},
    create_topic::{CreateError, NewTopic},
    error::{KafkaError, within},
    group::{Assignment, Generation, GroupMember, Subscription},
    log::{Fetched, PartitionLog},
    metadata::{
        Address, PartitionDescription, TopicConfigs, TopicDescription, TopicError, TopicId,
    },
    metadata_cache::{CachedTopic, MetadataCache, TopicState},
    mock::MockBroker,
    offsets::{CommittedOffset, GroupOffsets, OffsetCommit},
    processing_group::ProcessingGroup,
    produce::{PartitionBatch, PartitionResponse, Produce, ProduceResult},
    producer_id::{BaseSequence, ClusterIdentity, ProducerIdAndEpoch, init_producer_id},
    record_batch::{BatchRecords, StoredBatch, StoredRecord},
    settings::ClientSettings,
    topic_limits::TopicLimits,
    topic_reader::TopicReader,
};
