//! Keys, routes and collects the events of one request, and applies the limits that all formats share.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::{
    Context, Pipeline, Sorted, Stream,
    identity::{self, IdentityReader},
    timestamp, trace,
};
use crate::{
    config::Role,
    json::{Found, Scanner},
    model::{
        ErrorCode, ErrorKind, Event, Events, KeyHash, Rejected, RequestError, Skip, Span, Target,
        Via, quote, reject,
    },
    routing::{Key, KeyKind, KeyText, Named, Place, Subject, Template},
    schema::Dialect,
};

/// How many times `limits.body` a request may come to once it is split into records.
const MAX_GROWTH: usize = 4;
/// How far decoding may run ahead of the memory budget.
const RESERVE_EVERY_EVENTS: usize = 512;
const RESERVE_EVERY_BYTES: usize = 64 << 10;
/// Only for a guess at how many events a body holds.
const USUAL_EVENT_BYTES: usize = 256;

/// An event as a format found it.
#[derive(Default)]
pub struct Draft<'d> {
    pub key: Option<KeyText<'d>>,
    /// The key if nothing else gives one.
    pub default_key: Option<&'d [u8]>,
    pub value: Option<&'d [u8]>,
    /// The JSON that templates read, which is usually the value.
    pub data: Option<&'d [u8]>,
    /// What is stored in place of the value, where the caller has chosen its schema.
    pub framed: Option<&'d [u8]>,
    /// The database, schema and table of a change.
    pub table: [Option<&'d [u8]>; 3],
    pub headers: &'d [Named<'d>],
    pub attributes: &'d [Named<'d>],
    pub timestamp: Option<i64>,
    pub partition: Option<u32>,
    pub destination: Destination,
    /// The id that the format gives, in one part or two.
    pub id: Option<[&'d [u8]; 2]>,
}

#[derive(Clone, Copy, Default)]
pub enum Destination {
    #[default]
    Routed,
    EveryPartition,
    SchemaChanges,
}

pub struct Assembler<'a> {
    pub pipeline: &'a Pipeline,
    pub context: &'a Context<'a>,
    pub identity: Option<IdentityReader<'a>>,
    /// Whether an event that Kafka would refuse must be found while its message can still be set aside.
    pub checks_each_event: bool,
    /// On an entrance, the events that go on to other topics.
    sorted: Sorted,
    events: Events,
    /// The headers that the request gives every event.
    shared_headers: Span,
    scratch: Vec<u8>,
    framed: Vec<u8>,
    /// In a stream, the key of the message being read, and the keys that have failed since this chunk began.
    current_key: Option<KeyHash>,
    failed_here: Stream,
    turn: usize,
    total_size: usize,
    /// How many derived bytes there were when memory was last reserved.
    reserved_derived: usize,
}

impl<'a> Assembler<'a> {
    pub fn new(pipeline: &'a Pipeline, context: &'a Context<'a>, body: &Bytes) -> Self {
        let events = Events {
            body: body.clone(),
            ..Events::default()
        };
        let mut assembler = Self::resume(pipeline, context, events);
        if pipeline.destination.is_some() {
            assembler.sorted = Sorted::new(pipeline, identity::body_checksum(body));
        } else {
            assembler.make_room_for(body);
        }
        assembler
    }

    /// Sizes the lists for the events that the body is likely to hold, so that they are seldom reallocated.
    fn make_room_for(&mut self, body: &[u8]) {
        let count = (body.len() / USUAL_EVENT_BYTES)
            .next_power_of_two()
            .min(RESERVE_EVERY_EVENTS);
        self.events.list.reserve(count);
        if self.identity.is_some() {
            self.events.identities.reserve(count);
        }
    }

    /// Adds to events that are there already.
    pub fn resume(pipeline: &'a Pipeline, context: &'a Context<'a>, mut events: Events) -> Self {
        let start = events.headers.len() as u32;
        for (header, name) in &pipeline.copy_headers {
            for value in context.headers.get_all(header).iter() {
                events.push_header(name.as_bytes(), Some(value.as_bytes()));
            }
        }
        for (name, value) in trace::context(context.headers) {
            events.push_header(name.as_bytes(), Some(value));
        }
        let shared_headers = Span {
            start,
            len: events.headers.len() as u32 - start,
        };
        let identity = pipeline
            .identity
            .as_ref()
            .map(|identity| identity.start(context, &events.body));
        Self {
            pipeline,
            context,
            identity,
            checks_each_event: pipeline.dead_letters || context.stream.is_some(),
            framed: Vec::new(),
            current_key: None,
            failed_here: Stream::default(),
            sorted: Sorted::default(),
            events,
            shared_headers,
            scratch: Vec::new(),
            turn: pipeline.turn.load(Relaxed),
            total_size: 0,
            reserved_derived: 0,
        }
    }

    pub fn finish(self) -> (Events, Sorted) {
        (self.events, self.sorted)
    }

    /// For a topic that gets only some of a request's messages.
    pub fn go_to_message(&mut self, message: u32) {
        self.events.messages = message;
    }

    pub fn scanner<'t>(&self, text: &'t [u8]) -> Scanner<'t> {
        Scanner::new(text, self.context.limits.depth)
    }

    /// Adds the place of the message being read to an error.
    pub fn here(&self, error: impl Into<RequestError>) -> RequestError {
        error.into().at_event(self.events.messages)
    }

    /// Runs `read` for one message of the request. `original` is what a dead-letter topic would get.
    pub fn message(
        &mut self,
        original: &[u8],
        read: impl FnOnce(&mut Self) -> Result<(), RequestError>,
    ) -> Result<(), RequestError> {
        self.message_without_place(original, read)
            .map_err(|error| self.here(error))?;
        self.events.messages += 1;
        Ok(())
    }

    /// A message that fails leaves no event behind.
    pub fn message_without_place(
        &mut self,
        original: &[u8],
        read: impl FnOnce(&mut Self) -> Result<(), RequestError>,
    ) -> Result<(), RequestError> {
        let first = self.events.list.len();
        self.current_key = None;
        if self.pipeline.destination.is_some() {
            self.sorted.begin_message(original, &mut self.events);
        }
        let Err(error) = read(self) else {
            return Ok(());
        };
        self.events.list.truncate(first);
        self.events.identities.truncate(first);
        self.sorted.discard_message(self.events.messages);
        let follows_failure = matches!(
            error.code,
            ErrorCode::EarlierEventRefused | ErrorCode::EarlierEventFailed
        );
        if self.pipeline.dead_letters && is_about_one_message(error.code) && !follows_failure {
            let original = self.events.intern(original);
            return self.dead_letter(original, &error);
        }
        let is_own_matter = is_about_one_message(error.code)
            || follows_failure
            || error.code == ErrorCode::SchemaUnavailable;
        if self.context.stream.is_none() || !is_own_matter {
            return Err(error);
        }
        if let Some(key) = self.current_key {
            self.failed_here
                .failed_keys
                .entry(key)
                .or_insert(error.code);
        }
        self.events.rejected.push(Rejected {
            message: self.events.messages,
            key: self.current_key,
            error,
        });
        self.check_count()
    }

    /// Works out a stream's key early, as far as that is possible, for a message that may fail before it is routed.
    pub fn note_key_in(&mut self, explicit: Option<&KeyText>, data: &[u8]) {
        let mut fields = Found::default();
        if !self.pipeline.pointers.is_empty() {
            self.read_fields(data, &mut fields).ok();
        }
        let subject = Subject {
            fields: &fields,
            value: Some(data),
            record_headers: &[],
            request_headers: self.context.headers,
            attributes: &[],
        };
        let mut scratch = Vec::new();
        let key = self
            .pipeline
            .router
            .keying
            .key(explicit.cloned(), &subject, &mut scratch);
        self.current_key = key.ok().flatten().map(|key| KeyHash::of(Some(&key.bytes)));
    }

    /// Refuses an event that follows a failed one of its key.
    fn check_stream(&mut self, key: KeyHash) -> Result<(), RequestError> {
        let Some(stream) = self.context.stream else {
            return Ok(());
        };
        self.current_key = Some(key);
        stream.check(key)?;
        self.failed_here.check(key)
    }

    /// The span of what is stored for the draft. Keys, rules and ids have been taken from what was sent by now, so
    /// they do not change with the schema's version.
    fn stored_value(&mut self, draft: &Draft) -> Result<Option<Span>, RequestError> {
        let schema = self
            .context
            .schemas
            .value
            .as_ref()
            .filter(|_| !matches!(draft.destination, Destination::SchemaChanges));
        let stored = match (draft.framed, draft.value, schema) {
            (Some(framed), ..) => framed,
            (None, None, _) => return Ok(None),
            (None, Some(value), None) => value,
            (None, Some(value), Some(schema)) => {
                let serializer = &schema.as_ref().map_err(RequestError::clone)?.serializer;
                let encoded = serializer.encode(
                    crate::text::without_bom(value),
                    Dialect::Plain,
                    &mut self.framed,
                );
                encoded.map_err(|misfit| misfit.into_error(Role::Value, serializer))?;
                &self.framed
            }
        };
        Ok(Some(self.events.intern(stored)))
    }

    pub fn skip(&mut self, why: Skip) -> Result<(), RequestError> {
        self.events.skipped.push((self.events.messages, why));
        self.check_count()
    }

    /// Adds a message whose `fields` were read when it was scanned.
    pub fn push_read(&mut self, draft: Draft, fields: &Found) -> Result<(), RequestError> {
        let draft = Draft {
            data: draft.value,
            ..draft
        };
        match (&self.pipeline.cdc, draft.value) {
            (Some(changes), Some(message)) => changes.split(message, &draft, self),
            _ => self.route(draft, fields),
        }
    }

    /// Adds a message whose value may or may not be JSON. Templates read `data`, which is usually the value.
    pub fn push_unread(&mut self, draft: Draft, data: Option<&[u8]>) -> Result<(), RequestError> {
        let draft = Draft { data, ..draft };
        let mut fields = Found::default();
        let wanted = self.pipeline.cdc.is_some() || !self.pipeline.pointers.is_empty();
        let read = data
            .filter(|_| wanted)
            .map(|data| self.read_fields(data, &mut fields))
            .transpose();
        match (&self.pipeline.cdc, read) {
            (_, Err(error)) if error.code == ErrorCode::TooDeep || self.pipeline.cdc.is_some() => {
                Err(error)
            }
            (Some(changes), Ok(Some(message))) => changes.split(message, &draft, self),
            (_, read) => self.route(draft, &fields).map_err(|error| match read {
                Err(cause) if error.code == ErrorCode::MissingKey => RequestError::new(
                    error.code,
                    format!(
                        "{}, since the event is not JSON ({})",
                        error.detail, cause.detail
                    ),
                ),
                _ => error,
            }),
        }
    }

    pub fn read_fields<'t>(
        &self,
        data: &'t [u8],
        fields: &mut Found<'t>,
    ) -> Result<&'t [u8], RequestError> {
        let text = crate::text::utf8(data)
            .map_err(|why| RequestError::new(ErrorCode::Malformed, format!("it {why}")))?;
        Ok(self
            .pipeline
            .pointers
            .read_whole(text.as_bytes(), self.context.limits.depth, fields)?)
    }

    /// Adds one record.
    pub fn route(&mut self, draft: Draft, fields: &Found) -> Result<(), RequestError> {
        let mut scratch = std::mem::take(&mut self.scratch);
        let result = self.route_with(draft, fields, &mut scratch);
        self.scratch = scratch;
        result
    }

    fn route_with(
        &mut self,
        draft: Draft,
        fields: &Found,
        scratch: &mut Vec<u8>,
    ) -> Result<(), RequestError> {
        let pipeline = self.pipeline;
        let context = self.context;
        if let Some(slot) = fields.twice() {
            reject!(
                InvalidKey,
                "the member {} is named twice",
                pipeline.pointers.text(slot)
            );
        }
        let value = draft.value;
        let attributes = draft.attributes;
        let keying = &pipeline.router.keying;
        let subject = Subject {
            fields,
            value,
            record_headers: draft.headers,
            request_headers: context.headers,
            attributes,
        };
        let explicit = match (draft.key.clone(), context.key) {
            (Some(own), Some(shared)) if *own.text != *shared => {
                reject!(
                    KeyMismatch,
                    "the request's key {} differs from the event's, {}",
                    quote(shared),
                    quote(own.text)
                )
            }
            (own, shared) => own.or(shared
                .or(draft.default_key.filter(|_| !keying.is_derived()))
                .map(KeyText::string)),
        };
        let explicit_kind = explicit.as_ref().map(|key| key.kind);
        let key = keying.key(explicit, &subject, scratch)?;
        if let Some(key) = key.as_ref().filter(|_| context.stream.is_some()) {
            self.check_stream(KeyHash::of(Some(&key.bytes)))?;
        }
        let limit = context.limits.key.0;
        if let Some(key) = key.as_ref().filter(|key| key.bytes.len() > limit) {
            reject!(
                KeyTooLarge,
                "the key has {} bytes, over limits.key of {limit}",
                key.bytes.len()
            );
        }
        if let Some(template) = &pipeline.destination
            && !matches!(draft.destination, Destination::SchemaChanges)
        {
            // A format's default key yields to the destination's template, so it is passed on as such.
            let is_default = draft.key.is_none() && context.key.is_none() && !keying.is_derived();
            let key = key
                .filter(|_| !is_default)
                .map(|key| self.key_for_destination(key, explicit_kind, &subject));
            let timestamp = timestamp::read(pipeline, draft.timestamp, fields)?;
            let draft = Draft {
                key,
                timestamp: (timestamp != 0).then_some(timestamp),
                ..draft
            };
            return self.leave_for_destination(template, draft, &subject);
        }
        // A topic for schema changes is a plain one, where an event needs no id.
        if let Some(identity) = &mut self.identity
            && !matches!(draft.destination, Destination::SchemaChanges)
        {
            identity.read(
                key.as_ref().map(|key| &*key.bytes),
                draft.id,
                &subject,
                self.events.messages,
            )?;
        }
        let mut event = Event {
            timestamp: timestamp::read(pipeline, draft.timestamp, fields)?,
            key: key.as_ref().map(|key| self.events.intern(&key.bytes)),
            value: self.stored_value(&draft)?,
            headers: self.headers(draft.headers),
            ..Event::default()
        };
        // A stream's report says when the record was stamped, so that cannot be left to the producer.
        if context.stream.is_some() && event.timestamp == 0 {
            event.timestamp = jiff::Timestamp::now().as_millisecond();
        }
        match draft.destination {
            Destination::Routed => {
                let (place, via) =
                    pipeline
                        .router
                        .route(key.as_ref(), draft.partition, &subject)?;
                (event.partition, event.via) = (self.settle(place), via);
                if context.stream.is_some() && key.is_none() {
                    self.check_stream(Stream::key_of(&self.events, &event))?;
                }
                self.add(event)
            }
            Destination::SchemaChanges => self.add(Event {
                target: Target::SchemaChanges,
                ..event
            }),
            Destination::EveryPartition => {
                let mut partitions = pipeline
                    .router
                    .reach(context.writable.len().max(1) as u32)
                    .into_iter();
                partitions.try_for_each(|partition| {
                    self.add(Event {
                        partition,
                        via: Via::Broadcast,
                        ..event
                    })
                })
            }
        }
    }

    /// Unless the entrance has a `key_encoding` of its own, the destination's applies.
    fn key_for_destination<'k>(
        &self,
        key: Key<'k>,
        explicit_kind: Option<KeyKind>,
        subject: &Subject,
    ) -> KeyText<'k> {
        let kind = match explicit_kind {
            _ if self.pipeline.key_encoding.is_some() => KeyKind::Bytes,
            Some(kind) if !key.from_template => kind,
            _ => self.pipeline.router.keying.derived_kind(subject),
        };
        KeyText {
            text: key.bytes,
            kind,
        }
    }

    fn leave_for_destination(
        &mut self,
        template: &Template,
        draft: Draft,
        subject: &Subject,
    ) -> Result<(), RequestError> {
        let topic = self
            .sorted
            .destination(template, &draft, subject, self.events.messages)?;
        let mut headers = draft.headers.to_vec();
        for (header, name) in &self.pipeline.copy_headers {
            for value in self.context.headers.get_all(header) {
                headers.push((name.as_bytes().into(), Some(value.as_bytes().into())));
            }
        }
        let draft = Draft {
            headers: &headers,
            ..draft
        };
        self.sorted.keep(topic, &draft, &mut self.events)?;
        self.total_size += draft.value.map_or(0, <[u8]>::len);
        self.check_limits()
    }

    fn settle(&mut self, place: Place) -> u32 {
        let writable = self.context.writable;
        let among = match place {
            Place::At(partition) => return partition,
            Place::AnyOf(among) => among,
        };
        let count = among.map_or(writable.len(), <[u32]>::len).max(1);
        let nth = |turn: usize| among.map_or((turn % count) as u32, |among| among[turn % count]);
        let usable = (0..count)
            .find(|skipped| writable.get(nth(self.turn + skipped) as usize) == Some(&true));
        let turn = self.turn + usable.unwrap_or(0);
        self.turn = (turn + 1) % count;
        self.pipeline.turn.store(self.turn, Relaxed);
        nth(turn)
    }

    fn headers(&mut self, own: &[Named]) -> Span {
        if own.is_empty() {
            return self.shared_headers;
        }
        let start = self.events.headers.len();
        for (name, value) in own.iter() {
            self.events.push_header(name, value.as_deref());
        }
        let has_own_trace = own
            .iter()
            .any(|(name, _)| name.eq_ignore_ascii_case(b"traceparent"));
        for index in self.shared_headers.range() {
            let header = self.events.headers[index];
            if !(has_own_trace && trace::is_trace_header(self.events.bytes(header.name))) {
                self.events.headers.push(header);
            }
        }
        Span {
            start: start as u32,
            len: (self.events.headers.len() - start) as u32,
        }
    }

    pub fn dead_letter(
        &mut self,
        original: Span,
        error: &RequestError,
    ) -> Result<(), RequestError> {
        let reason = [
            ("keyway-error-code", error.code.as_str()),
            ("keyway-error", &error.detail),
        ];
        let headers = self.headers(
            &reason.map(|(name, value)| (name.as_bytes().into(), Some(value.as_bytes().into()))),
        );
        let value = Some(original);
        self.add(Event {
            value,
            headers,
            target: Target::DeadLetter,
            ..Event::default()
        })
    }

    fn add(&mut self, event: Event) -> Result<(), RequestError> {
        self.events.push(Event {
            message: self.events.messages,
            ..event
        });
        if let Some(identity) = &self.identity {
            identity.attach(&mut self.events);
        }
        self.total_size += self
            .events
            .list
            .last()
            .map_or(0, |event| event.size as usize);
        if let Some(event) = self
            .events
            .list
            .last()
            .filter(|event| self.checks_each_event && event.target == Target::Own)
        {
            self.context.admission.check(event)?;
        }
        self.check_limits()
    }

    fn check_limits(&mut self) -> Result<(), RequestError> {
        if (self.events.list.len() + self.sorted.count()).is_multiple_of(RESERVE_EVERY_EVENTS)
            || self.events.derived.len() >= self.reserved_derived + RESERVE_EVERY_BYTES
        {
            self.reserved_derived = self.events.derived.len();
            self.context
                .admission
                .reserve(&self.events, self.total_size)?;
        }
        let limit = self.context.limits.body.0;
        if self.total_size > MAX_GROWTH * limit {
            reject!(
                BodyTooLarge,
                "as records, the request comes to more than {MAX_GROWTH} times limits.body of {limit} bytes"
            );
        }
        self.check_count()
    }

    fn check_count(&self) -> Result<(), RequestError> {
        let limit = self.context.limits.events;
        if self.events.list.len()
            + self.events.skipped.len()
            + self.events.rejected.len()
            + self.sorted.count()
            > limit
        {
            reject!(
                TooManyEvents,
                "the request has more than limits.events of {limit}"
            );
        }
        Ok(())
    }
}

/// Whether the other messages of the request could be written all the same.
pub fn is_about_one_message(code: ErrorCode) -> bool {
    let is_over_own_limit = matches!(
        code,
        ErrorCode::TooDeep | ErrorCode::KeyTooLarge | ErrorCode::EventTooLarge
    );
    is_over_own_limit
        || matches!(
            code.kind(),
            ErrorKind::Malformed | ErrorKind::Invalid | ErrorKind::Unsupported
        )
}
