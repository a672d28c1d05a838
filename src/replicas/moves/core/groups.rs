//! What the consumer groups have proved: that they will read a move's new partitions, and have finished its old ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::{Duration, Instant},
};

use crate::{
    config::{Moves, Reset},
    kafka::{GroupKind, GroupProgress, Members},
    text::{counted, matches_pattern},
};

/// A member takes up an assignment at its next poll. This is the default of `max.poll.interval.ms`, after which a
/// member that has not polled loses its partitions, and the time to ask where a partition ends.
const ASSIGNMENT_IS_TAKEN_UP_WITHIN: Duration = Duration::from_secs(300 + 5);

#[derive(Clone, Debug, PartialEq)]
pub struct GroupQuestion {
    /// These are asked about even if no broker lists them.
    pub named: BTreeSet<String>,
    /// Patterns of the groups that do not count, unless they are named.
    pub ignored: Vec<String>,
    pub partitions: BTreeSet<u32>,
    /// Set during a hold, with the version of its decision. The groups are then looked for anew.
    pub cuts: Option<(u64, BTreeMap<u32, i64>)>,
    /// Whether it matters, without cuts, if a group has only markers left before a partition's end.
    pub tells_markers: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Whether Kafka is known to hide no group from this user.
    pub sees_all: bool,
    /// Those that were named, and those with offsets or members on the topic. An error says why one is unknown.
    pub groups: BTreeMap<String, Result<GroupProgress, String>>,
    pub offsets: BTreeMap<u32, Range<i64>>,
    /// For a partition, an offset from which only markers lie before the cut. A group may never commit past those.
    pub only_markers_from: BTreeMap<u32, i64>,
}

/// How far one group is from one partition's cut.
#[derive(Clone, Debug)]
pub struct Unread {
    pub group: String,
    pub partition: u32,
    pub records: u64,
}

#[derive(Debug)]
pub struct Verdict {
    /// Why no key may move yet, however far the groups have read.
    pub obstacle: Option<String>,
    /// Whether that is only for want of commits on partitions that running groups have been assigned.
    pub awaits_only_commits: bool,
    /// What the groups had left at the last look during a hold. It is kept until the next hold has been looked at.
    pub unread: Option<Vec<Unread>>,
    /// The partitions in which a marker would give a running group something to commit.
    pub without_offset: BTreeSet<u32>,
    /// The partitions in which a marker would end the poll of a reader that commits only between polls.
    pub to_wake: BTreeSet<u32>,
}

impl Verdict {
    pub const NONE: Self = Self {
        obstacle: None,
        awaits_only_commits: false,
        unread: None,
        without_offset: BTreeSet::new(),
        to_wake: BTreeSet::new(),
    };

    pub fn has_finished(&self, partition: u32) -> bool {
        let lacks = |unread: &Vec<Unread>| !unread.iter().any(|left| left.partition == partition);
        self.unread.as_ref().is_some_and(lacks)
    }

    pub fn lag(&self) -> Option<u64> {
        Some(self.unread.as_ref()?.iter().map(|left| left.records).sum())
    }

    /// The same as [`Self::last_wait`], where nobody is held.
    pub fn wait_for_cuts(&self) -> String {
        let furthest = self.unread.iter().flatten().max_by_key(|left| left.records);
        furthest.map_or("the consumer groups have not been looked at yet".into(), |left| {
            let records = counted(left.records, "record");
            format!("the moving keys are deferred until the group `{}` has read {records} on partition {}", left.group, left.partition)
        })
    }

    /// Names the group that is furthest behind.
    pub fn last_wait(&self) -> String {
        match self.unread.iter().flatten().max_by_key(|left| left.records) {
            Some(left) => format!(
                "the group `{}` has {} left to read on partition {}; the move goes on once it commits them within a hold",
                left.group,
                counted(left.records, "record"),
                left.partition
            ),
            None => "the last hold ran out".into(),
        }
    }
}

impl Survey {
    pub fn ends(&self) -> BTreeMap<u32, i64> {
        let offsets = self.offsets.iter();
        offsets
            .map(|(&partition, offsets)| (partition, offsets.end))
            .collect()
    }

    /// For each member of each group, the partitions that it reads. Those without a member count as one member's.
    pub fn assignments(&self) -> Vec<(&str, &GroupProgress, Vec<u32>)> {
        let mut assignments = Vec::new();
        for (name, group) in &self.groups {
            let Ok(group) = group else { continue };
            let mut by_member = BTreeMap::<_, Vec<_>>::new();
            for &partition in self.offsets.keys() {
                by_member
                    .entry(group.member_with(partition))
                    .or_default()
                    .push(partition);
            }
            assignments.extend(
                by_member
                    .into_values()
                    .map(|partitions| (name.as_str(), group, partitions)),
            );
        }
        assignments
    }

    /// What each group has left before these offsets. Nothing is listed where it has read all.
    pub fn unread(&self, ends: &BTreeMap<u32, i64>) -> Vec<Unread> {
        let mut unread = Vec::new();
        for (group, progress) in &self.groups {
            let Ok(progress) = progress else { continue };
            for (&partition, &end) in ends {
                let first = self
                    .offsets
                    .get(&partition)
                    .map_or(0, |offsets| offsets.start);
                let next = progress
                    .committed
                    .get(&partition)
                    .map_or(first, |&committed| committed.max(first));
                let last = self
                    .only_markers_from
                    .get(&partition)
                    .copied()
                    .unwrap_or(end);
                if next < last {
                    unread.push(Unread {
                        group: group.clone(),
                        partition,
                        records: (end - next) as u64,
                    });
                }
            }
        }
        unread
    }
}

/// Follows the groups through one move.
pub struct GroupJudge {
    /// The partitions that the move brings keys to.
    targets: BTreeSet<u32>,
    /// A group stays here even if Kafka stops listing it, as it does while the group's coordinator is away.
    pub found: BTreeSet<String>,
    /// Since when each partition has been seen with one member of each group.
    assigned: BTreeMap<(String, u32), (String, Instant)>,
    /// For each group without members, its offsets when it was first seen.
    first_commits: BTreeMap<String, BTreeMap<u32, i64>>,
    pub verdict: Verdict,
}

impl GroupJudge {
    pub fn new(targets: BTreeSet<u32>) -> Self {
        let mut judge = Self {
            targets,
            found: BTreeSet::new(),
            assigned: BTreeMap::new(),
            first_commits: BTreeMap::new(),
            verdict: Verdict::NONE,
        };
        judge.on_new_question();
        judge
    }

    pub fn targets(&self) -> &BTreeSet<u32> {
        &self.targets
    }

    /// Stops waiting for the groups that an edit has since excused.
    pub fn forget(&mut self, ignored: &[String], listed: &BTreeSet<String>) {
        let is_ignored = |name: &str| ignored.iter().any(|pattern| matches_pattern(pattern, name));
        self.found
            .retain(|name| listed.contains(name) || !is_ignored(name));
    }

    /// What was found for an earlier cut proves nothing about this one.
    pub fn on_new_question(&mut self) {
        self.on_failure("the consumer groups have not been looked at yet".into());
    }

    pub fn on_failure(&mut self, cause: String) {
        self.verdict.obstacle = Some(cause);
        self.verdict.awaits_only_commits = false;
    }

    /// `listed` are the groups in any replica's file, and `sources` the partitions that keys have yet to leave.
    pub fn on_survey(
        &mut self,
        survey: &Survey,
        question: &GroupQuestion,
        listed: &BTreeSet<String>,
        sources: &BTreeSet<u32>,
        settings: Option<&Moves>,
        now: Instant,
    ) {
        self.note_members(survey, now);
        self.verdict.obstacle = None;
        self.verdict.without_offset.clear();
        self.verdict.to_wake.clear();
        let running_alone = self.running_without_members(survey);
        // A change during a pause has no `moves` in which to list them, so it waits for those that Kafka shows.
        if !survey.sees_all && settings.is_some_and(|moves| moves.groups.is_none()) {
            self.verdict.obstacle = Some(
                "Kafka may hide groups from the gateway's user; grant it Describe on all groups, or list those that read the topic in `moves.groups`".into(),
            );
        }
        self.verdict.awaits_only_commits = self.verdict.obstacle.is_none();
        for (name, progress) in &survey.groups {
            let obstacle = match progress {
                Err(cause) => Some(format!("the group `{name}` cannot be described: {cause}")),
                Ok(progress) if progress.reads_topic() || listed.contains(name) => {
                    if progress.reads_topic() {
                        self.found.insert(name.clone());
                    }
                    let reset = settings.and_then(|moves| moves.reset_of(name));
                    self.obstacle_in(name, progress, reset, survey, sources, now)
                }
                Ok(_) => None,
            };
            let has_all = |group: &GroupProgress| {
                let mut needed = self.targets.iter().chain(sources);
                needed.all(|&partition| {
                    group.committed.contains_key(&partition)
                        || group.member_with(partition).is_some()
                })
            };
            self.verdict.awaits_only_commits &= obstacle.is_none()
                || progress
                    .as_ref()
                    .is_ok_and(|group| group.kind != GroupKind::Share && has_all(group));
            self.verdict.obstacle = self.verdict.obstacle.take().or(obstacle);
        }
        if let Some((_, cuts)) = &question.cuts {
            let mut unread = survey.unread(cuts);
            let counts = |name: &String| {
                let progress = survey.groups[name].as_ref();
                listed.contains(name) || progress.is_ok_and(GroupProgress::reads_topic)
            };
            unread.retain(|left| sources.contains(&left.partition) && counts(&left.group));
            let asleep = unread
                .iter()
                .filter(|left| running_alone.contains(&left.group));
            self.verdict.to_wake = asleep.map(|left| left.partition).collect();
            self.verdict.unread = Some(unread);
        }
    }

    /// Readers such as Flink, which assign partitions to themselves. Flink sends a checkpoint's commit only when its
    /// poll returns, and on a topic that a hold has made quiet, that takes longer than the hold.
    fn running_without_members(&mut self, survey: &Survey) -> BTreeSet<String> {
        let mut running = BTreeSet::new();
        for (name, progress) in &survey.groups {
            if let Ok(progress) = progress
                && progress.members == Members::None
                && progress.kind == GroupKind::Consumer
            {
                let first = self
                    .first_commits
                    .entry(name.clone())
                    .or_insert_with(|| progress.committed.clone());
                running.extend((*first != progress.committed).then(|| name.clone()));
            }
        }
        running
    }

    fn note_members(&mut self, survey: &Survey, now: Instant) {
        let earlier = std::mem::take(&mut self.assigned);
        for (name, progress) in &survey.groups {
            for &partition in &self.targets {
                let Some(member) = progress
                    .as_ref()
                    .ok()
                    .and_then(|group| group.member_with(partition))
                else {
                    continue;
                };
                let key = (name.clone(), partition);
                let same = earlier.get(&key).filter(|(known, _)| known == member);
                let since = same.map_or(now, |(_, since)| *since);
                self.assigned.insert(key, (member.to_owned(), since));
            }
        }
    }

    fn obstacle_in(
        &mut self,
        name: &str,
        group: &GroupProgress,
        reset: Option<Reset>,
        survey: &Survey,
        sources: &BTreeSet<u32>,
        now: Instant,
    ) -> Option<String> {
        if group.kind == GroupKind::Share {
            return Some(format!(
                "`{name}` is a share group, which keeps no order and commits no offsets; add it to `moves.ignore`"
            ));
        }
        if !group.reads_topic() && group.members != Members::Hidden {
            return Some(format!(
                "the group `{name}` has no offsets and no members on this topic; is its name right? A reader that never commits cannot be waited for"
            ));
        }
        // Kafka Streams has that default, and commits a partition only after its first record.
        let default = if group.kind == GroupKind::Streams {
            Reset::Earliest
        } else {
            Reset::Latest
        };
        if reset.unwrap_or(default) == Reset::Earliest {
            return None;
        }
        let lacks_offset = |partition: &u32| !group.committed.contains_key(partition);
        let has_records = |partition: &u32| {
            survey
                .offsets
                .get(partition)
                .is_some_and(|offsets| !offsets.is_empty())
        };
        let is_taken_up = |partition: &u32| {
            let assigned = self.assigned.get(&(name.to_owned(), *partition));
            assigned.is_some_and(|(_, since)| now >= *since + ASSIGNMENT_IS_TAKEN_UP_WITHIN)
        };
        let mut unproven: Vec<u32> = self.targets.iter().copied().filter(lacks_offset).collect();
        unproven.retain(|partition| !is_taken_up(partition));
        let mut unread: Vec<u32> = sources.iter().copied().filter(lacks_offset).collect();
        unread.retain(has_records);
        for &partition in unproven.iter().chain(&unread) {
            if group.member_with(partition).is_some() || group.members == Members::Hidden {
                self.verdict.without_offset.insert(partition);
            }
        }
        if !unproven.is_empty() {
            return Some(explain_unproven(name, group, &unproven));
        }
        let partition = unread.first()?;
        Some(format!(
            "the group `{name}` has no offset on partition {partition}, which holds records; the move goes on once it commits there, which you can also do with `kafka-consumer-groups --reset-offsets`, or once it is in `moves.ignore`"
        ))
    }
}

/// A group with `auto.offset.reset=latest` skips what is written to a partition before it has taken that up.
fn explain_unproven(name: &str, group: &GroupProgress, partitions: &[u32]) -> String {
    let remedy = format!(
        "if it starts at the earliest offset, list it as `{{name: {name}, reset: earliest}}`"
    );
    let is_assigned = |partition: &u32| group.member_with(*partition).is_some();
    match &group.members {
        Members::Assigned(_) if partitions.iter().all(is_assigned) => format!(
            "the group `{name}` has no offset on partitions {partitions:?} yet; the move goes on once it commits there or has had them for five minutes, or at once {remedy}"
        ),
        Members::Assigned(_) => format!(
            "the group `{name}` does not read partitions {partitions:?} yet; consumers meet new partitions at their next metadata refresh, which by default can take five minutes"
        ),
        Members::Hidden => format!(
            "the group `{name}` has no offset on partitions {partitions:?}, and the gateway's user lacks the Describe right on another of its topics; the move goes on once it commits there, or at once {remedy}"
        ),
        Members::None => format!(
            "the group `{name}` has no members, and no offset on partitions {partitions:?}; start its consumers, add it to `moves.ignore` if it is not in use, or {remedy}"
        ),
    }
}
