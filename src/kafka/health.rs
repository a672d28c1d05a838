//! What the status page and a 503 say about Kafka.

use parking_lot::Mutex;

/// The last thing that went wrong with Kafka.
#[derive(Debug, Default)]
pub struct Health(Mutex<Option<(jiff::Timestamp, String, bool)>>);

impl Health {
    /// A `telling` error, such as a wrong password, is not displaced by the timeouts that follow from it.
    pub fn note(&self, error: String, telling: bool) {
        let (mut last, now) = (self.0.lock(), jiff::Timestamp::now());
        let recent = last
            .as_ref()
            .filter(|(when, ..)| now.duration_since(*when).as_secs() < 30);
        if !telling && recent.is_some_and(|(.., was_telling)| *was_telling) {
            return;
        }
        // Every client reports the same outage many times a second.
        if last.as_ref().is_none_or(|(when, _, was_telling)| {
            when.as_second() / 5 != now.as_second() / 5 || (telling && !was_telling)
        }) {
            tracing::warn!(error, "Kafka reported an error");
        }
        *last = Some((now, error, telling));
    }

    pub fn last_error(&self) -> Option<(jiff::Timestamp, String)> {
        self.0
            .lock()
            .as_ref()
            .map(|(when, error, _)| (*when, error.clone()))
    }
}
