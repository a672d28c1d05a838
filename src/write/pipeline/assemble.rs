//! Keys, encodes and collects the events that a format finds, and applies the limits that all formats share.

use bytes::Bytes;

use super::{
    Context, Pipeline, Sorted, Stream, TRUSTED_HEADERS,
    identity::{self, IdentityReader},
    place::Placer,
    timestamp, trace,
};
use crate::{
    config::Role,
    formats::{Destination, Draft, Reader, Sink},
    json::Found,
    model::{
        CALLER_HEADER, DEFERRED_HEADER, Event, Events, KeyHash, NAME_CLAIM, REDRIVEN_HEADER,
        RequestError, Skip, Span, Target, quote, reject,
    },
    routing::{Key, KeyKind, KeyText, Named, Subject, Template},
    schema::{Dialect, Serializer},
    system,
};

/// How many times `limits.body` a request may come to once it is split into records.
const MAX_GROWTH: usize = 4;
/// How far decoding may run ahead of the memory budget.
const RESERVE_EVERY_EVENTS: usize = 512;
const RESERVE_EVERY_BYTES: usize = 64 << 10;
/// Encoding a smaller value takes under 1 MiB, which is not worth a turn at the budget.
const UNCOUNTED_VALUE_BYTES: usize = 2 << 10;
/// Only for a guess at how many events a body holds.
const USUAL_EVENT_BYTES: usize = 256;

pub struct Assembler<'a> {
    pub pipeline: &'a Pipeline,
    pub context: &'a Context<'a>,
    pub identity: Option<IdentityReader<'a>>,
    /// Whether an event that Kafka would refuse must be found while its message can still be set aside.
    pub checks_each_event: bool,
    /// On an entrance, the events that go on to other topics.
    pub sorted: Sorted,
    pub events: Events,
    /// Where in `events` the message being read begins.
    pub message_start: usize,
    /// The headers that the request gives every event.
    shared_headers: Span,
    pub scratch: Vec<u8>,
    framed: Vec<u8>,
    /// In a stream, the key of the message being read, and the keys that have failed since this chunk began.
    pub current_key: Option<KeyHash>,
    pub failed_here: Stream,
    placer: Placer<'a>,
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
        if let Some(caller) = context.caller.filter(|_| pipeline.has_caller_header) {
            events.push_header(
                CALLER_HEADER.as_bytes(),
                caller.get(NAME_CLAIM).map(str::as_bytes),
            );
        }
        if let Some(redriven) = context.redriven {
            events.push_header(REDRIVEN_HEADER.as_bytes(), Some(redriven.letter.as_bytes()));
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
            checks_each_event: pipeline.body.has_dead_letters || context.stream.is_some(),
            framed: Vec::new(),
            current_key: None,
            failed_here: Stream::default(),
            sorted: Sorted::default(),
            events,
            shared_headers,
            scratch: Vec::new(),
            placer: Placer::new(pipeline, context),
            message_start: 0,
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

    /// For a format to read a body into this.
    pub fn reader(&mut self) -> Reader<'_> {
        Reader {
            format: &self.pipeline.body,
            headers: self.context.headers,
            limits: self.context.limits,
            schemas: self.context.schemas,
            sink: self,
        }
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
                let value = crate::text::without_bom(value);
                self.reserve_for_encoding(serializer, value)?;
                let encoded =
                    serializer.encode(value, Role::Value, Dialect::Plain, &mut self.framed);
                encoded.map_err(|misfit| misfit.into_error(Role::Value, serializer))?;
                &self.framed
            }
        };
        Ok(Some(self.events.intern(stored)))
    }

    /// The steps of one event. `scratch` holds a key that has to be put together.
    pub(super) fn assemble(
        &mut self,
        draft: Draft,
        fields: &Found,
        scratch: &mut Vec<u8>,
    ) -> Result<(), RequestError> {
        if let Some(slot) = fields.twice() {
            let member = self.pipeline.body.pointers.text(slot);
            reject!(InvalidKey, "the member {member} is named twice");
        }
        let subject = Subject {
            fields,
            value: draft.value,
            record_headers: draft.headers,
            request_headers: self.context.headers,
            attributes: draft.attributes,
            caller: self.context.caller,
        };
        self.refuse_own_headers(draft.headers)?;
        let explicit = self.explicit_key(&draft)?;
        let explicit_kind = explicit.as_ref().map(|key| key.kind);
        let key = self.key(explicit, &subject, scratch)?;
        if matches!(draft.destination, Destination::SchemaChanges) {
            // That topic is a plain one with one partition, so the event needs neither an id nor a place.
            let event = self.encode(&draft, key.as_ref(), fields)?;
            return self.push(Event {
                target: Target::SchemaChanges,
                ..event
            });
        }
        if let Some(template) = &self.pipeline.destination {
            let key = self.key_for_destination(&draft, key, explicit_kind, &subject);
            let timestamp = timestamp::read(self.pipeline, draft.timestamp, fields)?;
            let draft = Draft {
                key,
                timestamp: (timestamp != 0).then_some(timestamp),
                ..draft
            };
            return self.leave_for_destination(template, draft, &subject);
        }
        if let Some(identity) = &mut self.identity {
            let key = key.as_ref().map(|key| &*key.bytes);
            identity.read(key, draft.id, &subject, self.events.messages)?;
        }
        let event = self.encode(&draft, key.as_ref(), fields)?;
        self.place(event, key.as_ref(), &draft, &subject)
    }

    fn refuse_own_headers(&self, headers: &[Named]) -> Result<(), RequestError> {
        for (name, _) in headers {
            // A copier that took over would take such a record for a copy, and leave the real event out.
            if self.pipeline.has_overflow && **name == *DEFERRED_HEADER.as_bytes() {
                reject!(
                    InvalidEvent,
                    "the header `{DEFERRED_HEADER}` is the gateway's own on this topic"
                );
            }
            if TRUSTED_HEADERS
                .iter()
                .any(|own| name.eq_ignore_ascii_case(own.as_bytes()))
            {
                reject!(
                    InvalidEvent,
                    "the header {} is the gateway's own",
                    quote(name)
                );
            }
        }
        Ok(())
    }

    /// The key that the caller or the format gave, if either did.
    fn explicit_key<'k>(&self, draft: &Draft<'k>) -> Result<Option<KeyText<'k>>, RequestError>
    where
        'a: 'k,
    {
        let is_derived = self.pipeline.router.keying.is_derived();
        match (&draft.key, self.context.key) {
            (Some(own), Some(shared)) if *own.text != *shared => reject!(
                KeyMismatch,
                "the request's key {} differs from the event's, {}",
                quote(shared),
                quote(&own.text)
            ),
            (Some(own), _) => Ok(Some(own.clone())),
            (None, Some(shared)) => Ok(Some(KeyText::string(shared))),
            (None, None) if is_derived => Ok(None),
            (None, None) => Ok(draft.default_key.map(KeyText::string)),
        }
    }

    fn key<'k>(
        &mut self,
        explicit: Option<KeyText<'k>>,
        subject: &Subject<'k>,
        scratch: &'k mut Vec<u8>,
    ) -> Result<Option<Key<'k>>, RequestError> {
        let keying = &self.pipeline.router.keying;
        let Some(key) = keying.key(explicit, subject, scratch)? else {
            return Ok(None);
        };
        if self.context.stream.is_some() {
            self.check_stream(KeyHash::of(Some(&key.bytes)))?;
        }
        let limit = self.context.limits.key.0;
        if key.bytes.len() > limit {
            reject!(
                KeyTooLarge,
                "the key has {} bytes, over limits.key of {limit}",
                key.bytes.len()
            );
        }
        Ok(Some(key))
    }

    /// The event as it will be stored, with no partition yet.
    fn encode(
        &mut self,
        draft: &Draft,
        key: Option<&Key>,
        fields: &Found,
    ) -> Result<Event, RequestError> {
        let mut timestamp = timestamp::read(self.pipeline, draft.timestamp, fields)?;
        // A stream's report says when the record was stamped, so that cannot be left to the producer.
        if timestamp == 0 && self.context.stream.is_some() {
            timestamp = system::epoch_ms();
        }
        Ok(Event {
            timestamp,
            key: key.map(|key| self.events.intern(&key.bytes)),
            value: self.stored_value(draft)?,
            headers: self.headers(draft.headers),
            ..Event::default()
        })
    }

    fn place(
        &mut self,
        mut event: Event,
        key: Option<&Key>,
        draft: &Draft,
        subject: &Subject,
    ) -> Result<(), RequestError> {
        if matches!(draft.destination, Destination::EveryPartition) {
            for copy in self.placer.copies(event) {
                self.push(copy)?;
            }
            return Ok(());
        }
        self.placer.place(&mut event, key, draft, subject)?;
        if self.context.stream.is_some() && key.is_none() {
            self.check_stream(Stream::key_of(&self.events, &event))?;
        }
        self.push(event)
    }

    /// Unless the entrance has a `key_encoding` of its own, the destination's applies.
    fn key_for_destination<'k>(
        &self,
        draft: &Draft,
        key: Option<Key<'k>>,
        explicit_kind: Option<KeyKind>,
        subject: &Subject,
    ) -> Option<KeyText<'k>> {
        let keying = &self.pipeline.router.keying;
        // A format's default key yields to the destination's template, so it is passed on as such.
        if draft.key.is_none() && self.context.key.is_none() && !keying.is_derived() {
            return None;
        }
        let key = key?;
        let kind = match explicit_kind {
            _ if self.pipeline.body.key_encoding.is_some() => KeyKind::Bytes,
            Some(kind) if !key.from_template => kind,
            _ => keying.derived_kind(subject),
        };
        Some(KeyText {
            text: key.bytes,
            kind,
        })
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

    pub fn headers(&mut self, own: &[Named]) -> Span {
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

    pub fn push(&mut self, event: Event) -> Result<(), RequestError> {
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

    pub fn check_count(&self) -> Result<(), RequestError> {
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

impl Sink for Assembler<'_> {
    fn message_index(&self) -> u32 {
        self.events.messages
    }

    fn begin_message(&mut self, original: &[u8]) {
        self.message_start = self.events.list.len();
        self.current_key = None;
        if self.pipeline.destination.is_some() {
            self.sorted.begin_message(original, &mut self.events);
        }
    }

    fn note_key(&mut self, explicit: Option<&KeyText>, data: &[u8], fields: &Found) {
        let subject = Subject {
            fields,
            value: Some(data),
            record_headers: &[],
            request_headers: self.context.headers,
            attributes: &[],
            caller: self.context.caller,
        };
        let mut scratch = Vec::new();
        let keying = &self.pipeline.router.keying;
        let key = keying.key(explicit.cloned(), &subject, &mut scratch);
        self.current_key = key.ok().flatten().map(|key| KeyHash::of(Some(&key.bytes)));
    }

    fn reserve_for_encoding(
        &self,
        serializer: &Serializer,
        value: &[u8],
    ) -> Result<(), RequestError> {
        if value.len() <= UNCOUNTED_VALUE_BYTES {
            return Ok(());
        }
        let bytes = serializer.working_memory(value);
        self.context.admission.reserve_working_memory(bytes)
    }

    fn add(&mut self, draft: Draft, fields: &Found) -> Result<(), RequestError> {
        if let Some(schema) = self.value_schema(&draft) {
            return self.add_with_schema(schema, draft, fields);
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        let result = self.assemble(draft, fields, &mut scratch);
        self.scratch = scratch;
        result
    }

    fn skip(&mut self, why: Skip) -> Result<(), RequestError> {
        self.events.skipped.push((self.events.messages, why));
        self.check_count()
    }

    fn end_message(
        &mut self,
        original: &[u8],
        result: Result<(), RequestError>,
    ) -> Result<(), RequestError> {
        if let Err(error) = result {
            self.set_aside(original, error)?;
        }
        self.events.messages += 1;
        Ok(())
    }
}
