//! Many events in each of the ways to write, while the proxy spoils batches and processes are killed in turn.

use std::{collections::HashSet, time::Duration};

use crate::support::{
    cluster::Cluster,
    free_port,
    gateway::Gateway,
    pause,
    proxy::Proxy,
    verify::{Verify, urls, writes_flow},
};

const NEAR: Duration = Duration::ZERO;
const DISTANT: Duration = Duration::from_millis(5);
const PLAIN: &str = "";
const ONCE: &str = "delivery: exactly_once, window_memory: 2GiB";
const COUNTED: &str = "delivery: exactly_once, window_memory: 2GiB, \
    order_by: {field: /at/version, contiguous: true, wait: 2s, unknown_key: reject}";
const SECONDS_BETWEEN_KILLS: u32 = 15;

struct Run {
    name: &'static str,
    settings: &'static str,
    distance: Duration,
    events: u64,
    /// The most events in a request.
    batch: u32,
    /// Of a thousand batches, how many the proxy spoils.
    spoiled: u32,
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn batches_that_overlap_on_the_way_to_a_distant_broker_keep_every_promise() {
    let run = Run {
        name: "distant",
        settings: PLAIN,
        distance: DISTANT,
        events: 40_000,
        batch: 50,
        spoiled: 20,
    };
    run.judge(1).await;
}

mod slow {
    use super::*;

    #[tokio::test]
    #[ignore = "slow: scripts/faults"]
    async fn a_hundred_million_events_across_the_modes() {
        let first_seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        // Each run has a topic of its own, since a killed broker takes minutes to recover a larger log.
        let plain = [
            ("plain", PLAIN, NEAR, 10_000_000),
            ("plain, distant", PLAIN, DISTANT, 10_000_000),
        ];
        let mut runs = plain.repeat(4);
        runs.extend([
            ("order_by", COUNTED, NEAR, 2_000_000),
            ("exactly_once, distant", ONCE, DISTANT, 6_000_000),
            ("exactly_once", ONCE, NEAR, 12_000_000),
        ]);
        let mut sent = 0;
        for (seed, (name, settings, distance, events)) in (first_seed..).zip(runs) {
            let run = Run {
                name,
                settings,
                distance,
                events,
                batch: 4000,
                spoiled: 3,
            };
            sent += run.judge(seed).await;
        }
        println!("across the modes: {sent} events");
        assert!(sent >= 100_000_000);
    }
}

impl Run {
    /// Returns how many events were sent.
    async fn judge(&self, seed: u64) -> u64 {
        let cluster = Cluster::alone().await;
        let topic = cluster.topic(12).await;
        let proxy = Proxy::start(&cluster, seed);
        proxy.plan.lock().distance = self.distance;
        let mut replicas = Vec::new();
        for _ in 0..2 {
            let settings = format!(
                "shutdown_delay: 0s\npeers: {{listen: 127.0.0.1:{}, secret: sixteen-characters}}\n\
                 topics: {{{topic}: {{partitions: 12, {}}}}}",
                free_port(),
                self.settings
            );
            replicas.push(cluster.proxied_gateway(&settings).await);
        }
        let options = format!(
            "--events {} --batch {} --event-bytes 80 --senders 24 --duration 30m --deadline 30s --seed {seed}",
            self.events, self.batch
        );
        let mut verify = Verify::start(&cluster, &urls(&replicas), &topic, &options);
        writes_flow(&replicas).await;
        proxy.plan.lock().spoiled = self.spoiled;
        let kills = kill_in_turn(&cluster, &mut replicas, &mut verify, seed).await;
        let report = verify.report().await.passed(self.name);

        let (faults, producer_ids) = {
            let plan = proxy.plan.lock();
            let ids: HashSet<_> = plan.batches.iter().map(|batch| batch.0).collect();
            (plan.faults, ids.len())
        };
        println!(
            "{}: {faults} batches spoiled, {kills} kills, {producer_ids} producer ids",
            self.name
        );
        assert!(faults > 0, "the faults did not bite");
        if self.settings == PLAIN && self.distance == DISTANT {
            assert!(
                producer_ids > replicas.len() + kills,
                "no batches overlapped"
            );
        }
        cluster.delete(&topic).await;
        report.count("sent")
    }
}

/// Kills a broker, then a replica, and so on until `verify` has finished. Returns how often.
async fn kill_in_turn(
    cluster: &Cluster,
    replicas: &mut [Gateway],
    verify: &mut Verify,
    seed: u64,
) -> usize {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut kills = 0;
    loop {
        for _ in 0..SECONDS_BETWEEN_KILLS {
            if !verify.is_running() {
                return kills;
            }
            pause(1.0).await;
        }
        if kills % 2 == 0 {
            cluster.fault(&format!("kill {}", rng.u8(1..=3)));
            cluster.heal().await;
        } else {
            let replica = &mut replicas[rng.usize(..replicas.len())];
            replica.stop("KILL").await;
            replica.start().await;
        }
        kills += 1;
    }
}
