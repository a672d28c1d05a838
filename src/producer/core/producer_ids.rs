//! The producer ids that all partitions of plain topics share. Only a distant broker calls for more than one.
//!
//! Each partition keeps the epoch that it started with. One that loses count takes a later epoch, and no other
//! partition notices. Raising the epoch for all would make another partition's retry look like a new batch.

use crate::kafka::ProducerIdAndEpoch;

/// Brokers keep the very last epoch for themselves.
const LAST_EPOCH: i16 = i16::MAX - 1;

#[derive(Default)]
pub struct ProducerIds {
    /// By the number of the partitions' producer that uses it.
    ids: Vec<Option<ProducerIdAndEpoch>>,
}

impl ProducerIds {
    /// What a partition's producer starts its sequence with. `None` until a broker has given out an id for it.
    pub fn current(&self, number: usize) -> Option<ProducerIdAndEpoch> {
        self.ids.get(number).copied().flatten()
    }

    /// The first number below `most` that has no id.
    pub fn first_missing(&self, most: usize) -> Option<usize> {
        (0..most).find(|&number| self.current(number).is_none())
    }

    pub fn offer(&mut self, producer: ProducerIdAndEpoch, most: usize) {
        if let Some(number) = self.first_missing(most) {
            self.ids.resize(self.ids.len().max(number + 1), None);
            self.ids[number] = Some(producer);
        }
    }

    /// Makes sure that `used` is never started again. The next epoch's first batch shuts out its stale copies.
    pub fn retire_epoch(&mut self, used: ProducerIdAndEpoch) {
        if let Some(current) = self.ids.iter_mut().find(|current| **current == Some(used)) {
            *current = (used.epoch < LAST_EPOCH).then_some(ProducerIdAndEpoch {
                epoch: used.epoch + 1,
                ..used
            });
        }
    }

    pub fn retire_id(&mut self, used: ProducerIdAndEpoch) {
        for current in &mut self.ids {
            current.take_if(|current| current.id == used.id);
        }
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
        ids.offer(producer, 1);
        for next_epoch in [Some(LAST_EPOCH), None] {
            ids.retire_epoch(ids.current(0).unwrap());
            assert_eq!(ids.current(0).map(|current| current.epoch), next_epoch);
        }
    }
}
