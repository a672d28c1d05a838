//! The idempotent producer: a task that drives the [`core::Sender`], and the handle by which others reach it.

mod connections;
pub mod core;
mod fenced;
mod task;

use std::{sync::Arc, time::Instant};

use tokio::sync::{mpsc, oneshot};

use self::{
    core::{LeaseTerm, Now, PartitionOverloaded, Partitions, PendingEvents, Recovery, TopicKey},
    task::{Command, Task},
};
pub use self::{fenced::FencedWriter, task::now};
use crate::{
    config::Config,
    kafka::{CachedTopic, MetadataCache},
    model::{Attempt, ErrorCode, Events, Outcome},
    tasks,
    telemetry::metrics::Metrics,
    write::budget::Permit,
};

/// A request's checked events. Its share of the memory budget is held for as long as anyone holds this.
pub struct Admitted {
    pub events: Arc<Events>,
    pub permit: Permit,
}

/// Some of a request's events, for this replica to write.
pub struct Submission {
    pub admitted: Arc<Admitted>,
    pub indexes: Vec<u32>,
    /// The topic of each `Target`.
    pub topics: [TopicKey; 3],
    pub deadline: Instant,
    pub lease: Option<Arc<LeaseTerm>>,
    /// Kept until Kafka has decided all the events, which can be after their answer. A move waits for that.
    pub awaited: Option<Arc<dyn Send + Sync>>,
}

/// Starts a recovery in the background. It is called on the producer's task, so it must not wait.
pub type StartRecovery = Box<dyn Fn(Recovery) + Send>;

#[derive(Clone)]
pub struct Producer {
    /// The budget bounds this channel, since every submission holds a permit.
    commands: mpsc::UnboundedSender<Command>,
}

impl Producer {
    pub fn start(config: &Config, metadata: Arc<MetadataCache>, metrics: Arc<Metrics>) -> Self {
        let (commands, received) = mpsc::unbounded_channel();
        // The task shares the HTTP server's threads, so a lone request need not change threads.
        tasks::spawn_supervised(
            "producer",
            Task::new(config, metadata, metrics).run(received),
        );
        Self { commands }
    }

    /// Queues the events now, and gives one attempt for each by the deadline.
    /// They are finished even if the future is dropped.
    pub fn submit(
        &self,
        submission: Submission,
    ) -> impl Future<Output = Result<Vec<Attempt>, PartitionOverloaded>> + use<> {
        let admitted = submission.admitted;
        let count = submission.indexes.len();
        let pending = PendingEvents {
            events: admitted.events.clone(),
            indexes: submission.indexes,
            topics: submission.topics,
            deadline: submission.deadline,
            lease: submission.lease,
            memory: admitted.permit.bytes(),
            free_memory: admitted.permit.free_bytes(),
        };
        let (reply, replied) = oneshot::channel();
        self.commands
            .send(Command::Submit {
                pending,
                kept: (admitted, submission.awaited),
                reply,
            })
            .ok();
        // The task ends only with the runtime.
        let interrupted = Attempt::Finished(Outcome::Unknown(ErrorCode::DeliveryInterrupted));
        async move {
            replied
                .await
                .unwrap_or_else(|_| Ok(vec![interrupted; count]))
        }
    }

    pub async fn configure(&self, config: &Config) {
        let config = config.into();
        self.call(move |task| task.configure(config)).await;
    }

    /// `label` is the topic's in metrics.
    pub async fn add_topic(&self, topic: Arc<CachedTopic>, label: &str) -> TopicKey {
        let label = label.into();
        self.call(|task| task.add_topic(topic, label)).await
    }

    pub async fn set_label(&self, topic: TopicKey, label: &str) {
        let label = label.into();
        self.call(move |task| task.set_label(topic, label)).await;
    }

    pub async fn remove_topic(&self, topic: TopicKey) {
        self.call(move |task| task.remove_topic(topic)).await;
    }

    pub async fn set_recovery(&self, topic: TopicKey, start: Option<StartRecovery>) {
        self.call(move |task| task.set_recovery(topic, start)).await;
    }

    /// Runs `change` on the producer's task, between two of its steps.
    pub async fn with_partitions<R: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Partitions, Now) -> R + Send + 'static,
    ) -> R {
        self.call(|task| change(task.partitions(), now())).await
    }

    /// The same, for a caller that cannot wait. It runs before whatever is submitted afterwards.
    pub fn tell(&self, change: impl FnOnce(&mut Partitions, Now) + Send + 'static) {
        let call = |task: &mut Task| change(task.partitions(), now());
        self.commands.send(Command::Call(Box::new(call))).ok();
    }

    /// Waits until `look` finds something. It runs after each of the producer's steps, so it must be quick.
    pub async fn wait_for<R: Send + 'static>(
        &self,
        look: impl Fn(&Partitions, Now) -> Option<R> + Send + 'static,
    ) -> R {
        let (reply, replied) = oneshot::channel();
        let mut reply = Some(reply);
        let watcher = move |partitions: &Partitions, now| {
            if let Some(found) = look(partitions, now)
                && let Some(reply) = reply.take()
            {
                reply.send(found).ok();
            }
            reply.as_ref().is_some_and(|reply| !reply.is_closed())
        };
        self.call(|task| task.add_watcher(Box::new(watcher))).await;
        match replied.await {
            Ok(found) => found,
            Err(_) => std::future::pending().await,
        }
    }

    async fn call<R: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Task) -> R + Send + 'static,
    ) -> R {
        let (reply, replied) = oneshot::channel();
        let command = Command::Call(Box::new(move |task| {
            reply.send(call(task)).ok();
        }));
        self.commands.send(command).ok();
        match replied.await {
            Ok(result) => result,
            // The runtime is shutting down, and will drop this future too.
            Err(_) => std::future::pending().await,
        }
    }
}
