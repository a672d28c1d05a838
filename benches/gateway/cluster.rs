//! The brokers that `scripts/bench` starts.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::Context;
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::{BaseConsumer, Consumer},
};

use crate::{contestant, loads::Load};

const TIMEOUT: Duration = Duration::from_secs(30);

/// How far each of the listeners of `scripts/kafka` is from a broker's plain port.
pub const BEHIND_PROXY: u16 = 10;
pub const PROXY: u16 = 20;
pub const MUTUAL_TLS: u16 = 40;

pub struct Cluster {
    pub brokers: String,
    pub folder: PathBuf,
}

impl Cluster {
    pub fn find() -> anyhow::Result<Self> {
        let folder = PathBuf::from(
            std::env::var_os("KAFKA_DIR")
                .context("the benchmark needs real Kafka: run scripts/bench")?,
        );
        Ok(Self {
            brokers: fs::read_to_string(folder.join("brokers"))?.trim().into(),
            folder,
        })
    }

    pub fn addresses(&self, listener: u16) -> Vec<String> {
        let ports = self
            .brokers
            .split(',')
            .filter_map(|broker| broker.rsplit(':').next()?.parse::<u16>().ok());
        ports
            .map(|port| format!("127.0.0.1:{}", port + listener))
            .collect()
    }

    fn size(&self) -> i32 {
        self.addresses(0).len() as i32
    }

    fn settings(&self) -> ClientConfig {
        let mut settings = ClientConfig::new();
        settings
            .set("bootstrap.servers", &self.brokers)
            .set("isolation.level", "read_uncommitted");
        settings
    }

    fn admin(&self) -> anyhow::Result<AdminClient<DefaultClientContext>> {
        Ok(self.settings().create()?)
    }

    pub async fn prepare(&self, load: &Load) -> anyhow::Result<()> {
        let names = load.topic_names();
        let new = |name| {
            NewTopic::new(name, load.partitions, TopicReplication::Fixed(self.size()))
                .set("segment.bytes", "67108864")
        };
        let topics: Vec<_> = names.iter().map(|name| new(name.as_str())).collect();
        let created = self
            .admin()?
            .create_topics(&topics, &AdminOptions::new())
            .await?
            .into_iter()
            .flatten()
            .count();
        tokio::time::sleep(Duration::from_millis(
            if created > 0 { 2000 } else { 0 } + 25 * created as u64 * load.partitions as u64,
        ))
        .await;
        Ok(())
    }

    /// Gives the disk back: a run writes about 100 MB a second.
    pub async fn clean(&self, load: &Load) -> anyhow::Result<()> {
        let admin = self.admin()?;
        let names = load.topic_names();
        // A peer that stays connected could be confused by a topic that is made again.
        if load.is_common() || names == ["bench"] {
            admin
                .delete_records(&ends(load)?, &AdminOptions::new())
                .await?;
        } else {
            admin
                .delete_topics(
                    &names.iter().map(String::as_str).collect::<Vec<_>>(),
                    &AdminOptions::new(),
                )
                .await?;
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
        Ok(())
    }

    /// The sum of the end offsets of the load's partitions.
    pub fn count(&self, load: &Load) -> anyhow::Result<i64> {
        let ends = self
            .settings()
            .create::<BaseConsumer>()?
            .offsets_for_times(ends(load)?, TIMEOUT)?;
        Ok(ends
            .elements()
            .iter()
            .filter_map(|end| end.offset().to_raw())
            .sum())
    }

    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        (1..=self.size())
            .map(|broker| {
                contestant::cpu_seconds(
                    fs::read_to_string(self.folder.join(format!("{broker}.pid")))?
                        .trim()
                        .parse()?,
                )
            })
            .sum()
    }
}

fn ends(load: &Load) -> anyhow::Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for name in load.topic_names() {
        (0..load.partitions)
            .try_for_each(|partition| list.add_partition_offset(&name, partition, Offset::End))?;
    }
    Ok(list)
}
