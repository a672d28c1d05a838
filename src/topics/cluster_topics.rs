//! Which topics Kafka has, for the names that reach a pattern.
//!
//! Callers choose those names. So that no flood of them reaches the brokers, a name is looked up in a list of all
//! topics, which is read at most once a second. Kafka is asked about a name only if it is on that list.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use crate::{
    config::Config,
    kafka::{Client, CreateError, KafkaError, NewTopic, TopicDescription, TopicError, TopicState},
    model::{ErrorCode, RequestError, reject},
    system,
    topics::TopicEntry,
};

const FRESH_FOR: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(4);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(25);
/// Each takes a connection to a broker.
const MAX_QUESTIONS_AT_ONCE: usize = 8;

/// One queue for moves, and seven for tenants.
pub const OVERFLOW_PARTITIONS: u32 = 8;

/// Creates a topic with so many partitions. The in-memory broker does not answer CreateTopics.
pub type CreateInMemory = Box<dyn Fn(&str, Option<u32>) + Send + Sync>;

#[derive(Default)]
struct Listing {
    /// With an error for a topic that could not be started since the list was read.
    names: BTreeMap<String, Result<(), RequestError>>,
    shapes: BTreeMap<String, (usize, usize)>,
    read_at: Option<Instant>,
    /// Why the last reading failed.
    error: Option<RequestError>,
    /// By entry, why the last creation failed, and when.
    creation_errors: BTreeMap<String, (Instant, RequestError)>,
    /// The topics that this replica is creating. They count towards `max_topics` before Kafka lists them.
    creating: BTreeMap<String, Instant>,
}

pub struct ClusterTopics {
    client: Arc<Client>,
    create_in_memory: Option<CreateInMemory>,
    listing: Mutex<Listing>,
    reading: tokio::sync::Mutex<()>,
    pub questions: Semaphore,
}

fn unreachable(cause: impl std::fmt::Display) -> RequestError {
    RequestError::new(
        ErrorCode::KafkaUnavailable,
        format!("Kafka cannot be asked for the topic: {cause}"),
    )
}

async fn in_time<T>(
    question: impl Future<Output = Result<T, KafkaError>>,
) -> Result<T, RequestError> {
    match timeout(TIMEOUT, question).await {
        Ok(answer) => answer.map_err(unreachable),
        Err(_) => Err(unreachable("it does not answer")),
    }
}

impl ClusterTopics {
    pub fn new(client: Arc<Client>, create_in_memory: Option<CreateInMemory>) -> Self {
        Self {
            client,
            create_in_memory,
            listing: Mutex::default(),
            reading: tokio::sync::Mutex::default(),
            questions: Semaphore::new(MAX_QUESTIONS_AT_ONCE),
        }
    }

    pub async fn exists(&self, name: &str) -> Result<bool, RequestError> {
        if self.listing.lock().names.get(name) == Some(&Ok(())) {
            return Ok(true);
        }
        self.read_unless_fresh().await;
        let listing = self.listing.lock();
        match (listing.names.get(name), &listing.error) {
            (Some(known), _) => known.clone().map(|()| true),
            (None, Some(error)) => Err(error.clone()),
            (None, None) => Ok(false),
        }
    }

    /// As far as Kafka answers.
    pub async fn names(&self) -> Vec<String> {
        self.read_unless_fresh().await;
        self.listing.lock().names.keys().cloned().collect()
    }

    pub fn shape_of(&self, name: &str) -> (usize, usize) {
        self.listing
            .lock()
            .shapes
            .get(name)
            .copied()
            .unwrap_or_default()
    }

    async fn read_unless_fresh(&self) {
        let _reading = self.reading.lock().await;
        if self
            .listing
            .lock()
            .read_at
            .is_some_and(|read_at| system::elapsed(read_at) < FRESH_FOR)
        {
            return;
        }
        let result = in_time(self.client.metadata(None)).await;
        let mut listing = self.listing.lock();
        listing.read_at = Some(system::now());
        listing.error = result.as_ref().err().cloned();
        listing
            .creating
            .retain(|_, since| system::elapsed(*since) < 3 * TIMEOUT);
        if let Ok(metadata) = result {
            let described = metadata.topics.iter();
            listing.shapes = described
                .filter_map(|(name, topic)| Some((name.clone(), topic.as_ref().ok()?.shape())))
                .collect();
            listing.names = metadata
                .topics
                .into_keys()
                .map(|name| (name, Ok(())))
                .collect();
        }
    }

    /// Gives later requests for the topic this error, until the list is next read.
    pub fn remember_error(&self, name: &str, error: &RequestError) {
        if let Some(known) = self.listing.lock().names.get_mut(name) {
            *known = Err(error.clone());
        }
    }

    pub fn forget(&self, name: &str) {
        self.listing.lock().names.remove(name);
    }

    /// `None` if Kafka lacks the topic.
    pub async fn describe(
        &self,
        name: &str,
        entry: &TopicEntry,
    ) -> Result<Option<TopicState>, RequestError> {
        let names = [name.to_owned()];
        let described = in_time(self.client.metadata(Some(&names)))
            .await?
            .topics
            .remove(name);
        let description =
            match described.map(|described| described.and_then(TopicDescription::require_write)) {
                None | Some(Err(TopicError::Missing)) => return Ok(None),
                Some(Err(cause)) => reject!(
                    TopicUnavailable,
                    "the topic `{name}` is unavailable: {cause}"
                ),
                Some(Ok(description)) => description,
            };
        let configs = in_time(self.client.topic_configs(&names))
            .await?
            .remove(name);
        Ok(Some(TopicState::new(
            Ok(description),
            Arc::new(configs.unwrap_or_default()),
            entry.settings.assume,
        )))
    }

    /// Says why the entry cannot create these topics just now.
    pub fn check_creation(
        &self,
        config: &Config,
        entry: &TopicEntry,
        names: &[&str],
    ) -> Result<(), RequestError> {
        self.listing.lock().check_creation(config, entry, names)
    }

    /// Waits until a broker describes the new topic, and its partitions have leaders or time is up.
    pub async fn create(
        &self,
        config: &Config,
        entry: &TopicEntry,
        name: &str,
    ) -> Result<TopicState, RequestError> {
        {
            let mut listing = self.listing.lock();
            // Two new topics of one request may collide. Its retry finds one of them, and can set the other's events aside.
            if listing.creating.keys().any(|other| collide(name, other))
                && listing.collision(name).is_ok()
            {
                reject!(
                    TopicUnavailable,
                    "a topic whose name collides with `{name}` is being created"
                );
            }
            listing.check_creation(config, entry, &[name])?;
            listing.creating.insert(name.to_owned(), system::now());
        }
        if let Err(cause) = self.send_creation(entry, name).await {
            tracing::warn!(topic = name, cause, "a topic could not be created");
            if cause.contains("collides with") {
                self.listing.lock().creating.remove(name);
                return Err(collision(name));
            }
            // The error is also given to callers that must not learn this name.
            let detail = format!(
                "Kafka does not create the topic: {}",
                cause.replace(name, &entry.name)
            );
            let error = RequestError::new(ErrorCode::TopicUnavailable, detail);
            let mut listing = self.listing.lock();
            listing.creating.remove(name);
            listing
                .creation_errors
                .insert(entry.name.clone(), (system::now(), error.clone()));
            return Err(error);
        }
        tracing::info!(topic = name, "created a topic");
        self.listing.lock().names.insert(name.to_owned(), Ok(()));
        let deadline = system::now() + TIMEOUT;
        loop {
            let is_late = system::now() >= deadline;
            match self.describe(name, entry).await? {
                Some(state)
                    if is_late
                        || (!state.writable.is_empty() && !state.writable.contains(&false)) =>
                {
                    return Ok(state);
                }
                None if is_late => reject!(
                    TopicUnavailable,
                    "the topic `{name}` has been created, but the brokers do not know it yet"
                ),
                _ => tokio::time::sleep(ASK_AGAIN_AFTER).await,
            }
        }
    }

    /// It is as durable as its topic, takes records as large, and never drops one by itself.
    pub async fn create_overflow(&self, name: &str, of: &TopicState) -> Result<(), String> {
        if let Some(create) = &self.create_in_memory {
            create(name, Some(OVERFLOW_PARTITIONS));
            return Ok(());
        }
        let (_, replicas) = of
            .description
            .as_ref()
            .map_err(|error| error.detail.clone())?
            .shape();
        let max_message_bytes = of.limits.max_message_bytes.to_string();
        let mut configs = vec![
            ("cleanup.policy", "delete"),
            ("retention.ms", "-1"),
            ("retention.bytes", "-1"),
            ("message.timestamp.type", "CreateTime"),
            ("max.message.bytes", &max_message_bytes),
        ];
        for shared in [
            "min.insync.replicas",
            "unclean.leader.election.enable",
            "message.timestamp.before.max.ms",
            "message.timestamp.after.max.ms",
        ] {
            configs.extend(of.configs.get(shared).map(|value| (shared, value.as_str())));
        }
        let mut new = NewTopic {
            name,
            partitions: Some(OVERFLOW_PARTITIONS),
            replicas: Some(replicas as i16),
            configs,
        };
        let created = async {
            match self.client.create_topic(&new).await {
                // Hosted services allow only some settings. What the topic then has is checked before any key is deferred.
                Err(CreateError::Refused(_)) => new.configs.truncate(5),
                result => return result,
            }
            self.client.create_topic(&new).await
        };
        match timeout(2 * TIMEOUT, created).await {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err("Kafka does not answer".into()),
        }
    }

    async fn send_creation(&self, entry: &TopicEntry, name: &str) -> Result<(), String> {
        let needed = entry.pipeline.router.needed_partitions();
        let partitions = (needed > 0 && !entry.settings.follows_kafka()).then_some(needed);
        if let Some(create) = &self.create_in_memory {
            create(name, partitions);
            return Ok(());
        }
        let create = entry.settings.create.clone().unwrap_or_default();
        let new = NewTopic {
            name,
            partitions,
            replicas: create.replicas.map(|replicas| replicas as i16),
            configs: create
                .config
                .iter()
                .map(|(name, value)| (name.as_str(), value.0.as_str()))
                .collect(),
        };
        match timeout(2 * TIMEOUT, self.client.create_topic(&new)).await {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err("it does not answer".into()),
        }
    }
}

/// Kafka takes `.` and `_` for the same character, since its metrics do.
fn collide(one: &str, other: &str) -> bool {
    let is_same = |(a, b): (u8, u8)| a == b || (b"._".contains(&a) && b"._".contains(&b));
    one.len() == other.len() && one != other && one.bytes().zip(other.bytes()).all(is_same)
}

/// It does not name the other topic, which may be another caller's.
fn collision(name: &str) -> RequestError {
    let detail = format!(
        "Kafka cannot create `{name}`, since it collides with a topic whose name differs only in `.` and `_`"
    );
    RequestError::new(ErrorCode::Unroutable, detail)
}

impl Listing {
    fn collision(&self, name: &str) -> Result<(), RequestError> {
        if self.names.keys().any(|other| collide(name, other)) {
            return Err(collision(name));
        }
        Ok(())
    }

    fn check_creation(
        &self,
        config: &Config,
        entry: &TopicEntry,
        names: &[&str],
    ) -> Result<(), RequestError> {
        names.iter().try_for_each(|name| self.collision(name))?;
        if let Some((at, error)) = self.creation_errors.get(&entry.name)
            && system::elapsed(*at) < FRESH_FOR
        {
            return Err(error.clone());
        }
        let unlisted = self
            .creating
            .keys()
            .filter(|other| !self.names.contains_key(*other));
        let others = self
            .names
            .keys()
            .chain(unlisted)
            .filter(|other| !names.contains(&other.as_str()));
        let limit = entry.settings.topic_limit();
        let count = others
            .filter(|other| config.entry_name(other) == Some(&entry.name))
            .count();
        if count + names.len() > limit {
            reject!(
                TooManyTopics,
                "Kafka has {count} topics that match `{}`, and {} more would pass its `max_topics` of {limit}",
                entry.name,
                names.len()
            );
        }
        Ok(())
    }
}
