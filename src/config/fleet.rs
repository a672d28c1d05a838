//! Settings of the fleet, and of moving a topic's keys live.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Time;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Fleet {
    /// A compacted topic of one partition, which is created if it is missing. Each deployment needs its own.
    pub topic: String,
    /// How long a replica may serve topics with `moves` without reaching that topic. A move waits this long for a replica that has crashed.
    pub lease: Time,
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            topic: "keyway.fleet".into(),
            lease: Time::seconds(30),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Moves {
    /// The consumer groups whose order must hold. `[]` says that there are none.
    pub groups: Vec<String>,
    /// How long moving keys are kept back while the groups finish their old partition. Above `request_timeout`, their requests get 503.
    #[serde(default = "default_hold")]
    pub hold: Time,
    /// Accepts that on a compacted topic, a moved key's old value stays in its old partition.
    #[serde(default)]
    pub allow_compacted: bool,
}

fn default_hold() -> Time {
    Time::seconds(7)
}
