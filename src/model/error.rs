//! Every stable error code, with its kind and meaning.

use std::{fmt::Display, sync::Arc};

/// What the codes of one kind have in common is what a caller can do about them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Malformed,
    Unauthenticated,
    Forbidden,
    NotFound,
    WrongMethod,
    TooSlow,
    TooLarge,
    Unsupported,
    Invalid,
    Overloaded,
    Internal,
    Unavailable,
}

macro_rules! codes {
    ($($variant:ident $name:literal $kind:ident $meaning:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ErrorCode { $($variant,)* }

        impl ErrorCode {
            pub const ALL: &[ErrorCode] = &[$(ErrorCode::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self { $(ErrorCode::$variant => $name,)* }
            }

            pub fn kind(self) -> ErrorKind {
                match self { $(ErrorCode::$variant => ErrorKind::$kind,)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(ErrorCode::$variant => $meaning,)* }
            }
        }
    };
}

codes! {
    Malformed "malformed" Malformed "the request does not have the form that the route takes",
    EmptyBody "empty_body" Malformed "the request has no body",
    Unauthenticated "unauthenticated" Unauthenticated "credentials are missing or wrong",
    Forbidden "forbidden" Forbidden "the caller lacks the right",
    UnknownTopic "unknown_topic" NotFound "the topic is not in the configuration, or only matches a pattern and is not in Kafka",
    NotFound "not_found" NotFound "there is no such route or partition",
    MethodNotAllowed "method_not_allowed" WrongMethod "the route does not take this method",
    SlowBody "slow_body" TooSlow "the body did not arrive within `body_timeout`",
    BodyTooLarge "body_too_large" TooLarge "the body is over `limits.body`, or over the caller's rate for one second",
    TooManyEvents "too_many_events" TooLarge "the request is over `limits.events`, or over the caller's rate for one second",
    TooDeep "too_deep" TooLarge "JSON is nested deeper than `limits.depth`",
    KeyTooLarge "key_too_large" TooLarge "a key is over `limits.key`",
    EventTooLarge "event_too_large" TooLarge "an event is over the topic's `max.message.bytes`",
    UnsupportedEncoding "unsupported_encoding" Unsupported "the compression or character encoding is not supported",
    UnsupportedMediaType "unsupported_media_type" Unsupported "the route does not take this media type",
    MissingKey "missing_key" Invalid "the event has no key, and the topic needs one",
    InvalidKey "invalid_key" Invalid "a part of the key is ambiguous, an object or an array",
    KeyMismatch "key_mismatch" Invalid "the explicit key differs from the one that the template gives",
    Unroutable "unroutable" Invalid "no rule takes the event, its rule cannot be known, or it has no destination that is served",
    InvalidPartition "invalid_partition" Invalid "the caller's partition is not allowed or does not exist",
    InvalidTimestamp "invalid_timestamp" Invalid "the timestamp is unreadable or outside the topic's bounds",
    InvalidEvent "invalid_event" Invalid "the event is not valid in its format",
    UnknownTable "unknown_table" Invalid "the key columns of a changed table cannot be known",
    SchemaMismatch "schema_mismatch" Invalid "the key or value does not fit its schema",
    InvalidSchema "invalid_schema" Invalid "the schema cannot be used, or the one that the caller names is unknown or not allowed for the topic",
    MissingKeySchema "missing_key_schema" Invalid "a REST Proxy request has keys in a schema format, and names no schema for them",
    MissingValueSchema "missing_value_schema" Invalid "a REST Proxy request has values in a schema format, and names no schema for them",
    MissingId "missing_id" Invalid "the event has no id, and the topic is exactly_once",
    IdConflict "id_conflict" Invalid "the id was already used for other content under this key",
    InvalidPosition "invalid_position" Invalid "the field that the topic orders by is missing or unreadable",
    Late "late" Invalid "the event is behind its key's last written position",
    UnknownKey "unknown_key" Invalid "the key has no known position, and the event is not at `order_by.start`",
    BrokerRefused "broker_refused" Invalid "the broker refused the event for good",
    EarlierEventRefused "earlier_event_refused" Invalid "an earlier event of the same key and request was refused for good",
    RateLimited "rate_limited" Overloaded "the caller is over its rate",
    Overloaded "overloaded" Overloaded "the memory that this topic or partition may use is taken",
    WindowFull "window_full" Overloaded "`window_memory` is used up, and no id is forgotten early",
    TooManyTopics "too_many_topics" Overloaded "the pattern has reached its `max_topics`",
    Internal "internal" Internal "the gateway has a bug, and its log has the details",
    Paused "paused" Unavailable "the topic is paused",
    KeySetUnavailable "key_set_unavailable" Unavailable "the keys that JWTs are checked against cannot be fetched",
    SchemaUnavailable "schema_unavailable" Unavailable "the schema registry cannot give the schema, and none is cached",
    KafkaUnavailable "kafka_unavailable" Unavailable "Kafka cannot be reached",
    TopicUnavailable "topic_unavailable" Unavailable "Kafka lacks the topic or partition, or denies it to the gateway",
    MissingPredecessor "missing_predecessor" Unavailable "an earlier number of the same key did not come within `order_by.wait`",
    NoOwner "no_owner" Unavailable "no replica that owns the partition could be reached",
    DeadlineExceeded "deadline_exceeded" Unavailable "`request_timeout` passed",
    DeliveryInterrupted "delivery_interrupted" Unavailable "the producer failed or gave up before Kafka's answer was certain",
    EarlierEventFailed "earlier_event_failed" Unavailable "an earlier event of the same key and request is not known to be written",
        StillTrying "still_trying" Unavailable "the delivery is not written yet, and the gateway goes on trying for `keep_trying`",
    Moving "moving" Unavailable "a key is being moved, and consumers have not finished its old partition",
    FleetUnavailable "fleet_unavailable" Unavailable "the replica cannot be sure of the routing in force",
}

impl ErrorCode {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.as_str() == name)
    }

    pub fn retryable(self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::TooSlow | ErrorKind::Overloaded | ErrorKind::Unavailable
        )
    }

    /// Whether a write can be turned away with this code, and not only end in it.
    pub fn can_reject(self) -> bool {
        use ErrorCode::*;
        let outcomes = [
            BrokerRefused,
            EarlierEventRefused,
            DeadlineExceeded,
            DeliveryInterrupted,
            EarlierEventFailed,
            StillTrying,
        ];
        let of_owners = [
            IdConflict,
            Late,
            UnknownKey,
            WindowFull,
            MissingPredecessor,
            NoOwner,
        ];
        !outcomes.contains(&self)
            && !of_owners.contains(&self)
            && !matches!(self, MethodNotAllowed | Internal)
    }
}

/// Why a request is turned away before any of its events is queued.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestError {
    pub code: ErrorCode,
    pub detail: String,
    /// Seconds to wait, where more than the usual one is known to be needed.
    pub retry_after: Option<u64>,
    /// For the log, where the request had come far enough for that to be known.
    pub caller: Option<Arc<str>>,
}

impl RequestError {
    pub fn new(code: ErrorCode, detail: impl Into<String>) -> Self {
        Self {
            code,
            detail: detail.into(),
            retry_after: None,
            caller: None,
        }
    }

    /// An error whose detail is only what its code means.
    pub fn of(code: ErrorCode) -> Self {
        Self::new(code, code.meaning())
    }

    /// Says where in the request the cause is.
    pub fn within(mut self, place: impl Display) -> Self {
        self.detail = format!("{place}: {}", self.detail);
        self
    }

    pub fn at_event(self, index: u32) -> Self {
        self.within(format_args!("event {index}"))
    }
}

/// Returns early with a [`RequestError`] of the given code and formatted detail.
macro_rules! reject {
    ($code:ident, $($detail:tt)*) => {
        return Err($crate::model::RequestError::new($crate::model::ErrorCode::$code, format!($($detail)*)))
    };
}
pub(crate) use reject;

/// A caller's text for a message: shortened, quoted, and with control characters escaped.
pub fn quote(text: impl AsRef<[u8]>) -> String {
    const SHOWN: usize = 80;
    let text = text.as_ref();
    let ellipsis = if text.len() > SHOWN { "…" } else { "" };
    format!(
        "{:?}{ellipsis}",
        String::from_utf8_lossy(&text[..text.len().min(SHOWN)])
    )
}

/// The known name that `name` is probably a misspelling of.
pub fn closest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.get(..name.len().min(80))?.to_lowercase();
    let scored = known
        .into_iter()
        .map(|known| (strsim::normalized_damerau_levenshtein(&name, known), known));
    scored
        .filter(|(score, _)| *score >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}

/// What to write in place of an unknown name.
pub fn suggest(name: &str, known: &[&str]) -> String {
    match closest(name, known.iter().copied()) {
        Some(close) => format!("did you mean `{close}`?"),
        None => format!("expected one of `{}`", known.join("`, `")),
    }
}
