//! Keyway is an HTTP gateway for Kafka that keeps each business key's events in order.
//!
//! The crate is a program; [`run`] is its only public item.

mod app;
mod auth;
mod budget;
mod cli;
mod config;
mod fetch;
mod formats;
mod gateway;
mod http;
mod ingest;
mod json;
mod kafka;
mod metrics;
mod model;
mod once;
mod plan;
mod routing;
mod skew;
#[cfg(test)]
mod testing;
mod text;
mod verify;

pub use cli::run;
