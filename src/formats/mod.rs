//! From a request's body to routed events. Every format ends in the one [`Assembler`].

mod assemble;
mod cdc;
mod cloudevents;
mod entrance;
mod identity;
mod media;
mod plain;
mod records;
pub mod rest_proxy;
pub mod rest_proxy_v3;
pub mod schemas;
mod stream;
#[cfg(test)]
mod tests;
mod timestamp;
mod trace;

use std::sync::atomic::AtomicUsize;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use self::{
    assemble::{Assembler, Draft},
    media::Media,
};
pub use self::{
    entrance::{Refused, Sorted, is_about_one_destination},
    schemas::RequestSchemas,
    stream::Stream,
};
use crate::{
    config::{self, At, ConfigErrors, Format, Limits, Policy, Split, TimeUnit},
    json::{Pointers, Slot},
    model::{Event, Events, RequestError, Target, reject},
    routing::{Fingerprint, KeyText, Router, Template},
};

/// Which route a body came by.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Events,
    Records,
    RestProxy {
        encoding: rest_proxy::Encoding,
        partition: Option<u32>,
    },
    RestProxyV3(rest_proxy_v3::Layout),
}

/// What decoding needs besides the body.
pub struct Context<'a> {
    pub form: Form,
    pub headers: &'a HeaderMap,
    /// The key that the caller gave for every event.
    pub key: Option<&'a [u8]>,
    pub limits: &'a Limits,
    /// For each of the topic's partitions, whether it can take a write now.
    pub writable: &'a [bool],
    pub admission: &'a dyn Admission,
    pub schemas: &'a RequestSchemas,
    pub stream: Option<&'a Stream>,
}

/// What decoding asks of the write path as it goes. The defaults allow everything.
pub trait Admission {
    /// Takes memory for the events so far, which come to `record_bytes`, before more are added.
    fn reserve(&self, _events: &Events, _record_bytes: usize) -> Result<(), RequestError> {
        Ok(())
    }

    /// Says whether Kafka would take the event. It is asked only where a dead-letter topic could take it instead.
    fn check(&self, _event: &Event) -> Result<(), RequestError> {
        Ok(())
    }
}

/// For events that are only routed.
pub struct AdmitAll;

impl Admission for AdmitAll {}

/// How one topic reads and routes bodies.
#[derive(Debug)]
pub struct Pipeline {
    pub router: Router,
    pub fingerprint: String,
    /// Covers how keys are made, but not where they go.
    pub key_fingerprint: String,
    pointers: Pointers,
    split: Split,
    cdc: Option<cdc::Changes>,
    /// Set on an entrance.
    destination: Option<Template>,
    identity: Option<identity::IdentityRules>,
    dead_letters: bool,
    key_encoding: Option<config::KeyEncoding>,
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
        let cdc = cdc::Changes::build(topic, at, errors);
        let timestamp = topic.timestamp.as_ref().and_then(|timestamp| {
            Some((
                errors.ok(&at.to("timestamp"), pointers.add(&timestamp.field))?,
                timestamp.unit,
            ))
        });
        let copy_headers = topic
            .copy_headers
            .iter()
            .enumerate()
            .filter_map(|(index, name)| {
                Some((
                    errors.ok(&at.to("copy_headers").to(index), copyable(name))?,
                    name.clone(),
                ))
            });
        let copy_headers = copy_headers.collect();

        let identity = identity::IdentityRules::build(topic, at, &mut pointers, errors);

        let mut print = Fingerprint::default();
        router.describe(&mut print);
        let mut key_print = Fingerprint::default();
        router.keying.describe(&mut key_print);
        if let Some(cdc) = &cdc {
            cdc.describe(&mut print);
            cdc.describe(&mut key_print);
        }
        if let Some(template) = &destination {
            print.add("destination", template.to_string());
            key_print.add("destination", template.to_string());
        }
        let fingerprint = print.finish();
        Self {
            router,
            fingerprint,
            key_fingerprint: key_print.finish(),
            pointers,
            cdc,
            destination,
            identity,
            timestamp,
            copy_headers,
            split: topic.split.clone(),
            dead_letters: topic.dead_letter_topic().is_some(),
            key_encoding: topic.key_encoding,
            turn: AtomicUsize::new(0),
        }
    }

    pub fn format(&self) -> Format {
        self.cdc.as_ref().map_or(Format::Plain, |cdc| cdc.format)
    }

    /// Validates and routes the whole body, so that a refusal leaves nothing half done.
    pub fn decode(&self, body: &Bytes, context: &Context) -> Result<Events, RequestError> {
        Ok(self.decode_and_sort(body, context)?.0)
    }

    /// For an entrance, the events are only those for its side topics, and the others are sorted by destination.
    pub fn decode_and_sort(
        &self,
        body: &Bytes,
        context: &Context,
    ) -> Result<(Events, Sorted), RequestError> {
        let media = Media::of(context.headers);
        let mode = matches!(context.form, Form::Events)
            .then(|| cloudevents::mode(&media, context.headers))
            .flatten();
        let mut out = Assembler::new(self, context, body);
        match (context.form, mode) {
            (_, Some(cloudevents::Mode::Binary)) => cloudevents::binary(body, &media, &mut out),
            _ if body.is_empty() => reject!(EmptyBody, "the body is empty"),
            (_, Some(cloudevents::Mode::Structured)) => {
                cloudevents::structured(body, &media, &mut out)
            }
            (Form::Events, None) => plain::decode(body, &media, &mut out),
            (Form::RestProxyV3(layout), _) => {
                rest_proxy_v3::decode(media.text(body)?, layout, &mut out)
            }
            (Form::Records, _) => records::decode(media.text(body)?, &mut out),
            (
                Form::RestProxy {
                    encoding,
                    partition,
                },
                _,
            ) => rest_proxy::decode(media.text(body)?, encoding, partition, &mut out),
        }?;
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
        let headers = &HeaderMap::new();
        let limits = &Limits::default();
        let context = Context {
            form: Form::Records,
            headers,
            key: None,
            limits,
            writable: &[],
            admission: &AdmitAll,
            schemas: RequestSchemas::NONE,
            stream: None,
        };
        let mut out = Assembler::new(self, &context, &Bytes::new());
        out.identity = None;
        out.push_unread(
            Draft {
                key,
                value,
                ..Draft::default()
            },
            value,
        )
        .ok()?;
        let (events, _) = out.finish();
        let event = events.list.last().filter(|event| {
            event.target == Target::Own && self.router.policy != Policy::RoundRobin
        })?;
        Some((events.key(event)?.to_vec(), *event))
    }
}

fn copyable(name: &str) -> Result<HeaderName, String> {
    let header: HeaderName = name
        .parse()
        .map_err(|_| format!("`{name}` is not a header name"))?;
    match header.as_str() {
        "authorization" | "proxy-authorization" | "cookie" => Err(format!(
            "`{name}` carries credentials, which do not belong in a record"
        )),
        "traceparent" | "tracestate" => Err(format!("`{name}` is always copied; remove it")),
        _ => Ok(header),
    }
}
