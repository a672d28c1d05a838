//! Patterns, and entrances that choose a topic from the event.

mod entrances;
mod on_kafka;
mod patterns;
