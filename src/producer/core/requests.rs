//! The requests that the `Sender` is working on: where each event stands, and when its caller is answered.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use slotmap::SlotMap;

use super::{Action, LeaseTerm, TopicKey};
use crate::model::{Attempt, ErrorCode, Event, Events, FailedKeys, Outcome};

slotmap::new_key_type! {
    pub struct RequestId;
}

/// Events of one request that this replica should write.
pub struct PendingEvents {
    pub events: Arc<Events>,
    /// Which of them, in the order sent.
    pub indexes: Vec<u32>,
    /// The topic of each `Target`.
    pub topics: [TopicKey; 3],
    pub deadline: Instant,
    /// The lease under which they were placed. There is none without a fleet.
    pub lease: Option<Arc<LeaseTerm>>,
    /// The request's share of the memory budget, and what is left free of that budget.
    pub memory: usize,
    pub free_memory: usize,
}

/// One event of a pending request. It may outlive the request, and then refers to nothing.
#[derive(Clone, Copy, Debug)]
pub struct EventRef {
    pub request: RequestId,
    /// A place in the request's `indexes`.
    pub slot: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Certainly not in the log.
    Queued,
    /// In a batch, so that it may be in the log.
    InBatch,
    Decided(Attempt),
}

pub struct PendingRequest {
    pending: PendingEvents,
    arrived: Instant,
    wire_size: usize,
    stages: Vec<Stage>,
    undecided: usize,
    failed_keys: FailedKeys,
    /// After a refusal, the request's events go in batches of their own, of at most this many.
    batch_limit: Option<usize>,
    is_answered: bool,
    late_outcomes: [u64; 3],
}

impl PendingRequest {
    pub fn events(&self) -> &Arc<Events> {
        &self.pending.events
    }

    pub fn index(&self, slot: u32) -> u32 {
        self.pending.indexes[slot as usize]
    }

    pub fn event(&self, slot: u32) -> &Event {
        self.events().get(self.index(slot))
    }

    pub fn arrived(&self) -> Instant {
        self.arrived
    }

    pub fn deadline(&self) -> Instant {
        self.pending.deadline
    }

    pub fn lease(&self) -> Option<&Arc<LeaseTerm>> {
        self.pending.lease.as_ref()
    }

    /// Of all its events, whichever partitions they are for.
    pub fn wire_size(&self) -> usize {
        self.wire_size
    }

    pub fn batch_limit(&self) -> Option<usize> {
        self.batch_limit
    }

    /// The code that the event must fail with, since an earlier one of its key has failed.
    pub fn earlier_failure(&self, slot: u32) -> Option<ErrorCode> {
        self.failed_keys.code_for(self.events(), self.index(slot))
    }
}

#[derive(Default)]
pub struct PendingRequests {
    requests: SlotMap<RequestId, PendingRequest>,
    /// Requests that have something to report: all is decided, or the deadline has passed.
    due: VecDeque<RequestId>,
}

impl PendingRequests {
    pub fn insert(&mut self, pending: PendingEvents, now: Instant) -> RequestId {
        let count = pending.indexes.len();
        let wire_size = pending
            .indexes
            .iter()
            .map(|&index| pending.events.get(index).wire_size())
            .sum();
        let id = self.requests.insert(PendingRequest {
            pending,
            wire_size,
            arrived: now,
            stages: vec![Stage::Queued; count],
            undecided: count,
            failed_keys: FailedKeys::default(),
            batch_limit: None,
            is_answered: false,
            late_outcomes: [0; 3],
        });
        if count == 0 {
            self.due.push_back(id);
        }
        id
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn due_count(&self) -> usize {
        self.due.len()
    }

    /// The event's request, if the event still waits to be put in a batch.
    pub fn if_queued(&self, event: EventRef) -> Option<&PendingRequest> {
        self.requests
            .get(event.request)
            .filter(|request| request.stages[event.slot as usize] == Stage::Queued)
    }

    pub fn is_decided(&self, event: EventRef) -> bool {
        self.requests
            .get(event.request)
            .is_none_or(|request| matches!(request.stages[event.slot as usize], Stage::Decided(_)))
    }

    pub fn mark_in_batch(&mut self, event: EventRef) {
        self.requests[event.request].stages[event.slot as usize] = Stage::InBatch;
    }

    /// Takes back an event whose batch is certainly not in the log.
    pub fn mark_queued(&mut self, event: EventRef) {
        let request = &mut self.requests[event.request];
        request.stages[event.slot as usize] = Stage::Queued;
        // Its caller was told `unknown` and has gone on, so writing it now could only put it behind newer events.
        if request.is_answered {
            self.finish(event, Outcome::NotWritten(ErrorCode::DeadlineExceeded));
        }
    }

    pub fn limit_batches(&mut self, request: RequestId, most: usize) {
        let limit = &mut self.requests[request].batch_limit;
        *limit = Some(most.min(limit.unwrap_or(usize::MAX)));
    }

    pub fn finish(&mut self, event: EventRef, outcome: Outcome) {
        let request = &mut self.requests[event.request];
        if let Some(code) = outcome.failure() {
            let index = request.index(event.slot);
            request
                .failed_keys
                .record(&request.pending.events, index, code);
        }
        if request.is_answered {
            request.late_outcomes[outcome.rank()] += 1;
        }
        self.decide(event, Attempt::Finished(outcome));
    }

    /// Hands a queued event back to its caller, to be placed again and offered to whoever owns its partition then.
    pub fn hand_back(&mut self, event: EventRef) {
        if self.if_queued(event).is_some() {
            self.decide(event, Attempt::NotTaken);
        }
    }

    fn decide(&mut self, event: EventRef, attempt: Attempt) {
        let request = &mut self.requests[event.request];
        request.stages[event.slot as usize] = Stage::Decided(attempt);
        request.undecided -= 1;
        if request.undecided == 0 {
            self.due.push_back(event.request);
        }
    }

    /// Ends the queued events of every request whose deadline has passed. Those in a batch stay until it is decided.
    pub fn expire(&mut self, now: Instant) {
        for (id, request) in &mut self.requests {
            if request.is_answered || now < request.pending.deadline {
                continue;
            }
            for stage in &mut request.stages {
                if *stage == Stage::Queued {
                    *stage = Stage::Decided(Attempt::Finished(Outcome::NotWritten(
                        ErrorCode::DeadlineExceeded,
                    )));
                    request.undecided -= 1;
                }
            }
            self.due.push_back(id);
        }
    }

    /// Answers the requests that are due, and releases those that have nothing undecided.
    pub fn report_due(&mut self, actions: &mut VecDeque<Action>) {
        while let Some(id) = self.due.pop_front() {
            let Some(request) = self.requests.get_mut(id) else {
                continue;
            };
            if !request.is_answered {
                request.is_answered = true;
                let attempts = request.stages.iter().map(|stage| match stage {
                    Stage::Decided(attempt) => *attempt,
                    Stage::Queued | Stage::InBatch => {
                        Attempt::Finished(Outcome::Unknown(ErrorCode::DeadlineExceeded))
                    }
                });
                actions.push_back(Action::Answer {
                    request: id,
                    attempts: attempts.collect(),
                });
            }
            if request.undecided == 0 {
                actions.push_back(Action::Release {
                    request: id,
                    late_outcomes: request.late_outcomes,
                });
                self.requests.remove(id);
            }
        }
    }
}
