//! From an event to its key and partition. Pure: a key's place depends on the configuration alone.

mod build;
mod caller;
mod condition;
mod fingerprint;
pub mod hash;
mod key;
pub mod key_encoding;
mod key_schema;
mod lookup;
mod moved;
mod slices;
mod subject;
pub mod table;
mod template;
mod tenant;

use std::{borrow::Cow, sync::Arc};

use self::{condition::Condition, lookup::Lookup};

pub use self::{
    build::MAX_PARTITIONS,
    fingerprint::Fingerprint,
    key::{Key, Keying},
    subject::{Named, Source, Subject, TABLE_PARTS, is_attribute_name, readable_header},
    template::{KeyKind, KeyText, Template},
    tenant::{TenantId, TenantParts},
};
pub use crate::json::Decimal;
use crate::{
    config::{Hash, Policy, SliceTable},
    model::{RequestError, Via, quote, reject},
};

#[derive(Debug)]
pub struct Router {
    pub keying: Keying,
    pub policy: Policy,
    /// The configured partition count.
    pub partitions: Option<u32>,
    /// The names of the rules and then `otherwise`; empty for other policies.
    pub rule_names: Vec<String>,
    pub hash: Hash,
    /// Set with `policy: balanced`.
    pub slices: Option<SliceTable>,
    pub tolerance: f64,
    pub may_split_keys: bool,
    /// The highest partition that the configuration relies on, with the setting that names it.
    pub highest: Option<(u32, crate::config::At)>,
    rules: Vec<Rule>,
    /// Where events go that no rule takes. `None` refuses them.
    fallback: Option<Spread>,
    allow_partition: bool,
    keyless: bool,
}

#[derive(Debug)]
enum Rule {
    When(Condition, Vec<u32>),
    Lookup(Arc<Lookup>),
}

#[derive(Debug)]
enum Spread {
    Over(Vec<u32>),
    /// In turn over whatever partitions the topic has.
    Everywhere,
}

/// Where an event goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place<'a> {
    At(u32),
    /// Whichever of these has a leader and is next in turn; `None` stands for all of the topic's.
    AnyOf(Option<&'a [u32]>),
}

/// Where all events of a key go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    At(u32, Via),
    Refused,
    /// The key alone does not tell: a rule reads something else, or the events go to partitions in turn.
    Unknown,
}

impl Router {
    /// The place of a key as it is stored. It agrees with [`Self::route`] for every event that that accepts.
    pub fn home(&self, key: Option<&[u8]>) -> Home {
        let at = |partitions: &[u32], rule: usize| match self.spread(key, partitions) {
            Some(Place::At(partition)) => Home::At(partition, self.via(rule)),
            Some(Place::AnyOf(_)) => Home::Unknown,
            None => Home::Refused,
        };
        for (index, rule) in self.rules.iter().enumerate() {
            match rule {
                Rule::Lookup(table) => {
                    if let Some(partition) = key.and_then(|key| table.get(key)) {
                        return Home::At(partition, self.via(index));
                    }
                }
                Rule::When(condition, partitions) => {
                    match condition.holds_for_key(&self.keying, key) {
                        Some(true) => return at(partitions, index),
                        Some(false) => {}
                        None => return Home::Unknown,
                    }
                }
            }
        }
        match &self.fallback {
            Some(Spread::Over(partitions)) => at(partitions, self.rules.len()),
            Some(Spread::Everywhere) => Home::Unknown,
            None => Home::Refused,
        }
    }

    pub fn has_conditions(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule, Rule::When(..)))
    }

    /// All that the key and the rules read.
    pub fn sources(&self) -> Vec<&Source> {
        let mut sources = Vec::from_iter(self.keying.template.iter().flat_map(Template::sources));
        for rule in &self.rules {
            if let Rule::When(condition, _) = rule {
                sources.extend(condition.sources());
            }
        }
        sources
    }

    fn via(&self, rule: usize) -> Via {
        if self.policy == Policy::Rules {
            Via::Rule(rule as u16)
        } else {
            Via::Policy
        }
    }

    pub fn route(
        &self,
        key: Option<&Key>,
        wanted: Option<u32>,
        subject: &Subject,
    ) -> Result<(Place<'_>, Via), RequestError> {
        if let Some(partition) = wanted {
            return self.callers_choice(partition);
        }
        let spread = |partitions| match self.spread(key.map(|key| &*key.bytes), partitions) {
            Some(place) => Ok(place),
            None => reject!(
                MissingKey,
                "no key: the topic hashes keys and has no `key` template, so the caller must give one"
            ),
        };
        for (index, rule) in self.rules.iter().enumerate() {
            match rule {
                Rule::Lookup(table) => {
                    if let Some(partition) = key.and_then(|key| table.get(&key.bytes)) {
                        return Ok((Place::At(partition), self.via(index)));
                    }
                }
                Rule::When(condition, partitions) => {
                    match condition.holds(&self.keying, key, subject) {
                        Ok(true) => return Ok((spread(partitions)?, self.via(index))),
                        Ok(false) => {}
                        Err(source)
                            if key.is_some_and(|key| key.from_template)
                                && subject.value.is_some() =>
                        {
                            reject!(
                                InvalidKey,
                                "{source} or a part before it holds the key's separator, so another event could have the same key and meet rule `{}` differently",
                                self.rule_names[index]
                            )
                        }
                        Err(source) => reject!(
                            Unroutable,
                            "rule `{}` reads {source}, which this event lacks, so its key's partition cannot be known",
                            self.rule_names[index]
                        ),
                    }
                }
            }
        }
        let place = match &self.fallback {
            Some(Spread::Over(partitions)) => spread(partitions)?,
            Some(Spread::Everywhere) => Place::AnyOf(None),
            None => {
                let key = key.map_or("an event without a key".into(), |key| {
                    format!("the key {}", quote(&key.bytes))
                });
                reject!(
                    Unroutable,
                    "no rule matches {key}, and `otherwise` is `reject`"
                )
            }
        };
        Ok((place, self.via(self.rules.len())))
    }

    fn callers_choice(&self, partition: u32) -> Result<(Place<'_>, Via), RequestError> {
        if !self.allow_partition {
            reject!(
                InvalidPartition,
                "`partition` is refused, since the topic does not say `allow_partition: true`"
            );
        }
        match self.partitions {
            Some(count) if partition >= count => {
                reject!(
                    InvalidPartition,
                    "`partition` is {partition}, but the topic is configured with {count} partitions"
                )
            }
            _ => Ok((Place::At(partition), Via::Caller)),
        }
    }

    /// `None` if the event needs a key and has none.
    fn spread<'a>(&self, key: Option<&[u8]>, partitions: &'a [u32]) -> Option<Place<'a>> {
        match (self.policy, key, partitions) {
            (Policy::RoundRobin, ..) => Some(Place::AnyOf(Some(partitions))),
            (_, Some(key), _) if let Some(table) = &self.slices => {
                Some(Place::At(table.homes[table.slice_of(self.hash, key)]))
            }
            (_, Some(key), _) => {
                let index = hash::place(self.hash, key, partitions.len() as u32);
                Some(Place::At(partitions[index as usize]))
            }
            (Policy::Pinned | Policy::Rules, None, &[only]) => Some(Place::At(only)),
            _ if self.keyless => Some(Place::AnyOf(Some(partitions))),
            _ => None,
        }
    }

    /// The partitions that each rule and then the fallback can reach, sorted, given the topic's `actual` count.
    pub fn reach_by_rule(&self, actual: u32) -> Vec<Vec<u32>> {
        let rules = self.rules.iter().map(|rule| match rule {
            Rule::When(_, partitions) => partitions.clone(),
            Rule::Lookup(table) => table
                .partitions
                .keys()
                .map(|&partition| partition as u32)
                .collect(),
        });
        let fallback = match &self.fallback {
            Some(Spread::Over(partitions)) => partitions.clone(),
            Some(Spread::Everywhere) => (0..actual).collect(),
            None => Vec::new(),
        };
        rules.chain([fallback]).map(sorted_set).collect()
    }

    /// The partitions that keys are hashed over if no rule takes them, in the order written.
    pub fn fallback_partitions(&self) -> Option<&[u32]> {
        match &self.fallback {
            Some(Spread::Over(partitions)) => Some(partitions),
            _ => None,
        }
    }

    /// How many partitions the topic must have for this routing.
    pub fn needed_partitions(&self) -> u32 {
        self.highest.as_ref().map_or(0, |(highest, _)| highest + 1)
    }

    /// Every partition that the policy can reach, sorted.
    pub fn reach(&self, actual: u32) -> Vec<u32> {
        sorted_set(self.reach_by_rule(actual).concat())
    }

    /// What placed an event, as answers name it.
    pub fn rule_name(&self, via: Via) -> Cow<'_, str> {
        match via {
            Via::Rule(rule) => self.rule_names[usize::from(rule)].as_str().into(),
            Via::Policy => crate::config::word(self.policy).into(),
            Via::Caller => "caller".into(),
            Via::Broadcast => "broadcast".into(),
        }
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        self.keying.describe(print);
        let list = |print: &mut Fingerprint, partitions: &[u32]| {
            for partition in partitions.iter() {
                print.add("partition", partition.to_le_bytes());
            }
        };
        print.add(
            "spread",
            if self.policy == Policy::RoundRobin {
                "round_robin".into()
            } else {
                crate::config::word(self.hash)
            },
        );
        for rule in &self.rules {
            print.add("rule", "");
            match rule {
                Rule::When(condition, partitions) => {
                    condition.describe(print);
                    list(print, partitions);
                }
                Rule::Lookup(table) => table.describe(print),
            }
        }
        print.add("otherwise", "");
        if let Some(Spread::Over(partitions)) = &self.fallback {
            list(print, partitions);
        }
        if let Some(table) = self.changed_table() {
            print.add("slices", table.base.to_le_bytes());
            list(print, &table.homes);
        }
    }
}

fn sorted_set(mut partitions: Vec<u32>) -> Vec<u32> {
    partitions.sort_unstable();
    partitions.dedup();
    partitions
}

fn regex(text: &str) -> Result<regex::bytes::Regex, String> {
    // The crate's message draws the pattern over several lines; the last one is the cause.
    let cause = |error: regex::Error| {
        error
            .to_string()
            .lines()
            .last()
            .unwrap_or_default()
            .replace("error: ", "")
    };
    regex::bytes::Regex::new(text)
        .map_err(|error| format!("invalid regular expression: {}", cause(error)))
}
