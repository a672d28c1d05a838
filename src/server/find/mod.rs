//! Finds a key's records, and the groups that have read them, for `keyway find` and the status page.

mod groups;
mod places;
mod records;

use std::{sync::Arc, time::Duration};

use serde::Serialize;

use self::{groups::Group, places::Places, records::Searched};
pub use self::{places::Place, records::Record};
use crate::{
    config::Role,
    kafka::{Client, KafkaError, TopicReader},
    model::{ErrorCode, RequestError, quote, reject},
    replicas::{
        fleet::{self, Period},
        owners,
    },
    server::gateway::LoadedConfig,
    topics::TopicEntry,
};

pub struct Bounds {
    /// How many offsets are read from the end of each partition.
    pub last: u64,
    /// How many records are reported.
    pub limit: usize,
    pub timeout: Duration,
    pub with_values: bool,
}

#[derive(Serialize)]
pub struct Found {
    pub places: Vec<Place>,
    pub searched: Vec<Searched>,
    /// How many of the searched records have the key.
    pub count: u64,
    pub records: Vec<Record>,
    pub groups: Vec<Group>,
    /// What could not be found out.
    pub notes: Vec<String>,
}

pub async fn find(
    loaded: &LoadedConfig,
    topic: &str,
    key: &[u8],
    bounds: &Bounds,
) -> Result<Found, RequestError> {
    match tokio::time::timeout(bounds.timeout, search(loaded, topic, key, bounds)).await {
        Ok(found) => found,
        Err(_) => reject!(
            TopicUnavailable,
            "the last {} offsets of the key's partitions were not read within {}",
            bounds.last,
            humantime::format_duration(bounds.timeout)
        ),
    }
}

async fn search(
    loaded: &LoadedConfig,
    topic: &str,
    key: &[u8],
    bounds: &Bounds,
) -> Result<Found, RequestError> {
    let Some(entry) = loaded.entry_for(topic) else {
        reject!(UnknownTopic, "the topic {} is not configured", quote(topic))
    };
    if entry.settings.is_entrance() {
        reject!(
            UnknownTopic,
            "`{topic}` is an entrance and holds no records; name the topic that it leads to"
        );
    }
    if key.is_empty() {
        reject!(MissingKey, "name the key to look for");
    }
    let unreadable = |error: KafkaError| {
        RequestError::new(
            ErrorCode::TopicUnavailable,
            format!("cannot read `{topic}`: {error}"),
        )
    };
    let client = Client::new(&loaded.kafka).map_err(unreadable)?;
    let reader = TopicReader::open(client.clone(), topic)
        .await
        .map_err(unreadable)?;
    let partition_count = reader.partition_count();
    let entry = entry
        .with_count(partition_count, &loaded.errors)
        .map_err(|cause| RequestError::new(ErrorCode::TopicUnavailable, cause))?;
    let entry = loaded.with_key_schema(&entry, topic).await?;

    let mut notes = Vec::new();
    let places = places(
        loaded,
        &client,
        &entry,
        topic,
        key,
        partition_count,
        &mut notes,
    )
    .await;
    if let (Some(misfit), true) = (&places.misfit, places.stored_keys.is_empty()) {
        reject!(InvalidKey, "{misfit}");
    }
    let mut matches = records::read(&reader, places.partitions(), &places.stored_keys, bounds)
        .await
        .map_err(unreadable)?;
    if matches.count == 0
        && entry.settings.schema.key.is_none()
        && records::has_framed_keys(&reader).await
    {
        notes.push("the topic has keys that are framed with a schema; to find those, give its entry `schema.key`".into());
    }
    let owner_group = owners::group_name(loaded.config.kafka.owner_group.as_deref(), topic);
    let groups = groups::of_topic(&client, topic, partition_count, &owner_group, &mut notes).await;
    let subject = entry
        .settings
        .schema
        .value
        .clone()
        .unwrap_or_default()
        .subject(topic, Role::Value);
    for record in &mut matches.latest {
        let has_read = |group: &&Group| {
            group
                .committed
                .get(&record.partition)
                .is_some_and(|&next| next > record.offset)
        };
        record.read_by = groups
            .iter()
            .filter(has_read)
            .map(|group| group.name.clone())
            .collect();
        if bounds.with_values
            && let Err(note) = record.show_value(loaded.schemas.as_ref(), &subject).await
            && !notes.contains(&note)
        {
            notes.push(note);
        }
    }
    Ok(Found {
        places: places.list,
        searched: matches.searched,
        count: matches.count,
        records: matches.latest,
        groups,
        notes,
    })
}

/// By the fleet's routings where it has any for the topic, and otherwise by the file's.
async fn places(
    loaded: &LoadedConfig,
    client: &Arc<Client>,
    entry: &TopicEntry,
    topic: &str,
    key: &[u8],
    partition_count: u32,
    notes: &mut Vec<String>,
) -> Places {
    let mut routings = Vec::new();
    if let Some(settings) = &loaded.config.fleet {
        match fleet::remembered_routings(client.clone(), &settings.topic, topic, &entry.settings)
            .await
        {
            Ok(remembered) => routings = remembered,
            Err(error) => notes.push(format!(
                "earlier routings are unknown, since the fleet topic cannot be read: {error}"
            )),
        }
    }
    let mut places = Places::default();
    for (period, pipeline) in routings {
        match pipeline {
            Ok(pipeline) => places.add(period, &pipeline, key, partition_count),
            Err(note) => notes.push(note),
        }
    }
    if !places
        .list
        .iter()
        .any(|place| place.routing == Period::InForce)
    {
        places.add(Period::InForce, &entry.pipeline, key, partition_count);
    }
    places
}
