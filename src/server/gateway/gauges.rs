//! The metrics that are worked out when Prometheus asks.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use prometheus::GaugeVec;

use super::{Gateway, Snapshot};
use crate::{
    config,
    producer::core::TopicStatus,
    replicas::{
        fleet::{MoveState, Reason},
        owners::OwnerSettings,
    },
    telemetry::metrics::UNLABELLED,
    topics::ServedTopic,
};

/// The topics that share one `topic` label: a listed topic alone, or those of a pattern. Their gauges show the
/// worst of them, or their sum where it is an amount.
struct Labelled<'a> {
    label: &'a str,
    topics: Vec<(Arc<ServedTopic>, &'a TopicStatus)>,
}

impl Labelled<'_> {
    fn set(&self, gauge: &GaugeVec, value: f64) {
        gauge.with_label_values(&[self.label]).set(value);
    }

    fn sum(&self, value: impl Fn(&ServedTopic, &TopicStatus) -> f64) -> f64 {
        self.topics
            .iter()
            .fold(0.0, |sum, (served, status)| sum + value(served, status))
    }

    /// The value that is farthest from zero.
    fn extreme(&self, value: impl Fn(&ServedTopic, &TopicStatus) -> f64) -> f64 {
        let values = self
            .topics
            .iter()
            .map(|(served, status)| value(served, status));
        values
            .max_by(|a, b| a.abs().total_cmp(&b.abs()))
            .unwrap_or(0.0)
    }
}

impl Gateway {
    pub async fn render_metrics(&self) -> String {
        let snapshot = self.snapshot();
        let statuses = self.topic_statuses(&snapshot).await;
        let metrics = &self.metrics;
        let set = |gauge: &GaugeVec, value: f64| gauge.with_label_values(UNLABELLED).set(value);
        set(&metrics.memory_limit, self.registry.budget.limit() as f64);
        set(
            &metrics.kafka_up,
            self.registry.metadata.cluster().is_up.into(),
        );
        set(&metrics.unfenced, self.registry.owners.is_unfenced().into());
        if let Some(fleet) = &self.fleet {
            set(
                &metrics.fleet_replicas,
                fleet.status().replicas.len() as f64,
            );
            set(&metrics.fleet_lease, fleet.has_lease().into());
        }

        let mut by_label = BTreeMap::<&str, Vec<_>>::new();
        for (name, entry) in &snapshot.loaded.entries {
            by_label.entry(name).or_default();
            if entry.is_pattern() {
                metrics
                    .pattern_topics
                    .with_label_values(&[name])
                    .set(snapshot.running_under(name) as f64);
                metrics
                    .pattern_limit
                    .with_label_values(&[name])
                    .set(entry.settings.topic_limit() as f64);
            }
        }
        for (served, status) in snapshot.topics.values().zip(&statuses) {
            by_label
                .entry(&served.label)
                .or_default()
                .push((snapshot.in_force(served), status));
        }
        // These have a series only for as long as a topic has the routing, or `overflow`.
        for gauge in [
            &metrics.routing,
            &metrics.overflow_events,
            &metrics.overflow_age,
            &metrics.overflow_queues,
            &metrics.overflow_limit,
            &metrics.overflow_stuck,
            &metrics.overflow_ready,
        ] {
            gauge.reset();
        }
        let in_force = Vec::from_iter(
            snapshot
                .topics
                .values()
                .map(|served| snapshot.in_force(served)),
        );
        for (label, topics) in by_label {
            let labelled = Labelled { label, topics };
            self.set_state_gauges(&snapshot, &labelled);
            self.set_skew_gauges(&labelled);
            self.set_move_gauges(&labelled);
            self.set_overflow_gauges(&labelled);
        }
        self.set_lag_gauges(&snapshot);
        metrics.render(&current_labels(&snapshot, &in_force))
    }

    fn set_state_gauges(&self, snapshot: &Snapshot, labelled: &Labelled) {
        let metrics = &self.metrics;
        let label = labelled.label;
        let pattern = snapshot
            .loaded
            .entries
            .get(label)
            .filter(|entry| entry.is_pattern());
        // An entry with `create` has nothing wrong with it before its first event.
        let may_be_absent = pattern.is_some()
            || snapshot
                .loaded
                .entries
                .get(label)
                .is_some_and(|entry| entry.settings.create.is_some());
        let is_available = (may_be_absent || !labelled.topics.is_empty())
            && labelled
                .topics
                .iter()
                .all(|(served, _)| snapshot.unavailable(served).is_none());
        labelled.set(&metrics.available, is_available.into());
        let drift = |served: &ServedTopic, _: &TopicStatus| match (
            served.topic().state().partition_count(),
            served.pipeline.router.partitions,
        ) {
            (Some(actual), Some(configured)) => f64::from(actual) - f64::from(configured),
            _ => 0.0,
        };
        labelled.set(&metrics.drift, labelled.extreme(drift));
        labelled.set(
            &metrics.paused,
            labelled.extreme(|served, _| served.topic().is_paused().into()),
        );
        labelled.set(
            &metrics.queued_bytes,
            labelled.sum(|served, _| served.topic().queued_bytes() as f64),
        );

        let first = labelled.topics.first().map(|(served, _)| served);
        // The topics of a pattern that follows Kafka's counts differ, so the pattern's own fingerprint is shown.
        if let Some(pipeline) = pattern
            .map(|entry| &entry.pipeline)
            .or(first.map(|served| &served.pipeline))
        {
            let policy = config::word(pipeline.router.policy);
            metrics
                .routing
                .with_label_values(&[label, &policy, &pipeline.fingerprint])
                .set(1.0);
        }
        let entry = pattern.or(first.map(|served| &served.entry));
        if let Some(settings) = entry.and_then(|entry| OwnerSettings::of(&entry.settings)) {
            labelled.set(
                &metrics.held_events,
                labelled.sum(|_, status| status.held_events as f64),
            );
            labelled.set(
                &metrics.owned,
                labelled.sum(|_, status| status.recovered_partitions as f64),
            );
            // Each topic has the limit to itself, so the fullest window is the one to compare with it.
            labelled.set(
                &metrics.window_bytes,
                labelled.extreme(|_, status| status.window_bytes as f64),
            );
            labelled.set(&metrics.window_limit, settings.window_memory as f64);
        }
    }

    /// Those of the topic that has the busiest partition.
    fn set_skew_gauges(&self, labelled: &Labelled) {
        let metrics = &self.metrics;
        let second = self.second();
        let topics = labelled.topics.iter().map(|(served, _)| served);
        let busiest = topics
            .clone()
            .max_by_key(|served| served.topic().skew().busiest_load(second));
        let skew = busiest.map(|served| served.skew(second, &[]));
        let loads = skew.as_ref().map_or(&[][..], |skew| &skew.partitions);
        labelled.set(
            &metrics.skew_ratio,
            skew.as_ref().map_or(0.0, |skew| skew.skew_ratio),
        );
        let hottest = skew.as_ref().and_then(|skew| skew.hot_keys.first());
        labelled.set(&metrics.hot_key_share, hottest.map_or(0.0, |key| key.share));
        labelled.set(
            &metrics.reachable,
            loads.iter().filter(|load| load.reachable).count() as f64,
        );

        for partition in 0..topics
            .map(|served| served.partition_count())
            .max()
            .unwrap_or(0) as usize
        {
            let labels = [labelled.label, &partition.to_string()];
            let arrival = |(_, status): &(_, &TopicStatus)| -> Option<Instant> {
                *status.oldest_arrivals.get(partition)?
            };
            let oldest = labelled.topics.iter().filter_map(arrival).min();
            let age = oldest.map_or(0.0, |arrived| arrived.elapsed().as_secs_f64());
            metrics
                .oldest_event_seconds
                .with_label_values(&labels)
                .set(age);
            let is_isolated = loads.get(partition).is_some_and(|load| load.isolated);
            metrics
                .isolated
                .with_label_values(&labels)
                .set(is_isolated.into());
            // A partition that gets nothing must show as 0, or skew would look better than it is.
            metrics.partition_events.with_label_values(&labels);
            metrics.partition_bytes.with_label_values(&labels);
        }
    }

    /// Whole groups are left out once there are too many series, those with the least lag first.
    fn set_lag_gauges(&self, snapshot: &Snapshot) {
        const MAX_SERIES: usize = 2000;
        let lags = self.recent_lags();
        let mut groups = Vec::new();
        for (name, lag) in &lags {
            if let (Some(served), Ok(lag)) = (snapshot.topics.get(name), lag) {
                groups.extend(lag.iter().map(|group| (&served.label, group)));
            }
        }
        groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.records.values().max()));
        self.metrics.group_lag.reset();
        let mut series = 0;
        for (label, group) in groups {
            if series + group.records.len() > MAX_SERIES {
                continue;
            }
            series += group.records.len();
            for (partition, &records) in &group.records {
                let gauge = self.metrics.group_lag.with_label_values(&[
                    label,
                    &group.name,
                    &partition.to_string(),
                ]);
                gauge.set(gauge.get().max(records as f64));
            }
        }
    }

    fn set_move_gauges(&self, labelled: &Labelled) {
        let Some(fleet) = &self.fleet else {
            return;
        };
        let mut is_unsettled = false;
        let mut pending = 0;
        for status in labelled
            .topics
            .iter()
            .filter_map(|(served, _)| fleet.move_status(served.topic().name()))
        {
            is_unsettled |= status.state != MoveState::Settled;
            pending += status
                .partitions
                .iter()
                .filter(|source| source.state != "switched")
                .count();
        }
        labelled.set(&self.metrics.move_unsettled, is_unsettled.into());
        labelled.set(&self.metrics.move_pending, pending as f64);
    }

    fn set_overflow_gauges(&self, labelled: &Labelled) {
        let metrics = &self.metrics;
        let statuses = labelled
            .topics
            .iter()
            .filter_map(|(served, _)| self.fleet.as_ref()?.overflow_status(served.topic().name()));
        let statuses = Vec::from_iter(statuses);
        let Some(first) = statuses.first() else {
            return;
        };
        let queues = statuses.iter().flat_map(|status| &status.queues);
        for (reason, word) in [(Reason::Move, "move"), (Reason::Pace, "pace")] {
            let queues = queues.clone().filter(|queue| queue.reason == reason);
            let set = |gauge: &GaugeVec, value| {
                gauge.with_label_values(&[labelled.label, word]).set(value)
            };
            set(
                &metrics.overflow_events,
                queues.clone().map(|queue| queue.events).sum::<u64>() as f64,
            );
            set(
                &metrics.overflow_age,
                queues
                    .clone()
                    .map(|queue| queue.oldest_seconds)
                    .fold(0.0, f64::max),
            );
            set(&metrics.overflow_queues, queues.count() as f64);
        }
        labelled.set(&metrics.overflow_limit, first.max_delay_seconds);
        labelled.set(
            &metrics.overflow_stuck,
            queues.clone().any(|queue| queue.error.is_some()).into(),
        );
        labelled.set(
            &metrics.overflow_ready,
            statuses.iter().all(|status| status.error.is_none()).into(),
        );
    }
}

/// Each `topic` label that is in use, with its rules.
fn current_labels<'a>(
    snapshot: &'a Snapshot,
    in_force: &'a [Arc<ServedTopic>],
) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
    let config = &snapshot.loaded.config;
    let side_topics = config
        .topics
        .values()
        .flat_map(config::Topic::side_topics)
        .map(|(_, name)| name);
    let fleet_topic = config.fleet.as_ref().map(|fleet| fleet.topic.as_str());
    let mut labels = BTreeMap::from_iter(
        side_topics
            .chain(fleet_topic)
            .chain([""])
            .map(|name| (name, BTreeSet::new())),
    );
    for overflow in snapshot
        .topics
        .values()
        .filter_map(|served| served.overflow.as_ref())
    {
        labels.entry(&overflow.label).or_default();
    }
    let entries = snapshot
        .loaded
        .entries
        .values()
        .map(|entry| (&entry.name, &entry.pipeline));
    let topics = snapshot
        .topics
        .values()
        .chain(in_force)
        .map(|served| (&served.label, &served.pipeline));
    for (label, pipeline) in entries.chain(topics) {
        labels
            .entry(label)
            .or_default()
            .extend(pipeline.router.rule_names.iter().map(String::as_str));
    }
    labels
}
