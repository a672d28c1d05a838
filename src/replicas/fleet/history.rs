//! The routings that the fleet topic remembers for a topic, read without joining the fleet.

use std::{sync::Arc, time::Instant};

use serde::Serialize;

use super::core::{FleetLog, stored_routing};
use crate::{
    config,
    kafka::{Client, KafkaError, TopicReader},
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

/// The oldest first. A routing that cannot be used has the reason in its place.
pub async fn remembered_routings(
    client: Arc<Client>,
    fleet_topic: &str,
    topic: &str,
    file: &config::Topic,
) -> Result<Vec<(Period, Result<Arc<Pipeline>, String>)>, KafkaError> {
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
        return Ok(Vec::new());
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
    Ok(routings)
}
