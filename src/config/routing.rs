//! Settings that choose a key's partition.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Literal, choice::choice};

choice!(Policy: Hash, Pinned, RoundRobin, Rules, Balanced);
choice!(Hash: Murmur2, Crc32, Fnv1a, Jump);

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Routing {
    /// `round_robin` gives up order. `balanced` starts as `hash`, and moves keys to even the load; it implies `moves`.
    pub policy: Policy,
    /// `murmur2` when unset, which places keys as Kafka's Java client does.
    pub hash: Option<Hash>,
    /// The partition of a `pinned` topic.
    pub partition: Option<u32>,
    /// The first rule that matches wins.
    pub rules: Vec<Rule>,
    /// Where events that match no rule go. When unset, they are hashed over all partitions.
    pub otherwise: Option<Otherwise>,
    /// With `balanced`, keys move once the busiest partition has this many times the least that it could have; 1.1 when unset.
    pub tolerance: Option<f64>,
    /// With `balanced`, only shows which keys would move.
    pub dry_run: Option<bool>,
    /// With `balanced`, the table that the fleet has put in force.
    #[serde(skip)]
    pub slices: Option<SliceTable>,
}

/// Which partition has each slice of the hash space.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct SliceTable {
    /// The partition count at which balancing began. Slice `s` began on partition `s % base`.
    pub base: u32,
    /// By slice. Its length is a multiple of `base`.
    pub homes: Vec<u32>,
}

impl Routing {
    pub fn tolerance(&self) -> f64 {
        self.tolerance.unwrap_or(1.1)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Rule {
    /// The rule's name in dry runs and metrics; `rule-1`, `rule-2` and so on when unset.
    pub name: Option<String>,
    /// The condition. Give this or `lookup`.
    pub when: Option<Condition>,
    /// A CSV file of key and partition, relative to the configuration file.
    pub lookup: Option<PathBuf>,
    /// The partition of matching events. Give this or `partitions`.
    pub partition: Option<u32>,
    /// Matching keys are hashed over these, in the order written.
    pub partitions: Option<Vec<u32>>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Otherwise {
    Reject,
    Partition(u32),
    Partitions(Vec<u32>),
}

/// Declares a struct that has the six tests after its own fields. `flatten` would lose misspelt names.
macro_rules! with_tests {
    ($name:ident { $($fields:tt)* }) => {
        #[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
        #[serde(deny_unknown_fields, default)]
        pub struct $name {
            $($fields)*
            /// The text is exactly this.
            pub equals: Option<Literal>,
            /// The text is one of these.
            #[serde(rename = "in")]
            pub among: Option<Vec<Literal>>,
            /// The text starts with this.
            pub prefix: Option<Literal>,
            /// This regular expression matches somewhere in the text.
            pub regex: Option<String>,
            /// The text is a decimal number within these bounds.
            pub range: Option<Range>,
            /// The value is present and not null, or with `false` is not.
            pub exists: Option<bool>,
        }
    };
}

with_tests!(Test {});
with_tests!(Condition {
    /// A test of the key.
    pub key: Option<Test>,
    /// The JSON pointer of a field, tested by a setting beside this one.
    pub field: Option<String>,
    /// The name of a header, tested by a setting beside this one.
    pub header: Option<String>,
    /// The name of a CloudEvents attribute, tested by a setting beside this one.
    pub ce: Option<String>,
    /// `name`, or another of the caller's claims, tested by a setting beside this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// Every one of these conditions holds.
    pub all: Option<Vec<Condition>>,
    /// At least one of these conditions holds.
    pub any: Option<Vec<Condition>>,
    /// This condition does not hold.
    pub not: Option<Box<Condition>>,
});

impl Condition {
    pub fn test(&self) -> Test {
        let Self {
            equals,
            among,
            prefix,
            regex,
            range,
            exists,
            ..
        } = self.clone();
        Test {
            equals,
            among,
            prefix,
            regex,
            range,
            exists,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Range {
    /// The lowest number that matches.
    pub min: Option<Literal>,
    /// The highest number that matches.
    pub max: Option<Literal>,
}
