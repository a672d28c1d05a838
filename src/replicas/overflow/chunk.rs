//! Takes the next records of a queue as events for their partitions.

use super::core::{CopyQuestion, Cursor};
use crate::{
    kafka::{Fetched, StoredRecord},
    model::{DEFERRED_HEADER, DeferredHeader, Event, Events, Queue, Span},
    replicas::moves::core::CopyTo,
    routing::Home,
    write::pipeline::Routings,
};

const MAX_BYTES: usize = 1 << 20;

/// Why a chunk ends where it does.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Fetched,
    Full,
    /// The next record's key is being moved, and has to wait until that move has settled.
    MovingKey,
    /// The next record is of a later deferral, or of a later version of the format.
    Foreign,
}

pub struct Chunk {
    pub events: Events,
    /// That of each copy.
    pub headers: Vec<DeferredHeader>,
    pub end: End,
    /// The offset of the first record that it leaves, and when that was accepted.
    pub next: i64,
    pub next_accepted_at: Option<i64>,
}

impl Chunk {
    /// It has up to `most` events.
    pub fn take(
        fetched: &Fetched,
        question: &CopyQuestion,
        cursor: &Cursor,
        routings: &Routings,
        most: usize,
    ) -> Self {
        let mut chunk = Self {
            events: Events::default(),
            headers: Vec::new(),
            end: End::Fetched,
            next: fetched.offsets.end,
            next_accepted_at: None,
        };
        let start = cursor.copied.next;
        let batches = fetched.batches().filter(|batch| batch.next_offset > start);
        let mut value = Vec::new();
        for record in batches
            .flat_map(|batch| batch.records())
            .filter(|record| record.offset >= start)
        {
            let header = record.header(DEFERRED_HEADER).map(DeferredHeader::decode);
            let header = match header {
                // Keyway has not written it, so no caller was promised anything.
                None => continue,
                // Its caller was told `unknown`, and its key has long moved on.
                Some(Some(header)) if header.deferral < question.deferral => continue,
                Some(Some(header)) if header.deferral == question.deferral => header,
                Some(_) => return chunk.ending(End::Foreign, &record, None),
            };
            if cursor.has_copied(record.offset, &header) {
                continue;
            }
            if chunk.headers.len() >= most || chunk.events.derived.len() >= MAX_BYTES {
                return chunk.ending(End::Full, &record, Some(header.accepted_at));
            }
            let Some(partition) = partition_of(record.key, &header, question, routings) else {
                return chunk.ending(End::MovingKey, &record, Some(header.accepted_at));
            };
            let header = DeferredHeader {
                offset: Some(record.offset),
                ..header
            };
            value.clear();
            header.encode(&mut value);
            push_copy(&mut chunk.events, &record, &value, partition);
            chunk.headers.push(header);
        }
        chunk
    }

    fn ending(self, end: End, record: &StoredRecord, next_accepted_at: Option<i64>) -> Self {
        Self {
            end,
            next: record.offset,
            next_accepted_at,
            ..self
        }
    }
}

/// `None` while the key is being moved.
fn partition_of(
    key: Option<&[u8]>,
    header: &DeferredHeader,
    question: &CopyQuestion,
    routings: &Routings,
) -> Option<u32> {
    if question.queue == Queue::FOR_MOVES {
        let goes_on = matches!(question.target, Some((CopyTo::New, _)));
        return Some(
            header
                .next_partition
                .filter(|_| goes_on)
                .unwrap_or(header.partition),
        );
    }
    // A tenant's key may have moved while its event waited.
    let partition = match routings.in_force.router.home(key) {
        Home::At(partition, _) if !header.is_explicit => partition,
        _ => return Some(header.partition),
    };
    match routings
        .next
        .as_ref()
        .map(|next| next.pipeline.router.home(key))
    {
        Some(Home::At(next, _)) if next != partition => None,
        _ => Some(partition),
    }
}

fn push_copy(events: &mut Events, record: &StoredRecord, deferred: &[u8], partition: u32) {
    let start = events.headers.len() as u32;
    for (name, value) in record.headers() {
        events.push_header(
            name,
            if name == DEFERRED_HEADER.as_bytes() {
                Some(deferred)
            } else {
                value
            },
        );
    }
    let event = Event {
        key: record.key.map(|key| events.intern(key)),
        value: record.value.map(|value| events.intern(value)),
        headers: Span {
            start,
            len: events.headers.len() as u32 - start,
        },
        timestamp: record.timestamp,
        partition,
        ..Event::default()
    };
    events.push(event);
}
