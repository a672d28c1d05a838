//! Minutes of uneven and of even load, on three replicas.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::{KEYS, Zipf, over_floor};
use crate::{
    moves::{Deployment, JavaGroup},
    support::{cluster::Cluster, eventually, pause},
};

fn moved(before: &[u64], after: &[u64]) -> usize {
    before
        .iter()
        .zip(after)
        .filter(|(before, after)| before != after)
        .count()
}

/// The hot keys change after a minute, and in the second minute a replica is killed.
async fn balances(partitions: i32, exponent: f64) {
    let settings =
        format!("partitions: {partitions}, delivery: exactly_once, routing: {{policy: balanced}}");
    let mut deployment = Deployment::start(Cluster::shared().await, partitions, 3, &settings).await;
    let name = format!("{}-java", deployment.topic);
    let group = JavaGroup::working(
        &deployment.cluster,
        &deployment.topic,
        &name,
        Duration::ZERO,
        3,
    );
    eventually("the group has committed", async || {
        deployment
            .cluster
            .has_committed(&name, &deployment.topic, partitions)
    })
    .await;
    let urls = deployment.record_urls();
    let mut sent = 0;
    for prefix in ["first-", "second-"] {
        let mut load = Zipf::new(prefix, exponent);
        let before = deployment.homes(prefix).await;
        let started = Instant::now();
        let fault = async {
            if prefix == "second-" {
                pause(22.0).await;
                deployment.replicas[1].stop("KILL").await;
                deployment.replicas[1].start().await;
            }
        };
        tokio::join!(
            load.send(&urls, 4000, || started.elapsed() < Duration::from_secs(60)),
            fault
        );
        let after = deployment.homes(prefix).await;
        let [was, is] =
            [&before, &after].map(|homes| over_floor(&load.cumulative, homes, partitions));
        println!(
            "Zipf {exponent} on {partitions}, {prefix}: {was:.2} of the floor, and after 60 s {is:.2}; {} of {KEYS} keys moved; {} refusals",
            moved(&before, &after),
            load.refused
        );
        sent += load.sent();
    }
    eventually("the group has processed every event", async || {
        group.processed_in_order() == sent
    })
    .await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn zipf_on_twelve_partitions() {
    for exponent in [0.8, 1.2] {
        balances(12, exponent).await;
    }
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn zipf_on_forty_eight_partitions() {
    for exponent in [0.8, 1.2] {
        balances(48, exponent).await;
    }
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn an_even_load_moves_nothing_in_ten_minutes() {
    let deployment = Deployment::start(
        Cluster::shared().await,
        12,
        3,
        "partitions: 12, delivery: exactly_once, routing: {policy: balanced}",
    )
    .await;
    let started = Instant::now();
    Zipf::new("k", 0.0)
        .send(&deployment.record_urls(), 300, || {
            started.elapsed() < Duration::from_secs(600)
        })
        .await;
    assert_eq!(deployment.status(0).await["rounds"], Value::Null);
}
