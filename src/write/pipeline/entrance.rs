//! Entrances. One decodes a request as a topic does, but leaves each event for the topic that `destination` names.

use std::{borrow::Cow, collections::BTreeMap};

use bytes::Bytes;

use super::{Context, Pipeline, assemble::Assembler, set_aside::is_about_one_message};
use crate::{
    config::{self, At, ConfigErrors, Format},
    formats::{Destination, Draft, Reader, Sink},
    json::{Found, Pointers},
    model::{ErrorCode, Events, Rejected, RequestError, Span, quote, reject},
    routing::{KeyKind, KeyText, Named, Subject, TABLE_PARTS, Template},
};

/// Each destination of a request takes a share of the budget, and may have to be started.
const MAX_DESTINATIONS: usize = 1000;

pub(super) fn build(
    topic: &config::Topic,
    at: &At,
    pointers: &mut Pointers,
    errors: &mut ConfigErrors,
) -> Option<Template> {
    let at = at.to("destination");
    let template = errors.ok(
        &at,
        Template::parse_destination(topic.destination.as_ref()?, pointers),
    )?;
    if template.reads_table_name() && topic.format == Format::Plain {
        errors.add(&at, "`cdc:` needs a `format` of canal, debezium or maxwell");
    }
    Some(template)
}

/// A draft whose bytes lie in the entrance's [`Events`].
pub(super) struct KeptDraft {
    message: u32,
    /// What a dead-letter topic would get.
    original: Span,
    key: Option<(Span, KeyKind)>,
    default_key: Option<Span>,
    value: Option<Span>,
    data: Option<Span>,
    /// These two are stretches of the table of headers.
    headers: Span,
    attributes: Span,
    timestamp: Option<i64>,
    partition: Option<u32>,
    destination: Destination,
    id: Option<[Span; 2]>,
}

/// The events of one request that wait for their destinations.
#[derive(Default)]
pub struct Sorted {
    /// Sorted by name, so that all requests wait at the gates of moving topics in one order and none in a circle.
    by_topic: BTreeMap<String, Vec<KeptDraft>>,
    count: usize,
    /// The message and the destination of the last draft.
    last: Option<(u32, String)>,
    original: Span,
    /// Whether the drafts are single rows already, which a destination's `format` must not split again.
    has_rows: bool,
    replaces_illegal_characters: bool,
    body_checksum: u32,
}

/// A message that its destination refused, for the entrance's dead-letter topic.
pub struct Refused {
    message: u32,
    original: Span,
    error: RequestError,
}

impl Sorted {
    pub(super) fn new(pipeline: &Pipeline, body_checksum: u32) -> Self {
        Self {
            has_rows: pipeline.body.cdc.is_some(),
            replaces_illegal_characters: pipeline.replaces_illegal_characters,
            body_checksum,
            ..Self::default()
        }
    }

    pub fn topics(&self) -> impl Iterator<Item = &str> {
        self.by_topic.keys().map(String::as_str)
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// The first message for `topic`, for an error to name.
    pub fn first_message(&self, topic: &str) -> u32 {
        self.by_topic[topic][0].message
    }

    pub fn refuse_all(&self, topic: &str, error: &RequestError) -> impl Iterator<Item = Refused> {
        self.by_topic[topic].iter().map(|draft| Refused {
            message: draft.message,
            original: draft.original,
            error: error.clone(),
        })
    }

    pub(super) fn begin_message(&mut self, original: &[u8], events: &mut Events) {
        self.original = events.intern(original);
    }

    /// Takes back the drafts of a message that turned out to be invalid further on.
    pub(super) fn discard_message(&mut self, message: u32) {
        self.by_topic.retain(|_, drafts| {
            while drafts.pop_if(|draft| draft.message == message).is_some() {
                self.count -= 1;
            }
            !drafts.is_empty()
        });
    }

    /// The topic that the template names for this draft.
    pub(super) fn destination(
        &self,
        template: &Template,
        draft: &Draft,
        subject: &Subject,
        message: u32,
    ) -> Result<String, RequestError> {
        // The tombstone after a delete has no fields of its own, so it goes where the delete went.
        if let (None, Some((last, topic))) = (draft.value, &self.last)
            && *last == message
        {
            return Ok(topic.clone());
        }
        if let Some(caller) = subject.caller.filter(|_| template.reads_caller()) {
            template.check_caller(caller, None)?;
        }
        let mut attributes: Vec<Named> = Vec::new();
        for (name, part) in TABLE_PARTS.iter().zip(draft.table) {
            attributes.extend(part.map(|part| (name.as_bytes().into(), Some(part.into()))));
        }
        attributes.extend(
            subject
                .attributes
                .iter()
                .map(|(name, value)| borrow(name, value.as_deref())),
        );
        let mut joined = Vec::new();
        let name = match template.render(
            &Subject {
                attributes: &attributes,
                ..*subject
            },
            &mut joined,
        ) {
            Ok(name) => name.text,
            Err(error) => reject!(Unroutable, "no destination: {}", error.detail),
        };
        let mut name = String::from_utf8_lossy(&name).into_owned();
        if self.replaces_illegal_characters {
            name = name.replace(|character| !config::is_legal_in_topic_name(character), "_");
        }
        if !config::is_legal_topic_name(&name) {
            reject!(
                Unroutable,
                "the destination {} is no topic's name, which is up to 249 of the characters a-z, A-Z, 0-9, `.`, `_` and `-`; `replace_illegal_characters: true` puts `_` for any other",
                quote(&name)
            );
        }
        Ok(name)
    }

    pub(super) fn keep(
        &mut self,
        topic: String,
        draft: &Draft,
        events: &mut Events,
    ) -> Result<(), RequestError> {
        let message = events.messages;
        let mut intern = |bytes: Option<&[u8]>| bytes.map(|bytes| events.intern(bytes));
        let value = intern(draft.value);
        let data = if draft.data == draft.value {
            value
        } else {
            intern(draft.data)
        };
        let kept = KeptDraft {
            message,
            original: self.original,
            default_key: intern(draft.default_key),
            key: draft
                .key
                .as_ref()
                .map(|key| (events.intern(&key.text), key.kind)),
            value,
            data,
            headers: keep_named(draft.headers, events),
            attributes: keep_named(draft.attributes, events),
            timestamp: draft.timestamp,
            partition: draft.partition,
            destination: draft.destination,
            id: draft.id.map(|parts| parts.map(|part| events.intern(part))),
        };
        match self.by_topic.get_mut(&topic) {
            Some(drafts) => drafts.push(kept),
            None => drop(self.by_topic.insert(topic.clone(), vec![kept])),
        }
        self.count += 1;
        self.last = Some((message, topic));
        if self.by_topic.len() > MAX_DESTINATIONS {
            reject!(
                TooManyEvents,
                "the request has more than the limit of {MAX_DESTINATIONS} destinations"
            );
        }
        Ok(())
    }
}

fn borrow<'a>(name: &'a [u8], value: Option<&'a [u8]>) -> Named<'a> {
    (name.into(), value.map(Cow::Borrowed))
}

fn keep_named(list: &[Named], events: &mut Events) -> Span {
    let start = events.headers.len() as u32;
    for (name, value) in list {
        events.push_header(name, value.as_deref());
    }
    Span {
        start,
        len: list.len() as u32,
    }
}

impl KeptDraft {
    fn push(&self, source: &Events, has_rows: bool, out: &mut Reader) -> Result<(), RequestError> {
        let bytes = |span: Span| source.bytes(span);
        let named = |span: Span| -> Vec<Named> {
            let headers = source.headers[span.range()].iter();
            headers
                .map(|header| borrow(bytes(header.name), header.value.map(bytes)))
                .collect()
        };
        let draft = Draft {
            key: self.key.map(|(text, kind)| KeyText {
                text: bytes(text).into(),
                kind,
            }),
            default_key: self.default_key.map(bytes),
            value: self.value.map(bytes),
            data: self.data.map(bytes),
            headers: &named(self.headers),
            attributes: &named(self.attributes),
            timestamp: self.timestamp,
            partition: self.partition,
            destination: self.destination,
            id: self.id.map(|parts| parts.map(bytes)),
            ..Draft::default()
        };
        let data = draft.data;
        if !has_rows {
            return out.push_unread(draft, data);
        }
        let mut fields = Found::default();
        if let Some(row) = data.filter(|_| !out.format.pointers.is_empty()) {
            out.read_fields(row, &mut fields)?;
        }
        out.add(draft, &fields)
    }
}

impl Pipeline {
    /// Routes the events that an entrance has left for `topic`. They are copied, so that a topic that is stuck
    /// holds no memory but its own.
    ///
    /// With `refused`, a message that this topic cannot take is listed there and does not fail the request.
    pub fn decode_sorted(
        &self,
        sorted: &Sorted,
        source: &Events,
        topic: &str,
        context: &Context,
        mut refused: Option<&mut Vec<Refused>>,
    ) -> Result<Events, RequestError> {
        let mut out = Assembler::new(self, context, &Bytes::new());
        if let Some(identity) = &mut out.identity {
            identity.set_body_checksum(sorted.body_checksum);
        }
        out.checks_each_event |= refused.is_some();
        for drafts in sorted.by_topic[topic].chunk_by(|a, b| a.message == b.message) {
            let KeptDraft {
                message, original, ..
            } = drafts[0];
            out.go_to_message(message);
            let bytes = source.bytes(original);
            out.begin_message(bytes);
            let pushed = drafts
                .iter()
                .try_for_each(|draft| draft.push(source, sorted.has_rows, &mut out.reader()));
            let result = pushed.or_else(|error| out.set_aside(bytes, error));
            match (result, &mut refused) {
                (Ok(()), _) => {}
                (Err(error), Some(refused)) if is_about_one_message(error.code) => {
                    refused.push(Refused {
                        message,
                        original,
                        error,
                    });
                }
                (Err(error), _) => return Err(error.at_event(message)),
            }
        }
        Ok(out.finish().0)
    }

    /// The entrance's own events, which are those for its side topics, together with what destinations refused.
    pub fn finish_entrance(
        &self,
        mut events: Events,
        mut refused: Vec<Refused>,
        context: &Context,
    ) -> Result<Events, RequestError> {
        if events.list.is_empty() && refused.is_empty() {
            return Ok(Events {
                messages: events.messages,
                skipped: events.skipped,
                rejected: events.rejected,
                ..Events::default()
            });
        }
        refused.sort_by_key(|refused| refused.message);
        refused.dedup_by_key(|refused| refused.message);
        let messages = events.messages;
        let mut out = Assembler::resume(self, context, events);
        let mut rejected = Vec::new();
        for Refused {
            message,
            original,
            error,
        } in refused
        {
            if self.body.has_dead_letters {
                out.go_to_message(message);
                out.dead_letter(original, &error)?;
            } else {
                rejected.push(Rejected {
                    message,
                    key: None,
                    error,
                });
            }
        }
        events = out.finish().0;
        events.messages = messages;
        events.rejected.extend(rejected);
        events.list.sort_by_key(|event| event.message);
        Ok(events)
    }

    pub fn destination(&self) -> Option<&Template> {
        self.destination.as_ref()
    }

    pub fn has_dead_letters(&self) -> bool {
        self.body.has_dead_letters
    }
}

/// Whether a destination's error concerns only the events that name it.
pub fn is_about_one_destination(error: &RequestError) -> bool {
    matches!(error.code, ErrorCode::UnknownTopic | ErrorCode::Unroutable)
}
