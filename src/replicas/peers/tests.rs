//! The values in `released-format.txt` are those of commit 398c765. Replicas of two releases must understand each
//! other during a rollout.

use super::{
    seal::{Direction, Exchange},
    wire::{self, Deadline},
};
use crate::{
    crypto::HmacKey,
    model::{Attempt, ErrorCode, Event, EventId, EventIdentity, Events, Outcome, Position, Span},
};

const DEADLINE: Deadline = Deadline {
    left_ms: 1,
    end_epoch_ms: 2,
};
const ATTEMPTS: [Attempt; 6] = [
    Attempt::NotTaken,
    Attempt::Finished(Outcome::Written {
        offset: 7,
        duplicate: false,
    }),
    Attempt::Finished(Outcome::Written {
        offset: 7,
        duplicate: true,
    }),
    Attempt::Finished(Outcome::Early { missing: 2 }),
    Attempt::Finished(Outcome::NotWritten(ErrorCode::Late)),
    Attempt::Finished(Outcome::Unknown(ErrorCode::NoOwner)),
];

fn one_event() -> Events {
    let identity = EventIdentity {
        id: Some(EventId {
            hash: 3 << 64,
            checksum: 0,
        }),
        position: Some(Position::from_count(3)),
    };
    let mut events = Events {
        identities: vec![identity],
        ..Events::default()
    };
    events.push_header(b"a", None);
    let key = Some(events.intern(b"key"));
    events.push(Event {
        key,
        headers: Span { start: 0, len: 1 },
        partition: 4,
        timestamp: 5,
        ..Event::default()
    });
    events
}

#[test]
fn the_format_is_the_released_one() {
    let secret = HmacKey::sha256(b"sixteen-characters");
    let exchange = Exchange::new(&secret, "orders", "00112233445566778899aabbccddeeff");
    let lines = vec![
        const_hex::encode(wire::encode_events(&one_event(), &[0], DEADLINE)),
        const_hex::encode(wire::encode_attempts(&ATTEMPTS)),
        exchange.pass(),
        const_hex::encode(exchange.seal(Direction::Request, b"events")),
        const_hex::encode(exchange.seal(Direction::Reply, b"outcomes")),
    ];
    assert_eq!(
        lines,
        include_str!("released-format.txt")
            .lines()
            .collect::<Vec<_>>()
    );
}

#[test]
fn events_and_attempts_arrive_as_they_left_and_a_cut_message_is_refused() {
    let events = one_event();
    let sent = wire::encode_events(&events, &[0], DEADLINE);
    let (arrived, deadline) = wire::decode_events(sent.clone().into()).unwrap();
    assert_eq!(arrived.key(arrived.get(0)), Some(&b"key"[..]));
    assert_eq!(arrived.get(0).value, None);
    assert_eq!(arrived.identities, events.identities);
    assert_eq!(wire::encode_events(&arrived, &[0], deadline), sent);
    for cut in 17..sent.len() {
        assert!(wire::decode_events(sent[..cut].to_vec().into()).is_err());
    }
    assert_eq!(
        wire::decode_attempts(&wire::encode_attempts(&ATTEMPTS)).unwrap(),
        ATTEMPTS
    );
}

/// `released-b2fbd79.txt` has one exchange between two replicas of that commit: the request's header and body, the
/// reply, and the proof that came with the rejection of a damaged copy.
#[test]
fn an_exchange_between_two_released_replicas_is_understood() {
    let lines: Vec<_> = include_str!("released-b2fbd79.txt").lines().collect();
    let [header, request, reply, proof] = lines[..] else {
        panic!("the file has four lines")
    };
    let bytes = |hex: &str| bytes::Bytes::from(const_hex::decode(hex).unwrap());
    let secret = HmacKey::sha256(b"sixteen-characters");
    let (ticket, pass) = header.split_once(' ').unwrap();
    let exchange = Exchange::new(&secret, "orders", ticket);
    assert!(exchange.is_pass(pass.as_bytes()));
    assert!(exchange.is_rejection_proof(proof.as_bytes()));

    let message = exchange.open(Direction::Request, &bytes(request)).unwrap();
    let (events, deadline) = wire::decode_events(message.clone().into()).unwrap();
    assert_eq!(events.list.len(), 1);
    assert!(
        events
            .value(events.get(0))
            .unwrap()
            .ends_with(br#""id":1}"#)
    );
    assert_eq!(wire::encode_events(&events, &[0], deadline), message);

    let attempts = super::open_reply(&secret, "orders", ticket, bytes(reply)).unwrap();
    assert!(matches!(
        attempts[..],
        [Attempt::Finished(Outcome::Written {
            duplicate: false,
            ..
        })]
    ));
}
