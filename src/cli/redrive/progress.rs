//! How far a dead-letter topic has been sent, in a way that outlasts a kill.
//!
//! A consumer group has the offset, committed now and then. What was sent after the last commit is found in the topics
//! themselves, since each such record names its letter.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use super::topics::Topics;
use crate::{
    cli::Usage,
    kafka::{Client, CommittedOffset, Generation, GroupOffsets, OffsetCommit, TopicReader},
    model::REDRIVEN_HEADER,
};

/// The metadata of a commit that later letters may have followed.
const UNFINISHED: &str = "sending";

/// The end offsets of the topics that letters are written to, from before the letter `next` was sent.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Checkpoint {
    group: String,
    dead_letter_topic: String,
    next: i64,
    ends: BTreeMap<String, BTreeMap<u32, i64>>,
}

pub struct Progress<'a> {
    client: Arc<Client>,
    topics: &'a Topics,
    offsets: GroupOffsets,
    file: Option<PathBuf>,
    last: Checkpoint,
    /// Whether the last run did not end in order.
    pub was_interrupted: bool,
}

impl<'a> Progress<'a> {
    pub async fn open(
        client: Arc<Client>,
        topics: &'a Topics,
        dead_letter_topic: &str,
        file: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let group = format!("keyway.redrive.{}", topics.name);
        let offsets = GroupOffsets::new(client.clone(), &group);
        let committed = offsets
            .fetch(dead_letter_topic, [0])
            .await
            .with_context(|| format!("cannot read the offsets of the group `{group}`"))?
            .remove(&0);
        let mut last = Checkpoint {
            group,
            dead_letter_topic: dead_letter_topic.to_owned(),
            next: committed.as_ref().map_or(0, |committed| committed.offset),
            ends: BTreeMap::new(),
        };
        if let Some(path) = file.filter(|path| path.exists()) {
            let saved: Checkpoint = serde_json::from_slice(&std::fs::read(path)?).map_err(|_| Usage(format!("{} is not a state file of `keyway redrive`; name a file that does not exist yet", path.display())))?;
            if saved.group != last.group {
                return Err(Usage(format!(
                    "{} belongs to another topic; name another state file",
                    path.display()
                ))
                .into());
            }
            if saved.dead_letter_topic == last.dead_letter_topic && saved.next == last.next {
                last = saved;
            }
        }
        Ok(Self {
            client,
            topics,
            offsets,
            file: file.map(Path::to_owned),
            last,
            was_interrupted: committed.is_some_and(|committed| committed.metadata == UNFINISHED),
        })
    }

    /// The offset of the first letter that is not known to be sent.
    pub fn next(&self) -> i64 {
        self.last.next
    }

    /// No letter may be on its way, or its record could lie before the ends and not be found.
    pub async fn save(&mut self, next: i64, goes_on: bool) -> anyhow::Result<()> {
        let mut ends = BTreeMap::new();
        for (name, reader) in self.readers().await? {
            ends.insert(
                name,
                reader
                    .offsets()
                    .await?
                    .into_iter()
                    .map(|(partition, offsets)| (partition, offsets.end))
                    .collect(),
            );
        }
        let committed = CommittedOffset {
            offset: next,
            metadata: if goes_on { UNFINISHED } else { "" }.to_owned(),
        };
        let commit = OffsetCommit {
            topic: self.last.dead_letter_topic.as_str().into(),
            partition: 0,
            committed,
        };
        self.offsets
            .commit(&Generation::NONE, &[commit])
            .await
            .with_context(|| format!("cannot commit for the group `{}`", self.last.group))?;
        (self.last.next, self.last.ends) = (next, ends);
        if let Some(path) = &self.file {
            let new = path.with_added_extension("new");
            std::fs::write(&new, serde_json::to_vec(&self.last)?)
                .and_then(|()| std::fs::rename(&new, path))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// The latest letter since the last commit that has a record.
    pub async fn last_written(&self) -> anyhow::Result<Option<i64>> {
        let prefix = format!("{}@", self.last.dead_letter_topic);
        let mut latest = None;
        for (name, reader) in self.readers().await? {
            let mut ranges = reader.offsets().await?;
            for (partition, range) in &mut ranges {
                let end = self
                    .last
                    .ends
                    .get(&name)
                    .and_then(|ends| ends.get(partition));
                range.start = range.start.max(end.copied().unwrap_or(0));
            }
            reader
                .read(&ranges, |_, record| {
                    let offset = || {
                        str::from_utf8(record.header(REDRIVEN_HEADER)?)
                            .ok()?
                            .strip_prefix(&prefix)?
                            .parse::<i64>()
                            .ok()
                    };
                    if self.topics.is_for_this_topic(&record) {
                        latest = latest.max(offset());
                    }
                })
                .await
                .with_context(|| format!("cannot read `{name}`"))?;
        }
        Ok(latest.filter(|&offset| offset >= self.last.next))
    }

    /// Overflow topics come first, since a record may leave one for its own topic meanwhile.
    async fn readers(&self) -> anyhow::Result<Vec<(String, TopicReader)>> {
        let mut readers = Vec::new();
        for name in self
            .topics
            .written_among(self.client.metadata(None).await?.topics.keys())
        {
            match TopicReader::open(self.client.clone(), &name).await {
                Ok(reader) => readers.push((name, reader)),
                Err(error) => bail!("cannot read `{name}`: {error}"),
            }
        }
        Ok(readers)
    }
}
