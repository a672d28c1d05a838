//! Writes and reads the fleet topic's one partition. Its records take the same producer as all others.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    kafka::{CachedTopic, KafkaError, NewTopic, ResponseError, StoredBatch, TopicId},
    model::{Attempt, Event, Events, Outcome},
    producer::{Admitted, core::TopicKey},
    topics::Registry,
    write::budget::{Account, Budget},
};

const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// Its own budget, since callers that use up `limits.memory` must not cost the replica its lease.
const MEMORY: usize = 1 << 30;
/// Short segments let compaction keep the topic small, and the lag keeps it away from leases that still run.
const CONFIGS: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "600000"),
    ("min.compaction.lag.ms", "600000"),
    ("delete.retention.ms", "3600000"),
];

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
}

pub enum ReadError {
    /// What was read earlier is no longer in the log.
    Replaced,
    Unavailable(String),
}

impl From<KafkaError> for ReadError {
    fn from(error: KafkaError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl FleetTopic {
    pub async fn start(registry: Arc<Registry>, name: &str) -> Self {
        let cached = registry.metadata.add_topic(name);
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
        state
            .description
            .as_ref()
            .map_err(|error| error.detail.clone())?;
        check_configs(&state.configs)
    }

    /// Succeeds if the topic exists afterwards.
    pub async fn create_if_missing(&self) -> Result<(), String> {
        let metadata = &self.registry.metadata;
        metadata.refresh().await;
        if self.cached.state().description.is_ok() {
            return Ok(());
        }
        let copies = metadata.cluster().brokers.len().clamp(1, 3) as i16;
        let created = metadata
            .client()
            .create_topic(&NewTopic {
                name: self.name(),
                partitions: Some(1),
                replicas: Some(copies),
                configs: CONFIGS.to_vec(),
            })
            .await;
        metadata.refresh().await;
        match (created, self.cached.state().description.as_ref()) {
            (_, Ok(_)) => Ok(()),
            (Ok(()), Err(error)) => Err(error.detail.clone()),
            (Err(cause), Err(error)) => Err(format!(
                "{}, and it cannot be created: {cause}",
                error.detail
            )),
        }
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
        let indexes = (0..events.list.len() as u32).collect();
        let admitted = Arc::new(Admitted {
            events: Arc::new(events),
            permit,
            _placement: None,
        });
        let deadline = Instant::now() + WRITE_TIMEOUT;
        let attempts = self
            .registry
            .producer
            .submit(&admitted, indexes, self.keys, deadline)
            .await;
        let is_written =
            |attempt: &Attempt| matches!(attempt, Attempt::Finished(Outcome::Written { .. }));
        attempts.is_ok_and(|attempts| attempts.iter().all(is_written))
    }

    /// The next batches, and the offset before which their records have been read already.
    pub async fn read(
        &self,
        position: &mut Position,
    ) -> Result<(Vec<StoredBatch>, i64), ReadError> {
        self.check().map_err(ReadError::Unavailable)?;
        if let Ok(description) = &self.cached.state().description
            && let Some(id) = description.id
            && *position.id.get_or_insert(id) != id
        {
            return Err(ReadError::Replaced);
        }
        let log = self.registry.metadata.partition_log(&self.cached, 0)?;
        let offset = match position.offset {
            Some(offset) => offset,
            None => log.offsets().await?.start,
        };
        let mut reader = log.read_from(offset);
        match reader.fetch().await {
            Ok(batches) => {
                position.offset = Some(reader.position());
                Ok((batches, offset))
            }
            // A new leader can report too early an end for a moment, but then refuses to list offsets.
            Err(KafkaError::Broker(ResponseError::OffsetOutOfRange))
                if log.end_offset().await? < offset =>
            {
                Err(ReadError::Replaced)
            }
            Err(error) => {
                self.registry.metadata.request_refresh();
                Err(error.into())
            }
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
