//! The producer id that all partitions of plain topics share.
//!
//! Each partition keeps the epoch that it started with. One that loses count takes a later epoch, and no other
//! partition notices. Raising the epoch for all would make another partition's retry look like a new batch.

use crate::kafka::ProducerIdAndEpoch;

/// Brokers keep the very last epoch for themselves.
const LAST_EPOCH: i16 = i16::MAX - 1;

#[derive(Default)]
pub struct ProducerIds {
    current: Option<ProducerIdAndEpoch>,
}

impl ProducerIds {
    /// What a partition starts its sequence with. `None` until a broker has given out an id.
    pub fn current(&self) -> Option<ProducerIdAndEpoch> {
        self.current
    }

    pub fn offer(&mut self, producer: ProducerIdAndEpoch) {
        self.current.get_or_insert(producer);
    }

    /// Makes sure that `used` is never started again. The next epoch's first batch shuts out its stale copies.
    pub fn retire_epoch(&mut self, used: ProducerIdAndEpoch) {
        if self.current == Some(used) {
            self.current = (used.epoch < LAST_EPOCH).then_some(ProducerIdAndEpoch {
                epoch: used.epoch + 1,
                ..used
            });
        }
    }

    pub fn retire_id(&mut self, used: ProducerIdAndEpoch) {
        self.current.take_if(|current| current.id == used.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::BaseSequence;

    #[test]
    fn sequences_wrap_and_epochs_run_out() {
        let producer = ProducerIdAndEpoch {
            id: 5,
            epoch: LAST_EPOCH - 1,
        };
        assert_eq!(
            BaseSequence {
                producer,
                sequence: i32::MAX - 1
            }
            .after(3)
            .sequence,
            1
        );
        let mut ids = ProducerIds::default();
        ids.offer(producer);
        for next_epoch in [Some(LAST_EPOCH), None] {
            ids.retire_epoch(ids.current().unwrap());
            assert_eq!(ids.current().map(|current| current.epoch), next_epoch);
        }
    }
}
