//! Keyway is an HTTP gateway for Kafka that keeps each business key's events in order.
//!
//! The crate is a program; [`run`] is its only public item.

mod app;
mod auth;
mod budget;
mod cli;
mod cluster;
mod config;
mod fetch;
mod find;
mod fleet;
mod formats;
mod gateway;
mod http;
mod json;
mod kafka;
mod metrics;
mod model;
mod plan;
mod producer;
mod publish;
mod routing;
mod schema;
mod send;
mod skew;
mod tasks;
#[cfg(test)]
mod testing;
mod text;
mod topics;
mod traces;
mod verify;

pub use cli::run;
