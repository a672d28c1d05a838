//! Long runs, and runs that measure. `scripts/faults` runs them on a release build and shows their figures.

mod operations;

use std::time::Instant;

use serde_json::json;

use super::replicas::{Fleet, ONCE};
use crate::support::{
    eventually,
    gateway::Reply,
    verify::{Verify, urls},
};

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_million_events_are_in_the_log_exactly_once() {
    let verdict = Fleet::start(ONCE)
        .await
        .under_faults("--senders 32 --batch 200", 1_100_000)
        .await
        .passed("exactly once");
    assert!(
        verdict.count("sent") >= 1_000_000 && verdict.count("written") == verdict.count("sent")
    );
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn without_the_setting_the_same_run_has_duplicates() {
    let verdict = Fleet::start("").await.under_faults("--senders 4", 1).await;
    println!("without exactly_once: {}", verdict.0);
    assert!(verdict.count("duplicated") > 0);
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn takeover_with_a_million_ids() {
    let mut fleet = Fleet::start(ONCE).await;
    let route = format!("{}/records", fleet.topic);
    let body = json!({"records": Vec::from_iter((0..5000).map(|key| json!({"key": key, "value_text": "x".repeat(200)})))})
            .to_string();
    let send = async |fleet: &Fleet, id: usize| {
        Reply::of(
            fleet.replicas[0]
                .request(&route, body.clone())
                .header("idempotency-key", id),
        )
        .await
        .status
    };
    for id in 0..200 {
        assert_eq!(send(&fleet, id).await, 200);
    }
    for (id, signal) in [(200, "TERM"), (201, "KILL")] {
        let traffic = Verify::until_stopped(
            &fleet.cluster,
            &fleet.replicas[..2],
            &fleet.topic,
            "--senders 4 --batch 20",
        )
        .await;
        let started = Instant::now();
        fleet.replicas[2].stop(signal).await;
        eventually("every partition is served again", async || {
            send(&fleet, id).await == 200
        })
        .await;
        println!("takeover after SIG{signal}: {:.1?}", started.elapsed());
        traffic.stop().await.passed("during the takeover");
        fleet.replicas[2].start().await;
        fleet.settled(0..3).await;
    }
    Verify::start(
        &fleet.cluster,
        &urls(&fleet.replicas),
        &fleet.topic,
        "--events 1000",
    )
    .verdict()
    .await
    .passed("after the takeovers");
    fleet.cluster.delete(&fleet.topic).await;
}
