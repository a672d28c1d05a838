//! One partition's queue, and the one batch that it may have in flight.
//!
//! With no second batch behind it, none can overtake one that fails. That is what keeps a key in order, and it
//! rests on nothing that the broker has to remember.

mod batch;
mod owned;
mod waiting;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

pub use self::owned::{OwnedPartition, Recovered, Recovery, RecoveryId};
use self::{
    batch::{BatchBuilder, ProducerBatch},
    waiting::WaitingRequests,
};
use super::{
    Action, Counts, Now, ProduceId, SenderSettings, TopicKey,
    broker::BatchKind,
    filters::InheritedWindows,
    producer_ids::ProducerIds,
    requests::{EventRef, PendingRequests},
};
use crate::{
    kafka::{Address, BaseSequence, PartitionBatch, PartitionResponse, TopicState},
    model::{ErrorCode, Outcome, UNKNOWN_OFFSET},
};

/// After a refusal, the partition gives the metadata cache this long to read the topic's limits again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// A broker that has not answered in this time may no longer be the leader.
const SUSPECT_LEADER_AFTER: Duration = Duration::from_secs(1);

/// What a partition may use of the `Sender` while it is called.
pub struct Context<'a> {
    pub now: Now,
    pub settings: &'a SenderSettings,
    pub topic: &'a TopicState,
    /// What is left of the topic's `window_memory`.
    pub window_room: usize,
    pub inherited: &'a InheritedWindows,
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
}

#[derive(PartialEq)]
enum State {
    /// It has nothing to send, or cannot send now.
    Idle,
    /// It is in its leader's list of ready partitions.
    Ready,
    InFlight {
        id: ProduceId,
        broker: Address,
        sent_at: Instant,
    },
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
    /// The batch that is in flight, waits for a retry, or is in doubt.
    batch: Option<ProducerBatch>,
    /// The numbers of that batch, or else of the next. `None` means that a new sequence must be started.
    sequence: Option<BaseSequence>,
    state: State,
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
            batch: None,
            sequence: None,
            state: State::Idle,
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
        self.queue.push_back(QueuedEvent {
            event,
            wait_is_over: false,
        });
        self.waiting.add(event, memory, now)
    }

    /// The memory of the requests that wait for this partition.
    pub fn waiting_memory(&mut self, requests: &PendingRequests) -> usize {
        self.waiting.memory(requests)
    }

    pub fn oldest_arrival(&self, requests: &PendingRequests) -> Option<Instant> {
        self.waiting.oldest_arrival(requests)
    }

    pub fn has_batch(&self) -> bool {
        self.batch.is_some()
    }

    /// Whether it holds anything that the passing of time could change.
    pub fn is_active(&self) -> bool {
        self.batch.is_some()
            || !self.queue.is_empty()
            || self
                .owned
                .as_ref()
                .is_some_and(OwnedPartition::holds_events)
    }

    pub fn needs_producer_id(&self, producer_ids: &ProducerIds) -> bool {
        self.sequence.is_none() && self.owned.is_none() && producer_ids.current().is_none()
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

    /// Becomes ready if it is idle and can send, and then says which list to join.
    /// Without a writable leader it keeps its events, which can then end `not_written` and not `unknown`.
    pub fn become_ready(
        &mut self,
        topic: &TopicState,
        now: Instant,
    ) -> Option<(Address, BatchKind)> {
        if self.state != State::Idle || now < self.not_before || !topic.is_writable(self.index) {
            return None;
        }
        let kind = self.kind_to_send(now)?;
        let leader = topic.leader(self.index)?.clone();
        self.state = State::Ready;
        Some((leader, kind))
    }

    /// Leaves its leader's list, which the `Sender` has emptied.
    pub fn cancel_ready(&mut self) {
        if self.state == State::Ready {
            self.state = State::Idle;
        }
    }

    fn kind_to_send(&self, now: Instant) -> Option<BatchKind> {
        let kind = if self.batch.is_some() {
            BatchKind::Retry
        } else {
            BatchKind::New
        };
        let has_work = self.batch.is_some() || !self.queue.is_empty();
        let can_send = match &self.owned {
            Some(owned) => owned.may_send(kind, now) && (has_work || owned.has_wait_ended(now)),
            None => has_work,
        };
        can_send.then_some(kind)
    }

    /// The batch to send now, which is a new one unless one is undecided. It may take `room` bytes.
    pub fn take_batch(
        &mut self,
        id: ProduceId,
        broker: &Address,
        room: usize,
        context: &mut Context,
    ) -> Taken {
        if self.state != State::Ready {
            return Taken::NothingToSend;
        }
        if self.needs_producer_id(context.producer_ids) {
            return Taken::NeedsProducerId;
        }
        // The lease may have run out since the partition became ready.
        if self.kind_to_send(context.now.instant).is_none() {
            self.state = State::Idle;
            return Taken::NothingToSend;
        }
        if self.batch.is_none() {
            let is_out_of_room = self.start_batch(room, context);
            if is_out_of_room && self.batch.is_none() {
                return Taken::RequestFull;
            }
        }
        let (Some(batch), Some(base_sequence)) = (&mut self.batch, self.sequence) else {
            self.state = State::Idle;
            return Taken::NothingToSend;
        };
        if batch.records().size() > room {
            return Taken::RequestFull;
        }
        let attempt = batch.begin_attempt();
        self.state = State::InFlight {
            id,
            broker: broker.clone(),
            sent_at: context.now.instant,
        };
        let records = batch.records().clone();
        Taken::Batch {
            batch: PartitionBatch {
                topic: self.topic_name.clone(),
                partition: self.index,
                base_sequence,
                records,
            },
            attempt,
        }
    }

    /// Says whether the next event was left for want of `room`.
    fn start_batch(&mut self, room: usize, context: &mut Context) -> bool {
        let filters = self
            .owned
            .as_mut()
            .and_then(|owned| owned.filters(context.inherited, context.window_room, context.now));
        let built = BatchBuilder::new(filters, room, context).fill(
            &mut self.queue,
            &mut self.counts,
            context,
        );
        self.batch = built.batch;
        let Some(batch) = &self.batch else {
            return built.is_out_of_room;
        };
        if let Some(owned) = &self.owned {
            if let Some(until) = owned.must_wait_for_predecessor(batch, context) {
                self.not_before = until;
                self.requeue_batch(context);
            }
        } else if self.sequence.is_none() {
            self.sequence = context.producer_ids.current().map(BaseSequence::start);
        }
        false
    }

    pub fn on_response(
        &mut self,
        id: ProduceId,
        response: PartitionResponse,
        context: &mut Context,
    ) {
        // The batch may have been given up, or sent to a new leader, while this request was under way.
        if !matches!(self.state, State::InFlight { id: awaited, .. } if awaited == id) {
            return;
        }
        self.state = State::Idle;
        let Some(batch) = &mut self.batch else { return };
        // A broker's refusal speaks only of the copy that it refuses. An earlier one may be in the log all the same.
        let is_only_copy = !batch.may_be_in_log();
        let is_first_attempt = batch.attempts() == 1;
        if is_first_attempt && response != PartitionResponse::NotSent && !batch.records().is_empty()
        {
            self.counts.batches += 1;
        }
        match response {
            PartitionResponse::Written(offset) => self.on_written(offset, context),
            PartitionResponse::AlreadyWritten if self.owned.is_none() => {
                self.on_written(UNKNOWN_OFFSET, context)
            }
            PartitionResponse::NotSent if is_first_attempt => self.requeue_batch(context),
            PartitionResponse::NotSent => {
                batch.cancel_attempt();
                self.retry_later(context);
            }
            PartitionResponse::NotAppended => self.retry_later(context),
            PartitionResponse::Retriable => {
                batch.mark_may_be_in_log();
                self.retry_later(context);
            }
            PartitionResponse::Refused(code) if is_only_copy => self.on_refused(code, context),
            PartitionResponse::OutOfSequence | PartitionResponse::UnknownProducer => {
                if let (PartitionResponse::UnknownProducer, Some(used)) = (response, self.sequence)
                {
                    context.producer_ids.retire_id(used.producer);
                }
                if is_only_copy {
                    self.requeue_batch(context);
                }
                self.start_over(context);
            }
            PartitionResponse::Refused(_)
            | PartitionResponse::AlreadyWritten
            | PartitionResponse::Indeterminate => self.start_over(context),
        }
    }

    fn on_written(&mut self, first_offset: i64, context: &mut Context) {
        let Some(batch) = self.batch.take() else {
            return;
        };
        self.sequence = self
            .sequence
            .map(|sequence| sequence.after(batch.records().len()));
        if let Some(owned) = &mut self.owned {
            owned.on_written(&batch, first_offset, context.now);
        }
        batch.finish_written(first_offset, &mut self.counts, context.requests);
    }

    /// A broker refuses a batch whole, so the guilty request has to be found before anything fails.
    fn on_refused(&mut self, code: ErrorCode, context: &mut Context) {
        self.pause_after_failure(context);
        let Some(batch) = &self.batch else { return };
        let count = batch.records().len();
        let batch_limit = if code.retryable() {
            None
        } else if batch.has_several_requests() {
            Some(usize::MAX)
        } else if code == ErrorCode::EventTooLarge && count > 1 {
            Some(count / 2)
        } else {
            None
        };
        match batch_limit {
            Some(most) => {
                batch.limit_its_requests(most, context.requests);
                self.requeue_batch(context);
            }
            None => self.fail_batch(Outcome::NotWritten(code), context),
        }
    }

    fn retry_later(&mut self, context: &mut Context) {
        let Some(batch) = &self.batch else { return };
        context.doubts.leaders = true;
        self.not_before = context.now.instant + context.settings.retry.after(batch.attempts());
        if batch.records().is_empty() {
            self.requeue_batch(context);
        } else if batch.may_be_in_log()
            && (self.sequence.is_none() || batch.may_be_forgotten(context))
        {
            // A retry is safe only while the broker still knows the batch's numbers. Otherwise it is stored twice.
            self.start_over(context);
        }
    }

    /// Gives up the current numbers. If there is a batch, nothing that a broker could answer would settle it.
    fn start_over(&mut self, context: &mut Context) {
        self.counts.new_epochs += 1;
        let used = self.sequence.take();
        if let Some(owned) = &mut self.owned {
            // The batch stays: once the partition is fenced, the log says whether it was written.
            owned.request_recovery(used.filter(|_| self.batch.is_some()));
            return;
        }
        if let Some(used) = used {
            context.producer_ids.retire_epoch(used.producer);
        }
        self.fail_batch(Outcome::Unknown(ErrorCode::DeliveryInterrupted), context);
        self.pause_after_failure(context);
    }

    fn pause_after_failure(&mut self, context: &mut Context) {
        self.not_before = context.now.instant + PAUSE_AFTER_FAILURE;
        context.doubts.configs = true;
    }

    fn fail_batch(&mut self, outcome: Outcome, context: &mut Context) {
        if let Some(batch) = self.batch.take() {
            batch.finish_failed(outcome, context.requests);
        }
    }

    /// Only for a batch that is certainly not in the log.
    fn requeue_batch(&mut self, context: &mut Context) {
        if let Some(batch) = self.batch.take() {
            batch.requeue(&mut self.queue, context.requests);
        }
    }

    /// Does what only the passing of time asks for.
    pub fn on_tick(&mut self, context: &mut Context) {
        let now = context.now.instant;
        if self
            .batch
            .as_ref()
            .is_some_and(|batch| now >= batch.created_at() + context.settings.abandon_after)
        {
            self.state = State::Idle;
            if self.sequence.is_some() {
                self.start_over(context);
            }
            self.fail_batch(Outcome::Unknown(ErrorCode::DeliveryInterrupted), context);
        }
        if let State::InFlight {
            id,
            broker,
            sent_at,
        } = &self.state
            && now >= *sent_at + SUSPECT_LEADER_AFTER
        {
            context.doubts.leaders = true;
            if context
                .topic
                .leader(self.index)
                .is_some_and(|leader| leader != broker)
            {
                // The old leader may never answer. Its copy has the same numbers as the retry, so both can arrive.
                self.on_response(*id, PartitionResponse::Retriable, context);
            }
        }
        // A stalled queue must let go of the requests whose deadline has passed.
        while self
            .queue
            .pop_front_if(|queued| context.requests.is_decided(queued.event))
            .is_some()
        {}
        self.waiting.forget_decided(context.requests);
    }

    /// The producer id may now be another producer's, so no more may be sent under it.
    pub fn on_cluster_changed(&mut self, context: &mut Context) {
        let Some(used) = self.sequence.take() else {
            return;
        };
        context.producer_ids.retire_id(used.producer);
        if let Some(owned) = &mut self.owned {
            owned.request_recovery(Some(used).filter(|_| self.batch.is_some()));
        } else if !matches!(self.state, State::InFlight { .. }) {
            self.fail_batch(Outcome::Unknown(ErrorCode::DeliveryInterrupted), context);
        } else if let Some(batch) = &mut self.batch {
            // Its response may still say that it was written. Any other response now ends it.
            batch.mark_may_be_in_log();
        }
    }

    /// Before the partition is dropped or gets another kind of writer, which starts at sequence 0 again.
    pub fn retire_sequence(&mut self, producer_ids: &mut ProducerIds) {
        if let Some(used) = self.sequence.take() {
            producer_ids.retire_epoch(used.producer);
        }
    }
}

/// What only owned partitions do.
impl PartitionQueue {
    pub fn owned(&self) -> Option<&OwnedPartition> {
        self.owned.as_ref()
    }

    pub fn owned_mut(&mut self) -> Option<&mut OwnedPartition> {
        self.owned.as_mut()
    }

    /// What the window takes, with what the undecided batch will add to it.
    pub fn window_bytes(&self) -> usize {
        let Some(owned) = &self.owned else { return 0 };
        owned.window_bytes()
            + self
                .batch
                .as_ref()
                .map_or(0, ProducerBatch::reserved_window_bytes)
    }

    pub fn take_ownership(&mut self, owned: OwnedPartition, context: &mut Context) {
        self.give_up(context);
        self.owned = Some(owned);
    }

    /// Hands back every event that is certainly not written, for another owner to take.
    pub fn give_up(&mut self, context: &mut Context) {
        self.state = State::Idle;
        self.retire_sequence(context.producer_ids);
        self.fail_batch(Outcome::Unknown(ErrorCode::DeliveryInterrupted), context);
        for queued in self.queue.drain(..) {
            context.requests.hand_back(queued.event);
        }
        if let Some(owned) = self.owned.take() {
            for queued in owned.held_events() {
                context.requests.hand_back(queued.event);
            }
        }
    }

    /// Fences and reads again, since someone else may have written. The window may be kept unless the log is new.
    pub fn recover(&mut self, keeps_window: bool) {
        let Some(owned) = &mut self.owned else { return };
        owned.request_recovery(self.sequence.filter(|_| self.batch.is_some()));
        if !keeps_window {
            owned.forget_window();
        }
    }

    /// Starts the recovery that was asked for, once no response is awaited.
    pub fn start_recovery(&mut self, id: RecoveryId, context: &mut Context) {
        if matches!(self.state, State::InFlight { .. }) {
            return;
        }
        if let Some(recovery) = self
            .owned
            .as_mut()
            .and_then(|owned| owned.start_recovery(id, context.now.instant))
        {
            self.sequence = None;
            context.actions.push_back(Action::Recover(Recovery {
                topic: self.topic_key,
                partition: self.index,
                ..recovery
            }));
        }
    }

    pub fn on_recovered(&mut self, id: RecoveryId, recovered: Recovered, context: &mut Context) {
        let producer = recovered.producer;
        let batch_offset = recovered.batch_offset;
        if !self
            .owned
            .as_mut()
            .is_some_and(|owned| owned.on_recovered(id, recovered, context.now.instant))
        {
            return;
        }
        self.sequence = Some(BaseSequence::start(producer));
        match (self.batch.take(), batch_offset) {
            (Some(batch), Some(offset)) => {
                batch.finish_written(offset, &mut self.counts, context.requests)
            }
            (Some(batch), None) => batch.requeue(&mut self.queue, context.requests),
            (None, _) => {}
        }
    }
}
