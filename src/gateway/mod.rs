//! The running gateway: the configuration in force, and the state that outlives it.

mod apply;
mod gauges;
mod served;
mod setup;
mod tls;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

pub use self::{
    served::Served,
    setup::{Adjust, Setup},
};
use crate::{ingest::Ingest, metrics::Metrics};

/// One configuration, ready to serve. A reload swaps in another.
pub struct Snapshot {
    pub setup: Setup,
    pub topics: BTreeMap<String, Served>,
}

pub struct Gateway {
    pub current: ArcSwap<Snapshot>,
    pub ingest: Ingest,
    pub metrics: Arc<Metrics>,
    /// Set once the events port is served.
    pub serving: AtomicBool,
    pub stopping: AtomicBool,
    /// Why the file on disk is not the one in force.
    pub reload_error: Mutex<Option<String>>,
    started: Instant,
}

impl Gateway {
    pub fn start(setup: Setup) -> anyhow::Result<Arc<Self>> {
        let metrics = Arc::<Metrics>::default();
        metrics
            .build
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1.0);
        served::start_rejections("", &metrics);
        let ingest = Ingest::start(&setup.config, setup.connection.clone(), metrics.clone())?;
        let current = ArcSwap::from_pointee(apply::snapshot(setup, None, &ingest, &metrics));
        let gateway = Self {
            current,
            ingest,
            metrics,
            serving: false.into(),
            stopping: false.into(),
            reload_error: Mutex::default(),
            started: Instant::now(),
        };
        gateway.configure();
        Ok(Arc::new(gateway))
    }

    /// The clock of the skew windows.
    pub fn second(&self) -> u64 {
        self.started.elapsed().as_secs()
    }

    /// Why no traffic should be sent here. A later outage of Kafka is no reason: every replica would have it.
    pub fn unready(&self) -> Option<&'static str> {
        if self.stopping.load(Relaxed) {
            return Some("stopping");
        }
        if !self.ingest.observer.state.lock().was_ever_up {
            return Some("waiting for Kafka's first answer");
        }
        (!self.serving.load(Relaxed)).then_some("starting")
    }
}
