//! Gives each event its partition, under the routing in force and the one that a move leads to.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{Context, Deferred, Pipeline};
use crate::{
    formats::Draft,
    json::Found,
    model::{Event, Events, Leaves, RequestError, Target, Via, reject},
    routing::{Home, Key, Place, Subject},
};

/// The routing that a move leads to. It makes keys as the one in force does.
#[derive(Clone, Debug)]
pub struct NextRouting {
    pub pipeline: Arc<Pipeline>,
    /// The old partitions whose keys go by it already.
    pub switched: BTreeSet<u32>,
}

#[derive(Clone, Debug)]
pub struct Routings {
    pub in_force: Arc<Pipeline>,
    pub next: Option<NextRouting>,
    pub deferred: Vec<Deferred>,
}

impl NextRouting {
    /// `event` has its place under the routing in force. `new_partition` is `None` if this routing refuses it.
    fn apply(&self, event: &mut Event, new_partition: Option<u32>) -> Result<(), RequestError> {
        let has_switched = self.switched.contains(&event.partition);
        match new_partition {
            Some(partition) if partition == event.partition => {}
            Some(partition) if has_switched => {
                event.partition = partition;
                // Rules are numbered by the old routing until the move has settled.
                event.via = Via::Policy;
            }
            Some(partition) => event.leaves = Leaves::For(partition as u16),
            None if has_switched => {
                reject!(
                    Unroutable,
                    "the routing that is taking over refuses its key"
                )
            }
            None => event.leaves = Leaves::ForNowhere,
        }
        event.is_leaving = event.leaves != Leaves::No;
        Ok(())
    }
}

/// Places a request's events as they are made, while a rule can still read all that the caller sent.
pub(super) struct Placer<'a> {
    pipeline: &'a Pipeline,
    context: &'a Context<'a>,
    turn: usize,
}

impl<'a> Placer<'a> {
    pub fn new(pipeline: &'a Pipeline, context: &'a Context<'a>) -> Self {
        Self {
            pipeline,
            context,
            turn: pipeline.turn.load(Relaxed),
        }
    }

    pub fn place(
        &mut self,
        event: &mut Event,
        key: Option<&Key>,
        draft: &Draft,
        subject: &Subject,
    ) -> Result<(), RequestError> {
        let (place, via) = self.pipeline.router.route(key, draft.partition, subject)?;
        event.partition = self.choose(place);
        event.via = via;
        let Some(next) = self.context.next.filter(|_| via != Via::Caller) else {
            return Ok(());
        };
        let new_partition = match next.pipeline.router.home(key.map(|key| &*key.bytes)) {
            Home::At(partition, _) => Some(partition),
            Home::Refused => None,
            Home::Unknown => match self.read_again(&next.pipeline, key, draft, subject) {
                // An event that may go anywhere under both routings has no order to keep.
                Some(Place::AnyOf(_)) if matches!(place, Place::AnyOf(_)) => return Ok(()),
                new_place => new_place.map(|place| self.choose(place)),
            },
        };
        next.apply(event, new_partition)
    }

    /// For a routing whose rules read fields that are not in the key, and that were therefore not kept.
    fn read_again<'p>(
        &self,
        pipeline: &'p Pipeline,
        key: Option<&Key>,
        draft: &Draft,
        subject: &Subject,
    ) -> Option<Place<'p>> {
        let mut fields = Found::default();
        if let Some(data) = draft.data.filter(|_| pipeline.router.has_conditions()) {
            let depth = self.context.limits.depth;
            let data = crate::text::without_bom(data);
            let pointers = &pipeline.body.pointers;
            pointers.read_whole(data, depth, &mut fields).ok();
        }
        let subject = Subject {
            fields: &fields,
            ..*subject
        };
        let (place, _) = pipeline.router.route(key, None, &subject).ok()?;
        Some(place)
    }

    pub fn copies(&self, event: Event) -> Vec<Event> {
        let is_moving = self.context.next.is_some();
        copies(event, self.pipeline, self.context.writable.len(), is_moving)
    }

    /// Where any partition will do, it takes the next in turn that can be written.
    fn choose(&mut self, place: Place) -> u32 {
        let writable = self.context.writable;
        let among = match place {
            Place::At(partition) => return partition,
            Place::AnyOf(among) => among,
        };
        let count = among.map_or(writable.len(), <[u32]>::len).max(1);
        let nth = |turn: usize| among.map_or((turn % count) as u32, |among| among[turn % count]);
        let usable = (0..count)
            .find(|skipped| writable.get(nth(self.turn + skipped) as usize) == Some(&true));
        let turn = self.turn + usable.unwrap_or(0);
        self.turn = (turn + 1) % count;
        self.pipeline.turn.store(self.turn, Relaxed);
        nth(turn)
    }
}

/// One copy of the event for each partition that the routing reaches.
fn copies(
    event: Event,
    pipeline: &Pipeline,
    partition_count: usize,
    is_moving: bool,
) -> Vec<Event> {
    let copy = |partition| Event {
        partition,
        via: Via::Broadcast,
        leaves: if is_moving {
            Leaves::WithAll
        } else {
            Leaves::No
        },
        is_leaving: is_moving,
        ..event
    };
    let reach = pipeline.router.reach(partition_count.max(1) as u32);
    reach.into_iter().map(copy).collect()
}

/// A caller that sends the request again gets it decoded under the new routing.
fn changed<T>() -> Result<T, RequestError> {
    reject!(
        Moving,
        "the routing has changed while this request waited; nothing was written"
    )
}

impl Routings {
    /// Places a whole request again, none of which has been queued. `before` placed it last.
    pub fn place_all_again(
        &self,
        events: &mut Events,
        before: &Routings,
        partition_count: usize,
    ) -> Result<(), RequestError> {
        if events.list.iter().any(|event| event.via == Via::Broadcast) {
            self.broadcast_again(events, partition_count);
        }
        let count = events.list.len() as u32;
        self.place_again(events, 0..count, before)
    }

    /// Places events that another replica has placed, by what this one knows.
    pub fn place_forwarded(&self, events: &mut Events) -> Result<(), RequestError> {
        for event in &mut events.list {
            if event.via == Via::Broadcast && self.next.is_some() {
                event.leaves = Leaves::WithAll;
                event.is_leaving = true;
            }
        }
        let count = events.list.len() as u32;
        self.place_again(events, 0..count, self)
    }

    fn broadcast_again(&self, events: &mut Events, partition_count: usize) {
        let list = std::mem::take(&mut events.list);
        let identities = std::mem::take(&mut events.identities);
        for (index, &event) in list.iter().enumerate() {
            if event.via != Via::Broadcast {
                events.list.push(event);
            } else if index == 0 || list[index - 1].message != event.message {
                let is_moving = self.next.is_some();
                let copies = copies(event, &self.in_force, partition_count, is_moving);
                events.list.extend(copies);
            }
            if let Some(&identity) = identities.get(index) {
                events.identities.resize(events.list.len(), identity);
            }
        }
    }

    /// Places these events again. A copy for every partition keeps its own.
    pub fn place_again(
        &self,
        events: &mut Events,
        indexes: impl Iterator<Item = u32>,
        before: &Routings,
    ) -> Result<(), RequestError> {
        if self.in_force.key_fingerprint != before.in_force.key_fingerprint {
            return changed();
        }
        for index in indexes {
            let old = *events.get(index);
            if old.target != Target::Own || old.via == Via::Broadcast {
                continue;
            }
            let key = events.key(&old);
            if old.via == Via::Caller {
                let mut event = Event {
                    queue: None,
                    is_leaving: false,
                    ..old
                };
                self.defer(&mut event, key)?;
                events.list[index as usize] = event;
                continue;
            }
            let Home::At(partition, via) = before.home_under(&self.in_force, &old, key) else {
                return changed();
            };
            let mut event = Event {
                partition,
                via,
                leaves: Leaves::No,
                queue: None,
                is_leaving: false,
                ..old
            };
            if let Some(next) = &self.next {
                let new_partition = match before.home_under(&next.pipeline, &old, key) {
                    Home::At(partition, _) => Some(partition),
                    Home::Refused => None,
                    Home::Unknown => return changed(),
                };
                next.apply(&mut event, new_partition)
                    .or_else(|_| changed())?;
            }
            self.defer(&mut event, key)?;
            events.list[index as usize] = event;
        }
        Ok(())
    }

    /// Where `pipeline` puts an event that these routings have placed. If the key does not tell, what the event
    /// says of the first placing has to.
    fn home_under(&self, pipeline: &Pipeline, event: &Event, key: Option<&[u8]>) -> Home {
        let home = pipeline.router.home(key);
        if home != Home::Unknown {
            return home;
        }
        if pipeline.fingerprint == self.in_force.fingerprint {
            return Home::At(event.partition, event.via);
        }
        let next = self.next.as_ref();
        match event.leaves {
            _ if next.is_none_or(|next| next.pipeline.fingerprint != pipeline.fingerprint) => {
                Home::Unknown
            }
            Leaves::No | Leaves::WithAll => Home::At(event.partition, Via::Policy),
            Leaves::For(partition) => Home::At(partition.into(), Via::Policy),
            Leaves::ForNowhere => Home::Refused,
        }
    }
}
