//! What the chunks of one stream share, so that the No gap promise holds over the whole of it.

use hashbrown::HashMap;

use crate::model::{ErrorCode, Event, Events, KeyHash, RequestError, reject};

/// On a route that answers for each record by itself, an invalid one does not refuse the others.
#[derive(Clone, Default)]
pub struct Stream {
    /// How many records the earlier chunks had.
    pub earlier_messages: u64,
    /// The keys that have a failed event, with its code.
    pub failed_keys: HashMap<KeyHash, ErrorCode>,
}

impl Stream {
    /// Events without a key are ordered within their partition.
    pub fn key_of(events: &Events, event: &Event) -> KeyHash {
        match events.key(event) {
            Some(key) => KeyHash::of(Some(key)),
            None => KeyHash::of(Some(format!("\0partition {}", event.partition).as_bytes())),
        }
    }

    pub(super) fn check(&self, key: KeyHash) -> Result<(), RequestError> {
        match self.failed_keys.get(&key) {
            None => Ok(()),
            Some(code) if code.retryable() => reject!(
                EarlierEventFailed,
                "an earlier event of its key is not known to be written"
            ),
            Some(_) => reject!(
                EarlierEventRefused,
                "an earlier event of its key was refused"
            ),
        }
    }
}
