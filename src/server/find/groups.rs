//! Which consumer groups have read a topic, and how far.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, stream};
use serde::Serialize;

use crate::{
    kafka::{self, Client, GroupOffsets},
    model::quote,
};

const MAX_GROUPS: usize = 1000;
const ASKED_AT_ONCE: usize = 8;

#[derive(Serialize)]
pub struct Group {
    pub name: String,
    /// By partition.
    pub committed: BTreeMap<u32, i64>,
}

/// The groups that have committed an offset on the topic. What could not be found out goes into `notes`.
pub async fn of_topic(
    client: &Arc<Client>,
    topic: &str,
    partition_count: u32,
    owner_group: &str,
    notes: &mut Vec<String>,
) -> Vec<Group> {
    let mut names = match kafka::list_groups(client).await {
        Ok(names) => names,
        Err(error) => {
            notes.push(format!("the groups cannot be listed: {error}"));
            return Vec::new();
        }
    };
    // The offsets of Keyway's own groups mark where a window begins, and not what anyone has read.
    names.retain(|name| name != owner_group);
    if names.len() > MAX_GROUPS {
        notes.push(format!(
            "only the first {MAX_GROUPS} of {} groups were asked",
            names.len()
        ));
    }
    let mut answers = stream::iter(names.into_iter().take(MAX_GROUPS))
        .map(|name| async move {
            let fetched = GroupOffsets::new(client.clone(), &name)
                .fetch(topic, 0..partition_count)
                .await;
            (name, fetched)
        })
        .buffered(ASKED_AT_ONCE);
    let mut groups = Vec::new();
    while let Some((name, fetched)) = answers.next().await {
        match fetched {
            Ok(offsets) if offsets.is_empty() => {}
            Ok(offsets) => {
                let committed = offsets
                    .into_iter()
                    .map(|(partition, committed)| (partition, committed.offset))
                    .collect();
                groups.push(Group { name, committed });
            }
            Err(error) => notes.push(format!(
                "the offsets of the group {} cannot be read: {error}",
                quote(name)
            )),
        }
    }
    groups
}
