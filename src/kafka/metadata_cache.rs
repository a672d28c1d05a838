//! The gateway's copy of what Kafka last said about its topics. Requests never wait for a fresher one.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{
    Address, Client, ClientSettings, KafkaError, PartitionLog, TopicDescription, TopicId,
    TopicLimits,
    error::within,
    log::offsets_by_leader,
    metadata::{ClusterMetadata, TopicConfigs, TopicError},
};
use crate::{
    config::Assumed,
    model::{ErrorCode, RequestError},
    system, tasks,
};

const HEALTHY_INTERVAL: Duration = Duration::from_secs(5);
const TROUBLED_INTERVAL: Duration = Duration::from_millis(500);
/// However often a refresh is requested, the cluster gets this much rest.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// Each time, an audit log such as CloudTrail records every right that the gateway lacks and does not need.
const RIGHTS_INTERVAL: Duration = Duration::from_secs(3600);
const CONFIGS_INTERVAL: Duration = Duration::from_secs(30);
/// Brokers learn of a new topic one after another, so for this long one that lacks it is taken to be behind.
const NEW_TOPIC_GRACE: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(6);

/// One topic at one moment.
#[derive(Clone)]
pub struct TopicState {
    pub description: Result<TopicDescription, RequestError>,
    /// Empty where they cannot be read.
    pub configs: Arc<TopicConfigs>,
    pub limits: TopicLimits,
    /// One entry for each partition in Kafka.
    pub writable: Vec<bool>,
    /// Counts the changes, so that a reader can tell whether it has seen this state.
    pub version: u64,
    assumed: Assumed,
}

impl TopicState {
    pub fn new(
        description: Result<TopicDescription, RequestError>,
        configs: Arc<TopicConfigs>,
        assumed: Assumed,
    ) -> Self {
        let limits = TopicLimits::new(&configs, &assumed);
        let partitions = description
            .iter()
            .flat_map(|description| &description.partitions);
        let writable = partitions
            .map(|partition| limits.can_write(partition))
            .collect();
        Self {
            description,
            configs,
            limits,
            writable,
            version: 0,
            assumed,
        }
    }

    pub fn leader(&self, partition: u32) -> Option<&Address> {
        self.description.as_ref().ok()?.leader(partition)
    }

    pub fn id(&self) -> Option<TopicId> {
        self.description.as_ref().ok()?.id
    }

    pub fn is_writable(&self, partition: u32) -> bool {
        self.writable.get(partition as usize) == Some(&true)
    }

    /// The partition count in Kafka, if it is known.
    pub fn partition_count(&self) -> Option<u32> {
        self.description
            .as_ref()
            .ok()
            .map(|description| description.partitions.len() as u32)
    }

    fn is_healthy(&self) -> bool {
        self.description.is_ok() && !self.writable.contains(&false)
    }

    fn is_unseen(&self) -> bool {
        self.description
            .as_ref()
            .is_err_and(|error| error.code == ErrorCode::KafkaUnavailable)
    }
}

/// A topic that the cache keeps fresh.
pub struct CachedTopic {
    name: Arc<str>,
    state: ArcSwap<TopicState>,
    added_at: Instant,
    is_missing: AtomicBool,
    /// Set where the topic's user says itself what its absence means.
    is_quiet: AtomicBool,
}

impl CachedTopic {
    /// One that no cache keeps fresh.
    pub fn new(name: &str, state: TopicState) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            state: ArcSwap::from_pointee(state),
            added_at: system::now(),
            is_missing: AtomicBool::new(false),
            is_quiet: AtomicBool::new(false),
        })
    }

    pub fn do_not_warn(&self) {
        self.is_quiet.store(true, Ordering::Relaxed);
    }

    /// Whether Kafka last said that there is no such topic.
    pub fn is_missing(&self) -> bool {
        self.is_missing.load(Ordering::Relaxed)
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn state(&self) -> Arc<TopicState> {
        self.state.load_full()
    }

    /// Faster than [`Self::state`], since it leaves the shared reference count alone. A thread has only a few
    /// such fast borrows at a time, so none should be held across an `await`.
    pub fn borrow_state(&self) -> Guard<Arc<TopicState>> {
        self.state.load()
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> RequestError {
        RequestError::new(
            ErrorCode::TopicUnavailable,
            format!("the topic `{}` is unavailable: {cause}", self.name),
        )
    }

    /// Only under the cache's lock, or one writer could undo another's change. Says whether anything changed.
    fn replace(&self, mut new: TopicState) -> bool {
        let old = self.state();
        if new.description == old.description
            && new.configs == old.configs
            && new.assumed == old.assumed
        {
            return false;
        }
        new.version = old.version + 1;
        self.state.store(Arc::new(new));
        true
    }
}

#[derive(Clone, Default)]
pub struct ClusterState {
    /// Whether the last request for metadata was answered.
    pub is_up: bool,
    pub was_ever_up: bool,
    /// When the last request that was answered was sent.
    pub asked_at: Option<Instant>,
    pub brokers: Vec<i32>,
    pub id: Option<String>,
}

#[derive(Default)]
struct Cache {
    topics: BTreeMap<String, Arc<CachedTopic>>,
    cluster: ClusterState,
    refreshes_started: u64,
    configs_read_at: Option<Instant>,
    rights_read_at: Option<Instant>,
}

pub struct MetadataCache {
    client: Arc<Client>,
    cache: Mutex<Cache>,
    refresh_requested: Notify,
    refreshes_finished: watch::Sender<u64>,
    changed: watch::Sender<()>,
}

impl MetadataCache {
    pub fn start(client: Arc<Client>) -> Arc<Self> {
        let cache = Arc::new(Self {
            client,
            cache: Mutex::default(),
            refresh_requested: Notify::new(),
            refreshes_finished: watch::Sender::new(0),
            changed: watch::Sender::new(()),
        });
        tasks::spawn_supervised("metadata", cache.clone().run());
        cache
    }

    pub fn client(&self) -> &Arc<Client> {
        &self.client
    }

    pub fn cluster(&self) -> ClusterState {
        self.cache.lock().cluster.clone()
    }

    /// Signals every change of a topic's state.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn add_topic(&self, name: &str) -> Arc<CachedTopic> {
        let unseen = RequestError::new(ErrorCode::KafkaUnavailable, "Kafka has not answered yet");
        let state = TopicState::new(Err(unseen), Arc::default(), Assumed::default());
        let topic = self.add_known_topic(name, state);
        self.refresh_requested.notify_one();
        topic
    }

    /// For a topic that Kafka has just described. Starting it then costs no refresh of all the others.
    pub fn add_known_topic(&self, name: &str, state: TopicState) -> Arc<CachedTopic> {
        let topic = CachedTopic::new(name, state);
        self.cache
            .lock()
            .topics
            .insert(name.to_owned(), topic.clone());
        topic
    }

    pub fn remove_topic(&self, name: &str) {
        self.cache.lock().topics.remove(name);
    }

    /// Sets the limits that apply where the topic's configuration cannot be read.
    pub fn assume(&self, topic: &CachedTopic, assumed: Assumed) {
        let _cache = self.cache.lock();
        let old = topic.state();
        if topic.replace(TopicState::new(
            old.description.clone(),
            old.configs.clone(),
            assumed,
        )) {
            self.changed.send_replace(());
        }
    }

    /// The partition at the leader that is cached.
    pub fn partition_log(
        &self,
        topic: &CachedTopic,
        partition: u32,
    ) -> Result<PartitionLog, KafkaError> {
        let leader = topic
            .state()
            .leader(partition)
            .ok_or(KafkaError::NoLeader)?
            .clone();
        Ok(PartitionLog {
            client: self.client.clone(),
            leader,
            topic: topic.name.clone(),
            partition,
        })
    }

    /// The offsets that these partitions hold now, by the leaders that are cached.
    pub async fn offsets(
        &self,
        topic: &CachedTopic,
        partitions: impl IntoIterator<Item = u32>,
    ) -> Result<BTreeMap<u32, Range<i64>>, KafkaError> {
        let state = topic.state();
        let description = state.description.as_ref().or(Err(KafkaError::NoLeader))?;
        let offsets = offsets_by_leader(&self.client, &topic.name, description, partitions).await;
        offsets.inspect_err(|_| self.request_refresh())
    }

    /// After an error that a leader's move would explain. The broker that described the leaders may be the one
    /// that is cut off, so another is asked.
    pub fn request_refresh(&self) {
        self.client.prefer_another_broker();
        self.refresh_requested.notify_one();
    }

    /// After an error that a change of a topic's configuration or rights would explain.
    pub fn request_refresh_with_configs(&self) {
        let mut cache = self.cache.lock();
        cache.configs_read_at = None;
        cache.rights_read_at = None;
        drop(cache);
        self.request_refresh();
    }

    /// Waits for a refresh that begins after this call, whether or not it succeeds.
    pub async fn refresh(&self) {
        let awaited = self.cache.lock().refreshes_started + 1;
        self.request_refresh();
        self.refreshes_finished
            .subscribe()
            .wait_for(|finished| *finished >= awaited)
            .await
            .ok();
    }

    /// A client with new settings, if they may take over: they work, or the ones in force fail as well.
    /// A mistyped port or password would otherwise stop every write of a healthy gateway.
    pub async fn try_settings(&self, settings: &ClientSettings) -> Result<Arc<Client>, KafkaError> {
        if settings.hash() == self.client.connector().settings_hash {
            return Ok(self.client.clone());
        }
        let candidate = Client::new(settings)?;
        let Err(error) = within(TIMEOUT, candidate.metadata(Some(&[]))).await else {
            return Ok(candidate);
        };
        match within(TIMEOUT, self.client.metadata(Some(&[]))).await {
            Ok(_) => Err(error),
            Err(_) => Ok(candidate),
        }
    }

    /// Goes on with the settings of a client from [`Self::try_settings`].
    pub fn adopt_settings(&self, candidate: &Client) {
        if candidate.connector().settings_hash == self.client.connector().settings_hash {
            return;
        }
        let mut cache = self.cache.lock();
        self.client.adopt_settings(candidate);
        // The new settings may lead to another cluster, so nothing more may go to the leaders that are cached.
        for topic in cache.topics.values() {
            let old = topic.state();
            let mut description = old.description.clone();
            for partition in description
                .iter_mut()
                .flat_map(|description| &mut description.partitions)
            {
                partition.leader = None;
            }
            topic.replace(TopicState::new(
                description,
                old.configs.clone(),
                old.assumed,
            ));
        }
        cache.configs_read_at = None;
        cache.rights_read_at = None;
        self.changed.send_replace(());
        self.refresh_requested.notify_one();
    }

    async fn run(self: Arc<Self>) {
        let mut interval = HEALTHY_INTERVAL;
        loop {
            tokio::time::timeout(interval, self.refresh_requested.notified())
                .await
                .ok();
            let topics: Vec<_> = {
                let mut cache = self.cache.lock();
                cache.refreshes_started += 1;
                cache.topics.values().cloned().collect()
            };
            let result = self.refresh_topics(&topics).await;
            if let Err(error) = &result {
                self.record_outage(&topics, error);
            }
            let is_healthy =
                result.is_ok() && topics.iter().all(|topic| topic.state().is_healthy());
            interval = if is_healthy {
                HEALTHY_INTERVAL
            } else {
                TROUBLED_INTERVAL
            };
            if !is_healthy {
                self.client.prefer_another_broker();
            }
            self.refreshes_finished
                .send_modify(|finished| *finished += 1);
            self.client.close_spent();
            tokio::time::sleep(MIN_INTERVAL).await;
        }
    }

    async fn refresh_topics(&self, topics: &[Arc<CachedTopic>]) -> Result<(), KafkaError> {
        let settings_hash = self.client.connector().settings_hash;
        let asked_at = system::now();
        let names: Vec<_> = topics.iter().map(|topic| topic.name.to_string()).collect();
        let mut metadata = within(
            TIMEOUT,
            self.client
                .ask_any(|broker| self.metadata_unless_stale(broker, topics, &names)),
        )
        .await?;
        self.add_rights(topics, &mut metadata).await?;
        let mut configs = self.configs_if_due(topics, &metadata).await;

        let mut cache = self.cache.lock();
        if settings_hash != self.client.connector().settings_hash {
            return Ok(());
        }
        self.client
            .learn_brokers(&Vec::from_iter(metadata.brokers.values().cloned()));
        cache.cluster = ClusterState {
            is_up: true,
            was_ever_up: true,
            asked_at: Some(asked_at),
            brokers: metadata.brokers.into_keys().collect(),
            id: metadata.cluster_id,
        };
        for topic in topics {
            let old = topic.state();
            let described = metadata
                .topics
                .remove(&*topic.name)
                .unwrap_or(Err(TopicError::Missing));
            let is_missing = described == Err(TopicError::Missing);
            if is_missing
                && old.description.is_ok()
                && system::elapsed(topic.added_at) < NEW_TOPIC_GRACE
            {
                continue;
            }
            topic.is_missing.store(is_missing, Ordering::Relaxed);
            let description = described
                .and_then(TopicDescription::require_write)
                .map_err(|cause| topic.unavailable(cause));
            if let Err(error) = &description
                && description != old.description
                && !topic.is_quiet.load(Ordering::Relaxed)
            {
                tracing::warn!(
                    cause = error.detail,
                    "a topic answers 503 until this is mended"
                );
            }
            let configs = configs
                .remove(&*topic.name)
                .map_or_else(|| old.configs.clone(), Arc::new);
            if topic.replace(TopicState::new(description, configs, old.assumed)) {
                self.changed.send_replace(());
            }
        }
        Ok(())
    }

    async fn metadata_unless_stale(
        &self,
        broker: Address,
        topics: &[Arc<CachedTopic>],
        names: &[String],
    ) -> Result<ClusterMetadata, KafkaError> {
        let metadata = self
            .client
            .metadata_from(broker, Some(names), false)
            .await?;
        for topic in topics {
            if let (Some(Ok(new)), Ok(known)) = (
                metadata.topics.get(&*topic.name),
                &topic.state().description,
            ) && new.is_older_than(known)
            {
                return Err(KafkaError::StaleMetadata);
            }
        }
        Ok(metadata)
    }

    /// Asks for every topic's rights seldom, and at once for those of a topic that is new or unavailable.
    async fn add_rights(
        &self,
        topics: &[Arc<CachedTopic>],
        metadata: &mut ClusterMetadata,
    ) -> Result<(), KafkaError> {
        let read_at = self.cache.lock().rights_read_at;
        let all_are_due = read_at.is_none_or(|read_at| system::elapsed(read_at) >= RIGHTS_INTERVAL);
        let mut names = Vec::new();
        for topic in topics {
            let Some(Ok(described)) = metadata.topics.get_mut(&*topic.name) else {
                continue;
            };
            match &topic.state().description {
                Ok(known) if known.id == described.id && !all_are_due => {
                    described.rights = known.rights
                }
                _ => names.push(topic.name.to_string()),
            }
        }
        if names.is_empty() {
            return Ok(());
        }
        for (name, listed) in within(TIMEOUT, self.client.metadata(Some(&names)))
            .await?
            .topics
        {
            if let (Some(Ok(described)), Ok(listed)) = (metadata.topics.get_mut(&name), listed) {
                described.rights = listed.rights;
            }
        }
        if all_are_due {
            self.cache.lock().rights_read_at = Some(system::now());
        }
        Ok(())
    }

    /// Reads every topic's configuration now and then, and a new topic's at once.
    async fn configs_if_due(
        &self,
        topics: &[Arc<CachedTopic>],
        metadata: &ClusterMetadata,
    ) -> BTreeMap<String, TopicConfigs> {
        let all_are_due = {
            let mut cache = self.cache.lock();
            let is_due = cache
                .configs_read_at
                .is_none_or(|read_at| system::elapsed(read_at) >= CONFIGS_INTERVAL);
            if is_due {
                cache.configs_read_at = Some(system::now());
            }
            is_due
        };
        let mut names = Vec::new();
        for topic in topics {
            let Some(Ok(described)) = metadata.topics.get(&*topic.name) else {
                continue;
            };
            let is_known = topic
                .state()
                .description
                .as_ref()
                .is_ok_and(|known| known.id == described.id);
            if all_are_due || !is_known {
                names.push(topic.name.to_string());
            }
        }
        if names.is_empty() {
            return BTreeMap::new();
        }
        let configs = within(TIMEOUT, self.client.topic_configs(&names)).await;
        if configs.is_err() {
            self.cache.lock().configs_read_at = None;
        }
        configs.unwrap_or_default()
    }

    /// States that exist are kept: an outage moves no key and takes no replica out of service.
    fn record_outage(&self, topics: &[Arc<CachedTopic>], error: &KafkaError) {
        self.client.health().report("cannot read metadata", error);
        let mut cache = self.cache.lock();
        cache.cluster.is_up = false;
        for topic in topics {
            let old = topic.state();
            if old.is_unseen() {
                let cause = RequestError::new(
                    ErrorCode::KafkaUnavailable,
                    format!("Kafka has not answered yet: {error}"),
                );
                topic.replace(TopicState::new(
                    Err(cause),
                    old.configs.clone(),
                    old.assumed,
                ));
            }
        }
    }
}
