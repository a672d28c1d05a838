//! Takes each event to the replica that should write it, and follows a partition's owner if that changes.
//!
//! On a plain topic that replica is always this one, and the first attempt is the only one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::select_all;
use hashbrown::HashMap;
use tokio::time::timeout_at;

use crate::{
    model::{Attempt, ErrorCode, Events, FailedKeys, Outcome, RequestError, Target, reject},
    producer::{Admitted, core::PartitionOverloaded},
    replicas::owners::Destination,
    topics::{Registry, ServedTopic},
};

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A peer gives up this much earlier than the caller, so that its `not_written` arrives in time.
const ANSWER_MARGIN: Duration = Duration::from_millis(80);

/// One outcome for each event, by the deadline.
pub async fn dispatch(
    registry: &Registry,
    served: &ServedTopic,
    admitted: &Arc<Admitted>,
    deadline: Instant,
) -> Result<Vec<Outcome>, RequestError> {
    let dispatch = Dispatch {
        registry,
        served,
        admitted,
        deadline,
    };
    let count = admitted.events.list.len();
    if count == 0 {
        return Ok(Vec::new());
    }
    let mut progress = Progress::new(&admitted.events);
    // Not a `FuturesUnordered`, which would wake the caller's whole connection once more for every request.
    let mut in_flight = Vec::with_capacity(1);
    for (destination, indexes) in dispatch.by_destination((0..count as u32).collect()) {
        in_flight.push(Box::pin(dispatch.offer(destination, indexes)));
    }
    let mut is_first_result = true;
    while !in_flight.is_empty() {
        let ((indexes, result), _, others) = select_all(in_flight).await;
        in_flight = others;
        let attempts = match result {
            Ok(attempts) => attempts,
            Err(PartitionOverloaded(partition)) if is_first_result && indexes.len() == count => {
                reject!(
                    Overloaded,
                    "partition {partition} has used its share of limits.memory; nothing was written"
                )
            }
            Err(_) => {
                vec![Attempt::Finished(Outcome::NotWritten(ErrorCode::Overloaded)); indexes.len()]
            }
        };
        is_first_result = false;
        let retries = progress.record(&indexes, &attempts);
        if !retries.is_empty() && Instant::now() + ANSWER_MARGIN + RETRY_PAUSE < deadline {
            for (destination, indexes) in dispatch.by_destination(retries) {
                in_flight.push(Box::pin(dispatch.offer(destination, indexes)));
            }
        }
    }
    Ok(progress.outcomes)
}

/// What a request's attempts have come to so far.
struct Progress<'a> {
    events: &'a Events,
    outcomes: Vec<Outcome>,
    failed_keys: FailedKeys,
}

impl<'a> Progress<'a> {
    fn new(events: &'a Events) -> Self {
        Self {
            events,
            outcomes: vec![Outcome::NotWritten(ErrorCode::NoOwner); events.list.len()],
            failed_keys: FailedKeys::default(),
        }
    }

    /// Returns the events that should be offered again.
    fn record(&mut self, indexes: &[u32], attempts: &[Attempt]) -> Vec<u32> {
        let mut retries = Vec::new();
        for (&index, attempt) in indexes.iter().zip(attempts) {
            let outcome = &mut self.outcomes[index as usize];
            *outcome = attempt.merge(*outcome);
            // Nearly every event is written, and then its id need not be fetched from memory.
            if matches!(attempt, Attempt::Finished(Outcome::Written { .. })) {
                continue;
            }
            if attempt.should_retry(self.events.identity(index).id.is_some()) {
                retries.push(index);
            } else if let Some(code) = outcome.failure() {
                self.failed_keys.record(self.events, index, code);
            }
        }
        // An owner can fail one event and then hand the rest back. The next owner would not know of that failure,
        // and would write the key's later events behind a gap.
        retries.retain(|&index| {
            let Some(code) = self.failed_keys.code_for(self.events, index) else {
                return true;
            };
            let outcome = &mut self.outcomes[index as usize];
            *outcome = Attempt::Finished(Outcome::NotWritten(code)).merge(*outcome);
            false
        });
        retries
    }
}

struct Dispatch<'a> {
    registry: &'a Registry,
    served: &'a ServedTopic,
    admitted: &'a Arc<Admitted>,
    deadline: Instant,
}

impl Dispatch<'_> {
    /// Each partition is looked up once. Its events must stay together, or two owners could reorder them.
    fn by_destination(&self, indexes: Vec<u32>) -> Vec<(Destination, Vec<u32>)> {
        let Some(owned) = self.served.owned() else {
            return vec![(Destination::ThisReplica, indexes)];
        };
        let mut groups = vec![(Destination::ThisReplica, Vec::with_capacity(indexes.len()))];
        let mut group_of_partition = HashMap::new();
        for index in indexes {
            let event = self.admitted.events.get(index);
            // Side topics are plain, so this replica writes them itself.
            let mut group = 0;
            if event.target == Target::Own {
                group = *group_of_partition
                    .entry(event.partition)
                    .or_insert_with(|| place_of(&mut groups, owned.destination(event.partition)));
            }
            groups[group].1.push(index);
        }
        groups.retain(|(_, indexes)| !indexes.is_empty());
        groups
    }

    /// Returns the indexes in the order of the attempts.
    async fn offer(
        &self,
        destination: Destination,
        mut indexes: Vec<u32>,
    ) -> (Vec<u32>, Result<Vec<Attempt>, PartitionOverloaded>) {
        let result = match destination {
            Destination::ThisReplica => {
                self.registry
                    .producer
                    .submit(
                        self.admitted,
                        indexes.clone(),
                        self.served.targets.keys(),
                        self.deadline,
                    )
                    .await
            }
            Destination::Peer(address) => {
                indexes.sort_by_key(|&index| self.admitted.events.get(index).partition);
                // Boxed, so that a request on a plain topic does not carry room for an HTTP client.
                Ok(Box::pin(self.forward(&address, &indexes)).await)
            }
            Destination::Nobody => Ok(vec![Attempt::NotTaken; indexes.len()]),
        };
        if let Some(owned) = self.served.owned()
            && result
                .iter()
                .flatten()
                .any(|attempt| attempt.should_retry(true))
        {
            let look_again =
                async { tokio::join!(tokio::time::sleep(RETRY_PAUSE), owned.refresh_owners()) };
            timeout_at((self.deadline - ANSWER_MARGIN).into(), Box::pin(look_again))
                .await
                .ok();
        }
        (indexes, result)
    }

    async fn forward(&self, address: &str, indexes: &[u32]) -> Vec<Attempt> {
        self.served.count_forwarded(indexes.len());
        let peers = self.registry.owners.peers();
        let forwarded = peers.forward(
            address,
            self.served.topic().name(),
            &self.admitted.events,
            indexes,
            self.deadline - ANSWER_MARGIN,
        );
        let too_late = Attempt::Finished(Outcome::Unknown(ErrorCode::DeadlineExceeded));
        timeout_at(self.deadline.into(), forwarded)
            .await
            .unwrap_or_else(|_| vec![too_late; indexes.len()])
    }
}

fn place_of(groups: &mut Vec<(Destination, Vec<u32>)>, destination: Destination) -> usize {
    if let Some(place) = groups.iter().position(|(known, _)| *known == destination) {
        return place;
    }
    groups.push((destination, Vec::new()));
    groups.len() - 1
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Event;

    #[test]
    fn an_event_that_is_handed_back_is_not_offered_again_behind_a_failed_one_of_its_key() {
        let mut events = Events::default();
        for key in [b"a", b"a", b"b"] {
            let key = Some(events.intern(key));
            events.push(Event {
                key,
                ..Event::default()
            });
        }
        let conflict = Outcome::NotWritten(ErrorCode::IdConflict);
        let mut progress = Progress::new(&events);
        let retries = progress.record(
            &[0, 1, 2],
            &[
                Attempt::Finished(conflict),
                Attempt::NotTaken,
                Attempt::NotTaken,
            ],
        );
        assert_eq!(retries, [2]);
        assert_eq!(
            progress.outcomes[..2],
            [
                conflict,
                Outcome::NotWritten(ErrorCode::EarlierEventRefused)
            ]
        );
    }
}
