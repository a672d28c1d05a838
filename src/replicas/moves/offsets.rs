//! Reads the offsets at which a hold cuts its partitions.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::core::Cuts;
use crate::{
    kafka::{Backoff, KafkaError, MetadataCache, within},
    model::Queue,
    topics::ServedTopic,
};

/// A broker that limits new connections must not be asked again and again.
pub const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(100),
    max: Duration::from_secs(2),
};
/// A frozen broker may have been replaced as the leader by then.
pub const TIMEOUT: Duration = Duration::from_secs(5);

/// Tries until it succeeds, and reports each failure.
pub async fn read_cuts(
    metadata: &MetadataCache,
    served: &ServedTopic,
    version: u64,
    partitions: &BTreeSet<u32>,
    report: impl Fn(String),
) -> Cuts {
    let mut failures = 0;
    loop {
        match within(TIMEOUT, read_once(metadata, served, version, partitions)).await {
            Ok(cuts) => return cuts,
            Err(error) => report(format!("the topic's offsets cannot be read: {error}")),
        }
        failures += 1;
        metadata.request_refresh();
        tokio::time::sleep(BACKOFF.after(failures)).await;
    }
}

async fn read_once(
    metadata: &MetadataCache,
    served: &ServedTopic,
    version: u64,
    partitions: &BTreeSet<u32>,
) -> Result<Cuts, KafkaError> {
    let topic = served.topic().cached();
    // A topic that has been made again may lack some of them, and then nothing is left to wait for there.
    let count = topic
        .state()
        .partition_count()
        .ok_or(KafkaError::NoLeader)?;
    let mut offsets: BTreeMap<_, _> = partitions.iter().map(|&partition| (partition, 0)).collect();
    let mut existing = partitions.clone();
    existing.retain(|&number| number < count || Queue::from_number(number).is_some());
    for (partition, range) in offsets_of(metadata, served, &existing).await? {
        offsets.insert(partition, range.end);
    }
    let topic_id = match existing.first().filter(|&&first| first < count) {
        Some(&first) => metadata.partition_log(topic, first)?.topic_id().await?,
        None => topic.state().id(),
    };
    Ok(Cuts {
        version,
        offsets,
        topic_id: topic_id.map(|id| id.to_string()),
    })
}

/// The offsets that these partitions and queues hold.
pub(super) async fn offsets_of(
    metadata: &MetadataCache,
    served: &ServedTopic,
    numbers: &BTreeSet<u32>,
) -> Result<BTreeMap<u32, Range<i64>>, KafkaError> {
    let real = numbers
        .iter()
        .copied()
        .filter(|&number| Queue::from_number(number).is_none());
    let mut offsets = metadata
        .offsets(served.topic().cached(), Vec::from_iter(real))
        .await?;
    for queue in numbers
        .iter()
        .filter_map(|&number| Queue::from_number(number))
    {
        let overflow = served.overflow.as_ref().ok_or(KafkaError::NoLeader)?;
        let log = metadata.partition_log(overflow.topic.cached(), queue.partition())?;
        offsets.insert(queue.number(), log.offsets().await?);
    }
    Ok(offsets)
}
