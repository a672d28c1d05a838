//! Reads a topic's latest records into the same window that a gateway keeps, in fixed memory.

use std::time::Duration;

use hashbrown::HashMap;

use crate::{
    cli::plan::{
        KeyLoad,
        recognise::{self, Producer},
    },
    config::word,
    kafka::{KafkaError, TopicReader},
    model::Via,
    system,
    topics::skew::{self, PresentRouting, Report, Shape, Window},
};

/// So many keys, from all partitions alike, are enough to tell which hash has placed them.
const KEYS_TO_RECOGNISE: usize = 2000;
const LONGEST_RECOGNISED_KEY: usize = 4096;

pub struct Bounds {
    pub since: Duration,
    pub max_records: u64,
}

#[derive(Default)]
pub struct Sample {
    pub offsets: u64,
    window: Window,
    /// Some keys, each with a partition that has it.
    keys: HashMap<Vec<u8>, u32>,
}

impl Sample {
    pub async fn read(reader: &TopicReader, bounds: &Bounds) -> Result<Self, KafkaError> {
        let since = (system::epoch_ms() - bounds.since.as_millis() as i64).max(0);
        let mut ranges = reader.offsets().await?;
        for (&partition, range) in &mut ranges {
            range.start = reader
                .offset_at(partition, since)
                .await?
                .map_or(range.end, |offset| offset.min(range.end));
        }
        let mut sample = Self {
            offsets: ranges
                .values()
                .map(|range| (range.end - range.start) as u64)
                .sum(),
            ..Self::default()
        };
        let share = (bounds.max_records as f64 / sample.offsets as f64).min(1.0);
        let keys_of_each = KEYS_TO_RECOGNISE.div_ceil(ranges.len().max(1));
        for (partition, range) in ranges {
            let count = ((range.end - range.start) as f64 * share) as i64;
            let most_keys = sample.keys.len() + keys_of_each;
            let mut log = reader.log(partition)?.read(range.end - count..range.end);
            while let Some(fetched) = log.next().await? {
                let samples = fetched.records().map(|record| {
                    if let Some(key) = record.key.filter(|key| {
                        sample.keys.len() < most_keys && key.len() <= LONGEST_RECOGNISED_KEY
                    }) {
                        sample.keys.entry_ref(key).or_insert(partition);
                    }
                    let bytes =
                        record.key.map_or(0, <[u8]>::len) + record.value.map_or(0, <[u8]>::len);
                    skew::Sample {
                        key: record.key,
                        partition,
                        bytes: bytes as u32,
                        via: Via::Policy,
                    }
                });
                sample.window.record(0, true, samples);
            }
        }
        Ok(sample)
    }

    pub fn judge(&self, partitions: u32) -> (Option<Producer>, Report) {
        let key = |(key, &partition): (&Vec<u8>, &u32)| KeyLoad {
            key: key.clone(),
            before: vec![(partition, 1)],
            bytes: 0,
            newest: None,
            after: None,
        };
        let keys = Vec::from_iter(self.keys.iter().map(key));
        let producer = recognise::producer(keys.iter(), partitions);
        let shape = Shape {
            partitions,
            reach_by_rule: vec![(0..partitions).collect()],
            rule_names: &[],
            show_key: &<[u8]>::to_vec,
            otherwise: None,
            is_balanced: false,
            routing: producer.as_ref().map(|producer| PresentRouting {
                partitions,
                hash: word(producer.hash),
                has_rules: false,
                otherwise: Some((0..producer.partitions).collect()),
            }),
        };
        (producer, self.window.report(0, &shape, &[]))
    }
}
