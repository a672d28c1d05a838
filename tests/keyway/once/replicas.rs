//! Owners on real Kafka.

use std::{ffi::OsString, time::Duration};

use futures_util::future::join_all;
use rdkafka::Message;
use serde_json::json;

use crate::support::{
    cluster::Cluster,
    eventually, free_port,
    gateway::{Gateway, Reply},
    pause,
    proxy::{Proxy, TOO_LARGE, Treatment},
    verify::{Report, Verify, urls, writes_flow},
};

pub const ONCE: &str = "delivery: exactly_once";
const COUNTED: &str = "delivery: exactly_once, order_by: {field: /at/version, contiguous: true, wait: 2s, unknown_key: reject}";

pub struct Replicas {
    pub cluster: Cluster,
    pub topic: String,
    pub replicas: Vec<Gateway>,
    has_owners: bool,
}

impl Replicas {
    pub async fn start(promises: &str) -> Self {
        Self::start_with(promises, 3, None).await
    }

    pub async fn start_with(promises: &str, count: usize, binary: Option<OsString>) -> Self {
        let cluster = Cluster::alone().await;
        let topic = cluster.topic(12).await;
        let mut replicas = Vec::new();
        for _ in 0..count {
            let peers = format!(
                "peers: {{listen: 127.0.0.1:{}, secret: sixteen-characters}}",
                free_port()
            );
            let settings = format!(
                "shutdown_delay: 0s\n{peers}\ntopics: {{{topic}: {{partitions: 12, {promises}}}}}"
            );
            let mut replica = Gateway::new(Some(&cluster.listener(0)), &settings);
            replica.binary = binary.clone();
            replicas.push(replica.started().await);
        }
        let deployment = Self {
            cluster,
            topic,
            replicas,
            has_owners: !promises.is_empty(),
        };
        deployment.settled(0..count).await;
        deployment
    }

    /// Waits until these replicas share the partitions evenly, and have rebuilt them.
    pub async fn settled(&self, running: std::ops::Range<usize>) {
        let share = (12 / running.len()) as f64;
        for replica in self.replicas[running].iter().filter(|_| self.has_owners) {
            eventually("the partitions are shared out", async || {
                replica.metric("keyway_owned_partitions").await == share
            })
            .await;
        }
    }

    /// Removes, kills, freezes and brings back replicas, while `verify` writes.
    /// With `at_least`, also kills brokers, and goes on until that many events are in the log.
    pub async fn under_faults(mut self, options: &str, at_least: i64) -> Report {
        let verify = Verify::until_stopped(
            &self.cluster,
            &self.replicas,
            &self.topic,
            &format!("--deadline 20s --resend {options}"),
        )
        .await;
        for signal in ["TERM", "KILL"] {
            self.replicas[2].stop(signal).await;
            self.settled(0..2).await;
            writes_flow(&self.replicas[..2]).await;
            self.replicas[2].start().await;
            self.settled(0..3).await;
            writes_flow(&self.replicas).await;
        }
        self.replicas[0].signal("STOP");
        pause(7.0).await;
        self.settled(1..3).await;
        self.replicas[0].signal("CONT");
        self.settled(0..3).await;
        writes_flow(&self.replicas).await;
        if at_least > 0 {
            // Each in turn, so that the group's and the transaction coordinators are among them.
            for broker in 1..=3 {
                self.cluster.fault(&format!("kill {broker}"));
                pause(1.0).await;
                writes_flow(&self.replicas).await;
                self.cluster.heal().await;
            }
            for _ in 0..600 {
                if self.cluster.count(&self.topic) >= at_least {
                    break;
                }
                pause(1.0).await;
            }
            writes_flow(&self.replicas).await;
        }
        let report = verify.stop().await;
        self.cluster.delete(&self.topic).await;
        report
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn shuffled_and_repeated_versions_are_written_once_and_in_order_across_takeovers() {
    let report = Replicas::start(COUNTED)
        .await
        .under_faults("--senders 8 --batch 50", 0)
        .await
        .passed("sequence");
    assert_eq!(report.count("written"), report.count("sent"));
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_graceful_stop_fails_no_request_and_ids_outlive_every_replica() {
    let mut deployment = Replicas::start(ONCE).await;
    let records: Vec<_> = (0..50)
        .map(|key| json!({"key": key, "id": "x", "value": 1}))
        .collect();
    let route = format!("{}/records", deployment.topic);
    let body = json!({"records": records});
    let racing = join_all(
        deployment
            .replicas
            .iter()
            .map(|replica| replica.post(&route, &body)),
    )
    .await;
    assert!(
        racing
            .iter()
            .all(|reply| reply.status == 200 && reply.each("offset") == racing[0].each("offset"))
    );
    assert_eq!(deployment.cluster.read(&deployment.topic).len(), 50);

    let verify = Verify::until_stopped(
        &deployment.cluster,
        &deployment.replicas[..2],
        &deployment.topic,
        "--senders 4",
    )
    .await;
    assert_eq!(deployment.replicas[2].stop("TERM").await, Some(0));
    deployment.settled(0..2).await;
    writes_flow(&deployment.replicas[..2]).await;
    assert_eq!(
        verify
            .stop()
            .await
            .passed("handover")
            .count("failed_requests"),
        0
    );

    deployment.replicas[0].stop("KILL").await;
    deployment.replicas[1].stop("KILL").await;
    deployment.replicas[2].start().await;
    deployment.settled(2..3).await;
    let repeat = deployment.replicas[2].post(&route, &body).await;
    assert_eq!(
        (repeat.each("duplicate"), repeat.each("offset")),
        (json!(vec![true; 50]), racing[0].each("offset"))
    );

    let settings = std::fs::read_to_string(deployment.replicas[2].path("keyway.yaml")).unwrap();
    let peers = settings
        .split("peers: {listen: ")
        .nth(1)
        .unwrap()
        .split(',')
        .next()
        .unwrap();
    let forged = deployment.replicas[2]
        .client
        .post(format!("http://{peers}/v1/forward/{}", deployment.topic))
        .header("keyway-peer", "00 00");
    Reply::of(forged.body("x"))
        .await
        .refused(401, "unauthenticated", "peers.secret");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn timestamps_shuffled_within_the_wait_come_out_sorted() {
    let deployment =
        Replicas::start("order_by: {field: /time, wait: 3s, unknown_key: accept}").await;
    let route = format!("{}/events?key=k", deployment.topic);
    let mut times = Vec::from_iter((0..48).map(|n| format!("2026-01-01T00:00:{n:02}.5Z")));
    let sorted: Vec<_> = times
        .iter()
        .map(|time| json!({"time": time}).to_string())
        .collect();
    fastrand::Rng::with_seed(1).shuffle(&mut times);
    let sent = times
        .iter()
        .zip(deployment.replicas.iter().cycle())
        .map(|(time, replica)| replica.post(&route, json!({"time": time})));
    assert!(join_all(sent).await.iter().all(|reply| reply.status == 200));
    let stored = deployment.cluster.read(&deployment.topic);
    assert_eq!(
        stored
            .iter()
            .map(|record| record.payload_view::<str>().unwrap().unwrap())
            .collect::<Vec<_>>(),
        sorted
    );
    Verify::start(
        &deployment.cluster,
        &urls(&deployment.replicas),
        &deployment.topic,
        "--events 1600",
    )
    .report()
    .await
    .passed("sorted");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_owner_behind_a_lying_proxy_writes_each_event_once() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    let proxy = Proxy::start(&cluster, 1);
    let settings = format!("topics: {{{topic}: {{partitions: 12, {ONCE}}}}}");
    let gateways = [cluster.proxied_gateway(&settings).await];
    let verify = Verify::until_stopped(&cluster, &gateways, &topic, "--senders 8 --batch 20").await;
    proxy.plan.lock().spoiled = 50;
    eventually("the faults have bitten", async || {
        proxy.plan.lock().faults > 60
    })
    .await;
    proxy.plan.lock().script = vec![
        Treatment::Answer(TOO_LARGE),
        Treatment::Late(Duration::from_millis(400)),
    ];
    eventually("the refusal is out", async || {
        proxy.plan.lock().script.is_empty()
    })
    .await;
    proxy.plan.lock().spoiled = 0;
    writes_flow(&gateways).await;
    let report = verify.stop().await.passed("exactly once behind the proxy");
    assert_eq!(report.count("unknown"), 0);
    // The refusal is final if it happens to meet a batch of one event, which cannot be halved.
    assert!(report.count("not_written") <= 1);
    cluster.delete(&topic).await;
}
