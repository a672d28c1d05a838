//! Queues events by partition, and puts all ready batches for one broker in one Produce request.

mod ownership;
mod partitions;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use hashbrown::HashMap;

pub use self::{
    ownership::NotInherited,
    partitions::{Partitions, TopicStatus},
};
use super::{
    Action, Now, PartitionKey, PendingEvents, ProduceId, RequestId, SenderSettings,
    broker::{BatchKind, Broker},
    linger::AdaptiveLinger,
    partition::{Outgoing, Taken},
};
use crate::kafka::{Address, PartitionResponse, Produce, ProduceResult, ProducerIdAndEpoch};

/// With its framing, a request stays below the 1,046,528 bytes at which Event Hubs closes a connection.
pub const MAX_REQUEST_BYTES: usize = 1_000_000;
/// A Produce request with less room is full. A batch squeezed into the rest would end inside one caller's events,
/// and its partition could then send nothing more for a whole round trip.
const MIN_ROOM_FOR_BATCH: usize = 64 << 10;
/// A batch's share of the request's framing, apart from its topic's name.
const FRAMING_PER_BATCH: usize = 16;
/// How often deadlines and pauses are looked at while anything is pending.
const TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// While batches fail or stall, the leaders are asked for this often at most.
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

/// The requests that wait for this partition already hold as much memory as is left free.
#[derive(Debug, PartialEq)]
pub struct PartitionOverloaded(pub u32);

struct InFlight {
    broker: Address,
    sent_at: Instant,
    /// In the order of the request's batches.
    partitions: Vec<PartitionKey>,
}

pub struct Sender {
    partitions: Partitions,
    brokers: BTreeMap<Address, Broker>,
    in_flight: HashMap<ProduceId, InFlight>,
    requests_sent: u64,
    linger: AdaptiveLinger,
    /// When the partitions that are ready may go, if they wait for a time.
    sends_at: Option<Instant>,
    ticked_at: Instant,
    tidied_at: Instant,
    refreshed_at: Option<Instant>,
}

impl Sender {
    pub fn new(settings: SenderSettings, now: Now) -> Self {
        Self {
            partitions: Partitions::new(settings),
            brokers: BTreeMap::new(),
            in_flight: HashMap::new(),
            requests_sent: 0,
            linger: AdaptiveLinger::default(),
            sends_at: None,
            ticked_at: now.instant,
            tidied_at: now.instant,
            refreshed_at: None,
        }
    }

    /// For adding and changing topics, and for ownership.
    pub fn partitions(&mut self) -> &mut Partitions {
        &mut self.partitions
    }

    pub fn submit(
        &mut self,
        pending: PendingEvents,
        now: Now,
    ) -> Result<RequestId, PartitionOverloaded> {
        let bytes = pending.events.body.len();
        let id = self.partitions.submit(pending, now)?;
        self.linger.on_arrived(bytes);
        Ok(id)
    }

    /// Does all that can be done at this time. The driver calls it after its other calls, and at `next_wake_up`.
    pub fn advance(&mut self, now: Now) {
        if now.instant >= self.next_tick() {
            self.tick(now);
        }
        self.list_ready(now.instant);
        let ready = self.brokers.values().map(Broker::ready_count).sum();
        self.sends_at = self.linger.wait_until(ready, now.instant);
        if ready > 0 && self.sends_at.is_none() {
            self.send_ready(now);
            // A partition whose batch was full may be ready again at once, and must not wait for the next tick.
            self.list_ready(now.instant);
            let settings = self.partitions.settings();
            self.sends_at = self
                .brokers
                .values()
                .filter_map(|broker| broker.next_wake_up(settings, now.instant))
                .min();
        }
        self.refresh_if_in_doubt(now.instant);
        self.partitions.report_requests();
    }

    fn list_ready(&mut self, now: Instant) {
        let settings = *self.partitions.settings();
        let max_in_flight = |leader: &Address| {
            self.brokers
                .get(leader)
                .map_or(1, |broker| broker.max_in_flight(&settings))
        };
        let ready: Vec<_> = self.partitions.take_ready(max_in_flight, now).collect();
        for (key, leader, kind) in ready {
            self.brokers
                .entry(leader)
                .or_default()
                .ready(kind)
                .partitions
                .push_back(key);
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.partitions.next_action()
    }

    pub fn next_wake_up(&self) -> Instant {
        self.sends_at
            .map_or(self.next_tick(), |until| until.min(self.next_tick()))
    }

    fn next_tick(&self) -> Instant {
        self.ticked_at
            + if self.partitions.is_idle() {
                IDLE_TICK
            } else {
                TICK
            }
    }

    /// Every waiting partition finds its leader afresh, since that may have moved. They keep their turns.
    fn tick(&mut self, now: Now) {
        self.ticked_at = now.instant;
        for broker in self.brokers.values_mut() {
            for kind in [BatchKind::New, BatchKind::Retry] {
                for key in broker.ready(kind).partitions.drain(..) {
                    self.partitions.cancel_ready(key);
                }
            }
        }
        self.partitions.on_tick(now);
        if now.instant >= self.tidied_at + IDLE_TICK {
            self.tidied_at = now.instant;
            self.partitions.tidy(now);
        }
    }

    fn send_ready(&mut self, now: Now) {
        let mut brokers = std::mem::take(&mut self.brokers);
        for (address, broker) in &mut brokers {
            for kind in [BatchKind::New, BatchKind::Retry] {
                while let Some(first) =
                    broker.next_to_send(kind, self.partitions.settings(), now.instant)
                {
                    let Some((topic, needs_producer_id)) = self.partitions.needs_of(first) else {
                        broker.ready(kind).partitions.pop_front();
                        continue;
                    };
                    if needs_producer_id || !broker.has_idle_connection() {
                        if broker.start_connecting() {
                            // Each further connection to a distant broker will need a further id.
                            let wanted_ids = broker.max_in_flight(self.partitions.settings());
                            let needs_producer_id = needs_producer_id
                                || (wanted_ids > 1
                                    && self.partitions.lacks_producer_ids(wanted_ids));
                            self.partitions.push_action(Action::Connect {
                                broker: address.clone(),
                                needs_producer_id,
                                topic: topic.clone(),
                            });
                        }
                        break;
                    }
                    self.send_request(address, broker, kind, now);
                }
            }
        }
        self.brokers = brokers;
    }

    /// Takes one batch from each ready partition, in order, until the request is full.
    fn send_request(&mut self, address: &Address, broker: &mut Broker, kind: BatchKind, now: Now) {
        self.requests_sent += 1;
        let id = ProduceId(self.requests_sent);
        let max_in_flight = broker.max_in_flight(self.partitions.settings());
        let ready = broker.ready(kind);
        let mut batches = Vec::with_capacity(ready.partitions.len());
        let mut keys = Vec::with_capacity(ready.partitions.len());
        let mut size = 0;
        let mut highest_attempt = 0;
        while let Some(&key) = ready.partitions.front() {
            // The first batch may have any size, or an event above the request's limit could never be sent.
            let room = if batches.is_empty() {
                usize::MAX
            } else {
                MAX_REQUEST_BYTES.saturating_sub(size)
            };
            if room < MIN_ROOM_FOR_BATCH || self.partitions.is_among(key, &batches) {
                break;
            }
            let request = Outgoing {
                id,
                broker: address,
                kind,
                room,
                max_in_flight,
            };
            match self.partitions.update(key, now, |partition, context| {
                partition.take_batch(&request, context)
            }) {
                Some(Taken::Batch { batch, attempt }) => {
                    size += batch.records.size() + batch.topic.len() + FRAMING_PER_BATCH;
                    highest_attempt = highest_attempt.max(attempt);
                    batches.push(batch);
                    keys.push(key);
                }
                Some(Taken::NothingToSend) | None => {}
                Some(Taken::RequestFull | Taken::NeedsProducerId) => break,
            }
            ready.partitions.pop_front();
        }
        if batches.is_empty() {
            return;
        }
        // We normally wait for this response before sending again, so that the next batches can grow.
        // If partitions are still ready, this request was full, and waiting would only delay them.
        ready.awaited = ready.partitions.is_empty().then_some((id, now.instant));
        broker.on_sent();
        let timeout = broker.produce_timeout(highest_attempt, self.partitions.settings());
        self.in_flight.insert(
            id,
            InFlight {
                broker: address.clone(),
                sent_at: now.instant,
                partitions: keys,
            },
        );
        self.partitions.push_action(Action::Produce {
            id,
            broker: address.clone(),
            produce: Produce { batches, timeout },
        });
    }

    pub fn on_response(&mut self, id: ProduceId, result: ProduceResult, now: Now) {
        let Some(request) = self.in_flight.remove(&id) else {
            return;
        };
        let took = now.instant.saturating_duration_since(request.sent_at);
        let broker = self.brokers.entry(request.broker).or_default();
        let is_distant = broker.is_distant();
        broker.on_response(id);
        if !result.throttle.is_zero() {
            broker.pause_until(now.instant + result.throttle);
        }
        if result.responses.contains(&PartitionResponse::NotSent) {
            broker.on_no_usable_connection();
        } else if result
            .responses
            .iter()
            .all(|response| matches!(response, PartitionResponse::Written(_)))
        {
            broker.record_latency(took);
        }
        for (key, response) in request.partitions.into_iter().zip(result.responses) {
            self.partitions.update(key, now, |partition, context| {
                partition.on_response(id, response, context)
            });
        }
        let answered = self.partitions.report_requests();
        // The interval between requests to a distant broker already lets batches grow.
        if !is_distant {
            self.linger.on_answered(answered, took, now.instant);
        }
    }

    /// `round_trip` is the fastest that the broker has answered on the new connection.
    pub fn on_connected(
        &mut self,
        broker: Address,
        round_trip: Duration,
        producer: Option<ProducerIdAndEpoch>,
    ) {
        self.brokers
            .entry(broker)
            .or_default()
            .on_connected(round_trip);
        if let Some(producer) = producer {
            self.partitions.offer_producer_id(producer);
        }
    }

    pub fn on_connect_failed(&mut self, broker: Address, now: Now) {
        self.brokers
            .entry(broker)
            .or_default()
            .on_connect_failed(self.partitions.settings(), now.instant);
        self.partitions.doubts().leaders = true;
    }

    fn refresh_if_in_doubt(&mut self, now: Instant) {
        let doubts = std::mem::take(self.partitions.doubts());
        let is_rested = self
            .refreshed_at
            .is_none_or(|refreshed_at| now >= refreshed_at + REFRESH_INTERVAL);
        if doubts.configs || (doubts.leaders && is_rested) {
            self.refreshed_at = Some(now);
            self.partitions.push_action(Action::RefreshMetadata {
                with_configs: doubts.configs,
            });
        }
    }
}
