//! The requests that wait for one partition, and the memory that they hold.

use std::{collections::VecDeque, time::Instant};

use crate::producer::core::requests::{EventRef, PendingRequests};

struct Waiting {
    /// The request's last event here. Once that is decided, the request no longer waits for this partition.
    last_event: EventRef,
    memory: usize,
    arrived: Instant,
}

#[derive(Default)]
pub struct WaitingRequests {
    requests: VecDeque<Waiting>,
    memory: usize,
}

impl WaitingRequests {
    /// Says whether the request is new here.
    pub fn add(&mut self, event: EventRef, memory: usize, now: Instant) -> bool {
        if let Some(last) = self
            .requests
            .back_mut()
            .filter(|last| last.last_event.request == event.request)
        {
            last.last_event = event;
            return false;
        }
        self.requests.push_back(Waiting {
            last_event: event,
            memory,
            arrived: now,
        });
        self.memory += memory;
        true
    }

    /// Whether the undecided requests hold more than `limit`.
    pub fn hold_more_than(&mut self, limit: usize, requests: &PendingRequests) -> bool {
        // This runs for every event, so decided requests are looked for only if they could change the answer.
        while self.memory > limit
            && let Some(done) = self
                .requests
                .pop_front_if(|waiting| requests.is_decided(waiting.last_event))
        {
            self.memory -= done.memory;
        }
        self.memory > limit
    }

    pub fn oldest_arrival(&self, requests: &PendingRequests) -> Option<Instant> {
        self.requests
            .iter()
            .find(|waiting| !requests.is_decided(waiting.last_event))
            .map(|waiting| waiting.arrived)
    }

    /// Also forgets the requests that have expired behind one whose batch is still being retried.
    pub fn forget_decided(&mut self, requests: &PendingRequests) {
        self.requests
            .retain(|waiting| !requests.is_decided(waiting.last_event));
        self.memory = self.requests.iter().map(|waiting| waiting.memory).sum();
    }
}
