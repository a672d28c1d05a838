//! Keeps a flood of made-up topic names from reaching the schema registry.
//!
//! Once many subjects have turned out to be unknown, each is first looked up in the list of all of them, which is
//! read at most once a second.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{RegistryClient, RegistryError};

const FRESH_FOR: Duration = Duration::from_secs(1);
/// With less than [`FRESH_FOR`] between one and the next.
const MISSES_IN_A_FLOOD: usize = 20;

#[derive(Default)]
pub struct SubjectList {
    /// How many came in a row, and when the last did.
    misses: Mutex<Option<(usize, Instant)>>,
    listing: tokio::sync::Mutex<Option<Listing>>,
}

struct Listing {
    read_at: Instant,
    /// `None` if the registry does not let the gateway list them.
    subjects: Option<HashSet<String>>,
}

impl SubjectList {
    fn recent_misses(&self) -> usize {
        let recent = self
            .misses
            .lock()
            .filter(|(_, last)| last.elapsed() < FRESH_FOR);
        recent.map_or(0, |(count, _)| count)
    }

    pub fn count_miss(&self) {
        let count = self.recent_misses() + 1;
        *self.misses.lock() = Some((count, Instant::now()));
    }

    /// An error says that the registry need not be asked about the subject.
    pub async fn check(&self, client: &RegistryClient, subject: &str) -> Result<(), RegistryError> {
        // The list has only the default context, and a subject of another is one that the file names.
        if self.recent_misses() < MISSES_IN_A_FLOOD || subject.starts_with(":.") {
            return Ok(());
        }
        let mut listing = self.listing.lock().await;
        if listing
            .as_ref()
            .is_none_or(|listing| listing.read_at.elapsed() >= FRESH_FOR)
        {
            *listing = Some(Listing {
                subjects: client.subjects().await.ok(),
                read_at: Instant::now(),
            });
        }
        let subjects = listing
            .as_ref()
            .and_then(|listing| listing.subjects.as_ref());
        let is_listed = |subjects: &HashSet<String>| {
            // Behind a URL that names a context, the list has that context before each subject.
            subjects.contains(subject)
                || subjects
                    .iter()
                    .next()
                    .is_some_and(|any| any.starts_with(":."))
        };
        if subjects.is_none_or(is_listed) {
            return Ok(());
        }
        self.count_miss();
        Err(RegistryError::NotFound("there is no such subject".into()))
    }
}
