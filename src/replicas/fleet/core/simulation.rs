//! Replicas, callers and a consumer group, interleaved by a seed, around the real log, steps and leases.
//!
//! Replicas read the log late, freeze, restart on a compacted log and have their files changed. Their writes land
//! late, out of order or not at all. The group must never meet a key's acknowledged events out of order.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{
    Decision, FleetLog, Heartbeat, Lease, Place, Record, RoutingRef, Stage, Step, Wanted, next_step,
};

const TOPIC: &str = "t";
const KEYS: u32 = 6;
const PARTITIONS: usize = 4;
const LEASE: Duration = Duration::from_secs(3);
const HOLD: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(5);
const TICKS: u32 = 12_000;
const SEEDS: u64 = 72;

/// A rule of the protocol that a run leaves out.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Omitted {
    Nothing,
    WaitingForReplicas,
    DrainingBeforeConfirming,
    TheLeaseAtTheAnswer,
    WaitingForConsumers,
}

/// An event between its routing and its answer. Here a routing is a partition count, and its own fingerprint.
struct Request {
    key: u32,
    number: u32,
    partition: u32,
    version: u64,
    term: u64,
    lands_at: Instant,
    has_landed: bool,
}

struct Replica {
    id: String,
    wants: u32,
    log: FleetLog,
    position: usize,
    lease: Lease,
    sent_at: Vec<Instant>,
    frozen_until: Instant,
    requests: Vec<Request>,
    /// The attempt and whether it holds, and since when this replica has seen that.
    phase: (Option<(u64, u32, bool)>, Instant),
}

struct World {
    rng: fastrand::Rng,
    omitted: Omitted,
    now: Instant,
    replicas: Vec<Replica>,
    fleet_topic: Vec<(String, Option<Vec<u8>>)>,
    writes: Vec<(Instant, String, Option<Vec<u8>>)>,
    partitions: [Vec<(u32, u32)>; PARTITIONS],
    committed: [usize; PARTITIONS],
    processed: Vec<(u32, u32)>,
    acknowledged: BTreeSet<(u32, u32)>,
    /// For each key its next number, and until when its caller waits for the last answer.
    callers: Vec<(u32, Instant)>,
}

fn count_of(routing: &RoutingRef) -> u32 {
    routing.fingerprint.parse().unwrap()
}

impl Replica {
    fn new(wants: u32, now: Instant, rng: &mut fastrand::Rng) -> Self {
        Self {
            id: rng.u64(..).to_string(),
            wants,
            log: FleetLog::default(),
            position: 0,
            lease: Lease::default(),
            sent_at: Vec::new(),
            frozen_until: now,
            requests: Vec::new(),
            phase: (None, now),
        }
    }

    fn wanted(&self) -> Wanted {
        Wanted {
            fingerprint: self.wants.to_string(),
            groups: Some(Vec::new()),
            ..Wanted::default()
        }
    }

    fn routing(&self, version: u64) -> RoutingRef {
        RoutingRef {
            fingerprint: self.wants.to_string(),
            key_fingerprint: String::new(),
            version,
            writer: self.id.clone(),
            parts: 0,
        }
    }
}

impl World {
    fn delay(&mut self) -> Duration {
        let longest = if self.rng.u8(..50) == 0 { 4000 } else { 30 };
        Duration::from_millis(self.rng.u64(..longest))
    }

    fn write(&mut self, key: String, value: Option<Vec<u8>>) {
        let lands_at = self.now + self.delay();
        if self.rng.u8(..50) > 0 {
            self.writes.push((lands_at, key, value));
        }
    }

    fn write_record(&mut self, record: &Record) {
        self.write(record.key(), Some(record.value()));
    }

    fn read(&mut self, replica: &mut Replica) {
        for (key, value) in &self.fleet_topic[replica.position..] {
            replica.log.apply(key, value.as_deref(), self.now);
        }
        replica.position = self.fleet_topic.len();
        if let Some(own) = replica.log.members.get(&replica.id) {
            replica.lease.extend(
                replica.sent_at[own.heartbeat.number as usize] + LEASE,
                self.now,
            );
        }
    }

    fn heartbeat(&mut self, replica: &mut Replica) {
        let applied = replica
            .log
            .decision(TOPIC)
            .map_or(0, |decision| decision.version);
        let oldest = replica.requests.iter().map(|request| request.version).min();
        let confirmed = match self.omitted {
            Omitted::WaitingForReplicas => u64::MAX,
            Omitted::DrainingBeforeConfirming => applied,
            _ => oldest.unwrap_or(applied),
        };
        let heartbeat = Heartbeat {
            number: replica.sent_at.len() as u64,
            lease_ms: LEASE.as_millis() as u64,
            wanted: [(TOPIC.to_owned(), replica.wanted())].into(),
            confirmed: [(TOPIC.to_owned(), confirmed)].into(),
            ..Heartbeat::default()
        };
        replica.sent_at.push(self.now);
        self.write_record(&Record::Heartbeat {
            replica: replica.id.clone(),
            heartbeat,
        });
        for record in replica.log.expired(self.now) {
            self.write_record(&record);
        }
        for key in replica.log.garbage(self.now) {
            self.write(key, None);
        }
    }

    fn decide(&mut self, replica: &mut Replica) {
        let current = replica.log.decision(TOPIC).cloned();
        let moving = current
            .as_ref()
            .and_then(|decision| decision.moving.as_ref());
        let phase = moving.map(|moving| (moving.to.version, moving.attempt, moving.is_holding()));
        if replica.phase.0 != phase {
            replica.phase = (phase, self.now);
        }
        let step = next_step(
            &replica.log,
            TOPIC,
            &replica.wanted(),
            HOLD,
            self.now - replica.phase.1,
        );
        let decision = match (step, &current, moving) {
            (Step::Adopt, None, _) => Decision::adopt(replica.routing(1), None),
            (Step::Propose(decision), ..) => *decision,
            (Step::Begin, Some(current), _) => current.begin(
                replica.routing(current.version + 1),
                (0..count_of(&current.routing)).collect(),
            ),
            (Step::HoldIfReady { is_due: true, .. }, Some(current), _) => {
                current.enter(Stage::Holding)
            }
            (Step::Release, Some(current), _) => current.release(Some(self.rng.u64(..10))),
            (Step::Cut, Some(current), Some(moving)) => {
                let end = |&partition: &u32| {
                    (partition, self.partitions[partition as usize].len() as i64)
                };
                current.enter(Stage::Cut(moving.pending.iter().map(end).collect()))
            }
            (Step::SwitchIfRead { .. }, Some(current), Some(moving)) => {
                let is_read = |partition: &u32| {
                    self.omitted == Omitted::WaitingForConsumers
                        || self.committed[*partition as usize] as i64
                            >= moving.cuts().unwrap()[partition]
                };
                let read: Vec<_> = moving.pending.iter().copied().filter(is_read).collect();
                if read.is_empty() {
                    return;
                }
                current.switch(&read)
            }
            _ => return,
        };
        let writer = self.rng.u64(..).to_string();
        self.write_record(&Record::Decision {
            topic: TOPIC.into(),
            writer,
            decision: Box::new(decision),
        });
    }

    fn route(&mut self, replica: &mut Replica) {
        let key = self.rng.u32(..KEYS);
        let (number, waits_until) = self.callers[key as usize];
        let (Some(term), Some(decision)) =
            (replica.lease.term_at(self.now), replica.log.decision(TOPIC))
        else {
            return;
        };
        if self.now < waits_until {
            return;
        }
        let mut partition = key % count_of(&decision.routing);
        if let Some(moving) = &decision.moving
            && key % count_of(&moving.to) != partition
        {
            match moving.place(partition) {
                Place::Old => {}
                Place::Held => return,
                Place::New => partition = key % count_of(&moving.to),
            }
        }
        self.callers[key as usize] = (number + 1, self.now + 5 * LEASE);
        let lands_at = self.now + self.delay();
        let version = decision.version;
        replica.requests.push(Request {
            key,
            number,
            partition,
            version,
            term,
            lands_at,
            has_landed: false,
        });
    }

    fn finish_requests(&mut self, replica: &mut Replica) {
        for request in replica
            .requests
            .extract_if(.., |request| request.has_landed)
        {
            let is_written = self.omitted == Omitted::TheLeaseAtTheAnswer
                || replica.lease.term_at(self.now) == Some(request.term);
            if is_written {
                self.acknowledged.insert((request.key, request.number));
            }
            self.callers[request.key as usize].1 = self.now;
        }
        for request in replica
            .requests
            .iter_mut()
            .filter(|request| request.lands_at <= self.now)
        {
            self.partitions[request.partition as usize].push((request.key, request.number));
            request.has_landed = true;
        }
    }

    /// Reads the log as compaction leaves it: of each key the last record, and no tombstones.
    fn restart(&mut self, replica: &mut Replica) {
        for request in &replica.requests {
            self.callers[request.key as usize].1 = self.now;
        }
        *replica = Replica::new(replica.wants, self.now, &mut self.rng);
        let last: BTreeMap<_, _> = self
            .fleet_topic
            .iter()
            .enumerate()
            .map(|(at, (key, _))| (key, at))
            .collect();
        for (at, (key, value)) in self.fleet_topic.iter().enumerate() {
            if last[key] == at && value.is_some() {
                replica.log.apply(key, value.as_deref(), self.now);
            }
        }
        replica.position = self.fleet_topic.len();
    }

    fn tick(&mut self, wanted: u32) {
        self.now += TICK;
        let now = self.now;
        for (_, key, value) in self
            .writes
            .extract_if(.., |(lands_at, ..)| *lands_at <= now)
        {
            self.fleet_topic.push((key, value));
        }
        let mut replicas = std::mem::take(&mut self.replicas);
        for replica in replicas
            .iter_mut()
            .filter(|replica| replica.frozen_until <= now)
        {
            match self.rng.u32(..10_000) {
                0 => self.restart(replica),
                1 => replica.frozen_until = now + LEASE.mul_f64(4.0 * self.rng.f64()),
                2..300 => replica.wants = wanted,
                300..1100 => self.heartbeat(replica),
                1100..2300 if replica.lease.term_at(now).is_some() => self.decide(replica),
                2300..4800 => self.read(replica),
                4800..7800 => self.route(replica),
                _ => self.finish_requests(replica),
            }
        }
        self.replicas = replicas;
        // The member that reads partition 0 is the slowest.
        let partition = self.rng.usize(..PARTITIONS);
        if self.rng.usize(..80) <= 3 * partition {
            self.processed
                .extend(&self.partitions[partition][self.committed[partition]..]);
            self.committed[partition] = self.partitions[partition].len();
        }
    }
}

/// How many moves settled, or the anomaly.
fn run(seed: u64, omitted: Omitted) -> Result<u32, String> {
    #[expect(
        clippy::disallowed_methods,
        reason = "it is only the origin of the simulated time"
    )]
    let now = Instant::now();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut world = World {
        replicas: (0..3).map(|_| Replica::new(2, now, &mut rng)).collect(),
        callers: vec![(0, now); KEYS as usize],
        rng,
        omitted,
        now,
        fleet_topic: Vec::new(),
        writes: Vec::new(),
        partitions: Default::default(),
        committed: Default::default(),
        processed: Vec::new(),
        acknowledged: BTreeSet::new(),
    };
    let mut wanted = 2;
    for _ in 0..TICKS {
        if world.rng.u32(..600) == 0 {
            wanted = world.rng.u32(1..=PARTITIONS as u32);
        }
        world.tick(wanted);
    }
    let mut last = BTreeMap::new();
    for &(key, number) in world
        .processed
        .iter()
        .filter(|event| world.acknowledged.contains(event))
    {
        if let Some(later) = last.insert(key, number).filter(|&later| later > number) {
            return Err(format!(
                "seed {seed}: event {number} of key {key} was processed after event {later}"
            ));
        }
    }
    let mut log = FleetLog::default();
    let mut in_force = Vec::new();
    for (key, value) in &world.fleet_topic {
        log.apply(key, value.as_deref(), now);
        in_force.extend(log.decision(TOPIC).map(|decision| decision.routing.version));
    }
    in_force.dedup();
    Ok(in_force.len().saturating_sub(1) as u32)
}

#[test]
fn no_interleaving_reorders_a_key() {
    let moves: u32 = (0..SEEDS)
        .map(|seed| run(seed, Omitted::Nothing).unwrap())
        .sum();
    assert!(moves > 100, "only {moves} moves settled");
}

#[test]
fn every_rule_is_needed() {
    for omitted in [
        Omitted::WaitingForReplicas,
        Omitted::DrainingBeforeConfirming,
        Omitted::TheLeaseAtTheAnswer,
        Omitted::WaitingForConsumers,
    ] {
        assert!(
            (0..10 * SEEDS).any(|seed| run(seed, omitted).is_err()),
            "{omitted:?} can be left out"
        );
    }
}
