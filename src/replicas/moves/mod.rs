//! Changes a topic's routing without letting a key's new events overtake its old ones.

pub mod core;
mod groups;
mod inherit;
mod offsets;

pub use self::{
    groups::{GroupWatcher, prompt_commits},
    inherit::inherit,
    offsets::{BACKOFF, TIMEOUT, read_cuts},
};
