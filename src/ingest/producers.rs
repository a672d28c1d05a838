//! One worker's producers: the one that takes new waves, and retired ones that still owe reports.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::kafka::{Connection, Producer, Report};

/// A producer, with the settings that it was made from.
pub struct Made {
    pub producer: Producer,
    connection: Arc<Connection>,
}

impl Made {
    pub fn new(connection: Arc<Connection>) -> anyhow::Result<Self> {
        Ok(Self { producer: Producer::new(&connection)?, connection })
    }
}

/// A producer needs half a second to get its id, so one is kept ready for whichever worker needs it.
pub struct Spare(pub Mutex<Made>);

impl Spare {
    fn take(&self, connection: &Arc<Connection>) -> anyhow::Result<Made> {
        let spare = std::mem::replace(&mut *self.0.lock(), Made::new(connection.clone())?);
        if Arc::ptr_eq(&spare.connection, connection) && !spare.producer.has_failed() {
            return Ok(spare);
        }
        spare.producer.discard();
        Made::new(connection.clone())
    }

    /// Lets it deliver its errors and logs, which would otherwise pile up.
    pub fn tend(&self) {
        self.0.lock().producer.settle(Duration::ZERO);
    }
}

pub struct Producers {
    pub active: Made,
    /// Counts the active producers so far.
    pub generation: u64,
    retired: Vec<(u64, Producer)>,
    /// When making a producer may be tried again, after it failed.
    retry_at: Option<Instant>,
}

impl Producers {
    pub fn new(active: Made) -> Self {
        Self { active, generation: 1, retired: Vec::new(), retry_at: None }
    }

    pub fn needs_replacing(&self, connection: &Arc<Connection>) -> bool {
        self.active.producer.has_failed() || !Arc::ptr_eq(&self.active.connection, connection)
    }

    /// Says whether there is a new active producer.
    pub fn replace(&mut self, spare: &Spare, connection: &Arc<Connection>, now: Instant) -> bool {
        if self.retry_at.is_some_and(|retry_at| now < retry_at) {
            return false;
        }
        match spare.take(connection) {
            Ok(fresh) => {
                self.retired.push((self.generation, std::mem::replace(&mut self.active, fresh).producer));
                self.generation += 1;
                true
            }
            Err(error) => {
                tracing::error!(%error, "cannot make a producer");
                self.retry_at = Some(now + Duration::from_secs(1));
                false
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.retired.is_empty() && self.active.producer.is_idle()
    }

    /// Runs a round. The producers of the `abandoned` generations drop whatever they still hold.
    pub fn settle(&mut self, timeout: Duration, abandoned: &[u64]) -> Vec<(usize, Report)> {
        if abandoned.contains(&self.generation) {
            self.active.producer.purge(true);
        }
        let mut reports = self.active.producer.settle(timeout);
        for (generation, producer) in &mut self.retired {
            // Requests in flight on a failed producer are waited for, since their answers settle their waves.
            if abandoned.contains(generation) || producer.has_failed() {
                producer.purge(abandoned.contains(generation));
            }
            reports.extend(producer.settle(Duration::from_millis(2)));
        }
        self.retired.extract_if(.., |(_, producer)| producer.is_idle()).for_each(|(_, producer)| producer.discard());
        reports
    }

    pub fn discard(self) {
        self.retired
            .into_iter()
            .map(|(_, producer)| producer)
            .chain([self.active.producer])
            .for_each(Producer::discard);
    }
}
