//! Builds a topic's router from its settings, and reports those that contradict each other.

use std::{path::Path, sync::Arc};

use super::{Keying, Lookup, Router, Rule, Spread, condition, slices::MAX_BALANCED_PARTITIONS};
use crate::{
    config::{self, At, ConfigErrors, Keyless, Otherwise, Policy, SliceTable},
    json::Pointers,
};

pub const MAX_PARTITIONS: u32 = 65_535;
const MAX_RULES: usize = 10_000;

struct Builder<'a> {
    topic: &'a config::Topic,
    at: &'a At,
    errors: &'a mut ConfigErrors,
    highest: Option<(u32, At)>,
}

impl Router {
    /// The router is only fit for use while `errors` stays empty.
    pub fn build(
        topic: &config::Topic,
        at: &At,
        pointers: &mut Pointers,
        errors: &mut ConfigErrors,
    ) -> Self {
        let keying = Keying::build(topic, at, pointers, errors);
        let mut builder = Builder {
            topic,
            at,
            errors,
            highest: None,
        };
        builder.refuse_unused_settings();
        if let Some(count) = topic.partition_count() {
            match count {
                1..=MAX_PARTITIONS => builder.highest = Some((count - 1, at.to("partitions"))),
                _ => builder.errors.add(
                    &at.to("partitions"),
                    format!("must be between 1 and {MAX_PARTITIONS}"),
                ),
            }
        }
        let rule_names = builder.rule_names();
        let rules = topic.routing.rules.iter().enumerate();
        let rules = rules
            .filter_map(|(index, rule)| builder.rule(rule, index, &keying, pointers))
            .collect();
        Self {
            rules,
            rule_names,
            slices: builder.slices(),
            tolerance: topic.routing.tolerance(),
            // An entrance has no partitions.
            fallback: if topic.is_entrance() {
                None
            } else {
                builder.fallback()
            },
            highest: builder.highest,
            keying,
            policy: topic.routing.policy,
            partitions: topic.partition_count(),
            hash: topic.routing.hash.unwrap_or_default(),
            may_split_keys: topic.allow_partition || topic.allow_split_keys,
            allow_partition: topic.allow_partition,
            keyless: topic.keyless == Keyless::RoundRobin,
        }
    }
}

impl Builder<'_> {
    fn refuse_unused_settings(&mut self) {
        let (topic, routing, at) = (self.topic, &self.topic.routing, self.at.to("routing"));
        if self.errors.is_incomplete(&at.to("policy")) {
            return;
        }
        let hashed = [Policy::Hash, Policy::Rules, Policy::Balanced];
        for (setting, is_set, policies) in [
            (at.to("hash"), routing.hash.is_some(), &hashed[..]),
            (
                at.to("partition"),
                routing.partition.is_some(),
                &[Policy::Pinned],
            ),
            (
                at.to("tolerance"),
                routing.tolerance.is_some(),
                &[Policy::Balanced],
            ),
            (
                at.to("dry_run"),
                routing.dry_run.is_some(),
                &[Policy::Balanced],
            ),
            (at.to("rules"), !routing.rules.is_empty(), &[Policy::Rules]),
            (
                at.to("otherwise"),
                routing.otherwise.is_some(),
                &[Policy::Rules],
            ),
            (
                self.at.to("allow_split_keys"),
                topic.allow_split_keys,
                &[Policy::Rules],
            ),
        ] {
            if is_set && !policies.contains(&routing.policy) {
                let policy = config::word(routing.policy);
                let needed = config::word(policies[0]);
                self.errors.add(
                    &setting,
                    format!("has no effect with `policy: {policy}`; remove it, or use `policy: {needed}`"),
                );
            }
        }
        if routing.policy == Policy::Rules
            && routing.rules.is_empty()
            && !self.errors.is_incomplete(&at)
        {
            self.errors
                .add(&at.to("rules"), "`policy: rules` needs at least one rule");
        }
    }

    fn slices(&mut self) -> Option<SliceTable> {
        let routing = &self.topic.routing;
        let count = self
            .topic
            .partition_count()
            .filter(|&count| count > 0 && routing.policy == Policy::Balanced)?;
        if !(1.02..=100.0).contains(&routing.tolerance()) {
            self.errors.add(
                &self.at.to("routing").to("tolerance"),
                "must be between 1.02 and 100",
            );
        }
        if count > MAX_BALANCED_PARTITIONS {
            // That many stand for `partitions: follow`, until Kafka has said how many there are.
            if count != MAX_PARTITIONS {
                self.errors.add(
                    &self.at.to("partitions"),
                    format!(
                        "`policy: balanced` takes at most {MAX_BALANCED_PARTITIONS} partitions"
                    ),
                );
            }
            return None;
        }
        let table = routing
            .slices
            .clone()
            .unwrap_or_else(|| SliceTable::first(count));
        let slices = table.homes.len() as u32;
        if slices == 0
            || !slices.is_multiple_of(table.base)
            || table.homes.iter().any(|&home| home >= count)
        {
            self.errors.add(
                &self.at.to("routing"),
                "its table of slices does not fit its partitions",
            );
            return None;
        }
        Some(table)
    }

    fn rule_names(&mut self) -> Vec<String> {
        let (routing, at) = (&self.topic.routing, self.at.to("routing").to("rules"));
        if routing.rules.len() > MAX_RULES {
            self.errors.add(
                &at,
                format!(
                    "a topic has at most {MAX_RULES} rules; a `lookup` holds any number of keys"
                ),
            );
        }
        let mut names = Vec::new();
        for (index, rule) in routing.rules.iter().enumerate() {
            let name = rule
                .name
                .clone()
                .unwrap_or_else(|| format!("rule-{}", index + 1));
            if name == "otherwise" || names.contains(&name) {
                self.errors.add(
                    &at.to(index).to("name"),
                    format!("the name `{name}` is taken"),
                );
            }
            names.push(name);
        }
        names.extend((routing.policy == Policy::Rules).then(|| "otherwise".to_owned()));
        names
    }

    fn rule(
        &mut self,
        rule: &config::Rule,
        index: usize,
        keying: &Keying,
        pointers: &mut Pointers,
    ) -> Option<Rule> {
        let at = self.at.to("routing").to("rules").to(index);
        let partitions = match (&rule.lookup, &rule.when, rule.partition, &rule.partitions) {
            (Some(path), None, None, None) => {
                return self
                    .lookup(path, &at.to("lookup"), keying)
                    .map(Rule::Lookup);
            }
            (None, Some(_), Some(partition), None) => {
                self.partitions(&[partition], &at.to("partition"))
            }
            (None, Some(_), None, Some(partitions)) => {
                self.partitions(partitions, &at.to("partitions"))
            }
            _ if self.errors.is_incomplete(&at) => return None,
            _ => {
                self.errors.add(
                    &at,
                    "a rule is `when` with one of `partition` and `partitions`, or `lookup` alone",
                );
                return None;
            }
        };
        // Without a readable template, every field would be reported as no part of the key.
        let key_is_faulty = self.errors.is_incomplete(&self.at.to("key"))
            || (self.topic.key.is_some() && keying.template.is_none());
        let allow_split_keys = self.topic.allow_split_keys || key_is_faulty;
        let mut builder = condition::Builder {
            keying,
            allow_split_keys,
            pointers,
            errors: self.errors,
        };
        Some(Rule::When(
            builder.condition(rule.when.as_ref()?, &at.to("when"))?,
            partitions,
        ))
    }

    fn lookup(&mut self, path: &Path, at: &At, keying: &Keying) -> Option<Arc<Lookup>> {
        let file = path.display();
        let read = Lookup::of(&*self.errors.read_table(at, path)?, keying);
        let lookup = self
            .errors
            .ok(at, read.map_err(|why| format!("{file}: {why}")))?;
        if let Some(doubt) = &lookup.doubt {
            self.errors
                .add_unless_in_force(at, format!("{file}: {doubt}"));
        }
        for (&partition, line) in &lookup.partitions {
            let checked = self.check(partition, at);
            self.errors.ok(
                at,
                checked.map_err(|why| format!("{file}: line {line}: {why}")),
            )?;
        }
        Some(lookup)
    }

    fn fallback(&mut self) -> Option<Spread> {
        let (routing, at) = (&self.topic.routing, self.at.to("routing"));
        let all = self
            .topic
            .partition_count()
            .map(|count| Spread::Over((0..count.min(MAX_PARTITIONS)).collect()));
        let (missing, message) = match (routing.policy, routing.partition, &routing.otherwise) {
            (Policy::RoundRobin, ..) => return all.or(Some(Spread::Everywhere)),
            (Policy::Pinned, Some(only), _) => {
                return Some(Spread::Over(self.partitions(&[only], &at.to("partition"))));
            }
            (Policy::Pinned, None, _) => {
                (at.to("partition"), "`policy: pinned` needs the partition")
            }
            (_, _, Some(Otherwise::Reject)) => return None,
            (_, _, Some(Otherwise::Partition(only))) => {
                return Some(Spread::Over(self.partitions(&[*only], &at.to("otherwise"))));
            }
            (_, _, Some(Otherwise::Partitions(list))) => {
                return Some(Spread::Over(self.partitions(list, &at.to("otherwise"))));
            }
            _ if all.is_some() || self.errors.is_incomplete(&at) => return all,
            _ => (
                self.at.to("partitions"),
                "required wherever keys are hashed, so that no key moves when the topic grows",
            ),
        };
        self.errors.add(&missing, message);
        None
    }

    fn partitions(&mut self, list: &[u32], at: &At) -> Vec<u32> {
        if list.is_empty() && !self.errors.is_incomplete(at) {
            self.errors.add(at, "list at least one partition");
        }
        for &partition in list {
            let checked = self.check(partition.into(), at);
            self.errors.ok(at, checked);
        }
        list.to_vec()
    }

    fn check(&mut self, partition: u64, at: &At) -> Result<u32, String> {
        let count = self
            .topic
            .partition_count()
            .filter(|&count| count > 0)
            .unwrap_or(MAX_PARTITIONS);
        let partition = u32::try_from(partition)
            .ok()
            .filter(|&partition| partition < count)
            .ok_or_else(|| {
                format!(
                    "partition {partition} does not exist: {count} partitions are numbered 0 to {}",
                    count - 1
                )
            })?;
        if self
            .highest
            .as_ref()
            .is_none_or(|(highest, _)| partition > *highest)
        {
            self.highest = Some((partition, at.clone()));
        }
        Ok(partition)
    }
}
