//! What would even the load of a census: rules, or on a balanced topic its next round.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::KeyLoad;
use crate::{
    replicas::balance::core::Balancer,
    routing::Router,
    topics::skew::{self, KeyToMove, Load, PresentRouting},
};

#[derive(Default, Serialize)]
pub struct Suggestion {
    pub moved_keys: usize,
    pub skew_ratio: f64,
    /// Settings for the topic; empty where no move helps, and on a balanced topic.
    pub yaml: String,
    /// On a balanced topic, what it would do by itself under this load.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round: Option<String>,
    /// How many partitions it would use, if it gives a key one of its own.
    #[serde(skip)]
    pub partitions: Option<usize>,
}

pub fn suggest<'a>(
    keys: impl Iterator<Item = &'a KeyLoad>,
    router: &Router,
    actual: u32,
) -> Suggestion {
    let mut placed = Vec::from_iter(keys.filter_map(|key| {
        Some((
            key.after.as_ref()?,
            Load {
                events: key.events(),
                bytes: key.bytes,
            },
        ))
    }));
    placed.sort_by_key(|(after, _)| *after);
    let mut loads = BTreeMap::from_iter(
        router
            .reach(actual)
            .into_iter()
            .map(|partition| (partition, Load::default())),
    );
    let mut keys_on = BTreeMap::<u32, usize>::new();
    for ((_, partition), load) in &placed {
        *loads.entry(*partition).or_default() += *load;
        *keys_on.entry(*partition).or_default() += 1;
    }
    let mut suggestion = Suggestion {
        skew_ratio: skew::ratio(loads.values().map(|load| load.events)),
        ..Suggestion::default()
    };
    if let (Some(table), Some(partitions)) = (&router.slices, router.partitions) {
        let mut by_slice = vec![Load::default(); table.homes.len()];
        for ((key, _), load) in &placed {
            by_slice[table.slice_of(router.hash, key)] += *load;
        }
        let balancer = Balancer {
            table,
            partitions,
            tolerance: router.tolerance,
            resting: &BTreeSet::new(),
        };
        suggestion.round = balancer
            .plan_for_steady(&by_slice)
            .map(|round| round.account);
    }
    let hashed = router.fallback_partitions().unwrap_or_default();
    let isolated = keys_on
        .iter()
        .filter(|(partition, keys)| **keys == 1 && !hashed.contains(partition));
    let isolated = Vec::from_iter(isolated.map(|(&partition, _)| partition));
    let text = |key| String::from_utf8(router.keying.shown(key).into_owned()).ok();
    let named = Vec::from_iter(
        placed
            .iter()
            .filter_map(|((key, partition), load)| Some((text(key)?, *partition, *load))),
    );
    let keys = Vec::from_iter(named.iter().map(|(text, partition, load)| KeyToMove {
        text,
        partition: *partition,
        load: *load,
    }));
    if let Some(remedy) = PresentRouting::of(router)
        .and_then(|routing| skew::remedy(&routing, &loads, &isolated, &keys))
    {
        let events = loads.values().map(|load| load.events).sum::<u64>() as f64;
        suggestion.skew_ratio = skew::ratio(
            remedy
                .events
                .iter()
                .map(|share| (share * events).round() as u64),
        );
        suggestion.moved_keys = remedy.moved_keys;
        suggestion.partitions = (remedy.isolated_keys > 0).then_some(remedy.events.len());
        suggestion.yaml = remedy.yaml;
    }
    suggestion
}
