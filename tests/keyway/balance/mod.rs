//! Topics that balance themselves.

mod slow;

use std::cell::Cell;

use serde_json::{Value, json};

use crate::{
    moves::Deployment,
    support::{assert_contains, cluster::Cluster, eventually, keyway, pause},
};

const KEYS: usize = 10_000;

/// A caller whose keys follow Zipf's law, and which sends again whatever is not written.
struct Zipf {
    prefix: &'static str,
    /// For each key, the share of it and all before it.
    cumulative: Vec<f64>,
    next_numbers: Vec<u64>,
    refused: u64,
    rng: fastrand::Rng,
}

impl Zipf {
    fn new(prefix: &'static str, exponent: f64) -> Self {
        let mut cumulative = vec![0.0; KEYS];
        let mut sum = 0.0;
        for (rank, below) in (1..).zip(&mut cumulative) {
            sum += f64::from(rank).powf(-exponent);
            *below = sum;
        }
        Self {
            prefix,
            cumulative: cumulative.iter().map(|below| below / sum).collect(),
            next_numbers: vec![0; KEYS],
            refused: 0,
            rng: fastrand::Rng::with_seed(1),
        }
    }

    fn sent(&self) -> u64 {
        self.next_numbers.iter().sum()
    }

    async fn send(&mut self, urls: &[String], rate: u64, goes_on: impl Fn() -> bool) {
        let client = crate::support::gateway::client().build().unwrap();
        let mut urls = urls.iter().cycle();
        while goes_on() {
            let record = |_| {
                let draw = self.rng.f64();
                let rank = self
                    .cumulative
                    .partition_point(|&below| below < draw)
                    .min(KEYS - 1);
                self.next_numbers[rank] += 1;
                let (key, number) = (
                    format!("{}{rank}", self.prefix),
                    self.next_numbers[rank] - 1,
                );
                json!({"key": key, "id": number.to_string(), "value": format!("run/{key}/{number}/")})
            };
            let body = json!({"records": Value::from_iter((0..rate / 10).map(record))}).to_string();
            let deliver = async {
                // A killed replica refuses connections, which is no refusal of the request.
                loop {
                    match client
                        .post(urls.next().unwrap())
                        .body(body.clone())
                        .send()
                        .await
                    {
                        Ok(answer) if answer.status() == 200 => break,
                        answer => self.refused += u64::from(answer.is_ok()),
                    }
                }
            };
            tokio::join!(deliver, pause(0.1));
        }
    }
}

impl Deployment {
    fn record_urls(&self) -> Vec<String> {
        self.replicas
            .iter()
            .map(|replica| replica.url(&format!("/v1/topics/{}/records", self.topic)))
            .collect()
    }

    /// Each key's partition, by a dry run.
    async fn homes(&self, prefix: &str) -> Vec<u64> {
        let records = Value::from_iter(
            (0..KEYS).map(|rank| json!({"key": format!("{prefix}{rank}"), "id": "0", "value": 1})),
        );
        let routed = self.replicas[0]
            .post(
                &format!("{}/records?dry_run=true", self.topic),
                json!({"records": records}),
            )
            .await;
        routed
            .each("partition")
            .as_array()
            .unwrap()
            .iter()
            .map(|home| home.as_u64().unwrap())
            .collect()
    }
}

/// The busiest partition over the floor, which is the hottest key's load or the mean.
fn over_floor(cumulative: &[f64], homes: &[u64], partitions: i32) -> f64 {
    let mut loads = vec![0.0; partitions as usize];
    for (rank, &home) in homes.iter().enumerate() {
        loads[home as usize] +=
            cumulative[rank] - rank.checked_sub(1).map_or(0.0, |before| cumulative[before]);
    }
    loads.into_iter().fold(0.0, f64::max) / cumulative[0].max(1.0 / f64::from(partitions))
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_dry_run_moves_nothing_and_a_round_outlasts_a_restart() {
    let settings = |routing: &str| {
        format!("partitions: 4, delivery: exactly_once, overflow: {{}}, routing: {{{routing}}}")
    };
    let mut deployment = Deployment::start(Cluster::shared().await, 4, 2, &settings("")).await;
    let hashed = deployment.homes("k").await;
    deployment
        .reload(&settings("policy: balanced, dry_run: true"))
        .await;
    let mut load = Zipf::new("k", 1.2);
    let has_balanced = Cell::new(false);
    let operate = async {
        eventually("a round is due", async || {
            deployment.status(0).await["next_round"].is_string()
        })
        .await;
        assert_eq!(deployment.homes("k").await, hashed);
        deployment.reload(&settings("policy: balanced")).await;
        eventually("a round has begun", async || {
            deployment.status(0).await["rounds"].is_array()
        })
        .await;
        deployment.settled().await;
        has_balanced.set(true);
    };
    let urls = deployment.record_urls();
    tokio::join!(load.send(&urls, 500, || !has_balanced.get()), operate);
    deployment
        .reload(&settings("policy: balanced, dry_run: true"))
        .await;
    deployment.settled().await;
    let balanced = deployment.homes("k").await;
    assert!(over_floor(&load.cumulative, &balanced, 4) < over_floor(&load.cumulative, &hashed, 4));
    assert_eq!((balanced[0], load.refused), (hashed[0], 0));
    assert_eq!(
        deployment.cluster.read(&deployment.topic).len() as u64,
        load.sent()
    );

    for replica in &mut deployment.replicas {
        replica.stop("TERM").await;
    }
    for replica in &mut deployment.replicas {
        replica.start().await;
    }
    deployment.settled().await;
    assert_eq!(deployment.homes("k").await, balanced);
    let rank = (0..KEYS)
        .find(|&rank| balanced[rank] != hashed[rank])
        .unwrap();
    let options = format!(
        "--config {} --topic {}",
        deployment.replicas[0].path("keyway.yaml").display(),
        deployment.topic
    );
    assert_contains(
        &keyway(&format!("find {options} k{rank}"), &[]).out,
        &format!("in force puts the key in partition {}", balanced[rank]),
    );
    let plan: Value =
        serde_json::from_str(&keyway(&format!("plan {options} --json"), &[]).out).unwrap();
    assert_eq!(plan["fingerprint"], deployment.status(0).await["from"]);

    deployment.reload(&settings("")).await;
    deployment.settled().await;
    assert_eq!(deployment.homes("k").await, hashed);
}
