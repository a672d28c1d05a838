//! The `Sender`'s topics and their partition queues, with the state that those share.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use slotmap::{SecondaryMap, SlotMap};

use super::PartitionOverloaded;
use crate::{
    kafka::{Address, PartitionBatch, ProducerIdAndEpoch, TopicId, TopicState},
    model::{ErrorCode, Event, Outcome},
    producer::core::{
        Action, FilterSettings, Now, PartitionKey, PendingEvents, RecoveryId, RequestId,
        SenderSettings, TopicKey,
        broker::BatchKind,
        filters::Inherited,
        partition::{Context, Doubts, PartitionQueue},
        producer_ids::ProducerIds,
        requests::{EventRef, PendingRequests},
    },
};

pub(super) struct Topic {
    name: Arc<str>,
    state: Arc<TopicState>,
    /// The last id that the topic was seen with, which outlasts a time when it is missing.
    pub id: Option<TopicId>,
    /// By partition number, as far as any has been used.
    pub partitions: Vec<PartitionKey>,
    /// Set on a topic that only a partition's owner may write to.
    pub filters: Option<Arc<FilterSettings>>,
    window_bytes: usize,
    pub inherited: Inherited,
    /// For an overflow topic, the topic that its keys come from and go to. That one has the ids of both.
    pub part_of: Option<TopicKey>,
    pub is_move_holding: bool,
}

#[derive(Default)]
pub struct TopicStatus {
    /// For each partition, when its oldest undecided event arrived.
    pub oldest_arrivals: Vec<Option<Instant>>,
    pub assigned_partitions: Vec<u32>,
    /// How many of those are fenced and have their window.
    pub recovered_partitions: usize,
    pub held_events: usize,
    pub window_bytes: usize,
}

pub struct Partitions {
    settings: SenderSettings,
    pub(super) topics: SlotMap<TopicKey, Topic>,
    pub(super) queues: SlotMap<PartitionKey, PartitionQueue>,
    /// The queues that have held anything since the last tick.
    active: SecondaryMap<PartitionKey, ()>,
    /// The queues that may have become ready. One can be listed twice.
    changed: Vec<PartitionKey>,
    requests: PendingRequests,
    producer_ids: ProducerIds,
    actions: VecDeque<Action>,
    doubts: Doubts,
    updates: u64,
    fenced_writers: isize,
}

impl Partitions {
    pub(super) fn new(settings: SenderSettings) -> Self {
        Self {
            settings,
            topics: SlotMap::default(),
            queues: SlotMap::default(),
            active: SecondaryMap::default(),
            changed: Vec::new(),
            requests: PendingRequests::default(),
            producer_ids: ProducerIds::default(),
            actions: VecDeque::new(),
            doubts: Doubts::default(),
            updates: 0,
            fenced_writers: 0,
        }
    }

    pub fn settings(&self) -> &SenderSettings {
        &self.settings
    }

    pub fn set_settings(&mut self, settings: SenderSettings) {
        self.settings = settings;
    }

    pub fn add_topic(&mut self, name: Arc<str>, state: Arc<TopicState>) -> TopicKey {
        let id = state.id();
        self.topics.insert(Topic {
            name,
            state,
            id,
            partitions: Vec::new(),
            filters: None,
            window_bytes: 0,
            inherited: Inherited::default(),
            part_of: None,
            is_move_holding: false,
        })
    }

    pub fn remove_topic(&mut self, topic: TopicKey, now: Now) {
        for key in self.keys_of(topic) {
            self.update(key, now, PartitionQueue::give_up);
            self.queues.remove(key);
            self.active.remove(key);
        }
        self.topics.remove(topic);
    }

    pub fn on_metadata(&mut self, key: TopicKey, state: Arc<TopicState>, now: Now) {
        let Some(topic) = self.topics.get_mut(key) else {
            return;
        };
        let id = state.id();
        topic.state = state;
        self.follow_topic_id(key, id, now);
        // A partition that had no leader may have become ready.
        for key in self.keys_of(key) {
            self.update(key, now, |_, _| {});
        }
    }

    /// Drops every producer id, since a connection has led to what may be another cluster.
    pub fn on_cluster_changed(&mut self, now: Now) {
        for key in Vec::from_iter(self.queues.keys()) {
            self.update(key, now, PartitionQueue::on_cluster_changed);
        }
        self.producer_ids = ProducerIds::default();
    }

    pub fn status(&self, topic: TopicKey) -> TopicStatus {
        let mut status = TopicStatus::default();
        for partition in self.queues_of(topic) {
            status
                .oldest_arrivals
                .push(partition.oldest_arrival(&self.requests));
            status.window_bytes += partition.window_bytes();
            let Some(owned) = partition.owned() else {
                continue;
            };
            status.assigned_partitions.push(partition.index());
            status.recovered_partitions += usize::from(owned.window().is_some());
            status.held_events += owned
                .held_events()
                .filter(|held| !self.requests.is_decided(held.event))
                .count();
        }
        status
    }

    pub(super) fn keys_of(&self, topic: TopicKey) -> Vec<PartitionKey> {
        self.topics
            .get(topic)
            .map(|topic| topic.partitions.clone())
            .unwrap_or_default()
    }

    pub(super) fn queues_of(&self, topic: TopicKey) -> impl Iterator<Item = &PartitionQueue> {
        self.topics
            .get(topic)
            .into_iter()
            .flat_map(|topic| &topic.partitions)
            .map(|&key| &self.queues[key])
    }

    /// Makes the queue on first use. `None` if the topic has been removed.
    pub(super) fn queue_key(
        &mut self,
        topic_key: TopicKey,
        partition: u32,
        now: Instant,
    ) -> Option<PartitionKey> {
        let topic = self.topics.get_mut(topic_key)?;
        while topic.partitions.len() <= partition as usize {
            let queue = PartitionQueue::new(
                topic_key,
                topic.name.clone(),
                topic.partitions.len() as u32,
                now,
            );
            topic.partitions.push(self.queues.insert(queue));
        }
        Some(topic.partitions[partition as usize])
    }

    /// Every change to a queue goes through here, so that what follows from it is never forgotten.
    pub(super) fn update<R>(
        &mut self,
        key: PartitionKey,
        now: Now,
        change: impl FnOnce(&mut PartitionQueue, &mut Context) -> R,
    ) -> Option<R> {
        let partition = self.queues.get_mut(key)?;
        let topic = &self.topics[partition.topic_key];
        let whole = topic
            .part_of
            .and_then(|whole| self.topics.get(whole))
            .unwrap_or(topic);
        let window_memory = topic
            .filters
            .as_ref()
            .map_or(0, |filters| filters.window_memory);
        let mut context = Context {
            now,
            settings: &self.settings,
            topic: &topic.state,
            topic_id: topic.id,
            is_move_holding: whole.is_move_holding,
            inherited: &whole.inherited,
            window_room: window_memory.saturating_sub(topic.window_bytes),
            requests: &mut self.requests,
            producer_ids: &mut self.producer_ids,
            actions: &mut self.actions,
            doubts: &mut self.doubts,
        };
        let window_bytes_before = partition.window_bytes();
        let result = change(partition, &mut context);
        self.updates += 1;
        partition.start_recovery(RecoveryId(self.updates), &mut context);
        partition.report_counts(&mut self.actions);
        let topic = &mut self.topics[partition.topic_key];
        topic.window_bytes = topic.window_bytes + partition.window_bytes() - window_bytes_before;
        if partition.is_active() {
            self.changed.push(key);
        }
        Some(result)
    }

    pub(super) fn submit(
        &mut self,
        pending: PendingEvents,
        now: Now,
    ) -> Result<RequestId, PartitionOverloaded> {
        let mut destinations = Vec::with_capacity(pending.indexes.len());
        for &index in &pending.indexes {
            destinations.push(self.destination(
                pending.events.get(index),
                &pending,
                now.instant,
            )?);
        }
        let memory = pending.memory;
        let request = self.requests.insert(pending, now.instant);
        for (slot, destination) in (0..).zip(destinations) {
            let event = EventRef { request, slot };
            match destination {
                Destination::Queue(key) => {
                    if self.queues[key].push(event, memory, now.instant) {
                        self.active.insert(key, ());
                        self.changed.push(key);
                    }
                }
                Destination::NotOwned => self.requests.hand_back(event),
                Destination::TopicRemoved => self
                    .requests
                    .finish(event, Outcome::NotWritten(ErrorCode::TopicUnavailable)),
            }
        }
        Ok(request)
    }

    fn destination(
        &mut self,
        event: &Event,
        pending: &PendingEvents,
        now: Instant,
    ) -> Result<Destination, PartitionOverloaded> {
        let topic_key = pending.topics[event.target as usize];
        let Some(topic) = self.topics.get(topic_key) else {
            return Ok(Destination::TopicRemoved);
        };
        if topic.filters.is_some() {
            let known = topic.partitions.get(event.partition as usize);
            if known.is_none_or(|&key| self.queues[key].owned().is_none()) {
                return Ok(Destination::NotOwned);
            }
        }
        let Some(key) = self.queue_key(topic_key, event.partition, now) else {
            return Ok(Destination::TopicRemoved);
        };
        // A partition may hold no more than is left free, so that a dead one leaves room for the others.
        let limit = pending.free_memory.saturating_sub(pending.memory);
        if self.queues[key].holds_more_than(limit, &self.requests) {
            return Err(PartitionOverloaded(event.partition));
        }
        Ok(Destination::Queue(key))
    }

    pub(super) fn take_ready(
        &mut self,
        max_in_flight: impl Fn(&Address) -> usize,
        now: Instant,
    ) -> impl Iterator<Item = (PartitionKey, Address, BatchKind)> {
        let queues = &mut self.queues;
        let topics = &self.topics;
        self.changed.drain(..).filter_map(move |key| {
            let partition = queues.get_mut(key)?;
            let (leader, kind) =
                partition.become_ready(&topics[partition.topic_key].state, &max_in_flight, now)?;
            Some((key, leader, kind))
        })
    }

    pub(super) fn cancel_ready(&mut self, key: PartitionKey) {
        if let Some(partition) = self.queues.get_mut(key) {
            partition.cancel_ready();
            self.changed.push(key);
        }
    }

    /// Whether a batch for this queue's partition in Kafka is among these. A copier writes through a topic of its own,
    /// so two queues can be for one partition, and a broker would answer for only one of their batches.
    pub(super) fn is_among(&self, key: PartitionKey, batches: &[PartitionBatch]) -> bool {
        let Some(queue) = self.queues.get(key).filter(|_| self.fenced_writers > 0) else {
            return false;
        };
        batches
            .iter()
            .any(|batch| batch.partition == queue.index() && batch.topic == *queue.topic_name())
    }

    /// For a topic that is added a second time, to be written under a fence of its own.
    pub fn count_fenced_writer(&mut self, change: isize) {
        self.fenced_writers += change;
    }

    /// The partition's topic, and whether it cannot send without a new producer id.
    pub(super) fn needs_of(&self, key: PartitionKey) -> Option<(&Arc<str>, bool)> {
        let partition = self.queues.get(key)?;
        Some((
            partition.topic_name(),
            partition.needs_producer_id(&self.producer_ids),
        ))
    }

    pub(super) fn on_tick(&mut self, now: Now) {
        self.requests.expire(now.instant);
        // Answering comes first: an event that is requeued must find its request marked as answered.
        self.report_requests();
        for key in Vec::from_iter(self.active.keys()) {
            self.update(key, now, PartitionQueue::on_tick);
            if !self.queues[key].is_active() {
                self.active.remove(key);
            }
        }
    }

    pub(super) fn tidy(&mut self, now: Now) {
        for topic in self.topics.values_mut() {
            topic.inherited.expire(now.epoch_seconds());
        }
        let owned = self
            .queues
            .iter()
            .filter(|(_, partition)| partition.owned().is_some());
        for key in Vec::from_iter(owned.map(|(key, _)| key)) {
            self.update(key, now, |partition, context| {
                let has_room = context.window_room > 0;
                if partition
                    .owned_mut()
                    .is_some_and(|owned| owned.tidy(has_room, now))
                {
                    partition.recover(true);
                }
            });
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.active.is_empty()
    }

    /// Says how many requests were answered or released.
    pub(super) fn report_requests(&mut self) -> usize {
        let count = self.requests.due_count();
        self.requests.report_due(&mut self.actions);
        count
    }

    pub(super) fn offer_producer_id(&mut self, producer: ProducerIdAndEpoch) {
        self.producer_ids
            .offer(producer, self.settings.max_connections_per_broker);
    }

    pub(super) fn lacks_producer_ids(&self, wanted: usize) -> bool {
        self.producer_ids.first_missing(wanted).is_some()
    }

    pub(super) fn doubts(&mut self) -> &mut Doubts {
        &mut self.doubts
    }

    pub(super) fn push_action(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(super) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}

enum Destination {
    Queue(PartitionKey),
    NotOwned,
    TopicRemoved,
}
