//! The metrics that are worked out when Prometheus asks.

use prometheus::GaugeVec;

use super::Gateway;
use crate::{
    config, fleet::MoveState, metrics::UNLABELLED, producer::core::TopicStatus, topics::ServedTopic,
};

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
        metrics.routing.reset();
        for (served, status) in snapshot.topics.values().zip(&statuses) {
            self.set_topic_gauges(&snapshot.in_force(served), status);
            let is_available = snapshot.unavailable(served).is_none();
            metrics
                .available
                .with_label_values(&[served.topic().name()])
                .set(is_available.into());
        }
        if let Some(fleet) = &self.fleet {
            set(
                &metrics.fleet_replicas,
                fleet.status().replicas.len() as f64,
            );
            set(&metrics.fleet_lease, fleet.has_lease().into());
            for name in snapshot.topics.keys() {
                if let Some(status) = fleet.move_status(name) {
                    let pending = status
                        .partitions
                        .iter()
                        .filter(|source| source.state != "switched")
                        .count();
                    metrics
                        .move_unsettled
                        .with_label_values(&[name])
                        .set((status.state != MoveState::Settled).into());
                    metrics
                        .move_pending
                        .with_label_values(&[name])
                        .set(pending as f64);
                }
            }
        }
        metrics.render()
    }

    fn set_topic_gauges(&self, served: &ServedTopic, status: &TopicStatus) {
        let metrics = &self.metrics;
        let topic = served.topic();
        let name = topic.name();
        let router = &served.decoder.router;
        let state = topic.state();
        let skew = served.skew(self.second(), &[]);
        let drift = match (state.partition_count(), router.partitions) {
            (Some(actual), Some(configured)) => f64::from(actual) - f64::from(configured),
            _ => 0.0,
        };
        let set = |gauge: &GaugeVec, value: f64| gauge.with_label_values(&[name]).set(value);
        set(&metrics.skew_ratio, skew.skew_ratio);
        set(
            &metrics.hot_key_share,
            skew.hot_keys.first().map_or(0.0, |key| key.share),
        );
        set(
            &metrics.reachable,
            skew.partitions.iter().filter(|load| load.reachable).count() as f64,
        );
        set(&metrics.drift, drift);

        set(&metrics.paused, topic.is_paused().into());
        set(&metrics.queued_bytes, topic.queued_bytes() as f64);
        if let Some(settings) = served.owner_settings() {
            set(&metrics.held_events, status.held_events as f64);
            set(&metrics.owned, status.recovered_partitions as f64);
            set(&metrics.window_bytes, status.window_bytes as f64);
            set(&metrics.window_limit, settings.window_memory as f64);
        }
        metrics
            .routing
            .with_label_values(&[
                name,
                &config::word(router.policy),
                &served.decoder.fingerprint,
            ])
            .set(1.0);
        for partition in 0..served.partition_count() {
            let labels = [name, &partition.to_string()];
            let oldest = status
                .oldest_arrivals
                .get(partition as usize)
                .copied()
                .flatten();
            metrics
                .oldest_event_seconds
                .with_label_values(&labels)
                .set(oldest.map_or(0.0, |arrived| arrived.elapsed().as_secs_f64()));
            let is_isolated = skew
                .partitions
                .get(partition as usize)
                .is_some_and(|load| load.isolated);
            metrics
                .isolated
                .with_label_values(&labels)
                .set(is_isolated.into());
            // A partition that gets nothing must show as 0, or skew would look better than it is.
            metrics.partition_events.with_label_values(&labels);
            metrics.partition_bytes.with_label_values(&labels);
        }
    }
}
