//! What is done to a queue besides copying: finding out whose it is, and deleting what nobody needs.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use crate::{
    kafka::{KafkaError, MetadataCache, PartitionLog, within},
    model::{DEFERRED_HEADER, DeferredHeader, Queue},
    replicas::moves::{BACKOFF, TIMEOUT},
    routing::TenantParts,
    system,
    topics::ServedTopic,
};

const DELETE_EVERY: Duration = Duration::from_secs(15);
const MAX_ATTEMPTS: u32 = 10;

pub(super) fn log_of(
    metadata: &MetadataCache,
    served: &ServedTopic,
    queue: Queue,
) -> Result<PartitionLog, KafkaError> {
    let overflow = served.overflow.as_ref().ok_or(KafkaError::NoLeader)?;
    metadata.partition_log(overflow.topic.cached(), queue.partition())
}

/// The key of the deferral's first record from `start` on, with its header. It waits for one.
pub(super) async fn first_record(
    log: &PartitionLog,
    deferral: u64,
    start: i64,
) -> Result<(Vec<u8>, DeferredHeader), KafkaError> {
    let first = within(TIMEOUT, log.offsets()).await?.start;
    let mut reader = log
        .read(start.max(first)..i64::MAX)
        .with_fetch_bytes(4 << 10);
    while let Some(fetched) = within(TIMEOUT, reader.next()).await? {
        for record in fetched.records() {
            let header = record
                .header(DEFERRED_HEADER)
                .and_then(DeferredHeader::decode);
            if let Some(header) = header.filter(|header| header.deferral == deferral) {
                return Ok((record.key.unwrap_or_default().to_vec(), header));
            }
        }
    }
    unreachable!("the reader follows the log for good")
}

/// The name of the tenant that a queue is for. The fleet topic has only its hash.
pub async fn read_tenant(
    metadata: &MetadataCache,
    served: &ServedTopic,
    queue: Queue,
    deferral: u64,
    start: i64,
    parts: &TenantParts,
) -> String {
    let mut failures = 0;
    loop {
        if let Ok(log) = log_of(metadata, served, queue)
            && let Ok((key, _)) = first_record(&log, deferral, start).await
        {
            return String::from_utf8_lossy(&parts.tenant(&served.pipeline.router.keying, &key))
                .into_owned();
        }
        failures += 1;
        tokio::time::sleep(BACKOFF.after(failures)).await;
    }
}

/// For the queues that are no longer in use, each with the offset before which all has been copied.
pub async fn delete_spent(
    metadata: &MetadataCache,
    served: &ServedTopic,
    spent: &BTreeMap<Queue, i64>,
) {
    for (&queue, &offset) in spent {
        for failures in 1..=MAX_ATTEMPTS {
            match delete(metadata, served, queue, offset).await {
                Err(error) if error.is_retriable() => {
                    tokio::time::sleep(BACKOFF.after(failures)).await
                }
                _ => break,
            }
        }
    }
}

async fn delete(
    metadata: &MetadataCache,
    served: &ServedTopic,
    queue: Queue,
    offset: i64,
) -> Result<(), KafkaError> {
    let log = log_of(metadata, served, queue)?;
    let deleted = within(TIMEOUT, log.delete_before(offset)).await;
    if let Err(error) = &deleted
        && !error.is_retriable()
    {
        tracing::warn!(topic = &*log.topic, %error, "copied events cannot be deleted, so the overflow topic only grows");
    }
    deleted
}

/// Deletes what a copier has passed, until it is dropped. A replica that starts reads the ids of the last `window` from
/// the queue, so those records stay.
pub(super) async fn keep_deleting(
    metadata: &MetadataCache,
    served: &ServedTopic,
    queue: Queue,
    copied_before: impl Fn() -> Option<(Option<String>, i64)>,
) {
    let window = served
        .owner_settings()
        .map_or(Duration::ZERO, |settings| settings.window.0);
    let mut marks = VecDeque::<(Instant, Option<String>, i64)>::new();
    loop {
        tokio::time::sleep(DELETE_EVERY.max(window / 100)).await;
        let now = system::now();
        let Some((topic_id, next)) = copied_before() else {
            continue;
        };
        marks.retain(|(_, of, _)| *of == topic_id);
        let mut due = None;
        while let Some((_, _, offset)) =
            marks.pop_front_if(|(at, ..)| now >= *at + window + DELETE_EVERY / 2)
        {
            due = Some(offset);
        }
        let known_id = served
            .overflow
            .as_ref()
            .and_then(|overflow| overflow.topic.state().id());
        if let Some(offset) = due.filter(|_| known_id.map(|id| id.to_string()) == topic_id)
            && delete(metadata, served, queue, offset)
                .await
                .is_err_and(|error| !error.is_retriable())
        {
            return;
        }
        marks.push_back((now, topic_id, next));
    }
}
