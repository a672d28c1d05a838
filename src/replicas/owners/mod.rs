//! One writer for each partition.
//!
//! A topic with `exactly_once` or `order_by` needs one writer for each partition. Replicas share the partitions
//! through a consumer group, and any replica forwards events to their owner. A new owner takes over in three steps:
//!
//! 1. It commits the group's offset, which Kafka accepts only from a current member.
//! 2. It initialises the transactional id `keyway.TOPIC.PARTITION`, and aborts one empty transaction on the partition.
//!    From that marker on, the leader refuses every batch of an earlier owner.
//! 3. It reads the log up to the marker, and learns the ids and positions from the records' headers.
//!
//! It then writes as an idempotent producer with that id and epoch.

mod core;
mod directory;
mod fence_probe;
mod inheritance;

mod owned_topic;
mod owner_group;
mod recovery;
mod settings;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::{fence_probe::FenceProbe, owner_group::OwnerGroup};
pub use self::{
    fence_probe::{FENCE_UNKNOWN, FENCE_WARNING, probe_transactional_id},
    inheritance::InheritError,
    owned_topic::{Destination, OwnedTopic},
    settings::{OwnerSettings, delivery_fingerprint, group_name, transactional_id, validate},
};
use crate::{
    config::Config,
    kafka::{CachedTopic, MetadataCache},
    producer::{Producer, core::TopicKey},
    replicas::peers::Peers,
    telemetry::metrics::Metrics,
};

/// A fence waits for five replicated writes, one after the other. Followers fetch those of many fences together, so
/// more at once cost the brokers less in all. Each takes a connection.
const CONCURRENT_FENCES: usize = 128;
/// Each read of a log takes a connection, and holds one Fetch response in memory.
const CONCURRENT_READS: usize = 24;

/// What the owners of all topics on this replica share.
struct Shared {
    producer: Producer,
    metadata: Arc<MetadataCache>,
    metrics: Arc<Metrics>,
    peers: Peers,
    /// Apart, so that a partition that is fenced need not wait behind the fences of all the others.
    fences: Semaphore,
    reads: Semaphore,
    fence_probe: FenceProbe,
    /// Once set, these brokers are known to show markers to a reader.
    has_seen_marker: AtomicBool,
}

pub struct Owners {
    shared: Arc<Shared>,
    /// `kafka.owner_group`.
    shared_group: Option<String>,
    groups: Mutex<BTreeMap<String, Arc<OwnerGroup>>>,
}

impl Owners {
    pub fn new(
        config: &Config,
        producer: Producer,
        metadata: Arc<MetadataCache>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let shared = Shared {
            producer,
            metadata,
            metrics,
            peers: Peers::new(config),
            fences: Semaphore::new(CONCURRENT_FENCES),
            reads: Semaphore::new(CONCURRENT_READS),
            fence_probe: FenceProbe::default(),
            has_seen_marker: AtomicBool::new(false),
        };
        Self {
            shared: Arc::new(shared),
            shared_group: config.kafka.owner_group.clone(),
            groups: Mutex::default(),
        }
    }

    pub fn peers(&self) -> &Peers {
        &self.shared.peers
    }

    /// Whether the cluster is known to let a stalled owner write.
    pub fn is_unfenced(&self) -> bool {
        self.shared.fence_probe.is_unfenced()
    }

    /// Joins the topic's group. Partitions are taken over in the background.
    pub async fn start(
        &self,
        cached: Arc<CachedTopic>,
        key: TopicKey,
        settings: &OwnerSettings,
        label: &str,
    ) -> Arc<OwnedTopic> {
        let name = group_name(self.shared_group.as_deref(), cached.name());
        let group = self
            .groups
            .lock()
            .entry(name.clone())
            .or_insert_with(|| OwnerGroup::start(self.shared.clone(), &name))
            .clone();
        OwnedTopic::start(self.shared.clone(), group, cached, key, settings, label).await
    }

    /// Finishes the batches under way, hands back what waits, and gives the partitions up.
    pub async fn stop(&self, topic: &OwnedTopic) {
        topic.stop().await;
        // A group's task ends once nobody holds the group and it has left.
        self.groups.lock().retain(|_, group| group.has_topics());
    }
}
