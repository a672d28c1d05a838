//! What one replica sends another, before it is sealed. The `v1` in the route is its version.

use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, TryGetError};

use crate::{
    model::{
        Attempt, ErrorCode, Event, EventId, EventIdentity, Events, Header, Leaves, Outcome,
        Position, Span, Via,
    },
    system,
};

const NULL: u32 = u32::MAX;
/// Bits of an event's flags.
const HAS_ID: u8 = 1;
const HAS_POSITION: u8 = 2;
const IS_BROADCAST: u8 = 4;
/// Its queue and its final partition follow. No replica of version 0.1 serves a topic that has such events.
const IS_DEFERRED: u8 = 8;
/// The kinds of attempt.
const NOT_TAKEN: u8 = 0;
const WRITTEN: u8 = 1;
const DUPLICATE: u8 = 2;
const EARLY: u8 = 3;
const NOT_WRITTEN: u8 = 4;
const UNKNOWN: u8 = 5;
/// How far the replicas' clocks may differ. It also bounds how long a captured message can be replayed.
pub const CLOCK_SKEW_MS: i64 = 5000;
const MAX_LEFT_MS: i64 = 86_400_000;

/// The time that is left needs no shared clock, and the end also covers the time that the message took.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deadline {
    pub left_ms: i64,
    pub end_epoch_ms: i64,
}

impl Deadline {
    pub fn at(deadline: Instant) -> Self {
        let left_ms = deadline
            .saturating_duration_since(system::now())
            .as_millis() as i64;
        Self {
            left_ms,
            end_epoch_ms: system::epoch_ms() + left_ms,
        }
    }

    pub fn to_instant(self) -> Instant {
        let by_clock = self.end_epoch_ms.saturating_sub(system::epoch_ms());
        let left_ms = self.left_ms.min(by_clock.saturating_add(CLOCK_SKEW_MS));
        system::now() + Duration::from_millis(left_ms.clamp(0, MAX_LEFT_MS) as u64)
    }
}

pub fn encode_events(events: &Events, indexes: &[u32], deadline: Deadline) -> Vec<u8> {
    let mut out = Vec::with_capacity(
        indexes
            .iter()
            .map(|&index| events.get(index).wire_size())
            .sum(),
    );
    out.put_i64(deadline.left_ms);
    out.put_i64(deadline.end_epoch_ms);
    for &index in indexes {
        let event = events.get(index);
        out.put_u32(event.partition);
        out.put_u32(event.size);
        out.put_u32(event.headers.len);
        out.put_i64(event.timestamp);
        put_identity(&mut out, events.identity(index), event);
        if let Some(queue) = event.queue {
            out.put_u8(queue.into());
            out.put_u16(event.final_partition() as u16);
        }
        put_bytes(&mut out, events.key(event));
        put_bytes(&mut out, events.value(event));
        for (name, value) in events.headers(event) {
            put_bytes(&mut out, Some(name));
            put_bytes(&mut out, value);
        }
    }
    out
}

fn put_identity(out: &mut Vec<u8>, identity: EventIdentity, event: &Event) {
    let mut flags =
        identity.id.map_or(0, |_| HAS_ID) | identity.position.map_or(0, |_| HAS_POSITION);
    if event.via == Via::Broadcast {
        flags |= IS_BROADCAST;
    }
    if event.queue.is_some() {
        flags |= IS_DEFERRED;
    }
    out.put_u8(flags);
    let id = identity.id.unwrap_or_default();
    out.put_u128(id.hash);
    out.put_u32(id.checksum);
    out.put_i128(identity.position.unwrap_or_default().0);
}

fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    out.put_u32(bytes.map_or(NULL, |bytes| bytes.len() as u32));
    out.put_slice(bytes.unwrap_or_default());
}

/// The events point into `message`, which becomes their body.
pub fn decode_events(message: Bytes) -> Result<(Events, Deadline), TryGetError> {
    let mut events = Events {
        body: message.clone(),
        ..Events::default()
    };
    let mut rest = &message[..];
    let deadline = Deadline {
        left_ms: rest.try_get_i64()?,
        end_epoch_ms: rest.try_get_i64()?,
    };
    while !rest.is_empty() {
        let partition = rest.try_get_u32()?;
        let size = rest.try_get_u32()?;
        let headers = Span {
            start: events.headers.len() as u32,
            len: rest.try_get_u32()?,
        };
        let timestamp = rest.try_get_i64()?;
        let flags = rest.try_get_u8()?;
        events.identities.push(take_identity(&mut rest, flags)?);
        let mut queue = None;
        let mut leaves = Leaves::No;
        if flags & IS_DEFERRED != 0 {
            queue = rest.try_get_u8()?.try_into().ok();
            let next = rest.try_get_u16()?;
            if u32::from(next) != partition {
                leaves = Leaves::For(next);
            }
        }
        let key = take_span(&mut rest, &message)?;
        let value = take_span(&mut rest, &message)?;
        for _ in 0..headers.len {
            let name = take_span(&mut rest, &message)?.unwrap_or_default();
            events.headers.push(Header {
                name,
                value: take_span(&mut rest, &message)?,
            });
        }
        events.list.push(Event {
            key,
            value,
            headers,
            timestamp,
            partition,
            queue,
            leaves,
            size,
            via: if flags & IS_BROADCAST == 0 {
                Via::Policy
            } else {
                Via::Broadcast
            },
            ..Event::default()
        });
    }
    Ok((events, deadline))
}

fn take_identity(rest: &mut &[u8], flags: u8) -> Result<EventIdentity, TryGetError> {
    let id = EventId {
        hash: rest.try_get_u128()?,
        checksum: rest.try_get_u32()?,
    };
    let position = Position(rest.try_get_i128()?);
    Ok(EventIdentity {
        id: (flags & HAS_ID != 0).then_some(id),
        position: (flags & HAS_POSITION != 0).then_some(position),
    })
}

fn take_span(rest: &mut &[u8], message: &[u8]) -> Result<Option<Span>, TryGetError> {
    let len = rest.try_get_u32()?;
    if len == NULL {
        return Ok(None);
    }
    let available = rest.len();
    rest.split_off(..len as usize).ok_or(TryGetError {
        requested: len as usize,
        available,
    })?;
    Ok(Some(Span {
        start: (message.len() - available) as u32,
        len,
    }))
}

/// Codes travel by name, so that replicas of different releases understand each other.
pub fn encode_attempts(attempts: &[Attempt]) -> Vec<u8> {
    let mut out = Vec::with_capacity(10 * attempts.len());
    for attempt in attempts {
        let (kind, number, code) = match *attempt {
            Attempt::NotTaken => (NOT_TAKEN, 0, ""),
            Attempt::Finished(Outcome::Written {
                offset,
                duplicate: false,
            }) => (WRITTEN, offset, ""),
            Attempt::Finished(Outcome::Written {
                offset,
                duplicate: true,
            }) => (DUPLICATE, offset, ""),
            Attempt::Finished(Outcome::Early { missing }) => (EARLY, missing, ""),
            Attempt::Finished(Outcome::NotWritten(code)) => (NOT_WRITTEN, 0, code.as_str()),
            Attempt::Finished(Outcome::Unknown(code)) => (UNKNOWN, 0, code.as_str()),
        };
        out.put_u8(kind);
        out.put_i64(number);
        out.put_u8(code.len() as u8);
        out.put_slice(code.as_bytes());
    }
    out
}

pub fn decode_attempts(mut rest: &[u8]) -> Option<Vec<Attempt>> {
    let mut attempts = Vec::new();
    while !rest.is_empty() {
        let kind = rest.try_get_u8().ok()?;
        let number = rest.try_get_i64().ok()?;
        let length = rest.try_get_u8().ok()?;
        let name = rest.split_off(..usize::from(length))?;
        attempts.push(match kind {
            NOT_TAKEN => Attempt::NotTaken,
            WRITTEN | DUPLICATE => Attempt::Finished(Outcome::Written {
                offset: number,
                duplicate: kind == DUPLICATE,
            }),
            EARLY => Attempt::Finished(Outcome::Early { missing: number }),
            NOT_WRITTEN => Attempt::Finished(Outcome::NotWritten(code_named(name))),
            _ => Attempt::Finished(Outcome::Unknown(code_named(name))),
        });
    }
    Some(attempts)
}

/// A later release may send a code that this one lacks.
fn code_named(name: &[u8]) -> ErrorCode {
    let known = str::from_utf8(name).ok().and_then(ErrorCode::named);
    known.unwrap_or(ErrorCode::DeliveryInterrupted)
}
