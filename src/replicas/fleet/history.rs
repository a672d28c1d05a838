//! The routings and deferrals that the fleet topic remembers for a topic, read without joining the fleet.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use serde::Serialize;

use super::core::{FleetLog, stored_routing};
use crate::{
    config,
    kafka::{Client, KafkaError, TopicReader},
    replicas::moves::core::Phase,
    write::pipeline::Pipeline,
};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Earlier,
    InForce,
    /// A move towards it has begun.
    Next,
}

#[derive(Default)]
pub struct Remembered {
    /// The oldest first. A routing that cannot be used has the reason in its place.
    pub routings: Vec<(Period, Result<Arc<Pipeline>, String>)>,
    /// The overflow topic, and for each queue in use the offset from which its records have yet to be copied.
    pub waiting: Option<(String, BTreeMap<u32, i64>)>,
}

pub async fn remembered(
    client: Arc<Client>,
    fleet_topic: &str,
    topic: &str,
    file: &config::Topic,
) -> Result<Remembered, KafkaError> {
    let reader = TopicReader::open(client, fleet_topic).await?;
    let mut log = FleetLog::default();
    let now = Instant::now();
    reader
        .read(&reader.offsets().await?, |_, record| {
            log.apply(
                &String::from_utf8_lossy(record.key.unwrap_or_default()),
                record.value,
                record.timestamp,
                now,
            );
        })
        .await?;
    let Some(decision) = log.decision(topic) else {
        return Ok(Remembered::default());
    };
    let earlier = decision
        .earlier
        .iter()
        .map(|routing| (Period::Earlier, routing));
    let current = [Period::InForce, Period::Next]
        .into_iter()
        .zip(decision.routings());
    let mut routings = Vec::new();
    for (period, routing) in earlier.chain(current) {
        routings.push((period, stored_routing::load(&log, topic, routing, file)));
    }
    let mut queues = BTreeMap::new();
    for (queue, deferral) in decision
        .deferrals()
        .filter(|(_, deferral)| deferral.phase != Phase::Planned)
    {
        queues.insert(
            queue.partition(),
            log.copied(topic, deferral.id)
                .map_or(deferral.start, |copied| copied.next),
        );
    }
    let waiting = decision
        .overflow
        .as_ref()
        .filter(|_| !queues.is_empty())
        .map(|overflow| (overflow.topic.clone(), queues));
    Ok(Remembered { routings, waiting })
}
