//! Which changes of a file could reorder a key, and the pause that a reload asks for them.

use std::sync::Arc;

use super::{Gateway, LoadedConfig, Snapshot, reload::Wanted};
use crate::{
    config::{self, At, ConfigErrors},
    replicas::owners::OwnerSettings,
    topics::TopicEntry,
};

/// What decides where a topic's keys go and who writes them. Changing either can reorder a key.
pub struct Guarded {
    fingerprint: String,
    key_fingerprint: String,
    has_moves: bool,
    partitions: Option<u32>,
    schemas: config::TopicSchemas,
    owner_settings: Option<OwnerSettings>,
}

impl Guarded {
    pub fn of(entry: &TopicEntry) -> Self {
        Self {
            fingerprint: entry.pipeline.fingerprint.clone(),
            key_fingerprint: entry.pipeline.key_fingerprint.clone(),
            has_moves: entry.settings.moves.is_some(),
            partitions: entry.settings.partition_count(),
            schemas: entry.settings.schema.clone(),
            owner_settings: OwnerSettings::of(&entry.settings),
        }
    }

    /// The entry as it would serve this topic, if Kafka and the registry answered as they last did.
    fn complete(
        &self,
        entry: &Arc<TopicEntry>,
        files: &ConfigErrors,
    ) -> Result<Arc<TopicEntry>, String> {
        let mut entry = entry.clone();
        if let Some(schema) = self
            .schemas
            .key_schema
            .clone()
            .filter(|_| self.schemas.key == entry.settings.schema.key)
        {
            entry = entry.with_key_schema(schema, files)?;
        }
        match self.partitions {
            Some(count) => entry.with_count(count, files),
            None => Ok(entry),
        }
    }

    fn is_compatible(&self, other: &Self, needs_no_move: bool) -> bool {
        let has_same_owners = match (&self.owner_settings, &other.owner_settings) {
            (Some(own), Some(other)) => own.is_compatible(other),
            (own, other) => own.is_none() && other.is_none(),
        };
        // The fleet goes on with the routing in force until it has moved the keys.
        let is_left_to_fleet =
            (other.has_moves || needs_no_move) && self.key_fingerprint == other.key_fingerprint;
        (self.fingerprint == other.fingerprint || is_left_to_fleet) && has_same_owners
    }
}

impl Gateway {
    /// The topics and patterns that have been served in one way, and would now be served in another. A pattern
    /// counts even if none of its topics has run here, since they may run on other replicas.
    pub(super) fn guarded_changes(&self, loaded: &LoadedConfig, wanted: &Wanted) -> Vec<String> {
        let mut changed = Vec::new();
        for (name, last) in self.guarded.lock().iter() {
            let entry = match (wanted.get(name), entry_of(loaded, name)) {
                (Some(entry), _) => Ok(entry.clone()),
                (None, Some(entry)) if config::is_pattern(name) => Ok(entry.clone()),
                (None, Some(entry)) => last.complete(entry, &loaded.errors),
                (None, None) => continue,
            };
            let is_compatible = entry.is_ok_and(|entry| {
                let next = Guarded::of(&entry);
                // The replica may have started with a wrong file, which this edit takes back.
                let fleet = self.fleet.as_ref();
                let needs_no_move =
                    fleet.is_some_and(|fleet| fleet.needs_no_move(name, &next.fingerprint));
                last.is_compatible(&next, needs_no_move)
            });
            if !is_compatible {
                changed.push(name.clone());
            }
        }
        changed
    }
}

impl Gateway {
    /// Deferred events have been answered 200, and only a replica that serves their topic as before can copy them.
    pub(super) fn refuse_stranding(
        &self,
        changed: &[String],
        old: &Snapshot,
        loaded: &LoadedConfig,
        errors: &mut ConfigErrors,
    ) {
        let Some(fleet) = &self.fleet else { return };
        for (name, served) in old
            .topics
            .iter()
            .filter(|(_, served)| served.overflow.is_some())
        {
            let Some((needed, has_events)) = fleet.needed_overflow(name) else {
                continue;
            };
            let kept = loaded
                .entry_for(name)
                .map(|entry| entry.settings.overflow_topic(name));
            let is_dropped = served.entry.settings.overflow_topic(name).as_ref() == Some(&needed)
                && kept.clone().flatten().as_ref() != Some(&needed);
            let at = At::topic(&served.entry.name);
            if has_events && (is_dropped || changed.contains(name)) {
                errors.add(&at, format!("events of `{name}` wait in `{needed}`; this edit takes effect once they have been copied, and until then the topic and its `overflow` have to stay"));
            } else if is_dropped && kept.is_some() {
                errors.add(&at, format!("`{needed}` has ids that are within the `window` of `{name}`; this edit takes effect once that has passed"));
            }
        }
    }
}

/// `name` is a topic's or a pattern's.
fn entry_of<'a>(loaded: &'a LoadedConfig, name: &str) -> Option<&'a Arc<TopicEntry>> {
    loaded.entries.get(name).or_else(|| loaded.entry_for(name))
}

/// A topic that was removed and comes back otherwise is guarded too. It may only have been missing from a file that
/// was half written.
pub fn refuse_unpaused(
    changed: &[String],
    old: &Snapshot,
    loaded: &LoadedConfig,
    errors: &mut ConfigErrors,
) {
    for name in changed {
        let entry = entry_of(loaded, name).expect("a name without an entry has no change");
        let was_paused = match old.topics.get(name) {
            Some(served) => served.topic().is_paused(),
            None => entry_of(&old.loaded, name).is_some_and(|entry| entry.settings.paused),
        };
        if !entry.settings.paused && !was_paused {
            let remedy = "set `paused: true` on every replica first, and let consumers catch up";
            errors.add(
                &At::topic(&entry.name),
                format!(
                    "this changes the routing or the delivery, which could reorder keys; {remedy}"
                ),
            );
        }
    }
}

pub fn pause_and_refuse_undrained(changed: &[String], old: &Snapshot, errors: &mut ConfigErrors) {
    for served in changed.iter().filter_map(|name| old.topics.get(name)) {
        let topic = served.topic();
        topic.set_paused(true);
        if !topic.is_paused_and_drained() {
            errors.add(
                &At::topic(topic.name()),
                "the new routing waits until the paused topic has drained",
            );
        }
    }
}
