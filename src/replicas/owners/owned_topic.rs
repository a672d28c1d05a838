//! One topic with `exactly_once` or `order_by`, as this replica takes part in it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use prometheus::Histogram;
use tokio::sync::watch;

use super::{OwnerSettings, Shared, directory::Directory, owner_group::OwnerGroup, recovery};
use crate::{
    kafka::CachedTopic,
    producer::core::{Now, Partitions, Recovery, TopicKey},
    tasks,
};

/// A handover gets this long, however long the requests before it took. After that the group notices by itself.
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(1500);

/// Where a partition's events should be offered.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    ThisReplica,
    Peer(Arc<str>),
    /// No owner is known now.
    Nobody,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The group has handed the partitions over, or has taken too long to.
    Stopped,
}

#[derive(Default)]
struct Condition {
    /// Why the group cannot be joined or a partition cannot be taken over.
    error: Option<String>,
    last_rebuild: Duration,
}

pub struct OwnedTopic {
    pub(super) shared: Arc<Shared>,
    pub(super) group: Arc<OwnerGroup>,
    pub(super) cached: Arc<CachedTopic>,
    pub(super) key: TopicKey,
    pub(super) window: Duration,
    phase: watch::Sender<Phase>,
    /// Sorted. A partition is listed from its assignment on, whether or not it has been recovered.
    assigned: ArcSwap<Vec<u32>>,
    recoveries: Mutex<BTreeMap<u32, tasks::Scoped>>,
    directory: Directory,
    condition: Mutex<Condition>,

    rebuild_seconds: Histogram,
}

impl OwnedTopic {
    pub(super) async fn start(
        shared: Arc<Shared>,
        group: Arc<OwnerGroup>,
        cached: Arc<CachedTopic>,
        key: TopicKey,
        settings: &OwnerSettings,
        label: &str,
    ) -> Arc<Self> {
        let labels = [label];
        shared.metrics.duplicates.with_label_values(&labels);
        shared.metrics.late_events.with_label_values(&labels);
        let topic = Arc::new(Self {
            rebuild_seconds: shared.metrics.rebuild_seconds.with_label_values(&labels),
            shared,
            group,
            cached,
            key,
            window: settings.window.0,
            phase: watch::Sender::new(Phase::Running),
            assigned: ArcSwap::default(),
            recoveries: Mutex::default(),
            directory: Directory::default(),
            condition: Mutex::default(),
        });
        let recovering = topic.clone();
        let start_recovery = Box::new(move |recovery| recovering.start_recovery(recovery));
        topic
            .shared
            .producer
            .set_recovery(key, Some(start_recovery))
            .await;
        topic.configure(settings).await;
        topic.group.add(topic.clone());
        topic
    }

    /// Applies `window_memory` and `on_id_conflict`. The other settings change only by a stop and a new start.
    pub async fn configure(&self, settings: &OwnerSettings) {
        let key = self.key;
        let filters = settings.filters();
        self.shared
            .producer
            .with_partitions(move |partitions, _| partitions.set_filters(key, Some(filters)))
            .await;
    }

    pub(super) async fn stop(&self) {
        self.group.remove(self.cached.name());
        let mut phase = self.phase.subscribe();
        tokio::time::timeout(
            HANDOVER_TIMEOUT,
            phase.wait_for(|phase| *phase == Phase::Stopped),
        )
        .await
        .ok();
        self.mark_stopped();
        self.set_assigned(&[]);
        let key = self.key;
        // The filters stay, so that an event that is still on its way is handed back and not written unchecked.
        self.shared
            .producer
            .with_partitions(move |partitions, now| partitions.assign(key, &[], true, now))
            .await;
        self.shared.producer.set_recovery(key, None).await;
    }

    pub(super) fn mark_stopped(&self) {
        self.phase.send_replace(Phase::Stopped);
    }

    pub(super) fn is_stopped(&self) -> bool {
        *self.phase.borrow() == Phase::Stopped
    }

    pub(super) fn assign(
        &self,
        assigned: &[u32],
        is_continuous: bool,
        partitions: &mut Partitions,
        now: Now,
    ) {
        if **self.assigned.load() != assigned {
            tracing::info!(topic = &**self.cached.name(), partitions = ?assigned, "owns partitions");
        }
        self.set_assigned(assigned);
        partitions.assign(self.key, assigned, is_continuous, now);
    }

    fn set_assigned(&self, assigned: &[u32]) {
        let mut sorted = assigned.to_vec();
        sorted.sort_unstable();
        self.assigned.store(Arc::new(sorted));
        let mut recoveries = self.recoveries.lock();
        recoveries.retain(|partition, _| assigned.contains(partition));
    }

    fn start_recovery(self: &Arc<Self>, request: Recovery) {
        let partition = request.partition;
        let task = tasks::spawn_scoped("recovery", recovery::run(self.clone(), request));
        self.recoveries.lock().insert(partition, task);
    }

    pub fn destination(&self, partition: u32) -> Destination {
        if self.assigned.load().binary_search(&partition).is_ok() {
            return Destination::ThisReplica;
        }
        match self.directory.owner(partition) {
            Some(address) if self.shared.peers.can_reach(&address) => Destination::Peer(address),
            _ => Destination::Nobody,
        }
    }

    pub async fn refresh_owners(&self) {
        self.directory
            .refresh(self.group.offsets(), &self.cached)
            .await;
    }

    pub fn error(&self) -> Option<String> {
        self.condition.lock().error.clone()
    }

    pub fn last_rebuild(&self) -> Duration {
        self.condition.lock().last_rebuild
    }

    pub(super) fn report_error(&self, error: String) {
        let mut condition = self.condition.lock();
        if condition.error.as_ref() != Some(&error) {
            tracing::warn!(
                topic = &**self.cached.name(),
                error,
                "cannot own partitions yet"
            );
            condition.error = Some(error);
        }
    }

    pub(super) fn clear_error(&self) {
        self.condition.lock().error = None;
    }

    pub(super) fn report_rebuilt(&self, took: Duration) {
        self.rebuild_seconds.observe(took.as_secs_f64());
        *self.condition.lock() = Condition {
            error: None,
            last_rebuild: took,
        };
    }
}
