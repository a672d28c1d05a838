//! A rule table that evens the load by moving few keys.

use std::collections::BTreeMap;

use serde::Serialize;

use super::KeyLoad;
use crate::{
    config::{Policy, word},
    routing::Router,
    topics::skew,
};

/// A busiest partition within this multiple of the mean is even enough.
const EVEN: f64 = 1.1;
/// A move that takes less than this share of the mean off the busiest partition is not worth its risk.
const WORTHWHILE: f64 = 0.01;
const MAX_MOVES: usize = 1000;

#[derive(Serialize)]
pub struct Suggestion {
    pub moved_keys: usize,
    pub skew_ratio: f64,
    /// Settings for the topic; empty where no move helps.
    pub yaml: String,
}

/// Greedy: each step makes the one move from the busiest to the idlest partition that helps most.
pub fn rules<'a>(
    keys: impl Iterator<Item = &'a KeyLoad>,
    router: &Router,
    actual: u32,
) -> Suggestion {
    let reach = router.reach(actual);
    let count = router
        .partitions
        .unwrap_or(0)
        .max(actual)
        .max(reach.last().map_or(1, |last| last + 1));
    let mut loads = vec![0; count as usize];
    let mut movable = vec![Vec::new(); count as usize];
    for (key, (bytes, partition)) in keys.filter_map(|key| Some((key, key.after.as_ref()?))) {
        loads[*partition as usize] += key.events();
        movable[*partition as usize]
            .extend(std::str::from_utf8(bytes).map(|text| (key.events(), text)));
    }
    let mean = loads.iter().sum::<u64>() as f64 / f64::from(count);
    let mut moves = BTreeMap::<usize, Vec<&str>>::new();
    for _ in 0..MAX_MOVES {
        let by_load = |&partition: &usize| loads[partition];
        let (Some(from), Some(to)) = (
            (0..loads.len()).max_by_key(by_load),
            (0..loads.len()).min_by_key(by_load),
        ) else {
            break;
        };
        // A key that is more than a partition's fair load would swamp whichever keys it joined.
        let may_go = |&index: &usize| loads[to] == 0 || movable[from][index].0 as f64 <= mean;
        let peak_after = |events: u64| (loads[from] - events).max(loads[to] + events);
        let best = (0..movable[from].len())
            .filter(may_go)
            .min_by_key(|&index| (peak_after(movable[from][index].0), movable[from][index].1));
        let helps = |&index: &usize| {
            loads[from] as f64 - peak_after(movable[from][index].0) as f64 >= WORTHWHILE * mean
        };
        let Some(best) = best
            .filter(helps)
            .filter(|_| loads[from] as f64 > EVEN * mean)
        else {
            break;
        };
        let (events, key) = movable[from].swap_remove(best);
        (loads[from], loads[to]) = (loads[from] - events, loads[to] + events);
        moves.entry(to).or_default().push(key);
    }
    let counted = (0..)
        .zip(&loads)
        .filter(|(partition, load)| **load > 0 || reach.contains(partition));
    Suggestion {
        moved_keys: moves.values().map(Vec::len).sum(),
        skew_ratio: skew::ratio(counted.map(|(_, load)| *load)),
        yaml: if moves.is_empty() {
            String::new()
        } else {
            yaml(&moves, router, &reach, count)
        },
    }
}

fn yaml(moves: &BTreeMap<usize, Vec<&str>>, router: &Router, reach: &[u32], count: u32) -> String {
    let rule = |(partition, keys)| {
        let keys = serde_json::json!(keys).to_string().replace("${", "$${");
        format!("    - {{when: {{key: {{in: {keys}}}}}, partition: {partition}}}\n")
    };
    let rules: String = moves.iter().map(rule).collect();
    let (note, otherwise) = match router.policy {
        Policy::Rules => (
            "  # These go before the topic's present rules.\n",
            String::new(),
        ),
        _ => ("", format!("  otherwise: {{partitions: {reach:?}}}\n")),
    };
    format!(
        "partitions: {count}\nrouting:\n  policy: rules\n  hash: {}\n{note}  rules:\n{rules}{otherwise}",
        word(router.hash)
    )
}
