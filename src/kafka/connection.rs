//! How to reach the cluster: the user's properties, and the settings that the promises rest on.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use parking_lot::Mutex;
use rdkafka::{ClientConfig, error::KafkaError};

use super::oauth::TokenSource;
use crate::config::{self, At, Faults};

/// What a producer must have, each with the reason that a user may not change it.
const FIXED: [(&str, &str, &str); 12] = [
    ("enable.idempotence", "true", "a retry could write an event twice"),
    ("acks", "all", "200 would no longer mean that all in-sync replicas have the event"),
    ("enable.gapless.guarantee", "true", "a refused batch could leave a gap"),
    ("message.timeout.ms", "0", "an event that times out alone leaves a gap; use `abandon_after`"),
    ("linger.ms", "60000", "a wave could split into two batches; rounds already gather events without delay"),
    ("batch.size", "1000000000", "a wave could split into two batches"),
    ("batch.num.messages", "1000000", "a wave could split into two batches"),
    ("message.max.bytes", "1000000000", "a wave could split; the limit is read from the topic, or set under `assume`"),
    ("queue.buffering.max.messages", "0", "a full queue would cut a wave short; use `limits.memory`"),
    ("queue.buffering.max.kbytes", "2147483647", "a full queue would cut a wave short; use `limits.memory`"),
    ("enable.sparse.connections", "false", "a flush wakes only brokers that are connected"),
    ("allow.auto.create.topics", "false", "the gateway never creates a topic"),
];

const ALIASES: [(&str, &str); 3] = [
    ("request.required.acks", "acks"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("queue.buffering.max.ms", "linger.ms"),
];

const REFUSED: [(&[&str], &str); 7] = [
    (&["retries", "message.send.max.retries"], "a retry that gives up early leaves a gap; use `abandon_after`"),
    (&["partitioner", "sticky.partitioning.linger.ms"], "Keyway chooses the partition; use the topic's `routing.hash`"),
    (&["transactional.id", "transaction.timeout.ms", "group.id"], "transactions belong to `delivery: exactly_once`"),
    (&["delivery.report.only.error", "queuing.strategy"], "outcomes and their order could no longer be trusted"),
    (&["bootstrap.servers", "metadata.broker.list"], "use `kafka.brokers`"),
    (&["compression.codec", "compression.type"], "use `kafka.compression`"),
    (&["test.mock.num.brokers"], "nothing would be kept; use `keyway dev`"),
];

/// Defaults that a user may change.
const DEFAULTS: [(&str, &str); 9] = [
    ("client.id", "keyway"),
    ("socket.nagle.disable", "true"),
    // Cloud load balancers drop a connection silently after four idle minutes.
    ("socket.keepalive.enable", "true"),
    ("connections.max.idle.ms", "180000"),
    ("metadata.max.age.ms", "180000"),
    ("topic.metadata.refresh.interval.ms", "60000"),
    // A frozen broker holds its waves for this long after their leadership has moved.
    ("socket.timeout.ms", "8000"),
    ("socket.connection.setup.timeout.ms", "5000"),
    ("reconnect.backoff.max.ms", "1000"),
];

/// The last thing that went wrong with Kafka.
#[derive(Debug, Default)]
pub struct Health(Mutex<Option<(jiff::Timestamp, String, bool)>>);

impl Health {
    /// A `telling` error, such as a wrong password, is not displaced by the timeouts that follow from it.
    pub(super) fn note(&self, error: String, telling: bool) {
        let (mut last, now) = (self.0.lock(), jiff::Timestamp::now());
        let recent = last.as_ref().filter(|(when, ..)| now.duration_since(*when).as_secs() < 30);
        if !telling && recent.is_some_and(|(.., was_telling)| *was_telling) {
            return;
        }
        // Every client reports the same outage many times a second.
        if last.as_ref().is_none_or(|(when, _, was_telling)| {
            when.as_second() / 5 != now.as_second() / 5 || (telling && !was_telling)
        }) {
            tracing::warn!(error, "Kafka reported an error");
        }
        *last = Some((now, error, telling));
    }

    pub fn last_error(&self) -> Option<(jiff::Timestamp, String)> {
        self.0.lock().as_ref().map(|(when, error, _)| (*when, error.clone()))
    }
}

#[derive(Clone)]
pub struct Connection {
    properties: BTreeMap<String, String>,
    compression: String,
    /// Stands for every setting and the contents of the files that they name.
    identity: u64,
    pub(super) tokens: Option<Arc<TokenSource>>,
    pub health: Arc<Health>,
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

impl Connection {
    pub fn build(kafka: &config::Kafka, faults: &mut Faults) -> Self {
        let at = At::top("kafka");
        if kafka.brokers.is_empty() && !faults.is_incomplete(&at.to("brokers")) {
            faults.add(&at.to("brokers"), "list at least one broker, as `host:port`");
        }
        let at = at.to("properties");
        let mut given: BTreeMap<_, _> =
            kafka.properties.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect();
        let compression = config::word(kafka.compression);
        let mut identity = format!("{given:?}{:?}{compression}", kafka.brokers).into_bytes();
        let tokens = TokenSource::take_from(&mut given, &at, faults).map(Arc::new);
        given.retain(|name, value| faults.ok(&at.to(name), check(name, value)).unwrap_or(false));
        for (name, path) in given.iter_mut().filter(|(name, _)| name.starts_with("ssl.") && name.ends_with(".location"))
        {
            let resolved = faults.resolve(Path::new(path));
            if path != "probe" && !resolved.is_dir() {
                identity.extend(faults.read(&at.to(name), Path::new(path)).unwrap_or_default());
            }
            if path != "probe" {
                *path = resolved.to_string_lossy().into_owned();
            }
        }
        let mut properties: BTreeMap<_, _> =
            DEFAULTS.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        properties.extend(given);
        properties.insert("bootstrap.servers".into(), kafka.brokers.join(","));
        Self {
            properties,
            compression,
            identity: xxhash_rust::xxh3::xxh3_64(&identity),
            tokens,
            health: Arc::default(),
        }
    }

    /// Settings for every kind of client.
    pub(super) fn settings(&self) -> ClientConfig {
        let mut settings: ClientConfig = self.properties.clone().into_iter().collect();
        settings.set_log_level(rdkafka::config::RDKafkaLogLevel::Debug);
        settings.set("allow.auto.create.topics", "false");
        settings
    }

    pub(super) fn producer_settings(&self) -> ClientConfig {
        let mut settings = self.settings();
        for (name, value, _) in FIXED {
            settings.set(name, value);
        }
        for (name, value) in
            [("request.timeout.ms", "7000"), ("retry.backoff.ms", "20"), ("retry.backoff.max.ms", "500")]
        {
            if settings.get(name).is_none() {
                settings.set(name, value);
            }
        }
        settings.set("compression.codec", &self.compression);
        settings
    }
}

/// Whether the property is the user's to pass on. One that repeats a fixed value is accepted and dropped.
fn check(name: &str, value: &str) -> Result<bool, String> {
    // librdkafka also takes each topic setting with this prefix.
    let bare = name.strip_prefix("topic.").unwrap_or(name);
    let canonical = ALIASES.iter().find(|(alias, _)| *alias == bare).map_or(bare, |(_, name)| name);
    if let Some((_, fixed, why)) = FIXED.iter().find(|(name, ..)| *name == canonical) {
        let is_same = value == *fixed || (canonical == "acks" && value == "-1");
        return if is_same { Ok(false) } else { Err(format!("`{name}` cannot be changed: {why}")) };
    }
    if let Some((_, why)) = REFUSED.iter().find(|(names, _)| names.contains(&canonical)) {
        return Err(format!("`{name}` is refused: {why}"));
    }
    if name.starts_with("max.in.flight") && !matches!(value.parse(), Ok(1..=5)) {
        return Err(format!("`{name}` must be 1 to 5, since the broker remembers only five batches"));
    }
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(true),
        Err(KafkaError::ClientConfig(_, why, ..)) if !config::is_sensitive(name) || !why.contains(value) => {
            let names = super::client::property_names();
            let hint = crate::refusal::closest(name, names.iter().map(String::as_str)).filter(|close| *close != name);
            Err(format!(
                "librdkafka refuses it: {why}{}",
                hint.map(|close| format!("; did you mean `{close}`?")).unwrap_or_default()
            ))
        }
        Err(_) => Err("librdkafka refuses its value".to_owned()),
    }
}
