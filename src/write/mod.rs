//! The way of every write, whichever route it came by: admit, decode and route, check, dispatch.
//!
//! All of a request is checked before any of it is queued, so a rejection always means that nothing was written.

mod access;
pub mod budget;
mod check;
mod claim;
mod compression;
mod dispatch;
mod forwarded;
mod outcomes;
pub mod pipeline;
mod prepare;
mod route;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::HeaderMap;

pub use self::{
    access::Access,
    forwarded::receive_forwarded,
    outcomes::{Part, Published},
};
use self::{
    compression::Compression,
    prepare::{Preparation, Prepared},
};
use crate::{
    formats::Form,
    model::{Outcome, RequestError, quote, reject},
    server::{
        auth,
        gateway::{Gateway, WhenMissing},
    },
    telemetry::traces,
    write::{budget::Permit, pipeline::Stream},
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

/// A chunk of a stream, which has been read already.
impl Body for Bytes {
    fn announced(&self, _limit: usize) -> Result<usize, RequestError> {
        Ok(self.len())
    }

    async fn read(
        &mut self,
        _limit: usize,
        _timeout: Duration,
        _permit: &mut Permit,
    ) -> Result<Bytes, RequestError> {
        Ok(self.clone())
    }
}

/// What a route makes of a request's query and headers.
pub struct Options {
    pub form: Form,
    pub key: Option<Vec<u8>>,
    pub is_dry_run: bool,
    /// Set on a route that answers for each record by itself.
    pub stream: Option<Arc<Stream>>,
}

pub struct Request<'a> {
    pub topic: &'a str,
    /// Not borrowed, so that they are freed before the wait for Kafka, while they are still in the CPU's cache.
    pub headers: HeaderMap,
    /// An error in them is reported only to a caller that may use the topic.
    pub options: Result<Options, RequestError>,
    /// An admin may try any topic, as the status page does.
    pub as_admin: bool,
}

/// A request that has passed every check.
enum Accepted {
    Write {
        prepared: Vec<Prepared>,
        content: Option<Bytes>,
        deadline: Instant,
    },
    DryRun(Vec<Prepared>),
    /// A webhook sender is trying the URL.
    Challenge(String),
}

pub async fn publish(
    gateway: &Arc<Gateway>,
    request: Request<'_>,
    mut body: impl Body,
) -> Result<Published, RequestError> {
    let name = request.topic;
    let mut span = None;
    let result = match accept(gateway, request, &mut body, &mut span).await {
        Ok(Accepted::Write {
            prepared,
            content,
            deadline,
        }) => outcomes::write(gateway.clone(), prepared, content, deadline).await,
        Ok(Accepted::DryRun(prepared)) => Ok(outcomes::dry_run(prepared)),
        Ok(Accepted::Challenge(challenge)) => Ok(Published::challenge(challenge)),
        Err(error) => Err(error),
    };
    if let Err(error) = &result {
        count_rejection(gateway, name, error);
    }
    if let Some(span) = span {
        match &result {
            Ok(published) => span.end_write(
                published.event_count(),
                published.outcomes().find_map(Outcome::failure),
            ),
            Err(error) => span.end_write(0, Some(error.code)),
        }
    }
    result
}

/// A name that does not run is the caller's text, and must not become a series.
fn count_rejection(gateway: &Gateway, name: &str, error: &RequestError) {
    let snapshot = gateway.snapshot();
    let label = match snapshot.topics.get(name) {
        Some(served) => {
            served.topic().count_error(error.code.as_str(), 1);
            &served.label
        }
        None => snapshot.loaded.config.entry_name(name).unwrap_or(""),
    };
    gateway
        .metrics
        .rejected
        .with_label_values(&[label, error.code.as_str()])
        .inc();
}

async fn accept(
    gateway: &Arc<Gateway>,
    request: Request<'_>,
    body: &mut impl Body,
    span: &mut Option<traces::Span>,
) -> Result<Accepted, RequestError> {
    let arrived = Instant::now();
    let Request {
        topic: name,
        headers,
        options,
        as_admin,
    } = request;
    let headers = &headers;
    let loaded = gateway.borrow_snapshot().loaded.clone();
    let config = &loaded.config;
    let is_configured = config.entry_name(name).is_some();

    let authenticator = loaded.auth.as_ref().filter(|_| !as_admin);
    // A webhook's caller is known only once its signature has been checked against the body.
    let signature = match authenticator {
        Some(auth) => auth.signature(headers, name)?,
        None => None,
    };
    let mut access = match (&signature, authenticator) {
        (Some(_), _) if !is_configured => return Err(auth::signature_mismatch()),
        (None, Some(auth)) => Access::for_caller(auth.caller(headers).await?),
        _ => Access::unrestricted(),
    };
    access.check(name)?;
    if !is_configured {
        reject!(UnknownTopic, "the topic {} is not configured", quote(name));
    }
    let options = options?;
    let compression = Compression::of(headers)?;

    // A topic that does not run is started only further down, for a caller that is known by then.
    let announced = body.announced(config.limits.body.0)?;
    let mut claim = claim::if_running(gateway, name, announced, options.is_dry_run)?;
    let mut while_starting = None;
    let permit = match &mut claim {
        Some(claim) => &mut claim.permit,
        None => while_starting.insert(gateway.starting.take(announced)?),
    };
    let sent = body
        .read(config.limits.body.0, config.body_timeout.0, permit)
        .await?;
    if let Some(signature) = signature {
        let signer = signature.verify(&sent)?;
        if let (Form::Events, Some(challenge)) = (&options.form, signer.challenge(&sent)) {
            return Ok(Accepted::Challenge(challenge));
        }
        access = Access::for_caller(signer.caller.clone());
    }
    let content = compression.undo(sent, config.limits.body.0, permit)?;

    // A slow upload must leave Kafka some time, or it could never succeed.
    let timeout = config.request_timeout.0;
    let mut deadline = (arrived + timeout).max(Instant::now() + timeout / 10);
    // Records take their trace context from the request's headers, and their parent is to be the write's span.
    let mut traced_headers = None;
    if traces::are_on() && !options.is_dry_run {
        *span = traces::Span::start_write(name, traced_headers.insert(headers.clone()));
    }
    let preparation = Preparation {
        gateway,
        access: &access,
        headers: traced_headers.as_ref().unwrap_or(headers),
        options: &options,
        loaded: &loaded,
        content: &content,
        hold_until: deadline - TIME_TO_WRITE_AFTER_HOLD.min(timeout / 10),
    };
    let start = async |when_missing| {
        Box::pin(claim::starting(
            gateway,
            name,
            options.is_dry_run,
            when_missing,
        ))
        .await
    };
    let claim = match claim {
        Some(claim) => claim,
        None => start(WhenMissing::Report).await?,
    };
    let mut prepared = preparation.prepare(claim).await?;
    access.spend(
        prepared
            .iter()
            .map(|part| part.admitted.events.list.len())
            .sum(),
        content.len(),
    )?;
    if options.is_dry_run {
        return Ok(Accepted::DryRun(prepared));
    }

    // Topics are created only now, so that a request that is refused leaves none behind.
    if prepared.iter().any(|part| part.needs_creation) {
        let _holds_memory = gateway.starting.take(content.len())?;
        Box::pin(create_topics(gateway, prepared)).await?;
        prepared = Box::pin(preparation.prepare(start(WhenMissing::Create).await?)).await?;
        if prepared.iter().any(|part| part.needs_creation) {
            reject!(
                TopicUnavailable,
                "a topic was deleted as soon as it had been created"
            );
        }
        // Creating is slow, and the first request should succeed all the same.
        deadline = deadline.max(Instant::now() + timeout / 2);
    }
    let content = options.stream.is_some().then_some(content);
    Ok(Accepted::Write {
        prepared,
        content,
        deadline,
    })
}

async fn create_topics(
    gateway: &Arc<Gateway>,
    prepared: Vec<Prepared>,
) -> Result<(), RequestError> {
    let missing = prepared.into_iter().filter(|part| part.needs_creation);
    let names: Vec<_> = missing
        .map(|part| part.served.topic().name().to_owned())
        .collect();
    try_join_all(
        names
            .iter()
            .map(|name| gateway.start_topic(name, WhenMissing::Create)),
    )
    .await?;
    Ok(())
}
