//! The way of every write, whichever route it came by.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Instant,
};

use axum::{extract::Request, response::Response};
use http::request::Parts;

use super::{
    access::Access,
    answer::{self, Render, Results},
    body::Incoming,
    compression::Compression,
};
use crate::{
    auth,
    formats::{Context, Form},
    gateway::Gateway,
    model::{RequestError, reject},
    once::Work,
};

/// What a route makes of a request's query and headers.
pub struct Options {
    pub form: Form,
    pub key: Option<Vec<u8>>,
    pub is_dry_run: bool,
}

pub struct Write<'a, F> {
    pub gateway: &'a Gateway,
    pub topic: &'a str,
    /// Read only once the caller is known.
    pub options: F,
    pub render: Render,
    /// An admin may try any topic, as the status page does.
    pub as_admin: bool,
}

impl<F: Fn(&Parts) -> Result<Options, RequestError>> Write<'_, F> {
    pub async fn run(self, request: Request) -> Result<Response, RequestError> {
        let (parts, body) = request.into_parts();
        self.admit(&parts, Incoming::new(body, &parts.headers))
            .await
            .inspect_err(|error| {
                let topic = if self.gateway.current.load().topics.contains_key(self.topic) {
                    self.topic
                } else {
                    ""
                };
                self.gateway
                    .metrics
                    .rejected
                    .with_label_values(&[topic, error.code.as_str()])
                    .inc();
            })
    }

    async fn admit(&self, parts: &Parts, mut incoming: Incoming) -> Result<Response, RequestError> {
        let (gateway, headers, arrived) = (self.gateway, &parts.headers, Instant::now());
        let first = gateway.current.load_full();
        let auth = first.setup.auth.as_ref().filter(|_| !self.as_admin);
        let signature = auth
            .and_then(|auth| auth.signature(headers, self.topic))
            .transpose()?;
        let mut access = match &signature {
            Some(_) if !first.topics.contains_key(self.topic) => {
                return Err(auth::signature_mismatch());
            }
            None if auth.is_some() => Access::of(&first, headers).await?,
            _ => Access(None),
        };
        let topic = access.topic(&first, self.topic)?.topic();
        let (options, compression) = ((self.options)(parts)?, Compression::of(headers)?);
        let mut permit = topic
            .account
            .take(incoming.announced(first.setup.config.limits.body.0)?)?;

        // In this order, a reload cannot change the routing under the request: see `is_paused_and_drained`.
        if topic.paused.load(SeqCst) && !options.is_dry_run {
            reject!(Paused, "the topic `{}` is paused", self.topic);
        }
        let snapshot = gateway.current.load_full();
        let (served, config) = (access.topic(&snapshot, self.topic)?, &snapshot.setup.config);

        let sent = incoming
            .read(config.limits.body.0, config.body_timeout.0, &mut permit)
            .await?;
        if let Some(signature) = signature {
            access = Access(Some(signature.verify(&sent)?));
        }
        let body = compression.undo(sent, config.limits.body.0, &mut permit)?;
        let events = {
            let (key, writable) = (options.key.as_deref(), &topic.view.load().writable);
            served.decoder.decode(
                &body,
                &Context {
                    form: options.form,
                    headers,
                    key,
                    limits: &config.limits,
                    writable,
                },
            )?
        };
        served.targets.check(&events, options.is_dry_run)?;
        served
            .once
            .iter()
            .try_for_each(|once| once.check(&events))?;
        permit.cover_events(&events)?;
        access
            .0
            .map_or(Ok(()), |caller| caller.spend(events.list.len(), body.len()))?;
        if options.is_dry_run {
            return Ok(answer::respond(
                self.render,
                Results {
                    served,
                    events: &events,
                    outcomes: None,
                },
                permit,
            ));
        }

        // A slow upload must leave Kafka some time, or it could never succeed.
        let timeout = config
            .request_timeout
            .0
            .saturating_sub(arrived.elapsed())
            .max(config.request_timeout.0 / 10);
        if let Some(once) = &served.once {
            served.observe(&events, gateway.second());
            let work = Arc::new(Work {
                batch: events,
                _permit: permit,
            });
            let outcomes = once.publish(work.clone(), timeout).await;
            return Ok(answer::respond(
                self.render,
                Results {
                    served,
                    events: &work.batch,
                    outcomes: Some(&outcomes),
                },
                work.clone(),
            ));
        }
        let mut queued = gateway
            .ingest
            .queue(&served.targets, events, permit, timeout)?;
        served.observe(&queued.request.batch, gateway.second());
        let outcomes = queued.outcomes().await;
        let results = Results {
            served,
            events: &queued.request.batch,
            outcomes: Some(&outcomes),
        };
        Ok(answer::respond(
            self.render,
            results,
            queued.request.clone(),
        ))
    }
}
