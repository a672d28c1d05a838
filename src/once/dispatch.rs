//! Takes each of a request's events to its partition's owner, and follows the owner if that changes.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::oneshot, time::timeout_at};

use super::{Fate, Shared, Work, job::Job};
use crate::model::{ErrorCode, Outcome};

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// An owner gives up this much earlier than the caller, so that its `not_written` arrives in time.
const ANSWER_MARGIN: Duration = Duration::from_millis(80);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Here,
    To(Arc<str>),
    Nowhere,
}

pub async fn deliver(shared: &Shared, work: &Arc<Work>, deadline: Instant) -> Vec<Outcome> {
    let count = work.batch.list.len();
    let mut outcomes = vec![Outcome::NotWritten(ErrorCode::NoOwner); count];
    // Only an id makes it safe to send again what may have been written.
    let may_repeat = work
        .batch
        .identities
        .first()
        .is_some_and(|mark| mark.id.is_some());
    let mut attempts = FuturesUnordered::new();
    let attempt = |(way, indexes)| attempt(shared, work, way, indexes, deadline);
    attempts.extend(ways(shared, work, 0..count as u32).map(attempt));
    while let Some((indexes, fates)) = attempts.next().await {
        let mut again = Vec::new();
        for (index, fate) in indexes.into_iter().zip(fates) {
            let outcome = &mut outcomes[index as usize];
            match (fate, *outcome) {
                (Some(written @ Outcome::Written { .. }), _) => *outcome = written,
                // An earlier attempt may still land, whatever a later one says.
                (_, Outcome::Unknown(_)) | (None, _) => {}
                (Some(failed), _) => *outcome = failed,
            }
            if fate.is_none() || (may_repeat && matches!(fate, Some(Outcome::Unknown(_)))) {
                again.push(index);
            }
        }
        if Instant::now() + ANSWER_MARGIN + RETRY_PAUSE < deadline {
            attempts.extend(ways(shared, work, again).map(attempt));
        }
    }
    outcomes
}

fn ways(
    shared: &Shared,
    work: &Work,
    indexes: impl IntoIterator<Item = u32>,
) -> impl Iterator<Item = (Way, Vec<u32>)> {
    let mut ways = BTreeMap::<_, Vec<_>>::new();
    for (partition, indexes) in by_partition(work, indexes) {
        let way = match shared.directory.owner(partition) {
            _ if shared.assigned.load().binary_search(&partition).is_ok() => Way::Here,
            Some(address) if shared.peers.can_reach(&address) => Way::To(address),
            _ => Way::Nowhere,
        };
        ways.entry(way).or_default().extend(indexes);
    }
    ways.into_iter()
}

fn by_partition(work: &Work, indexes: impl IntoIterator<Item = u32>) -> BTreeMap<u32, Vec<u32>> {
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    indexes.into_iter().for_each(|index| {
        partitions
            .entry(work.batch.list[index as usize].partition)
            .or_default()
            .push(index)
    });
    partitions
}

async fn attempt(
    shared: &Shared,
    work: &Arc<Work>,
    way: Way,
    indexes: Vec<u32>,
    deadline: Instant,
) -> (Vec<u32>, Vec<Fate>) {
    let owners_deadline = deadline - ANSWER_MARGIN;
    let fates = async {
        match &way {
            Way::Here => submit(shared, work, &indexes, owners_deadline).await,
            Way::To(address) => {
                shared.meters.forwarded.inc_by(indexes.len() as u64);
                shared
                    .peers
                    .forward(
                        address,
                        &shared.topic.name,
                        &work.batch,
                        &indexes,
                        owners_deadline,
                    )
                    .await
            }
            Way::Nowhere => vec![None; indexes.len()],
        }
    };
    let fates = timeout_at(deadline.into(), fates)
        .await
        .unwrap_or_else(|_| {
            vec![Some(Outcome::Unknown(ErrorCode::DeadlineExceeded)); indexes.len()]
        });
    if fates
        .iter()
        .any(|fate| matches!(fate, None | Some(Outcome::Unknown(_))))
    {
        let partitions = shared.topic.view.load().actual_partitions().unwrap_or(0);
        let regroup = async {
            tokio::join!(
                tokio::time::sleep(RETRY_PAUSE),
                shared.directory.refresh(partitions)
            )
        };
        timeout_at(owners_deadline.into(), regroup).await.ok();
    }
    (indexes, fates)
}

/// Gives events to this replica's owner, which hands back those of partitions that are not its own.
/// `indexes` are grouped by partition.
pub async fn submit(
    shared: &Shared,
    work: &Arc<Work>,
    indexes: &[u32],
    deadline: Instant,
) -> Vec<Fate> {
    let partition = |index: &u32| work.batch.list[*index as usize].partition;
    let job = |indexes: &[u32]| {
        let (reply, replied) = oneshot::channel();
        (
            Job {
                work: work.clone(),
                partition: partition(&indexes[0]),
                indexes: indexes.to_vec(),
                deadline,
                reply,
            },
            (replied, indexes.len()),
        )
    };
    let (jobs, replies): (Vec<_>, Vec<_>) = indexes
        .chunk_by(|a, b| partition(a) == partition(b))
        .map(job)
        .unzip();
    match &mut *shared.inbox.lock() {
        Some(inbox) => inbox.extend(jobs),
        None => drop(jobs),
    }
    shared.arrived.notify_one();
    let mut fates = Vec::with_capacity(indexes.len());
    for (replied, count) in replies {
        fates.extend(replied.await.unwrap_or_else(|_| vec![None; count]));
    }
    fates
}
