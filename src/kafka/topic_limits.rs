//! The topic settings that make a broker refuse a batch, and those that erase records.

use super::{PartitionDescription, metadata::TopicConfigs};
use crate::config::{Assumed, Time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicLimits {
    pub max_message_bytes: usize,
    pub compacted: bool,
    /// Whether the broker replaces every record's timestamp with its own time.
    pub uses_log_append_time: bool,
    pub timestamp_before_ms: i64,
    pub timestamp_after_ms: i64,
    pub min_in_sync: usize,
    /// The age at which the broker deletes a record, if it deletes by age.
    pub retention_ms: Option<i64>,
    /// The setting that can erase a record soonest, if any can.
    pub earliest_erasure: Option<Erasure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Erasure {
    pub after_ms: i64,
    pub setting: &'static str,
}

impl TopicLimits {
    /// From the topic's configuration in Kafka, and from `assumed` for each setting that could not be read.
    pub fn new(configs: &TopicConfigs, assumed: &Assumed) -> Self {
        let number = |name: &str| {
            configs
                .get(name)
                .and_then(|value| value.parse::<i64>().ok())
        };
        let uses_log_append_time = configs
            .get("message.timestamp.type")
            .is_some_and(|kind| kind == "LogAppendTime");
        let timestamp_bound = |name, assumed: Option<Time>| {
            if uses_log_append_time {
                return i64::MAX;
            }
            // In Kafka 3.6 to 3.9, the older setting applies while the newer one is at its default.
            let older = number("message.timestamp.difference.max.ms");
            let read = match number(name) {
                Some(i64::MAX) => older.or(Some(i64::MAX)),
                newer => newer.or(older),
            };
            read.or(assumed.map(|time| time.0.as_millis() as i64))
                .unwrap_or(i64::MAX)
        };

        let policy = configs.get("cleanup.policy");
        let compacted = policy.map_or(assumed.compacted, |policy| policy.contains("compact"));
        let deletes = policy.is_some_and(|policy| policy.contains("delete"));
        let retention_ms = match number("retention.ms") {
            Some(ms) => (deletes && ms >= 0).then_some(ms),
            None => assumed.retention.map(|time| time.0.as_millis() as i64),
        };
        let mut erasures = Vec::new();
        if let Some(after_ms) = retention_ms {
            erasures.push(Erasure {
                after_ms,
                setting: "retention.ms",
            });
        }
        if deletes && number("retention.bytes").is_some_and(|bytes| bytes >= 0) {
            erasures.push(Erasure {
                after_ms: 0,
                setting: "retention.bytes",
            });
        }
        if compacted {
            let setting = "min.compaction.lag.ms";
            erasures.push(Erasure {
                after_ms: number(setting).unwrap_or(0),
                setting,
            });
        }
        Self {
            max_message_bytes: number("max.message.bytes")
                .map_or(assumed.max_message_bytes.0, |bytes| bytes as usize),
            compacted,
            uses_log_append_time,
            timestamp_before_ms: timestamp_bound(
                "message.timestamp.before.max.ms",
                assumed.timestamp_before,
            ),
            timestamp_after_ms: timestamp_bound(
                "message.timestamp.after.max.ms",
                assumed.timestamp_after,
            ),
            min_in_sync: number("min.insync.replicas").unwrap_or(1) as usize,
            retention_ms,
            earliest_erasure: erasures.into_iter().min(),
        }
    }

    /// From Kafka 3.7 on, `min.insync.replicas` is capped by the number of replicas.
    pub fn can_write(&self, partition: &PartitionDescription) -> bool {
        partition.leader.is_some()
            && partition.in_sync.len() >= self.min_in_sync.min(partition.replicas.len())
    }
}
