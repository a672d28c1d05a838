//! The in-memory broker behind `keyway dev`. It speaks Kafka's protocol on loopback and keeps nothing.

use std::{cell::RefCell, collections::HashSet};

use rdkafka::{mocking::MockCluster, producer::DefaultProducerContext};

/// A bound on what a mistyped count can make the broker allocate.
const MAX_PARTITIONS: u32 = 65_535;

pub struct MockBroker {
    cluster: MockCluster<'static, DefaultProducerContext>,
    topics: RefCell<HashSet<String>>,
}

// SAFETY: the cluster runs on a thread of librdkafka's, and every call to it is a message to that thread.
unsafe impl Send for MockBroker {}

impl MockBroker {
    pub fn start() -> anyhow::Result<Self> {
        Ok(Self { cluster: MockCluster::new(1)?, topics: RefCell::default() })
    }

    pub fn address(&self) -> String {
        self.cluster.bootstrap_servers()
    }

    /// A name that cannot be a topic's is left for the configuration's checks to report.
    pub fn ensure_topic(&self, name: &str, partitions: u32) {
        if self.topics.borrow_mut().insert(name.to_owned()) {
            self.cluster.create_topic(name, partitions.clamp(1, MAX_PARTITIONS) as i32, 1).ok();
        }
    }
}
