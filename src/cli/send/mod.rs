//! `keyway send`: files of NDJSON, sent through a gateway one request at a time, which is what keeps their order.

mod batch;
mod command;
mod deliver;
mod journal;
mod kcat;
mod lines;
mod topic;

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use anyhow::{Context, bail};

use tokio::time::{Instant, sleep_until};

use self::{
    batch::{Batch, describe_lines},
    deliver::{Delivery, Ending},
    journal::Request,
    lines::Lines,
};
pub use self::{
    command::Command,
    journal::Journal,
    lines::Source,
    topic::{Counts, Topic},
};

/// Large, so that the round trip between requests costs little.
const BATCH_BYTES: usize = 2 << 20;
const BATCH_LINES: usize = 10_000;

/// With `--rate`, so that consumers get an even flow.
const REQUESTS_A_SECOND: usize = 10;

/// What each line is.
#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Events,
    Records,
}

pub struct Run<'a> {
    topic: Topic,
    journal: Journal,
    give_up_after: Duration,
    warn: &'a dyn Fn(&str),
    rate: Option<NonZeroU32>,
    /// When `rate` lets the next request go.
    next_request: Instant,
    /// Halved whenever a request is too large for the gateway.
    batch_lines: usize,
    /// The most lines and bytes that a dry run has shown to be within the gateway's limits.
    tried_lines: usize,
    tried_bytes: usize,
    pub counts: Counts,
    /// The lines that earlier runs have sent.
    pub sent_earlier: u64,
}

impl<'a> Run<'a> {
    pub fn new(
        topic: Topic,
        journal: Journal,
        give_up_after: Duration,
        rate: Option<NonZeroU32>,
        warn: &'a dyn Fn(&str),
    ) -> Self {
        Self {
            topic,
            journal,
            give_up_after,
            warn,
            rate,
            next_request: Instant::now(),
            batch_lines: rate.map_or(BATCH_LINES, |rate| {
                (rate.get() as usize / REQUESTS_A_SECOND).clamp(1, BATCH_LINES)
            }),
            tried_lines: 1,
            tried_bytes: 0,
            counts: Counts::default(),
            sent_earlier: 0,
        }
    }

    /// `file` is the source's place among the arguments.
    pub async fn send_file(
        &mut self,
        file: usize,
        name: &str,
        source: Source,
    ) -> anyhow::Result<()> {
        let mut lines = Lines::read(source, self.topic.content);
        self.catch_up(file, name, &mut lines)
            .await
            .context(name.to_owned())?;
        loop {
            let batch = Batch::new(
                lines
                    .take(self.batch_lines, BATCH_BYTES)
                    .await
                    .context(name.to_owned())?,
            );
            if batch.lines.is_empty() {
                return Ok(());
            }
            if self.is_too_large(&batch).await {
                self.batch_lines = batch.lines.len() / 2;
                lines.put_back(batch.lines);
                continue;
            }
            self.keep_to_rate(batch.lines.len()).await;
            let request = Request {
                file,
                first_line: batch.first_line(),
                last_line: batch.last_line(),
                events: batch.lines.len(),
                checksum: batch.checksum,
                at_ms: jiff::Timestamp::now().as_millisecond(),
                is_sent: false,
            };
            self.journal.sending(&request)?;
            self.deliver(name, &request, batch, BTreeSet::new(), &mut lines)
                .await
                .context(name.to_owned())?;
        }
    }

    /// Time that an outage has taken is not made up for, since that would be a flood.
    async fn keep_to_rate(&mut self, lines: usize) {
        if let Some(rate) = self.rate {
            let now = self.next_request.max(Instant::now());
            sleep_until(now).await;
            self.next_request = now + Duration::from_secs(lines as u64) / rate.get();
        }
    }

    /// A batch that is larger than any before is tried first, before the state file knows of it. A run that was killed
    /// just then could otherwise not go on: it must repeat that very request, which would never be accepted.
    async fn is_too_large(&mut self, batch: &Batch) -> bool {
        let (lines, bytes) = (batch.lines.len(), batch.body.len());
        if lines == 1 || (lines <= self.tried_lines && bytes <= self.tried_bytes) {
            return false;
        }
        if self.topic.is_too_large(batch).await {
            return true;
        }
        self.tried_lines = self.tried_lines.max(lines);
        self.tried_bytes = self.tried_bytes.max(bytes);
        false
    }

    /// Reads past what earlier runs have sent, and repeats the request that the last one left undecided.
    async fn catch_up(&mut self, file: usize, name: &str, lines: &mut Lines) -> anyhow::Result<()> {
        while let Some(request) = self
            .journal
            .earlier
            .pop_front_if(|request| request.file == file)
        {
            let batch = Batch::new(lines.take_exactly(request.events).await?);
            if batch.checksum != request.checksum || batch.first_line() != request.first_line {
                let changed = describe_lines(request.first_line..=request.last_line);
                bail!(
                    "{changed}: this part has changed since it was sent; restore it, or begin again with another state file"
                );
            }
            if request.is_sent {
                self.sent_earlier += request.events as u64;
            } else {
                let in_doubt = batch.lines.iter().map(|line| line.number).collect();
                self.deliver(name, &request, batch, in_doubt, lines).await?;
            }
        }
        if !self.journal.earlier.is_empty()
            && let Some(line) = lines.next().await?
        {
            bail!(
                "line {}: it was added after a later file had begun, so it would be out of order",
                line.number
            );
        }
        Ok(())
    }

    async fn deliver(
        &mut self,
        name: &str,
        request: &Request,
        batch: Batch,
        in_doubt: BTreeSet<u64>,
        lines: &mut Lines,
    ) -> anyhow::Result<()> {
        let mut delivery = Delivery {
            topic: &self.topic,
            key_prefix: format!("{}-{}", self.journal.run, request.file),
            give_up_after: self.give_up_after,
            first_sent_ms: request.at_ms,
            counts: Counts::default(),
            in_doubt,
            may_be_doubled: BTreeSet::new(),
        };
        let ending = delivery
            .run(batch, |cause| {
                (self.warn)(&format!("{name}: {cause}; trying again"))
            })
            .await;
        self.counts.add(delivery.counts);
        if !delivery.may_be_doubled.is_empty() {
            (self.warn)(&format!(
                "{name}: {} may be in the topic twice",
                describe_lines(delivery.may_be_doubled)
            ));
        }
        match ending {
            Ending::Sent => self.journal.sent(),
            Ending::TooLarge { lines: unsent, .. } if unsent.len() > 1 => {
                self.batch_lines = unsent.len() / 2;
                lines.put_back(unsent);
                self.journal.refused()
            }
            Ending::TooLarge { cause, .. } | Ending::Refused(cause) => {
                self.journal.refused()?;
                bail!(
                    "{cause}; nothing from line {} on is written",
                    request.first_line
                )
            }
            Ending::Failed(cause) => bail!(
                "{cause}; every line before {} is written, and none after {}",
                request.first_line,
                request.last_line
            ),
        }
    }
}
