//! The settings of `exactly_once` and `order_by`, the names that they use in Kafka, and what they rule out.

use std::time::Duration;

use crate::{
    config::{
        self, At, Config, ConfigErrors, Delivery, Keyless, OnIdConflict, OrderBy, Policy, Time,
        UnknownKey,
    },
    kafka::TopicLimits,
    producer::core::{FilterSettings, ID_BYTES},
    routing::Fingerprint,
};

const DEFAULT_WINDOW: Time = Time::seconds(600);
const DEFAULT_MEMORY: usize = 128 << 20;
/// Kafka drops an empty group's offsets after a week, and they say where the window begins.
const MAX_WINDOW: Duration = Duration::from_secs(3 * 86_400);
const MIN_SECRET: usize = 16;

pub fn group_name(owner_group: Option<&str>, topic: &str) -> String {
    owner_group.map_or_else(|| format!("keyway.{topic}"), str::to_owned)
}

/// It belongs to the partition and not to a replica, so that each owner's epoch supersedes the last one's.
pub fn transactional_id(topic: &str, partition: u32) -> String {
    format!("keyway.{topic}.{partition}")
}

/// Covers `delivery`, `id`, `order_by` and `window`. Changing any of them can reorder a key or write it twice.
pub fn delivery_fingerprint(topic: &config::Topic) -> String {
    let mut print = Fingerprint::default();
    for (label, value) in OwnerSettings::of(topic)
        .iter()
        .flat_map(OwnerSettings::describe)
    {
        print.add(label, value);
    }
    format!("{:.8}", print.finish())
}

#[derive(Clone, Debug)]
pub struct OwnerSettings {
    pub delivery: Delivery,
    pub order_by: Option<OrderBy>,
    pub window: Time,
    pub window_memory: usize,
    on_id_conflict: OnIdConflict,
    id_template: Option<String>,
}

impl OwnerSettings {
    pub fn of(topic: &config::Topic) -> Option<Self> {
        topic.needs_owner().then(|| Self {
            delivery: topic.delivery,
            order_by: topic.order_by.clone(),
            window: topic.window.unwrap_or(DEFAULT_WINDOW),
            window_memory: topic.window_memory.map_or(DEFAULT_MEMORY, |size| size.0),
            on_id_conflict: topic.on_id_conflict,
            id_template: topic.id.clone(),
        })
    }

    /// Whether a running topic can go from one to the other. Only `window_memory` and `on_id_conflict` may differ.
    pub fn is_compatible(&self, other: &Self) -> bool {
        self.delivery == other.delivery
            && self.order_by == other.order_by
            && self.window == other.window
            && self.id_template == other.id_template
    }

    /// What `is_compatible` compares, as text. Fingerprints hold it, so it must not change.
    fn describe(&self) -> Vec<(&'static str, String)> {
        let mut items = vec![
            ("delivery", config::word(self.delivery)),
            ("window", self.window.0.as_millis().to_string()),
        ];
        items.extend(self.id_template.clone().map(|template| ("id", template)));
        if let Some(order_by) = &self.order_by {
            items.push(("order_by", order_by.field.clone()));
            items.push(("contiguous", order_by.contiguous.to_string()));
            items.extend(order_by.first().map(|start| ("start", start.to_string())));
            items.push(("wait", order_by.wait.0.as_millis().to_string()));
            items.push(("late", config::word(order_by.late)));
            items.push(("unknown_key", config::word(order_by.unknown_key)));
        }
        items
    }

    pub(super) fn filters(&self) -> FilterSettings {
        FilterSettings {
            order_by: self.order_by.clone(),
            window: self.window.0,
            window_memory: self.window_memory,
            on_id_conflict: self.on_id_conflict,
        }
    }

    /// The events a second that one replica can take without filling its windows.
    pub fn sustained_rate(&self) -> u64 {
        ((self.window_memory / ID_BYTES) as f64 / self.window.0.as_secs_f64()) as u64
    }

    /// By how many milliseconds the topic keeps records for longer than the window.
    pub fn spare_retention_ms(&self, limits: &TopicLimits) -> Result<i64, String> {
        let Some(erasure) = limits.earliest_erasure else {
            return Ok(i64::MAX);
        };
        let window_ms = self.window.0.as_millis() as i64;
        if erasure.after_ms >= window_ms {
            return Ok(erasure.after_ms - window_ms);
        }
        let setting = erasure.setting;
        let remedy = if setting == "retention.bytes" {
            "-1".into()
        } else {
            format!("at least {window_ms}")
        };
        let window = String::from(self.window);
        Err(format!(
            "Kafka could erase records within the window of {window}; set the topic's {setting} to {remedy}"
        ))
    }
}

pub fn validate(config: &Config, errors: &mut ConfigErrors) {
    for (name, topic) in &config.topics {
        let at = At::topic(name);
        validate_side_topics(topic, config, &at, errors);
        validate_unused(topic, &at, errors);
        if topic.needs_owner() {
            validate_owned(topic, config, &at, errors);
        }
    }
    if config
        .kafka
        .owner_group
        .as_ref()
        .is_some_and(|name| name.trim().is_empty())
    {
        errors.add(&At::top("kafka").to("owner_group"), "a group needs a name");
    }
    if let Some(peers) = &config.peers {
        validate_peers(peers, errors);
    }
}

fn validate_peers(peers: &config::Peers, errors: &mut ConfigErrors) {
    let at = At::top("peers");
    if peers.secret.expose().len() < MIN_SECRET {
        errors.add(
            &at.to("secret"),
            format!("must have at least {MIN_SECRET} characters"),
        );
    }
    let has_port = |address: &str| {
        address
            .parse::<http::uri::Authority>()
            .is_ok_and(|address| address.port().is_some())
    };
    match &peers.advertise {
        None if peers.listen.ip().is_unspecified() || peers.listen.port() == 0 => {
            errors.add(
                &at.to("advertise"),
                format!("required, since no replica can reach {}", peers.listen),
            );
        }
        Some(address) if !has_port(address) => {
            errors.add(&at.to("advertise"), "expected `host:port`")
        }
        _ => {}
    }
}

fn validate_side_topics(
    topic: &config::Topic,
    config: &Config,
    at: &At,
    errors: &mut ConfigErrors,
) {
    for (setting, side) in topic.side_topics() {
        if config
            .topics
            .get(side)
            .is_some_and(config::Topic::needs_owner)
        {
            errors.add(&at.to(setting), "names a topic with `exactly_once` or `order_by`, which only its owners may write to");
        }
    }
}

fn validate_unused(topic: &config::Topic, at: &At, errors: &mut ConfigErrors) {
    // If one of these could not be read, the others only seem to be unused.
    if errors.is_incomplete(&at.to("delivery")) || errors.is_incomplete(&at.to("order_by")) {
        return;
    }
    for (setting, is_set) in [
        ("id", topic.id.is_some()),
        (
            "on_id_conflict",
            topic.on_id_conflict != OnIdConflict::Reject,
        ),
    ] {
        if is_set && topic.delivery != Delivery::ExactlyOnce {
            errors.add(
                &at.to(setting),
                "has no effect without `delivery: exactly_once`",
            );
        }
    }
    for (setting, is_set) in [
        ("window", topic.window.is_some()),
        ("window_memory", topic.window_memory.is_some()),
    ] {
        if is_set && !topic.needs_owner() {
            errors.add(
                &at.to(setting),
                "has no effect without `delivery: exactly_once` or `order_by`",
            );
        }
    }
}

fn validate_owned(topic: &config::Topic, config: &Config, at: &At, errors: &mut ConfigErrors) {
    let window = topic.window.unwrap_or(DEFAULT_WINDOW).0;
    if !(Duration::from_secs(1)..=MAX_WINDOW).contains(&window) {
        errors.add(&at.to("window"), "must be between 1s and 3 days");
    }
    for (setting, splits_keys) in [
        ("routing", topic.routing.policy == Policy::RoundRobin),
        ("keyless", topic.keyless == Keyless::RoundRobin),
        ("allow_partition", topic.allow_partition),
        ("allow_split_keys", topic.allow_split_keys),
    ] {
        if splits_keys {
            errors.add(&at.to(setting), "lets a key reach two partitions, where `exactly_once` and `order_by` would not know it; remove one of them");
        }
    }
    let Some(order_by) = &topic.order_by else {
        return;
    };
    if topic.cdc.as_ref().is_some_and(|cdc| cdc.tombstones) {
        errors.add(
            &at.to("cdc"),
            "`tombstones` have no field for `order_by`; remove one of them",
        );
    }
    if order_by.wait.0 >= config.request_timeout.0 {
        errors.add(
            &at.to("order_by"),
            "`wait` must be below `request_timeout`; lower the first or raise the second",
        );
    }
    if order_by.first().is_none() && order_by.unknown_key == UnknownKey::Reject {
        errors.add(
            &at.to("order_by"),
            "with `unknown_key: reject` and no `start`, no key could ever begin",
        );
    }
}
