//! The last error of each kind on each topic, for the status page.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{model::ErrorCode, system};

const KEPT_MS: i64 = 600_000;
const MAX_KINDS: usize = 200;
const MAX_MESSAGE_BYTES: usize = 400;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecentError {
    /// The topic, or its entry if it does not run. It is empty if the file has no such topic.
    pub topic: String,
    pub code: String,
    /// The requests that have failed in this way, with no break of ten minutes.
    pub count: u64,
    /// Of the last one, in epoch milliseconds.
    pub at: i64,
    pub message: String,
}

#[derive(Default)]
pub struct RecentErrors(Mutex<BTreeMap<(String, &'static str), RecentError>>);

impl RecentErrors {
    pub fn add(&self, topic: &str, code: ErrorCode, message: &str) {
        let at = system::epoch_ms();
        let mut errors = self.0.lock();
        let key = (topic.to_owned(), code.as_str());
        let earlier = errors
            .remove(&key)
            .filter(|earlier| at < earlier.at + KEPT_MS);
        if errors.len() >= MAX_KINDS
            && let Some(oldest) = errors
                .iter()
                .min_by_key(|(_, error)| error.at)
                .map(|(key, _)| key.clone())
        {
            errors.remove(&oldest);
        }
        let error = RecentError {
            topic: topic.to_owned(),
            code: code.as_str().to_owned(),
            count: earlier.map_or(0, |earlier| earlier.count) + 1,
            at,
            message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned(),
        };
        errors.insert(key, error);
    }

    pub fn list(&self) -> Vec<RecentError> {
        self.0
            .lock()
            .values()
            .filter(|error| error.is_recent())
            .cloned()
            .collect()
    }
}

impl RecentError {
    pub fn is_recent(&self) -> bool {
        system::epoch_ms() < self.at + KEPT_MS
    }
}
