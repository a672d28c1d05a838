//! Sends the letters of one dead-letter topic.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use tokio::time::sleep;

use super::{
    Redrive,
    letter::{self, Letter, Unlabelled},
    post::{Fate, Gateway},
    progress::Progress,
    topics::Topics,
};
use crate::{
    kafka::{Client, TopicReader},
    model::ERROR_CODE_HEADER,
};

const COMMIT_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Counts {
    /// By the code that a letter was set aside with.
    pub by_cause: BTreeMap<String, Count>,
    pub copies: u64,
}

#[derive(Default)]
pub struct Count {
    pub passed: u64,
    pub failed: u64,
}

pub struct Run<'a> {
    pub command: &'a Redrive,
    pub topics: &'a Topics,
    pub client: &'a Arc<Client>,
    pub gateway: &'a Gateway,
    pub dead_letter_topic: &'a str,
}

impl Run<'_> {
    pub async fn send_all(&self, counts: &mut Counts) -> anyhow::Result<()> {
        let name = self.dead_letter_topic;
        let is_dry_run = self.command.dry_run;
        let topic = TopicReader::open(self.client.clone(), name)
            .await
            .with_context(|| format!("cannot read `{name}`"))?;
        // Letters that fail again are written behind this end, so they do not loop.
        let offsets = topic.offsets_of(0).await?;
        let mut progress = Progress::open(
            self.client.clone(),
            self.topics,
            name,
            self.command.resume.as_deref(),
        )
        .await?;
        let next = self.first_unsent(&progress).await?;
        if next > offsets.end {
            bail!(
                "`{name}` ends at offset {}, before the {next} that its group has committed; delete that group",
                offsets.end
            );
        }
        if !is_dry_run {
            progress.save(next, true).await?;
        }
        let bar = crate::cli::progress(
            (offsets.end - next.max(offsets.start)) as u64,
            "dead letters",
        );
        let unlabelled = Unlabelled {
            topic: &self.topics.name,
            sent_as: self.command.old_as,
            may_be_anothers: self.topics.is_shared(name),
        };
        let mut ids = HashSet::new();
        let mut committed_at = Instant::now();
        // Earlier runs' letters are read too, since one of them may have a copy among these.
        let mut reader = topic.log(0)?.read(offsets.clone());
        while let Some(fetched) = reader.next().await? {
            for record in fetched.records() {
                let is_copy = letter::id_of(&record)
                    .is_some_and(|id| !ids.insert((id, self.topics.is_for_this_topic(&record))));
                if record.offset < next {
                    continue;
                }
                bar.inc(1);
                let place = || format!("the dead letter at offset {} of `{name}`", record.offset);
                let letter = Letter::read(&record, &unlabelled).with_context(place)?;
                let Some(letter) = letter.filter(|letter| letter.request.topic == self.topics.name)
                else {
                    continue;
                };
                if is_copy {
                    counts.copies += 1;
                    continue;
                }
                if !is_dry_run && committed_at.elapsed() >= COMMIT_EVERY {
                    progress.save(letter.offset, true).await?;
                    committed_at = Instant::now();
                }
                let has_passed = self.send(&letter, &progress).await.with_context(place)?;
                let cause =
                    String::from_utf8_lossy(record.header(ERROR_CODE_HEADER).unwrap_or_default());
                let count = counts.by_cause.entry(cause.into_owned()).or_default();
                count.passed += u64::from(has_passed);
                count.failed += u64::from(!has_passed);
            }
        }
        if !is_dry_run {
            progress.save(offsets.end, false).await?;
        }
        Ok(())
    }

    async fn first_unsent(&self, progress: &Progress<'_>) -> anyhow::Result<i64> {
        if !progress.was_interrupted {
            return Ok(progress.next());
        }
        // The gateway finishes a request whose caller has gone.
        if !self.topics.recognises_repeats() {
            sleep(self.topics.loaded.config.request_timeout.0).await;
        }
        let written = progress.last_written().await?;
        Ok(written.map_or(progress.next(), |last| {
            last + i64::from(!self.topics.splits_letters())
        }))
    }

    /// Says whether the letter has passed. If not, it has been kept.
    async fn send(&self, letter: &Letter, progress: &Progress<'_>) -> anyhow::Result<bool> {
        let give_up_at = Instant::now() + self.command.give_up_after;
        let mut refusal = None;
        loop {
            let cause = match self
                .gateway
                .post(self.dead_letter_topic, letter, refusal.clone())
                .await
            {
                Fate::Passed => return Ok(true),
                Fate::SetAside => return Ok(false),
                Fate::Stopped(cause) => bail!(cause),
                Fate::Refused { code, detail } if refusal.is_some() => bail!("{detail} ({code})"),
                Fate::Refused { code, detail } => {
                    refusal = Some((code, detail));
                    continue;
                }
                Fate::Unknown(_) if self.has_arrived(letter, progress, give_up_at).await? => {
                    return Ok(refusal.is_none());
                }
                Fate::Later(cause) | Fate::Unknown(cause) => cause,
            };
            if Instant::now() >= give_up_at {
                bail!(
                    "{cause}; gave up after {}",
                    humantime::format_duration(self.command.give_up_after)
                );
            }
            sleep(RETRY_AFTER).await;
        }
    }

    /// The gateway goes on retrying an `unknown` record, so sending it again at once could write it twice.
    async fn has_arrived(
        &self,
        letter: &Letter,
        progress: &Progress<'_>,
        give_up_at: Instant,
    ) -> anyhow::Result<bool> {
        if self.command.dry_run || self.topics.recognises_repeats() || self.topics.splits_letters()
        {
            return Ok(false);
        }
        let config = &self.topics.loaded.config;
        let abandoned_at = Instant::now() + config.request_timeout.0 + config.abandon_after.0;
        loop {
            let is_abandoned = Instant::now() >= abandoned_at;
            match progress.last_written().await {
                Ok(last) if last == Some(letter.offset) => return Ok(true),
                Ok(_) if is_abandoned => return Ok(false),
                Err(error) if Instant::now() >= give_up_at => return Err(error),
                _ => sleep(RETRY_AFTER).await,
            }
        }
    }
}
