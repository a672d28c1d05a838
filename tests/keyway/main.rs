//! Tests of the whole program. Those that need real Kafka are ignored by plain `cargo test`;
//! `scripts/test` runs them, and `scripts/faults` runs the `slow` ones.

mod api;
mod auth;
mod bounds;
mod cluster;
mod config;
mod defaults;
mod docs;
mod faults;
mod find;
mod getting_started;
mod inputs;
mod layout;
mod limits;
mod many_topics;
mod moves;
mod once;
mod overflow;
mod plan;
mod released;
mod reload;
mod repository;
mod schemas;
mod send;
mod support;
mod tls;
mod webhooks;
