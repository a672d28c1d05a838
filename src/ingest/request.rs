//! An admitted request: where each of its events stands, and the answer that it ends in.

use std::{sync::Arc, time::Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::{Permit, Topic};
use crate::model::{ErrorCode, Events, Outcome};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Queued,
    /// With a producer, so that it may be in the log.
    Handed,
    Decided(Outcome),
}

pub struct Request {
    pub batch: Events,
    /// Indexes of the events, grouped by lane and in the order sent within each.
    pub by_lane: Vec<u32>,
    pub admitted: Instant,
    pub deadline: Instant,
    pub permit: Permit,
    topic: Arc<Topic>,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    stages: Vec<Stage>,
    undecided: usize,
    /// Taken when the answer is given.
    answer: Option<oneshot::Sender<Vec<Outcome>>>,
}

/// A locked request. When the lock ends, the answer goes out if everything is decided.
pub struct Progress<'a> {
    request: &'a Request,
    ledger: MutexGuard<'a, Ledger>,
    now: Instant,
}

impl Request {
    pub fn new(
        topic: Arc<Topic>,
        batch: Events,
        permit: Permit,
        times: std::ops::Range<Instant>,
    ) -> (Self, oneshot::Receiver<Vec<Outcome>>) {
        let count = batch.list.len();
        let mut by_lane: Vec<u32> = (0..count as u32).collect();
        if count > 1 {
            // Sorting plain integers that end in the index is stable, and faster than sorting by a key.
            let lane = |index: &u32| {
                (batch.list[*index as usize].target as u64) << 24
                    | u64::from(batch.list[*index as usize].partition)
            };
            let mut packed: Vec<u64> = by_lane
                .iter()
                .map(|index| lane(index) << 32 | u64::from(*index))
                .collect();
            packed.sort_unstable();
            by_lane
                .iter_mut()
                .zip(packed)
                .for_each(|(index, packed)| *index = packed as u32);
        }
        let (answer, answered) = oneshot::channel();
        let ledger = Mutex::new(Ledger {
            stages: vec![Stage::Queued; count],
            undecided: count,
            answer: Some(answer),
        });
        (
            Self {
                batch,
                by_lane,
                admitted: times.start,
                deadline: times.end,
                permit,
                topic,
                ledger,
            },
            answered,
        )
    }

    /// Past the deadline, whoever comes first ends the request: queued events are `not_written`.
    pub fn progress(&self, now: Instant) -> Progress<'_> {
        let mut progress = Progress {
            request: self,
            ledger: self.ledger.lock(),
            now,
        };
        if now >= self.deadline && progress.ledger.answer.is_some() {
            for index in 0..self.batch.list.len() as u32 {
                if progress.stage(index) == Stage::Queued {
                    progress.decide(index, Outcome::NotWritten(ErrorCode::DeadlineExceeded));
                }
            }
        }
        progress
    }
}

impl Progress<'_> {
    pub fn stage(&self, index: u32) -> Stage {
        self.ledger.stages[index as usize]
    }

    pub fn is_complete(&self) -> bool {
        self.ledger.undecided == 0
    }

    pub fn hand(&mut self, index: u32) {
        self.ledger.stages[index as usize] = Stage::Handed;
    }

    /// Takes back an event that is certainly not in the log, to be sent again if there is still time.
    pub fn take_back(&mut self, index: u32) {
        if self.now >= self.request.deadline || self.ledger.answer.is_none() {
            return self.decide(index, Outcome::NotWritten(ErrorCode::DeadlineExceeded));
        }
        self.ledger.stages[index as usize] = Stage::Queued;
    }

    #[inline]
    pub fn decide(&mut self, index: u32, outcome: Outcome) {
        self.ledger.stages[index as usize] = Stage::Decided(outcome);
        self.ledger.undecided -= 1;
        if self.ledger.answer.is_none() {
            self.request.topic.late_outcomes[outcome.rank()].inc();
        }
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        let (ledger, request) = (&mut *self.ledger, self.request);
        let Some(answer) = ledger
            .answer
            .take_if(|_| ledger.undecided == 0 || self.now >= request.deadline)
        else {
            return;
        };
        let outcome = |stage: &Stage| match stage {
            Stage::Decided(outcome) => *outcome,
            Stage::Queued | Stage::Handed => Outcome::Unknown(ErrorCode::DeadlineExceeded),
        };
        let outcomes: Vec<_> = ledger.stages.iter().map(outcome).collect();
        request.topic.count(
            &outcomes,
            self.now.saturating_duration_since(request.admitted),
        );
        // The caller may have hung up, which changes nothing.
        answer.send(outcomes).ok();
    }
}
