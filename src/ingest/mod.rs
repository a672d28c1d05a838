//! From routed events to outcomes: admission, lanes, waves and rounds.

mod admit;
mod crowd;
mod lane;
mod observer;
mod request;
#[cfg(test)]
mod simulation;
mod topic;
mod track;
mod worker;

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::{
    admit::Packed,
    worker::{Arrival, Common, Worker},
};
pub use self::{
    admit::Targets,
    lane::WAVE_BYTES,
    observer::Observer,
    request::Request,
    topic::{LaneStats, Topic, View},
};
pub use crate::budget::{Account, Budget, Permit};
use crate::{
    config::Config,
    kafka::ClientSettings,
    metrics::{Metrics, UNLABELLED},
    model::{ErrorCode, Events, Outcome, RequestError},
};

pub struct Ingest {
    pub observer: Arc<Observer>,
    pub budget: Arc<Budget>,
    metrics: Arc<Metrics>,
    common: Arc<Common>,
    arrivals: mpsc::UnboundedSender<Arrival>,
}

/// A request that is in the lanes. It is finished and counted even if this is dropped.
pub struct Queued {
    pub request: Arc<Request>,
    answered: oneshot::Receiver<Vec<Outcome>>,
}

impl Ingest {
    pub fn start(
        config: &Config,
        connection: ClientSettings,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let observer = Observer::start(connection)?;
        let common = Arc::new(Common {
            observer: observer.clone(),
            abandon_after: Mutex::new(config.abandon_after.0),
            replacements: metrics.replacements.with_label_values(UNLABELLED),
        });
        // The budget bounds the channel: every arrival holds a permit.
        let (arrivals, arrived) = mpsc::unbounded_channel();
        // Sharing the callers' threads spares each request two hand-offs.
        tokio::spawn(Worker::new(common.clone(), config.kafka.producers)?.run(arrived));
        Ok(Self {
            observer,
            budget: Arc::default(),
            metrics,
            common,
            arrivals,
        })
    }

    pub fn configure(&self, config: &Config, connection: &ClientSettings) {
        self.budget.set_limit(config.limits.memory.0);
        *self.common.abandon_after.lock() = config.abandon_after.0;
        if **self.observer.wanted.load() != *connection {
            self.observer.wanted.store(Arc::new(connection.clone()));
            self.observer.poke(true);
        }
    }

    /// The topic's state, which is kept and observed for as long as anyone holds it.
    pub fn topic(&self, name: &str) -> Arc<Topic> {
        let mut topics = self.observer.topics.lock();
        topics.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let topic = Arc::new(Topic::new(name, self.budget.clone(), self.metrics.clone()));
            topics.insert(name.to_owned(), Arc::downgrade(&topic));
            topic
        })
    }

    /// Queues a batch that [`Targets::check`] has passed.
    pub fn queue(
        &self,
        targets: &Targets,
        batch: Events,
        permit: Permit,
        timeout: Duration,
    ) -> Result<Queued, RequestError> {
        let now = Instant::now();
        let Packed {
            request,
            parcels,
            answered,
        } = targets.pack(batch, permit, now..now + timeout)?;
        if parcels.is_empty() {
            drop(request.progress(now));
        } else {
            // The worker ends only with the runtime, and the deadline would answer the request even then.
            self.arrivals.send(parcels).ok();
        }
        Ok(Queued { request, answered })
    }
}

impl Queued {
    /// One outcome for each event, by the deadline at the latest.
    pub async fn outcomes(&mut self) -> Vec<Outcome> {
        let deadline = self.request.deadline;
        let answer = match tokio::time::timeout_at(deadline.into(), &mut self.answered).await {
            Ok(answer) => answer.ok(),
            Err(_) => {
                drop(self.request.progress(Instant::now().max(deadline)));
                self.answered.try_recv().ok()
            }
        };
        answer.unwrap_or_else(|| {
            vec![Outcome::Unknown(ErrorCode::DeliveryInterrupted); self.request.batch.list.len()]
        })
    }
}
