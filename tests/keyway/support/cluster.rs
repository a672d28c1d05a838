//! The real Kafka that `scripts/test` starts.

use std::{
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    admin::{
        AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier,
        TopicReplication,
    },
    client::DefaultClientContext,
    consumer::{BaseConsumer, CommitMode, Consumer},
    error::KafkaError,
    message::OwnedMessage,
};
use tokio::sync::RwLock;

use super::{eventually, gateway::Gateway, root, succeed};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Tests that break brokers have the cluster to themselves.
static USERS: RwLock<()> = RwLock::const_new(());

pub struct Cluster {
    pub brokers: String,
    admin: AdminClient<DefaultClientContext>,
    _turn: Box<dyn Send + Sync>,
}

impl Cluster {
    pub async fn shared() -> Self {
        Self::new(Box::new(USERS.read().await))
    }

    pub async fn alone() -> Self {
        let cluster = Self::new(Box::new(USERS.write().await));
        // Only `scripts/kafka` writes this file, and only its brokers can have been stopped.
        if Self::file("version").exists() {
            cluster.heal().await;
        }
        cluster
    }

    fn new(turn: Box<dyn Send + Sync>) -> Self {
        let brokers = std::fs::read_to_string(Self::file("brokers"))
            .unwrap()
            .trim()
            .to_owned();
        Self {
            admin: settings(&brokers).create().unwrap(),
            brokers,
            _turn: turn,
        }
    }

    pub fn file(name: &str) -> PathBuf {
        PathBuf::from(
            std::env::var_os("KAFKA_DIR").expect("this test needs real Kafka: run scripts/test"),
        )
        .join(name)
    }

    /// The brokers' ports on the listener that `scripts/kafka` puts `offset` above the plain one.
    pub fn ports(&self, offset: u16) -> Vec<u16> {
        self.brokers
            .split(',')
            .map(|broker| broker.rsplit(':').next().unwrap().parse::<u16>().unwrap() + offset)
            .collect()
    }

    /// The `brokers` setting for one of the listeners.
    pub fn listener(&self, offset: u16) -> String {
        format!(
            "brokers: {:?}",
            self.ports(offset)
                .iter()
                .map(|port| format!("127.0.0.1:{port}"))
                .collect::<Vec<_>>()
        )
    }

    pub async fn gateway(&self, settings: &str) -> Gateway {
        Gateway::new(Some(&self.listener(0)), settings)
            .started()
            .await
    }

    /// A gateway that reaches the brokers through a [`super::proxy::Proxy`].
    pub async fn proxied_gateway(&self, settings: &str) -> Gateway {
        Gateway::new(Some(&self.listener(20)), settings)
            .started()
            .await
    }

    pub fn settings(&self) -> ClientConfig {
        settings(&self.brokers)
    }

    pub fn script(&self, arguments: &str) -> Command {
        let mut command = Command::new(root().join("scripts/kafka"));
        command.args(arguments.split(' '));
        command
    }

    /// One of Kafka's own tools, pointed at the cluster.
    pub fn tool(&self, class: &str, arguments: &str) -> Command {
        self.script(&format!(
            "tool org.apache.kafka.tools.{class} --bootstrap-server {} {arguments}",
            self.brokers
        ))
    }

    /// Such as `kill 2` or `pause 1`.
    pub fn fault(&self, fault: &str) {
        succeed(&mut self.script(fault));
    }

    /// Brings every broker back, and waits until all are in sync.
    pub async fn heal(&self) {
        (1..=3).for_each(|broker| {
            ["resume", "up"]
                .into_iter()
                .for_each(|repair| self.fault(&format!("{repair} {broker}")))
        });
        eventually("the cluster is whole", async || self.is_in_sync(None)).await;
    }

    fn is_in_sync(&self, topic: Option<&str>) -> bool {
        self.admin
            .inner()
            .fetch_metadata(topic, TIMEOUT)
            .is_ok_and(|metadata| {
                let whole = |partition: &rdkafka::metadata::MetadataPartition| {
                    partition.leader() >= 0 && partition.isr().len() == partition.replicas().len()
                };
                metadata.brokers().len() == self.ports(0).len()
                    && metadata.topics().iter().all(|topic| {
                        topic.error().is_none() && topic.partitions().iter().all(whole)
                    })
            })
    }

    pub fn fresh_name() -> String {
        format!("t{:08x}", fastrand::u32(..))
    }

    pub async fn topic(&self, partitions: i32) -> String {
        let name = Self::fresh_name();
        self.create(NewTopic::new(&name, partitions, TopicReplication::Fixed(3)))
            .await;
        name
    }

    pub async fn many_topics(&self, count: usize, partitions: i32) -> Vec<String> {
        let names: Vec<_> = (0..count).map(|_| Self::fresh_name()).collect();
        let topics: Vec<_> = names
            .iter()
            .map(|name| NewTopic::new(name, partitions, TopicReplication::Fixed(3)))
            .collect();
        self.admin
            .create_topics(&topics, &AdminOptions::new())
            .await
            .unwrap();
        eventually("every replica is in sync", async || self.is_in_sync(None)).await;
        // Brokers make the logs in turn, so the last topics are ready last. A new client has no stale leaders.
        for name in names.iter().rev().take(10) {
            eventually("the topic takes requests", async || {
                let consumer: BaseConsumer = self.settings().create().unwrap();
                (0..partitions)
                    .all(|partition| consumer.fetch_watermarks(name, partition, TIMEOUT).is_ok())
            })
            .await;
        }
        names
    }

    pub async fn create(&self, topic: NewTopic<'_>) {
        eventually("the topic is created", async || {
            self.admin
                .create_topics([&topic], &AdminOptions::new())
                .await
                .is_ok_and(|results| results[0].is_ok())
        })
        .await;
        // Each question goes to any broker, and all of them should know the topic.
        eventually("the topic is known", async || {
            (0..12).all(|_| self.is_in_sync(Some(topic.name)))
        })
        .await;
    }

    pub async fn delete(&self, topic: &str) {
        self.admin
            .delete_topics(&[topic], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
    }

    pub async fn grow(&self, topic: &str, partitions: usize) {
        self.admin
            .create_partitions(
                [&NewPartitions::new(topic, partitions)],
                &AdminOptions::new(),
            )
            .await
            .unwrap()
            .remove(0)
            .unwrap();
    }

    pub async fn set(&self, topic: &str, name: &str, value: &str) {
        let change = AlterConfig::new(ResourceSpecifier::Topic(topic)).set(name, value);
        self.admin
            .alter_configs([&change], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
    }

    /// The offsets in use, which is a little over the records where owners have written markers.
    pub fn count(&self, topic: &str) -> i64 {
        (0..12)
            .filter_map(|partition| {
                self.admin
                    .inner()
                    .fetch_watermarks(topic, partition, TIMEOUT)
                    .ok()
            })
            .map(|(_, end)| end)
            .sum()
    }

    /// Commits on the first partitions, as the group's member would.
    pub async fn commit(&self, group: &str, topic: &str, offsets: &[i64]) {
        let consumer: BaseConsumer = self.settings().set("group.id", group).create().unwrap();
        let mut list = TopicPartitionList::new();
        for (partition, &offset) in (0..).zip(offsets) {
            list.add_partition_offset(topic, partition, Offset::Offset(offset))
                .unwrap();
        }
        eventually("the offsets are committed", async || {
            consumer.commit(&list, CommitMode::Sync).is_ok()
        })
        .await;
    }

    pub fn has_committed(&self, group: &str, topic: &str, partitions: i32) -> bool {
        let consumer: BaseConsumer = self.settings().set("group.id", group).create().unwrap();
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, partitions - 1);
        consumer.committed_offsets(list, TIMEOUT).is_ok_and(|list| {
            list.elements()
                .iter()
                .all(|entry| matches!(entry.offset(), Offset::Offset(_)))
        })
    }

    /// The value of every committed record, sorted by partition and offset.
    pub fn values(&self, topic: &str) -> Vec<String> {
        let text = |record: &OwnedMessage| {
            String::from_utf8_lossy(record.payload().unwrap_or_default()).into_owned()
        };
        self.read(topic).iter().map(text).collect()
    }

    /// Every committed record, sorted by partition and offset.
    pub fn read(&self, topic: &str) -> Vec<OwnedMessage> {
        let consumer: BaseConsumer = self
            .settings()
            .set("group.id", "reader")
            .set("enable.partition.eof", "true")
            .create()
            .unwrap();
        let mut open = consumer
            .fetch_metadata(Some(topic), 4 * TIMEOUT)
            .unwrap()
            .topics()[0]
            .partitions()
            .len();
        let mut all = TopicPartitionList::new();
        for partition in 0..open {
            all.add_partition_offset(topic, partition as i32, Offset::Beginning)
                .unwrap();
        }
        consumer.assign(&all).unwrap();
        let mut records = Vec::new();
        let started = Instant::now();
        while open > 0 {
            assert!(
                started.elapsed() < 24 * TIMEOUT,
                "cannot read {topic} to its end"
            );
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(record)) => records.push(record.detach()),
                Some(Err(KafkaError::PartitionEOF(_))) => open -= 1,
                _ => {}
            }
        }
        records.sort_by_key(|record| (record.partition(), record.offset()));
        records
    }
}

/// The values of a record's headers with this name, in any letter case.
pub fn header_values(record: &OwnedMessage, name: &str) -> Vec<String> {
    let headers = record
        .headers()
        .into_iter()
        .flat_map(rdkafka::message::Headers::iter);
    let named = headers.filter(|header| header.key.eq_ignore_ascii_case(name));
    named
        .map(|header| String::from_utf8_lossy(header.value.unwrap_or_default()).into_owned())
        .collect()
}

/// One broker that a test may wipe or stop, beside the shared cluster.
pub struct LoneBroker {
    folder: tempfile::TempDir,
    controller_port: u16,
    properties: &'static str,
}

impl LoneBroker {
    /// It takes the ports above the shared cluster's, so a test must have that cluster to itself.
    pub fn start(cluster: &Cluster) -> Self {
        Self::with_properties(cluster, "")
    }

    pub fn with_properties(cluster: &Cluster, properties: &'static str) -> Self {
        let broker = Self {
            properties,
            folder: tempfile::tempdir().unwrap(),
            controller_port: cluster.ports(99)[0],
        };
        broker.run("start");
        broker
    }

    /// Runs `scripts/kafka` on this broker.
    pub fn run(&self, arguments: &str) -> String {
        let mut command = Command::new(root().join("scripts/kafka"));
        command
            .args(arguments.split(' '))
            .env("KAFKA_DIR", self.folder.path())
            .env("KAFKA_BROKERS", "1")
            .env("KAFKA_PROPERTIES", self.properties);
        succeed(command.env("KAFKA_PORT", self.controller_port.to_string()))
    }

    pub fn cluster(&self) -> Cluster {
        let brokers = format!("127.0.0.1:{}", self.controller_port + 1);
        Cluster {
            admin: settings(&brokers).create().unwrap(),
            brokers,
            _turn: Box::new(()),
        }
    }
}

impl Drop for LoneBroker {
    fn drop(&mut self) {
        self.run("stop");
    }
}

impl Drop for Cluster {
    /// A test that fails halfway must not leave brokers frozen for the next one.
    fn drop(&mut self) {
        for broker in (1..=3).filter(|_| std::thread::panicking()) {
            for repair in ["resume", "up"] {
                drop(self.script(&format!("{repair} {broker}")).output());
            }
        }
    }
}

fn settings(brokers: &str) -> ClientConfig {
    let mut settings = ClientConfig::new();
    settings
        .set("bootstrap.servers", brokers)
        .set("fetch.queue.backoff.ms", "10")
        .set("fetch.wait.max.ms", "20");
    settings
}
