//! What the `Sender` knows of one broker: its connections, and the partitions that wait for it.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{PartitionKey, ProduceId, SenderSettings};

/// How long a Produce request holds up the broker's next one, which then takes another connection.
const MAX_WAIT_FOR_RESPONSE: Duration = Duration::from_millis(25);
/// From this round trip on, a request's wait is the network's, and is worth hiding behind further requests.
/// Below it the wait is for the CPU, which further requests would only use up.
const DISTANT_FROM: Duration = Duration::from_millis(1);
/// A broker that usually takes a while is given this many times as long before it times a batch out.
const LATENCY_MARGIN: u32 = 8;

/// Retries travel apart from new batches, so that a stalled partition holds up no healthy one.
#[derive(Clone, Copy, PartialEq)]
pub enum BatchKind {
    New,
    Retry,
}

#[derive(Default)]
pub struct ReadyPartitions {
    pub partitions: VecDeque<PartitionKey>,
    /// The latest Produce request and when it was sent, while the next one should wait for it.
    pub awaited: Option<(ProduceId, Instant)>,
}

#[derive(Default)]
pub struct Broker {
    new_batches: ReadyPartitions,
    retries: ReadyPartitions,
    idle_connections: usize,
    busy_connections: usize,
    is_connecting: bool,
    connect_failures: u32,
    /// Set after a failure to connect, and while a quota throttles the gateway.
    not_before: Option<Instant>,
    /// A moving average over successful Produce requests.
    latency: Duration,
    /// The fastest that it has answered anything, which is about what the network takes.
    round_trip: Option<Duration>,
}

impl Broker {
    pub fn ready(&mut self, kind: BatchKind) -> &mut ReadyPartitions {
        match kind {
            BatchKind::New => &mut self.new_batches,
            BatchKind::Retry => &mut self.retries,
        }
    }

    pub fn is_distant(&self) -> bool {
        self.round_trip
            .is_some_and(|round_trip| round_trip >= DISTANT_FROM)
    }

    /// How many batches of one partition may be in flight. Each needs a connection and a producer id of its own.
    pub fn max_in_flight(&self, settings: &SenderSettings) -> usize {
        if self.is_distant() {
            settings.max_connections_per_broker
        } else {
            1
        }
    }

    /// How long a request without a response holds up the next one.
    fn request_interval(&self, kind: BatchKind, settings: &SenderSettings) -> Duration {
        let (Some(round_trip), true, BatchKind::New) = (self.round_trip, self.is_distant(), kind)
        else {
            return MAX_WAIT_FOR_RESPONSE;
        };
        // Requests that left together would return together, and every event in between would wait a whole round
        // trip. So they are spread evenly, with one connection to spare for a response that is late.
        let spread =
            self.latency.max(round_trip) / (settings.max_connections_per_broker as u32 - 1).max(1);
        // A broker that is slow by itself gets fewer and larger requests.
        let brokers_share = self.latency.saturating_sub(round_trip);
        spread.max((brokers_share / 2).min(MAX_WAIT_FOR_RESPONSE))
    }

    /// When new batches may be sent, if time is all that they wait for.
    pub fn next_wake_up(&self, settings: &SenderSettings, now: Instant) -> Option<Instant> {
        let (_, sent_at) = self.new_batches.awaited?;
        let due = sent_at + self.request_interval(BatchKind::New, settings);
        (!self.new_batches.partitions.is_empty() && now < due).then_some(due)
    }

    pub fn ready_count(&self) -> usize {
        self.new_batches.partitions.len() + self.retries.partitions.len()
    }

    /// The partition that goes first, if a request may be sent now.
    pub fn next_to_send(
        &mut self,
        kind: BatchKind,
        settings: &SenderSettings,
        now: Instant,
    ) -> Option<PartitionKey> {
        let limit = match kind {
            BatchKind::New => settings.max_connections_per_broker,
            // Retries leave the last connection to new batches.
            BatchKind::Retry => (settings.max_connections_per_broker - 1).max(1),
        };
        if self.busy_connections >= limit
            || self.not_before.is_some_and(|not_before| now < not_before)
        {
            return None;
        }
        let interval = self.request_interval(kind, settings);
        let ready = self.ready(kind);
        // While we wait for a response, events collect, so that batches grow with the load.
        if ready
            .awaited
            .is_some_and(|(_, sent_at)| now < sent_at + interval)
        {
            return None;
        }
        ready.partitions.front().copied()
    }

    /// A broker answers for all of a request's partitions at once, so one that waits for a follower holds up the
    /// others. The first attempt therefore gets a short timeout, and each further one twice as long.
    pub fn produce_timeout(&self, attempt: u32, settings: &SenderSettings) -> Duration {
        let first = settings
            .first_produce_timeout
            .max(self.latency * LATENCY_MARGIN);
        first.saturating_mul(1 << attempt.saturating_sub(1).min(10))
    }

    pub fn has_idle_connection(&self) -> bool {
        self.idle_connections > 0
    }

    /// Says whether a connection should be opened, which is not so while one is already being opened.
    pub fn start_connecting(&mut self) -> bool {
        if self.is_connecting {
            return false;
        }
        self.is_connecting = true;
        self.idle_connections = 0;
        true
    }

    pub fn on_connected(&mut self, round_trip: Duration) {
        self.record_round_trip(round_trip);
        self.is_connecting = false;
        self.connect_failures = 0;
        self.idle_connections += 1;
    }

    pub fn on_connect_failed(&mut self, settings: &SenderSettings, now: Instant) {
        self.is_connecting = false;
        self.connect_failures = self.connect_failures.saturating_add(1);
        self.pause_until(now + settings.reconnect.after(self.connect_failures));
    }

    pub fn on_sent(&mut self) {
        self.idle_connections -= 1;
        self.busy_connections += 1;
    }

    pub fn on_response(&mut self, id: ProduceId) {
        self.busy_connections -= 1;
        // The connection may have broken. If so, the next request finds that out without being sent.
        self.idle_connections += 1;
        for ready in [&mut self.new_batches, &mut self.retries] {
            ready.awaited.take_if(|(awaited, _)| *awaited == id);
        }
    }

    pub fn on_no_usable_connection(&mut self) {
        self.idle_connections = 0;
    }

    pub fn record_latency(&mut self, took: Duration) {
        self.latency = (self.latency * 7 + took) / 8;
        self.record_round_trip(took);
    }

    fn record_round_trip(&mut self, took: Duration) {
        self.round_trip = Some(self.round_trip.map_or(took, |fastest| fastest.min(took)));
    }

    pub fn pause_until(&mut self, end: Instant) {
        self.not_before = self.not_before.max(Some(end));
    }
}
