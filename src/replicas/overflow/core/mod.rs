//! What a copier decides: which records are copied already, what a successor must read, and how fast to go.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod cursor;
mod misfit;
mod pacer;

pub use self::{
    cursor::{Copied, CopyQuestion, Cursor},
    misfit::misfit,
    pacer::Pacer,
};
