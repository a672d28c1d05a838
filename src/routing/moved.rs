//! Which partitions keys can leave when one routing follows another.
//!
//! A move waits only for these, so one too many costs time, and one too few would let a key overtake its backlog.

use std::collections::BTreeSet;

use hashbrown::HashMap;

use super::{Fingerprint, Home, KeyText, Router, Rule, Spread};
use crate::config::{Hash, Policy};

/// Above this, the pairs of rules are not compared one by one.
const MAX_PAIRS: usize = 1 << 20;

/// A rule that does not name its keys, or the fallback.
struct Branch<'a> {
    /// Equal for equal conditions, and empty for the fallback.
    condition: String,
    /// Empty where keys are refused.
    partitions: &'a [u32],
}

impl Router {
    /// The partitions on which this routing puts a key that `next` puts elsewhere or refuses. Both make keys alike.
    /// `actual` is the topic's partition count.
    pub fn partitions_left_for(&self, next: &Router, actual: u32) -> BTreeSet<u32> {
        let everywhere = || self.reach(actual).into_iter().collect();
        if [self.policy, next.policy].contains(&Policy::RoundRobin) {
            return everywhere();
        }
        if self.changed_table().or(next.changed_table()).is_some() {
            return self.slices_left_for(next).unwrap_or_else(everywhere);
        }
        let mut left = BTreeSet::new();
        let named = self.named_keys().chain(next.named_keys());
        for key in named.map(Some).chain([None]) {
            match (self.home(key.as_deref()), next.home(key.as_deref())) {
                (Home::At(old, _), Home::At(new, _)) if old == new => {}
                (Home::At(old, _), _) => drop(left.insert(old)),
                (Home::Unknown, _) if key.is_some() => return everywhere(),
                // Events without a key are compared with the branches below.
                (Home::Unknown | Home::Refused, _) => {}
            }
        }
        let old = self.branches();
        let new = next.branches();
        if old.len() * new.len() > MAX_PAIRS {
            return everywhere();
        }
        let mut earlier = HashMap::new();
        for (index, from) in old.iter().enumerate() {
            earlier.entry(&from.condition).or_insert(index);
            for to in &new {
                // A key that reaches `from` has failed every condition before it.
                if earlier.get(&to.condition).is_none_or(|&at| at == index) {
                    left.extend(self.left_between(from, next.hash, to));
                }
                if to.condition == from.condition {
                    break;
                }
            }
        }
        left
    }

    /// Every key that a lookup table or a rule names, in each encoding that its text may stand for.
    fn named_keys(&self) -> impl Iterator<Item = Vec<u8>> {
        self.rules.iter().flat_map(|rule| {
            let (table, texts) = match rule {
                Rule::Lookup(table) => (Some(table), Vec::new()),
                Rule::When(condition, _) => {
                    (None, condition.named_keys(&self.keying).unwrap_or_default())
                }
            };
            let mut keys = Vec::new();
            for text in texts {
                keys.push(text.to_vec());
                for reading in [KeyText::string(text), KeyText::literal(text)] {
                    keys.extend(self.keying.encode(reading).map(Vec::from));
                }
            }
            let listed = table
                .into_iter()
                .flat_map(|table| table.keys().map(<[u8]>::to_vec));
            listed.chain(keys)
        })
    }

    fn branches(&self) -> Vec<Branch<'_>> {
        let mut branches = Vec::new();
        for rule in &self.rules {
            if let Rule::When(condition, partitions) = rule
                && condition.named_keys(&self.keying).is_none()
            {
                let mut print = Fingerprint::default();
                condition.describe(&mut print);
                branches.push(Branch {
                    condition: print.finish(),
                    partitions,
                });
            }
        }
        branches.push(Branch {
            condition: String::new(),
            partitions: match &self.fallback {
                Some(Spread::Over(partitions)) => partitions,
                Some(Spread::Everywhere) | None => &[],
            },
        });
        branches
    }

    /// For keys that this routing hashes over `from`, and the next one over `to`.
    fn left_between(&self, from: &Branch, next_hash: Hash, to: &Branch) -> Vec<u32> {
        let old_count = from.partitions.len();
        let new_count = to.partitions.len();
        let step = greatest_common_divisor(old_count, new_count);
        let mut left = Vec::new();
        for (index, &partition) in from.partitions.iter().enumerate() {
            let differs = |place: usize| to.partitions[place] != partition;
            let can_leave = match self.hash {
                _ if new_count == 0 => true,
                hash if hash != next_hash => (0..new_count).any(differs),
                // A key keeps its place, or jumps to one that is new.
                Hash::Jump if index < new_count => {
                    differs(index) || (old_count..new_count).any(differs)
                }
                Hash::Jump => (0..new_count).any(differs),
                // The others take a remainder, which stays the same modulo the counts' common divisor.
                _ => (index % step..new_count).step_by(step).any(differs),
            };
            if can_leave {
                left.push(partition);
            }
        }
        left
    }
}

fn greatest_common_divisor(one: usize, other: usize) -> usize {
    if other == 0 {
        one
    } else {
        greatest_common_divisor(other, one % other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::{self, At, ConfigErrors},
        json::Pointers,
    };

    fn router(settings: &str) -> Router {
        let mut errors = ConfigErrors::default();
        let file = format!("topics: {{t: {{key: '{{/k}}', {settings}}}}}");
        let parsed = config::parse(file.as_bytes(), &mut errors).unwrap();
        let topic = &parsed.config.topics["t"];
        let router = Router::build(
            topic,
            &At::topic("t"),
            &mut Pointers::default(),
            &mut errors,
        );
        assert!(errors.is_empty(), "{errors}");
        router
    }

    fn left(from: &str, to: &str) -> Vec<u32> {
        Vec::from_iter(router(from).partitions_left_for(&router(to), 16))
    }

    #[test]
    fn only_partitions_that_a_key_can_leave_are_named() {
        let isolated = "partitions: 13, routing: {policy: rules, rules: [{when: {key: {equals: order-1}}, partition: 12}], \
                        otherwise: {partitions: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]}}";
        assert_eq!(left("partitions: 12", isolated), [10]);
        assert_eq!(left(isolated, "partitions: 12"), [12]);
        assert_eq!(left("partitions: 4", "partitions: 2"), [2, 3]);
        assert_eq!(left("partitions: 2", "partitions: 4"), [0, 1]);
    }

    #[test]
    fn no_key_leaves_a_partition_that_is_not_named() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut settings = || {
            let mut rules = Vec::new();
            for _ in 0..rng.usize(1..4) {
                let test = ["equals", "prefix"][rng.usize(..2)];
                let partitions: Vec<_> = (0..rng.usize(1..3)).map(|_| rng.u32(..4)).collect();
                let operand = rng.u32(..4);
                rules.push(format!(
                    "{{when: {{field: /k, {test}: '{operand}'}}, partitions: {partitions:?}}}"
                ));
            }
            format!(
                "partitions: {}, routing: {{policy: rules, hash: {}, rules: [{}]}}",
                rng.u32(4..9),
                ["murmur2", "murmur2", "jump", "jump", "fnv1a"][rng.usize(..5)],
                rules.join(", ")
            )
        };
        for _ in 0..300 {
            let pair = [settings(), settings()];
            let [from, to] = pair.each_ref().map(|settings| router(settings));
            let named = from.partitions_left_for(&to, 16);
            for key in (0..300).map(|number| number.to_string()) {
                let [Home::At(old, _), Home::At(new, _)] =
                    [&from, &to].map(|router| router.home(Some(key.as_bytes())))
                else {
                    panic!("every key has a place")
                };
                assert!(old == new || named.contains(&old), "{key} in {pair:?}");
            }
        }
    }
}
