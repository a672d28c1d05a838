//! Keyway is an HTTP gateway for Kafka that keeps each business key's events in order.
//!
//! The crate is a program; [`run`] is its only public item.

mod app;
mod auth;
mod cli;
mod config;
mod event;
mod fetch;
mod formats;
mod gateway;
mod http;
mod ingest;
mod json;
mod kafka;
mod metrics;
mod once;
mod plan;
mod refusal;
mod routing;
mod skew;
#[cfg(test)]
mod testing;
mod text;
mod verify;

pub use cli::run;
