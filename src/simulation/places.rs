//! Where a key's records may be written under a decision. It is worked out anew here, to check the code that ships.

use crate::{
    model::{DeferredHeader, Queue},
    replicas::moves::core::{CopyTo, Decision, Phase, RoutingRef, Who},
    routing::TenantId,
};

pub struct Places<'a, H> {
    pub decision: &'a Decision,
    pub key: &'a [u8],
    /// The key's partition under a routing.
    pub home: H,
}

impl<H: Fn(&RoutingRef) -> u32> Places<'_, H> {
    /// A partition or a queue's number, or `None` while the key is cut off everywhere.
    pub fn of_record(&self, header: Option<DeferredHeader>) -> Option<u32> {
        match header.filter(|header| header.offset.is_some()) {
            Some(header) => self.of_copy(header.deferral),
            None => self.of_event(),
        }
    }

    fn old(&self) -> u32 {
        (self.home)(&self.decision.routing)
    }

    fn is_cut(&self) -> bool {
        self.decision
            .moving
            .as_ref()
            .is_some_and(|moving| moving.cuts().is_some())
    }

    fn of_event(&self) -> Option<u32> {
        let old = self.old();
        if let Some(moving) = self.decision.held_move() {
            let new = (self.home)(&moving.to);
            return if moving.switched.contains(&old) {
                Some(new)
            } else {
                (!self.is_cut() || new == old).then_some(old)
            };
        }
        // A tenant's queue comes before the one for moves, which is the first.
        for (queue, deferral) in Vec::from_iter(self.decision.deferrals()).into_iter().rev() {
            let is_its = match &deferral.who {
                Who::Moving { to, .. } => (self.home)(to) != old,
                Who::Tenant { id, .. } => *id == TenantId::of(self.key),
            };
            if is_its && self.is_switching(queue) {
                return None;
            }
            if is_its && deferral.phase != Phase::Planned {
                return Some(queue.number());
            }
        }
        Some(old)
    }

    fn is_switching(&self, queue: Queue) -> bool {
        self.is_cut() && self.decision.turn().is_some_and(|turn| turn.queue == queue)
    }

    fn of_copy(&self, id: u64) -> Option<u32> {
        let (_, deferral) = self
            .decision
            .deferrals()
            .find(|(_, deferral)| deferral.id == id)?;
        match (&deferral.who, &deferral.phase) {
            (
                Who::Moving { to, .. },
                Phase::Copying {
                    target: CopyTo::New,
                    ..
                },
            ) => Some((self.home)(to)),
            (Who::Moving { .. }, Phase::Copying { .. }) => Some(self.old()),
            (Who::Moving { .. }, _) => None,
            (Who::Tenant { .. }, _) => {
                let is_moving = self
                    .decision
                    .deferred_move()
                    .is_some_and(|(moving, to, _)| {
                        (self.home)(to) != self.old()
                            && (moving.phase != Phase::Planned
                                || self.is_switching(Queue::FOR_MOVES))
                    });
                (!is_moving).then(|| self.old())
            }
        }
    }
}
