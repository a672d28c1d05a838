//! The in-memory broker behind `keyway dev`. It speaks Kafka's protocol on loopback and keeps nothing.

use std::collections::HashSet;

use rdkafka::{
    ClientConfig, bindings as rd,
    producer::{BaseProducer, Producer},
};

use super::{
    KafkaError,
    librdkafka::{c_string, text, without_values},
};

/// A bound on what a mistyped count can make the broker allocate.
const MAX_PARTITIONS: u32 = 65_535;

pub struct MockBroker {
    /// The client that the cluster lives in.
    host: BaseProducer,
    topics: HashSet<String>,
}

impl MockBroker {
    pub fn start() -> Result<Self, KafkaError> {
        let broker = Self {
            host: ClientConfig::new()
                .set("test.mock.num.brokers", "1")
                .create()
                .map_err(without_values)?,
            topics: HashSet::new(),
        };
        // SAFETY: the cluster lives as long as its host. rdkafka does not wrap this call.
        unsafe { rd::rd_kafka_mock_group_initial_rebalance_delay_ms(broker.cluster(), 0) };
        Ok(broker)
    }

    fn cluster(&self) -> *mut rd::rd_kafka_mock_cluster_t {
        // SAFETY: the host is live, and was made with a cluster.
        unsafe { rd::rd_kafka_handle_mock_cluster(self.host.client().native_ptr()) }
    }

    pub fn address(&self) -> String {
        // SAFETY: the cluster lives as long as its host, and the text is copied.
        unsafe { text(rd::rd_kafka_mock_cluster_bootstraps(self.cluster())) }
    }

    /// A name that cannot be a topic's is left for the configuration's checks to report.
    pub fn ensure_topic(&mut self, name: &str, partitions: u32) {
        if self.topics.insert(name.to_owned()) {
            // SAFETY: the cluster lives as long as its host, and copies the name.
            unsafe {
                rd::rd_kafka_mock_topic_create(
                    self.cluster(),
                    c_string(name).as_ptr(),
                    partitions.clamp(1, MAX_PARTITIONS) as i32,
                    1,
                )
            };
        }
    }
}
