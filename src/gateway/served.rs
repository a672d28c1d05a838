//! A topic as one configuration serves it.

use std::sync::Arc;

use prometheus::IntCounter;

use crate::{
    config,
    formats::Decoder,
    ingest::{Ingest, Targets, Topic},
    metrics::Metrics,
    model::{ErrorCode, Events, Skip, Target, Via},
    once::Once,
    skew::{Report, Sample, Shape},
};

pub struct Served {
    pub decoder: Arc<Decoder>,
    pub targets: Targets,
    pub once: Option<Arc<Once>>,
    rule_matches: Vec<IntCounter>,
    skipped: [IntCounter; 3],
    split_keys: IntCounter,
}

impl Served {
    pub fn new(
        name: &str,
        config: &config::Topic,
        decoder: Arc<Decoder>,
        ingest: &Ingest,
        metrics: &Metrics,
    ) -> Self {
        let targets = Targets {
            own: ingest.topic(name),
            dead_letter: config.dead_letter_topic().map(|name| ingest.topic(name)),
            schema_changes: config.schema_change_topic().map(|name| ingest.topic(name)),
        };
        start_rejections(name, metrics);
        Self {
            targets,
            once: None,
            rule_matches: decoder
                .router
                .rule_names
                .iter()
                .map(|rule| metrics.rule_matches.with_label_values(&[name, rule]))
                .collect(),
            skipped: Skip::ALL.map(|why| metrics.skipped.with_label_values(&[name, why.as_str()])),
            split_keys: metrics.split_keys.with_label_values(&[name]),
            decoder,
        }
    }

    pub fn topic(&self) -> &Arc<Topic> {
        &self.targets.own
    }

    /// Counts an admitted batch towards rules, skipped messages and skew.
    pub fn observe(&self, events: &Events, second: u64) {
        for run in events
            .list
            .chunk_by(|a, b| (a.via, a.target) == (b.via, b.target))
        {
            match (run[0].via, run[0].target) {
                (Via::Rule(rule), _) => {
                    self.rule_matches[usize::from(rule)].inc_by(run.len() as u64)
                }
                (_, Target::DeadLetter) => {
                    self.skipped[Skip::DeadLettered as usize].inc_by(run.len() as u64)
                }
                _ => {}
            }
        }
        events
            .skipped
            .iter()
            .for_each(|(_, why)| self.skipped[*why as usize].inc());
        let own = events
            .list
            .iter()
            .filter(|event| event.target == Target::Own);
        let samples = own.map(|event| Sample {
            key: events.key(event),
            partition: event.partition,
            bytes: event.size,
            via: event.via,
        });
        let splits =
            self.topic()
                .skew
                .lock()
                .record(second, self.decoder.router.may_split_keys, samples);
        if splits > 0 {
            self.split_keys.inc_by(splits);
        }
    }

    pub fn skew(&self, second: u64) -> Report {
        let (router, view) = (&self.decoder.router, self.topic().view.load());
        let actual = view.actual_partitions().unwrap_or(0);
        let partitions = actual.max(view.configured_partitions);
        let shape = Shape {
            partitions,
            reach_by_rule: router.reach_by_rule(actual),
            rule_names: &router.rule_names,
        };
        self.topic().skew.lock().report(second, &shape)
    }
}

/// Starts every count of rejections at zero, so that the first one shows in a rate.
pub fn start_rejections(topic: &str, metrics: &Metrics) {
    for code in ErrorCode::ALL.iter().filter(|code| code.can_reject()) {
        metrics.rejected.with_label_values(&[topic, code.as_str()]);
    }
}
