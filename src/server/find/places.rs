//! Which bytes a key is stored as, and in which partitions it can be.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::{
    config::Hash,
    replicas::fleet::Period,
    routing::{KeyKind, KeyText, hash::place},
    write::pipeline::Pipeline,
};

/// Where one routing puts the key.
#[derive(PartialEq, Serialize)]
pub struct Place {
    pub routing: Period,
    pub fingerprint: String,
    /// `None` where the key alone does not decide the partition.
    pub rule: Option<String>,
    pub partitions: Vec<u32>,
}

#[derive(Default)]
pub struct Places {
    pub list: Vec<Place>,
    pub stored_keys: BTreeSet<Vec<u8>>,
    /// Why the key is not one of this topic, if no routing could store it.
    pub misfit: Option<String>,
}

impl Places {
    pub fn add(&mut self, routing: Period, pipeline: &Pipeline, key: &[u8], partition_count: u32) {
        let router = &pipeline.router;
        // `7` may have been sent as a string or as a number, which `key_encoding: json` stores differently.
        let mut kinds = vec![KeyKind::String];
        if crate::json::is_value(key) {
            kinds.push(KeyKind::Literal);
        }
        for kind in kinds {
            let key = KeyText {
                text: key.into(),
                kind,
            };
            match router.keying.encode(key.clone()) {
                Ok(stored) => {
                    self.stored_keys.insert(stored.into_owned());
                }
                Err(error) => {
                    self.misfit = Some(error.detail);
                    continue;
                }
            }
            let routed = pipeline
                .route_alone(Some(key), None)
                .filter(|_| !router.may_split_keys);
            let (rule, mut partitions) = match routed {
                Some((_, event)) => (
                    Some(router.rule_name(event.via).into_owned()),
                    vec![event.partition],
                ),
                None => (None, (0..partition_count).collect()),
            };
            partitions.retain(|&partition| partition < partition_count);
            let place = Place {
                routing,
                fingerprint: pipeline.fingerprint.clone(),
                rule,
                partitions,
            };
            if !self.list.contains(&place) {
                self.list.push(place);
            }
        }
    }

    /// The other partitions in which common clients would put the key, with the hash that would.
    pub fn under_other_hashes(&self, partition_count: u32) -> BTreeMap<u32, Hash> {
        let searched = self.partitions();
        let mut others = BTreeMap::new();
        for hash in [Hash::Fnv1a, Hash::Crc32, Hash::Murmur2] {
            others.extend(
                self.stored_keys
                    .iter()
                    .map(|key| (place(hash, key, partition_count.max(1)), hash)),
            );
        }
        others.retain(|partition, _| !searched.contains(partition));
        others
    }

    pub fn partitions(&self) -> BTreeSet<u32> {
        self.list
            .iter()
            .flat_map(|place| place.partitions.iter().copied())
            .collect()
    }
}
