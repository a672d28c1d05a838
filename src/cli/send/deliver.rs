//! Sends one batch until each of its lines is in Kafka, or until that cannot be.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    batch::{Batch, describe_lines},
    lines::Line,
    topic::{Attempt, Counts, LineResult, Topic},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub enum Ending {
    Sent,
    /// The batch is over a limit, and none of it is written.
    TooLarge {
        lines: Vec<Line>,
        cause: String,
    },
    /// None of the batch is written.
    Refused(String),
    /// Some of the batch may be written.
    Failed(String),
}

pub struct Delivery<'a> {
    pub topic: &'a Topic,
    /// Unique to the run and the file.
    pub key_prefix: String,
    pub give_up_after: Duration,
    /// When the batch was first sent, which may have been by an earlier run.
    pub first_sent_ms: i64,
    pub counts: Counts,
    /// The lines that an attempt may have written without its answer saying so.
    pub in_doubt: BTreeSet<u64>,
    /// The lines that were sent again while in doubt, with nothing to recognise the repeat.
    pub may_be_doubled: BTreeSet<u64>,
}

impl Delivery<'_> {
    pub async fn run(&mut self, mut batch: Batch, on_retry: impl Fn(&str)) -> Ending {
        let give_up_at = Instant::now() + self.give_up_after;
        let mut pause = FIRST_PAUSE;
        let mut is_partly_written = !self.in_doubt.is_empty();
        loop {
            // The same lines must always get the same key, and any other lines another one.
            let key = format!(
                "{}-{}-{:x}",
                self.key_prefix,
                batch.first_line(),
                batch.checksum
            );
            let attempt = self.topic.post(&batch, &key).await;
            let mut wait = pause;
            let cause = match attempt {
                Attempt::Done(counts) => {
                    self.counts.add(counts);
                    self.note_repeats(&batch.lines);
                    return Ending::Sent;
                }
                Attempt::Partly { results, detail } => {
                    is_partly_written = true;
                    let cause = name_the_line(&detail, &batch);
                    match self.settle(batch, &results) {
                        Ok(None) => return Ending::Sent,
                        Ok(Some(rest)) => batch = rest,
                        Err(failure) => return Ending::Failed(failure),
                    }
                    cause
                }
                Attempt::Miscounted(cause) => return Ending::Failed(cause),
                Attempt::TooLarge(detail) | Attempt::Refused(detail) if is_partly_written => {
                    return Ending::Failed(name_the_line(&detail, &batch));
                }
                Attempt::TooLarge(detail) => {
                    return Ending::TooLarge {
                        cause: name_the_line(&detail, &batch),
                        lines: batch.lines,
                    };
                }
                Attempt::Refused(detail) => return Ending::Refused(name_the_line(&detail, &batch)),
                Attempt::Later { cause, wait: asked } => {
                    wait = asked.unwrap_or(pause).min(LONGEST_PAUSE);
                    name_the_line(&cause, &batch)
                }
                Attempt::Unanswered(cause) => {
                    is_partly_written = true;
                    self.note_repeats(&batch.lines);
                    self.in_doubt
                        .extend(batch.lines.iter().map(|line| line.number));
                    name_the_line(&cause, &batch)
                }
            };
            if Instant::now() + wait > give_up_at {
                let cause = format!(
                    "{cause}; gave up after {}",
                    humantime::format_duration(self.give_up_after)
                );
                return if is_partly_written {
                    Ending::Failed(cause)
                } else {
                    Ending::Refused(cause)
                };
            }
            on_retry(&cause);
            tokio::time::sleep(wait).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// To be called for lines that the last attempt has written, or may have.
    fn note_repeats(&mut self, lines: &[Line]) {
        let age = jiff::Timestamp::now().as_millisecond() - self.first_sent_ms;
        if self
            .topic
            .window
            .is_some_and(|window| age < window.as_millis() as i64)
        {
            return;
        }
        let numbers = lines.iter().map(|line| line.number);
        self.may_be_doubled
            .extend(numbers.filter(|number| self.in_doubt.contains(number)));
    }

    /// Gives what has to be sent again, if anything.
    fn settle(&mut self, batch: Batch, results: &[LineResult]) -> Result<Option<Batch>, String> {
        let mut counts = Counts::default();
        let mut is_open = Vec::new();
        let mut refused = Vec::new();
        for (line, result) in batch.lines.iter().zip(results) {
            // A topic with `order_by` calls a line late that an earlier attempt has written.
            let is_there = result.code == "late" && self.in_doubt.contains(&line.number);
            if result.status != "not_written" {
                self.note_repeats(std::slice::from_ref(line));
            }
            let done = Counts::of(result).or(is_there.then_some(Counts {
                written: 1,
                duplicates: 1,
                skipped: 0,
            }));
            // Where the whole batch is sent again, a line that is written is repeated just as one in doubt is.
            if result.status == "unknown" || (done.is_some() && self.topic.window.is_some()) {
                self.in_doubt.insert(line.number);
            }
            is_open.push(done.is_none());
            match done {
                Some(done) => counts.add(done),
                None if !result.retryable => refused.push((line.number, result.code.as_str())),
                None => {}
            }
        }
        let open = batch
            .lines
            .iter()
            .zip(&is_open)
            .filter(|(_, is_open)| **is_open);
        if let Some((number, code)) = refused.first() {
            let open = describe_lines(open.map(|(line, _)| line.number));
            return Err(format!(
                "line {number}: it was refused with `{code}`, and {open} of its request did not get through"
            ));
        }
        let has_open = open.count() > 0;
        // An id made from the `Idempotency-Key` depends on the line's place in the body, so the body must not change.
        if has_open && self.topic.window.is_some() {
            return Ok(Some(batch));
        }
        self.counts.add(counts);
        let rest = batch
            .lines
            .into_iter()
            .zip(is_open)
            .filter(|(_, is_open)| *is_open);
        Ok(has_open.then(|| Batch::new(rest.map(|(line, _)| line).collect())))
    }
}

/// A refusal begins with `event N:`, which is a place in the request. The user needs the place in the file.
fn name_the_line(detail: &str, batch: &Batch) -> String {
    let of_one_event = || {
        let (index, cause) = detail.strip_prefix("event ")?.split_once(": ")?;
        let line = batch.lines.get(index.parse::<usize>().ok()?)?;
        Some(format!("line {}: {cause}", line.number))
    };
    of_one_event().unwrap_or_else(|| {
        format!(
            "{}: {detail}",
            describe_lines(batch.first_line()..=batch.last_line())
        )
    })
}
