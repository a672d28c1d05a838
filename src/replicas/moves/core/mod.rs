//! What a move decides: its next step, what the groups have proved, and what moved keys take with them.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod decision;
mod defer_step;
mod deferral;
mod groups;
mod inheritance;
mod lag;
mod reading_speed;
mod step;

pub use self::{
    decision::{Cuts, Decision, Move, RoundNote, RoutingRef, Stage},
    defer_step::{Deferring, turn_hold, why_replicas_cannot_defer},
    deferral::{CopyTo, Deferral, Ends, OverflowState, Phase, Turn, Who},
    groups::{GroupJudge, GroupQuestion, Survey, Unread, Verdict},
    inheritance::{InheritQuestion, Inheritance, Progress, Until},
    lag::{GroupLag, count_members, too_few_members},
    reading_speed::ReadingSpeed,
    step::{Balance, Participant, Situation, Step, Wish},
};
