//! Whether a topic's requests are let in, and under which routing and lease.

use std::{collections::BTreeSet, sync::Arc};

use super::{Context, FollowedTopic, Observed};
use crate::{
    model::{ErrorCode, RequestError},
    producer::core::LeaseTerm,
    replicas::{
        fleet::core::{Admission, Opening, TopicAction},
        moves::core::{Decision, RoutingRef, Step},
    },
    write::pipeline::{NextRouting, Pipeline, Routings},
};

/// Tells whether the gate needs setting again.
pub(super) struct Setting {
    version: u64,
    admission: Admission,
}

pub(super) fn unavailable(cause: &str) -> RequestError {
    RequestError::new(
        ErrorCode::FleetUnavailable,
        format!("{cause}; nothing was written"),
    )
}

impl FollowedTopic {
    /// Requests that were placed in a term that has ended stay without a lease, since keys may have moved meanwhile.
    pub(super) fn renew_term(&mut self, context: &Context) {
        let now = context.now.instant;
        let Some(end) = context.leases.end_of(self.claim) else {
            return;
        };
        match &self.term {
            Some(term) if term.is_valid(now) => term.set_end(end),
            _ if now < end => self.term = Some(Arc::new(LeaseTerm::new(now, end))),
            _ => {}
        }
    }

    /// What holds whatever the topic's decision is, if anything does.
    pub(super) fn admission_without_log(
        &self,
        context: &Context,
        observed: &Observed,
    ) -> Option<Admission> {
        if self.is_removed {
            return Some(Admission::Closed(unavailable(
                "the topic has been removed from the file",
            )));
        }
        if !context.leases.has_caught_up() {
            return Some(
                match (
                    &observed.kafka.description,
                    context.log_error.or(context.read_error),
                ) {
                    (Err(error), _) if error.code == ErrorCode::KafkaUnavailable => {
                        Admission::Closed(error.clone())
                    }
                    (_, cause) => Admission::Waiting(unavailable(
                        cause.unwrap_or("the fleet topic has not been read yet"),
                    )),
                },
            );
        }
        // The replica confirms nothing meanwhile, so a topic without `moves` can go on with the routing that it knows.
        let cause = context.log_error?;
        let is_at_rest = |opening: &Opening| {
            opening.moving.is_none()
                && opening.routings.deferred.is_empty()
                && self.entry.settings.moves.is_none()
        };
        Some(match (&self.gate, &self.term) {
            (
                Some(Setting {
                    admission: Admission::Open(opening),
                    ..
                }),
                Some(term),
            ) if is_at_rest(opening) => Admission::Open(Opening {
                term: term.clone(),
                ..opening.clone()
            }),
            _ => Admission::Closed(unavailable(cause)),
        })
    }

    pub(super) fn admission(
        &self,
        decision: &Decision,
        awaits_change: bool,
        step: &Step,
        context: &Context,
        observed: &Observed,
    ) -> Admission {
        if decision.is_paused() || awaits_change {
            let cause = match step {
                Step::Wait(cause) => cause,
                _ => "it has only just begun",
            };
            let detail = format!(
                "the topic takes no events until its change is in force, and {cause}; nothing was written"
            );
            return Admission::Waiting(RequestError::new(ErrorCode::Moving, detail));
        }
        let may_be_foreign = context.file.is_fleet_implied && self.entry.settings.is_entrance();
        if may_be_foreign && decision.routing.fingerprint != self.wanted.fingerprint {
            return Admission::Closed(unavailable(
                "an entrance of this name makes its keys in another way; if it is another deployment's, give this one a `fleet.topic`, and otherwise set `paused: true` on every replica until the change has settled",
            ));
        }
        let delivery = &decision.routing.delivery;
        if delivery.is_some() && *delivery != self.wanted.delivery {
            return Admission::Closed(unavailable(
                "this replica's file has another `delivery`, `id`, `order_by` or `window` than is in force; change it back, or set `paused: true` on every replica until the change has settled",
            ));
        }
        if let Some(needed) = self
            .needed_overflow(decision)
            .filter(|needed| self.wanted.overflow.as_deref() != Some(needed))
        {
            return Admission::Closed(unavailable(&format!(
                "the topic's deferred events are in `{needed}`, which this replica's file does not name; put `overflow` back until they have been copied"
            )));
        }
        let mut routings = match self.routings(decision) {
            Ok(routings) => routings,
            Err(cause) => return Admission::Closed(unavailable(&cause)),
        };
        self.mark_overdue(&mut routings.deferred, context);
        let left_at = self.left_within_window(decision, context.now);
        if !self.inheritance.can_serve(decision, &left_at) {
            return Admission::Waiting(unavailable(&format!(
                "this replica {}",
                self.inheritance_wait()
            )));
        }
        let Some(term) = self.term.clone() else {
            return Admission::Waiting(unavailable(
                context
                    .read_error
                    .unwrap_or("the replica has no lease on the topic yet"),
            ));
        };
        Admission::Open(Opening {
            routings,
            moving: decision.moving.clone(),
            checks_forwarded: !decision.is_at_rest() || !decision.left_at.is_empty(),
            may_defer: self.may_defer(decision, observed),
            round: decision
                .routing
                .round
                .as_ref()
                .map(|round| round.account.clone()),
            term,
        })
    }

    pub(super) fn inheritance_wait(&self) -> String {
        match &self.inheritance.error {
            Some(cause) => format!("cannot read the ids of moved keys: {cause}"),
            None => "is reading the ids of moved keys".into(),
        }
    }

    pub(super) fn routings(&self, decision: &Decision) -> Result<Routings, String> {
        let pipeline = |routing: &RoutingRef| -> Result<Arc<Pipeline>, String> {
            self.pipelines[&routing.fingerprint].clone()
        };
        let mut routings = Routings {
            in_force: pipeline(&decision.routing)?,
            next: None,
            deferred: Self::deferred(decision),
        };
        if let Some(moving) = decision.held_move() {
            routings.next = Some(NextRouting {
                pipeline: pipeline(&moving.to)?,
                switched: moving.switched.clone(),
            });
        }
        if let Some((_, to, _)) = decision.deferred_move()
            && routings
                .deferred
                .iter()
                .any(|deferred| deferred.tenant.is_none())
        {
            routings.next = Some(NextRouting {
                pipeline: pipeline(to)?,
                switched: BTreeSet::new(),
            });
        }
        Ok(routings)
    }

    pub(super) fn set_gate(&mut self, context: &Context, admission: Admission) {
        let version = context
            .log
            .decision(&self.name)
            .map_or(0, |decision| decision.version);
        let is_unchanged = |set: &Setting| match (&set.admission, &admission) {
            _ if set.version != version => false,
            (Admission::Open(old), Admission::Open(new)) => {
                Arc::ptr_eq(&old.term, &new.term)
                    && old.may_defer == new.may_defer
                    && old.routings.deferred == new.routings.deferred
            }
            (Admission::Waiting(old), Admission::Waiting(new))
            | (Admission::Closed(old), Admission::Closed(new)) => old == new,
            _ => false,
        };
        if !self.gate.as_ref().is_some_and(is_unchanged) {
            self.actions.push(TopicAction::SetGate {
                version,
                admission: admission.clone(),
            });
            self.gate = Some(Setting { version, admission });
        }
    }
}
