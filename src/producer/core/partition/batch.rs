//! A partition's oldest events as one record batch, whichever requests they came from.

use std::{
    collections::VecDeque,
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Context, QueuedEvent};
use crate::{
    kafka::BatchRecords,
    model::{BATCH_OVERHEAD, ErrorCode, KeyHash, Outcome, UNKNOWN_OFFSET},
    producer::core::{
        Counts, LeaseTerm, RequestId,
        filters::{Candidate, Decision, Filters},
        requests::{PendingRequest, PendingRequests},
        sender::MAX_REQUEST_BYTES,
    },
};

/// A broker drops a producer's state `producer.id.expiration.ms` after the largest timestamp of its last batch,
/// not after that batch's arrival. The default is a day. Keyway cannot read the setting, so it assumes only this.
const PRODUCER_STATE_LASTS: Duration = Duration::from_secs(30 * 60);

/// So few that the first are still in the CPU's cache when their turn comes.
const PREFETCHED_EVENTS: usize = 128;
/// A long queue takes several batches, so room is not made for all of it in each.
pub const MAX_RESERVED_RECORDS: usize = 2048;

struct Entry {
    queued: QueuedEvent,
    /// Its record's place in the batch.
    record: u32,
    is_repeat: bool,
}

pub struct ProducerBatch {
    records: Arc<BatchRecords>,
    /// In the order of the queue.
    entries: Vec<Entry>,
    created_at: Instant,
    /// When the first of its requests is answered at the latest.
    first_deadline: Option<Instant>,
    /// Whether each of its requests has no further event for the partition.
    has_whole_requests: bool,
    reserved_window_bytes: usize,
    /// The leases that its requests were placed under.
    leases: Vec<Arc<LeaseTerm>>,
    attempts: u32,
    may_be_in_log: bool,
}

impl ProducerBatch {
    pub fn records(&self) -> &Arc<BatchRecords> {
        &self.records
    }

    pub fn created_at(&self) -> Instant {
        self.created_at
    }

    pub fn reserved_window_bytes(&self) -> usize {
        self.reserved_window_bytes
    }

    pub fn has_leases(&self, now: Instant) -> bool {
        self.leases.iter().all(|lease| lease.is_valid(now))
    }

    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    pub fn begin_attempt(&mut self) -> u32 {
        self.attempts += 1;
        self.attempts
    }

    pub fn cancel_attempt(&mut self) {
        self.attempts -= 1;
    }

    /// Whether an attempt has ended without saying that nothing was stored.
    pub fn may_be_in_log(&self) -> bool {
        self.may_be_in_log
    }

    pub fn mark_may_be_in_log(&mut self) {
        self.may_be_in_log = true;
    }

    /// Whether a later batch may be sent while this one is in flight. That is so only if no event of the later one
    /// can have to follow an event of this one.
    pub fn may_be_overtaken(&self, now: Instant) -> bool {
        // A caller that has been told `unknown` goes on, and its next events belong behind these.
        let no_caller_is_answered = self.first_deadline.is_some_and(|deadline| now < deadline);
        self.attempts == 1 && self.has_whole_requests && no_caller_is_answered
    }

    /// Whether its timestamps are so old that a broker could forget the producer right after storing it.
    pub fn may_be_forgotten(&self, context: &Context) -> bool {
        let oldest_remembered = context.now.epoch_ms - PRODUCER_STATE_LASTS.as_millis() as i64;
        !self.records.is_empty()
            && !context.topic.limits.uses_log_append_time
            && self.records.max_timestamp() < oldest_remembered
    }

    pub fn has_several_requests(&self) -> bool {
        self.entries
            .windows(2)
            .any(|pair| pair[0].queued.event.request != pair[1].queued.event.request)
    }

    pub fn limit_its_requests(&self, most: usize, requests: &mut PendingRequests) {
        for entry in &self.entries {
            requests.limit_batches(entry.queued.event.request, most);
        }
    }

    pub fn finish_written(
        self,
        first_offset: i64,
        counts: &mut Counts,
        requests: &mut PendingRequests,
    ) {
        counts.written_events += self.records.len() as u64;
        counts.written_bytes += self.records.event_bytes();
        counts.late_events += self.records.late_count();
        for entry in self.entries {
            let offset = if first_offset == UNKNOWN_OFFSET {
                UNKNOWN_OFFSET
            } else {
                first_offset + i64::from(entry.record)
            };
            counts.duplicates += u64::from(entry.is_repeat);
            requests.finish(
                entry.queued.event,
                Outcome::Written {
                    offset,
                    duplicate: entry.is_repeat,
                },
            );
        }
    }

    pub fn finish_failed(self, outcome: Outcome, requests: &mut PendingRequests) {
        for entry in self.entries {
            requests.finish(entry.queued.event, outcome);
        }
    }

    /// Puts the events back at the front of the queue, in their order.
    pub fn requeue(self, queue: &mut VecDeque<QueuedEvent>, requests: &mut PendingRequests) {
        for entry in self.entries.into_iter().rev() {
            requests.mark_queued(entry.queued.event);
            queue.push_front(entry.queued);
        }
    }
}

pub struct Built {
    pub batch: Option<ProducerBatch>,
    /// Whether the Produce request had no room for the next event.
    pub is_out_of_room: bool,
}

pub struct BatchBuilder<'a> {
    /// Only an owned partition has any.
    filters: Option<Filters<'a>>,
    records: BatchRecords,
    entries: Vec<Entry>,
    max_message_bytes: usize,
    /// What is left of the Produce request.
    room: usize,
    /// The request of the last record.
    last_request: Option<RequestId>,
    /// Set by a request whose events must go alone.
    only_request: Option<RequestId>,
    first_deadline: Option<Instant>,
    leases: Vec<Arc<LeaseTerm>>,
    /// The last request whose lease was found valid.
    leased_request: Option<RequestId>,
    now: Instant,
    is_move_holding: bool,
}

impl<'a> BatchBuilder<'a> {
    pub fn new(filters: Option<Filters<'a>>, room: usize, context: &Context) -> Self {
        Self {
            filters,
            records: BatchRecords::new(context.now.epoch_ms),
            entries: Vec::new(),
            max_message_bytes: context.topic.limits.max_message_bytes,
            room,
            last_request: None,
            only_request: None,
            first_deadline: None,
            leases: Vec::new(),
            leased_request: None,
            now: context.now.instant,
            is_move_holding: context.is_move_holding,
        }
    }

    pub fn fill(
        mut self,
        queue: &mut VecDeque<QueuedEvent>,
        counts: &mut Counts,
        context: &mut Context,
    ) -> Built {
        let mut is_out_of_room = false;
        let mut checks_log = false;
        self.reserve(queue.len().min(MAX_RESERVED_RECORDS));
        for taken in 0_usize.. {
            if taken.is_multiple_of(PREFETCHED_EVENTS) {
                self.prefetch(queue, context.requests);
            }
            let Some(queued) = self.next_event(queue, context.requests) else {
                break;
            };
            let Some(request) = context.requests.if_queued(queued.event) else {
                continue;
            };
            let size = self.records.size() + request.event(queued.event.slot).wire_size();
            is_out_of_room = size > self.room;

            if is_out_of_room
                || self.is_full(size, queued, request)
                || self.would_split(queued, request)
            {
                queue.push_front(queued);
                break;
            }
            match self.decide(queued, request) {
                Decision::Write { is_late } => {
                    self.add_record(queued, request, is_late);
                    context.requests.mark_in_batch(queued.event);
                }
                Decision::RepeatOf { record } => {
                    self.entries.push(Entry {
                        queued,
                        record,
                        is_repeat: true,
                    });
                    context.requests.mark_in_batch(queued.event);
                }
                Decision::Finish(outcome) => {
                    counts.duplicates += u64::from(outcome.failure().is_none());
                    counts.late_events += u64::from(outcome.failure() == Some(ErrorCode::Late));
                    context.requests.finish(queued.event, outcome);
                }
                Decision::Held => {}
                Decision::HandBack => context.requests.hand_back(queued.event),
                Decision::CheckLogFirst => {
                    // The response to this batch shows where the log ends, even if the batch has no records.
                    checks_log = true;
                    queue.push_front(queued);
                    break;
                }
            }
        }
        let has_whole_requests = self
            .entries
            .chunk_by(|one, next| one.queued.event.request == next.queued.event.request)
            .all(|run| run[run.len() - 1].queued.ends_request);
        let batch = (checks_log || !self.records.is_empty()).then(|| ProducerBatch {
            records: Arc::new(self.records),
            entries: self.entries,
            created_at: context.now.instant,
            first_deadline: self.first_deadline,
            has_whole_requests,
            reserved_window_bytes: self.filters.map_or(0, |filters| filters.reserved_bytes()),
            leases: self.leases,
            attempts: 0,
            may_be_in_log: false,
        });
        Built {
            batch,
            is_out_of_room,
        }
    }

    fn reserve(&mut self, records: usize) {
        self.entries.reserve(records);
        self.records.reserve(records);
    }

    /// Brings the next events into the CPU's cache, and changes nothing. They lie scattered over many requests, so
    /// `fill` would wait for memory at each one. In this short loop, the CPU waits for many at once.
    fn prefetch(&self, queue: &VecDeque<QueuedEvent>, requests: &PendingRequests) {
        let mut id_hashes = Vec::new();
        if self.filters.is_some() {
            id_hashes.reserve(queue.len().min(PREFETCHED_EVENTS));
        }
        for queued in queue.iter().take(PREFETCHED_EVENTS) {
            let Some(request) = requests.if_queued(queued.event) else {
                continue;
            };
            let index = request.index(queued.event.slot);
            black_box(*request.events().get(index));
            let identity = black_box(request.events().identity(index));
            id_hashes.extend(identity.id.map(|id| id.hash));
        }
        if let Some(filters) = &self.filters {
            filters.prefetch(&id_hashes);
        }
    }

    /// Held events whose turn has come go first. Waits end only once all that has arrived has been looked at.
    fn next_event(
        &mut self,
        queue: &mut VecDeque<QueuedEvent>,
        requests: &mut PendingRequests,
    ) -> Option<QueuedEvent> {
        if let Some(filters) = &mut self.filters {
            if queue.is_empty() {
                while let Some((failed, outcome)) = filters.end_next_wait() {
                    if requests.if_queued(failed.event).is_some() {
                        requests.finish(failed.event, outcome);
                    }
                }
            }
            for released in filters.take_released() {
                queue.push_front(released);
            }
        }
        queue.pop_front()
    }

    /// The first event always fits, since one that is too large for the topic is failed and not left waiting.
    fn is_full(&self, size: usize, queued: QueuedEvent, request: &PendingRequest) -> bool {
        if self.records.is_empty() {
            return false;
        }
        let is_over_limit = match request.batch_limit() {
            Some(most) => {
                self.only_request != Some(queued.event.request) || self.records.len() >= most
            }
            None => self.only_request.is_some(),
        };
        // A topic may allow larger batches, but they would only hold up the broker's other partitions.
        is_over_limit || size > self.max_message_bytes.min(MAX_REQUEST_BYTES)
    }

    /// A batch that ends inside a request cannot be overtaken, so it rather ends before one that may not fit.
    /// It does so only once it is half full, since a request's events may be for many partitions.
    fn would_split(&self, queued: QueuedEvent, request: &PendingRequest) -> bool {
        if self.last_request == Some(queued.event.request) || self.filters.is_some() {
            return false;
        }
        let limit = self.max_message_bytes.min(MAX_REQUEST_BYTES).min(self.room);
        !self.records.is_empty()
            && self.records.size() > limit / 2
            && self.records.size() + request.wire_size() > limit
    }

    /// Without its lease, a request's keys may have moved on, and their newer events may be in another partition.
    fn has_lease(&mut self, id: RequestId, request: &PendingRequest) -> bool {
        let Some(lease) = request.lease().filter(|_| self.leased_request != Some(id)) else {
            return true;
        };
        if !lease.is_valid(self.now) {
            return false;
        }
        self.leased_request = Some(id);
        if !self.leases.iter().any(|known| Arc::ptr_eq(known, lease)) {
            self.leases.push(lease.clone());
        }
        true
    }

    fn decide(&mut self, queued: QueuedEvent, request: &PendingRequest) -> Decision {
        if !self.has_lease(queued.event.request, request) {
            return Decision::HandBack;
        }
        let slot = queued.event.slot;
        let event = request.event(slot);
        let mut failure = request.earlier_failure(slot);
        // The topic's limit may have been lowered since the event was admitted.
        if failure.is_none() && BATCH_OVERHEAD + event.wire_size() > self.max_message_bytes {
            failure = Some(ErrorCode::EventTooLarge);
        }
        let failure = failure.map(|code| Decision::Finish(Outcome::NotWritten(code)));
        let Some(filters) = &mut self.filters else {
            return failure.unwrap_or(Decision::Write { is_late: false });
        };

        let identity = request.events().identity(request.index(slot));
        let candidate = Candidate {
            queued,
            arrived: request.arrived(),
            id: identity.id,
            position: identity
                .position
                .map(|position| (KeyHash::of(request.events().key(event)), position)),
            record: self.records.len() as u32,
            is_key_held: self.is_move_holding && event.is_leaving,
        };
        // An event that is already in the log is `written`, whatever has become of the ones before it.
        filters
            .find_duplicate(&candidate)
            .or(failure)
            .unwrap_or_else(|| filters.admit(&candidate))
    }

    fn add_record(&mut self, queued: QueuedEvent, request: &PendingRequest, is_late: bool) {
        let id = Some(queued.event.request);
        if self.last_request != id {
            self.last_request = id;
            self.first_deadline = Some(
                self.first_deadline
                    .map_or(request.deadline(), |first| first.min(request.deadline())),
            );
            self.records.begin_request(request.events().clone());
        }
        if request.batch_limit().is_some() {
            self.only_request = id;
        }
        self.entries.push(Entry {
            queued,
            record: self.records.len() as u32,
            is_repeat: false,
        });
        self.records.push(request.index(queued.event.slot), is_late);
    }
}
