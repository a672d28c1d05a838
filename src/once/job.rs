//! What a partition's owner is asked to write, and its reply.

use std::{sync::Arc, time::Instant};

use hashbrown::HashMap;
use tokio::sync::oneshot;

use super::{Fate, Work, window::KeyHash};
use crate::model::{ErrorCode, Outcome};

/// One request's events for one partition. Dropping it hands them all back.
pub struct Job {
    pub work: Arc<Work>,
    pub partition: u32,
    pub indexes: Vec<u32>,
    pub deadline: Instant,
    pub reply: oneshot::Sender<Vec<Fate>>,
}

/// A job that a sequencer is working on.
pub struct Open {
    pub job: Job,
    pub arrived: Instant,
    fates: Vec<Fate>,
    undecided: usize,
    /// Keys whose later events would follow a gap, with what those are told.
    pub failed_keys: HashMap<KeyHash, ErrorCode>,
}

impl Open {
    pub fn new(job: Job, arrived: Instant) -> Self {
        let count = job.indexes.len();
        Self {
            job,
            arrived,
            fates: vec![None; count],
            undecided: count,
            failed_keys: HashMap::new(),
        }
    }

    /// Says whether that was the last event.
    pub fn decide(&mut self, place: usize, outcome: Outcome) -> bool {
        (self.fates[place], self.undecided) = (Some(outcome), self.undecided - 1);
        self.undecided == 0
    }

    pub fn finish(mut self, undecided: Fate) {
        self.fates
            .iter_mut()
            .for_each(|fate| *fate = fate.or(undecided));
        self.job.reply.send(self.fates).ok();
    }
}
