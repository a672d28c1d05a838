//! The consumer groups that one topic's move waits for, whether its keys are held or deferred.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{Context, FollowedTopic, Observed};
use crate::{
    config::Moves,
    replicas::{
        fleet::core::{Kind, Question},
        moves::core::{
            Decision, GroupJudge, GroupQuestion, Phase, ReadingSpeed, RoutingRef, Survey, Unread,
        },
    },
};

/// A consumer's default commit interval, with time to poll. Java's commits within it, and so needs no marker.
const PROMPT_COMMITS_EVERY: Duration = Duration::from_secs(6);
const WAKE_READERS_EVERY: Duration = Duration::from_secs(1);

pub(super) struct AwaitedGroups {
    move_id: u64,
    /// The groups in any replica's file, and the partitions that keys have yet to leave.
    listed: BTreeSet<String>,
    pending: BTreeSet<u32>,
    pub judge: GroupJudge,
    /// Only where keys are deferred.
    pub speed: Option<ReadingSpeed>,
}

/// What a decision wants to know of the groups.
struct Wait<'a> {
    to: &'a RoutingRef,
    pending: &'a BTreeSet<u32>,
    /// With a number that tells one cut from another.
    cuts: Option<(u64, &'a BTreeMap<u32, i64>)>,
    is_deferred: bool,
}

impl<'a> Wait<'a> {
    fn of(decision: &'a Decision) -> Option<Self> {
        if let Some(moving) = decision.held_move() {
            let cuts = moving.cuts().map(|cuts| (moving.stage_version, cuts));
            return Some(Self {
                to: &moving.to,
                pending: &moving.pending,
                cuts,
                is_deferred: false,
            });
        }
        let (deferral, to, pending) = decision.deferred_move()?;
        let cuts = match &deferral.phase {
            Phase::Planned => None,
            Phase::Waiting(cuts) => Some((deferral.id, cuts)),
            Phase::Copying { .. } => return None,
        };
        Some(Self {
            to,
            pending,
            cuts,
            is_deferred: true,
        })
    }
}

impl AwaitedGroups {
    pub fn on_survey(
        &mut self,
        question: &GroupQuestion,
        survey: Result<Survey, String>,
        settings: Option<&Moves>,
        now: Instant,
    ) {
        let survey = match survey {
            Ok(survey) => survey,
            Err(cause) => return self.judge.on_failure(cause),
        };
        self.judge.on_survey(
            &survey,
            question,
            &self.listed,
            &self.pending,
            settings,
            now,
        );
        if let Some(speed) = &mut self.speed {
            let ends = question
                .cuts
                .as_ref()
                .map_or_else(|| survey.ends(), |(_, cuts)| cuts.clone());
            speed.on_survey(&survey, &self.pending, &ends, now);
        }
    }
}

impl FollowedTopic {
    pub(super) fn follow_groups(
        &mut self,
        decision: &Decision,
        context: &Context,
        observed: &Observed,
    ) {
        let Some(wait) = Wait::of(decision) else {
            if self.groups.take().is_some() {
                self.ask(Kind::Groups, None);
                self.ask(Kind::PromptCommits, None);
            }
            return;
        };
        let count = observed.kafka.partition_count().unwrap_or(0);
        let known = self
            .groups
            .take()
            .filter(|groups| groups.move_id == wait.to.version);
        let mut groups = known.unwrap_or_else(|| AwaitedGroups {
            move_id: wait.to.version,
            listed: BTreeSet::new(),
            pending: BTreeSet::new(),
            judge: GroupJudge::new(self.targets(decision, wait.to, count)),
            speed: wait
                .is_deferred
                .then(|| ReadingSpeed::new(self.deferrals.was_overdue(wait.to))),
        });
        groups.pending.clone_from(wait.pending);
        let participants = self.participants(context);
        let listed = participants.iter().flat_map(|other| other.groups);
        groups.listed = listed
            .chain(self.wanted.groups.iter().flatten())
            .cloned()
            .collect();
        let ignored = context.file.ignored_groups(&self.name, &self.entry);
        groups.judge.forget(&ignored, &groups.listed);
        let sources = decision
            .held_move()
            .map_or_else(|| (0..count).collect(), |moving| moving.sources());
        let question = GroupQuestion {
            named: &groups.listed | &groups.judge.found,
            ignored,
            partitions: &sources | groups.judge.targets(),
            cuts: wait.cuts.map(|(number, cuts)| (number, cuts.clone())),
            tells_markers: wait.is_deferred,
        };
        if self.ask(Kind::Groups, Some(Question::Groups(question))) {
            groups.judge.on_new_question();
        }
        let verdict = &groups.judge.verdict;
        let (partitions, every) = match wait.cuts {
            Some(_) if !wait.is_deferred => (&verdict.to_wake, WAKE_READERS_EVERY),
            _ => (&verdict.without_offset, PROMPT_COMMITS_EVERY),
        };
        // One replica's markers are enough.
        let prompts = !partitions.is_empty() && self.has_turn(0, context);
        self.ask(
            Kind::PromptCommits,
            prompts.then(|| Question::PromptCommits {
                partitions: partitions.clone(),
                every,
            }),
        );
        self.groups = Some(groups);
    }

    /// Whether the work with this number falls to this replica. Two may both think so for a moment.
    pub(super) fn has_turn(&self, number: usize, context: &Context) -> bool {
        let running = Vec::from_iter(
            context
                .log
                .running(&self.name, self.wanted.overflow.as_deref()),
        );
        !running.is_empty() && running[number % running.len()] == context.replica
    }

    /// What the groups had left before the cuts, at the last look.
    pub fn unread(&self) -> &[Unread] {
        let verdict = self.groups.as_ref().map(|groups| &groups.judge.verdict);
        verdict
            .and_then(|verdict| verdict.unread.as_deref())
            .unwrap_or_default()
    }

    /// How long they will need for that, where keys are deferred and they are reading.
    pub fn time_to_cuts(&self) -> Option<Duration> {
        self.groups.as_ref()?.speed.as_ref()?.time_left()
    }
}
