//! What one replica sends another, before it is sealed. The route's `v1` is its version.

use bytes::{Buf, BufMut, Bytes, TryGetError};

use super::Fate;
use crate::model::{ErrorCode, Event, EventIdentity, Events, Header, Outcome, Span};

const NULL: u32 = u32::MAX;

fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    out.put_u32(bytes.map_or(NULL, |bytes| bytes.len() as u32));
    out.put_slice(bytes.unwrap_or_default());
}

/// `deadline` is the milliseconds that are left, and the epoch millisecond at which they end.
pub fn encode_events(batch: &Events, indexes: &[u32], deadline: [i64; 2]) -> Vec<u8> {
    let mut out = Vec::with_capacity(
        indexes
            .iter()
            .map(|&index| batch.list[index as usize].wire_size())
            .sum(),
    );
    deadline.into_iter().for_each(|millis| out.put_i64(millis));
    for &index in indexes {
        let (event, mark) = (
            &batch.list[index as usize],
            batch.identities[index as usize],
        );
        [event.partition, event.size, event.headers.len]
            .into_iter()
            .for_each(|number| out.put_u32(number));
        out.put_i64(event.timestamp);
        out.put_u8(u8::from(mark.id.is_some()) | u8::from(mark.position.is_some()) << 1);
        let (id, content) = mark.id.unwrap_or_default();
        id.into_iter().for_each(|half| out.put_u64(half));
        out.put_u32(content);
        out.put_i128(mark.position.unwrap_or(0));
        let headers = batch
            .headers(event)
            .flat_map(|(name, value)| [Some(name), value]);
        [batch.key(event), batch.value(event)]
            .into_iter()
            .chain(headers)
            .for_each(|bytes| put_bytes(&mut out, bytes));
    }
    out
}

pub fn decode_events(body: Bytes) -> Result<(Events, [i64; 2]), TryGetError> {
    let (mut batch, mut rest) = (
        Events {
            body: body.clone(),
            ..Events::default()
        },
        &body[..],
    );
    let span = |rest: &mut &[u8]| match rest.try_get_u32()? {
        NULL => Ok(None),
        len => {
            let (start, available) = ((body.len() - rest.len()) as u32, rest.len());
            rest.split_off(..len as usize)
                .map(|_| Some(Span { start, len }))
                .ok_or(TryGetError {
                    requested: len as usize,
                    available,
                })
        }
    };
    let deadline = [rest.try_get_i64()?, rest.try_get_i64()?];
    while !rest.is_empty() {
        let [partition, size, header_count] = [
            rest.try_get_u32()?,
            rest.try_get_u32()?,
            rest.try_get_u32()?,
        ];
        let (timestamp, flags) = (rest.try_get_i64()?, rest.try_get_u8()?);
        let (id, position) = (
            (
                [rest.try_get_u64()?, rest.try_get_u64()?],
                rest.try_get_u32()?,
            ),
            rest.try_get_i128()?,
        );
        batch.identities.push(EventIdentity {
            id: (flags & 1 != 0).then_some(id),
            position: (flags & 2 != 0).then_some(position),
        });
        let (key, value, headers) = (
            span(&mut rest)?,
            span(&mut rest)?,
            Span {
                start: batch.headers.len() as u32,
                len: header_count,
            },
        );
        for _ in 0..header_count {
            batch.headers.push(Header {
                name: span(&mut rest)?.unwrap_or_default(),
                value: span(&mut rest)?,
            });
        }
        batch.list.push(Event {
            key,
            value,
            headers,
            timestamp,
            partition,
            size,
            ..Event::default()
        });
    }
    Ok((batch, deadline))
}

/// Codes travel by name, so that replicas of different releases understand each other.
pub fn encode_fates(fates: &[Fate]) -> Vec<u8> {
    let mut out = Vec::with_capacity(10 * fates.len());
    for fate in fates {
        let (kind, number, code) = match *fate {
            None => (0, 0, ""),
            Some(Outcome::Written { offset, duplicate }) => (1 + u8::from(duplicate), offset, ""),
            Some(Outcome::Early { missing }) => (3, missing, ""),
            Some(Outcome::NotWritten(code)) => (4, 0, code.as_str()),
            Some(Outcome::Unknown(code)) => (5, 0, code.as_str()),
        };
        out.put_u8(kind);
        out.put_i64(number);
        out.put_u8(code.len() as u8);
        out.put_slice(code.as_bytes());
    }
    out
}

pub fn decode_fates(mut rest: &[u8]) -> Option<Vec<Fate>> {
    let mut fates = Vec::new();
    while !rest.is_empty() {
        let (kind, number, length) = (
            rest.try_get_u8().ok()?,
            rest.try_get_i64().ok()?,
            rest.try_get_u8().ok()?,
        );
        let name = rest.split_off(..usize::from(length))?;
        let code = || {
            ErrorCode::ALL
                .iter()
                .copied()
                .find(|code| code.as_str().as_bytes() == name)
                .unwrap_or(ErrorCode::DeliveryInterrupted)
        };
        fates.push(match kind {
            0 => None,
            1 | 2 => Some(Outcome::Written {
                offset: number,
                duplicate: kind == 2,
            }),
            3 => Some(Outcome::Early { missing: number }),
            4 => Some(Outcome::NotWritten(code())),
            _ => Some(Outcome::Unknown(code())),
        });
    }
    Some(fates)
}
