//! The state of the model cluster: brokers, topics and transactional ids.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use kafka_protocol::records::{
    Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};

use super::coordinator::Group;
use crate::{
    kafka::{PartitionResponse, ProducerIdAndEpoch, StoredBatch},
    producer::core::simulation::cluster::ModelPartition,
};

pub const BROKERS: usize = 3;

#[derive(Default)]
pub struct Partition {
    /// Checks sequence numbers and epochs as Kafka does.
    pub state: ModelPartition,
    pub leader_epoch: i32,
    /// The records before it have been deleted.
    pub start: i64,
    /// Each batch with the offset after it.
    batches: Vec<(i64, Bytes)>,
}

impl Partition {
    pub fn end(&self) -> i64 {
        self.state.log.len() as i64
    }

    /// Says what the broker answers, and whether the batch is new in the log.
    pub fn append(&mut self, batch: &StoredBatch, bytes: &[u8]) -> (PartitionResponse, bool) {
        let offset = self.end();
        let response = self.state.append_stored(batch);
        let is_new = self.end() > offset;
        if is_new {
            let mut stored = BytesMut::from(bytes);
            stored[..8].copy_from_slice(&offset.to_be_bytes());
            self.batches.push((self.end(), stored.freeze()));
        }
        (response, is_new)
    }

    pub fn write_marker(&mut self, producer: ProducerIdAndEpoch, now_ms: i64) {
        let marker = Record {
            transactional: true,
            control: true,
            delete_horizon: false,
            partition_leader_epoch: self.leader_epoch,
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            timestamp_type: TimestampType::Creation,
            offset: self.end(),
            sequence: -1,
            timestamp: now_ms,
            key: Some(Bytes::from_static(&[0; 4])),
            value: Some(Bytes::from_static(&[0; 6])),
            headers: Default::default(),
        };
        let options = RecordEncodeOptions {
            version: 2,
            compression: Compression::None,
        };
        let mut stored = BytesMut::new();
        RecordBatchEncoder::encode(&mut stored, [&marker], &options).unwrap();
        self.state.write_marker(producer, now_ms);
        self.batches.push((self.end(), stored.freeze()));
    }

    pub fn read_from(&self, offset: i64) -> Bytes {
        let first = self.batches.partition_point(|(next, _)| *next <= offset);
        let mut read = BytesMut::new();
        for (_, batch) in self.batches[first..].iter().take(200) {
            read.extend_from_slice(batch);
        }
        read.freeze()
    }
}

pub struct Topic {
    /// Counts every topic that has been made.
    pub id: u64,
    pub partitions: Vec<Partition>,
    pub configs: Vec<(String, String)>,
}

pub struct Transactional {
    pub producer: ProducerIdAndEpoch,
    pub partitions: Vec<(String, u32)>,
}

#[derive(Default)]
pub struct Cluster {
    down_broker: Option<usize>,
    pub topics: BTreeMap<String, Topic>,
    topics_made: u64,
    pub groups: BTreeMap<String, Group>,
    pub transactional_ids: BTreeMap<String, Transactional>,
    producer_ids: i64,
    /// One that the first consumer group does not read.
    pub stuck_partition: Option<u32>,
}

impl Cluster {
    pub fn is_up(&self, broker: usize) -> bool {
        self.down_broker != Some(broker)
    }

    /// Its partitions and groups go to the next broker.
    pub fn set_down_broker(&mut self, broker: Option<usize>) {
        self.down_broker = broker;
        for partition in self
            .topics
            .values_mut()
            .flat_map(|topic| &mut topic.partitions)
        {
            if Some(partition.state.leader) == broker {
                partition.state.leader = (partition.state.leader + 1) % BROKERS;
                partition.leader_epoch += 1;
            }
        }
    }

    fn up_broker(&self, preferred: usize) -> usize {
        let mut brokers = (preferred..).map(|broker| broker % BROKERS);
        brokers.find(|&broker| self.is_up(broker)).unwrap()
    }

    pub fn coordinator(&self, key: &str) -> usize {
        self.up_broker(key.len())
    }

    pub fn create(&mut self, name: &str, partitions: u32, configs: Vec<(String, String)>) {
        self.topics_made += 1;
        let topic = Topic {
            id: self.topics_made,
            partitions: Vec::new(),
            configs,
        };
        self.topics.insert(name.to_owned(), topic);
        self.grow(name, partitions);
    }

    pub fn grow(&mut self, name: &str, count: u32) {
        for index in self.topics[name].partitions.len()..count as usize {
            let mut partition = Partition::default();
            partition.state.leader = self.up_broker(index);
            self.topics
                .get_mut(name)
                .unwrap()
                .partitions
                .push(partition);
        }
    }

    /// Kafka deletes the topic's committed offsets with it.
    pub fn delete(&mut self, name: &str) {
        self.topics.remove(name);
        for group in self.groups.values_mut() {
            group.offsets.retain(|(topic, _), _| topic != name);
        }
    }

    pub fn partition(&mut self, topic: &str, index: u32) -> Option<&mut Partition> {
        self.topics
            .get_mut(topic)?
            .partitions
            .get_mut(index as usize)
    }

    pub fn next_producer(&mut self, transactional_id: Option<&str>) -> ProducerIdAndEpoch {
        self.producer_ids += 1;
        let new = ProducerIdAndEpoch {
            id: self.producer_ids,
            epoch: 0,
        };
        let Some(name) = transactional_id else {
            return new;
        };
        let first = Transactional {
            producer: ProducerIdAndEpoch { epoch: -1, ..new },
            partitions: Vec::new(),
        };
        let known = self
            .transactional_ids
            .entry(name.to_owned())
            .or_insert(first);
        known.producer.epoch += 1;
        known.partitions.clear();
        known.producer
    }
}
