//! Copies one queue. After any doubt about what has been written, it begins again with a new fence.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    chunk::{Chunk, End},
    core::{Copied, CopyQuestion, Cursor, Pacer},
    queue::{first_record, keep_deleting, log_of},
    session::Session,
};
use crate::{
    kafka::{Backoff, Fetched, KafkaError, PartitionLog, ResponseError, within},
    model::{Attempt, ErrorCode, Outcome, Queue},
    producer::{Admitted, Submission},
    replicas::{
        fleet::{Gate, RoutingLease},
        moves::{GroupWatcher, TIMEOUT, core::Stage},
    },
    system,
    topics::{Registry, ServedTopic},
    write::budget::{Account, Budget},
};

/// Each attempt writes a marker to every partition.
const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(50),
    max: Duration::from_secs(5),
};
const MAX_CHUNK_EVENTS: usize = 10_000;
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(50);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);
const REPORT_EVERY: Duration = Duration::from_millis(500);
const LOOK_AT_GROUPS_EVERY: Duration = Duration::from_millis(250);
const RENEW_ENDS_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum Interruption {
    #[error("{}", explain(.0))]
    Kafka(#[from] KafkaError),
    #[error("{0}")]
    NoLease(String),
    #[error("Kafka has not said whether the last copies were written")]
    InDoubt,
    #[error("the queue has a record that a later release has written; upgrade this replica")]
    Foreign,
    #[error("the copier has to fence its predecessors again")]
    NeedsFence,
}

fn explain(error: &KafkaError) -> String {
    let right = match error.response_error() {
        Some(ResponseError::TransactionalIdAuthorizationFailed) => {
            "Write right on the transactional ids that begin with `keyway.`, the topic and a dot"
        }
        Some(ResponseError::TopicAuthorizationFailed) => {
            "Read right on the topic or on its overflow topic"
        }
        _ => return error.to_string(),
    };
    format!("the gateway's Kafka user lacks the {right}")
}

/// Goes on from `earlier`, and reports its progress, until it is dropped.
pub async fn copy(
    registry: &Registry,
    served: &ServedTopic,
    gate: &Gate,
    question: &CopyQuestion,
    earlier: Option<Copied>,
    report: impl Fn(Copied),
) {
    let pace = served
        .entry
        .settings
        .pace
        .as_ref()
        .filter(|_| question.queue != Queue::FOR_MOVES);
    let pacer = pace.map(|pace| Mutex::new(Pacer::new(pace.rate.get().into(), system::now())));
    let copied_before = Mutex::new(None);
    let cursor = Cursor::new(question, earlier);
    let copier = Copier {
        registry,
        served,
        gate,
        question,
        pacer: pacer.as_ref(),
        // A chunk's size has a bound of its own, and callers who fill `limits.memory` must not stop the copying.
        memory: Account::new(Arc::new(Budget::default())),
        reported: (system::now(), cursor.copied.next),
        cursor,
        most: MAX_CHUNK_EVENTS,
        failures: 0,
        report: |copied: Copied| {
            *copied_before.lock() = Some((copied.topic_id.clone(), copied.next));
            report(copied);
        },
    };
    let watch_groups = async {
        let Some(pacer) = &pacer else { return };
        let mut watcher = GroupWatcher::new(
            registry.metadata.clone(),
            served.topic().cached().clone(),
            question.groups.clone(),
        );
        loop {
            match watcher.look().await {
                Ok(survey) => pacer.lock().on_survey(survey, system::now()),
                Err(_) => sleep(TIMEOUT).await,
            }
            sleep(LOOK_AT_GROUPS_EVERY).await;
        }
    };
    let delete = keep_deleting(&registry.metadata, served, question.queue, || {
        copied_before.lock().clone()
    });
    futures_util::future::join3(
        Box::pin(copier.run()),
        Box::pin(watch_groups),
        Box::pin(delete),
    )
    .await;
}

struct Copier<'a, R> {
    registry: &'a Registry,
    served: &'a ServedTopic,
    gate: &'a Gate,
    question: &'a CopyQuestion,
    pacer: Option<&'a Mutex<Pacer>>,
    memory: Arc<Account>,
    cursor: Cursor,
    /// How many events a chunk may have. A broker refuses a batch whole, so this shrinks until the culprit is alone.
    most: usize,
    /// How many attempts in a row have been interrupted.
    failures: u32,
    /// When it last reported, and its place then.
    reported: (Instant, i64),
    report: R,
}

impl<R: Fn(Copied)> Copier<'_, R> {
    async fn run(mut self) {
        loop {
            let Err(interruption) = self.attempt().await;
            if matches!(interruption, Interruption::NeedsFence) {
                continue;
            }
            self.failures += 1;
            self.registry.metadata.request_refresh();
            // One is usual when a leader moves.
            if self.failures > 1 {
                self.set_error(Some(interruption.to_string()));
                self.send_report();
            }
            sleep(BACKOFF.after(self.failures)).await;
        }
    }

    async fn attempt(&mut self) -> Result<std::convert::Infallible, Interruption> {
        let log = log_of(&self.registry.metadata, self.served, self.question.queue)?;
        let offsets = within(TIMEOUT, log.offsets()).await?;
        let topic_id = within(TIMEOUT, log.topic_id()).await?;
        if self
            .cursor
            .on_queue(topic_id.map(|id| id.to_string()), &offsets)
        {
            tracing::error!(
                topic = &*log.topic,
                "the overflow topic has been made again, so the events that waited in it are lost"
            );
        }
        if self.question.target.is_none() {
            return self.count_waiting(&log).await;
        }
        let version = self.enter().await?.version();
        let mut session = Box::pin(Session::start(
            self.registry,
            self.served,
            self.question.queue,
            &mut self.cursor,
        ))
        .await?;
        self.cursor.copied.fenced_under = version;
        let mut renew_at = system::now() + RENEW_ENDS_EVERY;
        let mut reader = log.read(self.cursor.copied.next..i64::MAX);
        let mut is_first = true;
        while let Some(fetched) = within(TIMEOUT, reader.next()).await? {
            loop {
                let end = self.copy_chunk(&fetched, &mut session).await?;
                if std::mem::take(&mut is_first) || self.is_report_due() {
                    let log_end = if end == End::Fetched {
                        fetched.log_end
                    } else {
                        within(TIMEOUT, log.end_offset()).await?
                    };
                    self.cursor.copied.waiting = (log_end - self.cursor.copied.next).max(0) as u64;
                    self.send_report();
                }
                if system::now() >= renew_at {
                    let ends = session
                        .ends_if_alone(&self.registry.metadata, self.served.topic().cached())
                        .await?;
                    self.cursor
                        .on_all_known(ends.ok_or(Interruption::NeedsFence)?);
                    renew_at = system::now() + RENEW_ENDS_EVERY;
                }
                if end == End::Fetched {
                    break;
                }
            }
        }
        unreachable!("the reader follows the log for good")
    }

    /// While the groups have yet to finish the old partitions.
    async fn count_waiting(
        &mut self,
        log: &PartitionLog,
    ) -> Result<std::convert::Infallible, Interruption> {
        loop {
            let copied = &mut self.cursor.copied;
            copied.waiting = (within(TIMEOUT, log.end_offset()).await? - copied.next).max(0) as u64;
            if copied.waiting > 0 && copied.oldest.is_none() {
                // They may all be markers.
                let first = within(
                    REPORT_EVERY,
                    first_record(log, self.question.deferral, copied.next),
                )
                .await;
                copied.oldest = first.ok().map(|(_, header)| header.accepted_at);
            }
            self.failures = 0;
            self.set_error(None);
            self.send_report();
            sleep(2 * REPORT_EVERY).await;
        }
    }

    /// Copies go by the routing in force as callers' events do, so that a move waits for them.
    async fn enter(&self) -> Result<RoutingLease, Interruption> {
        let lease = self.gate.enter(None, system::now() + TIMEOUT).await;
        let lease = lease.map_err(|error| Interruption::NoLease(error.detail))?;
        if !lease
            .routings()
            .deferred
            .iter()
            .any(|deferred| deferred.id == self.question.deferral)
        {
            return Err(Interruption::NoLease("the deferral has ended".into()));
        }
        Ok(lease.for_staying_keys())
    }

    async fn copy_chunk(
        &mut self,
        fetched: &Fetched,
        session: &mut Session,
    ) -> Result<End, Interruption> {
        let lease = self.enter().await?;
        let moving = lease.opening().moving.as_ref();
        let turn = moving.and_then(|moving| moving.turn);
        let is_before_cut = moving.is_some_and(|moving| {
            moving.stage == Stage::Draining
                && moving.stage_version > self.cursor.copied.fenced_under
        });
        if is_before_cut
            && turn.is_some_and(|turn| turn.queue == Queue::FOR_MOVES && !turn.is_leaving)
        {
            return Err(Interruption::NeedsFence);
        }
        let pacer = self.pacer.filter(|_| !self.is_leaving());
        let allowance = pacer.map_or(usize::MAX, |pacer| pacer.lock().allowance(system::now()));
        let chunk = Chunk::take(
            fetched,
            self.question,
            &self.cursor,
            lease.routings(),
            allowance.min(self.most),
        );
        let count = chunk.headers.len();
        let last_accepted_at = chunk.headers.last().map(|header| header.accepted_at);
        let (end, next, next_accepted_at) = (chunk.end, chunk.next, chunk.next_accepted_at);
        if let Some(refusal) = self.write(chunk, lease, session).await? {
            self.set_error(Some(refusal));
            self.most = (count / 2).max(1);
            sleep(if count == 1 {
                PAUSE_AFTER_REFUSAL
            } else {
                PAUSE
            })
            .await;
            return Ok(End::Full);
        }
        self.cursor.advance_to(next);
        // Without the next record at hand, the last one says about how long the rest has waited.
        let is_behind = next < fetched.log_end;
        self.cursor.copied.oldest = next_accepted_at.or(last_accepted_at.filter(|_| is_behind));
        self.most = (2 * self.most).min(MAX_CHUNK_EVENTS);
        if end == End::Foreign {
            return Err(Interruption::Foreign);
        }
        self.failures = 0;
        self.set_error(None);
        if end == End::MovingKey || (end == End::Full && count == allowance) {
            sleep(PAUSE).await;
        }
        Ok(end)
    }

    /// Says why the topic has refused a copy, if it has. The cursor then knows which others were written.
    async fn write(
        &mut self,
        chunk: Chunk,
        lease: RoutingLease,
        session: &mut Session,
    ) -> Result<Option<String>, Interruption> {
        if chunk.headers.is_empty() {
            return Ok(None);
        }
        let events = Arc::new(chunk.events);
        let permit = self
            .memory
            .take(0)
            .expect("an account without a limit lends nothing, and refuses nothing");
        let submitted = self.registry.producer.submit(Submission {
            admitted: Arc::new(Admitted {
                events: events.clone(),
                permit,
            }),
            indexes: (0..events.list.len() as u32).collect(),
            topics: [session.writer.key; 3],
            deadline: system::now() + WRITE_TIMEOUT,
            lease: Some(lease.term().clone()),
            awaited: Some(lease.awaited()),
        });
        drop(lease);
        let attempts = tokio::select! {
            biased;
            attempts = submitted => attempts.map_err(|_| Interruption::InDoubt)?,
            () = session.writer.falls_in_doubt() => return Err(Interruption::InDoubt),
        };
        let is_written =
            |attempt: &Attempt| matches!(attempt, Attempt::Finished(Outcome::Written { .. }));
        let is_whole = attempts.iter().all(is_written);
        let mut pacer = self.pacer.map(Mutex::lock);
        let mut refusal = None;
        for ((attempt, event), header) in attempts.iter().zip(&events.list).zip(&chunk.headers) {
            match attempt {
                Attempt::Finished(Outcome::Written { .. }) if !is_whole => {
                    self.cursor.on_copy(header)
                }
                Attempt::Finished(Outcome::Written { offset, .. }) => {
                    self.cursor.on_written(event.partition, *offset)
                }
                Attempt::Finished(Outcome::NotWritten(code)) if refusal.is_none() => {
                    self.cursor.copied.oldest = Some(header.accepted_at);
                    refusal = Some(explain_refusal(
                        event.partition,
                        header.offset.unwrap_or_default(),
                        *code,
                    ));
                }
                Attempt::Finished(Outcome::NotWritten(_)) => {}
                _ => return Err(Interruption::InDoubt),
            }
            if let Some(pacer) = pacer.as_mut().filter(|_| is_written(attempt)) {
                pacer.on_copied(event.partition);
            }
        }
        Ok(refusal)
    }

    /// Whether its keys are about to be held until the queue is empty.
    fn is_leaving(&self) -> bool {
        let turn = self
            .gate
            .peek()
            .and_then(|lease| lease.opening().moving.as_ref()?.turn);
        turn.is_some_and(|turn| turn.is_leaving && turn.queue == self.question.queue)
    }

    fn is_report_due(&self) -> bool {
        let (at, next) = self.reported;
        system::elapsed(at) >= REPORT_EVERY
            || (next != self.cursor.copied.next && self.is_leaving())
    }

    fn set_error(&mut self, error: Option<String>) {
        if let Some(cause) = error
            .as_ref()
            .filter(|_| self.cursor.copied.error.is_none())
        {
            tracing::warn!(
                topic = self.served.topic().name(),
                queue = self.question.queue.partition(),
                cause,
                "deferred events cannot be copied"
            );
        }
        self.cursor.copied.error = error;
    }

    fn send_report(&mut self) {
        let copied = &mut self.cursor.copied;
        let (at, next) = std::mem::replace(&mut self.reported, (system::now(), copied.next));
        copied.events_per_second = ((copied.next - next) as f64
            / system::elapsed(at).max(REPORT_EVERY).as_secs_f64())
            as u64;
        copied.slowest_group = self
            .pacer
            .and_then(|pacer| pacer.lock().slowest_group.clone());
        copied.reported_at = system::epoch_ms();
        (self.report)(copied.clone());
    }
}

fn explain_refusal(partition: u32, offset: i64, code: ErrorCode) -> String {
    let remedy = match code {
        ErrorCode::EventTooLarge => "; raise the topic's `max.message.bytes`",
        _ => "",
    };
    format!(
        "partition {partition} does not take the queue's record at offset {offset}, with `{}`{remedy}",
        code.as_str()
    )
}
