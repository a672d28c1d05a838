//! A healthy real cluster.

mod ordering;
mod placement;
mod rights;
mod security;
mod topics;
