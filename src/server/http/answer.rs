//! One result for each event, in the order sent.

use std::{borrow::Cow, ops::Range};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use serde::{Serialize, Serializer};
use serde_json::json;
use utoipa::ToSchema;

use super::problem::{self, Problem};
use crate::{
    model::{ErrorCode, Event, Outcome, RequestError, Skip, Target, UNKNOWN_OFFSET},
    write::{Part, Published},
};

/// About what one result takes.
pub const RESULT_BYTES: usize = 64;
const UNBUDGETED_BYTES: usize = 16 << 10;

/// Every event is in Kafka, was skipped by a setting, or was only routed in a dry run.
#[derive(Serialize, ToSchema)]
pub struct Answer<'a> {
    /// One result for each event, in the order sent. It is empty in the answer to `Prefer: return=minimal`.
    #[schema(value_type = Vec<EventResult>)]
    #[serde(serialize_with = "list_or_empty")]
    results: Option<Results<'a>>,
    /// Only in the answer to `Prefer: return=minimal`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    counts: Option<Counts>,
}

fn list_or_empty<S: Serializer>(
    results: &Option<Results>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match results {
        Some(results) => results.serialize(serializer),
        None => [(); 0].serialize(serializer),
    }
}

/// How many of a request's events fared in each way.
#[derive(Default, Serialize, ToSchema)]
pub struct Counts {
    /// The events that are in Kafka, duplicates included.
    written: i64,
    /// Of those, the events whose id had been written before.
    duplicates: i64,
    /// The events that a setting skipped or sent to the dead-letter topic.
    skipped: i64,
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
    /// `true` where the event waits in the overflow topic. It will be copied to this partition, and has no offset yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub deferred: Option<bool>,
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
    #[schema(value_type = Option<String>, nullable = false)]
    pub key: Option<Cow<'a, str>>,
    /// In a dry run, the bytes of a key that is not stored as text.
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

/// A request's events and what became of them.
#[derive(Clone, Copy)]
pub struct Results<'a>(pub &'a Published);

/// What one message of a request gave.
pub enum Message {
    /// The indexes of its events. A change message can have several.
    Events(Range<usize>),
    Skipped(Skip),
}

impl<'a> Results<'a> {
    /// The request's event with this index, and the part that it belongs to.
    pub fn located(self, index: usize) -> (&'a Part, &'a Event) {
        let (part, index) = self.0.locate(index);
        (part, &part.events.list[index])
    }

    /// `None` in a dry run.
    pub fn outcome(self, index: usize) -> Option<Outcome> {
        let (part, index) = self.0.locate(index);
        part.outcomes.as_ref().map(|outcomes| outcomes[index])
    }

    pub fn message_count(self) -> usize {
        self.0.parts[0].events.messages as usize
    }

    pub fn messages(self) -> impl Iterator<Item = Message> + 'a {
        let mut skipped: Vec<_> = self
            .0
            .parts
            .iter()
            .flat_map(|part| &part.events.skipped)
            .collect();
        skipped.sort_by_key(|(message, _)| *message);
        let total = self.0.event_count();
        let mut next = 0;
        (0..self.message_count() as u32).map(move |message| {
            let start = next;
            while next < total && self.located(next).1.message == message {
                next += 1;
            }
            if start < next {
                return Message::Events(start..next);
            }
            // A message that a stream has rejected is in neither list, and its route reports it.
            let place = skipped.binary_search_by_key(&message, |(message, _)| *message);
            Message::Skipped(place.map_or(Skip::NoRows, |place| skipped[place].1))
        })
    }

    /// Of these events, the first that fared worst. A failure that a retry can mend ranks above a final one.
    pub fn worst(self, indexes: Range<usize>) -> usize {
        let badness = |outcome: Outcome| {
            (
                outcome.rank(),
                outcome.failure().is_some_and(ErrorCode::retryable),
            )
        };
        let first = indexes.start;
        indexes
            .rev()
            .max_by_key(|&index| self.outcome(index).map(badness))
            .unwrap_or(first)
    }

    pub fn event(self, index: usize) -> EventResult<'a> {
        let (part, event) = self.located(index);
        let is_elsewhere = event.target != Target::Own || self.0.parts.len() > 1;
        let topic = is_elsewhere.then(|| part.served.targets.get(event.target).name());
        let mut result = EventResult {
            partition: Some(event.final_partition()),
            topic,
            ..EventResult::default()
        };
        match self.outcome(index) {
            None => {
                Self::describe_route(part, event, &mut result);
                result.deferred = event.queue.map(|_| true);
            }
            Some(Outcome::Written { offset, duplicate }) => {
                result.status = "written";
                result.offset =
                    (offset != UNKNOWN_OFFSET && event.queue.is_none()).then_some(offset);
                result.deferred = event.queue.map(|_| true);
                result.duplicate = duplicate.then_some(true);
            }
            Some(failed) => {
                result.status = Outcome::STATUSES[failed.rank()];
                result.code = failed.failure().map(ErrorCode::as_str);
                result.retryable = failed.failure().map(ErrorCode::retryable);
                if let Outcome::Early { missing } = failed {
                    result.missing = Some(missing);
                }
                return result;
            }
        }
        if event.target == Target::DeadLetter {
            skipped(Skip::DeadLettered, result)
        } else {
            result
        }
    }

    fn describe_route(part: &'a Part, event: &Event, result: &mut EventResult<'a>) {
        let router = &part.served.pipeline.router;
        result.status = "routed";
        if let Some(key) = part.events.key(event) {
            let decoded = router
                .keying
                .text_of_binary(key)
                .and_then(|text| String::from_utf8(text).ok());
            let text = str::from_utf8(key).ok().filter(|_| decoded.is_none());
            result.key_base64 = text.is_none().then(|| STANDARD.encode(key));
            result.key = decoded.map(Cow::Owned).or(text.map(Cow::Borrowed));
        }
        if event.target == Target::Own {
            result.rule = Some(router.rule_name(event.via));
        }
    }

    /// Only for a request in which nothing has failed.
    fn counts(self) -> Counts {
        let mut counts = Counts::default();
        for message in self.messages() {
            let Message::Events(indexes) = message else {
                counts.skipped += 1;
                continue;
            };
            let result = self.event(self.worst(indexes));
            if result.status == "written" {
                counts.written += 1;
                counts.duplicates += i64::from(result.duplicate.is_some());
            } else {
                counts.skipped += 1;
            }
        }
        counts
    }

    /// What the request as a whole is answered with, unless that is 200.
    pub fn failure(self) -> Option<RequestError> {
        let total = self.0.event_count();
        let failed = self
            .0
            .outcomes()
            .filter(|outcome| outcome.failure().is_some())
            .count();
        if failed == 0 {
            return None;
        }
        let worst = self.worst(0..total);
        let outcome = self.outcome(worst)?;
        let code = outcome.failure()?;
        let message = self.located(worst).1.message;
        let status = Outcome::STATUSES[outcome.rank()];
        let mut detail = format!(
            "{failed} of {total} events are not known to be written; event {message} is {status}: {}",
            code.meaning()
        );
        if let Outcome::Early { missing } = outcome {
            detail += &format!("; number {missing} is missing");
        }
        if let Some(hint) = &self.0.hint {
            detail += &format!("; {hint}");
        }
        Some(RequestError::new(code, detail))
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
            Message::Skipped(why) => skipped(why, EventResult::default()),
            Message::Events(indexes) if indexes.len() == 1 => self.event(indexes.start),
            Message::Events(indexes) => {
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

/// The answer of the `/v1` routes.
pub fn native(published: Published) -> Response {
    if let Some(challenge) = &published.challenge {
        return Json(json!({"challenge": challenge})).into_response();
    }
    if let Some(body) = all_written(&published) {
        return respond("application/json", body, None, published);
    }
    let results = Results(&published);
    let failure = results.failure();
    let mut body = Vec::with_capacity(RESULT_BYTES * (1 + results.message_count()));
    let written = match &failure {
        Some(error) => serde_json::to_writer(&mut body, &Problem::new(error, Some(results))),
        None => serde_json::to_writer(
            &mut body,
            &Answer {
                results: Some(results),
                counts: None,
            },
        ),
    };
    written.expect("results are plain data");
    let media_type = if failure.is_some() {
        problem::MEDIA_TYPE
    } else {
        "application/json"
    };
    respond(media_type, body, failure, published)
}

/// The usual answer, in which each message is one new record of the topic. It has the bytes that serde would give,
/// and saves a twentieth of the gateway's CPU.
fn all_written(published: &Published) -> Option<Vec<u8>> {
    let [part] = &published.parts[..] else {
        return None;
    };
    let events = &part.events;
    let outcomes = part.outcomes.as_ref()?;
    if outcomes.len() != events.messages as usize {
        return None;
    }
    let mut digits = itoa::Buffer::new();
    let mut body = Vec::with_capacity(RESULT_BYTES * (1 + outcomes.len()));
    body.extend_from_slice(br#"{"results":["#);
    for (index, outcome) in (0..).zip(outcomes) {
        let event = events.get(index);
        let Outcome::Written {
            offset,
            duplicate: false,
        } = *outcome
        else {
            return None;
        };
        if offset == UNKNOWN_OFFSET
            || event.target != Target::Own
            || event.message != index
            || event.queue.is_some()
        {
            return None;
        }
        if index > 0 {
            body.push(b',');
        }
        body.extend_from_slice(br#"{"status":"written","partition":"#);
        body.extend_from_slice(digits.format(event.partition).as_bytes());
        body.extend_from_slice(br#","offset":"#);
        body.extend_from_slice(digits.format(offset).as_bytes());
        body.push(b'}');
    }
    body.extend_from_slice(b"]}");
    Some(body)
}

/// The answer to `Prefer: return=minimal`. A caller needs each result after a failure, and asks for them in a dry run.
pub fn minimal(published: Published) -> Response {
    let results = Results(&published);
    if published.outcomes().next().is_none() || results.failure().is_some() {
        return native(published);
    }
    let answer = Answer {
        results: None,
        counts: Some(results.counts()),
    };
    ([("preference-applied", "return=minimal")], Json(answer)).into_response()
}

/// A large answer holds its request's memory until it has been sent, so that slow readers stay inside the budget.
pub fn respond(
    media_type: &'static str,
    body: Vec<u8>,
    failure: Option<RequestError>,
    published: Published,
) -> Response {
    let failure = failure.map(|error| RequestError {
        caller: published.caller,
        ..error
    });
    let body = if body.len() > UNBUDGETED_BYTES {
        Bytes::from_owner(BudgetedBody {
            body,
            _holds_memory: published.parts,
        })
    } else {
        body.into()
    };
    let response = problem::json(media_type, body);
    match failure {
        Some(error) => problem::mark(response, error),
        None => response,
    }
}

struct BudgetedBody {
    body: Vec<u8>,
    _holds_memory: Vec<Part>,
}

impl AsRef<[u8]> for BudgetedBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}
