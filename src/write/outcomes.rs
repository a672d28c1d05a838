//! Writes a request's checked events to all its topics at once, and collects what became of them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;

use super::{
    dispatch::{Dispatch, Dispatched, Origin},
    prepare::Prepared,
};
use crate::{
    formats::RequestSchemas,
    model::{ErrorCode, Events, Outcome, RequestError},
    producer::Admitted,
    server::gateway::Gateway,
    system, tasks,
    topics::ServedTopic,
};

/// A request's events for one topic and its side topics.
pub struct Part {
    pub served: Arc<ServedTopic>,
    pub events: Arc<Events>,
    _holds_memory: Arc<Admitted>,
    pub schemas: RequestSchemas,
    /// One for each event, or `None` after a dry run.
    pub outcomes: Option<Vec<Outcome>>,
}

pub struct Published {
    /// The first is for the topic that the request names. Only an entrance has others.
    pub parts: Vec<Part>,
    /// With several parts, each event's part and its index there, in the order sent.
    order: Vec<(u32, u32)>,
    pub caller: Option<Arc<str>>,
    /// What else is known about why events failed.
    pub hint: Option<String>,
    /// The decompressed body, on a route whose answer repeats parts of it.
    pub content: Option<Bytes>,
    /// What a webhook sender that only tried the URL wants back. There are no parts then.
    pub challenge: Option<String>,
}

impl Published {
    fn new(parts: Vec<Part>, hint: Option<String>) -> Self {
        let mut order = Vec::new();
        if parts.len() > 1 {
            for (number, part) in (0..).zip(&parts) {
                order.extend((0..part.events.list.len() as u32).map(|index| (number, index)));
            }
            order.sort_by_key(|&(part, index)| parts[part as usize].events.get(index).message);
        }
        Self {
            parts,
            order,
            hint,
            content: None,
            caller: None,
            challenge: None,
        }
    }

    pub(super) fn challenge(challenge: String) -> Self {
        Self {
            challenge: Some(challenge),
            ..Self::new(Vec::new(), None)
        }
    }

    /// Part by part. A dry run has none.
    pub fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.parts
            .iter()
            .flat_map(|part| part.outcomes.iter().flatten().copied())
    }

    pub fn event_count(&self) -> usize {
        self.parts.iter().map(|part| part.events.list.len()).sum()
    }

    /// The part of the request's event with this index, and its index there.
    pub fn locate(&self, index: usize) -> (&Part, usize) {
        match self.order.get(index) {
            Some(&(part, index)) => (&self.parts[part as usize], index as usize),
            None => (&self.parts[0], index),
        }
    }
}

pub fn dry_run(prepared: Vec<Prepared>) -> Published {
    Published::new(prepared.into_iter().map(Part::of).collect(), None)
}

impl Part {
    fn of(prepared: Prepared) -> Self {
        Self {
            served: prepared.served,
            events: prepared.admitted.events.clone(),
            _holds_memory: prepared.admitted,
            schemas: prepared.schemas,
            outcomes: None,
        }
    }

    fn finished(prepared: Prepared, dispatched: Dispatched) -> Self {
        Self {
            events: dispatched.events,
            outcomes: Some(dispatched.outcomes),
            ..Self::of(prepared)
        }
    }
}

/// What was admitted is finished and counted, even if the caller hangs up.
pub async fn write(
    gateway: Arc<Gateway>,
    prepared: Vec<Prepared>,
    content: Option<Bytes>,
    deadline: Instant,
) -> Result<Published, RequestError> {
    tasks::run_to_completion(async move {
        let parts = match <[Prepared; 1]>::try_from(prepared) {
            Ok([mut only]) => {
                let dispatched = write_part(&gateway, &mut only, deadline).await?;
                vec![Part::finished(only, dispatched)]
            }
            Err(several) => {
                Box::pin(join_all(several.into_iter().map(|prepared| {
                    write_among_others(&gateway, prepared, deadline)
                })))
                .await
            }
        };
        let hint = parts.iter().find_map(|part| hint(&gateway, part));
        for part in &parts {
            if let Some(code) = part
                .outcomes
                .iter()
                .flatten()
                .find_map(|outcome| outcome.failure())
            {
                gateway.registry.errors.add(
                    part.served.topic().name(),
                    code,
                    hint.as_deref().unwrap_or(code.meaning()),
                );
            }
        }
        Ok(Published {
            content,
            ..Published::new(parts, hint)
        })
    })
    .await
}

/// The other topics may have taken their events, so a refusal is this part's outcome and not the request's error.
async fn write_among_others(gateway: &Gateway, mut prepared: Prepared, deadline: Instant) -> Part {
    let result = write_part(gateway, &mut prepared, deadline).await;
    let dispatched = result.unwrap_or_else(|error| {
        let events = prepared.admitted.events.clone();
        let outcomes = vec![Outcome::NotWritten(error.code); events.list.len()];
        prepared.served.count_outcomes(&outcomes, Duration::ZERO);
        Dispatched { events, outcomes }
    });
    Part::finished(prepared, dispatched)
}

async fn write_part(
    gateway: &Gateway,
    prepared: &mut Prepared,
    deadline: Instant,
) -> Result<Dispatched, RequestError> {
    let served = &prepared.served;
    let started = system::now();
    served.observe(&prepared.admitted.events, gateway.second());
    let dispatch = Dispatch {
        registry: &gateway.registry,
        served,
        gate: prepared.gate.as_deref(),
        origin: Origin::Caller,
        deadline,
    };
    // The lease is given up, or a move would wait for the request's other topics and for its caller.
    let dispatched = dispatch
        .run(&prepared.admitted, prepared.lease.take())
        .await?;
    served.count_outcomes(&dispatched.outcomes, system::elapsed(started));
    Ok(dispatched)
}

fn hint(gateway: &Gateway, part: &Part) -> Option<String> {
    let mut failures = part
        .outcomes
        .iter()
        .flatten()
        .filter_map(|outcome| outcome.failure());
    let code = failures.find(|code| code.retryable())?;
    if let Some(error) = part.served.owned().and_then(|owned| owned.error()) {
        return Some(error);
    }
    if code == ErrorCode::NoOwner && gateway.snapshot().loaded.config.peers.is_none() {
        return Some(
            "another replica may own it, and replicas need `peers` to reach each other".into(),
        );
    }
    let is_throttled = gateway.registry.metadata.client().health().is_throttled();
    is_throttled.then(|| "a Kafka quota throttles the gateway".into())
}
