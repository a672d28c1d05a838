//! Moves at 2,000 events a second, and many of them under faults.

use std::time::Instant;

use super::{Deployment, JavaGroup};
use crate::support::{
    cluster::Cluster,
    eventually, pause,
    verify::{Verify, writes_flow},
};

const LOAD: &str = "--rate 2000 --senders 8 --batch 20 --hot-key hot";
const ISOLATED: &str = "partitions: 13, routing: {policy: rules, rules: [{when: {key: {equals: hot}}, partition: 12}], \
                        otherwise: {partitions: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]}}";

async fn verify(deployment: &Deployment, options: &str) -> Verify {
    let options = format!("--group {} {options}", deployment.topic);
    Verify::until_stopped(
        &deployment.cluster,
        &deployment.replicas,
        &deployment.topic,
        &options,
    )
    .await
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn isolating_and_growing_keep_the_order_of_a_java_and_a_librdkafka_group() {
    let settings = |routing: &str| format!("{routing}, moves: {{groups: [TOPIC, TOPIC-java]}}");
    let deployment =
        Deployment::start(Cluster::alone().await, 12, 3, &settings("partitions: 12")).await;
    let topic = &deployment.topic;
    let java = JavaGroup::start(&deployment.cluster, topic, &format!("{topic}-java"));
    eventually("the Java group has committed", async || {
        deployment
            .cluster
            .has_committed(&format!("{topic}-java"), topic, 12)
    })
    .await;
    let verify = verify(&deployment, LOAD).await;
    for (count, routing) in [(13, ISOLATED), (24, "partitions: 24")] {
        let started = Instant::now();
        deployment.cluster.grow(topic, count).await;
        deployment.reload(&settings(routing)).await;
        deployment.settled().await;
        println!(
            "to {count} partitions: settled {:.1?} after they were added",
            started.elapsed()
        );
        writes_flow(&deployment.replicas).await;
    }
    let report = verify.stop().await.passed("isolate and grow");
    assert_eq!(report.count("failed_requests"), 0);
    eventually("Java has processed every event", async || {
        java.processed_in_order() == report.count("written")
    })
    .await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn without_moves_the_same_change_reorders() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(13).await;
    let settings =
        |routing: &str| format!("shutdown_delay: 0s\ntopics: {{{topic}: {{{routing}}}}}");
    let mut replicas = Vec::new();
    for _ in 0..3 {
        replicas.push(cluster.gateway(&settings("partitions: 12")).await);
    }
    let group = format!("{topic}-java");
    let java = JavaGroup::start(&cluster, &topic, &group);
    eventually("the Java group has committed", async || {
        cluster.has_committed(&group, &topic, 12)
    })
    .await;
    let verify = Verify::until_stopped(
        &cluster,
        &replicas,
        &topic,
        &format!("--group {topic} {LOAD}"),
    )
    .await;
    // A group that keeps up is out of order only by chance, so this one is made to fall behind.
    java.signal("STOP");
    for replica in &mut replicas {
        replica.stop("TERM").await;
        replica.configure(&settings(ISOLATED));
        replica.start().await;
        // A rollout waits for each pod to be ready, and the replicas place the hot key differently meanwhile.
        pause(2.0).await;
    }
    java.signal("CONT");
    eventually("Java meets an event out of order", async || {
        java.overtaken() > 0
    })
    .await;
    let report = verify.stop().await;
    println!(
        "without moves: Java met {} events out of order; {}",
        java.overtaken(),
        report.0
    );
}

/// `MOVES` sets another number.
#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn two_hundred_moves_under_faults() {
    let moves: usize = std::env::var("MOVES").map_or(200, |count| count.parse().unwrap());
    let settings = |number: usize| {
        format!(
            "partitions: {}, moves: {{groups: [TOPIC]}}",
            [12, 7, 9, 4][number % 4]
        )
    };
    let mut deployment = Deployment::start(Cluster::alone().await, 12, 3, &settings(0)).await;
    let verify = verify(
        &deployment,
        "--rate 2000 --senders 8 --batch 20 --deadline 30s --commit-interval 500ms",
    )
    .await;
    for number in 1..=moves {
        deployment.reload(&settings(number)).await;
        let victim = number % 3;
        match number % 40 {
            3 => {
                deployment.replicas[victim].stop("KILL").await;
                deployment.replicas[victim].start().await;
            }
            6 => {
                deployment.replicas[victim].signal("STOP");
                pause(9.0).await;
                deployment.replicas[victim].signal("CONT");
            }
            9 => {
                for replica in &mut deployment.replicas {
                    replica.stop("TERM").await;
                    replica.start().await;
                }
            }
            12 | 15 => {
                let fault = if number % 40 == 12 { "kill" } else { "pause" };
                deployment.cluster.fault(&format!("{fault} {}", victim + 1));
                pause(5.0).await;
                deployment.cluster.heal().await;
            }
            step if step % 5 == 4 => {
                pause(fastrand::f64() / 2.0).await;
                deployment.reload(&settings(number - 1)).await;
                deployment.settled().await;
                deployment.reload(&settings(number)).await;
            }
            _ => {}
        }
        deployment.settled().await;
    }
    writes_flow(&deployment.replicas).await;
    verify.stop().await.passed(&format!("{moves} moves"));
}
