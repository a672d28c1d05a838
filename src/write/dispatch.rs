//! Takes placed events to the replica that should write them. Callers' and peers' events both enter here.
//!
//! On a plain topic that replica is always this one, and the first attempt is nearly always the only one. An event
//! that is handed back is placed again, since its key or its partition's owner may have moved.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::select_all;
use hashbrown::HashMap;
use tokio::time::timeout_at;

use super::{pipeline::Routings, progress::Progress};
use crate::{
    model::{Attempt, ErrorCode, Events, Leaves, Outcome, Queue, RequestError, Target, reject},
    producer::{Admitted, Submission, core::PartitionOverloaded},
    replicas::{
        fleet::{Gate, RoutingLease},
        owners::Destination,
    },
    system,
    topics::{Registry, ServedTopic},
};

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A peer gives up this much earlier than the caller, so that its `not_written` arrives in time.
const ANSWER_MARGIN: Duration = Duration::from_millis(80);

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Caller,
    /// Its events are offered once, and only to this replica, so that nothing can loop.
    Peer,
}

pub struct Dispatch<'a> {
    pub registry: &'a Registry,
    pub served: &'a ServedTopic,
    pub gate: Option<&'a Gate>,
    pub origin: Origin,
    pub deadline: Instant,
}

pub struct Dispatched {
    /// Each with the partition that it was last offered to.
    pub events: Arc<Events>,
    pub outcomes: Vec<Outcome>,
}

/// Some of a request's events, as one routing placed them. No key has events in two of these at a time.
struct Offer {
    admitted: Arc<Admitted>,
    indexes: Vec<u32>,
    lease: Option<RoutingLease>,
}

/// The same, once they are with no replica, and nothing waits for them.
struct Returned {
    admitted: Arc<Admitted>,
    indexes: Vec<u32>,
    /// The version of the decision that placed them, and its routings.
    placed_by: Option<(u64, Routings)>,
}

enum Work {
    Send(Destination, Offer),
    PlaceAgain(Returned),
}

enum Done {
    Sent(Offer, Result<Vec<Attempt>, PartitionOverloaded>),
    Placed(Offer),
    NotPlaced(Vec<u32>, ErrorCode),
}

impl Dispatch<'_> {
    /// One outcome for each event, by the deadline. After an error, nothing has been queued.
    pub async fn run(
        &self,
        admitted: &Arc<Admitted>,
        lease: Option<RoutingLease>,
    ) -> Result<Dispatched, RequestError> {
        let count = admitted.events.list.len();
        let mut events = admitted.events.clone();
        let never_taken = match self.served.owned() {
            Some(_) => ErrorCode::NoOwner,
            None => ErrorCode::FleetUnavailable,
        };
        let mut progress = Progress::new(&admitted.events, never_taken);
        let all = Offer {
            admitted: admitted.clone(),
            indexes: (0..count as u32).collect(),
            lease,
        };
        // Not a `FuturesUnordered`, which would wake the caller's whole connection once more for every request.
        let mut in_flight = Vec::with_capacity(1);
        self.split(all, |work| in_flight.push(Box::pin(self.carry_out(work))));
        let mut is_first = true;
        while !in_flight.is_empty() {
            let (done, _, others) = select_all(in_flight).await;
            in_flight = others;
            match done {
                Done::Sent(offer, Err(PartitionOverloaded(partition)))
                    if is_first && offer.indexes.len() == count =>
                {
                    reject!(
                        Overloaded,
                        "partition {partition} has used its share of limits.memory; nothing was written"
                    )
                }
                Done::Sent(offer, result) => {
                    let attempts = result
                        .unwrap_or_else(|_| not_written(ErrorCode::Overloaded, &offer.indexes));
                    let retries = progress.record(&offer.indexes, &attempts);
                    if !retries.is_empty() && self.may_retry() {
                        let returned = Work::PlaceAgain(offer.returned(retries));
                        in_flight.push(Box::pin(self.carry_out(returned)));
                    }
                }
                Done::Placed(offer) => {
                    offer.copy_partitions_to(&mut events);
                    self.split(offer, |work| in_flight.push(Box::pin(self.carry_out(work))));
                }
                Done::NotPlaced(indexes, code) => {
                    drop(progress.record(&indexes, &not_written(code, &indexes)))
                }
            }
            is_first = false;
        }
        Ok(Dispatched {
            events,
            outcomes: progress.outcomes,
        })
    }

    fn may_retry(&self) -> bool {
        self.origin == Origin::Caller && system::now() + ANSWER_MARGIN + RETRY_PAUSE < self.deadline
    }

    /// Splits by destination. Leaving keys go apart from the others, so that a hold waits for them alone, and so do
    /// deferred ones, which are for another topic.
    fn split(&self, offer: Offer, mut start: impl FnMut(Work)) {
        let owned = self
            .served
            .owned()
            .filter(|_| self.origin == Origin::Caller);
        let is_moving = offer.lease.as_ref().is_some_and(RoutingLease::is_moving);
        if offer.indexes.is_empty() {
            return;
        }
        let is_deferring = offer
            .lease
            .as_ref()
            .is_some_and(|lease| !lease.routings().deferred.is_empty());
        if owned.is_none() && !is_moving && !is_deferring {
            return start(Work::Send(Destination::ThisReplica, offer));
        }
        // A copy for every partition has an order with all the other events, so nothing is taken apart around it.
        let events = &offer.admitted.events;
        let has_broadcast = is_moving
            && events
                .list
                .iter()
                .any(|event| event.leaves == Leaves::WithAll);
        // Each partition is looked up once. Its events must stay together, or two owners could reorder them.
        let mut destinations = vec![Destination::ThisReplica];
        let mut destination_of = HashMap::new();
        // By destination, by whether they are leaving, and by whether they are deferred.
        let mut groups: Vec<[[Vec<u32>; 2]; 2]> = vec![Default::default()];
        groups[0][0][0].reserve(offer.indexes.len());
        for &index in &offer.indexes {
            let event = events.get(index);
            // Side topics are plain, so this replica writes them itself.
            let mut place = 0;
            if owned.is_some() && event.target == Target::Own {
                let number = event.queue.map_or(event.partition, Queue::number);
                let find = || {
                    let owner = self.served.owner_of(number);
                    place_of(
                        &mut destinations,
                        owner.map_or(Destination::Nobody, |(owned, partition)| {
                            owned.destination(partition)
                        }),
                    )
                };
                place = *destination_of.entry(number).or_insert_with(find);
                groups.resize_with(destinations.len(), Default::default);
            }
            let is_leaving = has_broadcast || event.is_leaving;
            groups[place][usize::from(is_leaving)][usize::from(event.queue.is_some())].push(index);
        }
        for (destination, [staying, leaving]) in destinations.into_iter().zip(groups) {
            for indexes in staying.into_iter().filter(|indexes| !indexes.is_empty()) {
                let lease = offer.lease.as_ref().map(RoutingLease::for_staying_keys);
                start(Work::Send(destination.clone(), offer.part(indexes, lease)));
            }
            for indexes in leaving.into_iter().filter(|indexes| !indexes.is_empty()) {
                start(Work::Send(
                    destination.clone(),
                    offer.part(indexes, offer.lease.clone()),
                ));
            }
        }
    }

    async fn carry_out(&self, work: Work) -> Done {
        match work {
            Work::Send(destination, mut offer) => {
                let result = self.send(destination, &mut offer).await;
                Done::Sent(offer, result)
            }
            // Boxed, as is forwarding, so that the usual request does not carry room for it.
            Work::PlaceAgain(returned) => {
                let indexes = returned.indexes.clone();
                match Box::pin(self.place_again(returned)).await {
                    Ok(offer) => Done::Placed(offer),
                    Err(error) => Done::NotPlaced(indexes, error.code),
                }
            }
        }
    }

    /// One attempt for each of the offer's indexes, which it may put in another order.
    async fn send(
        &self,
        destination: Destination,
        offer: &mut Offer,
    ) -> Result<Vec<Attempt>, PartitionOverloaded> {
        let mut attempts = match destination {
            Destination::ThisReplica => {
                let mut submission = Submission {
                    admitted: offer.admitted.clone(),
                    indexes: offer.indexes.clone(),
                    topics: self.served.targets.keys(),
                    deadline: self.deadline,
                    lease: offer.lease.as_ref().map(|lease| lease.term().clone()),
                    awaited: offer.lease.as_ref().map(RoutingLease::awaited),
                };
                if offer.admitted.events.get(offer.indexes[0]).queue.is_some()
                    && let Err(error) = self.redirect_to_queues(&mut submission, offer)
                {
                    return Ok(not_written(error.code, &offer.indexes));
                }
                self.registry.producer.submit(submission).await?
            }
            Destination::Peer(address) => Box::pin(self.forward(&address, offer)).await,
            Destination::Nobody => vec![Attempt::NotTaken; offer.indexes.len()],
        };
        // A batch that was under way when the lease ended may lie behind a cut, where its key's next event in the
        // new partition would overtake it. So its caller must not go on.
        if offer
            .lease
            .as_ref()
            .is_some_and(|lease| !lease.term().is_valid(system::now()))
        {
            for attempt in &mut attempts {
                if matches!(attempt, Attempt::Finished(Outcome::Written { .. })) {
                    *attempt = Attempt::Finished(Outcome::Unknown(ErrorCode::FleetUnavailable));
                }
            }
        }
        Ok(attempts)
    }

    fn redirect_to_queues(
        &self,
        submission: &mut Submission,
        offer: &Offer,
    ) -> Result<(), RequestError> {
        let (Some(lease), Some(overflow)) = (&offer.lease, &self.served.overflow) else {
            reject!(FleetUnavailable, "the topic has no `overflow`")
        };
        let events =
            lease
                .routings()
                .as_queued(&offer.admitted.events, &offer.indexes, system::epoch_ms());
        let mut permit = self.served.topic().take_memory(0)?;
        permit.cover_events(&events)?;
        overflow.count_deferred(events.list.len());
        submission.indexes = (0..events.list.len() as u32).collect();
        submission.admitted = Arc::new(Admitted {
            events: Arc::new(events),
            permit,
        });
        submission.topics = [overflow.topic.key(); 3];
        Ok(())
    }

    async fn forward(&self, address: &str, offer: &mut Offer) -> Vec<Attempt> {
        let events = &offer.admitted.events;
        offer
            .indexes
            .sort_by_key(|&index| events.get(index).partition);
        self.served.count_forwarded(offer.indexes.len());
        let topic = self.served.topic().name();
        let peers = self.registry.owners.peers();
        let forwarded = peers.forward(
            address,
            topic,
            events,
            &offer.indexes,
            self.deadline - ANSWER_MARGIN,
        );
        let too_late = Attempt::Finished(Outcome::Unknown(ErrorCode::DeadlineExceeded));
        timeout_at(self.deadline.into(), forwarded)
            .await
            .unwrap_or_else(|_| vec![too_late; offer.indexes.len()])
    }

    /// Looks the owners up again, and waits for as long as a move holds one of the keys.
    async fn place_again(&self, returned: Returned) -> Result<Offer, RequestError> {
        let Returned {
            mut admitted,
            indexes,
            placed_by,
        } = returned;
        let give_up_at = self.deadline - ANSWER_MARGIN;
        if let Some(owned) = self.served.owned() {
            let is_deferred = admitted.events.get(indexes[0]).queue.is_some();
            let overflow = self.served.overflow.as_ref().filter(|_| is_deferred);
            let owned = overflow
                .and_then(|overflow| overflow.owned.as_ref())
                .unwrap_or(owned);
            let look_again =
                async { tokio::join!(tokio::time::sleep(RETRY_PAUSE), owned.refresh_owners()) };
            timeout_at(give_up_at.into(), look_again).await.ok();
        }
        let (Some(gate), Some((mut version, mut before))) = (self.gate, placed_by) else {
            return Ok(Offer {
                admitted,
                indexes,
                lease: None,
            });
        };
        let mut held_at = None;
        loop {
            let lease = gate.enter(held_at, give_up_at).await?;
            if lease.version() != version {
                // The producer may still have other events of the request, so these are placed in a copy.
                let mut permit = self.served.topic().take_memory(0)?;
                permit.cover_events(&admitted.events)?;
                let mut events = Events::clone(&admitted.events);
                lease
                    .routings()
                    .place_again(&mut events, indexes.iter().copied(), &before)?;
                admitted = Arc::new(Admitted {
                    events: Arc::new(events),
                    permit,
                });
                version = lease.version();
                before = lease.routings().clone();
            }
            if !indexes
                .iter()
                .any(|&index| lease.holds(admitted.events.get(index)))
            {
                return Ok(Offer {
                    admitted,
                    indexes,
                    lease: Some(lease),
                });
            }
            held_at = Some(version);
        }
    }
}

impl Offer {
    fn part(&self, indexes: Vec<u32>, lease: Option<RoutingLease>) -> Self {
        Self {
            admitted: self.admitted.clone(),
            indexes,
            lease,
        }
    }

    fn returned(self, mut indexes: Vec<u32>) -> Returned {
        // A forward has sorted them by partition, and keys of two partitions may now come to share one.
        indexes.sort_unstable();
        Returned {
            admitted: self.admitted,
            indexes,
            placed_by: self
                .lease
                .map(|lease| (lease.version(), lease.routings().clone())),
        }
    }

    fn copy_partitions_to(&self, events: &mut Arc<Events>) {
        for &index in &self.indexes {
            let placed = self.admitted.events.get(index);
            let known = events.get(index);
            if (known.final_partition(), known.queue) != (placed.final_partition(), placed.queue) {
                Arc::make_mut(events).list[index as usize] = *placed;
            }
        }
    }
}

fn not_written(code: ErrorCode, indexes: &[u32]) -> Vec<Attempt> {
    vec![Attempt::Finished(Outcome::NotWritten(code)); indexes.len()]
}

fn place_of(destinations: &mut Vec<Destination>, destination: Destination) -> usize {
    if let Some(place) = destinations.iter().position(|known| *known == destination) {
        return place;
    }
    destinations.push(destination);
    destinations.len() - 1
}
