//! The task that gives the `Sender` its time and its input, and carries out its actions.

use std::{pin::pin, sync::Arc, time::Duration};

use slotmap::SecondaryMap;
use tokio::sync::{mpsc, oneshot};

use super::{
    Admitted, StartRecovery,
    connections::{Completed, Connections},
    core::{
        Action, Counts, Now, PartitionOverloaded, Partitions, PendingEvents, RequestId, Sender,
        SenderSettings, TopicKey,
    },
};
use crate::{
    config::Config,
    kafka::{CachedTopic, MetadataCache},
    model::{Attempt, Target},
    system,
    telemetry::metrics::{Metrics, UNLABELLED, WriteCounters},
};

/// After this many commands in a row, the `Sender` gets to send.
const MAX_COMMANDS_PER_STEP: usize = 1024;

type Reply = oneshot::Sender<Result<Vec<Attempt>, PartitionOverloaded>>;

/// What a request holds until all its events are decided: its memory, and what a move waits for.
type Kept = (Arc<Admitted>, Option<Arc<dyn Send + Sync>>);
/// Says whether it wants to look again.
type Watcher = Box<dyn FnMut(&Partitions, Now) -> bool + Send>;

pub enum Command {
    Submit {
        pending: PendingEvents,
        kept: Kept,
        reply: Reply,
    },
    Call(Box<dyn FnOnce(&mut Task) + Send>),
}

/// The part of the configuration file that concerns the producer.
#[derive(Clone, Copy)]
pub struct ProducerConfig {
    max_connections_per_broker: usize,
    abandon_after: Duration,
    first_produce_timeout: Duration,
}

impl From<&Config> for ProducerConfig {
    fn from(config: &Config) -> Self {
        Self {
            max_connections_per_broker: config.kafka.producers,
            abandon_after: config.abandon_after.0,
            first_produce_timeout: config.kafka.first_produce_timeout.0,
        }
    }
}

impl ProducerConfig {
    fn sender_settings(self, metadata: &MetadataCache) -> SenderSettings {
        let connector = metadata.client().connector();
        SenderSettings {
            max_connections_per_broker: self.max_connections_per_broker,
            abandon_after: self.abandon_after,
            first_produce_timeout: self.first_produce_timeout,
            retry: connector.retry,
            reconnect: connector.reconnect,
        }
    }
}

struct Topic {
    cached: Arc<CachedTopic>,
    /// The version of the topic's state that the `Sender` has.
    version: u64,
    counters: WriteCounters,
    start_recovery: Option<StartRecovery>,
}

struct Request {
    topic: TopicKey,
    reply: Option<Reply>,
    _kept: Kept,
}

pub struct Task {
    sender: Sender,
    connections: Connections,
    metadata: Arc<MetadataCache>,
    metrics: Arc<Metrics>,
    topics: SecondaryMap<TopicKey, Topic>,
    requests: SecondaryMap<RequestId, Request>,
    watchers: Vec<Watcher>,
}

pub fn now() -> Now {
    Now {
        instant: system::now(),
        epoch_ms: system::epoch_ms(),
    }
}

impl Task {
    pub fn new(config: &Config, metadata: Arc<MetadataCache>, metrics: Arc<Metrics>) -> Self {
        metrics.replacements.with_label_values(UNLABELLED);
        metrics.throttled_seconds.with_label_values(UNLABELLED);
        Self {
            sender: Sender::new(
                ProducerConfig::from(config).sender_settings(&metadata),
                now(),
            ),
            connections: Connections::new(metadata.client().clone()),
            metadata,
            metrics,
            topics: SecondaryMap::new(),
            requests: SecondaryMap::new(),
            watchers: Vec::new(),
        }
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut metadata_changes = self.metadata.changes();
        let mut alarm = pin!(tokio::time::sleep(Duration::ZERO));
        let mut received = Vec::new();
        let mut has_obeyed = false;
        loop {
            // Looked at on every turn, since a busy producer would never get to the last branch below.
            if metadata_changes.has_changed().unwrap_or(false) {
                metadata_changes.mark_unchanged();
                self.pass_on_metadata();
            }
            let now = now();
            self.sender.advance(now);
            while let Some(action) = self.sender.next_action() {
                self.carry_out(action);
            }
            let partitions = self.sender.partitions();
            self.watchers.retain_mut(|watcher| watcher(partitions, now));
            self.connections.close_spent();
            let wake_up = self.sender.next_wake_up().into();
            if alarm.deadline() != wake_up {
                alarm.as_mut().reset(wake_up);
            }
            // Callers that are ready go first. Each would otherwise wake this task for a step of its own.
            if std::mem::take(&mut has_obeyed) {
                tokio::task::yield_now().await;
            }
            tokio::select! {
                biased;
                completed = self.connections.next_completed() => self.on_completed(completed),
                count = commands.recv_many(&mut received, MAX_COMMANDS_PER_STEP) => {
                    if count == 0 {
                        return;
                    }
                    self.obey_all(&mut received);
                    has_obeyed = true;
                }
                () = &mut alarm => {}
                _ = metadata_changes.changed() => self.pass_on_metadata(),
            }
        }
    }

    pub fn partitions(&mut self) -> &mut Partitions {
        self.sender.partitions()
    }

    pub fn add_watcher(&mut self, watcher: Watcher) {
        self.watchers.push(watcher);
    }

    pub fn configure(&mut self, config: ProducerConfig) {
        self.sender
            .partitions()
            .set_settings(config.sender_settings(&self.metadata));
        if self.connections.follow_settings() {
            self.drop_producer_ids("the settings for Kafka have changed");
        }
    }

    fn drop_producer_ids(&mut self, cause: &str) {
        tracing::info!(
            cause,
            "the producer id is dropped, since it may not be this cluster's"
        );
        self.metrics
            .replacements
            .with_label_values(UNLABELLED)
            .inc();
        self.sender.partitions().on_cluster_changed(now());
    }

    pub fn add_topic(&mut self, cached: Arc<CachedTopic>, label: Arc<str>) -> TopicKey {
        let state = cached.state();
        let version = state.version;
        let key = self
            .sender
            .partitions()
            .add_topic(cached.name().clone(), state);
        let counters = WriteCounters::new(self.metrics.clone(), label);
        self.topics.insert(
            key,
            Topic {
                cached,
                version,
                counters,
                start_recovery: None,
            },
        );
        key
    }

    pub fn set_label(&mut self, key: TopicKey, label: Arc<str>) {
        if let Some(topic) = self.topics.get_mut(key) {
            topic.counters = WriteCounters::new(self.metrics.clone(), label);
        }
    }

    pub fn remove_topic(&mut self, key: TopicKey) {
        self.sender.partitions().remove_topic(key, now());
        self.topics.remove(key);
    }

    pub fn set_recovery(&mut self, key: TopicKey, start: Option<StartRecovery>) {
        if let Some(topic) = self.topics.get_mut(key) {
            topic.start_recovery = start;
        }
    }

    fn obey_all(&mut self, received: &mut Vec<Command>) {
        // The clock is read after the commands have arrived. An earlier reading could date a request before a check
        // of the log that it must not rely on.
        let now = now();
        for command in received.drain(..) {
            self.obey(command, now);
        }
    }

    fn obey(&mut self, command: Command, now: Now) {
        match command {
            Command::Call(call) => call(self),
            Command::Submit {
                pending,
                kept,
                reply,
            } => {
                let topic = pending.topics[Target::Own as usize];
                match self.sender.submit(pending, now) {
                    Ok(id) => {
                        self.requests.insert(
                            id,
                            Request {
                                topic,
                                reply: Some(reply),
                                _kept: kept,
                            },
                        );
                    }
                    Err(overloaded) => {
                        reply.send(Err(overloaded)).ok();
                    }
                }
            }
        }
    }

    fn pass_on_metadata(&mut self) {
        for (key, topic) in &mut self.topics {
            let state = topic.cached.state();
            if state.version != topic.version {
                topic.version = state.version;
                self.sender.partitions().on_metadata(key, state, now());
            }
        }
    }

    fn on_completed(&mut self, completed: Completed) {
        match completed {
            Completed::Response { id, result } => {
                if !result.throttle.is_zero() {
                    self.metrics
                        .throttled_seconds
                        .with_label_values(UNLABELLED)
                        .inc_by(result.throttle.as_secs_f64());
                    self.metadata
                        .client()
                        .health()
                        .report_throttle(result.throttle);
                }
                self.sender.on_response(id, result, now());
            }
            Completed::Connected {
                broker,
                round_trip,
                producer,
            } => self.sender.on_connected(broker, round_trip, producer),
            Completed::ConnectFailed { broker } => self.sender.on_connect_failed(broker, now()),
            Completed::ClusterChanged { broker } => {
                self.drop_producer_ids("a broker describes a topic differently than before");
                self.sender.on_connect_failed(broker, now());
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Connect {
                broker,
                needs_producer_id,
                topic,
            } => self.connections.connect(broker, needs_producer_id, topic),
            Action::Produce {
                id,
                broker,
                produce,
            } => self.connections.produce(id, broker, produce),
            Action::Recover(recovery) => {
                if let Some(start) = self
                    .topics
                    .get(recovery.topic)
                    .and_then(|topic| topic.start_recovery.as_ref())
                {
                    start(recovery);
                }
            }
            Action::RefreshMetadata { with_configs: true } => {
                self.metadata.request_refresh_with_configs()
            }
            Action::RefreshMetadata {
                with_configs: false,
            } => self.metadata.request_refresh(),
            Action::Answer { request, attempts } => {
                if let Some(reply) = self
                    .requests
                    .get_mut(request)
                    .and_then(|request| request.reply.take())
                {
                    reply.send(Ok(attempts)).ok();
                }
            }
            Action::Release {
                request,
                late_outcomes,
            } => {
                if let Some(topic) = self
                    .requests
                    .remove(request)
                    .and_then(|request| self.topics.get(request.topic))
                {
                    topic.counters.count_late_outcomes(late_outcomes);
                }
            }
            Action::Count {
                topic,
                partition,
                counts,
            } => self.count(topic, partition, counts),
        }
    }

    fn count(&mut self, topic: TopicKey, partition: u32, counts: Counts) {
        if counts.new_epochs > 0 {
            self.metrics
                .replacements
                .with_label_values(UNLABELLED)
                .inc_by(counts.new_epochs);
        }
        let Some(topic) = self.topics.get_mut(topic) else {
            return;
        };
        if counts.new_epochs > 0 {
            tracing::warn!(
                topic = &**topic.cached.name(),
                partition,
                "a batch failed, so the partition goes on under a new epoch"
            );
        }
        topic.counters.count_written(
            partition,
            counts.batches,
            counts.written_events,
            counts.written_bytes,
        );
        topic
            .counters
            .count_filtered(counts.duplicates, counts.late_events);
    }
}
