//! The one event type that every route decodes into.

use bytes::Bytes;

use super::{EventIdentity, KeyHash, Queue, RequestError};

/// Kafka's framing of one record, at its largest.
pub const RECORD_OVERHEAD: usize = 40;
/// Kafka's framing of one batch.
pub const BATCH_OVERHEAD: usize = 61;
/// The two length prefixes of one record header.
const HEADER_OVERHEAD: usize = 10;

/// A stretch of a [`Events`]'s bytes or headers. Events hold these, so that none needs an allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub len: u32,
}

impl Span {
    pub fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub name: Span,
    pub value: Option<Span>,
}

/// Which topic an event is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Target {
    /// The topic that the request names.
    #[default]
    Own,
    DeadLetter,
    SchemaChanges,
}

/// What chose an event's partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Via {
    #[default]
    Policy,
    /// An index into the router's rule names, of which the last is `otherwise`.
    Rule(u16),
    Caller,
    /// A copy for every partition, which says nothing about where its key belongs.
    Broadcast,
}

/// Where the move that was under way when an event was placed takes its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leaves {
    /// There was no move, the key stays, or it has its new partition already.
    #[default]
    No,
    For(u16),
    /// The new routing refuses the key.
    ForNowhere,
    /// A copy for every partition, which needs all of them on one side of the move.
    WithAll,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Event {
    pub key: Option<Span>,
    /// `None` is a tombstone.
    pub value: Option<Span>,
    pub headers: Span,
    /// Epoch milliseconds; 0 leaves the time to the producer.
    pub timestamp: i64,
    pub partition: u32,
    /// The index of the message in the request. A change message can give several events.
    pub message: u32,
    /// Bytes of key, value and headers.
    pub size: u32,
    pub target: Target,
    pub via: Via,
    pub leaves: Leaves,
    /// Set on a deferred event. `partition` is where its key belongs all the same.
    pub queue: Option<Queue>,
    /// Whether the move under way changes where its key's events are written, and so has to hold and await it.
    pub is_leaving: bool,
}

impl Event {
    /// The partition that its caller is told.
    pub fn final_partition(&self) -> u32 {
        match (self.queue, self.leaves) {
            (Some(_), Leaves::For(partition)) => partition.into(),
            _ => self.partition,
        }
    }

    /// The most that this event adds to a Kafka batch.
    pub fn wire_size(&self) -> usize {
        self.size as usize + RECORD_OVERHEAD + self.headers.len as usize * HEADER_OVERHEAD
    }
}

/// Why a message was left out on purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    SchemaChange,
    /// A heartbeat, a transaction marker or the like.
    NoRows,
    DeadLettered,
}

impl Skip {
    pub const ALL: [Skip; 3] = [Skip::SchemaChange, Skip::NoRows, Skip::DeadLettered];

    pub fn as_str(self) -> &'static str {
        match self {
            Skip::SchemaChange => "schema_change",
            Skip::NoRows => "no_rows",
            Skip::DeadLettered => "dead_lettered",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Rejected {
    pub message: u32,
    /// Where it could be read, the key whose later events must not be written.
    pub key: Option<KeyHash>,
    pub error: RequestError,
}

/// The events of one request, in the order sent.
#[derive(Clone, Debug, Default)]
pub struct Events {
    pub body: Bytes,
    /// Bytes that are not in the body as they stand. Spans address them as if they followed it.
    pub derived: Vec<u8>,
    pub headers: Vec<Header>,
    pub list: Vec<Event>,
    /// One for each event on a topic with `exactly_once` or `order_by`; otherwise none.
    pub identities: Vec<EventIdentity>,
    pub messages: u32,
    /// Messages that gave no event, in order.
    pub skipped: Vec<(u32, Skip)>,
    /// On a route that answers for each message by itself, those that gave no event because they are invalid.
    pub rejected: Vec<Rejected>,
}

impl Events {
    pub fn get(&self, index: u32) -> &Event {
        &self.list[index as usize]
    }

    /// Empty for an event that no owner writes.
    pub fn identity(&self, index: u32) -> EventIdentity {
        self.identities
            .get(index as usize)
            .copied()
            .unwrap_or_default()
    }

    pub fn bytes(&self, span: Span) -> &[u8] {
        let range = span.range();
        match range.start.checked_sub(self.body.len()) {
            Some(start) => &self.derived[start..start + range.len()],
            None => &self.body[range],
        }
    }

    pub fn key(&self, event: &Event) -> Option<&[u8]> {
        event.key.map(|span| self.bytes(span))
    }

    pub fn value(&self, event: &Event) -> Option<&[u8]> {
        event.value.map(|span| self.bytes(span))
    }

    pub fn headers(&self, event: &Event) -> impl ExactSizeIterator<Item = (&[u8], Option<&[u8]>)> {
        let resolve = |header: &Header| {
            (
                self.bytes(header.name),
                header.value.map(|span| self.bytes(span)),
            )
        };
        self.headers[event.headers.range()].iter().map(resolve)
    }

    /// The span of `bytes`, which are copied only if they lie outside the body.
    pub fn intern(&mut self, bytes: &[u8]) -> Span {
        let offset = (bytes.as_ptr() as usize).wrapping_sub(self.body.as_ptr() as usize);
        let len = bytes.len() as u32;
        if offset < self.body.len() {
            return Span {
                start: offset as u32,
                len,
            };
        }
        let start = (self.body.len() + self.derived.len()) as u32;
        self.derived.extend_from_slice(bytes);
        Span { start, len }
    }

    pub fn push_header(&mut self, name: &[u8], value: Option<&[u8]>) {
        let header = Header {
            name: self.intern(name),
            value: value.map(|value| self.intern(value)),
        };
        self.headers.push(header);
    }

    /// Adds an event and works out its size.
    pub fn push(&mut self, mut event: Event) {
        let len = |span: Option<Span>| span.map_or(0, |span| span.len);
        let headers = self.headers[event.headers.range()].iter();
        event.size = headers.fold(len(event.key) + len(event.value), |sum, h| {
            sum + h.name.len + len(h.value)
        });
        self.list.push(event);
    }
}
