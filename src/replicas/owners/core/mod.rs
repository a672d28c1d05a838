//! What an owner decides: when it may send, and how it takes a partition over.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod membership;
mod offset_metadata;
mod takeover;

pub use self::{
    membership::{Membership, Next},
    offset_metadata::OffsetMetadata,
    takeover::{Step, Survey, Takeover, window_start},
};
