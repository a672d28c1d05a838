//! Reads each event's id and position, on topics with Once or Sequence.

use http::HeaderMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::{
    config::{self, At, ConfigErrors, Delivery},
    json::{self, Pointers, Slot},
    model::{
        ErrorCode, EventIdentity, Events, LATE_HEADER, ONCE_HEADER, ONCE_HEADERS_BYTES,
        POSITION_UNIT, RequestError, quote, reject,
    },
    routing::{Decimal, Subject, Template},
};

#[derive(Debug)]
pub struct IdentityRules {
    wants_id: bool,
    id: Option<Template>,
    order: Option<(Slot, config::OrderBy)>,
}

/// A marker at work on one request.
pub struct IdentityReader<'a> {
    identity: &'a IdentityRules,
    /// The `Idempotency-Key`, and a checksum of the whole body that it is bound to.
    request_id: Option<(&'a [u8], u32)>,
    /// The last record's message, its number within that message, and its mark.
    last: Option<(u32, u32, EventIdentity)>,
    scratch: Vec<u8>,
}

impl IdentityRules {
    pub fn build(
        topic: &config::Topic,
        at: &At,
        pointers: &mut Pointers,
        errors: &mut ConfigErrors,
    ) -> Option<Self> {
        let id = topic
            .id
            .as_ref()
            .and_then(|text| errors.ok(&at.to("id"), Template::parse(text, pointers)));
        let order = topic.order_by.clone().and_then(|order| {
            Some((
                errors.ok(&at.to("order_by"), pointers.add(&order.field))?,
                order,
            ))
        });
        topic.needs_owner().then_some(Self {
            wants_id: topic.delivery == Delivery::ExactlyOnce,
            id,
            order,
        })
    }

    pub fn start<'a>(&'a self, headers: &'a HeaderMap, body: &[u8]) -> IdentityReader<'a> {
        let unquoted = |key: &'a [u8]| {
            if let [b'"', inner @ .., b'"'] = key {
                inner
            } else {
                key
            }
        };
        let key = headers
            .get("idempotency-key")
            .map(|key| unquoted(key.as_bytes()))
            .filter(|key| !key.is_empty());
        IdentityReader {
            identity: self,
            request_id: key.map(|key| (key, xxh3_64(body) as u32)),
            last: None,
            scratch: Vec::new(),
        }
    }
}

impl IdentityReader<'_> {
    pub fn read(
        &mut self,
        key: Option<&[u8]>,
        given_id: Option<[&[u8]; 2]>,
        subject: &Subject,
        message: u32,
    ) -> Result<(), RequestError> {
        if let Some((name, _)) = subject.record_headers.iter().find(|(name, _)| {
            [ONCE_HEADER, LATE_HEADER]
                .iter()
                .any(|own| **name == *own.as_bytes())
        }) {
            reject!(
                InvalidEvent,
                "the header {} is the gateway's own on this topic",
                quote(name)
            );
        }
        let earlier = self.last.filter(|(last, ..)| *last == message);
        let part = earlier.map_or(0, |(_, part, _)| part + 1);
        let id = self.identity.wants_id.then(|| {
            self.id(
                key,
                given_id,
                subject,
                [message, part],
                earlier.and_then(|(.., identity)| identity.id),
            )
        });
        self.last = Some((
            message,
            part,
            EventIdentity {
                id: id.transpose()?,
                position: self.position(subject)?,
            },
        ));
        Ok(())
    }

    /// Gives the batch's newest event the mark that was last read.
    pub fn attach(&self, events: &mut Events) {
        events
            .identities
            .extend(self.last.map(|(.., identity)| identity));
        events
            .list
            .last_mut()
            .into_iter()
            .for_each(|event| event.size += ONCE_HEADERS_BYTES);
    }

    /// Records keep these hashes, so a change here would make a repeat look new after an upgrade.
    fn id(
        &mut self,
        key: Option<&[u8]>,
        given: Option<[&[u8]; 2]>,
        subject: &Subject,
        [message, part]: [u32; 2],
        earlier: Option<([u64; 2], u32)>,
    ) -> Result<([u64; 2], u32), RequestError> {
        let mut joined = Vec::new();
        let rendered = self
            .identity
            .id
            .as_ref()
            .map(|template| template.render(subject, &mut joined));
        let (index, inherited) = (
            message.to_le_bytes(),
            earlier.map(|(id, _)| id[0].to_le_bytes()),
        );
        let own_content = || subject.value.map_or(0, |value| xxh3_64(value) as u32);
        let (id, content): ([&[u8]; 2], _) = match (&rendered, given, self.request_id, &inherited) {
            (Some(Ok(id)), ..) => ([&id.text, b""], own_content()),
            (Some(Err(error)), ..) if error.code != ErrorCode::MissingKey => {
                reject!(MissingId, "no id: {}", error.detail)
            }
            (_, Some(id), ..) => (id, own_content()),
            (_, _, Some((key, body)), _) => ([key, &index], body),
            // The tombstone after a delete has no fields of its own.
            (.., Some(earlier)) => ([earlier, b""], own_content()),
            (Some(Err(error)), ..) => reject!(MissingId, "no id: {}", error.detail),
            _ => reject!(
                MissingId,
                "no id: the topic is exactly_once, so give the record an `id` or the request an `Idempotency-Key`"
            ),
        };
        self.scratch.clear();
        for bytes in [key.unwrap_or_default(), id[0], id[1], &part.to_le_bytes()] {
            self.scratch.extend((bytes.len() as u32).to_le_bytes());
            self.scratch.extend_from_slice(bytes);
        }
        let hash = xxh3_128(&self.scratch);
        Ok(([(hash >> 64) as u64, hash as u64], content))
    }

    fn position(&self, subject: &Subject) -> Result<Option<i128>, RequestError> {
        let Some((slot, order)) = &self.identity.order else {
            return Ok(None);
        };
        let Some(raw) = subject.fields.get(*slot) else {
            reject!(
                InvalidPosition,
                "{} is missing, and the topic orders by it",
                order.field
            )
        };
        let text = json::scalar(raw).unwrap_or_default();
        let number =
            Decimal::parse(&text).and_then(|number| number.scaled(POSITION_UNIT.ilog10().into()));
        let is_count = |position: &i128| {
            position % POSITION_UNIT == 0 && i64::try_from(position / POSITION_UNIT).is_ok()
        };
        let (position, expected) = match order.contiguous {
            true => (number.filter(is_count), "a whole number of 64 bits"),
            false => (
                number.or_else(|| Some(crate::text::rfc3339(&text)?.as_nanosecond())),
                "a number, or an RFC 3339 time with an offset",
            ),
        };
        if position.is_none() {
            reject!(
                InvalidPosition,
                "{} is {}; it must be {expected}",
                order.field,
                quote(raw)
            );
        }
        Ok(position)
    }
}
