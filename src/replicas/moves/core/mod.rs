//! What a move decides: its next step, what the groups have proved, and what moved keys take with them.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod decision;
mod groups;
mod inheritance;
mod step;

pub use self::{
    decision::{Cuts, Decision, Move, RoutingRef, Stage},
    groups::{GroupJudge, GroupQuestion, Survey, Unread, Verdict},
    inheritance::{InheritQuestion, Inheritance, Progress, Until},
    step::{Participant, Situation, Step, Wish},
};
