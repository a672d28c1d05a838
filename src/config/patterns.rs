//! Settings for topics that are not listed one by one, and which entry a topic's name belongs to.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Config, Literal, Time, Topic};
use crate::text::matches_pattern;

const DEFAULT_MAX_TOPICS: usize = 1000;
const DEFAULT_STOP_WHEN_IDLE: Time = Time::seconds(600);

/// Topics in which Kafka, schema registries, Kafka Connect, Kafka Streams and other fleets keep their own state.
const RESERVED: [&str; 10] = [
    "_*",
    "keyway.fleet",
    "keyway.fleet.*",
    "keyway.overflow.*",
    "*-changelog",
    "*-repartition",
    "kafkasql-*",
    "*connect-configs",
    "*connect-offsets",
    "*connect-status",
];

pub fn has_reserved_name(topic: &str) -> bool {
    RESERVED
        .iter()
        .any(|pattern| matches_pattern(pattern, topic))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Partitions {
    Count(u32),
    Follow,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Create {
    /// The replication factor; the brokers' default when unset.
    pub replicas: Option<u32>,
    /// The topic's configuration in Kafka, such as `retention.ms`.
    pub config: BTreeMap<String, Literal>,
}

pub fn is_pattern(name: &str) -> bool {
    name.contains('*')
}

pub fn is_legal_in_topic_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

pub fn is_legal_topic_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= 249
        && name.chars().all(is_legal_in_topic_name)
}

impl Topic {
    /// The count that keys are spread over, unless it is unset or Kafka has yet to say it.
    pub fn partition_count(&self) -> Option<u32> {
        match self.partitions? {
            Partitions::Count(count) => Some(count),
            Partitions::Follow => None,
        }
    }

    pub fn follows_kafka(&self) -> bool {
        self.partitions == Some(Partitions::Follow)
    }

    pub fn is_entrance(&self) -> bool {
        self.destination.is_some()
    }

    /// Whether the entry with this name needs an answer from outside before it can serve a topic.
    pub fn starts_on_demand(&self, entry: &str) -> bool {
        is_pattern(entry)
            || self.follows_kafka()
            || self.create.is_some()
            || self.schema.key.is_some()
    }

    pub fn topic_limit(&self) -> usize {
        self.max_topics.unwrap_or(DEFAULT_MAX_TOPICS)
    }

    pub fn idle_limit(&self) -> Time {
        self.stop_when_idle.unwrap_or(DEFAULT_STOP_WHEN_IDLE)
    }
}

impl Config {
    /// The name of the entry that serves `topic`, which may be any text that a caller has sent.
    pub fn entry_name(&self, topic: &str) -> Option<&str> {
        if !is_legal_topic_name(topic) {
            return None;
        }
        if let Some((name, _)) = self.topics.get_key_value(topic) {
            return Some(name);
        }
        let pattern = self
            .patterns
            .iter()
            .find(|pattern| matches_pattern(pattern, topic))?;
        (!self.is_reserved(topic)).then_some(pattern)
    }

    /// Why no topic can reach this pattern. One pattern covers another if it matches the other's very text.
    pub(super) fn why_unreachable(&self, pattern: &str) -> Option<String> {
        let covers = |other: &str| matches_pattern(other, pattern);
        if let Some(reserved) = RESERVED.into_iter().find(|reserved| covers(reserved)) {
            return Some(format!(
                "no pattern reaches `{reserved}`; list such topics by name"
            ));
        }
        let mut earlier = self.patterns.iter().take_while(|other| *other != pattern);
        let first = earlier.find(|other| covers(other))?;
        Some(format!(
            "`{first}` comes first and takes all its topics; remove it to keep their keys where they are, or put it first (in the chart, with `patternOrder`)"
        ))
    }

    /// A stray event could break such a topic, so no pattern reaches it.
    fn is_reserved(&self, topic: &str) -> bool {
        let mut side_topics = self.topics.values().flat_map(Topic::side_topics);
        has_reserved_name(topic)
            || self
                .fleet
                .as_ref()
                .is_some_and(|fleet| fleet.topic == topic)
            || side_topics.any(|(_, side)| side == topic)
            || self.topics.values().any(|entry| {
                entry
                    .overflow
                    .as_ref()
                    .is_some_and(|overflow| overflow.topic.as_deref() == Some(topic))
            })
    }
}

impl Serialize for Partitions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => serializer.serialize_u32(*count),
            Self::Follow => serializer.serialize_str("follow"),
        }
    }
}

impl<'de> Deserialize<'de> for Partitions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PartitionsVisitor)
    }
}

struct PartitionsVisitor;

const EXPECTED_PARTITIONS: &str = "a whole number from 0 to 4294967295, or `follow`";

impl de::Visitor<'_> for PartitionsVisitor {
    type Value = Partitions;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(EXPECTED_PARTITIONS)
    }

    fn visit_u64<E: de::Error>(self, count: u64) -> Result<Partitions, E> {
        self.visit_str(&count.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Partitions, E> {
        match text.parse() {
            Ok(count) => Ok(Partitions::Count(count)),
            Err(_) if text == "follow" => Ok(Partitions::Follow),
            Err(_) => Err(E::custom(format!("expected {EXPECTED_PARTITIONS}"))),
        }
    }
}

impl JsonSchema for Partitions {
    fn schema_name() -> Cow<'static, str> {
        "Partitions".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["follow"]}]})
    }
}
