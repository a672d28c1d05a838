//! The way of every write, whichever route it came by: admit, decode, key, encode, place, check, dispatch.
//!
//! All of a request is checked before any of it is queued, so a rejection always means that nothing was written.

mod access;
mod admit;
pub mod budget;
mod check;
mod claim;
mod compression;
mod dispatch;
mod entrance;
mod forwarded;
mod hold;
mod keep_trying;
mod outcomes;
mod pace;
pub mod pipeline;
mod prepare;
mod progress;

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
    admit::Admission,
    budget::Permit,
    claim::Claim,
    pipeline::Stream,
    prepare::{Preparation, Prepared},
};
use crate::{
    formats::Form,
    model::{Outcome, Redriven, RequestError, reject},
    server::gateway::{Gateway, WhenMissing},
    system,
    telemetry::traces,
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
#[derive(Clone)]
pub struct Options {
    pub form: Form,
    pub key: Option<Vec<u8>>,
    pub is_dry_run: bool,
    /// Set on a route that answers for each record by itself.
    pub stream: Option<Arc<Stream>>,
    pub redriven: Option<Arc<Redriven>>,
}

impl Options {
    pub fn of(form: Form) -> Self {
        Self {
            form,
            key: None,
            is_dry_run: false,
            stream: None,
            redriven: None,
        }
    }

    /// A pause is how dead letters get ahead of their keys' newer events.
    fn passes_pause(&self) -> bool {
        self.is_dry_run || self.redriven.is_some()
    }
}

pub struct Request<'a> {
    pub topic: &'a str,
    /// Not borrowed, so that they are freed before the wait for Kafka, while they are still in the CPU's cache.
    pub headers: HeaderMap,
    /// An error in them is reported only to a caller that may use the topic.
    pub options: Result<Options, RequestError>,
    /// Set where the caller has been authenticated already.
    pub access: Option<Access>,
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
    /// A delivery that the gateway retries by itself, and where its sender's answer will come.
    KeptTrying(keep_trying::Answer),
}

/// What is known of a request by the time that it may be refused.
#[derive(Default)]
struct Seen {
    caller: Option<Arc<str>>,
    span: Option<traces::Span>,
}

pub async fn publish(
    gateway: &Arc<Gateway>,
    request: Request<'_>,
    mut body: impl Body,
) -> Result<Published, RequestError> {
    let name = request.topic;
    let is_dry_run = request
        .options
        .as_ref()
        .is_ok_and(|options| options.is_dry_run);
    let mut seen = Seen::default();
    let mut result = match accept(gateway, request, &mut body, &mut seen).await {
        Ok(Accepted::Write {
            prepared,
            content,
            deadline,
        }) => outcomes::write(gateway.clone(), prepared, content, deadline).await,
        Ok(Accepted::DryRun(prepared)) => Ok(outcomes::dry_run(prepared)),
        Ok(Accepted::Challenge(challenge)) => Ok(Published::challenge(challenge)),
        // Each of its attempts is counted and traced by itself.
        Ok(Accepted::KeptTrying(answer)) => return answer.wait().await,
        Err(error) => Err(error),
    };
    match &mut result {
        Ok(published) => published.caller = seen.caller,
        Err(error) => {
            count_rejection(gateway, name, error, is_dry_run);
            error.caller = seen.caller.or(error.caller.take());
        }
    }
    if let Some(span) = seen.span {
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
fn count_rejection(gateway: &Gateway, name: &str, error: &RequestError, is_dry_run: bool) {
    let snapshot = gateway.snapshot();
    let entry = snapshot.loaded.config.entry_name(name).unwrap_or("");
    let (topic, label) = snapshot
        .topics
        .get(name)
        .map_or((entry, entry), |served| (name, &served.label));
    if !is_dry_run {
        gateway
            .registry
            .errors
            .add(topic, error.code, &error.detail);
    }
    gateway
        .metrics
        .rejected
        .with_label_values(&[label, error.code.as_str()])
        .inc();
}

/// Takes a request through every step that can refuse it.
async fn accept(
    gateway: &Arc<Gateway>,
    request: Request<'_>,
    body: &mut impl Body,
    seen: &mut Seen,
) -> Result<Accepted, RequestError> {
    let arrived = system::now();
    let name = request.topic;
    let mut headers = request.headers;
    let loaded = gateway.borrow_snapshot().loaded.clone();
    let caller = admit::identify(&loaded, name, &headers, request.access).await?;
    if let admit::Caller::Known(access) = &caller {
        seen.caller = access.caller_name();
    }
    let options = request.options?;
    let admitted =
        match admit::read_body(gateway, &loaded, name, &headers, &options, caller, body).await? {
            Admission::Events(admitted) => admitted,
            Admission::Challenge(challenge) => return Ok(Accepted::Challenge(challenge)),
        };
    let _holds_memory = admitted.while_starting;
    seen.caller = seen.caller.take().or_else(|| admitted.access.caller_name());

    if let Some(time) = admitted.keep_trying {
        let delivery = keep_trying::Delivery {
            topic: name.to_owned(),
            access: admitted.access,
            headers,
            options,
            content: admitted.content,
        };
        return delivery
            .start(gateway, arrived, time)
            .map(Accepted::KeptTrying);
    }

    // A slow upload must leave Kafka some time, or it could never succeed.
    let timeout = loaded.config.request_timeout.0;
    let mut deadline = (arrived + timeout).max(system::now() + timeout / 10);
    // Records take their trace context from the request's headers, and their parent is to be the write's span.
    if traces::are_on() && !options.is_dry_run {
        seen.span = traces::Span::start_write(name, &mut headers);
    }
    let preparation = Preparation {
        gateway,
        name,
        access: &admitted.access,
        headers: &headers,
        options: &options,
        loaded: &loaded,
        content: &admitted.content,
        hold_until: deadline - TIME_TO_WRITE_AFTER_HOLD.min(timeout / 10),
    };
    let claim = match admitted.claim {
        Some(claim) => claim,
        None => start(&preparation, WhenMissing::Report).await?,
    };
    let mut prepared = preparation.prepare(claim).await?;
    let events = prepared.iter().map(|part| part.admitted.events.list.len());
    admitted
        .access
        .spend(events.sum(), admitted.content.len())?;
    if options.is_dry_run {
        return Ok(Accepted::DryRun(prepared));
    }

    // Topics are created only now, so that a request that is refused leaves none behind.
    if prepared.iter().any(|part| part.needs_creation) {
        prepared = Box::pin(create_topics(&preparation, prepared)).await?;
        // Creating is slow, and the first request should succeed all the same.
        deadline = deadline.max(system::now() + timeout / 2);
    }
    Ok(Accepted::Write {
        prepared,
        content: options.stream.is_some().then_some(admitted.content),
        deadline,
    })
}

async fn start(
    preparation: &Preparation<'_>,
    when_missing: WhenMissing,
) -> Result<Claim, RequestError> {
    Box::pin(claim::starting(
        preparation.gateway,
        preparation.name,
        preparation.options.passes_pause(),
        when_missing,
    ))
    .await
}

/// Prepares the request again, since only a topic that exists says how many partitions it has and what it takes.
async fn create_topics(
    preparation: &Preparation<'_>,
    prepared: Vec<Prepared>,
) -> Result<Vec<Prepared>, RequestError> {
    let gateway = preparation.gateway;
    let _holds_memory = gateway.starting.take(preparation.content.len())?;
    let missing = prepared.into_iter().filter(|part| part.needs_creation);
    let names: Vec<_> = missing
        .map(|part| part.served.topic().name().to_owned())
        .collect();
    gateway.check_creation(&names)?;
    try_join_all(
        names
            .iter()
            .map(|name| gateway.start_topic(name, WhenMissing::Create)),
    )
    .await?;

    // The new topics' first routing has yet to be decided.
    let wait = preparation.loaded.config.request_timeout.0 / 2;
    let preparation = Preparation {
        hold_until: preparation.hold_until.max(system::now() + wait),
        ..*preparation
    };
    let claim = start(&preparation, WhenMissing::Create).await?;
    let prepared = preparation.prepare(claim).await?;
    if prepared.iter().any(|part| part.needs_creation) {
        reject!(
            TopicUnavailable,
            "a topic was deleted as soon as it had been created"
        );
    }
    Ok(prepared)
}
