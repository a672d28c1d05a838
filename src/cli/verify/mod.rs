//! Writes a numbered history through running gateways, and judges it against the log.

mod command;
mod group;
mod history;
mod judge;
mod load;
mod payload;
mod send;
mod table;

pub use self::{
    command::Command,
    history::Landed,
    judge::{Report, judge},
    load::Load,
    payload::Payloads,
    send::Run,
};
