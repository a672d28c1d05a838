//! What the log, the status page and a 503 say about Kafka.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::KafkaError;
use crate::system;

/// An outage fails many requests a second, and one line in this time says enough.
const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// For this long, an error that names a cause is not displaced by the timeouts that follow from it.
const CAUSE_LASTS: Duration = Duration::from_secs(30);
/// A throttle still explains the failures of requests that were waiting when it ended.
const THROTTLE_EXPLAINS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Health {
    last_error: Mutex<Option<LastError>>,
    throttled_until: Mutex<Option<Instant>>,
}

struct LastError {
    message: String,
    names_a_cause: bool,
    time: jiff::Timestamp,
    seen: Instant,
    logged: Instant,
}

impl Health {
    pub fn report(&self, context: impl std::fmt::Display, error: &KafkaError) {
        self.record(format!("{context}: {error}"), error.names_a_cause());
    }

    pub fn record(&self, message: String, names_a_cause: bool) {
        let mut last = self.last_error.lock();
        let now = system::now();
        let mut logged = None;
        if let Some(last) = &*last {
            if last.names_a_cause && !names_a_cause && now < last.seen + CAUSE_LASTS {
                return;
            }
            let is_news = names_a_cause && !last.names_a_cause;
            if !is_news && now < last.logged + LOG_INTERVAL {
                logged = Some(last.logged);
            }
        }
        if logged.is_none() {
            tracing::warn!(error = message, "Kafka reported an error");
        }
        let time = jiff::Timestamp::now();
        *last = Some(LastError {
            message,
            names_a_cause,
            time,
            seen: now,
            logged: logged.unwrap_or(now),
        });
    }

    pub fn last_error(&self) -> Option<(jiff::Timestamp, String)> {
        self.last_error
            .lock()
            .as_ref()
            .map(|last| (last.time, last.message.clone()))
    }

    pub fn report_throttle(&self, throttle: Duration) {
        *self.throttled_until.lock() = Some(system::now() + throttle);
        self.record(
            format!("a quota throttles the gateway for {throttle:?}"),
            true,
        );
    }

    pub fn is_throttled(&self) -> bool {
        self.throttled_until
            .lock()
            .is_some_and(|until| system::now() < until + THROTTLE_EXPLAINS)
    }
}
