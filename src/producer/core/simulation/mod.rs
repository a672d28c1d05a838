//! Drives the real `Sender` of two replicas against a model cluster, on virtual time, and judges every promise.
//!
//! A seed decides the requests, the lost responses and late copies, the refusals, the leader moves, the restarts
//! that forget producers, and the takeovers from owners that do not know of them.

pub mod cluster;
mod filters;
mod judge;
mod overlap;
mod world;

use self::world::{PlantedBug, World};

const SEEDS: u64 = 100;

#[test]
fn no_order_of_failures_breaks_a_promise() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let mut totals = judge::Totals::default();
    for seed in 0..seeds {
        let world = World::run(seed, None);
        if let Err(anomaly) = judge::judge(&world, &mut totals) {
            panic!("seed {seed}: {anomaly}");
        }
    }
    println!("{totals:?}");
    assert!(
        totals.by_status.iter().all(|&count| count > 1000),
        "the faults did not bite: {totals:?}"
    );
    assert!(
        totals.duplicates > 1000 && totals.handed_back > 1000,
        "the owners were not tried: {totals:?}"
    );
}

/// These bugs are planted in what surrounds the `Sender`. `scripts/planted-bugs` plants others in its own code.
#[test]
fn the_judge_catches_each_planted_bug() {
    for bug in [
        PlantedBug::LostResponseMeansNotWritten,
        PlantedBug::NoMarkerAtTakeover,
        PlantedBug::LogIsNotRead,
        PlantedBug::BatchInDoubtIsNotLookedFor,
    ] {
        let is_caught = |seed| {
            judge::judge(&World::run(seed, Some(bug)), &mut judge::Totals::default()).is_err()
        };
        assert!((0..SEEDS).any(is_caught), "{bug:?} went unnoticed");
    }
}
