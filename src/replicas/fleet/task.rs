//! The fleet's tasks: one lets the core act on every change, one reads the fleet topic, and one reports the load.

use std::{sync::Arc, time::Duration};

use super::{
    Fleet,
    core::Purpose,
    fleet_topic::{Position, ReadError},
};
use crate::{kafka::Fetched, system, tasks};

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);
const WARN_AFTER: Duration = Duration::from_secs(3);
const PAUSE_BEFORE_CREATING_AGAIN: Duration = Duration::from_secs(1);

impl Fleet {
    pub(super) fn start_tasks(self: &Arc<Self>) {
        tasks::spawn_supervised("fleet", self.clone().keep_advancing());
        tasks::spawn_supervised("fleet reader", self.clone().keep_reading());
        tasks::spawn_supervised("fleet loads", self.clone().keep_reporting());
    }

    async fn keep_advancing(self: Arc<Self>) {
        let mut metadata = self.registry.metadata.changes();
        let mut drained = self.registry.budget.drained();
        // Nothing is said before the first file is known, so that the first heartbeat claims its topics.
        self.changed.notified().await;
        loop {
            let wake_up = {
                let mut state = self.state.lock();
                self.advance(&mut state);
                state.replica.next_wake_up(system::now())
            };
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                _ = metadata.changed() => {}
                _ = drained.changed() => {}
                () = tokio::time::sleep_until(wake_up.into()) => {}
            }
        }
    }

    pub(super) fn start_writing(
        self: &Arc<Self>,
        purpose: Purpose,
        records: Vec<(String, Option<Vec<u8>>)>,
    ) {
        let fleet = self.clone();
        tasks::spawn_supervised("fleet writer", async move {
            let is_written = match purpose {
                Purpose::Heartbeat | Purpose::Upkeep => fleet.topic.write(records).await,
                Purpose::Proposal | Purpose::Restoration => {
                    fleet.topic.write_in_order(records).await
                }
            };
            fleet.update(|state| state.replica.on_written(purpose, is_written, system::now()));
        });
    }

    async fn keep_reading(self: Arc<Self>) {
        let mut position = Position::default();
        loop {
            match self.topic.read(&mut position).await {
                Ok(fetched) => self.apply(&fetched),
                Err(ReadError::Unavailable(cause)) => {
                    self.set_read_error(Some(cause));
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
                Err(ReadError::Missing) => {
                    if let Err(cause) = self.topic.create_if_missing().await {
                        self.set_read_error(Some(cause));
                        tokio::time::sleep(PAUSE_BEFORE_CREATING_AGAIN).await;
                    }
                }
                Err(ReadError::Replaced) => {
                    tracing::error!(
                        topic = self.topic.name(),
                        "the fleet topic was deleted, so this replica writes again what it held"
                    );
                    position = Position::default();
                    self.update(|state| state.replica.on_new_log(system::now()));
                }
            }
        }
    }

    fn set_read_error(&self, error: Option<String>) {
        let mut state = self.state.lock();
        // A fleet topic that has just been created has no leader for a moment.
        let since = error
            .as_ref()
            .map(|_| state.failing_since.unwrap_or_else(system::now));
        state.failing_since = since;
        let lasting = error
            .clone()
            .filter(|_| since.is_some_and(|since| system::elapsed(since) >= WARN_AFTER));
        if std::mem::replace(&mut state.logged_error, lasting.clone()) != lasting
            && let Some(cause) = &lasting
        {
            tracing::warn!("{}", state.replica.explain(cause));
        }
        if state.replica.read_error != error {
            state.replica.read_error = error;
            self.changed.notify_one();
        }
    }

    fn apply(&self, fetched: &Fetched) {
        self.set_read_error(None);
        if fetched.offsets.is_empty() {
            return;
        }
        self.update(|state| {
            let now = system::now();
            for record in fetched.records() {
                let key = String::from_utf8_lossy(record.key.unwrap_or_default());
                state
                    .replica
                    .log
                    .apply(&key, record.value, record.timestamp, now);
            }
            state.replica.on_read(now);
        });
    }
}
