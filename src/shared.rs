//! Values that are costly to build and that many topics use, such as schemas and lookup tables.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

/// Keeps one value for each distinct source, for as long as anything uses it.
pub struct SharedByContent<T>(Mutex<BTreeMap<u128, Weak<T>>>);

impl<T> SharedByContent<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// `source` must be all that `build` depends on.
    pub fn get_or_build<'a, E>(
        &self,
        source: impl IntoIterator<Item = &'a [u8]>,
        build: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let mut hasher = Xxh3::new();
        for part in source {
            hasher.update(&part.len().to_le_bytes());
            hasher.update(part);
        }
        let hash = hasher.digest128();
        if let Some(known) = self.0.lock().get(&hash).and_then(Weak::upgrade) {
            return Ok(known);
        }
        // Built without the lock, so that one slow value keeps no other waiting.
        let built = Arc::new(build()?);
        let mut values = self.0.lock();
        if let Some(known) = values.get(&hash).and_then(Weak::upgrade) {
            return Ok(known);
        }
        values.retain(|_, value| value.strong_count() > 0);
        values.insert(hash, Arc::downgrade(&built));
        Ok(built)
    }
}
