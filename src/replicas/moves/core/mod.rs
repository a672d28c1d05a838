//! What a move decides: its next step, what the groups have proved, and what moved keys take with them.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod decision;
mod defer_step;
mod deferral;
mod groups;
mod inheritance;
mod reading_speed;
mod step;

pub use self::{
    decision::{Cuts, Decision, Move, RoutingRef, Stage},
    defer_step::{Deferring, turn_hold, why_replicas_cannot_defer},
    deferral::{CopyTo, Deferral, Ends, OverflowState, Phase, Turn, Who},
    groups::{GroupJudge, GroupQuestion, Survey, Unread, Verdict},
    inheritance::{InheritQuestion, Inheritance, Progress, Until},
    reading_speed::ReadingSpeed,
    step::{Participant, Situation, Step, Wish},
};
