//! A healthy real cluster.

mod mishaps;
mod ordering;
mod placement;
mod rights;
mod security;
mod topics;
