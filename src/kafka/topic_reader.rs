//! Reads a whole topic, for commands that run once.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Client, KafkaError, PartitionLog, TopicDescription, record_batch::StoredRecord};

/// A transaction that stays open inside a range holds the reader up until it ends.
const SILENCE: Duration = Duration::from_secs(60);

/// It keeps to the leaders that it found when it was opened.
pub struct TopicReader {
    client: Arc<Client>,
    topic: Arc<str>,
    description: TopicDescription,
}

impl TopicReader {
    pub async fn open(client: Arc<Client>, topic: &str) -> Result<Self, KafkaError> {
        let mut metadata = client.metadata(Some(&[topic.to_owned()])).await?;
        let description = metadata
            .topics
            .remove(topic)
            .ok_or(KafkaError::NoLeader)??;
        Ok(Self {
            client,
            topic: topic.into(),
            description,
        })
    }

    pub fn partition_count(&self) -> u32 {
        self.description.partitions.len() as u32
    }

    fn log(&self, partition: u32) -> Result<PartitionLog, KafkaError> {
        let described = self.description.partitions.get(partition as usize);
        let (_, leader) = described
            .and_then(|described| described.leader.clone())
            .ok_or(KafkaError::NoLeader)?;
        Ok(PartitionLog {
            client: self.client.clone(),
            leader,
            topic: self.topic.clone(),
            partition,
        })
    }

    pub async fn offsets_of(&self, partition: u32) -> Result<Range<i64>, KafkaError> {
        self.log(partition)?.offsets().await
    }

    /// The offsets that each partition holds now.
    pub async fn offsets(&self) -> Result<BTreeMap<u32, Range<i64>>, KafkaError> {
        let mut offsets = BTreeMap::new();
        for partition in 0..self.partition_count() {
            offsets.insert(partition, self.offsets_of(partition).await?);
        }
        Ok(offsets)
    }

    /// Visits every committed record in the given ranges, with its partition.
    pub async fn read(
        &self,
        ranges: &BTreeMap<u32, Range<i64>>,
        mut visit: impl FnMut(u32, StoredRecord),
    ) -> Result<(), KafkaError> {
        for (&partition, range) in ranges {
            let mut reader = self.log(partition)?.read_from(range.start);
            let mut progressed = Instant::now();
            while reader.position() < range.end {
                let before = reader.position();
                for batch in reader.fetch().await? {
                    for record in batch
                        .records()
                        .filter(|record| range.contains(&record.offset))
                    {
                        visit(partition, record);
                    }
                }
                if reader.position() > before {
                    progressed = Instant::now();
                } else if progressed.elapsed() > SILENCE {
                    return Err(KafkaError::Timeout(SILENCE));
                }
            }
        }
        Ok(())
    }
}
