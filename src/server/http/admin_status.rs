//! `/v1/status`, from which the status page is drawn.

use std::{cmp::Reverse, sync::Arc};

use axum::{Json, extract::State};
use http::{HeaderMap, Uri};
use serde_json::{Value, json};

use super::{Shared, params, topics};
use crate::{
    model::RequestError,
    producer::core::TopicStatus,
    replicas::{fleet::MoveState, moves::core::GroupLag, owners::FENCE_WARNING},
    server::gateway::Snapshot,
    system,
    topics::{RecentError, ServedTopic},
    write::Access,
};

/// Listed topics are all shown. Of those that patterns serve, `?filter=` finds the others.
const MAX_PATTERN_TOPICS: usize = 50;
const MAX_ERRORS: usize = 200;

pub async fn status(
    State(gateway): State<Shared>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Json<Value>, RequestError> {
    let snapshot = gateway.snapshot();
    Access::admin(&snapshot, &headers).await?;
    let registry = &gateway.registry;
    let cluster = registry.metadata.cluster();
    let last_error = registry.metadata.client().health().last_error();
    let fleet = gateway.fleet.as_ref();
    let mut topics = Vec::new();
    let filter = params::query(&uri)
        .find(|(name, _)| name == b"filter")
        .unwrap_or_default()
        .1;
    let filter = String::from_utf8_lossy(&filter).to_lowercase();
    let statuses = gateway.topic_statuses(&snapshot).await;
    let errors = recent_errors(&gateway, &snapshot);
    let lags = gateway.recent_lags();
    for (served, status) in shown(&gateway, &snapshot, &statuses, &errors, &filter) {
        let mut topic = json!(topics::Topic::new(&snapshot, served));
        topic["queued_bytes"] = served.topic().queued_bytes().into();
        topic["once"] = owner_status(&gateway, served, status).into();
        let name = served.topic().name();
        let others = fleet
            .map(|fleet| fleet.other_replicas_loads(served))
            .unwrap_or_default();
        let mut report = snapshot.in_force(served).skew(gateway.second(), &others);
        if let Some(lag) = lags.get(name) {
            GroupLag::add_to(&mut report, lag);
        }
        topic["skew"] = json!(report);
        topic["move"] = json!(fleet.and_then(|fleet| fleet.move_status(name)));
        topic["overflow"] = json!(fleet.and_then(|fleet| fleet.overflow_status(name)));

        topics.push(topic);
    }
    let config = &snapshot.loaded.config;
    let pattern = |name: &String| json!({"name": name, "running": snapshot.running_under(name), "max_topics": config.topics[name].topic_limit()});
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "unready": gateway.unready(),
        "reload_error": gateway.reload_error(),
        "kafka": {
            "up": cluster.is_up,
            "brokers": cluster.brokers,
            "last_error": last_error.map(|(at, error)| json!({"at": at.to_string(), "seconds_ago": seconds_since(at.as_millisecond()), "error": error})),
        },
        "memory": {"used": registry.budget.used(), "limit": registry.budget.limit()},
        "fleet": fleet.map(|fleet| fleet.status()),
        "patterns": config.patterns.iter().map(pattern).collect::<Value>(),
        "topics": topics,
        "errors": errors.iter().map(describe_error).collect::<Value>(),
    })))
}

fn seconds_since(epoch_ms: i64) -> i64 {
    (system::epoch_ms() - epoch_ms).max(0) / 1000
}

/// The whole fleet's, the latest first, each with the replica that had the last one. Those of other deployments' topics
/// are left out.
fn recent_errors(gateway: &Shared, snapshot: &Snapshot) -> Vec<(String, RecentError)> {
    let config = &snapshot.loaded.config;
    let mut all = gateway
        .fleet
        .as_ref()
        .map(|fleet| fleet.other_replicas_errors())
        .unwrap_or_default();
    all.retain(|(_, error)| {
        config.topics.contains_key(&error.topic) || config.entry_name(&error.topic).is_some()
    });
    all.extend(
        gateway
            .registry
            .errors
            .list()
            .into_iter()
            .map(|error| ("this replica".to_owned(), error)),
    );
    all.sort_by_key(|(_, error)| Reverse(error.at));
    let mut merged = Vec::<(String, RecentError)>::new();
    for (replica, error) in all {
        match merged
            .iter()
            .position(|(_, known)| (&known.topic, &known.code) == (&error.topic, &error.code))
        {
            Some(index) => merged[index].1.count += error.count,
            None if merged.len() < MAX_ERRORS => merged.push((replica, error)),
            None => {}
        }
    }
    merged
}

fn describe_error((replica, error): &(String, RecentError)) -> Value {
    let mut described = json!(error);
    described["at"] = jiff::Timestamp::from_millisecond(error.at)
        .unwrap_or_default()
        .to_string()
        .into();
    described["seconds_ago"] = seconds_since(error.at).into();
    described["replica"] = replica.as_str().into();
    described
}

fn owner_status(gateway: &Shared, served: &ServedTopic, status: &TopicStatus) -> Option<Value> {
    let owned = served.owned()?;
    let labels = [&served.label];
    let unfenced = gateway
        .registry
        .owners
        .is_unfenced()
        .then(|| FENCE_WARNING.to_owned());
    Some(json!({
        "owned_partitions": status.assigned_partitions,
        "duplicates": gateway.metrics.duplicates.with_label_values(&labels).get(),
        "held_events": status.held_events,
        "late_events": gateway.metrics.late_events.with_label_values(&labels).get(),
        "window_bytes": status.window_bytes,
        "window_memory": served.owner_settings()?.window_memory,
        "last_rebuild_seconds": owned.last_rebuild().as_secs_f64(),
        "error": owned.error().or(unfenced),
    }))
}

/// The topics whose names contain `filter`. Those of patterns come by how much they need looking at.
fn shown<'a>(
    gateway: &Shared,
    snapshot: &'a Snapshot,
    statuses: &'a [TopicStatus],
    errors: &[(String, RecentError)],
    filter: &str,
) -> Vec<(&'a Arc<ServedTopic>, &'a TopicStatus)> {
    let all = snapshot.topics.values().zip(statuses);
    let (mut of_patterns, mut shown): (Vec<_>, Vec<_>) =
        all.partition(|(served, _)| served.entry.is_pattern());
    of_patterns.retain(|(served, _)| served.topic().name().to_lowercase().contains(filter));
    of_patterns.sort_by_cached_key(|(served, status)| {
        let topic = served.topic();
        let move_status = gateway
            .fleet
            .as_ref()
            .and_then(|fleet| fleet.move_status(topic.name()));
        let is_slow = status
            .oldest_arrivals
            .iter()
            .flatten()
            .any(|arrived| arrived.elapsed().as_secs() >= 1);
        let overflow = gateway
            .fleet
            .as_ref()
            .and_then(|fleet| fleet.overflow_status(topic.name()));
        let is_in_trouble = is_slow
            || errors.iter().any(|(_, error)| error.topic == topic.name())
            || overflow.is_some_and(|status| !status.queues.is_empty())
            || snapshot.unavailable(served).is_some()
            || move_status.is_some_and(|status| status.state != MoveState::Settled);
        let is_named = topic.name().eq_ignore_ascii_case(filter);
        Reverse((
            is_named,
            is_in_trouble,
            topic.skew().busiest_load(gateway.second()),
        ))
    });
    shown.extend(of_patterns.into_iter().take(MAX_PATTERN_TOPICS));
    shown
}
