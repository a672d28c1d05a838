//! One partition's queue, and the batches that it has under way.
//!
//! Each of the partition's producers has at most one batch in flight, and a request's events are in one undecided
//! batch at a time. So no event can overtake an earlier one of its request that fails. That is what keeps a key in
//! order, and it rests on nothing that the broker has to remember.
//!
//! A partition usually has one producer. With a distant leader, a plain topic's has several, each with its own
//! producer id, so that a request need not wait for the round trip of another that it has no order with.

mod batch;
mod owned;
mod producer;
mod recovery;
mod responses;
mod waiting;

use std::{collections::VecDeque, sync::Arc, time::Instant};

pub use self::owned::{OwnedPartition, Recovered, Recovery, RecoveryId};
use self::{
    batch::{BatchBuilder, MAX_RESERVED_RECORDS},
    producer::{InFlight, Producer},
    waiting::WaitingRequests,
};
use super::{
    Action, Counts, Now, ProduceId, SenderSettings, TopicKey,
    broker::BatchKind,
    filters::{Inherited, Room},
    producer_ids::ProducerIds,
    requests::{EventRef, PendingRequests},
};
use crate::kafka::{Address, BaseSequence, PartitionBatch, TopicId, TopicState};

/// What a partition may use of the `Sender` while it is called.
pub struct Context<'a> {
    pub now: Now,
    pub settings: &'a SenderSettings,
    pub topic: &'a TopicState,
    /// The life of the topic that the windows describe.
    pub topic_id: Option<TopicId>,
    /// What is left of the topic's `window_memory`.
    pub window_room: usize,
    pub inherited: &'a Inherited,
    /// Whether a move holds the keys that leave the topic's partitions.
    pub is_move_holding: bool,
    pub requests: &'a mut PendingRequests,
    pub producer_ids: &'a mut ProducerIds,
    pub actions: &'a mut VecDeque<Action>,
    /// Set when the leaders, or the topic's configuration, should be read again.
    pub doubts: &'a mut Doubts,
}

#[derive(Default)]
pub struct Doubts {
    pub leaders: bool,
    pub configs: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct QueuedEvent {
    pub event: EventRef,
    /// Whether it has been held for `order_by.wait` already.
    pub wait_is_over: bool,
    /// Whether it is its request's last event for this partition.
    pub ends_request: bool,
}

/// The Produce request that is being filled.
pub struct Outgoing<'a> {
    pub id: ProduceId,
    pub broker: &'a Address,
    pub kind: BatchKind,
    /// How many bytes it still takes.
    pub room: usize,
    /// How many batches a partition may have in flight with this broker.
    pub max_in_flight: usize,
}

pub enum Taken {
    Batch { batch: PartitionBatch, attempt: u32 },
    NothingToSend,
    RequestFull,
    NeedsProducerId,
}

pub struct PartitionQueue {
    pub topic_key: TopicKey,
    topic_name: Arc<str>,
    index: u32,
    queue: VecDeque<QueuedEvent>,
    waiting: WaitingRequests,
    /// By their number in `ProducerIds`. There is always the first, and an owned partition uses no other.
    producers: Vec<Producer>,
    /// Whether it is in one of its leader's lists of ready partitions.
    is_ready: bool,
    not_before: Instant,
    /// Set while this replica owns a partition of a topic with `exactly_once` or `order_by`.
    owned: Option<OwnedPartition>,
    counts: Counts,
}

impl PartitionQueue {
    pub fn new(topic_key: TopicKey, topic_name: Arc<str>, index: u32, now: Instant) -> Self {
        Self {
            topic_key,
            topic_name,
            index,
            queue: VecDeque::new(),
            waiting: WaitingRequests::default(),
            producers: vec![Producer::default()],
            is_ready: false,
            not_before: now,
            owned: None,
            counts: Counts::default(),
        }
    }

    pub fn topic_name(&self) -> &Arc<str> {
        &self.topic_name
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// Says whether this is the request's first event here.
    pub fn push(&mut self, event: EventRef, memory: usize, now: Instant) -> bool {
        let is_first = self.waiting.add(event, memory, now);
        if !is_first && let Some(previous) = self.queue.back_mut() {
            previous.ends_request = false;
        }
        self.queue.push_back(QueuedEvent {
            event,
            wait_is_over: false,
            ends_request: true,
        });
        is_first
    }

    /// Whether the requests that wait for this partition hold more memory than `limit`.
    pub fn holds_more_than(&mut self, limit: usize, requests: &PendingRequests) -> bool {
        self.waiting.hold_more_than(limit, requests)
    }

    pub fn oldest_arrival(&self, requests: &PendingRequests) -> Option<Instant> {
        self.waiting.oldest_arrival(requests)
    }

    pub fn has_batch(&self) -> bool {
        self.producers
            .iter()
            .any(|producer| producer.batch.is_some())
    }

    /// Whether it holds anything that the passing of time could change.
    pub fn is_active(&self) -> bool {
        !self.queue.is_empty()
            || self.has_batch()
            || self
                .owned
                .as_ref()
                .is_some_and(OwnedPartition::holds_events)
    }

    pub fn needs_producer_id(&self, producer_ids: &ProducerIds) -> bool {
        let number = self.next_producer();
        let has_sequence = self
            .producers
            .get(number)
            .is_some_and(|producer| producer.sequence.is_some());
        !has_sequence && self.owned.is_none() && producer_ids.current(number).is_none()
    }

    pub fn report_counts(&mut self, actions: &mut VecDeque<Action>) {
        if self.counts != Counts::default() {
            actions.push_back(Action::Count {
                topic: self.topic_key,
                partition: self.index,
                counts: std::mem::take(&mut self.counts),
            });
        }
    }

    /// Becomes ready if it can send, and then says which list to join.
    /// Without a writable leader it keeps its events, which can then end `not_written` and not `unknown`.
    pub fn become_ready(
        &mut self,
        topic: &TopicState,
        max_in_flight: impl Fn(&Address) -> usize,
        now: Instant,
    ) -> Option<(Address, BatchKind)> {
        if self.is_ready || !topic.is_writable(self.index) {
            return None;
        }
        let leader = topic.leader(self.index)?;
        let kind = self.kind_to_send(max_in_flight(leader), now)?;
        self.is_ready = true;
        Some((leader.clone(), kind))
    }

    /// Leaves its leader's list, which the `Sender` has emptied.
    pub fn cancel_ready(&mut self) {
        self.is_ready = false;
    }

    /// The producer whose turn it is. It is one past the last if all are busy.
    fn next_producer(&self) -> usize {
        let find = |is_wanted: fn(&Producer) -> bool| self.producers.iter().position(is_wanted);
        find(Producer::awaits_retry)
            .or_else(|| find(|producer| producer.has_abandoned_batch))
            .or_else(|| find(|producer| producer.batch.is_none()))
            .unwrap_or(self.producers.len())
    }

    fn kind_to_send(&self, max_in_flight: usize, now: Instant) -> Option<BatchKind> {
        let in_flight = self
            .producers
            .iter()
            .filter(|producer| producer.in_flight.is_some())
            .count();
        let may_overlap = || {
            in_flight < max_in_flight
                && self.owned.is_none()
                && self
                    .producers
                    .iter()
                    .all(|producer| producer.may_be_overtaken(now))
        };
        if now < self.not_before || (in_flight > 0 && !may_overlap()) {
            return None;
        }
        let is_retry = self.producers.iter().any(Producer::awaits_retry);
        let kind = if is_retry {
            BatchKind::Retry
        } else {
            BatchKind::New
        };
        let has_work = is_retry || !self.queue.is_empty();
        let can_send = match &self.owned {
            Some(owned) => owned.may_send(kind, now) && (has_work || owned.has_wait_ended(now)),
            None => has_work,
        };
        can_send.then_some(kind)
    }

    /// The batch to send now, which is a new one unless one awaits a retry.
    pub fn take_batch(&mut self, request: &Outgoing, context: &mut Context) -> Taken {
        let now = context.now.instant;
        // A lease may have run out, or another batch may have failed, since the partition became ready.
        let taken = if !self.is_ready
            || self.kind_to_send(request.max_in_flight, now) != Some(request.kind)
        {
            Taken::NothingToSend
        } else if self.needs_producer_id(context.producer_ids) {
            Taken::NeedsProducerId
        } else {
            self.send_with(self.next_producer(), request, context)
        };
        self.is_ready = matches!(taken, Taken::RequestFull | Taken::NeedsProducerId);
        taken
    }

    fn send_with(&mut self, number: usize, request: &Outgoing, context: &mut Context) -> Taken {
        if number == self.producers.len() {
            self.producers.push(Producer::default());
        }
        let batch = self.producers[number].batch.as_ref();
        if batch.is_some_and(|batch| !batch.has_leases(context.now.instant)) {
            self.withdraw_batch(number, context);
            return Taken::NothingToSend;
        }
        if self.producers[number].batch.is_none() {
            let is_out_of_room = self.start_batch(number, request.room, context);
            if is_out_of_room {
                return Taken::RequestFull;
            }
        }
        let producer = &mut self.producers[number];
        let (Some(batch), Some(base_sequence)) = (&mut producer.batch, producer.sequence) else {
            return Taken::NothingToSend;
        };
        if batch.records().size() > request.room {
            return Taken::RequestFull;
        }
        let attempt = batch.begin_attempt();
        producer.in_flight = Some(InFlight {
            id: request.id,
            broker: request.broker.clone(),
            sent_at: context.now.instant,
        });
        let batch = PartitionBatch {
            topic: self.topic_name.clone(),
            partition: self.index,
            base_sequence,
            records: batch.records().clone(),
        };
        Taken::Batch { batch, attempt }
    }

    /// Says whether there is no batch for want of `room`.
    fn start_batch(&mut self, number: usize, room: usize, context: &mut Context) -> bool {
        let filter_room = Room {
            window_bytes: context.window_room,
            records: self.queue.len().min(MAX_RESERVED_RECORDS),
        };
        let filters = self
            .owned
            .as_mut()
            .and_then(|owned| owned.filters(context.inherited, filter_room, context.now));
        let built = BatchBuilder::new(filters, room, context).fill(
            &mut self.queue,
            &mut self.counts,
            context,
        );
        let producer = &mut self.producers[number];
        producer.batch = built.batch;
        let Some(batch) = &producer.batch else {
            return built.is_out_of_room;
        };
        if let Some(owned) = &self.owned {
            if let Some(until) = owned.must_wait_for_predecessor(batch, context) {
                self.not_before = until;
                self.requeue_batch(number, context);
            }
        } else if producer.sequence.is_none() {
            producer.sequence = context
                .producer_ids
                .current(number)
                .map(BaseSequence::start);
        }
        false
    }
}
