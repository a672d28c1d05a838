//! `released-b2fbd79.txt` is what two replicas of that commit wrote while they grew `orders` from 2 to 4 partitions.
//! Every later release must read it, and write what that one can read.
#![allow(clippy::disallowed_methods)]

use std::time::Instant;

use super::{FleetLog, Record, stored_routing};
use crate::{config::Topic, routing::KeyText};

/// Each record's key and value. A tombstone has no value.
fn records() -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
    include_str!("released-b2fbd79.txt")
        .lines()
        .map(|line| match line.split_once(' ') {
            Some((key, value)) => (key, Some(value)),
            None => (line, None),
        })
}

#[test]
fn each_record_is_read_and_written_unchanged() {
    for (key, value) in records() {
        let Some(value) = value else { continue };
        let record = Record::parse(key, value.as_bytes()).unwrap().unwrap();
        assert_eq!(record.key(), key);
        assert_eq!(str::from_utf8(&record.value()).unwrap(), value);
    }
}

#[test]
fn the_log_ends_with_the_routings_that_were_in_force() {
    let mut log = FleetLog::default();
    for (key, value) in records() {
        log.apply(key, value.map(str::as_bytes), 7000, Instant::now());
    }
    assert_eq!(log.error(), None);
    assert!(log.members.is_empty());
    let orders = log.decision("orders").unwrap();
    assert_eq!(orders.routing.fingerprint, "d24529e8d28d3381");
    assert_eq!(orders.left_when, [(0, 7), (1, 7)].into());
    assert_eq!(orders.left_at, [(0, 4), (1, 3)].into());
    assert_eq!(
        log.routing_text("orders", &orders.earlier[0]).unwrap(),
        r#"{"settings":{"partitions":2,"key":"{/k}"},"tables":{}}"#
    );
}

#[test]
fn each_stored_routing_opens_with_its_fingerprint() {
    let mut log = FleetLog::default();
    for (key, value) in records() {
        log.apply(key, value.map(str::as_bytes), 7000, Instant::now());
    }
    let open = |topic| {
        let routing = &log.decision(topic).unwrap().routing;
        let pipeline = stored_routing::load(&log, topic, routing, &Topic::default()).unwrap();
        assert_eq!(pipeline.fingerprint, routing.fingerprint);
        pipeline
    };
    assert_eq!(open("orders").router.partitions, Some(4));
    // Its lookup table has a row that is commented out, which that release counted in the fingerprint.
    let placed = open("pushes").place(Some(KeyText::string(&b"m-1"[..])), Some(br#"{"k":"m-1"}"#));
    assert_eq!(placed, Some((b"m-1".to_vec(), 1)));
}

#[test]
fn only_a_record_of_a_later_format_is_an_error() {
    for key in ["1/new-kind/x", "order-1", "2024/05/01", "2/new", ""] {
        assert_eq!(Record::parse(key, b"?").unwrap(), None, "{key}");
    }
    assert!(Record::parse("2/replica/x", b"{}").is_err());
}
