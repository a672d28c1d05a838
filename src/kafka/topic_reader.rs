//! Reads a whole topic, for commands that run once.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{
    Client, KafkaError, PartitionLog, StoredRecord, TopicDescription, log::offsets_by_leader,
};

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

    pub fn log(&self, partition: u32) -> Result<PartitionLog, KafkaError> {
        let leader = self.description.leader(partition);
        Ok(PartitionLog {
            client: self.client.clone(),
            leader: leader.ok_or(KafkaError::NoLeader)?.clone(),
            topic: self.topic.clone(),
            partition,
        })
    }

    pub async fn offsets_of(&self, partition: u32) -> Result<Range<i64>, KafkaError> {
        self.log(partition)?.offsets().await
    }

    /// The offsets that each partition holds now.
    pub async fn offsets(&self) -> Result<BTreeMap<u32, Range<i64>>, KafkaError> {
        offsets_by_leader(
            &self.client,
            &self.topic,
            &self.description,
            0..self.partition_count(),
        )
        .await
    }

    /// The first offset whose record is not older than this epoch millisecond, if there is one.
    pub async fn offset_at(
        &self,
        partition: u32,
        timestamp: i64,
    ) -> Result<Option<i64>, KafkaError> {
        Ok(Some(self.log(partition)?.offset_at(timestamp).await?).filter(|&offset| offset >= 0))
    }

    /// Visits every committed record in the given ranges, with its partition.
    pub async fn read(
        &self,
        ranges: &BTreeMap<u32, Range<i64>>,
        mut visit: impl FnMut(u32, StoredRecord),
    ) -> Result<(), KafkaError> {
        for (&partition, range) in ranges {
            let mut reader = self.log(partition)?.read(range.clone());
            while let Some(fetched) = reader.next().await? {
                for record in fetched.records() {
                    visit(partition, record);
                }
            }
        }
        Ok(())
    }
}
