//! Writes a record batch straight from the bodies of the requests that its events came in.

use std::{hint::black_box, sync::Arc};

use bytes::{BufMut, Bytes};

use super::{AFTER_LENGTH, ATTRIBUTES_AT, CHECKSUM_AT, LENGTH_AT, MAGIC, compression};
use crate::{
    config::Compression,
    kafka::BaseSequence,
    model::{BATCH_OVERHEAD, Event, EventIdentity, Events, LATE_HEADER, ONCE_HEADER, OnceHeader},
};

const CACHE_LINE: usize = 64;
/// Further into a value, the CPU sees that it is read in order, and fetches ahead by itself.
const PREFETCHED_LINES: usize = 4;

/// The records of one batch. They stay the same for every attempt to write it.
pub struct BatchRecords {
    requests: Vec<Arc<Events>>,
    records: Vec<RecordRef>,
    /// Copied, since they are read twice more, and are read far faster here than scattered over their requests.
    /// Records past the last that has one are left out.
    identities: Vec<EventIdentity>,
    /// The timestamp of the events that have none of their own.
    created_ms: i64,
    max_timestamp: i64,
    size: usize,
    event_bytes: u64,
}

struct RecordRef {
    /// An index into `requests`, and one into that request's events.
    request: u32,
    index: u32,
    is_late: bool,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub events: &'a Events,
    pub event: &'a Event,
    pub identity: EventIdentity,
    pub is_late: bool,
}

impl BatchRecords {
    pub fn new(created_ms: i64) -> Self {
        Self {
            requests: Vec::new(),
            records: Vec::new(),
            identities: Vec::new(),
            created_ms,
            max_timestamp: i64::MIN,
            size: BATCH_OVERHEAD,
            event_bytes: 0,
        }
    }

    pub fn reserve(&mut self, records: usize) {
        self.records.reserve(records);
    }

    /// Makes the following calls of [`Self::push`] refer to this request.
    pub fn begin_request(&mut self, events: Arc<Events>) {
        self.requests.push(events);
    }

    pub fn push(&mut self, index: u32, is_late: bool) {
        let request = self.requests.len() - 1;
        let event = self.requests[request].get(index);
        self.size += event.wire_size();
        self.event_bytes += u64::from(event.size);
        self.max_timestamp = self.max_timestamp.max(self.timestamp(event));
        let identity = self.requests[request].identity(index);
        if identity != EventIdentity::default() {
            if self.identities.is_empty() {
                self.identities.reserve(self.records.capacity());
            }
            self.identities
                .resize(self.records.len(), EventIdentity::default());
            self.identities.push(identity);
        }
        self.records.push(RecordRef {
            request: request as u32,
            index,
            is_late,
        });
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The most that the batch can take once it is encoded.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Of the records' keys, values and headers.
    pub fn event_bytes(&self) -> u64 {
        self.event_bytes
    }

    pub fn late_count(&self) -> u64 {
        self.records.iter().filter(|record| record.is_late).count() as u64
    }

    pub fn max_timestamp(&self) -> i64 {
        self.max_timestamp
    }

    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        self.records.iter().enumerate().map(|(place, record)| {
            let events = &*self.requests[record.request as usize];
            Record {
                events,
                event: events.get(record.index),
                identity: self.identities.get(place).copied().unwrap_or_default(),
                is_late: record.is_late,
            }
        })
    }

    pub fn id_hashes(&self) -> impl Iterator<Item = u128> {
        self.identities
            .iter()
            .filter_map(|identity| Some(identity.id?.hash))
    }

    /// What the record's `keyway-once` header says, if it gets one.
    pub fn once_header(&self, record: &Record) -> Option<OnceHeader> {
        let written_at = (self.created_ms / 1000) as u32;
        (record.identity != EventIdentity::default()).then_some(OnceHeader {
            written_at,
            identity: record.identity,
        })
    }

    fn timestamp(&self, event: &Event) -> i64 {
        if event.timestamp == 0 {
            self.created_ms
        } else {
            event.timestamp
        }
    }

    /// Brings the records into the CPU's cache, and changes nothing. They lie scattered over many requests, so
    /// encoding would wait for memory at each one. In this short loop, the CPU waits for many at once.
    fn prefetch(&self) {
        for record in self.iter() {
            black_box(*record.event);
            let value = record.events.value(record.event).unwrap_or_default();
            for byte in value.iter().step_by(CACHE_LINE).take(PREFETCHED_LINES) {
                black_box(*byte);
            }
        }
    }

    pub fn encode(&self, base: BaseSequence, codec: Compression, level: Option<u32>) -> Bytes {
        self.prefetch();
        let first_timestamp = self
            .iter()
            .next()
            .map_or(self.created_ms, |first| self.timestamp(first.event));
        let count = self.len() as i32;
        let mut out = Vec::with_capacity(self.size);
        out.put_i64(0); // The broker assigns the offset.
        out.put_i32(0); // The length, filled in below.
        out.put_i32(-1); // The broker assigns the leader epoch.
        out.put_u8(MAGIC);
        out.put_u32(0); // The checksum, filled in below.
        out.put_i16(0); // The attributes, of which only the codec is ever set.
        out.put_i32(count - 1);
        out.put_i64(first_timestamp);
        out.put_i64(self.max_timestamp);
        out.put_i64(base.producer.id);
        out.put_i16(base.producer.epoch);
        out.put_i32(base.sequence);
        out.put_i32(count);

        let mut once_header = Vec::new();
        for (offset_delta, record) in self.iter().enumerate() {
            once_header.clear();
            if let Some(header) = self.once_header(&record) {
                header.encode(&mut once_header);
            }
            let timestamp_delta = self.timestamp(record.event).wrapping_sub(first_timestamp);
            put_record(
                &mut out,
                record,
                offset_delta as i64,
                timestamp_delta,
                &once_header,
            );
        }
        compress_records(&mut out, codec, level);

        let length = (out.len() - AFTER_LENGTH) as u32;
        let checksum = crc32c::crc32c(&out[ATTRIBUTES_AT..]);
        out[LENGTH_AT..][..4].copy_from_slice(&length.to_be_bytes());
        out[CHECKSUM_AT..][..4].copy_from_slice(&checksum.to_be_bytes());
        out.into()
    }
}

fn compress_records(batch: &mut Vec<u8>, codec: Compression, level: Option<u32>) {
    if codec == Compression::None {
        return;
    }
    let records = &batch[BATCH_OVERHEAD..];
    // A batch that grew could pass the topic's limit, which it was cut to fit.
    if let Ok(packed) = compression::compress(codec, level, records)
        && packed.len() < records.len()
    {
        batch.truncate(BATCH_OVERHEAD);
        batch.extend(packed);
        batch[ATTRIBUTES_AT + 1] = compression::codec_number(codec);
    }
}

fn put_record(
    out: &mut Vec<u8>,
    record: Record,
    offset_delta: i64,
    timestamp_delta: i64,
    once_header: &[u8],
) {
    let key = record.events.key(record.event);
    let value = record.events.value(record.event);
    let once = (!once_header.is_empty()).then_some((ONCE_HEADER.as_bytes(), Some(once_header)));
    let late = record
        .is_late
        .then_some((LATE_HEADER.as_bytes(), Some(&b"true"[..])));
    let headers = || record.events.headers(record.event).chain(once).chain(late);

    let mut header_count = 0;
    let mut size = 1
        + varint_size(timestamp_delta)
        + varint_size(offset_delta)
        + field_size(key)
        + field_size(value);
    for (name, value) in headers() {
        header_count += 1;
        size += field_size(Some(name)) + field_size(value);
    }
    put_varint(out, (size + varint_size(header_count)) as i64);
    out.push(0); // A record's attributes are unused.
    put_varint(out, timestamp_delta);
    put_varint(out, offset_delta);
    put_field(out, key);
    put_field(out, value);
    put_varint(out, header_count);
    for (name, value) in headers() {
        put_field(out, Some(name));
        put_field(out, value);
    }
}

fn field_size(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint_size(bytes.len() as i64) + bytes.len())
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

fn varint_size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}
