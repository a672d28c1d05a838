//! Every metric's name, help and labels. Keys and unconfigured topic names are never labels.
//!
//! The topics of a pattern share the series whose `topic` is that pattern, unless it has `series_by_topic`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry,
    TextEncoder,
    core::{Collector, MetricVec, MetricVecBuilder},
    proto::Metric,
};

use crate::model::{ErrorCode, Outcome};

const SECONDS: [f64; 14] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0,
];

macro_rules! metrics {
    ($($kind:ident $field:ident $name:literal [$($label:ident),*] $help:literal;)*) => {
        pub struct Metrics {
            registry: Registry,
            $(pub $field: $kind,)*
        }

        impl Default for Metrics {
            fn default() -> Self {
                let registry = Registry::new();
                $(
                    let $field = $kind::new(metrics!(@options $kind $name $help), &[$(stringify!($label)),*]);
                    let $field = $field.expect("the name is valid");
                    registry.register(Box::new($field.clone())).expect("the name is unique");
                )*
                #[cfg(target_os = "linux")]
                registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self())).expect("the names are unique");
                Self { registry, $($field,)* }
            }
        }

        impl Metrics {
            /// Removes the series of a topic that is no longer configured.
            pub fn forget(&self, topic: &str) {
                $(remove_topic(&self.$field, topic);)*
            }
        }
    };
    (@options HistogramVec $name:literal $help:literal) => { HistogramOpts::new($name, $help).buckets(SECONDS.to_vec()) };
    (@options $kind:ident $name:literal $help:literal) => { Opts::new($name, $help) };
}

metrics! {
    IntCounterVec events "keyway_events_total" [topic, status] "Admitted events, by the outcome that their caller was told.";
    IntCounterVec late_outcomes "keyway_late_outcomes_total" [topic, status] "Events decided after their caller was told unknown.";
    IntCounterVec skipped "keyway_skipped_messages_total" [topic, reason] "Messages left out on purpose or dead-lettered.";
    IntCounterVec rejected "keyway_rejected_requests_total" [topic, code] "Requests refused before any event was queued. The topic is empty where it is not configured.";
    IntCounterVec partition_events "keyway_partition_events_total" [topic, partition] "Events written to a partition.";
    IntCounterVec partition_bytes "keyway_partition_bytes_total" [topic, partition] "Bytes of key, value and headers written to a partition.";
    IntCounterVec batches "keyway_waves_total" [topic] "Record batches sent to Kafka, not counting retries.";
    IntCounterVec rule_matches "keyway_rule_matches_total" [topic, rule] "Admitted events that a rule, or otherwise, placed.";
    IntCounterVec split_keys "keyway_split_keys_total" [topic] "Events that went to another partition than their key's previous one.";
    GaugeVec skew_ratio "keyway_partition_skew_ratio" [topic] "Events of the busiest partition over the mean of those the policy can reach, last 60 s; 0 when idle.";
    GaugeVec hot_key_share "keyway_hot_key_share" [topic] "The busiest key's share of events, last 60 s; 0 when idle.";
    GaugeVec group_lag "keyway_group_lag" [topic, group, partition] "Records that a consumer group has not committed.";
    GaugeVec reachable "keyway_reachable_partitions" [topic] "Partitions that the policy can reach.";
    GaugeVec drift "keyway_partition_count_drift" [topic] "Partitions in Kafka minus those configured.";
    GaugeVec oldest_event_seconds "keyway_lane_oldest_seconds" [topic, partition] "Age of the oldest undecided event in the partition's queue.";
    GaugeVec available "keyway_topic_available" [topic] "1 if Kafka has the topic and lets the gateway write to it.";
    GaugeVec paused "keyway_topic_paused" [topic] "1 if the topic is paused.";
    GaugeVec routing "keyway_routing_info" [topic, policy, fingerprint] "Always 1; replicas must agree on the fingerprint.";
    GaugeVec queued_bytes "keyway_queued_bytes" [topic] "Memory budget held by the topic's requests.";
    GaugeVec memory_limit "keyway_memory_limit_bytes" [] "The memory budget of all topics.";
    IntCounterVec duplicates "keyway_duplicates_total" [topic] "Events that were recognised by their id and not written again.";
    IntCounterVec late_events "keyway_late_events_total" [topic] "Events behind their key's last position, refused or marked.";
    IntCounterVec forwarded "keyway_forwarded_events_total" [topic] "Events sent on to the replica that owns their partition.";
    GaugeVec held_events "keyway_held_events" [topic] "Events that wait for their turn under order_by.";
    GaugeVec owned "keyway_owned_partitions" [topic] "Partitions that this replica owns and has rebuilt.";
    GaugeVec window_bytes "keyway_window_bytes" [topic] "Memory charged for remembered ids and positions.";
    GaugeVec window_limit "keyway_window_limit_bytes" [topic] "The topic's window_memory.";
    GaugeVec unfenced "keyway_owners_unfenced" [] "1 if the brokers were found not to refuse a former owner's batches.";
    CounterVec throttled_seconds "keyway_kafka_throttled_seconds_total" [] "Time for which brokers have told the gateway to pause, because of a quota.";
    HistogramVec rebuild_seconds "keyway_rebuild_duration_seconds" [topic] "Time from being given a partition to serving it.";
    HistogramVec publish_seconds "keyway_publish_duration_seconds" [topic] "Time from a request's admission to its last outcome.";
        GaugeVec waiting_deliveries "keyway_waiting_deliveries" [caller] "Webhook deliveries that were answered still_trying, and wait in memory.";
    IntCounterVec dropped_deliveries "keyway_dropped_deliveries_total" [caller] "Webhook deliveries that keep_trying has given up.";
    IntCounterVec requests "keyway_http_requests_total" [route, status] "Requests answered on the events port.";
    HistogramVec request_seconds "keyway_http_request_duration_seconds" [route] "Time from a request's headers to its answer.";
    GaugeVec connections "keyway_http_connections" [] "Open connections on the events port.";
    GaugeVec isolated "keyway_partition_isolated" [topic, partition] "1 if a rule has given the partition to one key, last 60 s.";
    GaugeVec move_unsettled "keyway_move_unsettled" [topic] "1 while the file's routing is not the one in force, or a move is under way.";
    GaugeVec move_pending "keyway_move_pending_partitions" [topic] "Partitions whose keys a move has yet to switch.";
    IntCounterVec held_requests "keyway_move_held_requests_total" [topic] "Requests that were kept back because one of their keys was being moved.";
    IntCounterVec deferred "keyway_deferred_events_total" [topic] "Events that this replica has offered to the overflow topic.";
    GaugeVec overflow_events "keyway_overflow_events" [topic, reason] "Deferred events that have yet to be copied, over the whole fleet.";
    GaugeVec overflow_age "keyway_overflow_oldest_seconds" [topic, reason] "How long the oldest of them has waited.";
    GaugeVec overflow_queues "keyway_overflow_queues" [topic, reason] "Queues in use: one for a move, and one for each deferred tenant.";
    GaugeVec overflow_limit "keyway_overflow_max_delay_seconds" [topic] "The topic's overflow.max_delay.";
    GaugeVec overflow_stuck "keyway_overflow_stuck" [topic] "1 while a queue cannot be copied.";
    GaugeVec overflow_ready "keyway_overflow_ready" [topic] "1 if another key or tenant could be deferred now.";
    GaugeVec pattern_topics "keyway_pattern_topics" [topic] "Topics that run under a pattern.";
    GaugeVec pattern_limit "keyway_pattern_max_topics" [topic] "The pattern's max_topics.";
    GaugeVec fleet_replicas "keyway_fleet_replicas" [] "Replicas that the fleet topic shows as live.";
    GaugeVec fleet_lease "keyway_fleet_lease" [] "1 while this replica holds its lease in the fleet.";
    GaugeVec kafka_up "keyway_kafka_up" [] "1 if the last question to Kafka was answered.";
    IntCounterVec replacements "keyway_producer_replacements_total" [] "Times that a partition took a new producer epoch after a failed batch, or the gateway dropped its producer id because the cluster may have changed.";
    IntCounterVec reloads "keyway_config_reloads_total" [result] "Reloads of the configuration.";
    GaugeVec reload_ok "keyway_config_last_reload_successful" [] "0 while the file on disk is not the one in force.";
    GaugeVec build "keyway_build_info" [version] "Always 1.";
}

/// The labels of a metric that has none.
pub const UNLABELLED: &[&str] = &[];

impl Metrics {
    /// Starts every count of rejections at zero, so that the first one shows in a rate.
    pub fn start_rejections(&self, topic: &str) {
        for code in ErrorCode::ALL.iter().filter(|code| code.can_reject()) {
            self.rejected.with_label_values(&[topic, code.as_str()]);
        }
    }

    /// The same for a webhook with `keep_trying`.
    pub fn start_deliveries(&self, caller: &str) {
        self.waiting_deliveries.with_label_values(&[caller]);
        self.dropped_deliveries.with_label_values(&[caller]);
    }

    /// `rules` has the rules that each `topic` label may show. Requests and moves that outlast a reload would
    /// otherwise bring back the series of topics and rules that are gone.
    pub fn render(&self, rules: &BTreeMap<&str, BTreeSet<&str>>) -> String {
        let is_current = |series: &Metric| {
            let label = |name| {
                series
                    .get_label()
                    .iter()
                    .find(|label| label.name() == name)
                    .map(|label| label.value())
            };
            let is_shown =
                |rules: &BTreeSet<&str>| label("rule").is_none_or(|rule| rules.contains(rule));
            label("topic").is_none_or(|topic| rules.get(topic).is_some_and(is_shown))
        };
        let mut families = self.registry.gather();
        for family in &mut families {
            family.mut_metric().retain(is_current);
        }
        families.retain(|family| !family.get_metric().is_empty());
        TextEncoder::new()
            .encode_to_string(&families)
            .unwrap_or_default()
    }
}

/// The counters that the producer raises for one topic, looked up once.
pub struct WriteCounters {
    metrics: Arc<Metrics>,
    topic: Arc<str>,
    batches: IntCounter,
    late_outcomes: [IntCounter; 3],
    /// The events and the bytes of each partition.
    partitions: Vec<[IntCounter; 2]>,
}

impl WriteCounters {
    pub fn new(metrics: Arc<Metrics>, topic: Arc<str>) -> Self {
        Self {
            batches: metrics.batches.with_label_values(&[&*topic]),
            late_outcomes: Outcome::STATUSES
                .map(|status| metrics.late_outcomes.with_label_values(&[&*topic, status])),
            partitions: Vec::new(),
            metrics,
            topic,
        }
    }

    pub fn count_written(&mut self, partition: u32, batches: u64, events: u64, bytes: u64) {
        while self.partitions.len() <= partition as usize {
            let labels = [&*self.topic, &self.partitions.len().to_string()];
            let families = [
                &self.metrics.partition_events,
                &self.metrics.partition_bytes,
            ];
            self.partitions
                .push(families.map(|family| family.with_label_values(&labels)));
        }
        let [partition_events, partition_bytes] = &self.partitions[partition as usize];
        partition_events.inc_by(events);
        partition_bytes.inc_by(bytes);
        self.batches.inc_by(batches);
    }

    pub fn count_filtered(&self, duplicates: u64, late_events: u64) {
        for (family, count) in [
            (&self.metrics.duplicates, duplicates),
            (&self.metrics.late_events, late_events),
        ] {
            if count > 0 {
                family.with_label_values(&[&*self.topic]).inc_by(count);
            }
        }
    }

    /// `counts` is indexed by `Outcome::rank`.
    pub fn count_late_outcomes(&self, counts: [u64; 3]) {
        for (counter, count) in self.late_outcomes.iter().zip(counts) {
            if count > 0 {
                counter.inc_by(count);
            }
        }
    }
}

fn remove_topic<B: MetricVecBuilder>(metric: &MetricVec<B>, topic: &str) {
    for family in metric.collect() {
        for series in family.get_metric() {
            let labels: std::collections::HashMap<_, _> = series
                .get_label()
                .iter()
                .map(|label| (label.name(), label.value()))
                .collect();
            if labels.get("topic") == Some(&topic) {
                metric.remove(&labels).ok();
            }
        }
    }
}
