//! A replica's part in one topic's deferrals: it reports its tenants, and copies the queues that fall to it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Context, FollowedTopic, Observed};
use crate::{
    model::Queue,
    replicas::{
        fleet::core::{File, FleetLog, Kind, Question, Record, TopicAction},
        moves::core::{
            CopyTo, Cuts, Decision, Deferral, Deferring, Ends, GroupQuestion, Phase, RoutingRef,
            Step, Who, why_replicas_cannot_defer,
        },
        overflow::core::{CopyQuestion, misfit},
    },
    routing::TenantId,
    topics::Counts,
    write::pipeline::{Deferred, QueueState},
};

/// While a tenant that is not deferred is over its rate. Otherwise a report a second is enough.
pub const REPORT_TENANTS_EVERY: Duration = Duration::from_millis(250);
/// A tenant stays deferred until it has kept to its rate for this many seconds, so that it does not come and go.
const CALM_SECONDS: i64 = 5;

#[derive(Default)]
pub(super) struct Deferrals {
    /// This replica's last report of its tenants, and when it was made.
    reported: Option<(BTreeMap<TenantId, Counts>, Instant)>,
    pub report_due_at: Option<Instant>,
    pub floods: Vec<TenantId>,
    recent_floods: Vec<TenantId>,
    /// The deferred tenants' names, by the id of their deferral.
    pub names: BTreeMap<u64, String>,
    ends: Option<Ends>,
    pub ends_error: Option<String>,
    /// The fingerprint of a routing whose move was called off though the file still had it.
    overdue: Option<String>,
}

impl Deferrals {
    pub fn on_ends(&mut self, ends: Result<Cuts, String>) {
        match ends {
            Ok(ends) => {
                self.ends = Some(Ends {
                    topic_id: ends.topic_id,
                    offsets: ends.offsets,
                })
            }
            Err(cause) => self.ends_error = Some(cause),
        }
    }

    pub fn was_overdue(&self, routing: &RoutingRef) -> bool {
        self.overdue.as_ref() == Some(&routing.fingerprint)
    }
}

impl FollowedTopic {
    pub(super) fn follow_deferrals(
        &mut self,
        decision: &Decision,
        context: &Context,
        observed: &Observed,
    ) {
        self.follow_tenants(decision, context, observed);
        if self.wanted.overflow.is_none() {
            return;
        }
        if let Some((deferral, to, _)) = decision.deferred_move()
            && matches!(
                deferral.phase,
                Phase::Copying {
                    target: CopyTo::Old,
                    ..
                }
            )
        {
            self.deferrals.overdue = self.wish().wants(to).then(|| to.fingerprint.clone());
        }
        let is_own_topic = decision.overflow.as_ref().map(|overflow| &overflow.topic)
            == self.wanted.overflow.as_ref();
        let in_use = |queue| {
            decision
                .deferral(queue)
                .filter(|deferral| is_own_topic && deferral.phase != Phase::Planned)
        };
        for kind in self.questions.kinds() {
            if matches!(kind, Kind::Copy(queue) | Kind::Tenant(queue) if in_use(queue).is_none()) {
                self.ask(kind, None);
            }
        }
        self.deferrals
            .names
            .retain(|id, _| decision.deferrals().any(|(_, deferral)| deferral.id == *id));
        for (queue, deferral) in decision
            .deferrals()
            .filter(|(queue, _)| in_use(*queue).is_some())
        {
            self.ask_to_copy(decision, queue, deferral, context, observed);
            if let Who::Tenant { parts, .. } = &deferral.who {
                let question = Question::Tenant {
                    queue,
                    deferral: deferral.id,
                    start: deferral.start,
                    parts: parts.clone(),
                };
                self.ask(Kind::Tenant(queue), Some(question));
            }
        }
        let deletes =
            !decision.spent.is_empty() && (self.entry.is_pattern() || self.has_turn(0, context));
        self.ask(
            Kind::DeleteSpent,
            deletes.then(|| Question::DeleteSpent(decision.spent.clone())),
        );
    }

    fn ask_to_copy(
        &mut self,
        decision: &Decision,
        queue: Queue,
        deferral: &Deferral,
        context: &Context,
        observed: &Observed,
    ) {
        let question = self
            .has_turn(queue.partition() as usize, context)
            .then(|| CopyQuestion {
                queue,
                deferral: deferral.id,
                start: deferral.start,
                topic_id: decision
                    .overflow
                    .as_ref()
                    .and_then(|overflow| overflow.topic_id.clone()),
                target: match &deferral.phase {
                    Phase::Copying { target, ends } => Some((*target, ends.clone())),
                    Phase::Planned | Phase::Waiting(_) => None,
                },
                groups: GroupQuestion {
                    named: self.wanted.groups.iter().flatten().cloned().collect(),
                    ignored: context.file.ignored_groups(&self.name, &self.entry),
                    partitions: (0..observed.kafka.partition_count().unwrap_or(0)).collect(),
                    cuts: None,
                    tells_markers: false,
                },
            });
        if let Some((number, mut job)) = self.questions.ask(
            Kind::Copy(queue),
            question.map(Question::Copy),
            &mut self.actions,
        ) {
            job.copied = context.log.copied(&self.name, deferral.id).cloned();
            self.actions.push(TopicAction::Ask { number, job });
        }
    }

    /// Only what is in the fleet topic counts, so that all replicas find the same floods.
    fn follow_tenants(&mut self, decision: &Decision, context: &Context, observed: &Observed) {
        let state = &mut self.deferrals;
        state.floods.clear();
        state.recent_floods.clear();
        state.report_due_at = None;
        let Some(pace) = &self.entry.settings.pace else {
            return;
        };
        let rate = f64::from(pace.rate.get());
        let second = context.now.epoch_ms / 1000;
        let mut tenants = Vec::from_iter(context.log.tenants(&self.name));
        tenants.retain(|(_, counts)| counts.was_over(rate, second, CALM_SECONDS));
        let excess = |counts: &Counts| counts.excess(rate, second, CALM_SECONDS);
        tenants.sort_by(|one, other| excess(&other.1).total_cmp(&excess(&one.1)));
        for (id, counts) in &tenants {
            state.recent_floods.push(*id);
            state
                .floods
                .extend(counts.is_flood(rate, second).then_some(*id));
        }
        if observed.tenants.is_empty()
            || state
                .reported
                .as_ref()
                .is_some_and(|(last, _)| *last == observed.tenants)
        {
            return;
        }
        let is_deferred = |tenant: &TenantId| {
            decision.deferrals().any(
                |(_, deferral)| matches!(&deferral.who, Who::Tenant { id, .. } if id == tenant),
            )
        };
        let is_new = |tenant: &TenantId| {
            state
                .reported
                .as_ref()
                .is_none_or(|(last, _)| !last.contains_key(tenant))
        };
        let is_urgent = !state.recent_floods.iter().all(is_deferred)
            || observed.tenants.keys().any(is_new)
            || observed
                .tenants
                .iter()
                .any(|(id, counts)| counts.was_over(rate / 2.0, second, 2) && !is_deferred(id));
        let pause = if is_urgent {
            REPORT_TENANTS_EVERY
        } else {
            4 * REPORT_TENANTS_EVERY
        };
        state.report_due_at = state.reported.as_ref().map(|(_, at)| *at + pause);
        if state.report_due_at <= Some(context.now.instant) {
            state.reported = Some((observed.tenants.clone(), context.now.instant));
            self.reports.push(Record::Tenants {
                replica: context.replica.to_owned(),
                topic: self.name.clone(),
                counts: observed.tenants.clone(),
            });
        }
    }

    /// Why Kafka's overflow topic cannot be used.
    fn overflow_misfit(&self, observed: &Observed) -> Option<String> {
        misfit(
            self.wanted.overflow.as_ref()?,
            observed.overflow.as_ref()?,
            &observed.kafka,
        )
    }

    pub(super) fn deferring<'a>(
        &'a self,
        decision: Option<&Decision>,
        context: &Context<'a>,
        observed: &Observed,
    ) -> Deferring<'a> {
        let log = context.log;
        let copied = |(queue, deferral): (Queue, &Deferral)| {
            Some((queue, log.copied(&self.name, deferral.id)?))
        };
        let speed = self
            .groups
            .as_ref()
            .and_then(|groups| groups.speed.as_ref());
        Deferring {
            topic: self.wanted.overflow.as_deref(),
            topic_id: observed
                .overflow
                .as_ref()
                .and_then(|state| state.id())
                .map(|id| id.to_string()),
            queue_count: queue_count(observed),
            misfit: self.overflow_misfit(observed),
            max_delay: self.entry.settings.max_delay(),
            tenant_parts: self.entry.pipeline.tenant_parts.as_ref(),
            floods: self.deferrals.floods.clone(),
            recent_floods: self.deferrals.recent_floods.clone(),
            copied: decision
                .into_iter()
                .flat_map(Decision::deferrals)
                .filter_map(copied)
                .collect(),
            too_far_behind: speed
                .and_then(|speed| speed.too_far_behind(self.entry.settings.max_delay())),
            ends: self.deferrals.ends.as_ref(),
            now_ms: context.now.epoch_ms,
        }
    }

    /// Whether one more tenant that floods would be deferred.
    pub(super) fn may_defer(&self, decision: &Decision, observed: &Observed) -> bool {
        self.wanted.pace.is_some()
            && decision.held_move().is_none()
            && self.why_no_queue(decision, observed).is_none()
    }

    pub fn why_nobody_is_deferred(
        &self,
        decision: &Decision,
        observed: &Observed,
        log: &FleetLog,
        file: &File,
    ) -> Option<String> {
        let participants =
            log.participants(&self.name, self.wish(), file.pattern(&self.entry.name));
        why_replicas_cannot_defer(&participants, self.wanted.overflow.as_deref())
            .or_else(|| self.why_no_queue(decision, observed))
    }

    fn why_no_queue(&self, decision: &Decision, observed: &Observed) -> Option<String> {
        let count = queue_count(observed);
        let is_full = self.wanted.pace.is_some() && decision.free_queue(count).is_none();
        self.overflow_misfit(observed).or_else(|| {
            is_full.then(|| "every queue has a tenant; add partitions to the overflow topic".into())
        })
    }

    /// The ends are of use only while the step needs them, since the copier has to read on from there.
    pub(super) fn ask_for_ends(&mut self, decision: &Decision, step: &Step, observed: &Observed) {
        let is_waiting = |decision: &Decision| {
            decision
                .deferred_move()
                .is_some_and(|(deferral, ..)| matches!(deferral.phase, Phase::Waiting(_)))
        };
        let is_due = match step {
            Step::ReadEnds => true,
            Step::Propose(next) => is_waiting(decision) && !is_waiting(next),
            _ => false,
        };
        let question = is_due.then(|| Question::Ends {
            version: decision.version,
            partitions: (0..observed.kafka.partition_count().unwrap_or(0)).collect(),
        });
        if self.ask(Kind::Ends, question) || !is_due {
            self.deferrals.ends = None;
            self.deferrals.ends_error = None;
        }
    }

    /// The deferrals as placing needs them, with none overdue.
    pub(super) fn deferred(decision: &Decision) -> Vec<Deferred> {
        let as_deferred = |(queue, deferral): (Queue, &Deferral)| Deferred {
            id: deferral.id,
            queue,
            tenant: match &deferral.who {
                Who::Tenant { parts, id } => Some((parts.clone(), *id)),
                Who::Moving { .. } => None,
            },
            state: match decision.turn().filter(|turn| turn.queue == queue) {
                Some(turn) if turn.is_leaving => QueueState::Leaving,
                Some(_) => QueueState::Entering,
                None => QueueState::InUse,
            },
            is_overdue: false,
        };
        decision.queues_in_use().map(as_deferred).collect()
    }

    /// A move is called off instead, so none of its callers is refused.
    pub(super) fn mark_overdue(&self, deferred: &mut [Deferred], context: &Context) {
        for deferred in deferred
            .iter_mut()
            .filter(|deferred| deferred.tenant.is_some())
        {
            let waited = context
                .log
                .copied(&self.name, deferred.id)
                .map_or(0, |copied| copied.waited_ms(context.now.epoch_ms));
            deferred.is_overdue = waited > self.entry.settings.max_delay().as_millis() as i64;
        }
    }

    /// The overflow topic that a replica cannot do without: events wait in it, or it has ids that are in the window.
    pub fn needed_overflow<'a>(&self, decision: &'a Decision) -> Option<&'a str> {
        let overflow = decision.overflow.as_ref()?;
        let has_ids = self.entry.settings.needs_owner()
            && decision
                .left_at
                .keys()
                .any(|&number| Queue::from_number(number).is_some());
        (has_ids || decision.queues_in_use().next().is_some()).then_some(&overflow.topic)
    }

    pub fn tenant_name(&self, deferral: u64) -> Option<&str> {
        self.deferrals.names.get(&deferral).map(String::as_str)
    }

    pub fn observed(&self) -> Option<&Observed> {
        self.observed.as_ref()
    }
}

fn queue_count(observed: &Observed) -> u32 {
    observed
        .overflow
        .as_ref()
        .and_then(|state| state.partition_count())
        .unwrap_or(0)
}
