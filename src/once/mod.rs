//! Once and Sequence: one writer a partition, with Kafka as the only coordinator and store.
//!
//! Replicas share a topic's partitions through a consumer group. Any replica takes a request and passes each
//! partition's events to its owner. An owner writes in fenced transactions, and stamps each record with what
//! a successor needs to rebuild the window from the log.

mod directory;
mod dispatch;
mod job;
mod owner;
mod peers;
mod promises;
mod replay;
mod round;
mod seal;
mod sequencer;
mod stamp;
#[cfg(test)]
mod tests;
mod window;
mod wire;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};
use prometheus::{Gauge, Histogram, IntCounter};
use serde::Serialize;
use tokio::sync::watch;

pub use self::promises::{Promises, validate};
use self::{directory::Directory, job::Job, peers::Peers};
use crate::{
    config::Config,
    ingest::{Ingest, Observer, Permit, Topic},
    metrics::Metrics,
    model::{ErrorCode, Events, Outcome, RequestError, reject},
};

/// A request's events, with the memory that they hold.
pub struct Work {
    pub batch: Events,
    pub _permit: Permit,
}

/// What an owner says of an event. `None` hands it back unwritten, to be tried again.
type Fate = Option<Outcome>;

/// One topic's promises on this replica. Dropping it gives up the partitions.
pub struct Once {
    pub promises: Promises,
    shared: Arc<Shared>,
}

/// What the owner's thread and the requests both reach.
struct Shared {
    topic: Arc<Topic>,
    observer: Arc<Observer>,
    peers: Peers,
    directory: Directory,
    /// The partitions of the current assignment, sorted, rebuilt or not.
    assigned: ArcSwap<Vec<u32>>,
    /// `None` once the owner is to leave.
    inbox: Mutex<Option<Vec<Job>>>,
    arrived: Condvar,
    has_left: watch::Sender<bool>,
    meters: Meters,
    /// Why the owner cannot work, and how long its last rebuild took.
    condition: Mutex<(Option<String>, Duration)>,
}

struct Meters {
    duplicates: IntCounter,
    late: IntCounter,
    forwarded: IntCounter,
    held: Gauge,
    owned: Gauge,
    window_bytes: Gauge,
    rebuild_seconds: Histogram,
}

#[derive(Serialize)]
pub struct Status {
    owned_partitions: Vec<u32>,
    duplicates: u64,
    held_events: u64,
    late_events: u64,
    window_bytes: u64,
    last_rebuild_seconds: f64,
    error: Option<String>,
}

impl Once {
    pub fn start(
        promises: Promises,
        topic: Arc<Topic>,
        config: &Config,
        ingest: &Ingest,
        metrics: &Metrics,
    ) -> Arc<Self> {
        let labels = &[topic.name.as_str()];
        let meters = Meters {
            duplicates: metrics.duplicates.with_label_values(labels),
            late: metrics.late_events.with_label_values(labels),
            forwarded: metrics.forwarded.with_label_values(labels),
            held: metrics.held_events.with_label_values(labels),
            owned: metrics.owned.with_label_values(labels),
            window_bytes: metrics.window_bytes.with_label_values(labels),
            rebuild_seconds: metrics.rebuild_seconds.with_label_values(labels),
        };
        let shared = Arc::new(Shared {
            topic,
            observer: ingest.observer.clone(),
            peers: Peers::new(config),
            directory: Directory::default(),
            assigned: ArcSwap::default(),
            inbox: Mutex::new(Some(Vec::new())),
            arrived: Condvar::new(),
            has_left: watch::Sender::new(false),
            meters,
            condition: Mutex::default(),
        });
        owner::spawn(shared.clone(), promises.clone());
        Arc::new(Self { promises, shared })
    }

    /// Refuses a batch whose records Kafka could erase within the window.
    pub fn check(&self, batch: &Events) -> Result<(), RequestError> {
        let topic = &self.shared.topic;
        let spare_ms = self
            .promises
            .fit(&topic.view.load().limits)
            .map_err(|cause| topic.unavailable(&cause))?;
        let oldest = jiff::Timestamp::now()
            .as_millisecond()
            .saturating_sub(spare_ms);
        if let Some(event) = batch
            .list
            .iter()
            .find(|event| event.timestamp != 0 && event.timestamp < oldest)
        {
            reject!(
                InvalidTimestamp,
                "event {}: `timestamp` is over {spare_ms} ms old, so Kafka could erase it within `window`",
                event.message
            );
        }
        Ok(())
    }

    /// The work is finished and counted even if the caller hangs up.
    pub async fn publish(&self, work: Arc<Work>, timeout: Duration) -> Vec<Outcome> {
        let (shared, started, count) = (self.shared.clone(), Instant::now(), work.batch.list.len());
        let finished = tokio::spawn(async move {
            let outcomes = dispatch::deliver(&shared, &work, started + timeout).await;
            shared.topic.count(&outcomes, started.elapsed());
            outcomes
        });
        finished
            .await
            .unwrap_or_else(|_| vec![Outcome::Unknown(ErrorCode::DeliveryInterrupted); count])
    }

    /// Finishes the round under way, hands back what waits, and leaves the group.
    pub async fn leave(&self) {
        self.shared.close();
        self.shared
            .has_left
            .subscribe()
            .wait_for(|has_left| *has_left)
            .await
            .ok();
    }

    pub fn status(&self) -> Status {
        let (meters, (error, rebuild)) =
            (&self.shared.meters, self.shared.condition.lock().clone());
        Status {
            owned_partitions: self.shared.assigned.load().to_vec(),
            duplicates: meters.duplicates.get(),
            held_events: meters.held.get() as u64,
            late_events: meters.late.get(),
            window_bytes: meters.window_bytes.get() as u64,
            last_rebuild_seconds: rebuild.as_secs_f64(),
            error,
        }
    }
}

impl Drop for Once {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Shared {
    fn close(&self) {
        self.inbox.lock().take();
        self.arrived.notify_one();
    }

    /// The name of the owners' group, and the start of their transactional ids.
    fn group(&self) -> String {
        format!("keyway.{}", self.topic.name)
    }
}
