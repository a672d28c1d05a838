//! The log, on standard error.

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::config::{self, LogFormat};

pub fn start(log: config::Log) {
    // Libraries stay quiet, since theirs are the lines that could show a header or a URL.
    let filter = Targets::new().with_target(
        "keyway",
        config::word(log.level).parse().unwrap_or(Level::INFO),
    );
    // The exception is the one that says when spans cannot be sent.
    let filter = filter.with_target("opentelemetry_sdk", Level::WARN);
    let lines = fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(false);
    let lines = match log.format {
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        LogFormat::Text => lines.boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(filter)
        .init();
}
