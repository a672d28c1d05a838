//! One result for each event, in the order sent.

use std::{borrow::Cow, ops::Range};

use axum::response::Response;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use super::problem::{self, Problem};
use crate::{
    gateway::Served,
    model::{ErrorCode, Events, Outcome, RequestError, Skip, Target, Via},
};

/// Every event is in Kafka, was skipped by a setting, or was only routed in a dry run.
#[derive(Serialize, ToSchema)]
pub struct Answer<'a> {
    /// One result for each event, in the order sent.
    #[schema(value_type = Vec<EventResult>)]
    results: Results<'a>,
}

/// What became of one event.
#[derive(Default, Serialize, ToSchema)]
pub struct EventResult<'a> {
    /// `written`, `not_written`, `unknown`, `skipped` or `routed`. Later releases may add others.
    pub status: &'static str,
    /// The event's partition.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<i32>, nullable = false)]
    pub partition: Option<u32>,
    /// The offset of a written event.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub offset: Option<i64>,
    /// Why the event is not written. Later releases may add codes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub code: Option<&'static str>,
    /// Whether sending the event again can help.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub retryable: Option<bool>,
    /// `true` where the event's id was already written, at this partition and offset.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub duplicate: Option<bool>,
    /// With the code `missing_predecessor`, the number that the key is waiting for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub missing: Option<i64>,
    /// The topic, where it is not the request's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub topic: Option<&'a str>,
    /// In a dry run, the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub key: Option<&'a str>,
    /// In a dry run, a key that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub key_base64: Option<String>,
    /// In a dry run, the rule that matched, `otherwise`, or the policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, nullable = false)]
    pub rule: Option<Cow<'a, str>>,
    /// The records of a change message that was split. The result has the worst of their statuses.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<EventResult>>, nullable = false, no_recursion)]
    pub records: Option<Vec<EventResult<'a>>>,
}

/// A batch and what became of it.
#[derive(Clone, Copy)]
pub struct Results<'a> {
    pub served: &'a Served,
    pub events: &'a Events,
    /// `None` in a dry run.
    pub outcomes: Option<&'a [Outcome]>,
}

impl<'a> Results<'a> {
    /// For each message, its events or why it has none.
    pub fn messages(self) -> impl Iterator<Item = Result<Range<usize>, Skip>> + 'a {
        let (mut skipped, mut next) = (self.events.skipped.iter().peekable(), 0);
        (0..self.events.messages).map(move |message| {
            if let Some((_, why)) = skipped.next_if(|(skipped, _)| *skipped == message) {
                return Err(*why);
            }
            let start = next;
            next += self.events.list[start..]
                .iter()
                .take_while(|event| event.message == message)
                .count();
            Ok(start..next)
        })
    }

    /// Of a message's events, the first that fared worst. A failure that a retry can mend ranks above a final one.
    pub fn worst(self, indexes: Range<usize>) -> usize {
        let badness = |outcome: Outcome| {
            (
                outcome.rank(),
                outcome.failure().is_some_and(ErrorCode::retryable),
            )
        };
        let start = indexes.start;
        self.outcomes
            .and_then(|outcomes| indexes.rev().max_by_key(|&index| badness(outcomes[index])))
            .unwrap_or(start)
    }

    pub fn event(self, index: usize) -> EventResult<'a> {
        let event = &self.events.list[index];
        let topic = (event.target != Target::Own)
            .then(|| self.served.targets.get(event.target).name.as_str());
        let mut result = EventResult {
            partition: Some(event.partition),
            topic,
            ..EventResult::default()
        };
        match self.outcomes.map(|outcomes| outcomes[index]) {
            Some(Outcome::Written { offset, duplicate }) => {
                (result.status, result.offset, result.duplicate) =
                    ("written", Some(offset), duplicate.then_some(true));
            }
            Some(failed) => {
                let (status, code) = (Outcome::STATUSES[failed.rank()], failed.failure());
                let missing = if let Outcome::Early { missing } = failed {
                    Some(missing)
                } else {
                    None
                };
                return EventResult {
                    status,
                    missing,
                    code: code.map(ErrorCode::as_str),
                    retryable: code.map(ErrorCode::retryable),
                    ..result
                };
            }
            None => {
                let (router, key) = (&self.served.decoder.router, self.events.key(event));
                result.status = "routed";
                result.key = key.and_then(|key| std::str::from_utf8(key).ok());
                result.key_base64 = key
                    .filter(|_| result.key.is_none())
                    .map(|key| STANDARD.encode(key));
                result.rule = topic.is_none().then(|| match event.via {
                    Via::Rule(rule) => router.rule_names[usize::from(rule)].as_str().into(),
                    Via::Policy => crate::config::word(router.policy).into(),
                    Via::Caller => "caller".into(),
                    Via::Broadcast => "broadcast".into(),
                });
            }
        }
        if event.target == Target::DeadLetter {
            skipped(Skip::DeadLettered, result)
        } else {
            result
        }
    }

    /// What the request as a whole is answered with, unless that is 200.
    pub fn failure(self) -> Option<RequestError> {
        let outcomes = self.outcomes?;
        let failed = outcomes
            .iter()
            .filter(|outcome| outcome.failure().is_some())
            .count();
        let worst = (failed > 0).then(|| self.worst(0..outcomes.len()))?;
        let (code, message) = (outcomes[worst].failure()?, self.events.list[worst].message);
        let (status, total) = (Outcome::STATUSES[outcomes[worst].rank()], outcomes.len());
        let detail = format!(
            "{failed} of {total} events are not known to be written; event {message} is {status}: {}",
            code.meaning()
        );
        let number = self
            .event(worst)
            .missing
            .map(|missing| format!("; number {missing} is missing"));
        Some(RequestError::new(
            code,
            detail + &number.unwrap_or_default(),
        ))
    }

    pub fn answer(self) -> (&'static str, Vec<u8>, Option<RequestError>) {
        let (mut body, failure) = (
            Vec::with_capacity(16 + 56 * self.events.messages as usize),
            self.failure(),
        );
        let (media_type, written) = match &failure {
            Some(error) => (
                problem::MEDIA_TYPE,
                serde_json::to_writer(&mut body, &Problem::new(error, Some(self))),
            ),
            None => (
                "application/json",
                serde_json::to_writer(&mut body, &Answer { results: self }),
            ),
        };
        written.expect("results are plain data");
        (media_type, body, failure)
    }
}

fn skipped(why: Skip, result: EventResult) -> EventResult {
    EventResult {
        status: "skipped",
        code: Some(why.as_str()),
        retryable: Some(false),
        ..result
    }
}

impl Serialize for Results<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.messages().map(|message| match message {
            Err(why) => skipped(why, EventResult::default()),
            Ok(indexes) if indexes.len() == 1 => self.event(indexes.start),
            Ok(indexes) => {
                let EventResult {
                    status,
                    code,
                    retryable,
                    ..
                } = self.event(self.worst(indexes.clone()));
                let records = Some(indexes.map(|index| self.event(index)).collect());
                EventResult {
                    status,
                    code,
                    retryable,
                    records,
                    ..EventResult::default()
                }
            }
        }))
    }
}

/// Writes the answer in one route's dialect: its media type, its body, and the failure that sets its status.
pub type Render = fn(Results) -> (&'static str, Vec<u8>, Option<RequestError>);

/// `held` is kept until a large answer has been sent, so that slow readers stay inside the memory budget.
pub fn respond(render: Render, results: Results, held: impl Send + 'static) -> Response {
    struct Budgeted<T>(Vec<u8>, T);
    impl<T> AsRef<[u8]> for Budgeted<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let (media_type, body, failure) = render(results);
    let body = if body.len() > 16 << 10 {
        bytes::Bytes::from_owner(Budgeted(body, held))
    } else {
        body.into()
    };
    let response = problem::json(media_type, body);
    match failure {
        Some(error) => problem::mark(response, error),
        None => response,
    }
}
