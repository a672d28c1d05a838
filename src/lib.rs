//! Keyway is an HTTP gateway for Kafka that keeps each business key's events in order.
//!
//! The crate is a program; [`run`] is its only public item. An event goes this way:
//!
//! `server` -> `write` (admit, decode, key, encode, place, dispatch) -> `producer` -> `kafka`

mod cli;
mod config;
mod crypto;
mod fetch;
mod formats;
mod json;
mod kafka;
mod model;
mod producer;
mod replicas;
mod routing;
mod schema;
mod server;
mod shared;
#[cfg(test)]
mod simulation;
mod system;
mod tasks;
mod telemetry;
#[cfg(test)]
mod testing;
mod text;
mod topics;
mod write;

pub use cli::run;
