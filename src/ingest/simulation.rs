//! Drives lanes through seeded sequences of successes, refusals, lost answers and deadlines, on virtual time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Budget, Request, Targets, Topic, lane::Lane};
use crate::{
    event::{Batch, Event, Outcome},
    kafka::Report,
    refusal::Code,
};

const LANES: usize = 2;
const KEYS: u8 = 5;
const TIMEOUT: Duration = Duration::from_secs(10);

/// A request's number, and an event's index in it.
type Id = (u8, u8);

struct World {
    rng: fastrand::Rng,
    now: Instant,
    targets: Targets,
    lanes: [Lane; LANES],
    logs: [Vec<Id>; LANES],
    sent: Vec<(Arc<Request>, tokio::sync::oneshot::Receiver<Vec<Outcome>>)>,
}

impl World {
    fn new(seed: u64) -> Self {
        let budget = Arc::new(Budget::default());
        budget.set_limit(1 << 30);
        let own = Arc::new(Topic::new("t", budget, Arc::default()));
        own.update(|view| view.configured_partitions = LANES as u32);
        let (targets, (lanes, logs, sent)) =
            (Targets { own, dead_letter: None, schema_changes: None }, Default::default());
        Self { rng: fastrand::Rng::with_seed(seed), now: Instant::now(), targets, lanes, logs, sent }
    }

    /// `events` gives each one's key and size.
    fn send(&mut self, events: &[(u8, usize)]) {
        let mut batch = Batch::default();
        for (index, &(key, size)) in events.iter().enumerate() {
            let mut value = vec![self.sent.len() as u8, index as u8];
            value.resize(size, 0);
            let (partition, key, value) =
                (u32::from(key) % LANES as u32, Some(batch.intern(&[key])), Some(batch.intern(&value)));
            batch.push(Event { key, value, partition, ..Event::default() });
        }
        let permit = self.targets.own.account.take(0).unwrap();
        let packed = self.targets.pack(batch, permit, self.now..self.now + TIMEOUT).unwrap();
        for (_, parcel) in packed.parcels {
            self.lanes[parcel.stats.partition as usize].push(parcel);
        }
        self.sent.push((packed.request, packed.answered));
    }

    fn wave(&self, lane: usize) -> Vec<Id> {
        self.lanes[lane]
            .wave()
            .map(|record| record.batch.value(record.event).unwrap())
            .map(|value| (value[0], value[1]))
            .collect()
    }

    fn append(&mut self, lane: usize) -> Report {
        let (start, wave) = (self.logs[lane].len() as i64, self.wave(lane));
        self.logs[lane].extend(wave);
        Report::Written((start..self.logs[lane].len() as i64).collect())
    }

    fn step(&mut self) {
        let lane = self.rng.usize(..LANES);
        let report = match self.rng.u32(..20) {
            0..3 => {
                let events: Vec<_> =
                    (0..self.rng.usize(1..12)).map(|_| (self.rng.u8(..KEYS), self.rng.usize(2..200))).collect();
                return self.send(&events);
            }
            3..9 => {
                self.lanes[lane].start_wave(self.now, self.rng.usize(250..1500), self.rng.usize(1..20));
                return;
            }
            9 => return self.now += Duration::from_secs(self.rng.u64(..5)),
            10 => return self.lanes[lane].expire(self.now),
            11 => return self.rng.choice(&self.sent).iter().for_each(|(request, _)| drop(request.progress(self.now))),
            12..16 => self.append(lane),
            16 => {
                if self.rng.bool() {
                    self.append(lane);
                }
                Report::Unknown { denied: false }
            }
            17 => Report::Returned,
            _ => {
                Report::Refused([Code::EventTooLarge, Code::BrokerRefused, Code::TopicUnavailable][self.rng.usize(..3)])
            }
        };
        self.lanes[lane].end_wave(self.now, &report);
    }
}

#[test]
fn no_order_of_failures_gives_a_gap_a_reorder_or_a_false_answer() {
    let mut seen = [0; 3];
    for seed in 0..300 {
        let mut world = World::new(seed);
        (0..400).for_each(|_| world.step());
        for lane in 0..LANES {
            world.lanes[lane].end_wave(world.now, &Report::Unknown { denied: false });
            world.lanes[lane].expire(world.now + TIMEOUT);
            assert!(world.logs[lane].is_sorted_by(|a, b| a < b), "seed {seed}: a reorder or a duplicate");
        }
        for (number, (request, answered)) in world.sent.iter_mut().enumerate() {
            let mut has_gap = [false; KEYS as usize];
            for (index, (outcome, event)) in
                answered.try_recv().unwrap().into_iter().zip(&request.batch.events).enumerate()
            {
                let place =
                    world.logs[event.partition as usize].iter().position(|id| *id == (number as u8, index as u8));
                match outcome {
                    Outcome::Written { offset, .. } => assert_eq!(place, Some(offset as usize), "seed {seed}"),
                    Outcome::NotWritten(_) | Outcome::Early { .. } => assert_eq!(place, None, "seed {seed}"),
                    Outcome::Unknown(_) => {}
                }
                let has_gap = &mut has_gap[request.batch.key(event).unwrap()[0] as usize];
                assert!(!(*has_gap && place.is_some()), "seed {seed}: a gap");
                *has_gap |= place.is_none();
                seen[outcome.rank()] += 1;
            }
        }
        world.sent.clear();
        assert_eq!(world.targets.own.account.held(), 0, "seed {seed}: memory is still held");
    }
    assert!(seen.iter().all(|&count| count > 1000), "{seen:?}");
}

#[test]
fn only_the_guilty_request_of_a_refused_wave_fails() {
    let mut world = World::new(0);
    (0..3).for_each(|_| world.send(&[(0, 10), (0, 10)]));
    while world.lanes[0].start_wave(world.now, 10_000, usize::MAX) {
        let report =
            if world.wave(0).contains(&(1, 0)) { Report::Refused(Code::BrokerRefused) } else { world.append(0) };
        world.lanes[0].end_wave(world.now, &report);
    }
    assert_eq!(world.logs[0], [(0, 0), (0, 1), (2, 0), (2, 1)]);
    assert_eq!(world.sent[1].1.try_recv().unwrap(), [Outcome::NotWritten(Code::BrokerRefused); 2]);
}
