//! The one task that starts, changes and stops topics when no request or reload does.
//!
//! A topic is started by the file or by its first request. It leaves the snapshot when the file drops it, when it has
//! been idle, or when Kafka has deleted it. The registry stops it once its last request has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::OptionFuture;

use super::{Gateway, Snapshot, WhenMissing};
use crate::{kafka::TopicState, system, topics::ServedTopic};

/// Neither Kafka nor the schema registry announces that what a topic lacks has arrived.
const TRY_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// Topics that fall idle about the same time are stopped together.
const IDLE_GRACE: Duration = Duration::from_millis(250);
const CREATE_AGAIN_AFTER: Duration = Duration::from_secs(10);
const NEVER: Duration = Duration::from_secs(86_400);

impl Gateway {
    pub(super) async fn tend_topics(self: Arc<Self>) {
        let mut metadata = self.registry.metadata.changes();
        let mut drained = self.registry.budget.drained();
        let mut deferring = self.fleet.as_ref().map(|fleet| fleet.deferring_topics());
        let mut creations = BTreeMap::new();
        loop {
            let with_deferrals = deferring
                .as_mut()
                .map(|names| names.borrow_and_update().clone());
            let all_run = self.start_exact_names().await
                & self
                    .start_deferring(with_deferrals.unwrap_or_default())
                    .await;
            self.create_overflow_topics(&mut creations).await;
            let all_follow = self.follow_partition_counts().await;
            self.retire_topics().await;
            self.registry.stop_unused().await;
            self.keep_schemas();
            let pause = if all_run && all_follow && creations.is_empty() {
                NEVER
            } else {
                TRY_AGAIN_AFTER
            };
            let idle_at = self
                .snapshot()
                .topics
                .values()
                .filter_map(|served| idle_at(served))
                .min();
            let now = system::now();
            let wake_up = idle_at.map_or(now + pause, |at| {
                (at.max(now) + IDLE_GRACE).min(now + pause)
            });
            let deferring_changed =
                OptionFuture::from(deferring.as_mut().map(|names| names.changed()));
            tokio::select! {
                biased;
                () = self.topics_changed.notified() => {}
                _ = metadata.changed() => {}
                _ = drained.changed() => {}
                Some(_) = deferring_changed => {}
                () = tokio::time::sleep_until(wake_up.into()) => {}
            }
        }
    }

    /// Starts the entries with an exact name that need an answer from outside first. Says whether all run.
    pub(super) async fn start_exact_names(self: &Arc<Self>) -> bool {
        let snapshot = self.snapshot();
        let mut all_run = true;
        for (name, entry) in &snapshot.loaded.entries {
            if !entry.is_pattern() && !snapshot.topics.contains_key(name) {
                self.start_topic(name, WhenMissing::Report).await.ok();
                all_run &= self.borrow_snapshot().topics.contains_key(name);
            }
        }
        all_run
    }

    /// A pattern's topic whose events wait needs a copier, even if no request comes. Says whether all run.
    async fn start_deferring(self: &Arc<Self>, names: BTreeSet<String>) -> bool {
        let snapshot = self.snapshot();
        let mut all_run = true;
        for name in &names {
            if snapshot
                .loaded
                .entry_for(name)
                .is_some_and(|entry| entry.settings.overflow.is_some())
            {
                let started = self.start_topic(name, WhenMissing::Report).await;
                all_run &= !started.is_err_and(|error| error.code.retryable());
            }
        }
        all_run
    }

    /// `attempts` has, for each one that is missing, when its creation was last tried, and why that failed.
    async fn create_overflow_topics(
        &self,
        attempts: &mut BTreeMap<String, (Instant, Option<String>)>,
    ) {
        let earlier = std::mem::take(attempts);
        for served in self.snapshot().topics.values() {
            let state = served.topic().state();
            let Some(overflow) = served.overflow.as_ref().filter(|overflow| {
                overflow.topic.cached().is_missing() && state.description.is_ok()
            }) else {
                continue;
            };
            let name = overflow.topic.name();
            let mut attempt = earlier.get(name).cloned();
            if attempt
                .as_ref()
                .is_none_or(|(at, _)| system::elapsed(*at) >= CREATE_AGAIN_AFTER)
            {
                let error = self
                    .cluster_topics
                    .create_overflow(name, &state)
                    .await
                    .err();
                if let Some(cause) = error
                    .as_ref()
                    .filter(|_| attempt.is_none_or(|(_, last)| last != error))
                {
                    tracing::warn!(
                        topic = name,
                        cause,
                        "the overflow topic cannot be created, so no key is deferred"
                    );
                }
                attempt = Some((system::now(), error));
                self.registry.metadata.request_refresh();
            }
            attempts.extend(attempt.map(|attempt| (name.to_owned(), attempt)));
        }
    }

    /// A topic that follows Kafka's count wants a new routing as soon as that changes. Says whether all do.
    async fn follow_partition_counts(&self) -> bool {
        let _changing = self.changing.lock().await;
        let before = self.snapshot();
        let mut all_follow = true;
        for (name, served) in before.topics.iter().filter(|_| self.fleet.is_some()) {
            let entry = &before.loaded.entries[&served.entry.name];
            let state = served.topic().state();
            let count = state.partition_count();
            if !entry.settings.follows_kafka()
                || count.is_none()
                || count == served.entry.settings.partition_count()
            {
                continue;
            }
            match self.complete(&before.loaded, entry, name, &state).await {
                Ok(entry) => {
                    self.put_in_snapshot(&self.snapshot(), name, &entry, TopicState::clone(&state))
                        .await
                }
                Err(_) => all_follow = false,
            }
        }
        all_follow
    }

    fn keep_schemas(&self) {
        let snapshot = self.snapshot();
        if let Some(schemas) = &snapshot.loaded.schemas {
            let topics = snapshot.topics.iter();
            schemas.keep_for(
                topics.map(|(name, served)| (name.as_str(), &served.entry.settings.schema)),
            );
        }
    }

    fn is_idle(&self, served: &ServedTopic) -> bool {
        let is_moving = || {
            self.fleet
                .as_ref()
                .is_some_and(|fleet| fleet.is_moving(served.topic().name()))
        };
        idle_at(served).is_some_and(|at| system::now() >= at)
            && served.topic().queued_bytes() == 0
            && !is_moving()
    }

    /// Takes the topics that are idle or deleted out of the snapshot.
    async fn retire_topics(&self) {
        let _changing = self.changing.lock().await;
        let current = self.snapshot();
        let mut retiring = Vec::from_iter(&current.topics);
        retiring.retain(|(_, served)| current.is_deleted(served) || self.is_idle(served));
        if retiring.is_empty() {
            return;
        }
        self.current.store(Arc::new(current.without(&retiring)));
        // A request takes memory and then looks the topic up again. So one that has found it holds memory by now,
        // and the topic stays for its sake. Any later one waits for this lock and starts the topic again.
        retiring
            .retain(|(_, served)| current.is_deleted(served) || served.topic().queued_bytes() == 0);
        for &(name, served) in &retiring {
            if current.is_deleted(served) {
                self.cluster_topics.forget(name);
                self.guarded.lock().remove(name);
            }
            if let Some(fleet) = &self.fleet {
                fleet.remove_topic(name);
            }
            self.registry.release(name).await;
        }
        self.current.store(Arc::new(current.without(&retiring)));
    }
}

/// When the topic may be stopped, if no further request comes.
fn idle_at(served: &ServedTopic) -> Option<Instant> {
    let limit = served
        .entry
        .is_pattern()
        .then(|| served.entry.settings.idle_limit().0)?;
    Some(served.topic().used_at() + limit)
}

impl Snapshot {
    /// A topic that started on demand starts again in the same way.
    fn is_deleted(&self, served: &ServedTopic) -> bool {
        let entry = &self.loaded.entries[&served.entry.name];
        served.topic().cached().is_missing() && entry.settings.starts_on_demand(&entry.name)
    }

    fn without(&self, topics: &[(&String, &Arc<ServedTopic>)]) -> Self {
        let mut next = self.clone();
        for (name, _) in topics {
            next.topics.remove(*name);
            next.gates.remove(*name);
        }
        next
    }
}
