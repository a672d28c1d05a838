//! Who waits in a topic's overflow topic, as the admin routes and the metrics show it.

use serde::{Deserialize, Serialize};

use super::{
    Fleet,
    core::{FleetLog, FollowedTopic},
};
use crate::{
    model::Queue,
    replicas::moves::core::{CopyTo, Deferral, Phase, Who},
    system,
};

/// A copier reports every second, and one that has died is replaced within a lease.
const SILENT_AFTER_MS: i64 = 30_000;

#[derive(Serialize)]
pub struct OverflowStatus {
    pub topic: String,
    pub max_delay_seconds: f64,
    /// Why nobody else could be deferred now.
    pub error: Option<String>,
    pub queues: Vec<QueueStatus>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Move,
    Pace,
}

#[derive(Serialize, Deserialize)]
pub struct QueueStatus {
    /// Its partition of the overflow topic.
    pub queue: u32,
    pub reason: Reason,
    /// Set under `pace`, once this replica has read one of the queue's records.
    pub tenant: Option<String>,
    /// `waiting` for the groups, `copying`, or `called_off`.
    pub state: String,
    pub since: String,
    pub events: u64,
    pub oldest_seconds: f64,
    pub events_per_second: u64,
    /// Until the groups have finished the old partitions, or until what waits now has been copied.
    pub seconds_left: Option<f64>,
    pub slowest_group: Option<String>,
    /// Why nothing is being copied.
    pub error: Option<String>,
}

impl QueueStatus {
    /// `None` for a deferral that is only planned.
    pub(super) fn of(
        name: &str,
        topic: &FollowedTopic,
        log: &FleetLog,
        queue: Queue,
        deferral: &Deferral,
    ) -> Option<Self> {
        let now_ms = system::epoch_ms();
        let copied = log.copied(name, deferral.id).cloned().unwrap_or_default();
        let is_move = matches!(deferral.who, Who::Moving { .. });
        let time_to_copy = (copied.events_per_second > 0)
            .then(|| copied.waiting as f64 / copied.events_per_second as f64);
        let (state, seconds_left) = match &deferral.phase {
            Phase::Planned => return None,
            Phase::Waiting(_) => (
                "waiting",
                topic.time_to_cuts().map(|time| time.as_secs_f64()),
            ),
            Phase::Copying {
                target: CopyTo::Old,
                ..
            } if is_move => ("called_off", time_to_copy),
            Phase::Copying { .. } => ("copying", time_to_copy),
        };
        let furthest = topic
            .unread()
            .iter()
            .filter(|_| is_move)
            .max_by_key(|left| left.records);
        let is_silent = now_ms - copied.reported_at.max(deferral.since) > SILENT_AFTER_MS;
        Some(Self {
            queue: queue.partition(),
            reason: if is_move { Reason::Move } else { Reason::Pace },
            tenant: topic.tenant_name(deferral.id).map(str::to_owned),
            state: state.into(),
            since: jiff::Timestamp::from_millisecond(deferral.since)
                .unwrap_or_default()
                .to_string(),
            events: copied.waiting,
            oldest_seconds: copied.waited_ms(now_ms) as f64 / 1000.0,
            events_per_second: copied.events_per_second,
            seconds_left: seconds_left.map(f64::round),
            slowest_group: furthest
                .map(|left| left.group.clone())
                .or(copied.slowest_group),
            error: copied.error.or_else(|| {
                is_silent.then(|| "no replica reports that it copies this queue".into())
            }),
        })
    }
}

impl Fleet {
    /// `None` for a topic that has no `overflow` in the file, and no events in one.
    pub fn overflow_status(&self, name: &str) -> Option<OverflowStatus> {
        let replica = &self.state.lock().replica;
        let topic = replica.topics.get(name)?;
        let decision = replica.log.decision(name);
        let in_use = decision.and_then(|decision| topic.needed_overflow(decision));
        let settings = &topic.entry.settings;
        let mut status = OverflowStatus {
            topic: in_use
                .map(str::to_owned)
                .or_else(|| settings.overflow_topic(name))?,
            max_delay_seconds: settings.max_delay().as_secs_f64(),
            error: None,
            queues: Vec::new(),
        };
        if let Some((decision, observed)) = decision.zip(topic.observed()) {
            status.error =
                topic.why_nobody_is_deferred(decision, observed, &replica.log, &replica.file);
            let describe =
                |(queue, deferral)| QueueStatus::of(name, topic, &replica.log, queue, deferral);
            status.queues = decision.deferrals().filter_map(describe).collect();
        }
        Some(status)
    }
}
