//! Moves at 2,000 events a second, and many of them under faults.

use std::time::Instant;

use rdkafka::Message;

use super::{Deployment, JavaGroup};
use crate::support::{
    cluster::Cluster,
    eventually, pause,
    verify::{Verify, urls, writes_flow},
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
async fn without_a_fleet_the_same_change_reorders() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(13).await;
    let settings = |routing: &str| {
        format!(
            "shutdown_delay: 0s\n{}",
            Deployment::without_fleet(&topic, routing)
        )
    };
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
        "without a fleet: Java met {} events out of order; {}",
        java.overtaken(),
        report.0
    );
}

/// Adds partitions under load, with no more in the file than `moves`.
async fn grows_behind(kind: &str, protocol: &str, moves: &str) {
    let settings = |count: u32| format!("partitions: {count}, moves: {moves}");
    let deployment = Deployment::start(Cluster::alone().await, 3, 2, &settings(3)).await;
    let Deployment { cluster, topic, .. } = &deployment;
    let group = &format!("{topic}-reader");
    let reader = JavaGroup::of_kind(cluster, topic, group, kind, protocol);
    let has_committed = || {
        eventually("the group has committed", async || {
            cluster.has_committed(group, topic, 3)
        })
    };
    // A consumer starts at the latest offset, and the other two commit only once they have read something.
    if kind == "Java" {
        has_committed().await;
    }
    let verify = verify(&deployment, "--rate 300 --senders 4 --batch 5").await;
    has_committed().await;
    let started = Instant::now();
    cluster.grow(topic, 6).await;
    deployment.reload(&settings(6)).await;
    deployment.settled().await;
    println!(
        "{kind} {protocol}: settled {:.1?} after partitions were added",
        started.elapsed()
    );
    pause(3.0).await;
    let report = verify.stop().await.passed(kind);
    assert!(
        cluster
            .read(topic)
            .iter()
            .any(|record| record.partition() == 5)
    );
    eventually("every event is processed", async || {
        reader.processed_in_order() == report.count("written")
    })
    .await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_topic_grows_behind_javas_consumer_under_both_protocols() {
    grows_behind("Java", "classic", "{}").await;
    grows_behind("Java", "consumer", "{}").await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_topic_grows_behind_kafka_streams_under_both_protocols() {
    grows_behind("Streams", "classic", "{}").await;
    grows_behind("Streams", "streams", "{}").await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_topic_grows_behind_flink() {
    grows_behind(
        "Flink",
        "none",
        "{groups: [{name: TOPIC-reader, reset: earliest}]}",
    )
    .await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_topic_that_remembers_two_million_ids_moves_within_the_default_hold() {
    let settings = |count: u32| {
        format!("partitions: {count}, delivery: exactly_once, window: 1h, moves: {{}}")
    };
    let deployment = Deployment::start(Cluster::alone().await, 12, 3, &settings(12)).await;
    let Deployment {
        cluster,
        topic,
        replicas,
        ..
    } = &deployment;
    let fill = "--events 2000000 --senders 8 --batch 1000 --keys 10000 --deadline 30s";
    Verify::start(cluster, &urls(replicas), topic, fill)
        .report()
        .await
        .passed("two million ids");
    let verify = verify(&deployment, "--rate 2000 --senders 8 --batch 20").await;
    let started = Instant::now();
    deployment.reload(&settings(7)).await;
    deployment.settled().await;
    println!("two million ids: settled after {:.1?}", started.elapsed());
    writes_flow(replicas).await;
    let report = verify.stop().await.passed("the move");
    assert_eq!(report.count("failed_requests"), 0);
    cluster.delete(topic).await;
}

/// Each replica changes its release just after an edit, while the move is under way.
#[tokio::test]
#[ignore = "slow: scripts/upgrade"]
async fn a_rolling_upgrade_and_its_rollback_in_the_middle_of_moves_keep_the_order() {
    let released = std::env::var_os("KEYWAY_RELEASED_BINARY")
        .expect("this test needs the released build: run scripts/upgrade");
    let settings = |number: usize| {
        format!(
            "partitions: {}, delivery: exactly_once, moves: {{groups: [TOPIC]}}",
            [12, 7, 9, 4][number % 4]
        )
    };
    let mut deployment = Deployment::new(Cluster::alone().await, 12, 2).await;
    for replica in &mut deployment.replicas {
        replica.binary = Some(released.clone());
    }
    let mut deployment = deployment.started(&settings(0)).await;
    let verify = verify(
        &deployment,
        "--rate 1000 --senders 8 --batch 20 --deadline 30s --commit-interval 2s",
    )
    .await;
    let mut number = 0;
    for (binary, signal) in [
        (None, "TERM"),
        (Some(released.clone()), "TERM"),
        (None, "KILL"),
        (Some(released), "KILL"),
    ] {
        for replica in 0..2 {
            number += 1;
            deployment.reload(&settings(number)).await;
            eventually("the move has begun", async || {
                let status = deployment.status(replica).await;
                status["state"] != "waiting"
            })
            .await;
            deployment.replicas[replica].stop(signal).await;
            deployment.replicas[replica].binary = binary.clone();
            deployment.replicas[replica].start().await;
            deployment.settled().await;
            writes_flow(&deployment.replicas).await;
        }
    }
    let report = verify
        .stop()
        .await
        .passed("upgrade and rollback during moves");
    assert_eq!(report.count("written"), report.count("sent"));
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn two_hundred_moves_under_faults() {
    moves_under_faults("delivery: ordered").await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn two_hundred_moves_of_owned_partitions_under_faults() {
    moves_under_faults("delivery: exactly_once, order_by: {field: /number, contiguous: true, wait: 2s, unknown_key: accept}").await;
}

/// `MOVES` sets another number than 200.
async fn moves_under_faults(delivery: &str) {
    let moves: usize = std::env::var("MOVES").map_or(200, |count| count.parse().unwrap());
    let settings = |number: usize| {
        format!(
            "partitions: {}, {delivery}, moves: {{groups: [TOPIC]}}",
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
        deployment.suffer_fault(number).await;
        if number % 5 == 4 {
            pause(fastrand::f64() / 2.0).await;
            deployment.reload(&settings(number - 1)).await;
            deployment.settled().await;
            deployment.reload(&settings(number)).await;
        }
        deployment.settled().await;
    }
    writes_flow(&deployment.replicas).await;
    verify.stop().await.passed(&format!("{moves} moves"));
}
