//! From a request's body to checked events, for one topic.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures_util::future::{join, join_all};
use http::HeaderMap;
use tokio::{runtime::Handle, time::timeout_at};

use super::{
    Access, Options,
    budget::Permit,
    check::{self, WhileDecoding},
    claim::Claim,
    hold::{self, Placed},
    pipeline::{Admission, Context, NextRouting, Pipeline, SentTo},
};
use crate::{
    config::Role,
    formats::{Form, RequestSchemas, rest_proxy::Encoding, schemas},
    model::{ErrorCode, Events, RequestError, Target, reject},
    producer::Admitted,
    replicas::fleet::{Gate, RoutingLease},
    schema::{Choice, Which},
    server::gateway::{Gateway, LoadedConfig},
    topics::ServedTopic,
};

/// A larger body is decoded on a thread of its own. It would keep every connection that shares this one waiting.
const INLINE_BYTES: usize = 1 << 20;
const INLINE_BYTES_WITH_SCHEMAS: usize = 128 << 10;

/// The checked events of one request for one topic and its side topics.
pub struct Prepared {
    pub served: Arc<ServedTopic>,
    pub admitted: Arc<Admitted>,
    pub gate: Option<Arc<Gate>>,
    pub lease: Option<RoutingLease>,
    pub schemas: RequestSchemas,
    /// Whether the topic has to be created before they can be written.
    pub needs_creation: bool,
}

/// What all the topics of a request share.
pub struct Preparation<'a> {
    pub gateway: &'a Arc<Gateway>,
    /// The topic or entrance that the request names.
    pub name: &'a str,
    pub access: &'a Access,
    pub headers: &'a HeaderMap,
    pub options: &'a Options,
    pub loaded: &'a Arc<LoadedConfig>,
    pub content: &'a Bytes,
    pub hold_until: Instant,
}

/// A topic's events, placed but not yet checked.
pub(super) struct Unchecked {
    pub placed: Placed,
    pub permit: Permit,
    gate: Option<Arc<Gate>>,
    schemas: RequestSchemas,
    is_stand_in: bool,
}

impl Preparation<'_> {
    /// The first is for the topic that the request names.
    pub async fn prepare(&self, claim: Claim) -> Result<Vec<Prepared>, RequestError> {
        let inline_bytes = if self.loaded.schemas.is_some() {
            INLINE_BYTES_WITH_SCHEMAS
        } else {
            INLINE_BYTES
        };
        if self.content.len() > inline_bytes {
            return Box::pin(self.prepare_on_own_thread(claim)).await;
        }
        self.prepare_here(claim).await
    }

    async fn prepare_on_own_thread(&self, claim: Claim) -> Result<Vec<Prepared>, RequestError> {
        let gateway = self.gateway.clone();
        let name = self.name.to_owned();
        let access = self.access.clone();
        let headers = self.headers.clone();
        let options = self.options.clone();
        let loaded = self.loaded.clone();
        let content = self.content.clone();
        let hold_until = self.hold_until;
        let runtime = Handle::current();
        let prepared = tokio::task::spawn_blocking(move || {
            let preparation = Preparation {
                gateway: &gateway,
                name: &name,
                access: &access,
                headers: &headers,
                options: &options,
                loaded: &loaded,
                content: &content,
                hold_until,
            };
            runtime.block_on(preparation.prepare_here(claim))
        });
        prepared
            .await
            .unwrap_or_else(|_| Err(RequestError::of(ErrorCode::Internal)))
    }

    async fn prepare_here(&self, claim: Claim) -> Result<Vec<Prepared>, RequestError> {
        if claim.served.entry.settings.is_entrance() {
            // Boxed, so that a request for a topic does not carry room for an entrance's work.
            return Box::pin(self.through_entrance(claim)).await;
        }
        let unchecked = self
            .decode(claim, |pipeline, context| {
                pipeline.decode(self.content, context)
            })
            .await?;
        Ok(vec![self.check(unchecked)?])
    }

    pub(super) fn context<'c>(
        &'c self,
        writable: &'c [bool],
        admission: &'c dyn Admission,
        schemas: &'c RequestSchemas,
    ) -> Context<'c> {
        Context {
            form: self.options.form,
            headers: self.headers,
            key: self.options.key.as_deref(),
            limits: &self.loaded.config.limits,
            schemas,
            stream: self.options.stream.as_deref(),
            writable,
            next: None,
            admission,
            caller: self.access.claims(),
            sent_to: Some(SentTo {
                topic: self.name,
                read: &self.loaded.read_from_requests,
            }),
            redriven: self.options.redriven.as_deref(),
        }
    }

    pub(super) async fn decode(
        &self,
        claim: Claim,
        decode: impl FnOnce(&Pipeline, &Context) -> Result<Events, RequestError>,
    ) -> Result<Unchecked, RequestError> {
        let Claim {
            served,
            gate,
            mut permit,
            is_stand_in,
        } = claim;
        let schemas = match (&self.loaded.schemas, self.options.form) {
            (None, Form::Events | Form::Records) => RequestSchemas::default(),
            _ => Box::pin(self.fetch_schemas_in_time(&served)).await?,
        };
        let decode = |served: &ServedTopic, next: Option<&NextRouting>| {
            let admission = WhileDecoding::new(served, &mut permit);
            let context = self.context(admission.writable(), &admission, &schemas);
            let events = decode(&served.pipeline, &Context { next, ..context })?;
            drop(admission);
            // The events may now be held, for longer than the budget can overlook them.
            if next.is_some() {
                permit.cover_events(&events)?;
            }
            Ok(events)
        };
        let placed = if self.options.is_dry_run {
            hold::place_dry(served, gate.as_deref(), decode).await?
        } else {
            hold::place(served, gate.as_deref(), self.hold_until, decode).await?
        };
        Ok(Unchecked {
            placed,
            gate,
            schemas,
            permit,
            is_stand_in,
        })
    }

    async fn fetch_schemas_in_time(
        &self,
        served: &ServedTopic,
    ) -> Result<RequestSchemas, RequestError> {
        match timeout_at(self.hold_until.into(), self.fetch_schemas(served)).await {
            Ok(fetched) => fetched,
            Err(_) => reject!(
                SchemaUnavailable,
                "the schema registry has not answered within request_timeout"
            ),
        }
    }

    /// Decoding cannot wait, so the schemas that it will need are fetched first.
    async fn fetch_schemas(&self, served: &ServedTopic) -> Result<RequestSchemas, RequestError> {
        let topic = served.topic().name();
        let settings = &served.entry.settings;
        let is_v2_schema_format = matches!(
            self.options.form,
            Form::RestProxy {
                encoding: Encoding::Schema(_),
                ..
            }
        );
        let registry = match &self.loaded.schemas {
            None => Err("a schema format needs `schema_registry` in the gateway's configuration"),
            Some(_) if settings.is_entrance() => Err(
                "an entrance takes no schema format; send plain JSON, which its destinations encode",
            ),
            Some(registry) => Ok(registry),
        };
        if let (Err(cause), true) = (registry, is_v2_schema_format) {
            reject!(UnsupportedMediaType, "{cause}");
        }
        let value = async {
            let wanted = settings
                .schema
                .value
                .as_ref()
                .filter(|_| !is_v2_schema_format)?;
            Some(registry.ok()?.configured(topic, Role::Value, wanted).await)
        };
        let mut choices =
            schemas::choices(self.options.form, self.content, &self.loaded.config.limits);
        choices.retain(|choice| {
            !is_v2_schema_format
                || choice.which != Which::Unstated
                || settings.schema.of(choice.role).is_some()
        });
        let choose = async |choice: Choice| {
            let found = match registry {
                Ok(registry) => registry.chosen(topic, &settings.schema, &choice).await,
                Err(cause) => Err(RequestError::new(ErrorCode::InvalidSchema, cause)),
            };
            (choice, found)
        };
        // A text may be registered, and so become the version that the others ask for.
        let mut chosen = Vec::new();
        for text in
            Vec::from_iter(choices.extract_if(.., |choice| matches!(choice.which, Which::Text(_))))
        {
            chosen.push(choose(text).await);
        }
        let (value, others) = join(value, join_all(choices.into_iter().map(choose))).await;
        chosen.extend(others);
        // A stream's record may bring the first version of the subject with it. A schema that can never be used fails
        // each event by itself, so that a dead-letter topic gets them.
        match value {
            Some(Err(error)) if error.code.retryable() && self.options.stream.is_none() => {
                Err(error)
            }
            value => Ok(RequestSchemas { value, chosen }),
        }
    }

    pub(super) fn check(&self, unchecked: Unchecked) -> Result<Prepared, RequestError> {
        let Unchecked {
            placed,
            gate,
            schemas,
            mut permit,
            is_stand_in,
        } = unchecked;
        let Placed {
            served,
            events,
            lease,
        } = placed;
        check::against_kafka(&served, &events, self.options.is_dry_run || is_stand_in)?;
        permit.cover_events(&events)?;
        let needs_creation =
            is_stand_in && events.list.iter().any(|event| event.target == Target::Own);
        let admitted = Arc::new(Admitted {
            events: Arc::new(events),
            permit,
        });
        Ok(Prepared {
            served,
            admitted,
            gate,
            lease,
            schemas,
            needs_creation,
        })
    }
}
