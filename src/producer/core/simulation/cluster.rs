//! A partition as Kafka keeps it. The rules are those that Kafka 3.9 and 4.4 were seen to follow.

use std::collections::{HashMap, VecDeque};

use crate::{
    config::Compression,
    kafka::{BaseSequence, PartitionBatch, PartitionResponse, ProducerIdAndEpoch, StoredBatch},
    model::{ONCE_HEADER, OnceHeader},
};

const REMEMBERED_BATCHES: usize = 5;
const PRODUCER_ID_EXPIRATION_MS: i64 = 86_400_000;

#[derive(Clone)]
pub struct LogRecord {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub header: Option<OnceHeader>,
    /// Set on a batch's first record.
    pub base_sequence: Option<BaseSequence>,
}

struct ProducerState {
    epoch: i16,
    /// Each batch's first sequence number, its length and its offset.
    batches: VecDeque<(i32, usize, i64)>,
    last_timestamp: i64,
}

#[derive(Default)]
pub struct ModelPartition {
    pub leader: usize,
    /// By offset. A marker is `None`.
    pub log: Vec<Option<LogRecord>>,
    producers: HashMap<i64, ProducerState>,
}

impl ModelPartition {
    pub fn append(&mut self, batch: &PartitionBatch) -> PartitionResponse {
        if batch.records.is_empty() {
            return PartitionResponse::Written(self.log.len() as i64);
        }
        let mut encoded = batch
            .records
            .encode(batch.base_sequence, Compression::None, None);
        self.append_stored(&StoredBatch::take_from(&mut encoded).unwrap().unwrap())
    }

    pub fn append_stored(&mut self, batch: &StoredBatch) -> PartitionResponse {
        let offset = self.log.len() as i64;
        let BaseSequence { producer, sequence } = batch.base_sequence;
        let count = batch.records().count();
        // A partition without state for a producer takes any sequence.
        if let Some(state) = self.producers.get(&producer.id) {
            if producer.epoch < state.epoch {
                return PartitionResponse::OutOfSequence;
            }
            let known = if producer.epoch == state.epoch {
                &state.batches
            } else {
                &VecDeque::new()
            };
            if let Some(&(.., offset)) = known
                .iter()
                .find(|known| (known.0, known.1) == (sequence, count))
            {
                return PartitionResponse::Written(offset);
            }
            if sequence != known.back().map_or(0, |last| last.0 + last.1 as i32) {
                return PartitionResponse::OutOfSequence;
            }
        }
        let timestamps = batch.records().map(|record| record.timestamp);
        let state = self.state_at(producer, timestamps.max().unwrap());
        state.batches.push_back((sequence, count, offset));
        if state.batches.len() > REMEMBERED_BATCHES {
            state.batches.pop_front();
        }
        self.store(batch);
        PartitionResponse::Written(offset)
    }

    fn store(&mut self, stored: &StoredBatch) {
        for record in stored.records() {
            self.log.push(Some(LogRecord {
                key: record.key.unwrap().to_vec(),
                value: record.value.unwrap_or_default().to_vec(),
                header: record
                    .header(ONCE_HEADER)
                    .and_then(|header| OnceHeader::decode(header).unwrap()),
                base_sequence: (record.offset == 0).then_some(stored.base_sequence),
            }));
        }
    }

    fn state_at(&mut self, producer: ProducerIdAndEpoch, timestamp: i64) -> &mut ProducerState {
        let state = self.producers.entry(producer.id).or_insert(ProducerState {
            epoch: producer.epoch,
            batches: VecDeque::new(),
            last_timestamp: timestamp,
        });
        if state.epoch != producer.epoch {
            state.epoch = producer.epoch;
            state.batches.clear();
        }
        state.last_timestamp = timestamp;
        state
    }

    pub fn write_marker(&mut self, producer: ProducerIdAndEpoch, now_ms: i64) {
        self.state_at(producer, now_ms);
        self.log.push(None);
    }

    /// State expires by the timestamps of a producer's last batch, not by when that arrived.
    pub fn forget_old_producers(&mut self, now_ms: i64) {
        self.producers
            .retain(|_, state| now_ms - state.last_timestamp < PRODUCER_ID_EXPIRATION_MS);
    }
}
