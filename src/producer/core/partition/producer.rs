//! One producer id's part in a partition: its sequence, and its one undecided batch.

use std::time::Instant;

use super::batch::ProducerBatch;
use crate::{
    kafka::{Address, BaseSequence},
    producer::core::ProduceId,
};

pub struct InFlight {
    pub id: ProduceId,
    pub broker: Address,
    pub sent_at: Instant,
}

#[derive(Default)]
pub struct Producer {
    /// The batch that is in flight, waits for a retry, or is in doubt.
    pub batch: Option<ProducerBatch>,
    /// The numbers of that batch, or else of the next. `None` means that a new sequence must be started.
    pub sequence: Option<BaseSequence>,
    pub in_flight: Option<InFlight>,
    /// A copy of a batch that was given up can still arrive, until this producer's next epoch is written.
    /// The partition's next batch therefore goes with this producer, and goes alone.
    pub has_abandoned_batch: bool,
}

impl Producer {
    pub fn awaits_retry(&self) -> bool {
        self.batch.is_some() && self.in_flight.is_none()
    }

    /// Whether another producer may send a batch, which could reach the log before this one's.
    pub fn may_be_overtaken(&self, now: Instant) -> bool {
        if self.has_abandoned_batch {
            return false;
        }
        self.batch
            .as_ref()
            .is_none_or(|batch| self.in_flight.is_some() && batch.may_be_overtaken(now))
    }

    /// The numbers that a recovery has to look for in the log.
    pub fn batch_in_doubt(&self) -> Option<BaseSequence> {
        self.sequence.filter(|_| self.batch.is_some())
    }
}
