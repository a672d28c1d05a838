//! From routed events to outcomes: admission, lanes, waves and rounds.

mod admit;
mod budget;
mod inbox;
mod lane;
mod observer;
mod producers;
mod request;
#[cfg(test)]
mod simulation;
mod topic;
mod worker;

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::{
    admit::Packed,
    inbox::Inbox,
    producers::{Made, Producers, Spare},
    worker::{Common, Worker},
};
pub use self::{
    admit::Targets,
    budget::{Account, Budget, Permit},
    lane::WAVE_BYTES,
    observer::Observer,
    request::Request,
    topic::{LaneStats, Topic, View},
};
use crate::{
    config::Config,
    event::{Batch, Outcome},
    kafka::Connection,
    metrics::{Metrics, UNLABELLED},
    refusal::{Code, Refusal},
};

pub struct Ingest {
    pub observer: Arc<Observer>,
    pub budget: Arc<Budget>,
    metrics: Arc<Metrics>,
    common: Arc<Common>,
    inboxes: Vec<Arc<Inbox>>,
}

/// A request that is in the lanes. It is finished and counted even if this is dropped.
pub struct Queued {
    pub request: Arc<Request>,
    answered: oneshot::Receiver<Vec<Outcome>>,
}

impl Ingest {
    pub fn start(config: &Config, connection: Connection, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let observer = Observer::start(connection)?;
        let connection = observer.connection.load_full();
        let common = Arc::new(Common {
            observer: observer.clone(),
            spare: Spare(Mutex::new(Made::new(connection.clone())?)),
            abandon_after: Mutex::new(config.abandon_after.0),
            replacements: metrics.replacements.with_label_values(UNLABELLED),
            stopping: false.into(),
        });
        let inboxes: Vec<_> = (0..config.kafka.producers).map(|_| Arc::<Inbox>::default()).collect();
        for inbox in &inboxes {
            let worker = Worker::new(common.clone(), inbox.clone(), Producers::new(Made::new(connection.clone())?));
            std::thread::Builder::new().name("lanes".into()).spawn(|| worker.run())?;
        }
        Ok(Self { observer, budget: Arc::default(), metrics, common, inboxes })
    }

    pub fn configure(&self, config: &Config, connection: &Connection) {
        self.budget.set_limit(config.limits.memory.0);
        *self.common.abandon_after.lock() = config.abandon_after.0;
        if **self.observer.connection.load() != *connection {
            self.observer.connection.store(Arc::new(connection.clone()));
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
    pub fn queue(&self, targets: &Targets, batch: Batch, permit: Permit, timeout: Duration) -> Result<Queued, Refusal> {
        let now = Instant::now();
        let Packed { request, parcels, answered } = targets.pack(batch, permit, now..now + timeout)?;
        if parcels.is_empty() {
            drop(request.progress(now));
        }
        let mut touched = 0u64;
        for (topic, parcel) in parcels {
            // Neighbouring partitions have different leaders, so each producer's connections share its load.
            let worker = (topic.spread + parcel.stats.partition as usize) % self.inboxes.len();
            touched |= u64::from(self.inboxes[worker].put(topic.clone(), parcel)) << worker;
        }
        // Waking workers last lets each take its whole share in one round.
        for (_, inbox) in self.inboxes.iter().enumerate().filter(|(worker, _)| touched & 1 << worker != 0) {
            inbox.wake();
        }
        Ok(Queued { request, answered })
    }

    /// Gives up on whatever is still undecided.
    pub fn stop(&self) {
        self.observer.stop();
        self.common.stopping.store(true, Relaxed);
        for inbox in &self.inboxes {
            inbox.wake();
        }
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
        answer.unwrap_or_else(|| vec![Outcome::Unknown(Code::DeliveryInterrupted); self.request.batch.events.len()])
    }
}
