//! The topics that a request to one topic or entrance can write to.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    cli::Usage,
    config::Format,
    kafka::StoredRecord,
    model::{OriginalRequest, REQUEST_HEADER, quote},
    server::gateway::LoadedConfig,
    topics::TopicEntry,
};

pub struct Topics {
    pub loaded: LoadedConfig,
    pub name: String,
    entry: Arc<TopicEntry>,
}

impl Topics {
    pub fn of(loaded: LoadedConfig, name: &str) -> Result<Self, Usage> {
        let entry = loaded
            .entry_for(name)
            .cloned()
            .ok_or_else(|| Usage(format!("the topic {} is not configured", quote(name))))?;
        Ok(Self {
            loaded,
            name: name.to_owned(),
            entry,
        })
    }

    /// The entry itself, and for an entrance those of its destinations that exist.
    fn served<'n>(
        &self,
        existing: impl Iterator<Item = &'n String>,
    ) -> Vec<(&'n str, &TopicEntry)> {
        let is_destination = |name: &str| {
            self.entry
                .pipeline
                .destination()
                .is_some_and(|template| template.could_give(name))
        };
        let names = existing.filter(|name| **name == self.name || is_destination(name));
        names
            .filter_map(|name| Some((name.as_str(), &**self.loaded.entry_for(name)?)))
            .collect()
    }

    pub fn dead_letter_topics<'n>(
        &self,
        existing: impl Iterator<Item = &'n String>,
    ) -> BTreeSet<String> {
        let entries = self.served(existing).into_iter().map(|(_, entry)| entry);
        entries
            .chain([&*self.entry])
            .filter_map(|entry| entry.settings.dead_letter_topic())
            .map(str::to_owned)
            .collect()
    }

    /// Overflow topics come first.
    pub fn written_among<'n>(
        &self,
        existing: impl Iterator<Item = &'n String> + Clone,
    ) -> Vec<String> {
        let served = self.served(existing.clone());
        let mut names = Vec::from_iter(
            served
                .iter()
                .filter_map(|(name, entry)| entry.settings.overflow_topic(name)),
        );
        names.extend(served.iter().map(|(name, _)| name.to_string()));
        let entries = served.iter().map(|(_, entry)| *entry).chain([&*self.entry]);
        let side_topics = BTreeSet::from_iter(
            entries
                .flat_map(|entry| entry.settings.side_topics())
                .map(|(_, name)| name),
        );
        names.extend(side_topics.into_iter().map(str::to_owned));
        let existing = BTreeSet::from_iter(existing);
        names.retain(|name| existing.contains(name));
        names
    }

    /// Whether the dead-letter topic also takes the events of requests that named another topic.
    pub fn is_shared(&self, dead_letter_topic: &str) -> bool {
        let mut entries = self.loaded.entries.values();
        entries.any(|entry| {
            entry.name != self.name && entry.settings.dead_letter_topic() == Some(dead_letter_topic)
        })
    }

    /// In a dead-letter topic that is shared, a letter that another topic's run has kept says nothing of this run.
    pub fn is_for_this_topic(&self, record: &StoredRecord) -> bool {
        let request = record
            .header(REQUEST_HEADER)
            .and_then(|json| serde_json::from_slice::<OriginalRequest>(json).ok());
        request.is_none_or(|request| request.topic == self.name)
    }

    /// Whether one letter can become several records, so that finding one does not show that all are written.
    pub fn splits_letters(&self) -> bool {
        self.entry.settings.format != Format::Plain
    }

    pub fn recognises_repeats(&self) -> bool {
        self.entry.settings.delivery == crate::config::Delivery::ExactlyOnce
    }
}
