//! Finds a key's records, and the groups that have read them, for `keyway find` and the status page.

mod groups;
mod places;
mod records;

use std::{sync::Arc, time::Duration};

use serde::Serialize;

use self::{groups::Group, places::Places, records::Searched};
pub use self::{places::Place, records::Record};
use crate::{
    config::{Role, word},
    kafka::{Client, KafkaError, TopicReader},
    model::{ErrorCode, RequestError, quote, reject},
    replicas::{
        fleet::{self, Period, Remembered},
        owners,
    },
    server::gateway::LoadedConfig,
    topics::TopicEntry,
    write::pipeline::Pipeline,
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
    /// Set while the topic has deferred events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// What could not be found out.
    pub notes: Vec<String>,
}

/// The key's records in the overflow topic that had not been copied at the copier's last report.
#[derive(Serialize)]
pub struct Waiting {
    pub topic: String,
    pub searched: Vec<Searched>,
    pub count: u64,
    pub records: Vec<Record>,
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
    let remembered = remembered(loaded, &client, &entry, topic, &mut notes).await;
    let places = places(
        remembered.routings,
        &entry,
        key,
        partition_count,
        &mut notes,
    );
    if let (Some(misfit), true) = (&places.misfit, places.stored_keys.is_empty()) {
        reject!(InvalidKey, "{misfit}");
    }
    let mut matches = records::read(
        &reader,
        places
            .partitions()
            .into_iter()
            .map(|partition| (partition, 0))
            .collect(),
        &places.stored_keys,
        bounds,
    )
    .await
    .map_err(unreadable)?;
    if matches.count == 0 {
        let hashes = places.under_other_hashes(partition_count);
        let elsewhere = records::read(
            &reader,
            hashes.keys().map(|&partition| (partition, 0)).collect(),
            &places.stored_keys,
            bounds,
        )
        .await
        .map_err(unreadable)?;
        if let Some(record) = elsewhere.latest.last() {
            notes.push(format!("the key is not where the routing puts it, but where `hash: {}` does, so another producer has written it", word(hashes[&record.partition])));
            matches = elsewhere;
        }
    }
    let mut waiting = None;
    if let Some((overflow, starts)) = remembered.waiting {
        let read = async {
            records::read(
                &TopicReader::open(client.clone(), &overflow).await?,
                starts,
                &places.stored_keys,
                bounds,
            )
            .await
        };
        match read.await {
            Ok(found) => {
                waiting = Some(Waiting {
                    topic: overflow,
                    searched: found.searched,
                    count: found.count,
                    records: found.latest,
                })
            }
            Err(error) => notes.push(format!(
                "deferred events are not shown, since `{overflow}` cannot be read: {error}"
            )),
        }
    }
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
    }
    for record in matches
        .latest
        .iter_mut()
        .chain(waiting.iter_mut().flat_map(|waiting| &mut waiting.records))
    {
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
        waiting,
        notes,
    })
}

async fn remembered(
    loaded: &LoadedConfig,
    client: &Arc<Client>,
    entry: &TopicEntry,
    topic: &str,
    notes: &mut Vec<String>,
) -> Remembered {
    let Some(settings) = &loaded.config.fleet else {
        return Remembered::default();
    };
    let remembered =
        fleet::remembered(client.clone(), &settings.topic, topic, &entry.settings).await;
    remembered.unwrap_or_else(|error| {
        notes.push(format!(
            "earlier routings are unknown, since the fleet topic cannot be read: {error}"
        ));
        Remembered::default()
    })
}

/// By the fleet's routings where it has any for the topic, and otherwise by the file's.
fn places(
    routings: Vec<(Period, Result<Arc<Pipeline>, String>)>,
    entry: &TopicEntry,
    key: &[u8],
    partition_count: u32,
    notes: &mut Vec<String>,
) -> Places {
    let mut places = Places::default();
    // A balanced topic soon has more earlier tables than are remembered, and every key began where its hash puts it.
    let is_other = |(_, pipeline): &(Period, Result<Arc<Pipeline>, String>)| {
        pipeline
            .as_ref()
            .is_ok_and(|pipeline| pipeline.fingerprint != entry.pipeline.fingerprint)
    };
    if entry.pipeline.router.slices.is_some()
        && !routings.is_empty()
        && routings.iter().all(is_other)
    {
        places.add(Period::Earlier, &entry.pipeline, key, partition_count);
    }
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
