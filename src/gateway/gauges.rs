//! The metrics that are worked out when Prometheus asks.

use std::sync::atomic::Ordering::Relaxed;

use prometheus::GaugeVec;

use super::Gateway;
use crate::{config, metrics::UNLABELLED};

impl Gateway {
    pub fn render_metrics(&self) -> String {
        let (metrics, second) = (&self.metrics, self.second());
        metrics
            .memory_limit
            .with_label_values(UNLABELLED)
            .set(self.ingest.budget.limit() as f64);
        metrics
            .kafka_up
            .with_label_values(UNLABELLED)
            .set(self.ingest.observer.state.lock().is_up.into());
        metrics.routing.reset();
        for (name, served) in &self.current.load().topics {
            let (topic, router, skew) =
                (served.topic(), &served.decoder.router, served.skew(second));
            let view = topic.view.load();
            let drift = view
                .actual_partitions()
                .zip(router.partitions)
                .map(|(actual, configured)| f64::from(actual) - f64::from(configured));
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
            set(&metrics.drift, drift.unwrap_or(0.0));
            set(&metrics.available, view.facts.is_ok().into());
            set(&metrics.paused, topic.paused.load(Relaxed).into());
            set(&metrics.queued_bytes, topic.account.held() as f64);
            metrics
                .routing
                .with_label_values(&[
                    name,
                    &config::word(router.policy),
                    &served.decoder.fingerprint,
                ])
                .set(1.0);
            for lane in &view.lanes {
                let age = lane
                    .oldest
                    .lock()
                    .map_or(0.0, |oldest| oldest.elapsed().as_secs_f64());
                metrics
                    .lane_oldest
                    .with_label_values(&[name, &lane.partition.to_string()])
                    .set(age);
            }
        }
        metrics.render()
    }
}
