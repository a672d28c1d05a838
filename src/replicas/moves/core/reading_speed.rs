//! How long the groups will take to finish the partitions that keys leave, at the speed that they have shown.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{Survey, Unread};
use crate::text::counted;

const REMEMBER_EVERY: Duration = Duration::from_secs(10);
const REMEMBERED: usize = 7;
/// A first commit that is seen sooner may stand for this much work, which is a consumer's default interval.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);

/// The committed offsets, by group and partition.
type Commits = BTreeMap<(String, u32), i64>;

pub struct ReadingSpeed {
    earlier: VecDeque<(Instant, Commits)>,
    /// The group that needs longest, with that time. `None` is for good.
    slowest: Option<(Unread, Option<Duration>)>,
    /// Once a move has run out of `max_delay`, it is not enough that a member reads its other partitions.
    is_strict: bool,
}

impl ReadingSpeed {
    pub fn new(is_strict: bool) -> Self {
        Self {
            earlier: VecDeque::new(),
            slowest: None,
            is_strict,
        }
    }

    /// The groups have to reach `ends` on the `sources`.
    pub fn on_survey(
        &mut self,
        survey: &Survey,
        sources: &BTreeSet<u32>,
        ends: &BTreeMap<u32, i64>,
        now: Instant,
    ) {
        let assignments = survey.assignments();
        let mut commits = Commits::new();
        for (name, group, partitions) in &assignments {
            for &partition in partitions {
                let offset = group
                    .committed
                    .get(&partition)
                    .copied()
                    .unwrap_or(survey.offsets[&partition].start);
                commits.insert((name.to_string(), partition), offset);
            }
        }
        if self
            .earlier
            .back()
            .is_none_or(|(at, _)| now >= *at + REMEMBER_EVERY)
        {
            self.earlier.push_back((now, commits.clone()));
            self.earlier
                .drain(..self.earlier.len().saturating_sub(REMEMBERED));
        }
        let (since, first) = &self.earlier[0];
        let seconds = (now - *since).max(COMMIT_INTERVAL).as_secs_f64();
        let unread = survey.unread(ends);
        self.slowest = None;
        for left in unread
            .iter()
            .filter(|left| sources.contains(&left.partition))
        {
            // A member may stay with one of its partitions for long, so all that it reads counts.
            let mut members = assignments.iter().filter(|_| !self.is_strict);
            let member = members.find(|(name, _, partitions)| {
                *name == left.group && partitions.contains(&left.partition)
            });
            let partitions = member.map_or(
                std::slice::from_ref(&left.partition),
                |(_, _, partitions)| partitions,
            );
            let mut read = 0;
            for &partition in partitions {
                let key = (left.group.clone(), partition);
                read += commits
                    .get(&key)
                    .zip(first.get(&key))
                    .map_or(0, |(now, first)| (now - first).max(0));
            }
            let of_member = unread
                .iter()
                .filter(|other| other.group == left.group && partitions.contains(&other.partition));
            let records: u64 = of_member.map(|other| other.records).sum();
            let time = Duration::try_from_secs_f64(records as f64 * seconds / read as f64).ok();
            let rank = |time: Option<Duration>| time.unwrap_or(Duration::MAX);
            if self
                .slowest
                .as_ref()
                .is_none_or(|(_, longest)| rank(time) > rank(*longest))
            {
                self.slowest = Some((left.clone(), time));
            }
        }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.slowest
            .as_ref()
            .map_or(Some(Duration::ZERO), |(_, time)| *time)
    }

    /// Why keys should not begin to wait for these groups.
    pub fn too_far_behind(&self, max_delay: Duration) -> Option<String> {
        let (
            Unread {
                group,
                partition,
                records,
            },
            time,
        ) = self.slowest.as_ref()?;
        let left = format!(
            "the group `{group}` has {} left to read on partition {partition}",
            counted(*records, "record")
        );
        match time {
            None => Some(format!(
                "{left}, and has not been seen to commit; no key is deferred until it does, or is in `moves.ignore`"
            )),
            Some(time) if *time > max_delay => Some(format!(
                "{left}, and would need about {} s, which is over `overflow.max_delay`; raise that, or add the group to `moves.ignore`",
                time.as_secs()
            )),
            Some(_) => None,
        }
    }
}
