//! A healthy real cluster.

mod mishaps;
mod ordering;
mod placement;
pub mod rights;
mod security;
mod topics;
