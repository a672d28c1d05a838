//! Long runs, and runs that measure. `scripts/faults` runs them on a release build and shows their figures.

mod operations;

use std::time::Instant;

use serde_json::json;

use super::replicas::{ONCE, Replicas};
use crate::support::{
    eventually,
    gateway::Reply,
    verify::{Verify, urls},
};

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_million_events_are_in_the_log_exactly_once() {
    let report = Replicas::start(ONCE)
        .await
        .under_faults("--senders 32 --batch 200", 1_100_000)
        .await
        .passed("exactly once");
    assert!(report.count("sent") >= 1_000_000 && report.count("written") == report.count("sent"));
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn without_the_setting_the_same_run_has_duplicates() {
    let report = Replicas::start("")
        .await
        .under_faults("--senders 4", 1)
        .await;
    println!("without exactly_once: {}", report.0);
    assert!(report.count("duplicated") > 0);
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn takeover_with_a_million_ids() {
    let mut deployment = Replicas::start(ONCE).await;
    let route = format!("{}/records", deployment.topic);
    let body = json!({"records": Vec::from_iter((0..5000).map(|key| json!({"key": key, "value_text": "x".repeat(200)})))})
            .to_string();
    let send = async |deployment: &Replicas, id: usize| {
        Reply::of(
            deployment.replicas[0]
                .request(&route, body.clone())
                .header("idempotency-key", id),
        )
        .await
        .status
    };
    for id in 0..200 {
        assert_eq!(send(&deployment, id).await, 200);
    }
    for (id, signal) in [(200, "TERM"), (201, "KILL")] {
        let traffic = Verify::until_stopped(
            &deployment.cluster,
            &deployment.replicas[..2],
            &deployment.topic,
            "--senders 4 --batch 20",
        )
        .await;
        let started = Instant::now();
        deployment.replicas[2].stop(signal).await;
        eventually("every partition is served again", async || {
            send(&deployment, id).await == 200
        })
        .await;
        println!("takeover after SIG{signal}: {:.1?}", started.elapsed());
        traffic.stop().await.passed("during the takeover");
        deployment.replicas[2].start().await;
        deployment.settled(0..3).await;
    }
    Verify::start(
        &deployment.cluster,
        &urls(&deployment.replicas),
        &deployment.topic,
        "--events 1000",
    )
    .report()
    .await
    .passed("after the takeovers");
    deployment.cluster.delete(&deployment.topic).await;
}
