//! What a replica needs to find out from Kafka or from its producer, or has to keep doing there, for one topic.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{LastRouting, TopicAction};
use crate::{
    kafka::TopicId,
    model::Queue,
    replicas::{
        moves::core::{Cuts, GroupQuestion, InheritQuestion, Progress, Survey},
        overflow::core::{Copied, CopyQuestion},
    },
    routing::TenantParts,
    write::pipeline::Placing,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    LastRouting,
    NoteRouting,
    Groups,
    PromptCommits,
    Owned,
    Cuts,
    Inherit,
    Ends,
    Copy(Queue),
    Tenant(Queue),
    DeleteSpent,
}

/// A question that has a decision's version is asked anew for each, since an earlier answer would not do.
#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    LastRouting,
    NoteRouting(LastRouting, Option<TopicId>),
    Groups(GroupQuestion),
    /// Write a marker to these partitions again and again.
    PromptCommits {
        partitions: BTreeSet<u32>,
        every: Duration,
    },
    /// The partitions that only this replica can write to, and again whenever there are more.
    Owned {
        version: u64,
    },
    Cuts {
        version: u64,
        partitions: BTreeSet<u32>,
    },
    Inherit(InheritQuestion),
    /// The end offsets of all partitions.
    Ends {
        version: u64,
        partitions: BTreeSet<u32>,
    },
    Copy(CopyQuestion),
    /// The name of the tenant whose records begin at `start`.
    Tenant {
        queue: Queue,
        deferral: u64,
        start: i64,
        parts: TenantParts,
    },
    /// Delete each queue's records before its offset.
    DeleteSpent(BTreeMap<Queue, i64>),
}

impl Question {
    pub fn kind(&self) -> Kind {
        match self {
            Self::LastRouting => Kind::LastRouting,
            Self::NoteRouting(..) => Kind::NoteRouting,
            Self::Groups(_) => Kind::Groups,
            Self::PromptCommits { .. } => Kind::PromptCommits,
            Self::Owned { .. } => Kind::Owned,
            Self::Cuts { .. } => Kind::Cuts,
            Self::Inherit(_) => Kind::Inherit,
            Self::Ends { .. } => Kind::Ends,
            Self::Copy(question) => Kind::Copy(question.queue),
            Self::Tenant { queue, .. } => Kind::Tenant(*queue),
            Self::DeleteSpent(_) => Kind::DeleteSpent,
        }
    }
}

pub struct Job {
    pub question: Question,
    /// For `Inherit`, the ways of placing keys, and the offsets that it goes on from.
    pub placings: Vec<Placing>,
    pub next_offsets: BTreeMap<u32, i64>,
    /// For `Copy`, the last report of any copier.
    pub copied: Option<Copied>,
}

pub enum Answer {
    /// `None` if there is none, or Kafka does not say.
    LastRouting(Option<LastRouting>),
    Groups(Result<Survey, String>),
    Owned(BTreeSet<u32>),
    Cuts(Result<Cuts, String>),
    Inherit(Progress),
    Copied(Copied),
    Tenant(String),
}

/// The questions that are being worked on.
#[derive(Default)]
pub struct Questions {
    asked: BTreeMap<Kind, (Question, u64)>,
}

impl Questions {
    /// Makes `wanted` the question of its kind. It gives a new one's job back, for the caller to complete and hand on.
    pub fn ask(
        &mut self,
        kind: Kind,
        wanted: Option<Question>,
        actions: &mut Vec<TopicAction>,
    ) -> Option<(u64, Job)> {
        if self.asked.get(&kind).map(|(asked, _)| asked) == wanted.as_ref() {
            return None;
        }
        let Some(question) = wanted else {
            self.asked.remove(&kind);
            actions.push(TopicAction::StopAsking(kind));
            return None;
        };
        let number = fastrand::u64(..);
        self.asked.insert(kind, (question.clone(), number));
        let job = Job {
            question,
            placings: Vec::new(),
            copied: None,
            next_offsets: BTreeMap::new(),
        };
        Some((number, job))
    }

    /// `None` for a question that has been withdrawn, whose task may report once more before it ends.
    pub fn find(&self, number: u64) -> Option<&Question> {
        let mut asked = self.asked.values();
        asked
            .find(|(_, known)| *known == number)
            .map(|(question, _)| question)
    }

    pub fn kinds(&self) -> Vec<Kind> {
        self.asked.keys().copied().collect()
    }

    pub fn stop_all(&mut self, actions: &mut Vec<TopicAction>) {
        let kinds = std::mem::take(&mut self.asked).into_keys();
        actions.extend(kinds.map(TopicAction::StopAsking));
    }
}
