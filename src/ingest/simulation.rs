//! Drives lanes and their sequences against a model of a broker, on virtual time. Seeded steps bring successes,
//! refusals, lost answers, copies that arrive late, and deadlines.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Budget, Request, Targets, Topic, lane::Lane};
use crate::{
    kafka::{BaseSequence, ProducerIdAndEpoch, Report, Sequence, Verdict},
    model::{ErrorCode, Event, Events, Outcome},
};

const LANES: usize = 2;
const KEYS: u8 = 5;
const TIMEOUT: Duration = Duration::from_secs(10);

/// A request's number, and an event's index in it.
type Id = (u8, u8);

/// A partition as Kafka keeps it for one producer id.
#[derive(Default)]
struct Partition {
    log: Vec<Id>,
    epoch: i16,
    /// The epoch's batches: first sequence number, length and offset.
    batches: Vec<(i32, i32, i64)>,
}

impl Partition {
    fn take(&mut self, BaseSequence { identity, first }: BaseSequence, wave: &[Id]) -> Verdict {
        if identity.epoch > self.epoch && first == 0 {
            (self.epoch, self.batches) = (identity.epoch, Vec::new());
        }
        let (count, offset) = (wave.len() as i32, self.log.len() as i64);
        let known = self
            .batches
            .iter()
            .rev()
            .take(5)
            .find(|batch| (batch.0, batch.1) == (first, count));
        match known {
            _ if identity.epoch != self.epoch => Verdict::OutOfSequence,
            Some(&(.., offset)) => Verdict::Written(offset),
            None if first != self.batches.last().map_or(0, |last| last.0 + last.1) => {
                Verdict::OutOfSequence
            }
            None => {
                self.batches.push((first, count, offset));
                self.log.extend(wave);
                Verdict::Written(offset)
            }
        }
    }
}

struct World {
    rng: fastrand::Rng,
    now: Instant,
    targets: Targets,
    lanes: [Lane; LANES],
    sequences: [Sequence; LANES],
    identity: Option<ProducerIdAndEpoch>,
    partitions: [Partition; LANES],
    /// Copies that are still on their way to a partition.
    strays: Vec<(usize, BaseSequence, Vec<Id>)>,
    sent: Vec<(Arc<Request>, tokio::sync::oneshot::Receiver<Vec<Outcome>>)>,
}

impl World {
    fn new(seed: u64) -> Self {
        let budget = Arc::new(Budget::default());
        budget.set_limit(1 << 30);
        let own = Arc::new(Topic::new("t", budget, Arc::default()));
        own.update(|view| view.configured_partitions = LANES as u32);
        let (targets, (lanes, sequences, partitions, strays, sent)) = (
            Targets {
                own,
                dead_letter: None,
                schema_changes: None,
            },
            Default::default(),
        );
        let (rng, identity) = (
            fastrand::Rng::with_seed(seed),
            Some(ProducerIdAndEpoch {
                source: 0,
                id: 1,
                epoch: 0,
            }),
        );
        Self {
            rng,
            now: Instant::now(),
            targets,
            lanes,
            sequences,
            identity,
            partitions,
            strays,
            sent,
        }
    }

    /// `events` gives each one's key and size.
    fn send(&mut self, events: &[(u8, usize)]) {
        let mut batch = Events::default();
        for (index, &(key, size)) in events.iter().enumerate() {
            let mut value = vec![self.sent.len() as u8, index as u8];
            value.resize(size, 0);
            let (partition, key, value) = (
                u32::from(key) % LANES as u32,
                Some(batch.intern(&[key])),
                Some(batch.intern(&value)),
            );
            batch.push(Event {
                key,
                value,
                partition,
                ..Event::default()
            });
        }
        let permit = self.targets.own.account.take(0).unwrap();
        let packed = self
            .targets
            .pack(batch, permit, self.now..self.now + TIMEOUT)
            .unwrap();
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

    /// Sends the lane's wave once. `network` says what the producer hears of it.
    fn attempt(
        &mut self,
        lane: usize,
        network: impl FnOnce(&mut Self, BaseSequence, Vec<Id>) -> Verdict,
    ) {
        let wave = self.wave(lane);
        if wave.is_empty() {
            return;
        }
        let (count, numbering) = (
            wave.len(),
            self.sequences[lane].attempt(self.identity.unwrap()),
        );
        let verdict = network(self, numbering, wave);
        if let Some(report) = self.sequences[lane].judge(verdict, count, &mut self.identity) {
            self.lanes[lane].end_wave(self.now, report);
        }
    }

    fn abandon(&mut self, lane: usize) {
        self.sequences[lane].restart(&mut self.identity);
        self.lanes[lane].end_wave(self.now, Report::Unknown);
    }

    fn step(&mut self) {
        let lane = self.rng.usize(..LANES);
        match self.rng.u32(..26) {
            0..3 => {
                let events: Vec<_> = (0..self.rng.usize(1..12))
                    .map(|_| (self.rng.u8(..KEYS), self.rng.usize(2..200)))
                    .collect();
                self.send(&events);
            }
            3..9 => drop(self.lanes[lane].start_wave(
                self.now,
                self.rng.usize(250..1500),
                self.rng.usize(..3000),
            )),
            9 => self.now += Duration::from_secs(self.rng.u64(..5)),
            10 => self.lanes[lane].expire(self.now),
            11 => self
                .rng
                .choice(&self.sent)
                .iter()
                .for_each(|(request, _)| drop(request.progress(self.now))),
            12..17 => self.attempt(lane, |world, numbering, wave| {
                world.partitions[lane].take(numbering, &wave)
            }),
            17..20 => self.attempt(lane, |world, numbering, wave| {
                world.strays.push((lane, numbering, wave));
                if world.rng.u8(..4) == 0 {
                    Verdict::Unclear
                } else {
                    Verdict::Passing
                }
            }),
            20..22 if !self.strays.is_empty() => {
                let (lane, numbering, wave) =
                    self.strays.swap_remove(self.rng.usize(..self.strays.len()));
                self.partitions[lane].take(numbering, &wave);
            }
            22 => self.abandon(lane),
            23 => self.attempt(lane, |_, _, _| Verdict::OutOfSequence),
            _ => self.attempt(lane, |world, _, _| {
                Verdict::Refused(
                    [
                        ErrorCode::EventTooLarge,
                        ErrorCode::BrokerRefused,
                        ErrorCode::TopicUnavailable,
                    ][world.rng.usize(..3)],
                )
            }),
        }
    }
}

#[test]
fn no_order_of_failures_gives_a_gap_a_reorder_or_a_false_answer() {
    let mut seen = [0; 3];
    for seed in 0..300 {
        let mut world = World::new(seed);
        (0..400).for_each(|_| world.step());
        for lane in 0..LANES {
            world.abandon(lane);
            world.lanes[lane].expire(world.now + TIMEOUT);
            assert!(
                world.partitions[lane].log.is_sorted_by(|a, b| a < b),
                "seed {seed}: a reorder or a duplicate"
            );
        }
        for (number, (request, answered)) in world.sent.iter_mut().enumerate() {
            let mut has_gap = [false; KEYS as usize];
            for (index, (outcome, event)) in answered
                .try_recv()
                .unwrap()
                .into_iter()
                .zip(&request.batch.list)
                .enumerate()
            {
                let place = world.partitions[event.partition as usize]
                    .log
                    .iter()
                    .position(|id| *id == (number as u8, index as u8));
                match outcome {
                    Outcome::Written { offset, .. } => {
                        assert_eq!(place, Some(offset as usize), "seed {seed}")
                    }
                    Outcome::NotWritten(_) | Outcome::Early { .. } => {
                        assert_eq!(place, None, "seed {seed}")
                    }
                    Outcome::Unknown(_) => {}
                }
                let has_gap = &mut has_gap[request.batch.key(event).unwrap()[0] as usize];
                assert!(!(*has_gap && place.is_some()), "seed {seed}: a gap");
                *has_gap |= place.is_none();
                seen[outcome.rank()] += 1;
            }
        }
        world.sent.clear();
        assert_eq!(
            world.targets.own.account.held(),
            0,
            "seed {seed}: memory is still held"
        );
    }
    assert!(seen.iter().all(|&count| count > 1000), "{seen:?}");
}

#[test]
fn only_the_guilty_request_of_a_refused_wave_fails() {
    let mut world = World::new(0);
    (0..3).for_each(|_| world.send(&[(0, 10), (0, 10)]));
    while world.lanes[0].start_wave(world.now, 10_000, usize::MAX) {
        world.attempt(0, |world, numbering, wave| {
            if wave.contains(&(1, 0)) {
                Verdict::Refused(ErrorCode::BrokerRefused)
            } else {
                world.partitions[0].take(numbering, &wave)
            }
        });
    }
    assert_eq!(world.partitions[0].log, [(0, 0), (0, 1), (2, 0), (2, 1)]);
    assert_eq!(
        world.sent[1].1.try_recv().unwrap(),
        [Outcome::NotWritten(ErrorCode::BrokerRefused); 2]
    );
}
