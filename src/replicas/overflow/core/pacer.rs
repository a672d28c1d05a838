//! How fast a deferred tenant's events are fed back: as fast as the groups have room, and never slower than its rate.
//!
//! Kafka shows only commits. At each, a member that has kept up is given more, and one that has not is given what it
//! has read, so that a short backlog is left. That keeps it busy, and is all that the other tenants wait behind.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::replicas::moves::core::Survey;

/// In seconds of a member's work: the backlog from which it counts as behind, and the one that is aimed for.
const BEHIND: f64 = 0.4;
const AIM: f64 = 1.5;
/// So few records say nothing, since markers count among them.
const NOISE: f64 = 3.0;
/// By how much the pace grows at each further commit of a member that had been behind, and has kept up since.
const GROWTH: [f64; 4] = [1.25, 1.25, 1.5, 2.0];
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
const SHORTEST_CORRECTION: Duration = Duration::from_secs(2);
/// A member that has records left and has not committed for this long, and for three of its intervals, has stopped.
const SILENCE: Duration = Duration::from_secs(15);
/// How many seconds' worth may be copied at once.
const BURST: f64 = 0.25;

/// Sums over a member's partitions, at one moment.
#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    committed: i64,
    end: i64,
    /// The copies to its partitions, and to all.
    copies: u64,
    all_copies: u64,
}

struct Member {
    judged: Sample,
    last: Sample,
    interval: Option<Duration>,
    /// Since when it has had records left without a commit.
    silent_since: Instant,
    /// The pace that it has room for. Of the members that get no copies, none has a say.
    limit: f64,
    gets_copies: bool,
    commits_in_time: usize,
}

pub struct Pacer {
    rate: f64,
    /// By group and assignment.
    members: BTreeMap<(String, Vec<u32>), Member>,
    copies: BTreeMap<u32, u64>,
    /// A group without an offset on a partition is taken to begin there.
    first_ends: BTreeMap<u32, i64>,
    pace: f64,
    pub slowest_group: Option<String>,
    tokens: f64,
    filled_at: Instant,
}

impl Member {
    fn on_sample(&mut self, sample: Sample, rate: f64) {
        let last = std::mem::replace(&mut self.last, sample);
        self.gets_copies |= sample.copies > last.copies;
        if sample.committed != last.committed || (sample.end - sample.committed) as f64 <= NOISE {
            self.silent_since = sample.at;
        }
        let interval = sample.at - self.judged.at;
        if sample.committed == last.committed || interval < SHORTEST_INTERVAL {
            return;
        }
        let judged = std::mem::replace(&mut self.judged, sample);
        let is_first = self.interval.replace(interval).is_none();
        let seconds = interval.as_secs_f64();
        let read = (sample.committed - judged.committed) as f64 / seconds;
        let inflow = (sample.end - judged.end) as f64 / seconds;
        let pace = (sample.all_copies - judged.all_copies) as f64 / seconds;
        // The commit was made after the last look, so at least this much was left.
        let backlog = (last.end - sample.committed) as f64;
        self.gets_copies = sample.copies > judged.copies;
        if backlog <= NOISE.max(BEHIND * read) {
            self.limit = self
                .limit
                .max(pace * GROWTH[self.commits_in_time.min(GROWTH.len() - 1)]);
            self.commits_in_time += 1;
        } else if self.gets_copies {
            let room =
                read - (backlog - AIM * read) / interval.max(SHORTEST_CORRECTION).as_secs_f64();
            // A share and not a difference, so that the copiers of several tenants do not each take all the room.
            let limit = (pace * room / inflow.max(1.0)).max(rate);
            // The first commit also covers what was read before this began to look.
            self.limit = if is_first {
                limit.min(self.limit)
            } else {
                limit
            };
            self.commits_in_time = 0;
        }
    }

    fn limit_at(&self, now: Instant) -> f64 {
        let patience = SILENCE.max(3 * self.interval.unwrap_or_default());
        if now > self.silent_since + patience {
            0.0
        } else {
            self.limit
        }
    }
}

impl Pacer {
    pub fn new(rate: f64, now: Instant) -> Self {
        Self {
            rate,
            members: BTreeMap::new(),
            copies: BTreeMap::new(),
            first_ends: BTreeMap::new(),
            pace: 2.0 * rate,
            slowest_group: None,
            tokens: 0.0,
            filled_at: now,
        }
    }

    pub fn on_survey(&mut self, survey: &Survey, now: Instant) {
        let mut earlier = std::mem::take(&mut self.members);
        let all_copies = self.copies.values().sum();
        for (name, group, partitions) in survey.assignments() {
            let mut sample = Sample {
                at: now,
                committed: 0,
                end: 0,
                copies: 0,
                all_copies,
            };
            for partition in &partitions {
                let end = survey.offsets[partition].end;
                let first_end = self.first_ends.entry(*partition).or_insert(end);
                sample.committed += group.committed.get(partition).unwrap_or(first_end);
                sample.end += end;
                sample.copies += self.copies.get(partition).unwrap_or(&0);
            }
            let key = (name.to_owned(), partitions);
            let mut member = earlier.remove(&key).unwrap_or(Member {
                judged: sample,
                last: sample,
                interval: None,
                silent_since: now,
                limit: if self.pace.is_finite() {
                    self.pace
                } else {
                    2.0 * self.rate
                },
                gets_copies: false,
                commits_in_time: GROWTH.len(),
            });
            member.on_sample(sample, self.rate);
            self.members.insert(key, member);
        }
        let fed = self.members.iter().filter(|(_, member)| member.gets_copies);
        let slowest = fed
            .map(|((group, _), member)| (group, member.limit_at(now)))
            .min_by(|one, other| one.1.total_cmp(&other.1));
        self.slowest_group = slowest.map(|(group, _)| group.clone());
        self.pace = match slowest {
            Some((_, limit)) => limit.max(self.rate),
            None if survey.groups.is_empty() => f64::INFINITY,
            None if self.pace.is_finite() => self.pace,
            None => 2.0 * self.rate,
        };
    }

    /// How many events may be copied now.
    pub fn allowance(&mut self, now: Instant) -> usize {
        if self.pace.is_infinite() {
            return usize::MAX;
        }
        let elapsed = now - std::mem::replace(&mut self.filled_at, now);
        self.tokens =
            (self.tokens + self.pace * elapsed.as_secs_f64()).min(1.0 + self.pace * BURST);
        self.tokens as usize
    }

    pub fn on_copied(&mut self, partition: u32) {
        *self.copies.entry(partition).or_default() += 1;
        self.tokens = (self.tokens - 1.0).max(0.0);
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods)]
mod tests {
    use super::*;
    use crate::kafka::{GroupProgress, Members};

    /// One member that reads `capacity` events a second, 20 a second of other tenants, and a flood of 1,000 a second
    /// for 20 s of which 400 got in. Gives the others' worst delay, and when the flood was processed, in seconds.
    fn flood(capacity: f64, commit_every: u32, phase: u32) -> (f64, f64) {
        let start = Instant::now();
        let mut pacer = Pacer::new(100.0, start);
        let (mut end, mut read, mut committed, mut copied, mut worst) =
            (400.0, 0.0, 0, 400, 0.0_f64);
        for tick in 0..20 * 600 {
            let now = start + Duration::from_millis(50) * tick;
            for _ in 0..pacer
                .allowance(now)
                .min((400 + 50 * tick as usize).min(20_000) - copied)
            {
                pacer.on_copied(0);
                copied += 1;
                end += 1.0;
            }
            end += 1.0;
            read = f64::min(end, read + capacity / 20.0);
            worst = worst.max((end - read) / capacity);
            if (tick + phase).is_multiple_of(commit_every) {
                committed = read as i64;
            }
            if tick % 5 == 0 {
                let group = GroupProgress {
                    committed: [(0, committed)].into(),
                    members: Members::Assigned([(0, "one".into())].into()),
                    ..GroupProgress::default()
                };
                pacer.on_survey(
                    &Survey {
                        groups: [("billing".into(), Ok(group))].into(),
                        offsets: [(0, 0..end as i64)].into(),
                        ..Survey::default()
                    },
                    now,
                );
            }
            if copied == 20_000 {
                return (worst, f64::from(tick) / 20.0 + (end - read) / capacity);
            }
        }
        panic!("the flood is never copied");
    }

    #[test]
    fn a_flood_keeps_a_member_busy_and_the_others_waiting_little() {
        for commit_every in [2, 20, 100] {
            for phase in (0..commit_every).step_by(7) {
                let (worst, done) = flood(200.0, commit_every, phase);
                assert!(
                    worst < 4.0 && done < 120.0,
                    "{commit_every} {phase}: {worst} {done}"
                );
                let (worst, done) = flood(5000.0, commit_every, phase);
                assert!(
                    worst < 1.0 && done < 26.0,
                    "{commit_every} {phase}: {worst} {done}"
                );
            }
        }
    }

    #[test]
    fn a_group_that_has_stopped_leaves_the_tenant_its_rate() {
        let (_, done) = flood(200.0, u32::MAX, 1);
        assert!((150.0..220.0).contains(&done), "{done}");
    }
}
