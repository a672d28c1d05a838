//! Settings for events that wait in an overflow topic.

use std::{num::NonZeroU32, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Assumed, Policy, Time, Topic};

pub const OVERFLOW_PREFIX: &str = "keyway.overflow.";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Overflow {
    /// Where deferred events wait; `keyway.overflow.TOPIC` when unset. It is created if it is missing.
    pub topic: Option<String>,
    /// A move is called off once its keys have waited this long, and a tenant whose events have gets 429.
    pub max_delay: Time,
}

impl Default for Overflow {
    fn default() -> Self {
        Self {
            topic: None,
            max_delay: Time::seconds(1800),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pace {
    /// The parts of the key that name a tenant, such as `"{/tenant}"`; the whole key when unset.
    pub by: Option<String>,
    /// The events a second, over all replicas, above which a tenant is deferred. Its events are never fed back more slowly.
    pub rate: NonZeroU32,
}

impl Assumed {
    /// What is assumed of a topic's overflow topic, where its settings cannot be read either.
    pub fn for_overflow(self) -> Self {
        Self {
            max_message_bytes: self.max_message_bytes,
            ..Self::default()
        }
    }
}

impl Topic {
    /// Also for a topic whose `overflow` has been removed while events wait.
    pub fn max_delay(&self) -> Duration {
        self.overflow.clone().unwrap_or_default().max_delay.0
    }

    /// The name of the overflow topic of the topic `name`, if it has one.
    pub fn overflow_topic(&self, name: &str) -> Option<String> {
        let stated = self.overflow.as_ref()?.topic.clone();
        Some(stated.unwrap_or_else(|| format!("{OVERFLOW_PREFIX}{name}")))
    }

    /// `pace` needs `overflow`. That needs `moves`, and so does `policy: balanced`.
    pub(super) fn add_implied_settings(&mut self) {
        if self.pace.is_some() {
            self.overflow.get_or_insert_default();
        }
        if self.overflow.is_some() || self.routing.policy == Policy::Balanced {
            self.moves.get_or_insert_default();
        }
    }
}
