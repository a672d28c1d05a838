//! Writes a numbered history through running gateways, and judges it against the log.

mod history;
mod judge;
mod payload;
mod send;

pub use self::{
    history::Landed,
    judge::{Verdict, judge},
    send::{Load, Run},
};
