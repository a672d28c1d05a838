//! Runs whole replicas against a model of Kafka and of its consumers, on virtual time, and judges every promise.
//!
//! A replica is the gateway that ships, from `write::publish` down to the bytes of Kafka's protocol. Only the clocks,
//! the scheduler and the sockets are replaced. A seed decides the requests and their retries, the edits, the faults,
//! every delay and the order in which tasks run.
//!
//! `SIMULATION_SEEDS=A..B` runs other seeds, `SIMULATION_ONLY='Timed Network Overflow'` only those of such a scenario, and
//! `SIMULATION_TRACE=1` prints what happens.

mod broker;
mod callers;
mod cluster;
mod consumers;
mod coordinator;
mod judge;
mod operator;
mod places;
mod replica;
mod scenario;
mod scheduler;
mod world;

use self::{
    judge::Totals,
    scenario::{Scenario, usual_seeds},
    world::World,
};

fn seeds() -> Vec<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else {
        return usual_seeds();
    };
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    (first.parse().unwrap()..end.parse().unwrap()).collect()
}

/// Two tests share the seeds, so that they run side by side.
fn run_every_other_seed(first: usize) {
    let mut totals = Totals::default();
    let words = std::env::var("SIMULATION_ONLY").unwrap_or_default();
    let seeds = Vec::from_iter(
        seeds()
            .into_iter()
            .filter(|&seed| Scenario::of(seed).has_words(&words)),
    );
    for &seed in seeds.iter().skip(first).step_by(2) {
        match World::run(seed) {
            Ok(of_seed) => totals.add(&of_seed),
            Err(anomaly) => {
                // The other test need not finish its seeds.
                eprintln!("seed {seed}: {anomaly}");
                std::process::exit(1);
            }
        }
    }
    println!("{totals:?}");
    let ran_all = seeds == usual_seeds();
    assert!(
        !ran_all || totals.is_substantial(),
        "the runs tried too little: {totals:?}"
    );
}

#[test]
fn replicas_keep_every_promise_on_even_seeds() {
    run_every_other_seed(0);
}

#[test]
fn replicas_keep_every_promise_on_odd_seeds() {
    run_every_other_seed(1);
}

#[test]
fn a_seed_always_runs_the_same_way() {
    assert_eq!(World::run(9), World::run(9));
}
