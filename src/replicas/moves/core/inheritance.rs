//! Which records a replica must have read, so that it knows the ids and positions of keys that have moved.
//!
//! Every replica reads them, since any may come to own a moved key's new partition.

use std::collections::{BTreeMap, BTreeSet};

use super::Decision;
use crate::{kafka::TopicId, model::Queue};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Until {
    Offset(i64),
    /// The end of the log, again and again. That leaves only a moment's records to be read during a hold.
    End,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InheritQuestion {
    pub topic_id: Option<TopicId>,
    /// Whether the offsets are known to be this log's, so that a leader with an earlier end is out of date.
    pub is_same_log: bool,
    /// The same two for the overflow topic.
    pub overflow_id: Option<TopicId>,
    pub is_same_overflow: bool,
    /// A record is wanted if any of these puts its key elsewhere.
    pub placings: Vec<u64>,
    pub partitions: BTreeMap<u32, Until>,
}

#[derive(Debug)]
pub enum Progress {
    Reached {
        partition: u32,
        offset: i64,
    },
    /// The log ends before this offset, which must be one of an earlier life of the topic.
    BeyondEnd {
        partition: u32,
        offset: i64,
    },
    /// A whole round of reading has taken only a moment.
    CaughtUp,
    Failed(String),
}

#[derive(Default)]
pub struct Inheritance {
    topic_id: Option<TopicId>,
    overflow_id: Option<TopicId>,
    /// For a partition and a placing, the offset before which the producer has every record whose key that placing
    /// puts elsewhere. A partition that was read for one says nothing of the keys that the next one moves.
    covered: BTreeMap<(u32, u64), i64>,
    /// The offsets at which keys left an earlier life of the topic, with that life's id. They are not counted as covered,
    /// or the records that the new log comes to have before them would never be read.
    beyond_end: BTreeSet<(u32, i64)>,
    decided_topic_id: Option<String>,
    has_caught_up: bool,
    pub error: Option<String>,
}

impl Inheritance {
    /// Forgets what belongs to another life of the topic, or to routings that are no longer in use.
    pub fn follow(
        &mut self,
        decision: &Decision,
        topic_id: Option<TopicId>,
        overflow_id: Option<TopicId>,
    ) {
        if overflow_id.is_some()
            && std::mem::replace(&mut self.overflow_id, overflow_id) != overflow_id
        {
            self.covered
                .retain(|(number, _), _| Queue::from_number(*number).is_none());
        }
        if topic_id.is_some() && std::mem::replace(&mut self.topic_id, topic_id) != topic_id {
            self.covered.clear();
        }
        if self.decided_topic_id != decision.topic_id {
            self.decided_topic_id.clone_from(&decision.topic_id);
            self.beyond_end.clear();
        }
        self.covered
            .retain(|(_, placing), _| decision.placings().any(|used| used == *placing));
    }

    fn covers(&self, routing: u64, offsets: &BTreeMap<u32, i64>) -> bool {
        let is_covered = |(&partition, end)| self.covered.get(&(partition, routing)) >= Some(end);
        offsets.iter().all(is_covered)
    }

    fn covers_left(&self, routing: u64, left_at: &BTreeMap<u32, i64>) -> bool {
        let mut in_this_log = left_at.clone();
        in_this_log
            .retain(|&partition, &mut offset| !self.beyond_end.contains(&(partition, offset)));
        self.covers(routing, &in_this_log)
    }

    /// Whether all is known of the keys that have moved. `left_at` has the partitions left within the window.
    pub fn can_serve(&self, decision: &Decision, left_at: &BTreeMap<u32, i64>) -> bool {
        let covers_in_force = decision
            .placings()
            .take(1)
            .all(|placing| self.covers_left(placing, left_at));
        let Some(moving) = &decision.moving else {
            return covers_in_force;
        };
        let mut switched = left_at.clone();
        switched.retain(|partition, _| moving.switched.contains(partition));
        covers_in_force && self.covers_left(moving.id(), &switched)
    }

    /// Whether the move may go on to its next stage as far as this replica is concerned.
    pub fn can_confirm(&self, decision: &Decision, left_at: &BTreeMap<u32, i64>) -> bool {
        let Some(moving) = &decision.moving else {
            return true;
        };
        let Some(cuts) = moving.cuts() else {
            return !moving.is_preparing || self.has_caught_up;
        };
        // Offsets of another life of the topic cannot be compared with those that have been read.
        let is_comparable = decision.topic_id.is_none() || self.is_same_log(decision);
        let is_covered = |version| self.covers_left(version, left_at) && self.covers(version, cuts);
        is_comparable && decision.placings().all(is_covered)
    }

    fn is_same_log(&self, decision: &Decision) -> bool {
        decision.topic_id.is_some() && decision.topic_id == self.topic_id.map(|id| id.to_string())
    }

    /// What has to be read now, if anything.
    pub fn question(
        &self,
        decision: &Decision,
        left_at: &BTreeMap<u32, i64>,
    ) -> Option<InheritQuestion> {
        let mut partitions = BTreeMap::new();
        for (&partition, &offset) in left_at {
            partitions.insert(partition, Until::Offset(offset));
        }
        let mut reads_ahead = false;
        if let Some(moving) = &decision.moving {
            reads_ahead = moving.cuts().is_none() && (moving.is_preparing || moving.is_holding());
            for (&partition, &cut) in moving.cuts().into_iter().flatten() {
                partitions.insert(partition, Until::Offset(cut));
            }
            for &partition in moving.pending.iter().filter(|_| reads_ahead) {
                partitions.insert(partition, Until::End);
            }
        }
        let is_done = self.can_serve(decision, left_at) && self.can_confirm(decision, left_at);
        (reads_ahead || !is_done).then(|| InheritQuestion {
            topic_id: self.topic_id,
            is_same_log: self.is_same_log(decision),
            overflow_id: self.overflow_id,
            is_same_overflow: decision.overflow.as_ref().is_some_and(|overflow| {
                overflow.topic_id.is_none()
                    || overflow.topic_id == self.overflow_id.map(|id| id.to_string())
            }),
            placings: decision.placings().collect(),
            partitions,
        })
    }

    /// Where each partition's reading goes on. One that is left out begins at the start of its window.
    pub fn begin(&mut self, question: &InheritQuestion) -> BTreeMap<u32, i64> {
        self.has_caught_up = false;
        self.error = None;
        let mut starts = BTreeMap::new();
        for &partition in question.partitions.keys() {
            let covered = |routing: &u64| self.covered.get(&(partition, *routing));
            if let Some(Some(&offset)) = question.placings.iter().map(covered).min() {
                starts.insert(partition, offset);
            }
        }
        starts
    }

    pub fn on_progress(&mut self, question: &InheritQuestion, progress: Progress) {
        match progress {
            Progress::Reached { partition, offset } => {
                for &routing in &question.placings {
                    let covered = self.covered.entry((partition, routing)).or_insert(offset);
                    *covered = offset.max(*covered);
                }
            }
            Progress::BeyondEnd { partition, offset } => {
                self.beyond_end.insert((partition, offset));
            }
            Progress::CaughtUp => {
                self.has_caught_up = true;
                self.error = None;
            }
            Progress::Failed(cause) => self.error = Some(cause),
        }
    }
}
