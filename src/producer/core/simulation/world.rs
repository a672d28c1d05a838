//! Two replicas, their callers, the network and the cluster.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use super::cluster::ModelPartition;
use crate::{
    config::{Assumed, Late, OrderBy, Size, Time, UnknownKey},
    kafka::{
        Address, Backoff, PartitionDescription, PartitionResponse, Produce, ProduceResult,
        ProducerIdAndEpoch, TopicDescription, TopicState,
    },
    model::{Attempt, ErrorCode, Event, EventId, EventIdentity, Events, Position},
    producer::core::{
        Action, DedupWindow, FilterSettings, Now, PendingEvents, ProduceId, Recovered, Recovery,
        RequestId, Sender, SenderSettings, TopicKey,
    },
};

pub const PARTITIONS: u32 = 2;
pub const TIMEOUT: Duration = Duration::from_secs(3);
const KEYS: u8 = 5;
const WINDOW: Duration = Duration::from_secs(600);
const LEASE: Duration = Duration::from_secs(4);
const YEAR_MS: i64 = 365 * 86_400_000;
const BUSY_FOR: Duration = Duration::from_secs(15);
/// Long enough for every deadline, retry and late copy to have run out.
const CALM_FOR: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Plain,
    ExactlyOnce,
    /// `order_by` with a counter, and no ids.
    Counted,
}

pub const KINDS: [Kind; 3] = [Kind::Plain, Kind::ExactlyOnce, Kind::Counted];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PlantedBug {
    LostResponseMeansNotWritten,
    NoMarkerAtTakeover,
    LogIsNotRead,
    BatchInDoubtIsNotLookedFor,
}

/// What one caller sent, and what it was told.
pub struct SentRequest {
    pub kind: Kind,
    pub events: Arc<Events>,
    pub sent_at: Now,
    pub answer: Option<(Now, Vec<Attempt>)>,
    pub is_released: bool,
}

enum Step {
    Connect {
        broker: Address,
        needs_producer_id: bool,
    },
    /// Without an id, it is a copy whose sender has already been told that the connection broke.
    Deliver {
        id: Option<ProduceId>,
        broker: usize,
        produce: Produce,
    },
    Respond {
        id: ProduceId,
        responses: Vec<PartitionResponse>,
    },
    RefreshMetadata,
    Fence(Recovery),
    ReadLog(Recovery, ProducerIdAndEpoch),
}

struct Replica {
    sender: Sender,
    topics: [TopicKey; 3],
    requests: HashMap<RequestId, usize>,
    /// It believes that it owns these, whatever the group says by now.
    believes_it_owns: Vec<u32>,
}

pub struct World {
    pub requests: Vec<SentRequest>,
    pub partitions: BTreeMap<(Kind, u32), ModelPartition>,
    rng: fastrand::Rng,
    now: Now,
    bug: Option<PlantedBug>,
    has_faults: bool,
    /// What connections report. Half of all seeds have distant brokers, so that batches overlap.
    round_trip: Duration,
    replicas: Vec<Replica>,
    /// By time and a serial number, with the replica that they belong to.
    steps: BTreeMap<(i64, u64), (usize, Step)>,
    serial: u64,
    /// By partition, for both kinds of topic that have owners.
    owners: [usize; PARTITIONS as usize],
    epochs: BTreeMap<(Kind, u32), i16>,
    next_positions: [i64; KEYS as usize],
}

fn address(broker: usize) -> Address {
    Address::new("broker", broker as i32)
}

pub fn settings() -> SenderSettings {
    let backoff = Backoff {
        first: Duration::from_millis(20),
        max: Duration::from_millis(300),
    };
    SenderSettings {
        max_connections_per_broker: 3,
        abandon_after: Duration::from_secs(5),
        first_produce_timeout: Duration::from_secs(1),
        retry: backoff,
        reconnect: backoff,
    }
}

pub fn topic_state(
    leaders: impl Iterator<Item = usize>,
    max_message_bytes: usize,
) -> Arc<TopicState> {
    let partition = |leader| PartitionDescription {
        leader: Some((leader as i32, address(leader))),
        leader_epoch: 0,
        replicas: vec![0],
        in_sync: vec![0],
    };
    let description = TopicDescription {
        partitions: leaders.map(partition).collect(),
        ..TopicDescription::default()
    };
    Arc::new(TopicState::new(
        Ok(description),
        Arc::default(),
        Assumed {
            max_message_bytes: Size(max_message_bytes),
            ..Assumed::default()
        },
    ))
}

pub fn start_time() -> Now {
    Now {
        instant: crate::testing::any_instant(),
        epoch_ms: 1_800_000_000_000,
    }
}

impl Now {
    pub(super) fn plus(self, time: Duration) -> Self {
        Self {
            instant: self.instant + time,
            epoch_ms: self.epoch_ms + time.as_millis() as i64,
        }
    }
}

impl Replica {
    fn new(now: Now) -> Self {
        let mut sender = Sender::new(settings(), now);
        let topics = KINDS.map(|kind| {
            let key = sender.partitions().add_topic(
                format!("{}", kind as usize).into(),
                topic_state((0..PARTITIONS).map(|_| 0), 1500),
            );
            let counted = OrderBy {
                field: String::new(),
                contiguous: true,
                start: None,
                wait: Time::seconds(1),
                late: Late::Reject,
                unknown_key: UnknownKey::Reject,
            };
            let filters = FilterSettings {
                order_by: (kind == Kind::Counted).then_some(counted),
                window: WINDOW,
                window_memory: usize::MAX,
                on_id_conflict: Default::default(),
            };
            sender
                .partitions()
                .set_filters(key, (kind != Kind::Plain).then_some(filters));
            key
        });
        Self {
            sender,
            topics,
            requests: HashMap::new(),
            believes_it_owns: Vec::new(),
        }
    }
}

impl World {
    pub fn run(seed: u64, bug: Option<PlantedBug>) -> Self {
        // Backoffs draw on the thread's generator.
        fastrand::seed(seed);
        let now = start_time();
        let partitions = KINDS.into_iter().flat_map(|kind| {
            (0..PARTITIONS).map(move |index| ((kind, index), ModelPartition::default()))
        });
        let mut world = Self {
            requests: Vec::new(),
            partitions: partitions.collect(),
            rng: fastrand::Rng::with_seed(seed),
            now,
            bug,
            has_faults: true,
            round_trip: Duration::from_millis(seed % 2 * 10),
            replicas: vec![Replica::new(now), Replica::new(now)],
            steps: BTreeMap::new(),
            serial: 0,
            owners: [0, 1],
            epochs: BTreeMap::new(),
            next_positions: [1; KEYS as usize],
        };
        while world.now.instant < now.instant + BUSY_FOR {
            world.disturb();
            world.pass_time(30);
        }
        world.has_faults = false;
        while world.now.instant < now.instant + BUSY_FOR + CALM_FOR {
            world.hear_from_group(0);
            world.hear_from_group(1);
            world.pass_time(400);
        }
        world
    }

    fn disturb(&mut self) {
        let replica = self.rng.usize(..2);
        let partition = self.rng.u32(..PARTITIONS);
        match self.rng.u32(..200) {
            0..90 => {
                let kind = KINDS[self.rng.usize(..3)];
                self.send_request(replica, kind);
            }
            126..136 => self.send_burst(replica),
            90..115 => self.hear_from_group(replica),
            115..118 => {
                // Only the new owner is told. The old one goes on until its lease ends or it hears from the group.
                self.owners[partition as usize] = replica;
                self.hear_from_group(replica);
            }
            118..122 => {
                let kind = KINDS[self.rng.usize(..3)];
                self.partitions.get_mut(&(kind, partition)).unwrap().leader = self.rng.usize(..2);
            }
            122..126 => self.restart_brokers(),
            _ => {}
        }
    }

    fn hear_from_group(&mut self, index: usize) {
        let owned: Vec<_> = (0..PARTITIONS)
            .filter(|&partition| self.owners[partition as usize] == index)
            .collect();
        let replica = &mut self.replicas[index];
        for &topic in &replica.topics[1..] {
            if replica.believes_it_owns != owned {
                replica
                    .sender
                    .partitions()
                    .assign(topic, &owned, self.rng.bool(), self.now);
            }
            replica
                .sender
                .partitions()
                .extend_lease(topic, self.now.instant + LEASE, self.now);
        }
        replica.believes_it_owns = owned;
    }

    /// A restart drops the requests that have not been read, and the state of producers with old timestamps.
    fn restart_brokers(&mut self) {
        for (at, (replica, step)) in std::mem::take(&mut self.steps) {
            match step {
                Step::Deliver {
                    id: Some(id),
                    produce,
                    ..
                } => self.lose_response(replica, id, &produce),
                Step::Deliver { id: None, .. } => {}
                step => drop(self.steps.insert(at, (replica, step))),
            }
        }
        for partition in self.partitions.values_mut() {
            partition.forget_old_producers(self.now.epoch_ms);
        }
    }

    /// Requests that follow each other within one round trip.
    fn send_burst(&mut self, replica: usize) {
        for _ in 0..6 {
            self.send_request(replica, Kind::Plain);
            self.pass_time(8);
        }
    }

    /// Each value names its request and index. A request that is sent again has new values under the old ids.
    fn send_request(&mut self, replica: usize, kind: Kind) {
        let number = self.requests.len();
        let earlier = self
            .requests
            .iter()
            .rev()
            .filter(|request| request.kind == kind)
            .nth(self.rng.usize(..4));
        let keys_and_identities: Vec<_> =
            match earlier.filter(|_| kind != Kind::Plain && self.rng.bool()) {
                Some(earlier) => {
                    let events = &earlier.events;
                    (0..events.list.len() as u32)
                        .map(|index| {
                            (
                                events.key(events.get(index)).unwrap()[0],
                                events.identity(index),
                            )
                        })
                        .collect()
                }
                None => (0..self.rng.usize(1..10))
                    .map(|index| self.new_identity(kind, number, index))
                    .collect(),
            };
        let timestamp = if self.rng.u8(..4) == 0 {
            self.now.epoch_ms - YEAR_MS
        } else {
            0
        };
        let mut events = Events::default();
        for (index, (key, identity)) in keys_and_identities.into_iter().enumerate() {
            let value = format!("{number} {index} {}", "x".repeat(self.rng.usize(..200)));
            let partition = u32::from(key) % PARTITIONS;
            let key = Some(events.intern(&[key]));
            let value = Some(events.intern(value.as_bytes()));
            events.push(Event {
                key,
                value,
                partition,
                timestamp,
                ..Event::default()
            });
            events.identities.push(identity);
        }
        let events = Arc::new(events);
        let replica = &mut self.replicas[replica];
        let pending = PendingEvents {
            lease: None,
            events: events.clone(),
            indexes: (0..events.list.len() as u32).collect(),
            topics: [replica.topics[kind as usize]; 3],
            deadline: self.now.instant + TIMEOUT,
            memory: 1,
            free_memory: 1 << 30,
        };
        replica
            .requests
            .insert(replica.sender.submit(pending, self.now).unwrap(), number);
        self.requests.push(SentRequest {
            kind,
            events,
            sent_at: self.now,
            answer: None,
            is_released: false,
        });
    }

    fn new_identity(&mut self, kind: Kind, request: usize, index: usize) -> (u8, EventIdentity) {
        let key = self.rng.u8(..KEYS);
        let mut identity = EventIdentity::default();
        match kind {
            Kind::Plain => {}
            Kind::ExactlyOnce => {
                identity.id = Some(EventId {
                    hash: (request * 100 + index) as u128,
                    checksum: 0,
                })
            }
            Kind::Counted => {
                // Around the key's next number, so that some are early and some late.
                let log = &self.partitions[&(kind, u32::from(key) % PARTITIONS)].log;
                let written = log
                    .iter()
                    .flatten()
                    .filter(|record| record.key == [key])
                    .count() as i64;
                let next = &mut self.next_positions[usize::from(key)];
                *next = if *next > written + 3 {
                    written + 1
                } else {
                    *next + 1
                };
                identity.position = Some(Position::from_count(*next));
            }
        }
        (key, identity)
    }

    /// Jumps from one step or wake-up to the next, as the real driver sleeps between them.
    fn pass_time(&mut self, most_ms: u64) {
        let end = self
            .now
            .plus(Duration::from_millis(self.rng.u64(1..=most_ms)));
        loop {
            while let Some(entry) = self
                .steps
                .first_entry()
                .filter(|entry| entry.key().0 <= self.now.epoch_ms)
            {
                let (replica, step) = entry.remove();
                self.take_step(replica, step);
            }
            let mut next = end.instant;
            for replica in 0..self.replicas.len() {
                self.replicas[replica].sender.advance(self.now);
                while let Some(action) = self.replicas[replica].sender.next_action() {
                    self.carry_out(replica, action);
                }
                next = next.min(self.replicas[replica].sender.next_wake_up());
            }
            if self.now.instant >= end.instant {
                return;
            }
            let until_step = self
                .steps
                .keys()
                .next()
                .map_or(i64::MAX, |(at, _)| at - self.now.epoch_ms);
            let until_wake_up = next.saturating_duration_since(self.now.instant).as_millis() as i64;
            self.now = self.now.plus(Duration::from_millis(
                until_step.min(until_wake_up).max(1) as u64
            ));
        }
    }

    fn schedule(&mut self, replica: usize, most_ms: i64, step: Step) {
        self.serial += 1;
        self.steps.insert(
            (self.now.epoch_ms + self.rng.i64(1..=most_ms), self.serial),
            (replica, step),
        );
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.has_faults && self.rng.u32(..count) == 0
    }

    fn carry_out(&mut self, replica: usize, action: Action) {
        match action {
            Action::Connect {
                broker,
                needs_producer_id,
                ..
            } => self.schedule(
                replica,
                20,
                Step::Connect {
                    broker,
                    needs_producer_id,
                },
            ),
            Action::Produce {
                id,
                broker,
                produce,
            } => self.send_produce(replica, id, broker.port.into(), produce),
            Action::Recover(recovery) => self.schedule(replica, 40, Step::Fence(recovery)),
            Action::RefreshMetadata { .. } => self.schedule(replica, 100, Step::RefreshMetadata),
            Action::Answer { request, attempts } => {
                let answer = &mut self.requests[self.replicas[replica].requests[&request]].answer;
                assert!(
                    answer.replace((self.now, attempts)).is_none(),
                    "a request was answered twice"
                );
            }
            Action::Release { request, .. } => {
                self.requests[self.replicas[replica].requests[&request]].is_released = true
            }
            Action::Count { .. } => {}
        }
    }

    fn send_produce(&mut self, replica: usize, id: ProduceId, broker: usize, produce: Produce) {
        if self.one_in(30) {
            let responses = vec![PartitionResponse::NotSent; produce.batches.len()];
            self.schedule(replica, 1, Step::Respond { id, responses });
        } else if self.one_in(12) {
            self.lose_response(replica, id, &produce);
            self.schedule(
                replica,
                900,
                Step::Deliver {
                    id: None,
                    broker,
                    produce,
                },
            );
        } else {
            self.schedule(
                replica,
                30,
                Step::Deliver {
                    id: Some(id),
                    broker,
                    produce,
                },
            );
        }
    }

    fn lose_response(&mut self, replica: usize, id: ProduceId, produce: &Produce) {
        let response = match self.bug {
            Some(PlantedBug::LostResponseMeansNotWritten) => PartitionResponse::NotAppended,
            _ => PartitionResponse::Retriable,
        };
        // Some brokers are frozen, and the connection then takes long to fail.
        let most_ms = if self.one_in(12) { 8000 } else { 30 };
        self.schedule(
            replica,
            most_ms,
            Step::Respond {
                id,
                responses: vec![response; produce.batches.len()],
            },
        );
    }

    fn take_step(&mut self, replica: usize, step: Step) {
        let now = self.now;
        match step {
            Step::Connect { broker, .. } if self.one_in(5) => {
                self.replicas[replica].sender.on_connect_failed(broker, now)
            }
            Step::Connect {
                broker,
                needs_producer_id,
            } => {
                self.serial += 1;
                let producer = needs_producer_id.then_some(ProducerIdAndEpoch {
                    id: self.serial as i64,
                    epoch: 0,
                });
                self.replicas[replica]
                    .sender
                    .on_connected(broker, self.round_trip, producer);
            }
            Step::Deliver {
                id,
                broker,
                produce,
            } => self.deliver(replica, id, broker, &produce),
            Step::Respond { id, responses } => self.replicas[replica].sender.on_response(
                id,
                ProduceResult {
                    responses,
                    throttle: Duration::ZERO,
                },
                now,
            ),
            Step::RefreshMetadata => {
                for (kind, topic) in KINDS.into_iter().zip(self.replicas[replica].topics) {
                    let leaders =
                        (0..PARTITIONS).map(|index| self.partitions[&(kind, index)].leader);
                    let state = topic_state(leaders, self.rng.usize(330..1500));
                    self.replicas[replica]
                        .sender
                        .partitions()
                        .on_metadata(topic, state, now);
                }
            }
            Step::Fence(recovery) => self.fence(replica, recovery),
            Step::ReadLog(recovery, producer) => self.read_log(replica, recovery, producer),
        }
    }

    fn deliver(&mut self, replica: usize, id: Option<ProduceId>, broker: usize, produce: &Produce) {
        let mut responses = Vec::new();
        for batch in &produce.batches {
            let draw = if self.has_faults {
                self.rng.u32(..100)
            } else {
                99
            };
            let partition = self
                .partitions
                .get_mut(&(
                    KINDS[batch.topic.parse::<usize>().unwrap()],
                    batch.partition,
                ))
                .unwrap();
            responses.push(match draw {
                _ if partition.leader != broker => PartitionResponse::Retriable,
                0..3 => PartitionResponse::NotAppended,
                3 => PartitionResponse::Refused(ErrorCode::EventTooLarge),
                4 => PartitionResponse::Refused(ErrorCode::BrokerRefused),
                5 => PartitionResponse::Refused(ErrorCode::TopicUnavailable),
                6 => PartitionResponse::UnknownProducer,
                7..12 => {
                    partition.append(batch);
                    if draw < 9 {
                        PartitionResponse::Indeterminate
                    } else {
                        PartitionResponse::Retriable
                    }
                }
                _ => partition.append(batch),
            });
        }
        match id {
            Some(id) if self.one_in(15) => self.lose_response(replica, id, produce),
            Some(id) => self.schedule(replica, 30, Step::Respond { id, responses }),
            None => {}
        }
    }

    fn place_of(&self, replica: usize, recovery: &Recovery) -> (Kind, u32) {
        let kind = self.replicas[replica]
            .topics
            .iter()
            .position(|&topic| topic == recovery.topic)
            .unwrap();
        (KINDS[kind], recovery.partition)
    }

    fn fence(&mut self, replica: usize, recovery: Recovery) {
        // The group refuses a former owner's commit, so it tries again until it learns of its loss.
        if self.owners[recovery.partition as usize] != replica {
            if self.replicas[replica]
                .believes_it_owns
                .contains(&recovery.partition)
            {
                self.schedule(replica, 300, Step::Fence(recovery));
            }
            return;
        }
        let place = self.place_of(replica, &recovery);
        let epoch = self.epochs.entry(place).or_default();
        *epoch += 1;
        let producer = ProducerIdAndEpoch {
            id: -2,
            epoch: *epoch,
        };
        if self.bug != Some(PlantedBug::NoMarkerAtTakeover) {
            self.partitions
                .get_mut(&place)
                .unwrap()
                .write_marker(producer, self.now.epoch_ms);
        }
        self.schedule(replica, 40, Step::ReadLog(recovery, producer));
    }

    fn read_log(&mut self, replica: usize, recovery: Recovery, producer: ProducerIdAndEpoch) {
        let log = &self.partitions[&self.place_of(replica, &recovery)].log;
        let mut window = recovery
            .window
            .unwrap_or_else(|| DedupWindow::new(WINDOW, 0));
        let mut batch_offset = None;
        for offset in window.next_offset()..log.len() as i64 {
            let Some(record) = &log[offset as usize] else {
                continue;
            };
            if record.base_sequence.is_some()
                && record.base_sequence == recovery.batch_in_doubt
                && self.bug != Some(PlantedBug::BatchInDoubtIsNotLookedFor)
            {
                batch_offset = Some(offset);
            }
            if self.bug != Some(PlantedBug::LogIsNotRead) {
                window.remember(
                    Some(&record.key),
                    record.header.unwrap(),
                    offset,
                    self.now.epoch_seconds(),
                );
            }
        }
        window.advance_to(log.len() as i64);
        let predecessor_stops_at = recovery
            .is_takeover
            .then(|| self.now.instant + LEASE + Duration::from_secs(1));
        let recovered = Recovered {
            topic_id: None,
            is_new_log: false,
            producer,
            window,
            batch_offset,
            predecessor_stops_at,
        };
        self.replicas[replica].sender.partitions().on_recovered(
            recovery.topic,
            recovery.partition,
            recovery.id,
            recovered,
            self.now,
        );
    }
}
