//! Places a request under the routing in force, and keeps it back while one of its keys is being moved.

use std::{sync::Arc, time::Instant};

use super::{pace, pipeline::NextRouting};
use crate::{
    model::{Events, RequestError},
    replicas::fleet::{Gate, RoutingLease},
    system,
    topics::ServedTopic,
};

pub struct Placed {
    /// The topic under the routing that placed the events.
    pub served: Arc<ServedTopic>,
    pub events: Events,
    pub lease: Option<RoutingLease>,
}

/// A request is held whole, so that one that is refused has written nothing. `decode` runs once, however long that takes.
pub async fn place(
    served: Arc<ServedTopic>,
    gate: Option<&Gate>,
    hold_until: Instant,
    decode: impl FnOnce(&ServedTopic, Option<&NextRouting>) -> Result<Events, RequestError>,
) -> Result<Placed, RequestError> {
    let Some(gate) = gate else {
        let events = decode(&served, None)?;
        return Ok(Placed {
            served,
            events,
            lease: None,
        });
    };
    let mut lease = gate.enter(None, hold_until).await?;
    let mut events = decode(lease.served(), lease.routings().next.as_ref())?;
    lease.routings().defer_all(&mut events)?;
    let partition_count = || served.topic().state().writable.len();
    if let Some((until, flooding)) = pace::count(gate, &lease, &events) {
        let until = until.min(hold_until);
        while system::now() < until
            && flooding
                .iter()
                .any(|&index| events.get(index).queue.is_none())
        {
            let before = lease.routings().clone();
            let version = lease.version();
            drop(lease);
            gate.enter(Some(version), until).await.ok();
            lease = gate.enter(None, hold_until).await?;
            lease
                .routings()
                .place_all_again(&mut events, &before, partition_count())?;
        }
    }
    let is_held = |lease: &RoutingLease, events: &Events| {
        lease.is_moving() && events.list.iter().any(|event| lease.holds(event))
    };
    if is_held(&lease, &events) {
        served.count_held_request();
    }
    while is_held(&lease, &events) {
        let before = lease.routings().clone();
        let version = lease.version();
        // The replica could otherwise never confirm the hold that this request waits in.
        drop(lease);
        lease = gate.enter(Some(version), hold_until).await?;

        lease
            .routings()
            .place_all_again(&mut events, &before, partition_count())?;
    }
    Ok(Placed {
        served: lease.served().clone(),
        lease: Some(narrow(lease, &events)),
        events,
    })
}

/// A request without a leaving key must not delay a hold, however long its events wait for their turn.
fn narrow(lease: RoutingLease, events: &Events) -> RoutingLease {
    if lease.is_moving() && events.list.iter().all(|event| !event.is_leaving) {
        return lease.for_staying_keys();
    }
    lease
}

/// A dry run is never held. It goes by the last routing that was in force, or else by the file's.
pub async fn place_dry(
    served: Arc<ServedTopic>,
    gate: Option<&Gate>,
    decode: impl FnOnce(&ServedTopic, Option<&NextRouting>) -> Result<Events, RequestError>,
) -> Result<Placed, RequestError> {
    if let Some(gate) = gate {
        gate.wait_for_first_routing().await;
    }
    let lease = gate.and_then(Gate::peek);
    let served = match &lease {
        Some(lease) => lease.served().clone(),
        None => gate.and_then(Gate::served).unwrap_or(served),
    };
    let next = lease
        .as_ref()
        .and_then(|lease| lease.routings().next.as_ref());
    let mut events = decode(&served, next)?;
    if let Some(lease) = &lease {
        lease.routings().defer_all(&mut events)?;
    }
    Ok(Placed {
        served,
        events,
        lease: None,
    })
}

/// Checks events that another replica has placed. `None` hands them back, for that replica to place again.
///
/// A forward can be delayed for so long that its sender has given it up, and its key has moved on. It would then
/// land in the old partition, behind the retry in the new one.
pub fn place_forwarded(
    served: Arc<ServedTopic>,
    gate: Option<&Gate>,
    mut events: Events,
) -> Option<Placed> {
    let Some(gate) = gate else {
        return Some(Placed {
            served,
            events,
            lease: None,
        });
    };
    let lease = gate.try_enter(None).ok()?;
    if lease.checks_forwarded() || events.list.iter().any(|event| event.queue.is_some()) {
        let given = Vec::from_iter(
            events
                .list
                .iter()
                .map(|event| (event.partition, event.queue)),
        );
        lease.routings().place_forwarded(&mut events).ok()?;
        for (event, given) in events.list.iter().zip(given) {
            if (event.partition, event.queue) != given
                || (lease.has_drained() && lease.holds(event))
            {
                return None;
            }
        }
    }
    Some(Placed {
        served: lease.served().clone(),
        lease: Some(narrow(lease, &events)),
        events,
    })
}
