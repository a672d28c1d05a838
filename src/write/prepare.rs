//! From a request's body to checked events, for the topic that it names or for an entrance's destinations.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderMap;

use super::{
    Access, Options,
    check::{self, WhileDecoding},
    claim::{self, Claim},
    route::{self, Routed},
};
use crate::{
    config::Role,
    formats::{Form, RequestSchemas, rest_proxy::Encoding, schemas},
    model::{ErrorCode, Events, RequestError, Target, quote, reject},
    producer::Admitted,
    replicas::fleet::RoutingLease,
    schema::Which,
    server::gateway::{Gateway, LoadedConfig, WhenMissing},
    topics::ServedTopic,
    write::{
        budget::Permit,
        pipeline::{
            Admission, AdmitAll, Context, Pipeline, Refused, Sorted, is_about_one_destination,
        },
    },
};

const DESTINATIONS_STARTED_AT_ONCE: usize = 8;

/// The checked events of one request for one topic and its side topics.
pub struct Prepared {
    pub served: Arc<ServedTopic>,
    pub admitted: Arc<Admitted>,
    pub lease: Option<RoutingLease>,
    pub schemas: RequestSchemas,
    /// Whether the topic has to be created before they can be written.
    pub needs_creation: bool,
}

/// What all the topics of a request share.
pub struct Preparation<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub access: &'a Access,
    pub headers: &'a HeaderMap,
    pub options: &'a Options,
    pub loaded: &'a LoadedConfig,
    pub content: &'a Bytes,
    pub hold_until: Instant,
}

/// A topic's events, routed but not yet checked.
struct Unchecked {
    routed: Routed,
    schemas: RequestSchemas,
    permit: Permit,
    is_stand_in: bool,
}

impl Preparation<'_> {
    /// The first is for the topic that the request names.
    pub async fn prepare(&self, claim: Claim) -> Result<Vec<Prepared>, RequestError> {
        if claim.served.entry.settings.is_entrance() {
            // Boxed, so that a request for a topic does not carry room for an entrance's work.
            return Box::pin(self.through_entrance(claim)).await;
        }
        let unchecked = self
            .route(claim, |pipeline, context| {
                pipeline.decode(self.content, context)
            })
            .await?;
        Ok(vec![self.check(unchecked)?])
    }

    async fn through_entrance(&self, claim: Claim) -> Result<Vec<Prepared>, RequestError> {
        let mut sorted = Sorted::default();
        let decode = |pipeline: &Pipeline, context: &Context| {
            let events;
            (events, sorted) = pipeline.decode_and_sort(self.content, context)?;
            Ok(events)
        };
        let mut entrance = self.route(claim, decode).await?;
        let served = entrance.routed.served.clone();
        let source = std::mem::take(&mut entrance.routed.events);
        entrance.permit.cover_events(&source)?;
        let sets_aside = served.pipeline.has_dead_letters();

        let names: Vec<_> = sorted.topics().map(str::to_owned).collect();
        for name in &names {
            self.access
                .check(name)
                .map_err(|error| error.at_event(sorted.first_message(name)))?;
        }
        let claims = stream::iter(names.clone())
            .map(|name| async move { self.claim_destination(&name).await });
        let claims: Vec<_> = claims
            .buffered(DESTINATIONS_STARTED_AT_ONCE)
            .collect()
            .await;

        let mut prepared = Vec::new();
        let mut refused: Vec<Refused> = Vec::new();
        for (name, claim) in names.iter().zip(claims) {
            let claim = match claim {
                Ok(claim) => claim,
                Err(error)
                    if (sets_aside || self.options.stream.is_some())
                        && is_about_one_destination(&error) =>
                {
                    refused.extend(sorted.refuse_all(name, &error));
                    continue;
                }
                Err(error) => return Err(error.at_event(sorted.first_message(name))),
            };
            let mut refused_here = Vec::new();
            let decode = |pipeline: &Pipeline, context: &Context| {
                let context = Context {
                    key: None,
                    ..*context
                };
                pipeline.decode_sorted(
                    &sorted,
                    &source,
                    name,
                    &context,
                    sets_aside.then_some(&mut refused_here),
                )
            };
            let unchecked = self.route(claim, decode).await?;
            // During a move the events are routed in two ways, and only one of them may have refused a message.
            let events = &unchecked.routed.events;
            let is_taken = |message: u32| {
                events
                    .list
                    .binary_search_by_key(&message, |event| event.message)
                    .is_ok()
            };
            refused.extend(
                refused_here
                    .into_iter()
                    .filter(|refused| !is_taken(refused.message)),
            );
            prepared.push(self.check(unchecked)?);
        }

        let context = self.context(&[], &AdmitAll, RequestSchemas::NONE);
        entrance.routed.events = served.pipeline.finish_entrance(source, refused, &context)?;
        // The destinations have their own copies. If the entrance were still charged for the body, one destination
        // that is stuck would use up the share of all that come this way.
        entrance.permit = served.topic().take_memory(0)?;
        prepared.insert(0, self.check(entrance)?);
        Ok(prepared)
    }

    async fn claim_destination(&self, name: &str) -> Result<Claim, RequestError> {
        match self.gateway.snapshot().loaded.entry_for(name) {
            None => reject!(
                Unroutable,
                "the destination {} matches no entry that may serve it",
                quote(name)
            ),
            Some(entry) if entry.settings.is_entrance() => {
                reject!(
                    Unroutable,
                    "the destination {} is an entrance itself",
                    quote(name)
                )
            }
            Some(_) => {}
        }
        claim::starting(
            self.gateway,
            name,
            self.options.is_dry_run,
            WhenMissing::Report,
        )
        .await
    }

    fn context<'c>(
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
        }
    }

    async fn route(
        &self,
        claim: Claim,
        mut decode: impl FnMut(&Pipeline, &Context) -> Result<Events, RequestError>,
    ) -> Result<Unchecked, RequestError> {
        let Claim {
            served,
            gate,
            mut permit,
            is_stand_in,
        } = claim;
        let schemas = match (&self.loaded.schemas, self.options.form) {
            (None, Form::Events | Form::Records) => RequestSchemas::default(),
            _ => Box::pin(self.fetch_schemas(&served)).await?,
        };
        let decode = |served: &ServedTopic, pipeline: &Pipeline| {
            let admission = WhileDecoding::new(served, &mut permit);
            decode(
                pipeline,
                &self.context(admission.writable(), &admission, &schemas),
            )
        };
        let routed = route::route(
            served,
            gate.as_ref(),
            self.hold_until,
            self.options.is_dry_run,
            decode,
        )
        .await?;
        Ok(Unchecked {
            routed,
            schemas,
            permit,
            is_stand_in,
        })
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
        let mut fetched = RequestSchemas::default();
        if let (Ok(registry), Some(wanted), false) =
            (registry, &settings.schema.value, is_v2_schema_format)
        {
            let value = registry.configured(topic, Role::Value, wanted).await;
            // A stream's record may bring the first version of the subject with it.
            if self.options.stream.is_none() {
                value.as_ref().map_err(RequestError::clone)?;
            }
            fetched.value = Some(value);
        }
        for choice in schemas::choices(
            self.options.form,
            self.content,
            self.loaded.config.limits.depth,
        ) {
            if is_v2_schema_format
                && choice.which == Which::Unstated
                && settings.schema.of(choice.role).is_none()
            {
                continue;
            }
            let found = match registry {
                Ok(registry) => registry.chosen(topic, &settings.schema, &choice).await,
                Err(cause) => Err(RequestError::new(ErrorCode::InvalidSchema, cause)),
            };
            fetched.chosen.push((choice, found));
        }
        Ok(fetched)
    }

    fn check(&self, unchecked: Unchecked) -> Result<Prepared, RequestError> {
        let Unchecked {
            routed,
            schemas,
            mut permit,
            is_stand_in,
        } = unchecked;
        let Routed {
            served,
            events,
            lease,
        } = routed;
        check::against_kafka(&served, &events, self.options.is_dry_run || is_stand_in)?;
        permit.cover_events(&events)?;
        let needs_creation =
            is_stand_in && events.list.iter().any(|event| event.target == Target::Own);
        let admitted = Arc::new(Admitted {
            events: Arc::new(events),
            permit,
            _placement: lease.as_ref().map(RoutingLease::placement),
        });
        Ok(Prepared {
            served,
            admitted,
            lease,
            schemas,
            needs_creation,
        })
    }
}
