//! Who owns which partition, and where its window begins.
//!
//! Owners write both into the note of the group's committed offset: `1 START ADDRESS`.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption};

use crate::kafka::Reader;

/// However many requests ask, Kafka is asked this often at most.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(1);

pub fn note(start: i64, address: &str) -> String {
    format!("1 {start} {address}")
}

/// The window's start and the owner's address, which is empty for a replica without `peers`.
pub fn read_note(note: &str) -> Option<(i64, &str)> {
    let (start, address) = note.strip_prefix("1 ")?.split_once(' ')?;
    Some((start.parse().ok()?, address))
}

#[derive(Default)]
pub struct Directory {
    pub reader: ArcSwapOption<Reader>,
    owners: ArcSwap<BTreeMap<u32, Arc<str>>>,
    refreshed: tokio::sync::Mutex<Option<Instant>>,
}

impl Directory {
    pub fn owner(&self, partition: u32) -> Option<Arc<str>> {
        self.owners.load().get(&partition).cloned()
    }

    /// A failure leaves the old entries, which a wrong guess only bounces off.
    pub async fn refresh(&self, partitions: u32) {
        let mut refreshed = self.refreshed.lock().await;
        let Some(reader) = self
            .reader
            .load_full()
            .filter(|_| refreshed.is_none_or(|last| last.elapsed() >= MIN_INTERVAL))
        else {
            return;
        };
        if let Ok(Ok(notes)) =
            tokio::task::spawn_blocking(move || reader.committed(0..partitions, TIMEOUT)).await
        {
            let owner = |(&partition, (_, note)): (&u32, &(i64, String))| {
                Some((partition, read_note(note)?.1.into()))
            };
            self.owners
                .store(Arc::new(notes.iter().filter_map(owner).collect()));
        }
        *refreshed = Some(Instant::now());
    }
}
