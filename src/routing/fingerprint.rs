//! A short name for everything that decides where a key goes.

use xxhash_rust::xxh64::Xxh64;

/// Users pin fingerprints in their files, so a routing must keep its own in every release:
/// a new setting adds an item only when it is not at its default.
#[derive(Clone)]
pub struct Fingerprint(Xxh64);

impl Default for Fingerprint {
    fn default() -> Self {
        Self(Xxh64::new(0))
    }
}

impl Fingerprint {
    pub fn add(&mut self, label: &str, value: impl AsRef<[u8]>) {
        for part in [label.as_bytes(), value.as_ref()] {
            self.0.update(&(part.len() as u64).to_le_bytes());
            self.0.update(part);
        }
    }

    pub fn finish(&self) -> String {
        format!("{:016x}", self.0.digest())
    }
}
