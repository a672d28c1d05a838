//! Settings of the fleet, and of moving a topic's keys live.

use std::{borrow::Cow, fmt, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

use super::{Time, none_or::NoneOr};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Fleet {
    /// A compacted topic of one partition, which is created if it is missing. Deployments may share it.
    pub topic: String,
    /// How long a replica may serve topics with `moves` without reaching that topic. A move waits this long for a replica that has crashed.
    pub lease: Time,
    /// Set where the file says nothing of a fleet, so that other deployments are likely to use the same topic.
    #[serde(skip)]
    pub is_implied: bool,
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            topic: "keyway.fleet".into(),
            lease: Time::seconds(30),
            is_implied: false,
        }
    }
}

impl Fleet {
    pub fn implied() -> Self {
        Self {
            is_implied: true,
            ..Self::default()
        }
    }

    /// Reads `none`, or the settings.
    pub(super) fn unless_none<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Self>, D::Error> {
        deserializer.deserialize_any(NoneOr {
            expected: "`topic` or `lease`",
            if_empty: Some(Self::implied()),
        })
    }

    pub(super) fn schema_with_none(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"oneOf": [{"enum": ["none"]}, generator.subschema_for::<Self>()]})
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Moves {
    /// Groups to wait for even if Keyway does not find them. It is required, if only as `[]`, where Kafka may hide groups from the gateway's user.
    pub groups: Option<Vec<Group>>,
    /// Groups not to wait for, besides `console-consumer-*` and Keyway's own. A `*` stands for any text.
    pub ignore: Vec<String>,
    /// How long moving keys are kept back while the groups finish their old partition. Above `request_timeout`, their requests get 503.
    pub hold: Time,
    /// Accepts that on a compacted topic, a moved key's old value stays in its old partition.
    pub allow_compacted: bool,
}

impl Default for Moves {
    fn default() -> Self {
        Self {
            groups: None,
            ignore: Vec::new(),
            hold: Time::seconds(7),
            allow_compacted: false,
        }
    }
}

impl Moves {
    /// A change by pause holds too, on a topic that may have no `moves`.
    pub fn hold_of(moves: Option<&Self>) -> Duration {
        moves.map_or_else(|| Self::default().hold.0, |moves| moves.hold.0)
    }

    pub fn group_names(&self) -> impl Iterator<Item = &str> {
        self.groups
            .iter()
            .flatten()
            .map(|group| group.0.name.as_str())
    }

    pub fn reset_of(&self, name: &str) -> Option<Reset> {
        self.groups
            .iter()
            .flatten()
            .find(|group| group.0.name == name)?
            .0
            .reset
    }
}

/// A group's name alone, or with its settings.
#[derive(Clone, Debug)]
pub struct Group(GroupSettings);

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct GroupSettings {
    /// The group's id.
    name: String,
    /// Its `auto.offset.reset`. With `earliest`, a move need not wait for it to take up a new partition. Unset, that is assumed of Kafka Streams alone.
    #[serde(default)]
    reset: Option<Reset>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reset {
    Earliest,
    Latest,
}

impl<'de> Deserialize<'de> for Group {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(GroupVisitor).map(Self)
    }
}

struct GroupVisitor;

impl<'de> de::Visitor<'de> for GroupVisitor {
    type Value = GroupSettings;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a group's name, or `{name: ..., reset: earliest}`")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<GroupSettings, E> {
        Ok(GroupSettings {
            name: name.to_owned(),
            reset: None,
        })
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<GroupSettings, A::Error> {
        GroupSettings::deserialize(de::value::MapAccessDeserializer::new(map))
    }
}

impl JsonSchema for Group {
    fn schema_name() -> Cow<'static, str> {
        "Group".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<GroupSettings>()]})
    }
}
