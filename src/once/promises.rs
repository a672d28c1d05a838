//! The settings of Once and Sequence, and what they rule out.

use std::time::Duration;

use crate::{
    config::{
        self, At, Config, ConfigErrors, Delivery, Keyless, OrderBy, Policy, Time, UnknownKey,
    },
    kafka::TopicLimits,
};

const DEFAULT_WINDOW: Time = Time::seconds(600);
const DEFAULT_MEMORY: usize = 128 << 20;
/// Kafka drops an empty group's offsets after a week, and they say where the window begins.
const MAX_WINDOW: Duration = Duration::from_secs(3 * 86_400);
const MIN_SECRET: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Promises {
    pub delivery: Delivery,
    pub order: Option<OrderBy>,
    pub window: Time,
    pub memory: usize,
    /// Read by the decoder; here so that changing it needs a pause.
    id: Option<String>,
}

impl Promises {
    pub fn of(topic: &config::Topic) -> Option<Self> {
        topic.needs_owner().then(|| Self {
            delivery: topic.delivery,
            order: topic.order_by.clone(),
            window: topic.window.unwrap_or(DEFAULT_WINDOW),
            memory: topic.window_memory.map_or(DEFAULT_MEMORY, |size| size.0),
            id: topic.id.clone(),
        })
    }

    /// By how many milliseconds the topic keeps records for longer than the window.
    pub fn fit(&self, limits: &TopicLimits) -> Result<i64, String> {
        let ((keeps_ms, setting), window_ms) = (limits.keeps_ms, self.window.0.as_millis() as i64);
        let way_out = if setting == "retention.bytes" {
            "-1".into()
        } else {
            format!("at least {window_ms}")
        };
        let erasable = || {
            format!(
                "Kafka could erase records within the window of {}; set the topic's {setting} to {way_out}",
                String::from(self.window)
            )
        };
        Some(keeps_ms - window_ms)
            .filter(|spare| *spare >= 0)
            .ok_or_else(erasable)
    }
}

pub fn validate(config: &Config, errors: &mut ConfigErrors) {
    config
        .topics
        .iter()
        .for_each(|(name, topic)| validate_topic(topic, config, &At::topic(name), errors));
    let Some(peers) = &config.peers else { return };
    let at = At::top("peers");
    if peers.secret.expose().len() < MIN_SECRET {
        errors.add(
            &at.to("secret"),
            format!("must have at least {MIN_SECRET} characters"),
        );
    }
    match &peers.advertise {
        None if peers.listen.ip().is_unspecified() || peers.listen.port() == 0 => {
            errors.add(
                &at.to("advertise"),
                format!("required, since no replica can reach {}", peers.listen),
            );
        }
        Some(address)
            if !address
                .parse::<http::uri::Authority>()
                .is_ok_and(|address| address.port().is_some()) =>
        {
            errors.add(&at.to("advertise"), "expected `host:port`");
        }
        _ => {}
    }
}

fn validate_topic(topic: &config::Topic, config: &Config, at: &At, errors: &mut ConfigErrors) {
    let is_readable = !["delivery", "order_by"]
        .iter()
        .any(|setting| errors.is_incomplete(&at.to(setting)));
    let (has_owner, order) = (topic.needs_owner(), topic.order_by.as_ref());
    let needs_owner = "has no effect without `delivery: exactly_once` or `order_by`";
    let one_partition = "lets a key reach two partitions, where `exactly_once` and `order_by` would not know it; remove one of them";
    let one_topic = "writes to another topic, which `exactly_once` and `order_by` do not cover; remove one of them";
    let side_is_owned = topic.side_topics().find(|(_, side)| {
        config
            .topics
            .get(*side)
            .is_some_and(config::Topic::needs_owner)
    });
    let window = topic.window.unwrap_or(DEFAULT_WINDOW).0;
    for (setting, is_faulty, message) in [
        (
            "id",
            topic.id.is_some() && topic.delivery != Delivery::ExactlyOnce && is_readable,
            "has no effect without `delivery: exactly_once`",
        ),
        (
            "window",
            topic.window.is_some() && !has_owner && is_readable,
            needs_owner,
        ),
        (
            "window_memory",
            topic.window_memory.is_some() && !has_owner && is_readable,
            needs_owner,
        ),
        (
            "window",
            !(Duration::from_secs(1)..=MAX_WINDOW).contains(&window),
            "must be between 1s and 3 days",
        ),
        (
            "routing",
            has_owner && topic.routing.policy == Policy::RoundRobin,
            one_partition,
        ),
        (
            "keyless",
            has_owner && topic.keyless == Keyless::RoundRobin,
            one_partition,
        ),
        (
            "allow_partition",
            has_owner && topic.allow_partition,
            one_partition,
        ),
        (
            "allow_split_keys",
            has_owner && topic.allow_split_keys,
            one_partition,
        ),
        (
            "on_invalid",
            has_owner && topic.dead_letter_topic().is_some(),
            one_topic,
        ),
        (
            "cdc",
            has_owner && topic.schema_change_topic().is_some(),
            one_topic,
        ),
        (
            side_is_owned.map_or("", |(setting, _)| setting),
            side_is_owned.is_some(),
            "names a topic with `exactly_once` or `order_by`, which only its owners may write to",
        ),
        (
            "cdc",
            order.is_some() && topic.cdc.as_ref().is_some_and(|cdc| cdc.tombstones),
            "`tombstones` have no field for `order_by`; remove one of them",
        ),
        (
            "order_by",
            order.is_some_and(|order| order.wait.0 >= config.request_timeout.0),
            "`wait` must be below `request_timeout`; lower the first or raise the second",
        ),
        (
            "order_by",
            order.is_some_and(|order| {
                order.first().is_none() && order.unknown_key == UnknownKey::Reject
            }),
            "with `unknown_key: reject` and no `start`, no key could ever begin",
        ),
    ] {
        if is_faulty {
            errors.add(&at.to(setting), message);
        }
    }
}
