//! The way of every write, whichever route it came by: admit, decode and route, check, dispatch.
//!
//! All of a request is checked before any of it is queued, so a rejection always means that nothing was written.

mod access;
mod check;
mod compression;
mod dispatch;
mod forwarded;
mod route;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::HeaderMap;

pub use self::{access::Access, forwarded::receive_forwarded};
use self::{check::WhileDecoding, compression::Compression, route::Routed};
use crate::{
    auth,
    budget::Permit,
    fleet::Ticket,
    formats::{Context, Decoder, Form},
    gateway::Gateway,
    model::{ErrorCode, Outcome, RequestError, reject},
    producer::Admitted,
    tasks,
    topics::ServedTopic,
};

/// A request that is kept back gives up this long before its deadline, so that one that is let go can be written.
const TIME_TO_WRITE_AFTER_HOLD: Duration = Duration::from_millis(500);

/// A request's body, which has not been read yet.
pub trait Body {
    /// The length that the caller announced, or 0.
    fn announced(&self, limit: usize) -> Result<usize, RequestError>;

    /// Reads it all, growing the permit before any memory is used.
    fn read(
        &mut self,
        limit: usize,
        timeout: Duration,
        permit: &mut Permit,
    ) -> impl Future<Output = Result<Bytes, RequestError>> + Send;
}

/// What a route makes of a request's query and headers.
pub struct Options {
    pub form: Form,
    pub key: Option<Vec<u8>>,
    pub is_dry_run: bool,
}

pub struct Request<'a> {
    pub topic: &'a str,
    pub headers: &'a HeaderMap,
    /// An error in them is reported only to a caller that may use the topic.
    pub options: Result<Options, RequestError>,
    /// An admin may try any topic, as the status page does.
    pub as_admin: bool,
}

pub struct Published {
    pub served: Arc<ServedTopic>,
    pub admitted: Arc<Admitted>,
    /// One for each event, or `None` after a dry run.
    pub outcomes: Option<Vec<Outcome>>,
    /// What else is known about why events failed.
    pub hint: Option<String>,
}

/// A request that has passed every check.
struct Accepted {
    served: Arc<ServedTopic>,
    admitted: Arc<Admitted>,
    ticket: Option<Ticket>,
    /// `None` in a dry run.
    deadline: Option<Instant>,
}

pub async fn publish(
    gateway: &Arc<Gateway>,
    request: Request<'_>,
    mut body: impl Body,
) -> Result<Published, RequestError> {
    let name = request.topic;
    let result = match accept(gateway, request, &mut body).await {
        Ok(accepted) => write(gateway, accepted).await,
        Err(error) => Err(error),
    };
    if let Err(error) = &result {
        // A name that is not configured is the caller's text, and must not become a series.
        let topic = if gateway.snapshot().topics.contains_key(name) {
            name
        } else {
            ""
        };
        gateway
            .metrics
            .rejected
            .with_label_values(&[topic, error.code.as_str()])
            .inc();
    }
    result
}

async fn accept(
    gateway: &Gateway,
    request: Request<'_>,
    body: &mut impl Body,
) -> Result<Accepted, RequestError> {
    let arrived = Instant::now();
    let headers = request.headers;
    let first = gateway.snapshot();
    let authenticator = first.setup.auth.as_ref().filter(|_| !request.as_admin);
    // A webhook's caller is known only once its signature has been checked against the body.
    let signature = authenticator
        .and_then(|auth| auth.signature(headers, request.topic))
        .transpose()?;
    let mut access = match &signature {
        Some(_) if !first.topics.contains_key(request.topic) => {
            return Err(auth::signature_mismatch());
        }
        None if authenticator.is_some() => Access::of(&first, headers).await?,
        _ => Access::unrestricted(),
    };
    let topic = access.topic(&first, request.topic)?.topic();
    let options = request.options?;
    let compression = Compression::of(headers)?;
    let mut permit = topic.take_memory(body.announced(first.setup.config.limits.body.0)?)?;

    // Memory, then the pause, then the routing. In any other order a reload could find the topic drained, and
    // change the routing, while this request went on with the old one.
    if topic.is_paused() && !options.is_dry_run {
        reject!(Paused, "the topic `{}` is paused", request.topic);
    }
    let snapshot = gateway.snapshot();
    let served = access.topic(&snapshot, request.topic)?.clone();
    let config = &snapshot.setup.config;

    let sent = body
        .read(config.limits.body.0, config.body_timeout.0, &mut permit)
        .await?;
    if let Some(signature) = signature {
        access = Access::for_caller(signature.verify(&sent)?);
    }
    let content = compression.undo(sent, config.limits.body.0, &mut permit)?;

    // A slow upload must leave Kafka some time, or it could never succeed.
    let timeout = config.request_timeout.0;
    let deadline = (arrived + timeout).max(Instant::now() + timeout / 10);

    let decode = |served: &ServedTopic, decoder: &Decoder| {
        let admission = WhileDecoding::new(served, &mut permit);
        let context = Context {
            form: options.form,
            headers,
            key: options.key.as_deref(),
            limits: &config.limits,
            writable: admission.writable(),
            admission: &admission,
        };
        decoder.decode(&content, &context)
    };
    let gate = snapshot.gates.get(request.topic);
    let hold_until = deadline - TIME_TO_WRITE_AFTER_HOLD.min(timeout / 10);
    let Routed {
        served,
        events,
        ticket,
    } = route::route(served, gate, hold_until, options.is_dry_run, decode).await?;
    check::against_kafka(&served, &events, options.is_dry_run)?;
    permit.cover_events(&events)?;
    access.spend(events.list.len(), content.len())?;

    let admitted = Arc::new(Admitted {
        events: Arc::new(events),
        permit,
        _placement: ticket.as_ref().map(Ticket::placement),
    });
    Ok(Accepted {
        served,
        admitted,
        ticket,
        deadline: (!options.is_dry_run).then_some(deadline),
    })
}

async fn write(
    gateway: &Arc<Gateway>,
    Accepted {
        served,
        admitted,
        ticket,
        deadline,
    }: Accepted,
) -> Result<Published, RequestError> {
    let Some(deadline) = deadline else {
        return Ok(Published {
            served,
            admitted,
            outcomes: None,
            hint: None,
        });
    };
    let gateway = gateway.clone();
    // What was admitted is finished and counted, even if the caller hangs up.
    tasks::run_to_completion(async move {
        let started = Instant::now();
        served.observe(&admitted.events, gateway.second());
        let mut outcomes =
            dispatch::dispatch(&gateway.registry, &served, &admitted, deadline).await?;
        if ticket.is_some_and(|ticket| !ticket.is_valid()) {
            for outcome in outcomes
                .iter_mut()
                .filter(|outcome| outcome.failure().is_none())
            {
                *outcome = Outcome::Unknown(ErrorCode::FleetUnavailable);
            }
        }
        served.topic().count_outcomes(&outcomes, started.elapsed());
        let hint = hint(&gateway, &served, &outcomes);
        Ok(Published {
            served,
            admitted,
            outcomes: Some(outcomes),
            hint,
        })
    })
    .await
}

fn hint(gateway: &Gateway, served: &ServedTopic, outcomes: &[Outcome]) -> Option<String> {
    let code = outcomes
        .iter()
        .filter_map(|outcome| outcome.failure())
        .find(|code| code.retryable())?;
    if let Some(error) = served.owned().and_then(|owned| owned.error()) {
        return Some(error);
    }
    if code == ErrorCode::NoOwner && gateway.snapshot().setup.config.peers.is_none() {
        return Some(
            "another replica may own it, and replicas need `peers` to reach each other".into(),
        );
    }
    let is_throttled = gateway.registry.metadata.client().health().is_throttled();
    is_throttled.then(|| "a Kafka quota throttles the gateway".into())
}
