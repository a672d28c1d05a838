//! Reads the ids and positions that moved keys have left behind in their old partition.

use std::ops::Range;

use super::{OwnedTopic, core::window_start, recovery::RecoveryError};
use crate::{
    kafka::{KafkaError, TopicId},
    model::{KeyHash, ONCE_HEADER, OnceHeader},
    producer::core::NotInherited,
    system,
};

#[derive(Debug, thiserror::Error)]
pub enum InheritError {
    #[error("{0}")]
    Unreadable(#[from] RecoveryError),
    #[error("the topic has been deleted and made again")]
    OtherLog,
    #[error("they need more than `window_memory`; raise it")]
    NoRoom,
}

impl From<KafkaError> for InheritError {
    fn from(error: KafkaError) -> Self {
        Self::Unreadable(error.into())
    }
}

impl OwnedTopic {
    /// Where the last window begins in a partition that holds these offsets.
    pub async fn window_start(
        &self,
        partition: u32,
        offsets: &Range<i64>,
    ) -> Result<i64, KafkaError> {
        let committed = self.committed_offset(partition).await?;
        Ok(window_start(committed.as_ref(), offsets))
    }

    /// Gives the producer those records in `offsets` whose key `has_left` picks. `report` gets each offset up to
    /// which the producer has them.
    pub async fn inherit(
        &self,
        topic_id: Option<TopicId>,
        partition: u32,
        offsets: Range<i64>,
        has_left: impl Fn(Option<&[u8]>) -> bool,
        report: impl Fn(i64),
    ) -> Result<(), InheritError> {
        let shared = &self.shared;
        let key = self.key;
        let mut reader = shared
            .metadata
            .partition_log(&self.cached, partition)?
            .read(offsets);
        loop {
            let _turn = shared.reads.acquire().await;
            let Some(fetched) = reader.next().await? else {
                return Ok(());
            };
            let oldest_second = system::epoch_ms() / 1000 - self.window.as_secs() as i64 - 1;
            let mut records = Vec::new();
            for record in fetched.records().filter(|record| has_left(record.key)) {
                if let Some(header) = record.header(ONCE_HEADER)
                    && let Some(header) = OnceHeader::decode(header).map_err(RecoveryError::from)?
                    && i64::from(header.written_at) >= oldest_second
                {
                    records.push((KeyHash::of(record.key), header));
                }
            }
            let added = shared
                .producer
                .with_partitions(move |partitions, _| partitions.inherit(key, topic_id, &records));
            match added.await {
                Ok(()) => report(fetched.offsets.end),
                Err(NotInherited::OtherLog) => return Err(InheritError::OtherLog),
                Err(NotInherited::NoRoom) => return Err(InheritError::NoRoom),
            }
        }
    }
}
