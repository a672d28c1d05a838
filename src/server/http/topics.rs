//! The routes that describe topics.

use std::sync::Arc;

use axum::{Json, extract::State};
use http::HeaderMap;
use serde::Serialize;
use utoipa::ToSchema;

use super::{Shared, params::Params};
use crate::{
    config::{Role, word},
    model::RequestError,
    server::gateway::Snapshot,
    topics::ServedTopic,
    write::Access,
};

/// How a topic is routed.
#[derive(Serialize, ToSchema)]
pub struct Topic {
    /// Its name in Kafka.
    #[schema(example = "orders")]
    name: String,
    /// The pattern that serves it, where it is not listed by its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pattern: Option<String>,
    /// For an entrance, the template of the topic that each event goes to.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    destination: Option<String>,
    /// The registry's subject that values must fit, where there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    value_subject: Option<String>,
    /// The same for keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    key_subject: Option<String>,
    /// `hash`, `pinned`, `round_robin` or `rules`.
    #[schema(example = "hash")]
    policy: String,
    /// `plain`, or the change format.
    #[schema(example = "plain")]
    format: String,
    /// How a body is cut into events, unless that is `auto`: `none`, `lines`, or the JSON pointer of a list.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    split: Option<String>,
    /// The count that keys are spread over, where one is configured.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<i32>, nullable = false, example = 12)]
    configured_partitions: Option<u32>,
    /// The count in Kafka, while it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<i32>, nullable = false, example = 12)]
    actual_partitions: Option<u32>,
    /// Of the routing in force. It is the same wherever keys are placed the same way.
    #[schema(example = "6f1c0b7a52d9e348")]
    fingerprint: String,
    /// In a fleet, that of the routing in this replica's file.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    wanted_fingerprint: Option<String>,
    /// `ordered`, or `exactly_once` where a repeated id is recognised.
    #[schema(example = "ordered")]
    delivery: String,
    /// For how long ids and positions are remembered, on a topic with `exactly_once` or `order_by`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    window_seconds: Option<i64>,
    /// The field that each key's events are written in the order of, where there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    order_by: Option<String>,
    /// That field's first value for a new key.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    order_start: Option<i64>,
    /// Whether writes are answered 503 on purpose.
    paused: bool,
    /// Why Kafka cannot take the topic's events, if it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    unavailable: Option<String>,
}

/// The topics that the caller may use.
#[derive(Serialize, ToSchema)]
pub struct TopicList {
    /// Sorted by name. Of the topics that a pattern serves, only those in use are listed.
    topics: Vec<Topic>,
}

impl Topic {
    pub fn new(snapshot: &Snapshot, wanted: &Arc<ServedTopic>) -> Self {
        let served = snapshot.in_force(wanted);
        let topic = served.topic();
        let pipeline = &served.pipeline;
        let state = topic.state();
        let subject = |role| {
            Some(
                served
                    .entry
                    .settings
                    .schema
                    .of(role)?
                    .subject(topic.name(), role),
            )
        };
        let owner_settings = served.owner_settings();
        let order_by = owner_settings.and_then(|settings| settings.order_by.as_ref());
        Self {
            name: topic.name().to_owned(),
            value_subject: subject(Role::Value),
            key_subject: subject(Role::Key),
            pattern: served.entry.is_pattern().then(|| served.entry.name.clone()),
            destination: pipeline.destination().map(ToString::to_string),
            delivery: word(
                owner_settings
                    .map(|settings| settings.delivery)
                    .unwrap_or_default(),
            ),
            window_seconds: owner_settings.map(|settings| settings.window.0.as_secs() as i64),
            order_by: order_by.map(|order_by| order_by.field.clone()),
            order_start: order_by.and_then(|order_by| order_by.first()),
            policy: word(pipeline.router.policy),
            format: word(pipeline.format()),
            split: Some(word(&served.entry.settings.split)).filter(|split| split != "auto"),
            configured_partitions: pipeline.router.partitions,
            actual_partitions: state
                .partition_count()
                .filter(|_| pipeline.destination().is_none()),
            fingerprint: pipeline.fingerprint.clone(),
            wanted_fingerprint: snapshot
                .loaded
                .config
                .fleet
                .as_ref()
                .map(|_| wanted.pipeline.fingerprint.clone()),
            paused: topic.is_paused(),
            unavailable: snapshot.unavailable(wanted).map(|error| error.detail),
        }
    }
}

/// List the topics
#[utoipa::path(get, path = "/v1/topics", tag = "topics", responses((status = 200, description = "The caller's topics.", body = TopicList)))]
pub async fn list_topics(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Json<TopicList>, RequestError> {
    let snapshot = gateway.snapshot();
    let access = Access::of(&snapshot, &headers).await?;
    Ok(Json(TopicList {
        topics: snapshot
            .topics
            .values()
            .filter(|served| access.may_use(served.topic().name()))
            .map(|served| Topic::new(&snapshot, served))
            .collect(),
    }))
}

/// Describe a topic
#[utoipa::path(
    get, path = "/v1/topics/{topic}", tag = "topics",
    params(("topic" = String, Path, description = "A configured topic or entrance, or a name that matches a pattern.", example = "orders")),
    responses((status = 200, description = "The topic's routing.", body = Topic)),
)]
pub async fn get_topic(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    headers: HeaderMap,
) -> Result<Json<Topic>, RequestError> {
    Access::of(&gateway.snapshot(), &headers)
        .await?
        .check(&topic)?;
    let (snapshot, served) = gateway.running_topic(&topic).await?;
    Ok(Json(Topic::new(&snapshot, &served)))
}
