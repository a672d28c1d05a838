//! Settings to paste that give a hot key a partition of its own, or spread keys that collide.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    Load,
    planner::{Goal, Item, Planner, Weight},
};

use crate::{
    config::{Policy, word},
    routing::Router,
};

const EVEN: f64 = 1.1;
const LEAST_GAIN: f64 = 0.01;
const MAX_MOVES: usize = 1000;
const MAX_ISOLATED: usize = 4;
/// A key gets a partition of its own only where the busiest has this many times the mean,
const UNEVEN: f64 = 1.3;
/// and only if that leaves the busiest of the others at most this share of it.
const WORTH_A_PARTITION: f64 = 0.85;

/// What the settings must keep of the present routing.
pub struct PresentRouting {
    /// The configured count, or else the one that the routing needs.
    pub partitions: u32,
    pub hash: String,
    pub has_rules: bool,
    /// The partitions of the keys that no rule takes, in the order that they are hashed over. `None` refuses them.
    pub otherwise: Option<Vec<u32>>,
}

impl PresentRouting {
    /// `None` where rules cannot place keys, or the topic needs none.
    pub fn of(router: &Router) -> Option<Self> {
        (!matches!(router.policy, Policy::RoundRobin | Policy::Balanced)).then(|| Self {
            partitions: router.needed_partitions(),
            hash: word(router.hash),
            has_rules: router.policy == Policy::Rules,
            otherwise: router.fallback_partitions().map(<[u32]>::to_vec),
        })
    }
}

pub struct KeyToMove<'a> {
    pub text: &'a str,
    pub partition: u32,
    pub load: Load,
}

pub struct Remedy {
    pub yaml: String,
    pub moved_keys: usize,
    /// How many keys get a partition of their own.
    pub isolated_keys: usize,
    /// The share of the events on each partition that can be reached afterwards.
    pub events: Vec<f64>,
}

/// `loads` has the partitions that can be reached, and `isolated` those that one key has to itself.
/// `None` where no rule helps.
pub fn remedy(
    routing: &PresentRouting,
    loads: &BTreeMap<u32, Load>,
    isolated: &[u32],
    keys: &[KeyToMove],
) -> Option<Remedy> {
    let mut total = Load::default();
    for &load in loads.values() {
        total += load;
    }
    let mut partitions = Vec::from_iter(loads.keys().copied());
    let index_of = |partition: &u32| partitions.binary_search(partition).ok();
    let item = |key: &KeyToMove| {
        Some(Item {
            partition: index_of(&key.partition)?,
            weight: Weight::of(key.load, total),
            may_move: true,
        })
    };
    let before = Planner {
        loads: loads
            .values()
            .map(|&load| Weight::of(load, total))
            .collect(),
        items: keys.iter().map(item).collect::<Option<_>>()?,
        isolated: isolated.iter().filter_map(index_of).collect(),
    };
    let after = plan(before.clone());
    let spare = (0..).filter(|partition| !loads.contains_key(partition));
    partitions.extend(spare.take(after.loads.len() - before.loads.len()));

    let mut moves = BTreeMap::<u32, Vec<&str>>::new();
    for (key, item) in keys
        .iter()
        .zip(&after.items)
        .filter(|(_, item)| !item.may_move)
    {
        moves
            .entry(partitions[item.partition])
            .or_default()
            .push(key.text);
    }
    (!moves.is_empty()).then(|| Remedy {
        moved_keys: moves.values().map(Vec::len).sum(),
        isolated_keys: after.isolated.len() - before.isolated.len(),
        events: after.loads.iter().map(|load| load.events).collect(),
        yaml: yaml(routing, moves),
    })
}

/// Rules cannot name all the neighbours of a key that is too hot, so that key itself has to go.
fn plan(mut isolating: Planner) -> Planner {
    let evened = |mut planner: Planner| {
        planner.even_out(&Goal {
            ratio: EVEN,
            least_gain: LEAST_GAIN,
            most_moves: MAX_MOVES,
            to_fill: Vec::new(),
        });
        planner
    };
    let mut best = evened(isolating.clone());
    let mut tried = best.clone();
    // One that helps little may be worth its partition together with the next, which is as hot.
    for _ in 0..MAX_ISOLATED {
        let busiest = tried
            .busiest()
            .filter(|_| tried.peak() >= UNEVEN * tried.mean());
        let key = busiest.and_then(|busiest| tried.heaviest_on(busiest));
        let Some(key) = key.filter(|&key| tried.items[key].weight.cost() >= tried.mean() / 2.0)
        else {
            break;
        };
        let own = isolating.loads.len();
        isolating.loads.push(Weight::default());
        isolating.isolated.push(own);
        isolating.move_item(key, own);
        tried = evened(isolating.clone());
        if tried.peak() <= WORTH_A_PARTITION * best.peak() {
            best = tried.clone();
        }
    }
    best
}

fn yaml(routing: &PresentRouting, moves: BTreeMap<u32, Vec<&str>>) -> String {
    let partitions = moves
        .keys()
        .map(|partition| partition + 1)
        .fold(routing.partitions, u32::max);
    let mut text = format!(
        "partitions: {partitions}\nrouting:\n  policy: rules\n  hash: {}\n  rules:\n",
        routing.hash
    );
    for (partition, mut keys) in moves {
        keys.sort_unstable();
        let test = match keys[..] {
            [only] => format!("equals: {}", json!(only)),
            _ => format!("in: {}", json!(keys)),
        };
        let test = crate::text::printable(&test).replace("${", "$${");
        text += &format!("    - {{when: {{key: {{{test}}}}}, partition: {partition}}}\n");
    }
    if routing.has_rules {
        text += "    # Keep the present rules here.\n";
    }
    text + &match &routing.otherwise {
        Some(otherwise) => format!("  otherwise: {{partitions: {otherwise:?}}}\n"),
        None => "  otherwise: reject\n".to_owned(),
    }
}
