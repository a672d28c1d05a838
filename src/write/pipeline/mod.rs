//! A topic's pipeline, which decodes, keys, encodes and places each event of a request.
//!
//! The first three happen once. Placing, in [`place`], is the only step that a move repeats.

mod assemble;
#[cfg(test)]
mod change_tests;
mod defer;
mod entrance;
mod identity;
mod original_request;
mod place;
mod set_aside;
mod stream;
#[cfg(test)]
mod tests;
mod timestamp;
mod trace;
mod with_schema;

use std::sync::atomic::AtomicUsize;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use self::assemble::Assembler;
pub use self::{
    defer::{Deferred, Placing, QueueState},
    entrance::{Refused, Sorted, is_about_one_destination},
    original_request::{ReadFromRequests, SentTo},
    place::{NextRouting, Routings},
    stream::Stream,
};
use crate::{
    config::{self, At, ConfigErrors, Format, Limits, Policy, Split, TimeUnit},
    formats::{self, BodyFormat, Changes, Draft, Form, RequestSchemas},
    json::{Pointers, Slot},
    model::{
        CALLER_HEADER, Claims, Event, Events, REDRIVEN_HEADER, REQUEST_HEADER, Redriven,
        RequestError, Target,
    },
    routing::{Fingerprint, KeyText, Router, Source, Template, TenantParts, readable_header},
};

/// What the pipeline needs besides the body.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub form: Form,
    pub headers: &'a HeaderMap,
    /// The key that the caller gave for every event.
    pub key: Option<&'a [u8]>,
    pub limits: &'a Limits,
    /// For each of the topic's partitions, whether it can take a write now.
    pub writable: &'a [bool],
    /// Set while keys are moving.
    pub next: Option<&'a NextRouting>,
    pub admission: &'a dyn Admission,
    pub schemas: &'a RequestSchemas,
    pub stream: Option<&'a Stream>,
    pub caller: Option<&'a Claims>,
    pub sent_to: Option<SentTo<'a>>,
    pub redriven: Option<&'a Redriven>,
}

/// Consumers and `keyway redrive` believe these, so no caller may set one on any topic.
const TRUSTED_HEADERS: [&str; 3] = [CALLER_HEADER, REDRIVEN_HEADER, REQUEST_HEADER];

/// What the pipeline asks of the write path as it goes. The defaults allow everything.
pub trait Admission {
    /// Takes memory for the events so far, which come to `record_bytes`, before more are added.
    fn reserve(&self, _events: &Events, _record_bytes: usize) -> Result<(), RequestError> {
        Ok(())
    }

    /// Takes memory that one event needs only while it is encoded.
    fn reserve_working_memory(&self, _bytes: usize) -> Result<(), RequestError> {
        Ok(())
    }

    /// Says whether Kafka would take the event. It is asked only where a dead-letter topic could take it instead.
    fn check(&self, _event: &Event) -> Result<(), RequestError> {
        Ok(())
    }
}

/// For events that are only placed.
pub struct AdmitAll;

impl Admission for AdmitAll {}

#[derive(Debug)]
pub struct Pipeline {
    pub router: Router,
    pub fingerprint: String,
    /// Covers how keys are made, but not where they go.
    pub key_fingerprint: String,
    /// Set on a topic with `pace`.
    pub tenant_parts: Option<TenantParts>,
    body: BodyFormat,
    /// Set on an entrance.
    destination: Option<Template>,
    replaces_illegal_characters: bool,
    has_overflow: bool,
    has_caller_header: bool,
    identity: Option<identity::IdentityRules>,
    copy_headers: Vec<(HeaderName, String)>,
    timestamp: Option<(Slot, TimeUnit)>,
    /// Whose turn it is among events without a key.
    turn: AtomicUsize,
}

impl Pipeline {
    /// The pipeline is only fit for use while `errors` stays empty.
    pub fn build(topic: &config::Topic, at: &At, errors: &mut ConfigErrors) -> Self {
        let mut pointers = Pointers::default();
        let router = Router::build(topic, at, &mut pointers, errors);
        let destination = entrance::build(topic, at, &mut pointers, errors);
        if let Split::List(pointer) = &topic.split {
            errors.ok(&at.to("split"), Pointers::default().add(pointer));
        }
        let cdc = Changes::build(topic, at, errors);
        let timestamp = topic.timestamp.as_ref().and_then(|timestamp| {
            let slot = errors.ok(&at.to("timestamp"), pointers.add(&timestamp.field))?;
            Some((slot, timestamp.unit))
        });
        let mut copy_headers = Vec::new();
        for (index, name) in topic.copy_headers.iter().enumerate() {
            if let Some(header) = errors.ok(&at.to("copy_headers").to(index), copyable(name)) {
                copy_headers.push((header, name.clone()));
            }
        }
        let identity = identity::IdentityRules::build(topic, at, &mut pointers, errors);

        let tenant_parts = topic.pace.as_ref().map(|pace| match &pace.by {
            Some(by) => errors
                .ok(&at.to("pace").to("by"), TenantParts::of(by, &router.keying))
                .unwrap_or_default(),
            None => TenantParts::default(),
        });

        let mut print = Fingerprint::default();
        router.describe(&mut print);
        let mut key_print = Fingerprint::default();
        router.keying.describe(&mut key_print);
        for print in [&mut print, &mut key_print] {
            if let Some(cdc) = &cdc {
                cdc.describe(print);
            }
            if let Some(template) = &destination {
                print.add("destination", template.to_string());
            }
            if topic.replace_illegal_characters {
                print.add("replace_illegal_characters", "");
            }
        }
        Self {
            fingerprint: print.finish(),
            key_fingerprint: key_print.finish(),
            tenant_parts,
            body: BodyFormat {
                pointers,
                split: topic.split.clone(),
                cdc,
                has_dead_letters: topic.dead_letter_topic().is_some(),
                key_encoding: topic.key_encoding,
                has_key_schema: router.keying.has_schema(),
                is_sorted_by_table: destination.as_ref().is_some_and(Template::reads_table_name),
            },
            router,
            destination,
            has_overflow: topic.overflow.is_some(),
            has_caller_header: topic.caller_header,
            replaces_illegal_characters: topic.replace_illegal_characters,
            identity,
            timestamp,
            copy_headers,
            turn: AtomicUsize::new(0),
        }
    }

    fn sources(&self) -> Vec<&Source> {
        let templates = self.destination.iter().chain(
            self.identity
                .as_ref()
                .and_then(|identity| identity.id.as_ref()),
        );
        self.router
            .sources()
            .into_iter()
            .chain(templates.flat_map(Template::sources))
            .collect()
    }

    pub fn needs_caller(&self) -> bool {
        self.has_caller_header
            || self
                .sources()
                .iter()
                .any(|source| matches!(source, Source::Caller(_)))
    }

    pub fn format(&self) -> Format {
        let cdc = self.body.cdc.as_ref();
        cdc.map_or(Format::Plain, |cdc| cdc.format)
    }

    /// Takes the whole body through every step, so that a refusal leaves nothing half done.
    pub fn decode(&self, body: &Bytes, context: &Context) -> Result<Events, RequestError> {
        Ok(self.decode_and_sort(body, context)?.0)
    }

    /// For an entrance, the events are only those for its side topics, and the others are sorted by destination.
    pub fn decode_and_sort(
        &self,
        body: &Bytes,
        context: &Context,
    ) -> Result<(Events, Sorted), RequestError> {
        let mut out = Assembler::new(self, context, body);
        match context.redriven.map(|redriven| &redriven.refusal) {
            None => formats::read(body, context.form, &mut out.reader())?,
            Some(None) => formats::read_dead_letter(body, context.form, &mut out.reader())?,
            Some(Some(refusal)) => out.keep_refused(body, refusal)?,
        }
        Ok(out.finish())
    }

    /// The key and partition that Keyway would give a lone event, where they are certain.
    pub fn place(&self, key: Option<KeyText>, value: Option<&[u8]>) -> Option<(Vec<u8>, u32)> {
        let (key, event) = self.route_alone(key, value)?;
        Some((key, event.partition))
    }

    /// The same, with the whole event.
    pub fn route_alone(
        &self,
        key: Option<KeyText>,
        value: Option<&[u8]>,
    ) -> Option<(Vec<u8>, Event)> {
        let context = Context {
            form: Form::Records,
            headers: &HeaderMap::new(),
            key: None,
            limits: &Limits::default(),
            writable: &[],
            next: None,
            admission: &AdmitAll,
            schemas: RequestSchemas::NONE,
            stream: None,
            caller: None,
            sent_to: None,
            redriven: None,
        };
        let mut out = Assembler::new(self, &context, &Bytes::new());
        out.identity = None;
        let draft = Draft {
            key,
            value,
            ..Draft::default()
        };
        out.reader().push_unread(draft, value).ok()?;
        let (events, _) = out.finish();
        let event = events.list.last().filter(|event| {
            event.target == Target::Own && self.router.policy != Policy::RoundRobin
        })?;
        Some((events.key(event)?.to_vec(), *event))
    }
}

fn copyable(name: &str) -> Result<HeaderName, String> {
    let header = readable_header(name)?;
    match header.as_str() {
        "traceparent" | "tracestate" => Err(format!("`{name}` is always copied; remove it")),
        own if TRUSTED_HEADERS.contains(&own) => Err(format!(
            "`{name}` is the gateway's own, and no caller may set it"
        )),
        _ => Ok(header),
    }
}
