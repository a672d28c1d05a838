//! A request's hold on a running topic, which keeps a reload from rerouting it and an idle topic from stopping.

use std::sync::Arc;

use crate::{
    model::{RequestError, reject},
    replicas::fleet::Gate,
    server::gateway::{Gateway, Start, WhenMissing},
    topics::ServedTopic,
    write::budget::Permit,
};

/// The partitions that a dry run assumes for a topic that would get the brokers' default.
const ASSUMED_PARTITIONS: u32 = 1;

pub struct Claim {
    pub served: Arc<ServedTopic>,
    pub gate: Option<Arc<Gate>>,
    pub permit: Permit,
    /// Whether the topic has yet to be created, and can only route.
    pub is_stand_in: bool,
}

/// `None` if the topic does not run just now.
pub fn if_running(
    gateway: &Gateway,
    name: &str,
    body_bytes: usize,
    passes_pause: bool,
) -> Result<Option<Claim>, RequestError> {
    let Some(topic) = gateway
        .borrow_snapshot()
        .topics
        .get(name)
        .map(|served| served.topic().clone())
    else {
        return Ok(None);
    };
    // Memory, then the pause, then the routing. In any other order a reload could find the topic drained, and
    // change the routing, while this request went on with the old one.
    let permit = topic.take_memory(body_bytes)?;
    if topic.is_paused() && !passes_pause {
        reject!(Paused, "the topic `{name}` is paused");
    }
    let snapshot = gateway.borrow_snapshot();
    let served = snapshot
        .topics
        .get(name)
        .filter(|served| Arc::ptr_eq(served.topic(), &topic));
    if served.is_some_and(|served| served.entry.is_pattern()) {
        topic.mark_used();
    }
    Ok(served.map(|served| Claim {
        served: served.clone(),
        gate: snapshot.gates.get(name).cloned(),
        permit,
        is_stand_in: false,
    }))
}

/// Starts the topic if it does not run.
pub async fn starting(
    gateway: &Arc<Gateway>,
    name: &str,
    passes_pause: bool,
    when_missing: WhenMissing,
) -> Result<Claim, RequestError> {
    loop {
        if let Some(claim) = if_running(gateway, name, 0, passes_pause)? {
            return Ok(claim);
        }
        let Start::Creatable(entry) = gateway.start_topic(name, when_missing).await? else {
            continue;
        };
        if entry.settings.paused && !passes_pause {
            reject!(Paused, "the topic `{name}` is paused");
        }
        let loaded = gateway.snapshot().loaded.clone();
        let entry = loaded.with_key_schema(&entry, name).await?;
        let entry = entry
            .with_count(ASSUMED_PARTITIONS, &loaded.errors)
            .unwrap_or(entry);
        return Ok(Claim {
            served: gateway.registry.stand_in(name, &entry).await,
            gate: None,
            permit: gateway.starting.take(0)?,
            is_stand_in: true,
        });
    }
}
