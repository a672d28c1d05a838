//! A healthy real cluster.

mod ordering;
mod placement;
mod security;
mod topics;
