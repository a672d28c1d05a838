//! Which replica owns which of a topic's partitions, by the group's offset metadata.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use tokio::sync::Mutex;

use super::core::OffsetMetadata;
use crate::{
    kafka::{CachedTopic, GroupOffsets},
    system,
};

/// However many requests ask, Kafka is asked this often at most.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Directory {
    owners: ArcSwap<BTreeMap<u32, Arc<str>>>,
    refreshed_at: Mutex<Option<Instant>>,
}

impl Directory {
    pub fn owner(&self, partition: u32) -> Option<Arc<str>> {
        self.owners.load().get(&partition).cloned()
    }

    /// A failure leaves the old entries. A wrong one costs only an attempt that is not taken.
    pub async fn refresh(&self, offsets: &GroupOffsets, topic: &CachedTopic) {
        let mut refreshed_at = self.refreshed_at.lock().await;
        if refreshed_at.is_some_and(|last| system::elapsed(last) < MIN_INTERVAL) {
            return;
        }
        let partitions = 0..topic.state().partition_count().unwrap_or(0);
        if let Ok(Ok(committed)) =
            tokio::time::timeout(TIMEOUT, offsets.fetch(topic.name(), partitions)).await
        {
            let mut owners = BTreeMap::new();
            for (&partition, committed) in &committed {
                if let Some(address) =
                    OffsetMetadata::parse(&committed.metadata).and_then(|metadata| metadata.owner)
                {
                    owners.insert(partition, address.into());
                }
            }
            self.owners.store(Arc::new(owners));
        }
        *refreshed_at = Some(system::now());
    }
}
