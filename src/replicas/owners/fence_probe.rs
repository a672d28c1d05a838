//! Finds out, once for each cluster, whether its brokers keep a former owner out.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::Shared;
use crate::{
    kafka::{
        PartitionLog,
        fencing::{self, FenceSupport},
    },
    tasks,
};

pub const FENCE_WARNING: &str = "these brokers do not refuse a batch of an older producer epoch, so an owner that stalls is not fenced and could write a duplicate";
pub const FENCE_UNKNOWN: &str = "these brokers do not show their producers through DescribeProducers, so it cannot be tried whether they fence an owner that stalls";
const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_secs(2);

/// Under the prefix of the topic's other transactional ids, so that the same rights cover it.
pub fn probe_transactional_id(topic: &str, replica: &str) -> String {
    format!("keyway.{topic}.probe.{replica}")
}

#[derive(Default)]
pub struct FenceProbe {
    /// The Kafka settings that were last probed with, and the result.
    probed: Mutex<Option<(u64, FenceSupport)>>,
}

impl FenceProbe {
    pub fn is_unfenced(&self) -> bool {
        matches!(*self.probed.lock(), Some((_, FenceSupport::NotEnforced)))
    }
}

/// Probes in the background, unless that has been done with the settings in force.
pub fn probe_once(shared: &Arc<Shared>, log: &PartitionLog) {
    let settings_hash = log.client.connector().settings_hash;
    let mut probed = shared.fence_probe.probed.lock();
    if probed.is_some_and(|(probed_with, _)| probed_with == settings_hash) {
        return;
    }
    *probed = Some((settings_hash, FenceSupport::Unknown));
    tasks::spawn_supervised(
        "fence probe",
        probe(shared.clone(), log.clone(), settings_hash),
    );
}

async fn probe(shared: Arc<Shared>, log: PartitionLog, settings_hash: u64) {
    let transactional_id = probe_transactional_id(&log.topic, shared.peers.replica_name());
    for _ in 0..ATTEMPTS {
        if let Ok(support) = fencing::probe(&log, &transactional_id).await {
            match support {
                FenceSupport::Enforced => {}
                FenceSupport::NotEnforced => tracing::warn!("{FENCE_WARNING}"),
                FenceSupport::Unknown => tracing::warn!("{FENCE_UNKNOWN}"),
            }
            *shared.fence_probe.probed.lock() = Some((settings_hash, support));
            return;
        }
        tokio::time::sleep(PAUSE).await;
    }
    // The next recovery tries again, with a leader that is current.
    *shared.fence_probe.probed.lock() = None;
}
