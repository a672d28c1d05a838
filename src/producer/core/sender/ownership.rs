//! The partitions that this replica owns, on topics with `exactly_once` or `order_by`, and what it remembers of them.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use super::{Partitions, partitions::Topic};
use crate::{
    kafka::TopicId,
    model::{KeyHash, OnceHeader},
    producer::core::{
        FilterSettings, Now, Recovered, RecoveryId, TopicKey,
        filters::Inherited,
        partition::{OwnedPartition, PartitionQueue},
    },
};

/// A recovery may pass `window_memory` by this share, since full windows still take in their batches in doubt.
const READING_SLACK: usize = 16;

/// What an owner commits for a partition that it has recovered.
pub struct OwnedProgress {
    pub partition: u32,
    pub window_start: i64,
    pub next_offset: i64,
    /// Whether nothing of this owner's, or of an earlier one's, can still reach the log.
    pub is_quiet: bool,
}

#[derive(Debug, PartialEq)]
pub enum NotInherited {
    /// The records are of another life of the topic.
    OtherLog,
    NoRoom,
}

impl Partitions {
    /// With filters, only assigned partitions take events. Partitions that are owned keep their windows.
    pub fn set_filters(&mut self, topic: TopicKey, filters: Option<FilterSettings>) {
        let filters = filters.map(Arc::new);
        if let Some(topic) = self.topics.get_mut(topic) {
            topic.filters = filters.clone();
        }
        for key in self.keys_of(topic) {
            if let (Some(owned), Some(filters)) = (self.queues[key].owned_mut(), &filters) {
                owned.set_settings(filters.clone());
            }
        }
    }

    /// Makes these the topic's owned partitions. Unless `is_continuous`, another replica may have had those that stay.
    pub fn assign(&mut self, topic: TopicKey, assigned: &[u32], is_continuous: bool, now: Now) {
        let Some(filters) = self
            .topics
            .get(topic)
            .and_then(|topic| topic.filters.clone())
        else {
            return;
        };
        if let Some(&highest) = assigned.iter().max() {
            self.queue_key(topic, highest, now.instant);
        }
        for key in self.keys_of(topic) {
            self.update(key, now, |partition, context| {
                let is_assigned = assigned.contains(&partition.index());
                match partition.owned_mut() {
                    None if is_assigned => partition
                        .take_ownership(OwnedPartition::new(filters.clone(), now.instant), context),
                    Some(_) if !is_assigned => partition.give_up(context),
                    Some(owned) if !is_continuous => {
                        owned.mark_takeover();
                        partition.recover(true);
                    }
                    _ => {}
                }
            });
        }
    }

    /// All that is remembered belongs to one life of the topic. An id that outlived it would make an event a
    /// duplicate of a record that no longer exists.
    pub(super) fn follow_topic_id(&mut self, key: TopicKey, id: Option<TopicId>, now: Now) {
        let Some(topic) = self.topics.get_mut(key).filter(|_| id.is_some()) else {
            return;
        };
        let known = std::mem::replace(&mut topic.id, id);
        if known.is_none() || known == id {
            return;
        }
        topic.inherited = Inherited::default();
        for key in self.keys_of(key) {
            self.update(key, now, |partition, _| partition.recover(false));
        }
    }

    pub fn set_overflow_topic(&mut self, topic: TopicKey, overflow: TopicKey) {
        if let Some(overflow) = self.topics.get_mut(overflow) {
            overflow.part_of = Some(topic);
        }
    }

    /// Makes every partition recognise these records of moved keys. They take up to `window_memory` of their own.
    pub fn inherit(
        &mut self,
        topic: TopicKey,
        id: Option<TopicId>,
        records: &[(KeyHash, OnceHeader)],
    ) -> Result<(), NotInherited> {
        let read = self.topics.get(topic).filter(|topic| topic.id == id);
        let whole = read.ok_or(NotInherited::OtherLog)?.part_of.unwrap_or(topic);
        let topic = self.topics.get_mut(whole).ok_or(NotInherited::OtherLog)?;
        let Some(filters) = topic.filters.as_ref().filter(|_| !records.is_empty()) else {
            return Ok(());
        };
        if topic.inherited.bytes() >= filters.window_memory {
            return Err(NotInherited::NoRoom);
        }
        let window_seconds = filters.window.as_secs_f64().ceil() as u32;
        topic.inherited.add(records, window_seconds);
        Ok(())
    }

    /// While a move holds its keys, none of their events may wait for its turn here. The event that it waits for
    /// could be held at a gate, and would be late once this one had been written.
    pub fn set_move_holding(&mut self, topic: TopicKey, is_holding: bool, now: Now) {
        if let Some(topic) = self.topics.get_mut(topic) {
            topic.is_move_holding = is_holding;
        }
        let is_concerned = |(key, other): (TopicKey, &Topic)| {
            (is_holding && (key == topic || other.part_of == Some(topic))).then_some(key)
        };
        let topics = Vec::from_iter(self.topics.iter().filter_map(is_concerned));
        for key in Vec::from_iter(topics.into_iter().flat_map(|topic| self.keys_of(topic))) {
            self.update(key, now, PartitionQueue::hand_back_waiting);
        }
    }

    /// The partitions in which no batch of another replica's, or that this one has given up, can still land.
    pub fn written_only_here(&self, topic: TopicKey, now: Now) -> BTreeSet<u32> {
        let is_only_writer = |partition: &&PartitionQueue| {
            partition
                .owned()
                .is_some_and(|owned| owned.is_only_writer(now.instant))
        };
        let partitions = self.queues_of(topic).filter(is_only_writer);
        partitions.map(PartitionQueue::index).collect()
    }

    /// Charges what a recovery has read so far, and says whether the topic's windows still fit `window_memory`.
    pub fn charge_reading(
        &mut self,
        topic: TopicKey,
        partition: u32,
        id: RecoveryId,
        bytes: usize,
        now: Now,
    ) -> bool {
        let Some(key) = self.queue_key(topic, partition, now.instant) else {
            return true;
        };
        let charge = |partitions: &mut Self, bytes| {
            partitions.update(key, now, |partition, _| {
                partition
                    .owned_mut()
                    .map(|owned| owned.set_read_bytes(id, bytes))
            })
        };
        charge(self, bytes);
        let owned = self.queues_of(topic).filter_map(PartitionQueue::owned);
        let stored: usize = owned.map(OwnedPartition::stored_bytes).sum();
        let filters = self.topics[topic].filters.as_ref();
        let limit = filters.map_or(0, |filters| filters.window_memory);
        let fits = stored <= limit + limit / READING_SLACK;
        if !fits {
            // The recovery frees its ids now, and the others must not give up theirs as well.
            charge(self, 0);
        }
        fits
    }

    pub fn extend_lease(&mut self, topic: TopicKey, until: Instant, now: Now) {
        self.update_owned(topic, now, |owned| owned.extend_lease(until));
    }

    /// Lets the undecided batches finish, and starts no new one until the lease is extended.
    pub fn drain(&mut self, topic: TopicKey, now: Now) {
        self.update_owned(topic, now, OwnedPartition::drain);
    }

    pub fn end_lease(&mut self, topic: TopicKey, now: Now) {
        self.update_owned(topic, now, OwnedPartition::end_lease);
    }

    fn update_owned(&mut self, topic: TopicKey, now: Now, change: impl Fn(&mut OwnedPartition)) {
        for key in self.keys_of(topic) {
            self.update(key, now, |partition, _| partition.owned_mut().map(&change));
        }
    }

    pub fn has_batches(&self, topic: TopicKey) -> bool {
        self.queues_of(topic).any(PartitionQueue::has_batch)
    }

    pub fn on_recovered(
        &mut self,
        topic: TopicKey,
        partition: u32,
        id: RecoveryId,
        recovered: Recovered,
        now: Now,
    ) {
        let Some(key) = self.queue_key(topic, partition, now.instant) else {
            return;
        };
        if !self.queues[key]
            .owned()
            .is_some_and(|owned| owned.awaits(id))
        {
            return;
        }
        // The leader can know of a new life before the metadata does. Every partition is then recovered again.
        self.follow_topic_id(topic, recovered.topic_id, now);
        if recovered.is_new_log && recovered.topic_id.is_none() {
            self.topics[topic].inherited = Inherited::default();
        }
        self.update(key, now, |partition, context| {
            partition.on_recovered(id, recovered, context)
        });
    }

    pub fn progress(&self, topic: TopicKey, now: Now) -> Vec<OwnedProgress> {
        let mut progress = Vec::new();
        for partition in self.queues_of(topic) {
            let Some(owned) = partition.owned() else {
                continue;
            };
            let Some(window) = owned.window() else {
                continue;
            };
            progress.push(OwnedProgress {
                partition: partition.index(),
                window_start: window.start_offset(),
                next_offset: window.next_offset(),
                is_quiet: !partition.has_batch() && owned.has_predecessor_stopped(now.instant),
            });
        }
        progress
    }
}
