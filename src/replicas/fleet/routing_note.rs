//! Reads and writes a topic's [`LastRouting`]. Without the rights to its group, the gateway does without it.

use std::{sync::Arc, time::Duration};

use super::core::LastRouting;
use crate::{
    kafka::{CommittedOffset, Generation, GroupOffsets, MetadataCache, OffsetCommit, within},
    tasks,
    topics::ServedTopic,
};

/// It has no members. Its name does not depend on the fleet topic's, so that a replica of any fleet finds the note.
pub const ROUTING_GROUP: &str = "keyway.routing";
/// Kafka drops an offset that has not been committed for a week.
const COMMIT_EVERY: Duration = Duration::from_secs(6 * 3600);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);
/// A cluster that cannot make its offsets topic must not keep a topic from being served.
const READ_TIMEOUT: Duration = Duration::from_secs(6);

pub async fn read(metadata: &MetadataCache, topic: &str) -> Option<LastRouting> {
    let offsets = GroupOffsets::new(metadata.client().clone(), ROUTING_GROUP);
    let committed = within(READ_TIMEOUT, offsets.fetch(topic, [0])).await.ok()?;
    LastRouting::parse(&committed.get(&0)?.metadata)
}

/// Goes on until it is dropped.
pub async fn keep(metadata: &MetadataCache, topic: &Arc<str>, routing: &LastRouting) {
    loop {
        write(metadata, topic, routing).await;
        tokio::time::sleep(COMMIT_EVERY).await;
    }
}

async fn write(metadata: &MetadataCache, topic: &Arc<str>, routing: &LastRouting) {
    let offsets = GroupOffsets::new(metadata.client().clone(), ROUTING_GROUP);
    let commits = [OffsetCommit {
        topic: topic.clone(),
        partition: 0,
        committed: CommittedOffset {
            // Beyond any end, so that no monitor finds the group lagging.
            offset: i64::MAX,
            metadata: routing.text(),
        },
    }];
    for _ in 0..30 {
        match offsets.commit(&Generation::NONE, &commits).await {
            Err(error) if error.is_retriable() => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
            _ => return,
        }
    }
}

/// Tells a later fleet that its own record of this topic is out of date.
pub fn note_without_fleet(metadata: &Arc<MetadataCache>, served: &ServedTopic) {
    if served.entry.settings.is_entrance() {
        return;
    }
    let metadata = metadata.clone();
    let topic = served.topic().cached().name().clone();
    let routing = LastRouting {
        fleet_topic: None,
        fingerprint: served.pipeline.fingerprint.clone(),
    };
    tasks::spawn_supervised("routing note", async move {
        write(&metadata, &topic, &routing).await
    });
}
