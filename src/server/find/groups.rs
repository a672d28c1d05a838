//! Which consumer groups have read a topic, and how far.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

use crate::{kafka::Client, model::quote, replicas::fleet::ROUTING_GROUP};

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
    let mut names = match client.list_groups().await {
        Ok(names) => names,
        Err(error) => {
            notes.push(format!("the groups cannot be listed: {error}"));
            return Vec::new();
        }
    };
    // The offsets of Keyway's own groups mark where a window begins, and not what anyone has read.
    names.retain(|name, _| name != owner_group && name != ROUTING_GROUP);
    let mut groups = Vec::new();
    for (name, answer) in client.group_offsets(&names, topic, partition_count).await {
        match answer {
            Ok(progress) if progress.committed.is_empty() => {}
            Ok(progress) => groups.push(Group {
                name,
                committed: progress.committed,
            }),
            Err(error) => notes.push(format!(
                "the offsets of the group {} cannot be read: {error}",
                quote(name)
            )),
        }
    }
    groups
}
