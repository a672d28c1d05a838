//! Reads the offsets at which a hold cuts its partitions.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::core::Cuts;
use crate::kafka::{Backoff, CachedTopic, KafkaError, MetadataCache, within};

/// A broker that limits new connections must not be asked again and again.
pub(super) const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(100),
    max: Duration::from_secs(2),
};
/// A frozen broker may have been replaced as the leader by then.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// Tries until it succeeds, and reports each failure.
pub async fn read_cuts(
    metadata: &MetadataCache,
    topic: &CachedTopic,
    version: u64,
    partitions: &BTreeSet<u32>,
    report: impl Fn(String),
) -> Cuts {
    let mut failures = 0;
    loop {
        match within(TIMEOUT, read_once(metadata, topic, version, partitions)).await {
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
    topic: &CachedTopic,
    version: u64,
    partitions: &BTreeSet<u32>,
) -> Result<Cuts, KafkaError> {
    // A topic that has been made again may lack some of them, and then nothing is left to wait for there.
    let count = topic
        .state()
        .partition_count()
        .ok_or(KafkaError::NoLeader)?;
    let mut offsets: BTreeMap<_, _> = partitions.iter().map(|&partition| (partition, 0)).collect();
    let existing = Vec::from_iter(partitions.range(..count).copied());
    let Some(&first) = existing.first() else {
        let topic_id = topic.state().id().map(|id| id.to_string());
        return Ok(Cuts {
            version,
            offsets,
            topic_id,
        });
    };
    for (partition, range) in metadata.offsets(topic, existing).await? {
        offsets.insert(partition, range.end);
    }
    let topic_id = metadata.partition_log(topic, first)?.topic_id().await?;
    Ok(Cuts {
        version,
        offsets,
        topic_id: topic_id.map(|id| id.to_string()),
    })
}
