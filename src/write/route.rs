//! Decodes a request under the routing in force, and keeps it back while one of its keys is being moved.

use std::{sync::Arc, time::Instant};

use crate::{
    model::{Event, Events, RequestError, Target, Via},
    replicas::fleet::{
        Gate, Placement, RoutingLease,
        core::{Move, Place},
    },
    topics::ServedTopic,
    write::pipeline::Pipeline,
};

pub struct Routed {
    /// The topic under the routing that placed the events.
    pub served: Arc<ServedTopic>,
    pub events: Events,
    pub lease: Option<RoutingLease>,
}

/// What a request that is kept back waits for.
struct Held {
    /// The old partitions of the keys that are held. Empty where any new decision may let it go.
    sources: Vec<u32>,
    version: u64,
}

impl Held {
    fn still_holds(&self, placement: &Placement) -> bool {
        let is_held = |source: &u32| {
            placement
                .moving
                .as_ref()
                .is_some_and(|(moving, _)| moving.place(*source) == Place::Held)
        };
        placement.version == self.version || self.sources.iter().any(is_held)
    }
}

/// A request is held whole, so that one that is refused has written nothing. A dry run is never held.
pub async fn route(
    served: Arc<ServedTopic>,
    gate: Option<&Arc<Gate>>,
    hold_until: Instant,
    is_dry_run: bool,
    mut decode: impl FnMut(&ServedTopic, &Pipeline) -> Result<Events, RequestError>,
) -> Result<Routed, RequestError> {
    let Some(gate) = gate else {
        let events = decode(&served, &served.pipeline)?;
        return Ok(Routed {
            served,
            events,
            lease: None,
        });
    };
    let mut held: Option<Held> = None;
    loop {
        let is_held = |placement: &Placement| {
            held.as_ref()
                .is_some_and(|held| held.still_holds(placement))
        };
        let lease = gate.enter(hold_until, is_held).await?;
        let placement = &lease.placement;
        let served = placement.served.clone();
        let mut events = decode(&served, &served.pipeline)?;
        if let Some((moving, to)) = &placement.moving
            && let Placed::Held(sources) = place(moving, &mut events, decode(&served, to))?
            && !is_dry_run
        {
            if held.is_none() {
                served.count_held_request();
            }
            // The lease is dropped here, or the replica could never confirm the hold that this request waits in.
            held = Some(Held {
                sources,
                version: placement.version,
            });
            continue;
        }
        return Ok(Routed {
            served,
            events,
            lease: Some(lease),
        });
    }
}

enum Placed {
    Ready,
    /// With the old partitions of the keys that must wait.
    Held(Vec<u32>),
}

/// Gives the events of switched partitions their new places.
fn place(
    moving: &Move,
    events: &mut Events,
    moved: Result<Events, RequestError>,
) -> Result<Placed, RequestError> {
    let is_pair = |(old, new): (&Event, &Event)| {
        (old.target, old.message) == (new.target, new.message) && old.via != Via::Broadcast
    };
    let moved = match moved {
        Ok(moved)
            if moved.list.len() == events.list.len()
                && events.list.iter().zip(&moved.list).all(is_pair) =>
        {
            moved
        }
        moved => return place_whole(moving, events, moved),
    };
    let mut sources = Vec::new();
    for (event, new) in events.list.iter_mut().zip(&moved.list) {
        if event.partition == new.partition {
            continue;
        }
        match moving.place(event.partition) {
            Place::Old => {}
            Place::Held if sources.contains(&event.partition) => {}
            Place::Held => sources.push(event.partition),
            Place::New => {
                event.partition = new.partition;
                // Rules are numbered by the old routing until the move has settled.
                event.via = Via::Policy;
            }
        }
    }
    Ok(if sources.is_empty() {
        Placed::Ready
    } else {
        Placed::Held(sources)
    })
}

/// For a request that the new routing refuses, or makes other records of, as it does of a broadcast. That can only
/// go by one routing, so it waits while its partitions are on different sides of the move.
fn place_whole(
    moving: &Move,
    events: &mut Events,
    moved: Result<Events, RequestError>,
) -> Result<Placed, RequestError> {
    let all_are = |place: Place| {
        let mut own = events
            .list
            .iter()
            .filter(|event| event.target == Target::Own);
        own.all(|event| moving.place(event.partition) == place)
    };
    if all_are(Place::Old) {
        return Ok(Placed::Ready);
    }
    if !all_are(Place::New) {
        return Ok(Placed::Held(Vec::new()));
    }
    *events = moved?;
    for event in events
        .list
        .iter_mut()
        .filter(|event| matches!(event.via, Via::Rule(_)))
    {
        event.via = Via::Policy;
    }
    Ok(Placed::Ready)
}
