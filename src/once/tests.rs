use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot::{self, Receiver};

use super::{
    Fate, Work,
    job::Job,
    sequencer::{Clock, Room, Sequencer},
    stamp::OnceHeader,
    window::{ID_BYTES, Window},
    wire,
};
use crate::{
    config::{Late, OrderBy, Time, UnknownKey},
    ingest::{Account, Budget},
    model::{ErrorCode, Event, EventIdentity, Events, Outcome, POSITION_UNIT},
};

/// One partition on virtual time.
struct Partition {
    sequencer: Sequencer,
    window: Window,
    clock: Clock,
    memory: usize,
    /// Each record's position or id, and whether it is marked late.
    log: Vec<(i128, bool)>,
}

fn order(contiguous: bool, late: Late, unknown_key: UnknownKey) -> Option<OrderBy> {
    Some(OrderBy {
        field: String::new(),
        contiguous,
        start: None,
        wait: Time::seconds(2),
        late,
        unknown_key,
    })
}

fn id(id: u64, content: u32) -> EventIdentity {
    EventIdentity {
        id: Some(([id, 0], content)),
        position: None,
    }
}

fn at(position: i128) -> EventIdentity {
    EventIdentity {
        position: Some(position * POSITION_UNIT),
        ..id(position as u64, 0)
    }
}

fn written(offset: i64, duplicate: bool) -> Fate {
    Some(Outcome::Written { offset, duplicate })
}

fn refused(code: ErrorCode) -> Fate {
    Some(Outcome::NotWritten(code))
}

impl Partition {
    fn new(order: Option<OrderBy>) -> Self {
        let (window, clock) = (
            Window::new(Duration::from_secs(60), 0),
            Clock {
                now: Instant::now(),
                epoch_seconds: 1000,
            },
        );
        Self {
            sequencer: Sequencer::new(order),
            window,
            clock,
            memory: usize::MAX,
            log: Vec::new(),
        }
    }

    fn send(&mut self, identities: &[EventIdentity]) -> Receiver<Vec<Fate>> {
        let batch = Events {
            list: vec![Event::default(); identities.len()],
            identities: identities.into(),
            ..Events::default()
        };
        let work = Arc::new(Work {
            batch,
            _permit: Account::new(Arc::<Budget>::default()).take(0).unwrap(),
        });
        let ((reply, replied), indexes) =
            (oneshot::channel(), (0..identities.len() as u32).collect());
        self.sequencer.push(
            Job {
                work,
                partition: 0,
                indexes,
                deadline: self.clock.now + Duration::from_secs(10),
                reply,
            },
            self.clock.now,
        );
        replied
    }

    fn round_after(&mut self, seconds: u32) {
        self.clock = Clock {
            now: self.clock.now + Duration::from_secs(seconds.into()),
            epoch_seconds: self.clock.epoch_seconds + seconds,
        };
        self.window.sweep(self.clock.epoch_seconds);
        let mut room = Room {
            max_message_bytes: 1 << 20,
            window_bytes: &mut (self.memory - self.window.bytes()),
        };
        let (plan, start) = (
            self.sequencer.plan(&self.window, self.clock, &mut room),
            self.log.len() as i64,
        );
        let shown = |mark: EventIdentity| {
            mark.position.map_or_else(
                || mark.id.unwrap().0[0].into(),
                |position| position / POSITION_UNIT,
            )
        };
        self.log.extend(plan.writes.iter().map(|write| {
            (
                shown(write.work.batch.identities[write.index]),
                write.is_late,
            )
        }));
        self.sequencer
            .commit(plan, start, &mut self.window, self.clock);
    }

    /// Sends a request and lets it wait as long as it can.
    fn ask(&mut self, identities: &[EventIdentity]) -> Vec<Fate> {
        let mut replied = self.send(identities);
        self.round_after(0);
        replied.try_recv().unwrap_or_else(|_| {
            self.round_after(2);
            replied.try_recv().unwrap()
        })
    }

    fn positions(&self) -> Vec<i128> {
        self.log.iter().map(|(position, _)| *position).collect()
    }
}

#[test]
fn a_repeat_gets_the_first_place_until_the_window_has_passed() {
    let mut partition = Partition::new(None);
    let (mut first, mut in_flight) = (
        partition.send(&[id(1, 0)]),
        partition.send(&[id(1, 0), id(2, 0)]),
    );
    partition.round_after(0);
    assert_eq!(
        [first.try_recv().unwrap(), in_flight.try_recv().unwrap()].concat(),
        [written(0, false), written(0, true), written(1, false)]
    );
    partition.round_after(60);
    let fates = partition.ask(&[id(1, 9), id(2, 0), id(3, 0)]);
    assert_eq!(
        fates,
        [
            refused(ErrorCode::IdConflict),
            written(1, true),
            refused(ErrorCode::EarlierEventRefused)
        ]
    );
    partition.round_after(5);
    assert_eq!((partition.window.bytes(), partition.window.start()), (0, 2));
    assert_eq!(partition.ask(&[id(1, 9)]), [written(2, false)]);
}

#[test]
fn a_full_window_turns_new_ids_away_and_forgets_none() {
    let mut partition = Partition::new(None);
    partition.memory = 2 * ID_BYTES;
    assert_eq!(
        partition.ask(&[id(1, 0), id(2, 0), id(3, 0), id(1, 0)]),
        [
            written(0, false),
            written(1, false),
            refused(ErrorCode::WindowFull),
            written(0, true)
        ]
    );
}

#[test]
fn any_shuffle_with_repeats_comes_out_counted() {
    for seed in 0..200 {
        let (mut rng, mut partition) = (
            fastrand::Rng::with_seed(seed),
            Partition::new(order(true, Late::Reject, UnknownKey::Reject)),
        );
        let mut identities: Vec<_> = (1..=30)
            .flat_map(|position| vec![at(position); rng.usize(1..3)])
            .collect();
        rng.shuffle(&mut identities);
        let mut replies = Vec::new();
        for request in identities.chunks(rng.usize(1..6)) {
            replies.push((request, partition.send(request)));
            (0..rng.u8(..2)).for_each(|_| partition.round_after(0));
        }
        partition.round_after(0);
        assert_eq!(partition.positions(), Vec::from_iter(1..=30), "seed {seed}");
        for (mark, fate) in replies.into_iter().flat_map(|(identities, mut replied)| {
            identities.iter().zip(replied.try_recv().unwrap())
        }) {
            assert!(
                matches!(fate, Some(Outcome::Written { offset, .. }) if mark.position == Some(i128::from(offset + 1) * POSITION_UNIT))
            );
        }
    }
}

#[test]
fn early_late_and_unknown_events_follow_the_settings() {
    let mut strict = Partition::new(order(true, Late::Reject, UnknownKey::Reject));
    assert_eq!(strict.ask(&[at(5)]), [refused(ErrorCode::UnknownKey)]);
    assert_eq!(
        strict.ask(&[at(3), at(1)]),
        [Some(Outcome::Early { missing: 2 }), written(0, false)]
    );
    assert_eq!(
        strict.ask(&[EventIdentity { id: None, ..at(1) }, at(2)]),
        [refused(ErrorCode::Late), written(1, false)]
    );

    let mut lenient = Partition::new(order(true, Late::Write, UnknownKey::Accept));
    assert_eq!(
        lenient.ask(&[at(9), at(6), at(5)]),
        [
            Some(Outcome::Early { missing: 7 }),
            written(1, false),
            written(0, false)
        ]
    );
    lenient.ask(&[at(2), at(7)]);
    assert_eq!(lenient.log, [(5, false), (6, false), (2, true), (7, false)]);
}

#[test]
fn without_a_counter_events_are_held_and_sorted() {
    let mut partition = Partition::new(order(false, Late::Reject, UnknownKey::Accept));
    let _first = partition.send(&[at(30), at(10)]);
    partition.round_after(0);
    let _second = partition.send(&[at(40), at(20)]);
    partition.round_after(1);
    assert_eq!(partition.sequencer.held(), 4);
    partition.round_after(1);
    assert_eq!(partition.positions(), [10, 20, 30]);
    assert_eq!(partition.ask(&[at(25)]), [refused(ErrorCode::Late)]);
    partition.round_after(1);
    assert_eq!(partition.positions(), [10, 20, 30, 40]);
}

#[test]
fn stamps_of_version_one_stay_readable() {
    let header = b"1;t=1766664000;i=00000000000000070000000000000000;c=0000002a;p=-7000000000";
    let stamp = OnceHeader {
        written: 1_766_664_000,
        mark: EventIdentity {
            position: Some(-7 * POSITION_UNIT),
            ..id(7, 42)
        },
    };
    assert_eq!(
        (OnceHeader::decode(header).unwrap(), stamp.encode()),
        (Some(stamp), header.to_vec())
    );
    assert_eq!(OnceHeader::decode(b"someone else's").unwrap(), None);
    assert!(OnceHeader::decode(b"2;t=1").is_err());
}

#[test]
fn forwarded_events_and_fates_arrive_as_they_left() {
    let mut batch = Events {
        identities: vec![at(3)],
        ..Events::default()
    };
    batch.push_header(b"a", None);
    let (key, headers) = (
        Some(batch.intern(b"key")),
        crate::model::Span { start: 0, len: 1 },
    );
    batch.push(Event {
        key,
        headers,
        partition: 4,
        timestamp: 5,
        ..Event::default()
    });
    let sent = wire::encode_events(&batch, &[0], [1, 2]);
    let (arrived, deadline) = wire::decode_events(sent.clone().into()).unwrap();
    assert_eq!(
        (
            arrived.key(&arrived.list[0]),
            arrived.list[0].value,
            &arrived.identities
        ),
        (Some(&b"key"[..]), None, &batch.identities)
    );
    assert_eq!(wire::encode_events(&arrived, &[0], deadline), sent);
    assert!((17..sent.len()).all(|cut| wire::decode_events(sent[..cut].to_vec().into()).is_err()));
    let fates = [
        None,
        written(7, true),
        refused(ErrorCode::Late),
        Some(Outcome::Early { missing: 2 }),
        Some(Outcome::Unknown(ErrorCode::NoOwner)),
    ];
    assert_eq!(
        wire::decode_fates(&wire::encode_fates(&fates)).unwrap(),
        fates
    );
}

/// The values are those of commit 398c765. Replicas of two releases must understand each other in a rollout.
#[test]
fn the_peer_format_is_the_released_one() {
    use super::seal::{Direction, Seal};
    use crate::text::hex;

    let mut batch = Events {
        identities: vec![at(3)],
        ..Events::default()
    };
    batch.push_header(b"a", None);
    let (key, headers) = (
        Some(batch.intern(b"key")),
        crate::model::Span { start: 0, len: 1 },
    );
    batch.push(Event {
        key,
        headers,
        partition: 4,
        timestamp: 5,
        ..Event::default()
    });
    let fates = [
        None,
        written(7, false),
        written(7, true),
        Some(Outcome::Early { missing: 2 }),
        refused(ErrorCode::Late),
        Some(Outcome::Unknown(ErrorCode::NoOwner)),
    ];
    let secret = aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, b"sixteen-characters");
    let (seal, pass) = Seal::new(&secret, "orders", "00112233445566778899aabbccddeeff");
    let lines = [
        hex(&wire::encode_events(&batch, &[0], [1, 2])),
        hex(&wire::encode_fates(&fates)),
        pass,
        hex(&seal.close(Direction::Request, b"events".to_vec())),
        hex(&seal.close(Direction::Reply, b"outcomes".to_vec())),
    ];
    assert_eq!(
        lines.to_vec(),
        include_str!("released-peer-format.txt")
            .lines()
            .collect::<Vec<_>>()
    );
}
