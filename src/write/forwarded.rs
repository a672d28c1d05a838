//! Events that another replica has routed and checked, and that join the write path at the producer.

use std::{sync::Arc, time::Instant};

use super::Body;
use crate::{
    model::{Attempt, RequestError, reject},
    producer::{Admitted, core::PartitionOverloaded},
    replicas::peers::{Forwarded, PeerRequest},
    server::gateway::Gateway,
};

/// A forwarded body holds routed records with their identities, which can outgrow the body that they came from.
const MAX_GROWTH: usize = 5;

/// The sealed reply. After an error, nothing has been queued.
pub async fn receive_forwarded(
    gateway: &Gateway,
    topic: &str,
    request: &PeerRequest<'_>,
    mut body: impl Body,
) -> Result<Vec<u8>, RequestError> {
    let snapshot = gateway.snapshot();
    let config = &snapshot.loaded.config;
    let Some(served) = snapshot
        .topics
        .get(topic)
        .filter(|served| served.owned().is_some())
    else {
        reject!(
            UnknownTopic,
            "this replica does not own partitions of the topic"
        )
    };
    let limit = MAX_GROWTH * config.limits.body.0;
    let mut permit = served.topic().take_memory(body.announced(limit)?)?;
    let sealed = body.read(limit, config.body_timeout.0, &mut permit).await?;
    let Some(Forwarded { events, deadline }) = request.open(sealed) else {
        reject!(Unauthenticated, "the message is not a replica's")
    };
    permit.cover_events(&events)?;
    // The sender has routed them. The gate sees to it that this owner has the ids of keys that have moved.
    let mut placement = None;
    if let Some(gate) = snapshot.gates.get(topic) {
        match gate.enter(Instant::now(), |_| false).await {
            Ok(lease) => placement = Some(lease.placement()),
            Err(_) => return Ok(request.reply(&vec![Attempt::NotTaken; events.list.len()])),
        }
    }

    let indexes = (0..events.list.len() as u32).collect();
    let admitted = Arc::new(Admitted {
        events: Arc::new(events),
        permit,
        _placement: placement,
    });
    match gateway
        .registry
        .producer
        .submit(&admitted, indexes, served.targets.keys(), deadline)
        .await
    {
        Ok(attempts) => Ok(request.reply(&attempts)),
        Err(PartitionOverloaded(partition)) => reject!(
            Overloaded,
            "partition {partition} has used its share of limits.memory"
        ),
    }
}
