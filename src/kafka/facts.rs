//! What the cluster says about a topic.

use std::{collections::BTreeMap, fmt, sync::Arc};

use crate::config::Assumed;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TopicFacts {
    /// Changes when the topic is deleted and made again.
    pub id: String,
    pub partitions: Vec<Partition>,
    /// The brokers that hold it, by their id.
    pub brokers: BTreeMap<i32, Address>,
    /// Stands for the settings by which this was learnt. Others may lead to another cluster.
    pub source: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub host: Arc<str>,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    pub leader: Option<i32>,
    pub replicas: Vec<i32>,
    pub in_sync: Vec<i32>,
}

/// The settings that make a broker refuse a batch, and those that erase records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicLimits {
    pub max_message_bytes: usize,
    pub compacted: bool,
    pub timestamp_before_ms: i64,
    pub timestamp_after_ms: i64,
    pub min_in_sync: usize,
    /// How long a record is certain to stay, with the setting that says so.
    pub keeps_ms: (i64, &'static str),
}

impl TopicLimits {
    /// From the topic's settings in Kafka, and from `assumed` for each that could not be read.
    pub fn new(settings: &BTreeMap<String, String>, assumed: &Assumed) -> Self {
        let number = |name: &str| {
            settings
                .get(name)
                .and_then(|value| value.parse::<i64>().ok())
        };
        let is_broker_time = settings
            .get("message.timestamp.type")
            .is_some_and(|kind| kind == "LogAppendTime");
        let bound = |name, assumed: Option<crate::config::Time>| {
            let read = number(name).or(number("message.timestamp.difference.max.ms"));
            read.or(assumed.map(|time| time.0.as_millis() as i64))
                .filter(|_| !is_broker_time)
                .unwrap_or(i64::MAX)
        };
        let policy = |word| {
            settings
                .get("cleanup.policy")
                .map(|policy| policy.contains(word))
        };
        let (compacted, deletes) = (
            policy("compact").unwrap_or(assumed.compacted),
            policy("delete").unwrap_or(false),
        );
        let erasers = [
            (
                number("retention.ms").filter(|&ms| deletes && ms >= 0),
                "retention.ms",
            ),
            (
                number("retention.bytes")
                    .filter(|&bytes| deletes && bytes >= 0)
                    .map(|_| 0),
                "retention.bytes",
            ),
            (
                compacted.then(|| number("min.compaction.lag.ms").unwrap_or(0)),
                "min.compaction.lag.ms",
            ),
        ];
        Self {
            keeps_ms: erasers
                .into_iter()
                .filter_map(|(ms, name)| Some((ms?, name)))
                .min()
                .unwrap_or((i64::MAX, "")),
            max_message_bytes: number("max.message.bytes")
                .map_or(assumed.max_message_bytes.0, |bytes| bytes as usize),
            compacted,
            timestamp_before_ms: bound("message.timestamp.before.max.ms", assumed.timestamp_before),
            timestamp_after_ms: bound("message.timestamp.after.max.ms", assumed.timestamp_after),
            min_in_sync: number("min.insync.replicas").unwrap_or(1) as usize,
        }
    }
}

impl Partition {
    pub fn is_writable(&self, limits: &TopicLimits) -> bool {
        self.leader.is_some() && self.in_sync.len() >= limits.min_in_sync.min(self.replicas.len())
    }
}
