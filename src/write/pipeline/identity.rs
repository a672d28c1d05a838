//! Reads each event's id and position, on topics with `exactly_once` or `order_by`.

use hashbrown::HashMap;
use http::{HeaderMap, HeaderName, HeaderValue};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::Context;
use crate::{
    config::{self, At, ConfigErrors, Delivery},
    json::{self, Found, Pointers, Slot},
    model::{
        ErrorCode, EventId, EventIdentity, Events, LATE_HEADER, ONCE_HEADER, Position,
        RequestError, Target, quote, reject,
    },
    routing::{Decimal, Subject, Template},
};

/// Enough for most keys together with their ids.
const USUAL_HASHED_BYTES: usize = 128;

#[derive(Debug)]
pub struct IdentityRules {
    wants_id: bool,
    pub id: Option<Template>,
    order: Option<(Slot, config::OrderBy)>,
}

/// The rules at work on one request.
pub struct IdentityReader<'a> {
    rules: &'a IdentityRules,
    idempotency_key: Option<IdempotencyKey<'a>>,
    /// What the `id` template gives from the request's headers alone. It names the delivery, and not one event of it.
    delivery_id: Option<Vec<u8>>,
    /// How often the delivery's id has been given with each key.
    deliveries: HashMap<u128, u32>,
    /// In a stream, how many records came before this chunk. Chunks are cut by chance, so there an id goes by the
    /// record's place in the whole stream, and its checksum by the record alone.
    earlier_messages: Option<u64>,
    is_redriven: bool,
    last: Option<LastRecord>,
    scratch: Vec<u8>,
}

#[derive(Clone, Copy)]
struct IdempotencyKey<'a> {
    key: &'a [u8],
    /// The key stands for the whole body, so any change to the body is a conflict.
    body_checksum: u32,
}

#[derive(Clone, Copy)]
struct LastRecord {
    message: u32,
    /// Its number within that message, which a change message can have several of.
    part: u32,
    identity: EventIdentity,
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
        let mut order = None;
        if let Some(order_by) = &topic.order_by
            && let Some(slot) = errors.ok(&at.to("order_by"), pointers.add(&order_by.field))
        {
            order = Some((slot, order_by.clone()));
        }
        topic.needs_owner().then_some(Self {
            wants_id: topic.delivery == Delivery::ExactlyOnce,
            id,
            order,
        })
    }

    pub fn start<'a>(&'a self, context: &Context<'a>, body: &[u8]) -> IdentityReader<'a> {
        let key = match context
            .headers
            .get("idempotency-key")
            .map(|key| key.as_bytes())
            .unwrap_or_default()
        {
            [b'"', unquoted @ .., b'"'] => unquoted,
            key => key,
        };
        let idempotency_key = (!key.is_empty()).then(|| IdempotencyKey {
            key,
            body_checksum: body_checksum(body),
        });
        let headers_alone = Subject {
            fields: &Found::default(),
            value: None,
            record_headers: &[],
            request_headers: context.headers,
            attributes: &[],
            caller: None,
        };
        let delivery_id = self
            .id
            .as_ref()
            .filter(|id| id.headers().next().is_some())
            .and_then(|id| {
                Some(
                    id.render(&headers_alone, &mut Vec::new())
                        .ok()?
                        .text
                        .into_owned(),
                )
            });
        IdentityReader {
            delivery_id,
            deliveries: HashMap::new(),
            earlier_messages: context.stream.map(|stream| stream.earlier_messages),
            rules: self,
            idempotency_key,
            is_redriven: context.redriven.is_some(),
            last: None,
            scratch: Vec::with_capacity(USUAL_HASHED_BYTES),
        }
    }
}

pub fn body_checksum(body: &[u8]) -> u32 {
    xxh3_64(body) as u32
}

impl IdentityReader<'_> {
    /// For events that come without their request's body.
    pub fn set_body_checksum(&mut self, checksum: u32) {
        if let Some(key) = &mut self.idempotency_key {
            key.body_checksum = checksum;
        }
    }

    pub fn read(
        &mut self,
        key: Option<&[u8]>,
        given_id: Option<[&[u8]; 2]>,
        subject: &Subject,
        message: u32,
    ) -> Result<(), RequestError> {
        for (name, _) in subject.record_headers {
            if **name == *ONCE_HEADER.as_bytes() || **name == *LATE_HEADER.as_bytes() {
                reject!(
                    InvalidEvent,
                    "the header {} is the gateway's own on this topic",
                    quote(name)
                );
            }
        }
        let previous = self.last.filter(|last| last.message == message);
        let mut record = LastRecord {
            message,
            part: previous.map_or(0, |previous| previous.part + 1),
            identity: EventIdentity::default(),
        };
        if self.rules.wants_id {
            let previous_id = previous.and_then(|previous| previous.identity.id);
            record.identity.id = Some(self.id(key, given_id, subject, record, previous_id)?);
        }
        record.identity.position = self.position(subject)?;
        self.last = Some(record);
        Ok(())
    }

    /// Gives the request's newest event the identity that was last read. An event for a side topic gets none.
    pub fn attach(&self, events: &mut Events) {
        let Some(event) = events.list.last_mut() else {
            return;
        };
        let mut identity = EventIdentity::default();
        if let (Target::Own, Some(last)) = (event.target, self.last) {
            identity = last.identity;
            event.size += identity.header_bytes();
        }
        events.identities.push(identity);
    }

    /// Records keep these hashes, so any change here would make a repeat look new after an upgrade.
    fn id(
        &mut self,
        key: Option<&[u8]>,
        given: Option<[&[u8]; 2]>,
        subject: &Subject,
        record: LastRecord,
        previous: Option<EventId>,
    ) -> Result<EventId, RequestError> {
        let value_checksum = || subject.value.map_or(0, |value| xxh3_64(value) as u32);
        let mut joined = Vec::new();
        let mut missing = None;
        match self
            .rules
            .id
            .as_ref()
            .map(|template| template.render(subject, &mut joined))
        {
            Some(Ok(id)) if self.delivery_id.as_deref() == Some(&id.text) => {
                return Ok(self.id_within_delivery(key, &id.text, record, value_checksum()));
            }
            Some(Ok(id)) => {
                return Ok(self.hash(key, [&id.text, b""], record.part, value_checksum()));
            }
            Some(Err(error)) if error.code == ErrorCode::MissingKey => missing = Some(error.detail),
            Some(Err(error)) => reject!(MissingId, "no id: {}", error.detail),
            None => {}
        }
        if let Some(id) = given {
            return Ok(self.hash(key, id, record.part, value_checksum()));
        }
        if let Some(request) = self.idempotency_key {
            if let Some(earlier) = self.earlier_messages {
                let place = (earlier + u64::from(record.message)).to_le_bytes();
                return Ok(self.hash(key, [request.key, &place], record.part, value_checksum()));
            }
            return Ok(self.hash(
                key,
                [request.key, &record.message.to_le_bytes()],
                record.part,
                request.body_checksum,
            ));
        }
        // The tombstone after a delete has no fields of its own, so it goes by the delete's id.
        if let Some(previous) = previous {
            let inherited = ((previous.hash >> 64) as u64).to_le_bytes();
            return Ok(self.hash(key, [&inherited, b""], record.part, value_checksum()));
        }
        let remedy = "the topic is exactly_once, so give the record an `id` or the request an `Idempotency-Key`";
        reject!(MissingId, "no id: {}", missing.as_deref().unwrap_or(remedy))
    }

    /// A key's first event has the delivery's id itself, and its later ones are numbered. They would otherwise be
    /// taken for its duplicates.
    fn id_within_delivery(
        &mut self,
        key: Option<&[u8]>,
        delivery: &[u8],
        record: LastRecord,
        checksum: u32,
    ) -> EventId {
        // A dead letter has lost its number, and must not pass for another event of its delivery.
        if let (true, Some(letter)) = (self.is_redriven, self.idempotency_key) {
            return self.hash(key, [delivery, letter.key], record.part, checksum);
        }
        let first = self.hash(key, [delivery, b""], record.part, checksum);
        let number = match self.earlier_messages {
            Some(earlier) => earlier + u64::from(record.message),
            None => {
                let count = self.deliveries.entry(first.hash).or_default();
                *count += 1;
                u64::from(*count - 1)
            }
        };
        match number {
            0 => first,
            _ => self.hash(
                key,
                [delivery, &number.to_le_bytes()],
                record.part,
                checksum,
            ),
        }
    }

    /// The same for each retry of a message that is set aside, on an `exactly_once` topic. The message may be too
    /// broken to have an id, so its text counts, with whatever names it in the request's headers.
    /// `scope` stands for the rest of what tells equal texts apart, which is their key and their tenant.
    pub fn dead_letter_id(
        &mut self,
        original: &[u8],
        message: u32,
        headers: &HeaderMap,
        scope: &[u8],
    ) -> Option<String> {
        if !self.rules.wants_id {
            return None;
        }
        let mut named = Vec::new();
        for name in self
            .rules
            .id
            .iter()
            .flat_map(Template::headers)
            .map(HeaderName::as_str)
            .chain(["ce-source", "ce-id"])
        {
            named.extend(headers.get(name).map_or(&[][..], HeaderValue::as_bytes));
            named.push(b'\n');
        }
        let request_id = self
            .delivery_id
            .as_deref()
            .or(self.idempotency_key.map(|request| request.key));
        if let Some(request_id) = request_id {
            named.extend(request_id);
            named.extend((self.earlier_messages.unwrap_or(0) + u64::from(message)).to_le_bytes());
        }
        let text = xxh3_128(original).to_le_bytes();
        let hash = self.hash(Some(scope), [&named, &text], 0, 0).hash;
        Some(format!("{hash:032x}"))
    }

    fn hash(&mut self, key: Option<&[u8]>, id: [&[u8]; 2], part: u32, checksum: u32) -> EventId {
        self.scratch.clear();
        for bytes in [key.unwrap_or_default(), id[0], id[1], &part.to_le_bytes()] {
            self.scratch.extend((bytes.len() as u32).to_le_bytes());
            self.scratch.extend_from_slice(bytes);
        }
        EventId {
            hash: xxh3_128(&self.scratch),
            checksum,
        }
    }

    fn position(&self, subject: &Subject) -> Result<Option<Position>, RequestError> {
        let Some((slot, order_by)) = &self.rules.order else {
            return Ok(None);
        };
        let field = &order_by.field;
        let Some(raw) = subject.fields.get(*slot) else {
            reject!(
                InvalidPosition,
                "{field} is missing, and the topic orders by it"
            )
        };
        let text = json::scalar(raw).unwrap_or_default();
        let number = Decimal::parse(&text)
            .and_then(|number| number.scaled(Position::DECIMALS.into()))
            .map(Position);
        if order_by.contiguous {
            if number.and_then(Position::to_count).is_none() {
                reject!(
                    InvalidPosition,
                    "{field} is {}; it must be a whole number of 64 bits",
                    quote(raw)
                );
            }
            return Ok(number);
        }
        let position =
            number.or_else(|| Some(Position(crate::text::rfc3339(&text)?.as_nanosecond())));
        if position.is_none() {
            reject!(
                InvalidPosition,
                "{field} is {}; it must be a number, or an RFC 3339 time with an offset",
                quote(raw)
            );
        }
        Ok(position)
    }
}
