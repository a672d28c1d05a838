//! The librdkafka properties that a user may set, and why not the others.

use rdkafka::{ClientConfig, error::KafkaError};

use crate::config;

/// Properties that are accepted with this one value, and why with no other.
const FIXED: [(&str, &str, &str); 7] = [
    (
        "enable.idempotence",
        "true",
        "a retry could write an event twice",
    ),
    (
        "acks",
        "all",
        "200 would no longer mean that all in-sync replicas have the event",
    ),
    (
        "enable.gapless.guarantee",
        "true",
        "a refused batch could leave a gap",
    ),
    (
        "message.timeout.ms",
        "0",
        "an event that times out alone leaves a gap; use `abandon_after`",
    ),
    (
        "message.max.bytes",
        "1000000000",
        "the limit is read from the topic, or set under `assume`",
    ),
    (
        "enable.sparse.connections",
        "false",
        "the gateway connects to a broker when it needs to",
    ),
    (
        "allow.auto.create.topics",
        "false",
        "the gateway creates a topic only where its entry says `create`",
    ),
];

const ALIASES: [(&str, &str); 2] = [
    ("request.required.acks", "acks"),
    ("delivery.timeout.ms", "message.timeout.ms"),
];

const REFUSED: [(&[&str], &str); 10] = [
    (
        &[
            "linger.ms",
            "queue.buffering.max.ms",
            "batch.size",
            "batch.num.messages",
        ],
        "batches grow with the load by themselves, and a lone caller is never delayed; remove it",
    ),
    (
        &["queue.buffering.max.messages", "queue.buffering.max.kbytes"],
        "remove it, and use `limits.memory`",
    ),
    (
        &["ssl.providers", "ssl.engine.location"],
        "Keyway's TLS loads no OpenSSL provider or engine, so it would not be used; remove it",
    ),
    (
        &["retries", "message.send.max.retries"],
        "a retry that gives up early leaves a gap; use `abandon_after`",
    ),
    (
        &["partitioner", "sticky.partitioning.linger.ms"],
        "Keyway chooses the partition; use the topic's `routing.hash`",
    ),
    (
        &["transactional.id", "transaction.timeout.ms", "group.id"],
        "transactions belong to `delivery: exactly_once`",
    ),
    (
        &["delivery.report.only.error", "queuing.strategy"],
        "outcomes and their order could no longer be trusted",
    ),
    (
        &["bootstrap.servers", "metadata.broker.list"],
        "use `kafka.brokers`",
    ),
    (
        &["compression.codec", "compression.type"],
        "use `kafka.compression`",
    ),
    (
        &["test.mock.num.brokers"],
        "nothing would be kept; use `keyway dev`",
    ),
];

/// Defaults that a user may change.
pub const DEFAULTS: [(&str, &str); 12] = [
    ("client.id", "keyway"),
    ("socket.nagle.disable", "true"),
    // Cloud load balancers drop a connection silently after four idle minutes.
    ("socket.keepalive.enable", "true"),
    ("connections.max.idle.ms", "180000"),
    ("metadata.max.age.ms", "180000"),
    ("topic.metadata.refresh.interval.ms", "60000"),
    ("socket.timeout.ms", "8000"),
    ("request.timeout.ms", "7000"),
    ("retry.backoff.ms", "20"),
    ("retry.backoff.max.ms", "500"),
    ("socket.connection.setup.timeout.ms", "5000"),
    ("reconnect.backoff.max.ms", "1000"),
];

pub enum Checked {
    PassedOn,
    /// It repeats what Keyway always does.
    AlwaysSo,
}

pub fn check(name: &str, value: &str) -> Result<Checked, String> {
    // librdkafka also takes each topic setting with this prefix.
    let bare = name.strip_prefix("topic.").unwrap_or(name);
    let canonical = ALIASES
        .iter()
        .find(|(alias, _)| *alias == bare)
        .map_or(bare, |(_, name)| name);
    if let Some((_, fixed, why)) = FIXED.iter().find(|(name, ..)| *name == canonical) {
        let is_same = value == *fixed || (canonical == "acks" && value == "-1");
        return is_same
            .then_some(Checked::AlwaysSo)
            .ok_or_else(|| format!("`{name}` cannot be changed: {why}"));
    }
    if let Some((_, why)) = REFUSED.iter().find(|(names, _)| names.contains(&canonical)) {
        return Err(format!("`{name}` is refused: {why}"));
    }
    if name.starts_with("max.in.flight") && !matches!(value.parse(), Ok(1..=5)) {
        return Err(format!(
            "`{name}` must be 1 to 5, since the broker remembers only five batches"
        ));
    }
    match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(Checked::PassedOn),
        Err(KafkaError::ClientConfig(_, why, ..))
            if !config::is_sensitive(name) || !why.contains(value) =>
        {
            let names = super::librdkafka::property_names();
            let hint = crate::model::closest(name, names.iter().map(String::as_str))
                .filter(|close| *close != name);
            Err(format!(
                "librdkafka refuses it: {why}{}",
                hint.map(|close| format!("; did you mean `{close}`?"))
                    .unwrap_or_default()
            ))
        }
        Err(_) => Err("librdkafka refuses its value".to_owned()),
    }
}
