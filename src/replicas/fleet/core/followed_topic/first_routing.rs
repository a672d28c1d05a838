//! Which routing a topic gets when the fleet topic has none for it, or one that is out of date.

use std::time::{Duration, Instant};

use super::{Context, FollowedTopic, Observed, admission::unavailable};
use crate::{
    model::{ErrorCode, RequestError},
    replicas::{
        fleet::core::{Admission, Kind, LastRouting, Question},
        moves::core::{Decision, Step},
    },
};

/// By then, any replica that is running has restored a fleet topic that was deleted.
const WAIT_FOR_RESTORATION: Duration = Duration::from_secs(8);

/// What Kafka says, outside the fleet topic, of how the topic was last served.
pub(super) enum Note {
    NotAsked,
    /// With the version of the decision at that time. A later decision has taken the note into account.
    Asked(u64),
    Found {
        last: LastRouting,
        version: u64,
        at: Instant,
    },
    /// There is none, or it no longer matters.
    None,
}

impl Note {
    pub fn on_answer(&mut self, last: Option<LastRouting>, at: Instant) {
        if let Self::Asked(version) = *self {
            *self = last.map_or(Self::None, |last| Self::Found { last, version, at });
        }
    }

    /// Whether the decision still says where keys are. It does not if others have served the topic differently since.
    pub fn allows(&self, decision: &Decision, context: &Context) -> bool {
        match self {
            Self::NotAsked | Self::None => true,
            Self::Asked(version) => *version != decision.version,
            Self::Found { last, version, .. } => {
                *version != decision.version
                    || last.fleet_topic.as_deref() == Some(context.fleet_topic)
                    || last.fingerprint == decision.routing.fingerprint
            }
        }
    }

    pub fn wait_ends_at(&self) -> Option<Instant> {
        match self {
            Self::Found { at, .. } => Some(*at + WAIT_FOR_RESTORATION),
            _ => None,
        }
    }
}

impl FollowedTopic {
    /// A replica whose file agrees with the fleet topic does not ask, so that its start waits for nothing more.
    pub(super) fn ask_for_note(&mut self, decision: Option<&Decision>) {
        if matches!(self.note, Note::NotAsked) {
            let is_in_force = decision
                .is_some_and(|decision| decision.routing.fingerprint == self.wanted.fingerprint);
            self.note = if is_in_force || self.entry.settings.is_entrance() {
                Note::None
            } else {
                Note::Asked(decision.map_or(0, |decision| decision.version))
            };
        }
        let is_awaited = matches!(self.note, Note::Asked(_));
        self.ask(
            Kind::LastRouting,
            is_awaited.then_some(Question::LastRouting),
        );
    }

    pub(super) fn find_first_routing(&mut self, context: &Context, observed: &Observed) -> Step {
        let (step, admission) = match self.first_step(context, observed) {
            Ok(step) => {
                let cause = context
                    .read_error
                    .unwrap_or("the fleet topic has no routing for this topic yet");
                (step, Admission::Waiting(unavailable(cause)))
            }
            Err(error) => (Step::Wait(error.detail.clone()), Admission::Closed(error)),
        };
        self.set_gate(context, admission);
        step
    }

    /// An error is one that waiting a moment will not mend.
    fn first_step(&self, context: &Context, observed: &Observed) -> Result<Step, RequestError> {
        let description = observed
            .kafka
            .description
            .as_ref()
            .map_err(RequestError::clone)?;
        let actual = description.partitions.len() as u32;
        let needed = self.entry.pipeline.router.needed_partitions();
        if actual < needed {
            let detail = format!(
                "the topic `{}` is unavailable: it has {actual} partitions, and the routing needs partition {}",
                self.name,
                needed - 1
            );
            return Err(RequestError::new(ErrorCode::TopicUnavailable, detail));
        }
        let (last, at) = match &self.note {
            Note::NotAsked | Note::Asked(_) => {
                return Ok(Step::Wait(
                    "Kafka has not said how the topic was last served".into(),
                ));
            }
            Note::None => return Ok(Step::Adopt),
            Note::Found { last, at, .. } => (last, *at),
        };
        let was_lost = last.fleet_topic.as_deref() == Some(context.fleet_topic);
        if was_lost && context.now.instant < at + WAIT_FOR_RESTORATION {
            return Ok(Step::Wait("the fleet topic has lost this topic's routing, which a running replica may restore".into()));
        }
        let participants = self.participants(context);
        let situation = self.situation(None, &participants, context, observed);
        if last.fingerprint == self.wanted.fingerprint || situation.all_are_paused_and_agree() {
            return Ok(Step::Adopt);
        }
        Err(unavailable(&format!(
            "the topic was last served with the fingerprint {}, which the fleet topic lacks, and the file has {}; go back to the earlier file, or set `paused: true` on every replica once consumers have caught up",
            last.fingerprint, self.wanted.fingerprint
        )))
    }

    pub(super) fn note_routing(
        &mut self,
        decision: &Decision,
        context: &Context,
        observed: &Observed,
    ) {
        let mut fingerprint = decision.routing.fingerprint.clone();
        if let Some(moving) = decision.held_move().filter(|moving| moving.attempt > 0) {
            fingerprint = format!("{fingerprint}>{}", moving.to.fingerprint);
        }
        // No file has this fingerprint, so nothing is written past events that wait if the fleet topic is lost.
        if decision.is_deferring() {
            fingerprint.push_str(">overflow");
        }
        let last = LastRouting {
            fleet_topic: Some(context.fleet_topic.to_owned()),
            fingerprint,
        };
        let is_in_kafka = observed.kafka.description.is_ok() && !self.entry.settings.is_entrance();
        self.ask(
            Kind::NoteRouting,
            is_in_kafka.then(|| Question::NoteRouting(last, observed.kafka.id())),
        );
    }
}
