//! This replica's part in the fleet: it reads the fleet topic, and writes its heartbeats and loads.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Fleet, State,
    core::{Heartbeat, Record},
    fleet_topic::{Position, ReadError},
};
use crate::kafka::StoredBatch;

const HEARTBEATS_PER_LEASE: u32 = 10;
/// While a topic moves, its confirmation can change with any answer from Kafka.
const MOVING_POLL: Duration = Duration::from_millis(10);
const IDLE_POLL: Duration = Duration::from_millis(250);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);
const PAUSE_BEFORE_CREATING_AGAIN: Duration = Duration::from_secs(1);
/// Of the topics that patterns serve, only the busiest are reported, or the reports would outweigh their events.
const MAX_REPORTED_PATTERN_TOPICS: usize = 50;
const REPORT_LOAD_EVERY: Duration = Duration::from_secs(5);

impl Fleet {
    pub(super) async fn take_part(self: Arc<Self>) {
        // Only a start creates the topic. A running replica that did so would hide that the routing has been lost.
        while let Err(cause) = self.topic.create_if_missing().await {
            self.set_read_error(Some(cause));
            tokio::time::sleep(PAUSE_BEFORE_CREATING_AGAIN).await;
        }
        tokio::select! {
            () = self.keep_reading() => {}
            () = self.keep_beating() => {}
            () = self.keep_tidying() => {}
        }
    }

    fn set_read_error(self: &Arc<Self>, error: Option<String>) {
        let mut state = self.state.lock();
        if state.read_error != error {
            if let Some(cause) = &error {
                tracing::warn!("{}", self.explain(cause));
            }
            state.read_error = error;
            self.follow_log(&mut state);
        }
    }

    /// Ends if the topic has been replaced.
    async fn keep_reading(self: &Arc<Self>) {
        let mut position = Position::default();
        loop {
            match self.topic.read(&mut position).await {
                Ok((batches, from)) => {
                    self.set_read_error(None);
                    if !batches.is_empty() {
                        self.apply(&batches, from);
                    }
                }
                Err(ReadError::Unavailable(cause)) => {
                    self.set_read_error(Some(cause));
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
                Err(ReadError::Replaced) => break,
            }
        }
        self.lease.lock().end();
        let mut state = self.state.lock();
        state.is_replaced = true;
        tracing::error!(
            topic = self.topic.name(),
            "the fleet topic was deleted and made again"
        );
        self.follow_log(&mut state);
    }

    fn apply(self: &Arc<Self>, batches: &[StoredBatch], from: i64) {
        let mut state = self.state.lock();
        for batch in batches.iter().filter(|batch| !batch.is_marker()) {
            for record in batch.records().filter(|record| record.offset >= from) {
                let key = String::from_utf8_lossy(record.key.unwrap_or_default());
                state.log.apply(&key, record.value, Instant::now());
            }
        }
        let read_back = state
            .log
            .members
            .get(&self.id)
            .map(|own| own.heartbeat.number);
        let mut sent_at = None;
        while let Some((_, at)) = state
            .unread_heartbeats
            .pop_front_if(|(number, _)| Some(*number) <= read_back)
        {
            sent_at = Some(at);
        }
        let Some(sent_at) = sent_at.filter(|_| !state.has_left && state.log.error().is_none())
        else {
            return self.follow_log(&mut state);
        };
        state.has_caught_up = true;
        // The gates come before the lease, or a request could pair the new lease with an old placement. And the
        // clock is read once, so that a lease that is taken for unbroken here is extended as such.
        let now = Instant::now();
        if self.lease.lock().term_at(now).is_none() {
            for followed in state.topics.values_mut() {
                followed.on_new_lease();
            }
        }
        self.follow_log(&mut state);
        self.lease.lock().extend(sent_at + self.lease_length, now);
        self.gates_changed.send_replace(());
    }

    fn heartbeat(&self, state: &State, number: u64) -> Heartbeat {
        let mut heartbeat = Heartbeat {
            number,
            name: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            lease_ms: self.lease_length.as_millis() as u64,
            ..Heartbeat::default()
        };
        for (name, followed) in &state.topics {
            if let Some(file) = &followed.file {
                heartbeat.wanted.insert(name.clone(), file.wanted());
            }
        }
        if state.lasting_error().is_none() {
            for (name, decision) in state
                .log
                .decisions()
                .filter(|(_, decision)| decision.moving.is_some())
            {
                let followed = state.topics.get(name);
                let confirmed =
                    followed.map_or(decision.version, |followed| followed.confirmed(decision));
                heartbeat.confirmed.insert(name.clone(), confirmed);
            }
        }
        heartbeat
    }

    /// Writes one at once whenever it would say something new.
    async fn keep_beating(&self) {
        let mut last = Heartbeat::default();
        let mut due_at = Instant::now();
        loop {
            let poll = if last.confirmed.is_empty() {
                IDLE_POLL
            } else {
                MOVING_POLL
            };
            tokio::time::timeout(poll, self.state_changed.notified())
                .await
                .ok();
            {
                let mut state = self.state.lock();
                let heartbeat = self.heartbeat(&state, last.number);
                if state.has_left
                    || self.topic.check().is_err()
                    || (heartbeat == last && Instant::now() < due_at)
                {
                    continue;
                }
                last = Heartbeat {
                    number: last.number + 1,
                    ..heartbeat
                };
                let now = Instant::now();
                state
                    .unread_heartbeats
                    .retain(|(_, sent_at)| now < *sent_at + self.lease_length);
                state.unread_heartbeats.push_back((last.number, now));
                due_at = now + self.lease_length / HEARTBEATS_PER_LEASE;
            }
            if !self
                .write(&[Record::Heartbeat {
                    replica: self.id.clone(),
                    heartbeat: last.clone(),
                }])
                .await
            {
                due_at = Instant::now();
            }
        }
    }

    /// Declares silent replicas gone, reports this one's loads, and removes what nobody needs.
    async fn keep_tidying(&self) {
        let mut reported_at = Instant::now();
        loop {
            tokio::time::sleep(IDLE_POLL).await;
            if !self.has_lease() {
                continue;
            }
            let expired = self.state.lock().log.expired(Instant::now());
            self.write(&expired).await;
            if reported_at.elapsed() >= REPORT_LOAD_EVERY {
                reported_at = Instant::now();
                self.write(&self.loads()).await;
                let garbage = self.state.lock().log.garbage(Instant::now());
                self.topic
                    .write(garbage.into_iter().map(|key| (key, None)))
                    .await;
            }
        }
    }

    fn loads(&self) -> Vec<Record> {
        let served: Vec<_> = self
            .state
            .lock()
            .topics
            .values()
            .filter_map(|followed| followed.gate.served())
            .collect();
        let (mut of_patterns, listed): (Vec<_>, Vec<_>) = served
            .into_iter()
            .partition(|served| served.entry.is_pattern());
        of_patterns.sort_by_cached_key(|served| {
            Reverse(served.topic().skew().busiest_load(self.registry.second()))
        });
        of_patterns.truncate(MAX_REPORTED_PATTERN_TOPICS);
        let mut records = Vec::new();
        for served in listed.into_iter().chain(of_patterns) {
            let summary = served.load_summary(self.registry.second());
            if !summary.is_empty() {
                records.push(Record::Load {
                    replica: self.id.clone(),
                    topic: served.topic().name().to_owned(),
                    summary,
                });
            }
        }
        records
    }
}
