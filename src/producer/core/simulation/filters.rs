//! Single scenarios for the filters, on one owned partition with a broker that makes no trouble.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{
    cluster::ModelPartition,
    world::{settings, start_time, topic_state},
};
use crate::{
    config::{Late, OrderBy, Time, UnknownKey},
    kafka::{PartitionResponse, ProduceResult, ProducerIdAndEpoch},
    model::{Attempt, ErrorCode, Event, EventId, EventIdentity, Events, Outcome, Position},
    producer::core::{
        Action, DedupWindow, FilterSettings, ID_BYTES, Now, PendingEvents, Recovered, RequestId,
        Sender, TopicKey,
    },
};

const WINDOW: Duration = Duration::from_secs(60);
const WAIT_SECONDS: u64 = 2;

struct Owner {
    sender: Sender,
    topic: TopicKey,
    now: Now,
    partition: ModelPartition,
    epoch: i16,
    answers: HashMap<RequestId, Vec<Attempt>>,
    /// The broker refuses every batch of more records than this as too large.
    most_records: usize,
}

fn order_by(contiguous: bool, late: Late, unknown_key: UnknownKey) -> Option<OrderBy> {
    Some(OrderBy {
        field: String::new(),
        contiguous,
        start: None,
        wait: Time::seconds(WAIT_SECONDS),
        late,
        unknown_key,
    })
}

fn id(hash: u128, checksum: u32) -> EventIdentity {
    EventIdentity {
        id: Some(EventId { hash, checksum }),
        position: None,
    }
}

fn at(count: i64) -> EventIdentity {
    EventIdentity {
        position: Some(Position::from_count(count)),
        ..id(count as u128, 0)
    }
}

fn written(offset: i64) -> Attempt {
    Attempt::Finished(Outcome::Written {
        offset,
        duplicate: false,
    })
}

fn duplicate(offset: i64) -> Attempt {
    Attempt::Finished(Outcome::Written {
        offset,
        duplicate: true,
    })
}

fn refused(code: ErrorCode) -> Attempt {
    Attempt::Finished(Outcome::NotWritten(code))
}

impl Owner {
    fn new(order_by: Option<OrderBy>, window_memory: usize) -> Self {
        let now = start_time();
        let mut sender = Sender::new(settings(), now);
        let partitions = sender.partitions();
        let topic = partitions.add_topic("t".into(), topic_state(std::iter::once(0), 1 << 20));
        partitions.set_filters(
            topic,
            Some(FilterSettings {
                order_by,
                window: WINDOW,
                window_memory,
                on_id_conflict: Default::default(),
            }),
        );
        partitions.assign(topic, &[0], false, now);
        partitions.extend_lease(topic, now.instant + 100 * WINDOW, now);
        Self {
            sender,
            topic,
            now,
            partition: ModelPartition::default(),
            epoch: 0,
            answers: HashMap::new(),
            most_records: usize::MAX,
        }
    }

    fn send(&mut self, identities: &[EventIdentity]) -> RequestId {
        let mut events = Events {
            identities: identities.into(),
            ..Events::default()
        };
        let key = Some(events.intern(b"k"));
        for _ in identities {
            events.push(Event {
                key,
                value: key,
                ..Event::default()
            });
        }
        let pending = PendingEvents {
            lease: None,
            events: Arc::new(events),
            indexes: (0..identities.len() as u32).collect(),
            topics: [self.topic; 3],
            deadline: self.now.instant + Duration::from_secs(10),
            memory: 1,
            free_memory: 1 << 30,
        };
        self.sender.submit(pending, self.now).unwrap()
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now.instant + time;
        while self.now.instant <= end {
            self.sender.advance(self.now);
            while let Some(action) = self.sender.next_action() {
                self.carry_out(action);
            }
            self.now = self.now.plus(Duration::from_millis(10));
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Connect { broker, .. } => {
                self.sender.on_connected(broker, Duration::ZERO, None)
            }
            Action::Produce { id, produce, .. } => {
                let batch = &produce.batches[0];
                let is_too_large = batch.records.len() > self.most_records;
                let response = if is_too_large {
                    PartitionResponse::Refused(ErrorCode::EventTooLarge)
                } else {
                    self.partition.append(batch)
                };
                self.sender
                    .on_response(id, ProduceResult::all(response, &produce), self.now);
            }
            Action::Recover(recovery) => {
                self.epoch += 1;
                let producer = ProducerIdAndEpoch {
                    id: 1,
                    epoch: self.epoch,
                };
                let window = DedupWindow::new(WINDOW, self.partition.log.len() as i64);
                let recovered = Recovered {
                    topic_id: None,
                    is_new_log: false,
                    producer,
                    window,
                    batch_offset: None,
                    predecessor_stops_at: None,
                };
                self.sender.partitions().on_recovered(
                    self.topic,
                    0,
                    recovery.id,
                    recovered,
                    self.now,
                );
            }
            Action::Answer { request, attempts } => drop(self.answers.insert(request, attempts)),
            _ => {}
        }
    }

    /// Sends a request and lets it wait as long as it can.
    fn ask(&mut self, identities: &[EventIdentity]) -> Vec<Attempt> {
        let request = self.send(identities);
        for _ in 0..100 {
            self.run_for(Duration::from_millis(50));
            if let Some(attempts) = self.answers.remove(&request) {
                return attempts;
            }
        }
        panic!("the request was not answered");
    }

    fn stored_positions(&self) -> Vec<i64> {
        self.partition
            .log
            .iter()
            .flatten()
            .map(|record| {
                record
                    .header
                    .unwrap()
                    .identity
                    .position
                    .unwrap()
                    .to_count()
                    .unwrap()
            })
            .collect()
    }
}

#[test]
fn a_repeat_in_the_same_batch_shares_the_first_record() {
    let mut owner = Owner::new(None, usize::MAX);
    let first = owner.send(&[id(1, 0)]);
    assert_eq!(owner.ask(&[id(1, 0), id(2, 0)]), [duplicate(0), written(1)]);
    assert_eq!(owner.answers[&first], [written(0)]);
}

#[test]
fn a_conflict_stops_its_key_but_not_the_repeats() {
    let mut owner = Owner::new(None, usize::MAX);
    owner.ask(&[id(1, 0), id(2, 0)]);
    owner.run_for(WINDOW - Duration::from_secs(1));
    assert_eq!(
        owner.ask(&[id(1, 9), id(2, 0), id(3, 0)]),
        [
            refused(ErrorCode::IdConflict),
            duplicate(1),
            refused(ErrorCode::EarlierEventRefused)
        ]
    );
}

#[test]
fn an_id_is_forgotten_after_the_window() {
    let mut owner = Owner::new(None, usize::MAX);
    owner.ask(&[id(1, 0)]);
    owner.run_for(WINDOW + Duration::from_secs(3));
    assert_eq!(
        owner.sender.partitions().status(owner.topic).window_bytes,
        0
    );
    assert_eq!(
        owner.sender.partitions().progress(owner.topic, owner.now)[0].window_start,
        1
    );
    assert_eq!(owner.ask(&[id(1, 9)]), [written(1)]);
}

#[test]
fn a_full_window_turns_new_ids_away_and_forgets_none() {
    let mut owner = Owner::new(None, 2 * ID_BYTES);
    assert_eq!(
        owner.ask(&[id(1, 0), id(2, 0), id(3, 0), id(1, 0)]),
        [
            written(0),
            written(1),
            refused(ErrorCode::WindowFull),
            duplicate(0)
        ]
    );
}

#[test]
fn a_log_that_starts_again_without_a_topic_id_voids_the_window() {
    let mut owner = Owner::new(None, usize::MAX);
    owner.ask(&[id(1, 0), id(2, 0)]);
    owner.partition = ModelPartition::default();
    assert_eq!(owner.ask(&[id(2, 0)]), [written(0)]);
}

#[test]
fn a_batch_that_is_too_large_is_halved_until_it_fits() {
    let mut owner = Owner::new(None, usize::MAX);
    owner.most_records = 1;
    let other = owner.send(&[id(9, 0)]);
    assert_eq!(
        owner.ask(&[id(1, 0), id(2, 0), id(3, 0)]),
        [written(1), written(2), written(3)]
    );
    assert_eq!(owner.answers[&other], [written(0)]);
}

#[test]
fn any_shuffle_with_repeats_comes_out_counted() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut owner = Owner::new(order_by(true, Late::Reject, UnknownKey::Reject), usize::MAX);
        let mut identities: Vec<_> = (1..=30)
            .flat_map(|count| vec![at(count); rng.usize(1..3)])
            .collect();
        rng.shuffle(&mut identities);
        let mut requests = Vec::new();
        for chunk in identities.chunks(rng.usize(1..6)) {
            requests.push((chunk, owner.send(chunk)));
            if rng.bool() {
                owner.run_for(Duration::ZERO);
            }
        }
        owner.run_for(Duration::from_millis(500));
        assert_eq!(
            owner.stored_positions(),
            Vec::from_iter(1..=30),
            "seed {seed}"
        );
        for (chunk, request) in requests {
            for (identity, attempt) in chunk.iter().zip(&owner.answers[&request]) {
                let offset = identity.position.unwrap().to_count().unwrap() - 1;
                assert!(
                    [written(offset), duplicate(offset)].contains(attempt),
                    "seed {seed}"
                );
            }
        }
    }
}

#[test]
fn strict_settings_refuse_unknown_early_and_late_events() {
    let mut owner = Owner::new(order_by(true, Late::Reject, UnknownKey::Reject), usize::MAX);
    assert_eq!(owner.ask(&[at(5)]), [refused(ErrorCode::UnknownKey)]);
    assert_eq!(
        owner.ask(&[at(3), at(1)]),
        [Attempt::Finished(Outcome::Early { missing: 2 }), written(0)]
    );
    assert_eq!(
        owner.ask(&[EventIdentity { id: None, ..at(1) }, at(2)]),
        [refused(ErrorCode::Late), written(1)]
    );
}

#[test]
fn lenient_settings_begin_at_the_lowest_number_and_write_late_events() {
    let mut owner = Owner::new(order_by(true, Late::Write, UnknownKey::Accept), usize::MAX);
    assert_eq!(
        owner.ask(&[at(9), at(6), at(5)]),
        [
            Attempt::Finished(Outcome::Early { missing: 7 }),
            written(1),
            written(0)
        ]
    );
    owner.ask(&[at(2), at(7)]);
    assert_eq!(owner.stored_positions(), [5, 6, 2, 7]);
}

#[test]
fn without_a_counter_events_are_held_and_sorted() {
    let mut owner = Owner::new(
        order_by(false, Late::Reject, UnknownKey::Accept),
        usize::MAX,
    );
    owner.send(&[at(30), at(10)]);
    owner.run_for(Duration::from_secs(1));
    owner.send(&[at(40), at(20)]);
    owner.run_for(Duration::from_millis(500));
    assert_eq!(owner.sender.partitions().status(owner.topic).held_events, 4);
    owner.run_for(Duration::from_millis(700));
    assert_eq!(owner.stored_positions(), [10, 20, 30]);
    assert_eq!(owner.ask(&[at(25)]), [refused(ErrorCode::Late)]);
    owner.run_for(Duration::from_secs(1));
    assert_eq!(owner.stored_positions(), [10, 20, 30, 40]);
}
