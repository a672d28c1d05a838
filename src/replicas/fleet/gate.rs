//! Where a topic's requests learn the routing in force, and how the replica knows when they have ended.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::timeout_at,
};

use super::core::{Admission, Opening, REPORT_TENANTS_EVERY};
use crate::{
    model::{ErrorCode, Event, Leaves, RequestError, reject},
    producer::core::LeaseTerm,
    replicas::moves::core::Stage,
    system,
    topics::ServedTopic,
    write::pipeline::Routings,
};

const FLOOD_ENDS_AFTER: Duration = Duration::from_secs(3);
const FIRST_ROUTING_WAIT: Duration = Duration::from_secs(1);

/// Wakes the fleet's task when the last request lets go of it.
struct Signal(Arc<Notify>);

impl Drop for Signal {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

/// One decision, ready to place events by.
struct Placement {
    version: u64,
    /// The topic under the routing in force.
    served: Arc<ServedTopic>,
    opening: Opening,
    _signal: Signal,
}

impl Placement {
    fn move_id(&self) -> Option<u64> {
        self.opening.moving.as_ref().map(|moving| moving.id())
    }
}

/// Kept, during a move, by the requests that may have a key which is leaving its partition.
struct Leaving {
    _placement: Arc<Placement>,
    _signal: Signal,
}

/// A request's leave to place events by one decision. It is kept until Kafka has decided them all, and that is how
/// the replica knows when it may confirm a later decision.
#[derive(Clone)]
pub struct RoutingLease {
    placement: Arc<Placement>,
    leaving: Option<Arc<Leaving>>,
}

impl RoutingLease {
    pub fn version(&self) -> u64 {
        self.placement.version
    }

    pub fn served(&self) -> &Arc<ServedTopic> {
        &self.placement.served
    }

    pub fn routings(&self) -> &Routings {
        &self.placement.opening.routings
    }

    pub fn term(&self) -> &Arc<LeaseTerm> {
        &self.placement.opening.term
    }

    pub fn is_moving(&self) -> bool {
        self.placement.opening.moving.is_some()
    }

    pub fn checks_forwarded(&self) -> bool {
        self.placement.opening.checks_forwarded
    }

    /// Whether the event has to wait for a later decision.
    pub fn holds(&self, event: &Event) -> bool {
        let Some(moving) = &self.placement.opening.moving else {
            return false;
        };
        let needs_one_side = event.leaves == Leaves::WithAll && !moving.switched.is_empty();
        event.is_leaving && (moving.is_holding() || needs_one_side)
    }

    /// Whether a tenant that floods would be deferred in a moment.
    pub fn may_defer(&self) -> bool {
        self.placement.opening.may_defer
    }

    pub fn opening(&self) -> &Opening {
        &self.placement.opening
    }

    /// Whether every replica has confirmed the hold. Any event of a leaving key that is forwarded after that comes
    /// from a request that has been given up.
    pub fn has_drained(&self) -> bool {
        let moving = self.placement.opening.moving.as_ref();
        moving.is_some_and(|moving| matches!(moving.stage, Stage::Draining | Stage::Cut(_)))
    }

    /// For events of keys that stay, which this move does not wait for.
    pub fn for_staying_keys(&self) -> Self {
        Self {
            placement: self.placement.clone(),
            leaving: None,
        }
    }

    /// For whoever must keep the lease, without knowing what it is.
    pub fn awaited(&self) -> Arc<dyn Send + Sync> {
        match &self.leaving {
            Some(leaving) => leaving.clone(),
            None => self.placement.clone(),
        }
    }
}

enum State {
    Open(RoutingLease),
    Waiting(RequestError),
    Closed(RequestError),
}

/// A placement that has been replaced, while a request may still have it.
struct Replaced {
    version: u64,
    move_id: Option<u64>,
    any: Weak<Placement>,
    leaving: Weak<Leaving>,
}

#[derive(Default)]
struct History {
    version: u64,
    move_id: Option<u64>,
    replaced: Vec<Replaced>,
}

#[derive(Default)]
struct Tenants {
    /// When the fleet's task was last told of a tenant that is worth reporting.
    noted_at: Option<Instant>,
    /// When requests began to show a flood that is not deferred, and when the last did.
    flood: Option<(Instant, Instant)>,
}

pub struct Gate {
    state: ArcSwap<State>,
    /// The topic under the last routing that was in force here. It outlasts a time when the gate is not open.
    served: ArcSwapOption<ServedTopic>,
    history: Mutex<History>,
    changed: watch::Sender<()>,
    requests_ended: Arc<Notify>,
    tenants: Mutex<Tenants>,
}

impl Gate {
    pub(super) fn new(requests_ended: Arc<Notify>) -> Arc<Self> {
        let error = RequestError::new(
            ErrorCode::FleetUnavailable,
            "the fleet topic has not been read yet",
        );
        Arc::new(Self {
            state: ArcSwap::from_pointee(State::Waiting(error)),
            served: ArcSwapOption::empty(),
            history: Mutex::default(),
            changed: watch::Sender::new(()),
            requests_ended,
            tenants: Mutex::default(),
        })
    }

    /// For a topic that has only just started. Until its routing in force is known, it could be described only by the file's.
    pub async fn wait_for_first_routing(&self) {
        if self.served().is_none() {
            self.enter(None, system::now() + FIRST_ROUTING_WAIT)
                .await
                .ok();
        }
    }

    /// `served_by` gives the topic under an opening's routing in force.
    pub(super) fn set(
        &self,
        version: u64,
        admission: Admission,
        served_by: impl FnOnce(&Opening) -> Arc<ServedTopic>,
    ) {
        let state = match admission {
            Admission::Open(opening) => {
                State::Open(self.open(version, served_by(&opening), opening))
            }
            Admission::Waiting(error) => State::Waiting(error),
            Admission::Closed(error) => State::Closed(error),
        };
        let mut history = self.history.lock();
        history.version = version;
        history.move_id = match &state {
            State::Open(lease) => lease.placement.move_id(),
            State::Waiting(_) | State::Closed(_) => None,
        };
        history
            .replaced
            .retain(|replaced| replaced.any.strong_count() > 0);
        if let State::Open(lease) = &*self.state.swap(Arc::new(state)) {
            history.replaced.push(Replaced {
                version: lease.version(),
                move_id: lease.placement.move_id(),
                any: Arc::downgrade(&lease.placement),
                leaving: lease
                    .leaving
                    .as_ref()
                    .map(Arc::downgrade)
                    .unwrap_or_default(),
            });
        }
        self.changed.send_replace(());
    }

    fn open(&self, version: u64, served: Arc<ServedTopic>, opening: Opening) -> RoutingLease {
        self.served.store(Some(served.clone()));
        let signal = || Signal(self.requests_ended.clone());
        let placement = Arc::new(Placement {
            version,
            served,
            opening,
            _signal: signal(),
        });
        let leaving = placement.move_id().map(|_| Leaving {
            _placement: placement.clone(),
            _signal: signal(),
        });
        RoutingLease {
            placement,
            leaving: leaving.map(Arc::new),
        }
    }

    /// The version of the oldest decision with a request that the present move has to wait for, or else the last one.
    ///
    /// A request that was placed during this move knows whether it has a leaving key. An earlier one does not.
    pub(super) fn drained_before(&self) -> u64 {
        let history = self.history.lock();
        let is_awaited = |replaced: &&Replaced| match replaced.move_id {
            Some(_) if replaced.move_id == history.move_id => replaced.leaving.strong_count() > 0,
            _ => replaced.any.strong_count() > 0,
        };
        let awaited = history.replaced.iter().filter(is_awaited);
        awaited
            .map(|replaced| replaced.version)
            .min()
            .unwrap_or(history.version)
    }

    /// Whether a request has, or could yet get, a lease.
    pub(super) fn has_requests(&self) -> bool {
        let history = self.history.lock();
        matches!(**self.state.load(), State::Open(_))
            || history
                .replaced
                .iter()
                .any(|replaced| replaced.any.strong_count() > 0)
    }

    /// A request has had events of a tenant that is worth reporting.
    pub fn note_tenants(&self, is_flood: bool) {
        let now = system::now();
        let mut tenants = self.tenants.lock();
        let going_on = tenants
            .flood
            .filter(|(_, last)| now < *last + FLOOD_ENDS_AFTER);
        if is_flood {
            tenants.flood = Some((going_on.map_or(now, |(since, _)| since), now));
        }
        if (is_flood && going_on.is_none())
            || tenants
                .noted_at
                .is_none_or(|at| now >= at + REPORT_TENANTS_EVERY)
        {
            tenants.noted_at = Some(now);
            self.requests_ended.notify_one();
        }
    }

    pub fn flooded_since(&self) -> Option<Instant> {
        self.tenants.lock().flood.map(|(since, _)| since)
    }

    /// The topic under the routing in force, if that is known.
    pub fn served(&self) -> Option<Arc<ServedTopic>> {
        self.served.load_full()
    }

    /// For a dry run, which writes nothing and so needs no valid lease.
    pub fn peek(&self) -> Option<RoutingLease> {
        match &**self.state.load() {
            State::Open(lease) => Some(lease.for_staying_keys()),
            State::Waiting(_) | State::Closed(_) => None,
        }
    }

    /// Why a request would not be let in now.
    pub fn error(&self) -> Option<RequestError> {
        self.try_enter(None).err()
    }

    /// With `held_at`, only a decision of a later version will do.
    pub fn try_enter(&self, held_at: Option<u64>) -> Result<RoutingLease, RequestError> {
        match &**self.state.load() {
            State::Waiting(error) | State::Closed(error) => Err(error.clone()),
            State::Open(lease) if !lease.term().is_valid(system::now()) => reject!(
                FleetUnavailable,
                "the replica has no lease, since it cannot write and read the fleet topic; nothing was written"
            ),
            State::Open(lease) if Some(lease.version()) == held_at => reject!(
                Moving,
                "a key of this request waits for consumers to finish its old partition; nothing was written"
            ),
            State::Open(lease) => Ok(lease.clone()),
        }
    }

    /// The same, but it waits unless the gate is closed.
    pub async fn enter(
        &self,
        held_at: Option<u64>,
        deadline: Instant,
    ) -> Result<RoutingLease, RequestError> {
        if let Ok(lease) = self.try_enter(held_at) {
            return Ok(lease);
        }
        let mut changes = self.changed.subscribe();
        loop {
            let error = match self.try_enter(held_at) {
                Ok(lease) => return Ok(lease),
                Err(error) => error,
            };
            let is_closed = matches!(**self.state.load(), State::Closed(_));
            if is_closed
                || timeout_at(deadline.into(), changes.changed())
                    .await
                    .is_err()
            {
                return Err(error);
            }
        }
    }
}
