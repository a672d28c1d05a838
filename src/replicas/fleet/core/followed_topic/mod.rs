//! One topic of the file, as this replica follows the fleet's decisions about it.

mod admission;
mod balancing;
mod deferring;
mod first_routing;
mod groups;
mod moving;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

pub use self::deferring::REPORT_TENANTS_EVERY;
use self::{
    balancing::{Balancing, Target},
    deferring::Deferrals,
    first_routing::Note,
    groups::AwaitedGroups,
    moving::Moving,
};
use super::{
    Answer, File, FleetLog, Kind, Question, Record, TopicAction,
    leases::{Claim, Leases},
    questions::Questions,
    record::Wanted,
    stored_routing,
};
use crate::{
    config::{Moves, Policy},
    kafka::TopicState,
    model::Queue,
    producer::core::{LeaseTerm, Now},
    replicas::{
        moves::core::{
            Balance, Decision, Inheritance, Participant, RoutingRef, Situation, Step, Verdict, Who,
            Wish,
        },
        owners::OwnerSettings,
    },
    routing::TenantId,
    topics::{Counts, SliceLoads, TopicEntry},
    write::pipeline::Pipeline,
};

/// A proposal that has not been read back in this time is made again.
const PROPOSE_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// What the driver sees of a topic before each step.
pub struct Observed {
    pub kafka: Arc<TopicState>,
    pub overflow: Option<Arc<TopicState>>,
    /// This replica's counts of the tenants that could be above their rate.
    pub tenants: BTreeMap<TenantId, Counts>,
    /// Its load by slice, once for each period that has ended.
    pub slices: Option<SliceLoads>,
    /// Paused, with no request under way.
    pub is_paused: bool,
    /// The version of the oldest decision under which a request is still undecided that the move has to wait for.
    /// With no such request, it is the version that the gate was last set by.
    pub drained_before: u64,
    /// Whether any request that came through the gate is still under way.
    pub has_requests: bool,
}

/// What a topic may use of its replica while it takes a step.
pub(super) struct Context<'a> {
    pub log: &'a FleetLog,
    pub leases: &'a Leases,
    pub file: &'a File,
    pub replica: &'a str,
    pub fleet_topic: &'a str,
    /// Why the fleet topic cannot be read just now, and why what has been read cannot be trusted.
    pub read_error: Option<&'a str>,
    pub log_error: Option<&'a str>,
    pub may_propose: bool,
    pub now: Now,
}

pub struct FollowedTopic {
    name: String,
    /// As the file has it, with what Kafka and the registry have filled in.
    pub entry: Arc<TopicEntry>,
    pub(super) wanted: Wanted,
    pub(super) claim: Claim,
    /// Set once the file no longer has it. It stays until its last request has ended.
    pub(super) is_removed: bool,
    pub(super) observed: Option<Observed>,
    has_paused: bool,
    term: Option<Arc<LeaseTerm>>,
    /// What the gate was last set by.
    gate: Option<admission::Setting>,
    /// By fingerprint, the routings that the last decision names, or why one cannot be used.
    pipelines: BTreeMap<String, Result<Arc<Pipeline>, String>>,
    note: Note,
    moving: Option<Moving>,
    groups: Option<AwaitedGroups>,
    deferrals: Deferrals,
    balancing: Balancing,
    inheritance: Inheritance,
    questions: Questions,
    /// The version of this replica's last proposal, and when it may be made again.
    proposed: Option<(u64, Instant)>,
    /// What the topic waits for, if it is not settled.
    pub reason: Option<String>,
    pub(super) actions: Vec<TopicAction>,
    /// For the fleet topic. One that is lost is made good by the next.
    pub(super) reports: Vec<Record>,
}

impl FollowedTopic {
    pub(super) fn new(name: &str, entry: Arc<TopicEntry>, claim: Claim) -> Self {
        Self {
            name: name.to_owned(),
            wanted: Wanted::of(name, &entry),
            entry,
            claim,
            is_removed: false,
            observed: None,
            has_paused: false,
            term: None,
            gate: None,
            pipelines: BTreeMap::new(),
            note: Note::NotAsked,
            moving: None,
            groups: None,
            deferrals: Deferrals::default(),
            balancing: Balancing::default(),
            reports: Vec::new(),
            inheritance: Inheritance::default(),
            questions: Questions::default(),
            proposed: None,
            reason: None,
            actions: Vec::new(),
        }
    }

    /// `is_same_producer` is false if the topic has been started anew, so that its producer has inherited nothing.
    pub(super) fn set_entry(
        &mut self,
        entry: Arc<TopicEntry>,
        claim: Claim,
        is_same_producer: bool,
    ) {
        let wanted = Wanted {
            paused: self.wanted.paused && entry.settings.paused,
            ..Wanted::of(&self.name, &entry)
        };
        if !is_same_producer || wanted.delivery != self.wanted.delivery {
            self.inheritance = Inheritance::default();
        }
        self.questions.stop_all(&mut self.actions);
        self.wanted = wanted;
        self.entry = entry;
        self.claim = claim;
        self.is_removed = false;
        self.gate = None;
        self.pipelines.clear();
        self.balancing.replan();
    }

    /// What heartbeats call its entry.
    pub fn entry_name(&self) -> &str {
        if self.entry.is_pattern() {
            &self.entry.name
        } else {
            &self.name
        }
    }

    pub fn wish(&self) -> Wish<'_> {
        self.wanted.wish()
    }

    /// Does all that can be done now. It returns the records of a proposal, or those that one needs first.
    pub(super) fn advance(&mut self, context: &Context) -> Vec<Record> {
        self.renew_term(context);
        let Some(observed) = self.observed.take() else {
            return Vec::new();
        };
        // A request that is being refused holds memory for a moment, which is no end of the pause.
        self.wanted.paused |= observed.is_paused;
        self.has_paused |= observed.is_paused;
        let step = self.follow(context, &observed);
        let proposal = self.propose(step, context, &observed);
        self.observed = Some(observed);
        proposal
    }

    fn follow(&mut self, context: &Context, observed: &Observed) -> Step {
        if let Some(admission) = self.admission_without_log(context, observed) {
            self.questions.stop_all(&mut self.actions);
            self.set_gate(context, admission);
            return Step::Settled;
        }
        let decision = context.log.decision(&self.name);
        self.ask_for_note(decision);
        let Some(decision) = decision.filter(|decision| self.note.allows(decision, context)) else {
            return self.find_first_routing(context, observed);
        };
        self.build_pipelines(decision, context.log);
        self.inheritance.follow(
            decision,
            observed.kafka.id(),
            observed.overflow.as_ref().and_then(|state| state.id()),
        );
        self.follow_move(decision, context, observed);
        self.follow_groups(decision, context, observed);
        self.follow_deferrals(decision, context, observed);
        self.follow_balance(decision, context, observed);
        // Most topics are in this state nearly always, and need no look at the other replicas.
        let is_at_rest = decision.is_at_rest()
            && self.deferrals.floods.is_empty()
            && self.balancing.round.is_none()
            && decision.left_at.is_empty()
            && decision.routing.delivery.is_some()
            && self.wanted.wish().is(&decision.routing)
            && !context.log.was_paused(self.entry_name(), &self.name);
        let mut step = Step::Settled;
        let mut awaits_change = false;
        if !is_at_rest {
            let participants = self.participants(context);
            let situation = self.situation(Some(decision), &participants, context, observed);
            step = situation.next_step(decision);
            awaits_change = situation.awaits_paused_change(decision);
        }
        self.ask_for_cuts(decision, &step);
        self.ask_for_ends(decision, &step, observed);
        let admission = self.admission(decision, awaits_change, &step, context, observed);
        self.set_gate(context, admission);
        self.note_routing(decision, context, observed);
        step
    }

    fn participants<'a>(&'a self, context: &Context<'a>) -> Vec<Participant<'a>> {
        let pattern = context.file.pattern(&self.entry.name);
        context
            .log
            .participants(&self.name, self.wanted.wish(), pattern)
    }

    fn situation<'a>(
        &'a self,
        decision: Option<&Decision>,
        participants: &'a [Participant<'a>],
        context: &Context<'a>,
        observed: &Observed,
    ) -> Situation<'a> {
        static NO_VERDICT: Verdict = Verdict::NONE;
        let kafka = &*observed.kafka;
        let moves = self.entry.settings.moves.as_ref();
        let misfit = |routing: &RoutingRef| self.misfit(self.pipeline(routing)?, kafka);
        let in_force = decision.map(|decision| &decision.routing);
        let next = decision.and_then(|decision| decision.routings().nth(1));
        let topic_id = decision.and_then(|decision| decision.topic_id.as_ref());
        let window = self.window().unwrap_or_default();
        let now_second = context.now.epoch_ms / 1000;
        Situation {
            own: self.wanted.wish(),
            own_key_fingerprint: &self.wanted.key_fingerprint,
            participants,
            was_paused: context.log.was_paused(self.entry_name(), &self.name),
            // A topic that was idle during the pause of its pattern has not run at all.
            has_paused: self.has_paused || self.entry.is_pattern(),
            has_owners: self.entry.settings.needs_owner(),
            partition_count: kafka.partition_count().unwrap_or(u32::MAX),
            is_stuck: kafka.description.is_ok() && in_force.and_then(misfit).is_some(),
            is_recreated: topic_id
                .zip(kafka.id())
                .is_some_and(|(cut, id)| *cut != id.to_string()),
            own_misfit: self.misfit(&self.entry.pipeline, kafka),
            next_misfit: next.and_then(misfit),
            is_compacted: kafka.limits.compacted
                && !moves.is_some_and(|moves| moves.allow_compacted),
            hold: Moves::hold_of(moves),
            elapsed: self
                .moving
                .as_ref()
                .map_or(Duration::ZERO, |moving| moving.elapsed(context.now.instant)),
            groups: self
                .groups
                .as_ref()
                .map_or(&NO_VERDICT, |groups| &groups.judge.verdict),
            deferring: self.deferring(decision, context, observed),
            has_round: self.balancing.round.is_some(),
            cuts: self.moving.as_ref().and_then(|moving| moving.cuts.as_ref()),
            now_second,
            forget_before: now_second - window.max(context.file.forward_lasts).as_secs() as i64 - 2,
        }
    }

    fn window(&self) -> Option<Duration> {
        OwnerSettings::of(&self.entry.settings).map(|settings| settings.window.0)
    }

    /// The partitions whose moved keys' ids this replica has to know.
    fn left_within_window(&self, decision: &Decision, now: Now) -> BTreeMap<u32, i64> {
        match self.window().filter(|_| !decision.left_at.is_empty()) {
            Some(window) => decision.left_since(now.epoch_ms / 1000 - window.as_secs() as i64 - 2),
            None => BTreeMap::new(),
        }
    }

    /// Why Kafka's topic cannot take events by this routing. Only what fits is ever put in force.
    fn misfit(&self, pipeline: &Pipeline, kafka: &TopicState) -> Option<String> {
        let actual = match &kafka.description {
            Ok(description) => description.partitions.len() as u32,
            Err(error) => return Some(error.detail.clone()),
        };
        let needed = pipeline.router.needed_partitions();
        (actual < needed).then(|| {
            format!(
                "the new routing needs {needed} partitions, and Kafka has {actual}; add the others"
            )
        })
    }

    fn pipeline(&self, routing: &RoutingRef) -> Option<&Arc<Pipeline>> {
        self.pipelines.get(&routing.fingerprint)?.as_ref().ok()
    }

    fn build_pipelines(&mut self, decision: &Decision, log: &FleetLog) {
        let is_named = |fingerprint: &String| {
            decision
                .routings()
                .any(|routing| routing.fingerprint == *fingerprint)
        };
        self.pipelines
            .retain(|fingerprint, _| is_named(fingerprint));
        for routing in decision.routings() {
            let fingerprint = &routing.fingerprint;
            if self.pipelines.contains_key(fingerprint) {
                continue;
            }
            let pipeline = if *fingerprint == self.entry.pipeline.fingerprint {
                Ok(self.entry.pipeline.clone())
            } else {
                stored_routing::load(log, &self.name, routing, &self.entry.settings)
            };
            self.pipelines.insert(fingerprint.clone(), pipeline);
        }
    }

    fn ask(&mut self, kind: Kind, question: Option<Question>) -> bool {
        let Some((number, job)) = self.questions.ask(kind, question, &mut self.actions) else {
            return false;
        };
        self.actions.push(TopicAction::Ask { number, job });
        true
    }

    pub(super) fn on_answer(&mut self, number: u64, answer: Answer, now: Instant) {
        let Some(question) = self.questions.find(number) else {
            return;
        };
        match (question, answer) {
            (_, Answer::LastRouting(last)) => self.note.on_answer(last, now),
            (Question::Inherit(question), Answer::Inherit(progress)) => {
                self.inheritance.on_progress(question, progress)
            }
            (Question::Groups(question), Answer::Groups(survey)) => {
                if let Some(groups) = &mut self.groups {
                    groups.on_survey(question, survey, self.entry.settings.moves.as_ref(), now);
                }
            }
            (Question::Copy(question), Answer::Copied(copied)) => {
                self.reports.push(Record::Copied {
                    topic: self.name.clone(),
                    deferral: question.deferral,
                    copied,
                })
            }
            (Question::Tenant { deferral, .. }, Answer::Tenant(name)) => {
                drop(self.deferrals.names.insert(*deferral, name))
            }
            (Question::Ends { .. }, Answer::Cuts(ends)) => self.deferrals.on_ends(ends),
            (_, answer) => {
                if let Some(moving) = &mut self.moving {
                    moving.on_answer(answer);
                }
            }
        }
    }

    fn propose(&mut self, step: Step, context: &Context, observed: &Observed) -> Vec<Record> {
        let current = context.log.decision(&self.name);
        let version = current.map_or(1, |decision| decision.version + 1);
        let now = context.now.instant;
        let is_pending = self
            .proposed
            .is_some_and(|(proposed, again_at)| proposed == version && now < again_at);
        let mut records = Vec::new();
        let decision = match (step, current) {
            (Step::Settled, _) => {
                self.reason = None;
                return records;
            }
            (Step::Wait(reason), _) => {
                self.reason = Some(reason);
                return records;
            }
            (Step::ReadCuts, _) => {
                self.reason = self
                    .moving
                    .as_ref()
                    .and_then(|moving| moving.cut_error.clone());
                return records;
            }
            (Step::ReadEnds, _) => {
                self.reason = self.deferrals.ends_error.clone();
                return records;
            }
            _ if is_pending || !context.may_propose => return records,
            (Step::Propose(decision), _) => *decision,
            _ if let tables @ [_, ..] = &self.missing_tables(context)[..] => {
                return tables.to_vec();
            }
            (step, current) => {
                let target = self.target(current, context);
                let sources = current
                    .map(|current| self.sources(current, &target.entry.pipeline, &observed.kafka))
                    .unwrap_or_default();
                let to = self.store(target, version, context, &mut records);
                match (step, current) {
                    (Step::Begin { is_paused }, Some(current)) => {
                        current.begin(to, sources, is_paused)
                    }
                    (Step::Defer, Some(current)) => current.plan(
                        self.wanted.overflow.as_deref().unwrap_or_default(),
                        Queue::FOR_MOVES,
                        Who::Moving { to, sources },
                    ),
                    _ => Decision::adopt(to, current),
                }
            }
        };
        self.proposed = Some((version, now + PROPOSE_AGAIN_AFTER));
        records.push(Record::Decision {
            topic: self.name.clone(),
            writer: new_writer(context.replica),
            decision: Box::new(decision),
        });
        records
    }

    fn missing_tables(&self, context: &Context) -> Vec<Record> {
        let shared = stored_routing::shared_tables(&self.entry.settings, &context.file.tables);
        shared
            .flat_map(|(_, file)| context.log.tables.missing_parts(file, context.now.instant))
            .collect()
    }

    fn store(
        &self,
        target: Target,
        version: u64,
        context: &Context,
        records: &mut Vec<Record>,
    ) -> RoutingRef {
        let writer = new_writer(context.replica);
        let parts = stored_routing::store(&target.entry.settings, &context.file.tables);
        let routing = RoutingRef {
            fingerprint: target.entry.pipeline.fingerprint.clone(),
            balances: target
                .entry
                .settings
                .routing
                .slices
                .as_ref()
                .map(|_| self.wanted.fingerprint.clone()),
            round: target.round,
            key_fingerprint: self.wanted.key_fingerprint.clone(),
            delivery: self.wanted.delivery.clone(),
            version,
            writer: writer.clone(),
            parts: parts.len() as u32,
        };
        for (part, text) in (0..).zip(parts) {
            records.push(Record::RoutingPart {
                topic: self.name.clone(),
                version,
                writer: writer.clone(),
                part,
                text,
            });
        }
        routing
    }

    /// The first moment at which only the passing of time changes what the topic does.
    pub(super) fn next_wake_up(
        &self,
        decision: Option<&Decision>,
        now: Instant,
    ) -> Option<Instant> {
        let proposal = self.proposed.map(|(_, again_at)| again_at);
        let stage = self
            .moving
            .as_ref()
            .zip(decision)
            .and_then(|(moving, decision)| {
                moving.stage_ends_at(decision, self.entry.settings.moves.as_ref())
            });
        [
            proposal,
            stage,
            self.note.wait_ends_at(),
            self.deferrals.report_due_at,
            self.balancing.wake_up,
        ]
        .into_iter()
        .flatten()
        .filter(|&time| time > now)
        .min()
    }
}

/// Two proposals of one replica for one version need two keys. Compaction would otherwise keep the later, and the
/// parts of two routings could mix.
fn new_writer(replica: &str) -> String {
    format!("{replica}-{:08x}", fastrand::u32(..))
}

impl Wanted {
    pub(super) fn of(name: &str, entry: &TopicEntry) -> Self {
        let moves = entry.settings.moves.as_ref();
        Self {
            fingerprint: entry.pipeline.fingerprint.clone(),
            key_fingerprint: entry.pipeline.key_fingerprint.clone(),
            groups: moves.map(|moves| moves.group_names().map(str::to_owned).collect()),
            paused: false,
            overflow: entry.settings.overflow_topic(name),
            balance: (entry.settings.routing.policy == Policy::Balanced).then_some(
                match entry.settings.routing.dry_run {
                    Some(true) => Balance::DryRun,
                    _ => Balance::Moves,
                },
            ),
            pace: entry
                .settings
                .pace
                .as_ref()
                .map(|pace| format!("{} by {}", pace.rate, pace.by.as_deref().unwrap_or("key"))),
            delivery: Some(crate::replicas::owners::delivery_fingerprint(
                &entry.settings,
            )),
        }
    }
}
