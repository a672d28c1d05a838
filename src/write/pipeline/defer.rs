//! Which keys wait in a queue of the overflow topic, and the records that stand for their events there.

use std::{borrow::Cow, sync::Arc};

use super::{Pipeline, Routings};
use crate::{
    model::{
        DEFERRED_HEADER, DeferredHeader, Event, Events, Header, Leaves, Queue, RequestError, Span,
        Target, Via, quote, reject,
    },
    routing::{Home, TenantId, TenantParts},
};

/// One deferral, as placing needs it.
#[derive(Clone, Debug, PartialEq)]
pub struct Deferred {
    pub id: u64,
    pub queue: Queue,
    /// `None` for the keys that the next routing puts elsewhere.
    pub tenant: Option<(TenantParts, TenantId)>,
    pub state: QueueState,
    /// Whether its oldest event has waited for longer than `max_delay`.
    pub is_overdue: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QueueState {
    /// The move under way switches its keys to the queue.
    Entering,
    InUse,
    /// The move under way switches them back.
    Leaving,
}

/// Where a key's events are written, before or after a move.
#[derive(Clone)]
pub struct Placing {
    pub routings: Routings,
    pub is_after_move: bool,
}

impl Deferred {
    fn takes_keys(&self, is_after_move: bool) -> bool {
        match self.state {
            QueueState::Entering => is_after_move,
            QueueState::InUse => true,
            QueueState::Leaving => !is_after_move,
        }
    }
}

impl Placing {
    /// A partition, or the number of a queue. `None` where the key alone does not tell.
    pub fn place_of(&self, key: Option<&[u8]>) -> Option<u32> {
        let home = |pipeline: &Arc<Pipeline>| match pipeline.router.home(key) {
            Home::At(partition, _) => Some(partition),
            Home::Refused | Home::Unknown => None,
        };
        let routings = &self.routings;
        let old = home(&routings.in_force)?;
        let new = routings
            .next
            .as_ref()
            .map_or(Some(old), |next| home(&next.pipeline))?;
        if let Some(deferred) = routings
            .deferrals_of(key, old != new)
            .find(|deferred| deferred.takes_keys(self.is_after_move))
        {
            return Some(deferred.queue.number());
        }
        // A deferred move that is called off ends with no change of partition. Taking its keys for moved only has
        // more ids read than are needed.
        let has_moved = self.is_after_move && old != new;
        (!has_moved || routings.deferred.is_empty()).then_some(if has_moved { new } else { old })
    }
}

impl Routings {
    /// The deferrals that concern a key, of which the first that takes keys counts. A tenant's copier does not pass a
    /// key that is moving until that move has settled, so whatever the key has in the queue for moves is copied before.
    fn deferrals_of(
        &self,
        key: Option<&[u8]>,
        is_moving: bool,
    ) -> impl Iterator<Item = &Deferred> + Clone {
        let id = self.tenant_of(key).map(|name| TenantId::of(&name));
        let find = |id| {
            self.deferred
                .iter()
                .find(move |deferred| deferred.tenant.as_ref().map(|(_, id)| *id) == id)
        };
        let of_tenant = id.and_then(|id| find(Some(id)));
        of_tenant
            .into_iter()
            .chain(find(None).filter(|_| is_moving))
    }

    /// `None` unless some tenant is deferred. All that are go by the same parts of the key.
    fn tenant_of<'a>(&self, key: Option<&'a [u8]>) -> Option<Cow<'a, [u8]>> {
        let (parts, _) = self
            .deferred
            .iter()
            .find_map(|deferred| deferred.tenant.as_ref())?;
        Some(parts.tenant(&self.in_force.router.keying, key?))
    }

    /// Gives the event its queue, if any. It has its place under both routings.
    pub(super) fn defer(&self, event: &mut Event, key: Option<&[u8]>) -> Result<(), RequestError> {
        if self.deferred.is_empty() || event.target != Target::Own {
            return Ok(());
        }
        let is_moving = matches!(event.leaves, Leaves::For(_));
        let deferrals = self.deferrals_of(key, is_moving);
        let [now, after] = [false, true].map(|is_after_move| {
            deferrals
                .clone()
                .find(|deferred| deferred.takes_keys(is_after_move))
        });
        event.queue = now.map(|deferred| deferred.queue);
        event.is_leaving = event.queue != after.map(|deferred| deferred.queue);
        if event.leaves == Leaves::ForNowhere {
            reject!(
                Unroutable,
                "the routing that is taking over refuses its key"
            );
        }
        if now.is_some_and(|deferred| deferred.is_overdue) {
            reject!(
                RateLimited,
                "the deferred events of {} have waited for longer than `overflow.max_delay`; nothing was written",
                quote(self.tenant_of(key).unwrap_or_default())
            );
        }
        Ok(())
    }

    /// The same for all of a request that has just been decoded.
    pub fn defer_all(&self, events: &mut Events) -> Result<(), RequestError> {
        if self.deferred.is_empty() {
            return Ok(());
        }
        let mut list = std::mem::take(&mut events.list);
        let result = list
            .iter_mut()
            .try_for_each(|event| self.defer(event, events.key(event)));
        events.list = list;
        result
    }

    /// These deferred events as records of the overflow topic, in the same order.
    pub fn as_queued(&self, events: &Events, indexes: &[u32], now_ms: i64) -> Events {
        let mut queued = Events {
            body: events.body.clone(),
            derived: events.derived.clone(),
            ..Events::default()
        };
        let name = queued.intern(DEFERRED_HEADER.as_bytes());
        let mut value = Vec::new();
        for &index in indexes {
            let event = events.get(index);
            let deferred = self
                .deferred
                .iter()
                .find(|deferred| Some(deferred.queue) == event.queue);
            let deferred = deferred.expect("these routings have placed the event");
            let header = DeferredHeader {
                deferral: deferred.id,
                accepted_at: now_ms,
                partition: event.partition,
                next_partition: (event.final_partition() != event.partition)
                    .then(|| event.final_partition()),
                is_explicit: event.via == Via::Caller,
                offset: None,
            };
            value.clear();
            header.encode(&mut value);
            let start = queued.headers.len() as u32;
            queued
                .headers
                .extend_from_slice(&events.headers[event.headers.range()]);
            let value_span = queued.intern(&value);
            queued.headers.push(Header {
                name,
                value: Some(value_span),
            });
            queued
                .identities
                .extend(events.identities.get(index as usize));
            queued.list.push(Event {
                partition: deferred.queue.partition(),
                headers: Span {
                    start,
                    len: event.headers.len + 1,
                },
                size: event.size + name.len + value_span.len,
                ..*event
            });
        }
        queued
    }
}
