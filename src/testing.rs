//! Helpers for the unit tests.

use proptest::test_runner::{Config, RngSeed};

/// Property tests run the same cases every time.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

/// `text` with a few bytes dropped, replaced or inserted.
pub fn damaged(text: &[u8], seed: u64) -> Vec<u8> {
    const NOISE: &[u8] = b"{}[]\",:\\ \n0-.eu\x01\xff";
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut text = text.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=text.len());
        let noise = NOISE[rng.usize(..NOISE.len())];
        let end = (at + rng.usize(..3)).min(text.len());
        text.splice(at..end, rng.bool().then_some(noise));
    }
    text
}

/// A time for virtual clocks to start from.
pub fn any_instant() -> std::time::Instant {
    std::time::Instant::now()
}
