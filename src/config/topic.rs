//! Settings of one topic.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Cdc, Create, Ddl, Literal, Moves, Overflow, Pace, Partitions, Routing, Size, Time,
    TopicSchemas, choice::choice,
};

choice!(KeyEncoding: Text, Json, Int, Long, Uuid);
choice!(Keyless: Reject, RoundRobin);
choice!(Format: Plain, Canal, Debezium, Maxwell);
choice!(Delivery: Ordered, ExactlyOnce);
choice!(OnIdConflict: Reject, KeepFirst);
choice!(Late: Reject, Write);
choice!(UnknownKey: Accept, Reject);
choice!(TimeUnit: Ms, S, Us, Ns);

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Topic {
    /// The count that keys are spread over, whatever Kafka has. Required wherever keys are hashed. `follow` takes Kafka's count.
    pub partitions: Option<Partitions>,
    /// The key template, such as `"{/order_id}"`.
    pub key: Option<String>,
    /// In place of `key`, for plain text: a regular expression whose first group is the key.
    pub key_regex: Option<String>,
    /// `text` when unset. `json` keeps a string's quotes, as the REST proxies do. `int`, `long` and `uuid` match Java's serializers.
    pub key_encoding: Option<KeyEncoding>,
    /// What becomes of an event without a key. `round_robin` writes it with a null key and no order.
    pub keyless: Keyless,
    /// How a key's partition is chosen.
    pub routing: Routing,
    /// Lets a caller name the partition. Gives up one partition a key.
    pub allow_partition: bool,
    /// Lets rules test what is no part of the key. Gives up one partition a key.
    pub allow_split_keys: bool,
    /// Carries out a change of `partitions` or `routing` by itself, with no pause and in order. Needs `fleet`.
    pub moves: Option<Moves>,
    /// Lets keys move behind any lag: their events wait in an overflow topic, and are answered 200. Implies `moves`.
    pub overflow: Option<Overflow>,
    /// Defers a tenant that floods the topic, so that it delays nobody else. Implies `overflow`.
    pub pace: Option<Pace>,
    /// Answers 503 to writes. Without `moves`, a reload changes routing only while the topic is paused and drained.
    pub paused: bool,
    /// Start, reload and `check` fail unless the routing has this fingerprint. Its long form also guards `delivery`, `id`, `order_by` and `window`.
    pub fingerprint: Option<Literal>,
    /// How a body on the events route is cut into events. A JSON pointer such as `/data` names the list inside an object.
    pub split: Split,
    /// The change format of the topic's messages, if any.
    pub format: Format,
    /// How change messages are keyed. Needs a change `format`.
    pub cdc: Option<Cdc>,
    /// What becomes of an event that cannot be keyed or routed. A dead-letter topic gives up No gap.
    pub on_invalid: OnInvalid,
    /// HTTP headers that are copied into each record, named as written here.
    pub copy_headers: Vec<String>,
    /// Adds the header `keyway-caller` to each record, with the caller's name. Needs `auth`.
    pub caller_header: bool,
    /// Takes each record's timestamp from the event.
    pub timestamp: Option<Timestamp>,
    /// `exactly_once` writes an event once however often its id is sent.
    pub delivery: Delivery,
    /// The template of an event's id, such as `"{/event_id}"`. Needs `delivery: exactly_once`.
    pub id: Option<String>,
    /// What becomes of an event whose id was written with other content. `keep_first` answers it as a duplicate.
    pub on_id_conflict: OnIdConflict,
    /// Writes each key's events in the order of a field.
    pub order_by: Option<OrderBy>,
    /// How long ids and positions are remembered; `10m` when unset.
    pub window: Option<Time>,
    /// The most that they may take on one replica, on top of `limits.memory`; `128MiB` when unset.
    pub window_memory: Option<Size>,
    /// The topic's limits where Kafka does not let the gateway read them.
    pub assume: Assumed,
    /// Checks the JSON that callers send against registered schemas, and stores it in their format. Needs `schema_registry`.
    pub schema: TopicSchemas,
    /// Creates a topic that Kafka lacks, at its first event. Without it, a pattern answers 404 for such a topic.
    pub create: Option<Create>,
    /// For a pattern, the most topics that run on one replica, and the most that `create` lets Kafka have; 1000 when unset.
    pub max_topics: Option<usize>,
    /// For a pattern, how long a topic runs on without a request; `10m` when unset.
    pub stop_when_idle: Option<Time>,
    /// For a pattern, gives each topic its own metric series. Otherwise they share those that are labelled with the pattern.
    pub series_by_topic: bool,
    /// Makes this entry an entrance: the template of the topic that each event goes to, such as `"cdc.{cdc:table}"`.
    pub destination: Option<String>,
    /// For an entrance, puts `_` for each character that a topic's name cannot have, as Debezium does. Names that differ only in those share a topic.
    pub replace_illegal_characters: bool,
}

impl Topic {
    /// Whether the topic makes a promise that needs one writer a partition.
    pub fn needs_owner(&self) -> bool {
        self.delivery == Delivery::ExactlyOnce || self.order_by.is_some()
    }

    /// Topics that take some of this one's events, each with the setting that names it.
    pub fn side_topics(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let named = [
            ("on_invalid", self.dead_letter_topic()),
            ("cdc", self.schema_change_topic()),
        ];
        named
            .into_iter()
            .filter_map(|(setting, topic)| Some((setting, topic?)))
    }

    pub fn dead_letter_topic(&self) -> Option<&str> {
        match &self.on_invalid {
            OnInvalid::DeadLetter(topic) => Some(topic),
            OnInvalid::Reject => None,
        }
    }

    pub fn schema_change_topic(&self) -> Option<&str> {
        match self.cdc.as_ref()?.ddl.as_ref()? {
            Ddl::Topic(topic) => Some(topic),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(try_from = "String", rename_all = "snake_case")]
pub enum Split {
    #[default]
    Auto,
    None,
    Lines,
    /// The JSON pointer of the list.
    #[serde(untagged)]
    List(String),
}

impl TryFrom<String> for Split {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            "lines" => Ok(Self::Lines),
            _ if text.starts_with('/') => Ok(Self::List(text)),
            _ => Err("expected `auto`, `none`, `lines`, or a JSON pointer such as `/data`".into()),
        }
    }
}

impl JsonSchema for Split {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Split".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [{"enum": ["auto", "none", "lines"]}, {"type": "string", "pattern": "^/"}]})
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnInvalid {
    #[default]
    Reject,
    DeadLetter(String),
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Timestamp {
    /// The JSON pointer of an RFC 3339 time, or of a number since the epoch.
    pub field: String,
    /// The unit of a number.
    #[serde(default)]
    pub unit: TimeUnit,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OrderBy {
    /// The JSON pointer of a number or an RFC 3339 time.
    pub field: String,
    /// Whether the field counts each key's events without holes. If not, events are held for `wait` and sorted.
    #[serde(default)]
    pub contiguous: bool,
    /// A new key's first value, which goes at once; 1 when unset and `contiguous`.
    pub start: Option<i64>,
    /// How long an event is held, with its request open. It must be below `request_timeout`.
    #[serde(default = "default_wait")]
    pub wait: Time,
    /// What becomes of an event behind its key's last position. `write` marks it with a header.
    #[serde(default)]
    pub late: Late,
    /// What becomes, after `wait`, of a key that is new or has left the window and is not at `start`.
    pub unknown_key: UnknownKey,
}

fn default_wait() -> Time {
    Time::seconds(2)
}

impl OrderBy {
    pub fn first(&self) -> Option<i64> {
        self.start.or(self.contiguous.then_some(1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Assumed {
    /// The topic's `max.message.bytes`.
    pub max_message_bytes: Size,
    /// Whether the topic is compacted, and so refuses null keys.
    pub compacted: bool,
    /// How far a timestamp may lie in the past.
    pub timestamp_before: Option<Time>,
    /// How far a timestamp may lie in the future.
    pub timestamp_after: Option<Time>,
    /// The topic's `retention.ms`, which must cover `window`.
    pub retention: Option<Time>,
}

impl Default for Assumed {
    fn default() -> Self {
        Self {
            max_message_bytes: Size(1_048_588),
            compacted: false,
            timestamp_before: None,
            timestamp_after: None,
            retention: None,
        }
    }
}
