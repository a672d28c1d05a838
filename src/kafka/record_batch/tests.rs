use std::sync::Arc;

use kafka_protocol::records::RecordBatchDecoder;

use super::{ATTRIBUTES_AT, BatchRecords, StoredBatch, compression};
use crate::{
    config::Compression,
    kafka::{BaseSequence, ProducerIdAndEpoch},
    model::{Event, EventId, EventIdentity, Events, Position, Span},
};

const BASE: BaseSequence = BaseSequence {
    producer: ProducerIdAndEpoch { id: 7, epoch: 3 },
    sequence: 40,
};
const CREATED_MS: i64 = 99;

fn random_field(rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let size = rng
        .choice([None, Some(0), Some(63), Some(64), Some(8192)])
        .unwrap()?;
    Some(vec![rng.u8(..); size])
}

fn random_events(seed: u64) -> Arc<Events> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut events = Events::default();
    for _ in 0..rng.usize(1..80) {
        let headers = Span {
            start: events.headers.len() as u32,
            len: rng.u32(..3),
        };
        for name in 0..headers.len {
            events.push_header(&[b'a' + name as u8], random_field(&mut rng).as_deref());
        }
        let key = random_field(&mut rng).map(|bytes| events.intern(&bytes));
        let value = random_field(&mut rng).map(|bytes| events.intern(&bytes));
        let timestamp = rng.choice([0, 1, 1 << 30]).unwrap();
        events.push(Event {
            key,
            value,
            headers,
            timestamp,
            ..Event::default()
        });
    }
    Arc::new(events)
}

fn batch_of(events: &Arc<Events>) -> BatchRecords {
    let mut batch = BatchRecords::new(CREATED_MS);
    batch.begin_request(events.clone());
    for index in 0..events.list.len() {
        batch.push(index as u32, false);
    }
    batch
}

#[test]
fn another_decoder_reads_every_field_and_the_size_stays_within_its_bound() {
    for seed in 0..200 {
        let events = random_events(seed);
        let batch = batch_of(&events);
        let mut encoded = batch.encode(BASE, Compression::None, None);
        assert!(encoded.len() <= batch.size());
        let read = RecordBatchDecoder::decode(&mut encoded).unwrap().records;
        assert_eq!(read.len(), events.list.len());
        for (place, (record, event)) in read.iter().zip(&events.list).enumerate() {
            assert_eq!(record.key.as_deref(), events.key(event));
            assert_eq!(record.value.as_deref(), events.value(event));
            assert_eq!(
                record.timestamp,
                if event.timestamp == 0 {
                    CREATED_MS
                } else {
                    event.timestamp
                }
            );
            assert_eq!(
                (record.producer_id, record.producer_epoch, record.sequence),
                (7, 3, 40 + place as i32)
            );
            let headers = record
                .headers
                .iter()
                .map(|(name, value)| (name.as_bytes(), value.as_deref()));
            assert!(
                !record.transactional && headers.eq(events.headers(event)),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn the_gateways_own_headers_take_no_more_than_a_batch_is_cut_for() {
    let encoded_size = |identity: EventIdentity, is_late| {
        let mut events = Events {
            identities: vec![identity],
            ..Events::default()
        };
        // So long that the record's own length takes two bytes, with the headers and without them.
        let value = Some(events.intern(&[0; 100]));
        events.push(Event {
            value,
            ..Event::default()
        });
        let mut batch = BatchRecords::new(i64::from(u32::MAX) * 1000);
        batch.begin_request(Arc::new(events));
        batch.push(0, is_late);
        batch.encode(BASE, Compression::None, None).len() as u32
    };
    let bare = encoded_size(EventIdentity::default(), false);

    let mut identity = EventIdentity {
        id: Some(EventId::default()),
        position: None,
    };
    assert_eq!(
        encoded_size(identity, false) - bare,
        identity.header_bytes()
    );
    identity.position = Some(Position(i128::MIN));
    assert!(encoded_size(identity, true) - bare <= identity.header_bytes());
}

#[test]
fn every_codec_is_read_back_and_a_batch_that_is_cut_short_is_left() {
    let codecs = [
        Compression::None,
        Compression::Gzip,
        Compression::Snappy,
        Compression::Lz4,
        Compression::Zstd,
    ];
    for (seed, codec) in (0..20).zip(codecs.into_iter().cycle()) {
        let events = random_events(seed);
        let mut encoded = batch_of(&events).encode(BASE, codec, None);
        assert!(
            StoredBatch::take_from(&mut encoded.slice(..encoded.len() - 1))
                .unwrap()
                .is_none()
        );
        let stored = StoredBatch::take_from(&mut encoded).unwrap().unwrap();
        assert_eq!(
            (stored.base_sequence, stored.records().count()),
            (BASE, events.list.len())
        );
        for (record, event) in stored.records().zip(&events.list) {
            assert_eq!(
                (record.key, record.value),
                (events.key(event), events.value(event))
            );
            assert_eq!(
                record.header("b"),
                events.headers(event).nth(1).and_then(|(_, value)| value)
            );
        }
    }
}

#[test]
fn the_java_clients_snappy_framing_is_read() {
    let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for text in ["first ", "second"] {
        let block = snap::raw::Encoder::new()
            .compress_vec(text.as_bytes())
            .unwrap();
        framed.extend((block.len() as u32).to_be_bytes());
        framed.extend(block);
    }
    assert_eq!(
        compression::decompress(2, &framed).unwrap(),
        b"first second"
    );
}

#[test]
fn a_batch_is_compressed_only_where_that_makes_it_smaller() {
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: Vec<_> = (0..5000).map(|_| rng.u8(..)).collect();
    for (codec, number) in [
        Compression::Gzip,
        Compression::Snappy,
        Compression::Lz4,
        Compression::Zstd,
    ]
    .into_iter()
    .zip(1..)
    {
        for (value, number) in [(&[b'x'; 5000][..], number), (&noise, 0)] {
            let mut events = Events::default();
            let value = Some(events.intern(value));
            events.push(Event {
                value,
                ..Event::default()
            });
            let encoded = batch_of(&Arc::new(events)).encode(BASE, codec, None);
            assert_eq!(
                (encoded[ATTRIBUTES_AT + 1], encoded.len() < 5000),
                (number, number != 0)
            );
        }
    }
}
