//! Outages, many topics and upgrades. `scripts/faults` runs these on a release build and shows their figures.

use std::time::{Duration, Instant};

use crate::once::{
    replicas::{ONCE, Replicas},
    topics::send,
};
use crate::support::{
    cluster::Cluster,
    eventually,
    gateway::Gateway,
    pause,
    proxy::Proxy,
    verify::{Verify, writes_flow},
};

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn an_owner_is_back_within_ten_seconds_of_an_outage() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    let mut proxy = Proxy::start(&cluster, 1);
    let gateway = cluster
        .proxied_gateway(&format!(
            "request_timeout: 1s\ntopics: {{{topic}: {{partitions: 12, {ONCE}}}}}"
        ))
        .await;
    eventually("it serves", async || {
        send(&gateway, &topic, "0").await.status == 200
    })
    .await;
    for seconds in [15.0, 40.0] {
        drop(proxy);
        pause(seconds).await;
        proxy = Proxy::start(&cluster, 1);
        let ended = Instant::now();
        eventually("it serves again", async || {
            send(&gateway, &topic, &seconds.to_string()).await.status == 200
        })
        .await;
        println!(
            "connections refused for {seconds} s: back after {:.1?}",
            ended.elapsed()
        );
    }
    assert_eq!(cluster.values(&topic), ["0", "15", "40"]);
    cluster.delete(&topic).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn three_hundred_idle_topics_are_owned_without_threads() {
    const TOPICS: usize = 300;
    const PARTITIONS: usize = 3;
    let cluster = Cluster::alone().await;
    let names = cluster.many_topics(TOPICS, PARTITIONS as i32).await;
    let entries: String = names
        .iter()
        .map(|name| format!("\n  {name}: {{partitions: {PARTITIONS}, {ONCE}}}"))
        .collect();
    for group in [format!("owner_group: {}", names[0]), String::new()] {
        let started = Instant::now();
        let kafka = format!("{}, {group}", cluster.listener(0));
        let mut gateway = Gateway::new(
            Some(&kafka),
            &format!("shutdown_delay: 0s\ntopics:{entries}"),
        )
        .started()
        .await;
        while gateway.metric("keyway_owned_partitions").await < (TOPICS * PARTITIONS) as f64 {
            assert!(
                started.elapsed() < Duration::from_secs(120),
                "the topics were not owned"
            );
            pause(1.0).await;
        }
        let took = started.elapsed();
        pause(10.0).await;
        let threads = gateway.process_status("Threads");
        let peak_mib = gateway.process_status("VmHWM") / 1024;
        let descriptors = gateway.metric("process_open_fds").await;
        println!(
            "{TOPICS} topics, `{group:.11}`: owned after {took:.1?}, {threads} threads, {peak_mib} MiB, {descriptors} descriptors"
        );
        assert!(threads < 50 && peak_mib < 150);
        // Each group's heartbeat takes a connection, and they may all be sent at once.
        let groups = if group.is_empty() { TOPICS } else { 1 };
        assert!(descriptors < (150 + groups) as f64);
        gateway.stop("TERM").await;
    }
    for name in &names {
        cluster.delete(name).await;
    }
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn an_owner_frozen_for_forty_seconds_writes_nothing_twice_even_of_last_year() {
    for dating in ["", "--backdate 1year"] {
        let deployment = Replicas::start(ONCE).await;
        deployment
            .cluster
            .set(&deployment.topic, "retention.ms", "-1")
            .await;
        for replica in &deployment.replicas {
            let knows = async || {
                replica
                    .get(&format!("/topics/{}", deployment.topic))
                    .await
                    .json["configs"]["retention.ms"]
                    == "-1"
            };
            eventually("the retention is known", knows).await;
        }
        let options = format!("--isolation read_uncommitted --deadline 60s --senders 8 {dating}");
        let verify = Verify::until_stopped(
            &deployment.cluster,
            &deployment.replicas,
            &deployment.topic,
            &options,
        )
        .await;
        deployment.replicas[0].signal("STOP");
        pause(40.0).await;
        deployment.replicas[0].signal("CONT");
        deployment.settled(0..3).await;
        writes_flow(&deployment.replicas).await;
        let report = verify
            .stop()
            .await
            .passed(&format!("frozen owner {dating}"));
        assert_eq!(report.count("written"), report.count("sent"));
        deployment.cluster.delete(&deployment.topic).await;
    }
}

/// `scripts/upgrade` builds the released commit and runs this.
#[tokio::test]
#[ignore = "slow: scripts/upgrade"]
async fn a_rolling_upgrade_and_its_rollback_write_each_id_once() {
    let released = std::env::var_os("KEYWAY_RELEASED_BINARY")
        .expect("this test needs the released build: run scripts/upgrade");
    let mut deployment = Replicas::start_with(ONCE, 2, Some(released.clone())).await;
    let verify = Verify::until_stopped(
        &deployment.cluster,
        &deployment.replicas,
        &deployment.topic,
        "--deadline 30s --senders 8",
    )
    .await;
    for (binary, signal) in [
        (None, "TERM"),
        (Some(released.clone()), "TERM"),
        (None, "KILL"),
        (Some(released), "KILL"),
    ] {
        for replica in 0..2 {
            deployment.replicas[replica].stop(signal).await;
            deployment.replicas[replica].binary = binary.clone();
            deployment.replicas[replica].start().await;
            deployment.settled(0..2).await;
            writes_flow(&deployment.replicas).await;
            // Both releases serve side by side for a while, forwarding to each other.
            pause(2.0).await;
        }
    }
    let report = verify.stop().await.passed("upgrade and rollback");
    assert_eq!(report.count("written"), report.count("sent"));
    deployment.cluster.delete(&deployment.topic).await;
}
