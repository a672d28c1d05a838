//! A copier's place in its queue, and what it knows of the copies beyond that place.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{
    model::{DeferredHeader, Queue},
    replicas::moves::core::{CopyTo, Ends, GroupQuestion},
};

/// A copier reports at least once a second.
const REPORT_LASTS_MS: i64 = 3000;
/// What has arrived within this time can be copied within a hold.
const NEARLY_DONE_MS: i64 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct CopyQuestion {
    pub queue: Queue,
    pub deferral: u64,
    /// Where the deferral's records begin, in this life of the overflow topic.
    pub start: i64,
    pub topic_id: Option<String>,
    /// Until it is decided, the copier only counts what waits.
    pub target: Option<(CopyTo, Ends)>,
    /// The groups whose room sets a tenant's pace.
    pub groups: GroupQuestion,
}

/// A copier's report in the fleet topic. Its offsets stay true for good, so a successor may start from any report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Copied {
    /// Every record of the deferral before this offset, in this life of the overflow topic, is in its partition.
    pub next: i64,
    pub topic_id: Option<String>,
    /// No copy of a later record lies before these.
    pub ends: Ends,
    /// The version of a decision that was in force before the copier last fenced its predecessors.
    pub fenced_under: u64,
    pub error: Option<String>,
    pub waiting: u64,
    /// Epoch milliseconds: when the first of those was accepted, and when this was written.
    pub oldest: Option<i64>,
    pub reported_at: i64,
    pub events_per_second: u64,
    /// The group that keeps a tenant's copier from going faster.
    pub slowest_group: Option<String>,
}

impl Copied {
    pub fn waited_ms(&self, now_ms: i64) -> i64 {
        self.oldest.map_or(0, |oldest| (now_ms - oldest).max(0))
    }

    pub fn is_nearly_done(&self, now_ms: i64) -> bool {
        self.error.is_none()
            && now_ms - self.reported_at < REPORT_LASTS_MS
            && self.waited_ms(self.reported_at) < NEARLY_DONE_MS
    }

    /// A report whose outcome was unknown, or that of a copier which has been replaced, can land behind a later one.
    pub fn is_behind(&self, other: &Self) -> bool {
        self.topic_id == other.topic_id && self.next < other.next
    }
}

pub struct Cursor {
    deferral: u64,
    pub copied: Copied,
    /// The records from `next` on that have been copied, by offset, with the time at which each was accepted. That
    /// tells them from those of an earlier life of the overflow topic.
    ahead: BTreeMap<i64, i64>,
    /// Every copy before these offsets is before `next` or in `ahead`.
    known_to: Ends,
}

impl Cursor {
    pub fn new(question: &CopyQuestion, earlier: Option<Copied>) -> Self {
        let first = || Copied {
            next: question.start,
            topic_id: question.topic_id.clone(),
            ..Copied::default()
        };
        let mut copied = earlier.unwrap_or_else(first);
        if let Some((_, ends)) = question
            .target
            .as_ref()
            .filter(|_| copied.ends.offsets.is_empty())
        {
            copied.ends = ends.clone();
        }
        Self {
            deferral: question.deferral,
            known_to: copied.ends.clone(),
            copied,
            ahead: BTreeMap::new(),
        }
    }

    /// Takes what the queue holds now. Says whether the overflow topic has been made again, which has lost what waited.
    pub fn on_queue(&mut self, topic_id: Option<String>, offsets: &Range<i64>) -> bool {
        let is_new_log = std::mem::replace(&mut self.copied.topic_id, topic_id.clone()) != topic_id;
        // Only what has been copied is ever deleted.
        self.copied.next = if is_new_log {
            offsets.start
        } else {
            self.copied.next.max(offsets.start)
        };
        is_new_log
    }

    /// From where a partition of the topic has to be read for copies that this cursor does not know.
    pub fn unknown_from(&self, topic_id: &Option<String>, partition: u32) -> i64 {
        let known = self.known_to.offsets.get(&partition);
        known
            .filter(|_| self.known_to.topic_id == *topic_id)
            .copied()
            .unwrap_or(0)
    }

    /// Takes the header of a copy that is in its partition.
    pub fn on_copy(&mut self, header: &DeferredHeader) {
        if let Some(offset) = header
            .offset
            .filter(|&offset| header.deferral == self.deferral && offset >= self.copied.next)
        {
            self.ahead.insert(offset, header.accepted_at);
        }
    }

    pub fn has_copied(&self, offset: i64, header: &DeferredHeader) -> bool {
        self.ahead.get(&offset) == Some(&header.accepted_at)
    }

    /// Every copy before `ends` has been shown to [`Self::on_copy`].
    pub fn on_all_known(&mut self, ends: Ends) {
        self.known_to = ends;
    }

    /// The partition has taken this copier's record, so no successor has written to it before that.
    pub fn on_written(&mut self, partition: u32, offset: i64) {
        let known = self.known_to.offsets.entry(partition).or_default();
        *known = (offset + 1).max(*known);
    }

    /// Kafka has answered for every record before `next`.
    pub fn advance_to(&mut self, next: i64) {
        self.copied.next = next.max(self.copied.next);
        self.ahead = self.ahead.split_off(&self.copied.next);
        // A successor would otherwise not find the copies that are ahead, and make them again.
        if self.ahead.is_empty() {
            self.copied.ends.clone_from(&self.known_to);
        }
    }
}
