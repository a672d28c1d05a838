//! Where a topic's requests learn the routing in force.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout_at};

use super::core::{Lease, Move};
use crate::{
    model::{ErrorCode, RequestError},
    topics::ServedTopic,
    write::pipeline::Pipeline,
};

/// One decision, ready to route by. A request keeps it until Kafka has decided all its events, and that is how the
/// replica knows when it may confirm a later one.
pub struct Placement {
    pub version: u64,
    /// The topic under the routing in force.
    pub served: Arc<ServedTopic>,
    pub moving: Option<(Move, Arc<Pipeline>)>,
    pub needs_lease: bool,
}

pub(super) enum GateState {
    Open(Arc<Placement>),
    /// Requests wait, for this reason.
    Waiting(String),
    Closed(String),
}

pub struct Gate {
    state: ArcSwap<GateState>,
    /// The placements that have been replaced, while a request may still have one.
    earlier: Mutex<Vec<(u64, Weak<Placement>)>>,
    lease: Arc<Mutex<Lease>>,
    /// Signals a new state of any gate, and a new lease.
    changed: watch::Sender<()>,
}

/// A request's leave to route.
pub struct RoutingLease {
    pub placement: Arc<Placement>,
    lease: Option<(Arc<Mutex<Lease>>, u64)>,
}

impl RoutingLease {
    /// For whoever must keep the placement alive, without knowing what it is.
    pub fn placement(&self) -> Arc<dyn Send + Sync> {
        self.placement.clone()
    }

    /// If the lease was broken, a move may have gone on without this request's events.
    pub fn is_valid(&self) -> bool {
        self.lease
            .as_ref()
            .is_none_or(|(lease, term)| lease.lock().term_at(Instant::now()) == Some(*term))
    }
}

fn unavailable(cause: &str) -> RequestError {
    RequestError::new(
        ErrorCode::FleetUnavailable,
        format!("{cause}; nothing was written"),
    )
}

impl Gate {
    pub(super) fn new(lease: Arc<Mutex<Lease>>, changed: watch::Sender<()>) -> Arc<Self> {
        Arc::new(Self {
            state: ArcSwap::from_pointee(GateState::Waiting(
                "the fleet topic has not been read yet".into(),
            )),
            earlier: Mutex::default(),
            lease,
            changed,
        })
    }

    pub(super) fn set(&self, state: GateState) {
        let mut earlier = self.earlier.lock();
        earlier.retain(|(_, placement)| placement.strong_count() > 0);
        if let GateState::Open(replaced) = &*self.state.swap(Arc::new(state)) {
            earlier.push((replaced.version, Arc::downgrade(replaced)));
        }
        self.changed.send_replace(());
    }

    /// The version of the oldest replaced placement that a request still has.
    pub(super) fn oldest_in_use(&self) -> Option<u64> {
        let earlier = self.earlier.lock();
        let in_use = earlier
            .iter()
            .filter(|(_, placement)| placement.strong_count() > 0);
        in_use.map(|(version, _)| *version).min()
    }

    /// The topic under the routing in force, if that is known.
    pub fn served(&self) -> Option<Arc<ServedTopic>> {
        match &**self.state.load() {
            GateState::Open(placement) => Some(placement.served.clone()),
            _ => None,
        }
    }

    pub fn is_moving(&self) -> bool {
        matches!(&**self.state.load(), GateState::Open(placement) if placement.moving.is_some())
    }

    /// Why a request would not be let in now.
    pub fn error(&self) -> Option<RequestError> {
        self.try_enter().err()
    }

    fn try_enter(&self) -> Result<RoutingLease, RequestError> {
        // The lease comes first. A placement that was loaded before it could be older than the lease vouches for.
        let term = self.lease.lock().term_at(Instant::now());
        let placement = match &**self.state.load() {
            GateState::Open(placement) => placement.clone(),
            GateState::Waiting(cause) | GateState::Closed(cause) => return Err(unavailable(cause)),
        };
        let lease = match term {
            _ if !placement.needs_lease => None,
            Some(term) => Some((self.lease.clone(), term)),
            None => {
                return Err(unavailable(
                    "the replica has no lease, since it cannot write and read the fleet topic",
                ));
            }
        };
        Ok(RoutingLease { placement, lease })
    }

    /// Waits until the routing is known, and `is_held` no longer says that the request must stay back.
    pub async fn enter(
        &self,
        deadline: Instant,
        is_held: impl Fn(&Placement) -> bool,
    ) -> Result<RoutingLease, RequestError> {
        let attempt = || match self.try_enter()? {
            ticket if is_held(&ticket.placement) => Err(RequestError::new(
                ErrorCode::Moving,
                "a key of this request waits for consumers to finish its old partition; nothing was written",
            )),
            ticket => Ok(ticket),
        };
        if let Ok(ticket) = attempt() {
            return Ok(ticket);
        }
        let mut changes = self.changed.subscribe();
        loop {
            let error = match attempt() {
                Ok(ticket) => return Ok(ticket),
                Err(error) => error,
            };
            let is_closed = matches!(**self.state.load(), GateState::Closed(_));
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
