//! Writes and reads the fleet topic's one partition. Its records take the same producer as all others.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    kafka::{CachedTopic, CreateError, Fetched, KafkaError, NewTopic, ResponseError, TopicId},
    model::{Attempt, ErrorCode, Event, Events, Outcome},
    producer::{Admitted, Submission, core::TopicKey},
    system,
    topics::Registry,
    write::budget::{Account, Budget},
};

const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
const LOOKS_FOR_NEW_TOPIC: usize = 20;
/// Its own budget, since callers that use up `limits.memory` must not cost the replica its lease.
const MEMORY: usize = 1 << 30;
/// Short segments let compaction keep the topic small, and the lag leaves the recent past to look at.
const CONFIGS: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "600000"),
    ("min.compaction.lag.ms", "600000"),
    ("delete.retention.ms", "3600000"),
];

pub const RIGHTS_REMEDY: &str = "grant Create, Write and Read on it, or opt out with `fleet: none` and a `fingerprint` on every entry";

pub struct FleetTopic {
    registry: Arc<Registry>,
    cached: Arc<CachedTopic>,
    keys: [TopicKey; 3],
    account: Arc<Account>,
}

/// Where a reader is, and in which life of the topic.
#[derive(Default)]
pub struct Position {
    id: Option<TopicId>,
    offset: Option<i64>,
    /// Set once Kafka has said that the topic does not exist.
    has_seen_missing: bool,
}

pub enum ReadError {
    Missing,
    /// What was read earlier is no longer in the log.
    Replaced,
    Unavailable(String),
}

impl From<KafkaError> for ReadError {
    fn from(error: KafkaError) -> Self {
        Self::Unavailable(match error.response_error() {
            Some(ResponseError::TopicAuthorizationFailed) => {
                format!("the gateway's Kafka user lacks the Read right on it; {RIGHTS_REMEDY}")
            }
            _ => error.to_string(),
        })
    }
}

impl FleetTopic {
    pub async fn start(registry: Arc<Registry>, name: &str) -> Self {
        let cached = registry.metadata.add_topic(name);
        cached.do_not_warn();
        let key = registry.producer.add_topic(cached.clone(), name).await;
        let budget = Arc::<Budget>::default();
        budget.set_limit(MEMORY);
        Self {
            registry,
            cached,
            keys: [key; 3],
            account: Account::new(budget),
        }
    }

    pub fn name(&self) -> &str {
        self.cached.name()
    }

    /// Why Kafka's topic cannot serve as the fleet's.
    pub fn check(&self) -> Result<(), String> {
        let state = self.cached.state();
        match &state.description {
            Ok(_) => check_configs(&state.configs),
            Err(error) if error.code == ErrorCode::KafkaUnavailable => Err(error.detail.clone()),
            Err(error) => Err(format!("{}; {RIGHTS_REMEDY}", error.detail)),
        }
    }

    /// When Kafka was last asked, if it answered that nobody can write to the topic.
    pub fn outage_seen_at(&self) -> Option<Instant> {
        let cluster = self.registry.metadata.cluster();
        cluster
            .asked_at
            .filter(|_| cluster.is_up && !self.cached.state().is_writable(0))
    }

    /// Succeeds if the topic exists afterwards.
    pub async fn create_if_missing(&self) -> Result<(), String> {
        let metadata = &self.registry.metadata;
        metadata.refresh().await;
        if self.cached.state().description.is_ok() {
            return Ok(());
        }
        let created = self.create().await;
        // Brokers learn of a new topic one after another.
        for _ in 0..LOOKS_FOR_NEW_TOPIC {
            metadata.refresh().await;
            if created.is_err() || !self.cached.is_missing() {
                break;
            }
        }
        match (created, self.cached.state().description.as_ref()) {
            (_, Ok(_)) => Ok(()),
            (Ok(()), Err(error)) => Err(error.detail.clone()),
            (Err(cause @ CreateError::Denied), _) => {
                Err(format!("it does not exist, and {cause}; {RIGHTS_REMEDY}"))
            }
            (Err(cause), Err(error)) => Err(format!(
                "{}, and it cannot be created: {cause}",
                error.detail
            )),
        }
    }

    async fn create(&self) -> Result<(), CreateError> {
        let metadata = &self.registry.metadata;
        let mut new = NewTopic {
            name: self.name(),
            partitions: Some(1),
            // Fewer brokers may only be those that have started so far, so the cluster's default decides then.
            replicas: (metadata.cluster().brokers.len() >= 3).then_some(3),
            configs: CONFIGS.to_vec(),
        };
        match metadata.client().create_topic(&new).await {
            // Hosted services allow only some settings. The others only keep the topic small.
            Err(CreateError::Refused(_)) => {
                new.configs.truncate(1);
                metadata.client().create_topic(&new).await
            }
            result => result,
        }
    }

    /// Stops at the first record that is not known to be in the log.
    pub async fn write_in_order(&self, records: Vec<(String, Option<Vec<u8>>)>) -> bool {
        for record in records {
            if !self.write([record]).await {
                return false;
            }
        }
        true
    }

    /// Says whether all are in the log. A value of `None` is a tombstone.
    pub async fn write(
        &self,
        records: impl IntoIterator<Item = (String, Option<Vec<u8>>)>,
    ) -> bool {
        let mut events = Events::default();
        for (key, value) in records {
            let event = Event {
                key: Some(events.intern(key.as_bytes())),
                value: value.map(|value| events.intern(&value)),
                ..Event::default()
            };
            events.push(event);
        }
        if events.list.is_empty() {
            return true;
        }
        let Ok(permit) = self.account.take(events.derived.len()) else {
            return false;
        };
        let submission = Submission {
            indexes: (0..events.list.len() as u32).collect(),
            admitted: Arc::new(Admitted {
                events: Arc::new(events),
                permit,
            }),
            topics: self.keys,
            deadline: system::now() + WRITE_TIMEOUT,
            lease: None,
            awaited: None,
        };
        let attempts = self.registry.producer.submit(submission).await;
        let is_written =
            |attempt: &Attempt| matches!(attempt, Attempt::Finished(Outcome::Written { .. }));
        attempts.is_ok_and(|attempts| attempts.iter().all(is_written))
    }

    pub async fn read(&self, position: &mut Position) -> Result<Fetched, ReadError> {
        let metadata = &self.registry.metadata;
        if !metadata.cluster().was_ever_up {
            metadata.refresh().await;
        }
        if self.cached.is_missing() {
            position.has_seen_missing = true;
            return Err(ReadError::Missing);
        }
        self.check().map_err(ReadError::Unavailable)?;
        let id = self.cached.state().id();
        let is_other_log = id != position.id || (id.is_none() && position.has_seen_missing);
        if position.offset.is_some() && is_other_log {
            return Err(ReadError::Replaced);
        }
        position.id = id;
        position.has_seen_missing = false;
        let fetched = self.fetch(position).await;
        if fetched.is_err() {
            metadata.request_refresh();
        }
        fetched
    }

    async fn fetch(&self, position: &mut Position) -> Result<Fetched, ReadError> {
        let log = self.registry.metadata.partition_log(&self.cached, 0)?;
        let offset = match position.offset {
            Some(offset) => offset,
            None => log.offsets().await?.start,
        };
        match log.read(offset..i64::MAX).next().await {
            Ok(fetched) => {
                let fetched = fetched.expect("the range has no end");
                position.offset = Some(fetched.offsets.end);
                Ok(fetched)
            }
            // A new leader can report too early an end for a moment, but then refuses to list offsets.
            Err(KafkaError::Broker(ResponseError::OffsetOutOfRange))
                if log.end_offset().await? < offset =>
            {
                Err(ReadError::Replaced)
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// Retention would delete the routing in force.
pub fn check_configs(configs: &crate::kafka::TopicConfigs) -> Result<(), String> {
    match configs.get("cleanup.policy") {
        Some(policy) if policy != "compact" => Err(format!(
            "it has `cleanup.policy={policy}`, and needs `compact`"
        )),
        _ => Ok(()),
    }
}
