//! Moves behind minutes of lag, floods in front of slow groups, and many deferrals under faults.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rdkafka::{
    Message,
    consumer::{BaseConsumer, Consumer},
};
use serde_json::{Value, json};

use crate::{
    moves::{Deployment, JavaGroup, Processed, count_in_order},
    support::{
        cluster::Cluster,
        eventually, pause,
        verify::{Verify, writes_flow},
    },
};

/// A Java group and a librdkafka group with their default settings, each of whose members takes `work` over a record.
struct Groups {
    java: JavaGroup,
    librdkafka: Arc<Mutex<Vec<Processed>>>,
}

impl Groups {
    /// The topic has three partitions.
    async fn start(deployment: &Deployment, members: usize, work: Duration) -> Self {
        let Deployment { cluster, topic, .. } = deployment;
        let java = JavaGroup::working(cluster, topic, &format!("{topic}-java"), work, members);
        let librdkafka = Arc::<Mutex<Vec<Processed>>>::default();
        for _ in 0..members {
            let mut settings = cluster.settings();
            settings
                .set("group.id", topic)
                .set("auto.offset.reset", "earliest")
                .set("topic.metadata.refresh.interval.ms", "2000");
            let consumer: BaseConsumer = settings.create().unwrap();
            consumer.subscribe(&[topic]).unwrap();
            let processed = Arc::downgrade(&librdkafka);
            std::thread::spawn(move || {
                while processed.strong_count() > 0 {
                    let Some(Ok(record)) = consumer.poll(Duration::from_millis(100)) else {
                        continue;
                    };
                    std::thread::sleep(work);
                    let now = jiff::Timestamp::now().as_millisecond();
                    let line = format!(
                        "{}/{}",
                        String::from_utf8_lossy(record.payload().unwrap()),
                        now - record.timestamp().to_millis().unwrap()
                    );
                    processed
                        .upgrade()
                        .inspect(|processed| processed.lock().push(Processed::parse(&line)));
                }
            });
        }
        eventually("the Java group has committed", async || {
            cluster.has_committed(&format!("{topic}-java"), topic, 3)
        })
        .await;
        Self { java, librdkafka }
    }

    /// What each group has processed, once it has processed all, each key's in order. With the time that took.
    async fn finish(
        &self,
        count: u64,
        started: Instant,
    ) -> [(&'static str, Duration, Vec<Processed>); 2] {
        let wait = async |name, processed: &dyn Fn() -> Vec<Processed>| loop {
            let processed = processed();
            if count_in_order(&processed) == count {
                return (name, started.elapsed(), processed);
            }
            assert!(
                started.elapsed() < Duration::from_secs(1200),
                "{name} does not finish"
            );
            pause(1.0).await;
        };
        let (of_java, of_librdkafka) =
            (|| self.java.processed(), || self.librdkafka.lock().clone());
        tokio::join!(wait("Java", &of_java), wait("librdkafka", &of_librdkafka)).into()
    }
}

/// Sends a tenant's events at a steady rate over `keys` keys, until `goes_on` says no.
/// Gives their number, and the slowest answer's time.
async fn send(
    deployment: &Deployment,
    tenant: &str,
    keys: u64,
    rate: u64,
    goes_on: impl Fn() -> bool,
) -> (u64, Duration) {
    let started = Instant::now();
    let (mut sent, mut slowest) = (0, Duration::ZERO);
    for replica in deployment.replicas.iter().cycle().take_while(|_| goes_on()) {
        pause(0.05).await;
        let due = (started.elapsed().as_secs_f64() * rate as f64) as u64;
        let record = |number: u64| {
            let key = format!("{tenant}.{}", number % keys);
            json!({"key": key, "value": format!("run/{key}/{}/", number / keys), "headers": [{"name": "tenant", "value": tenant}, {"name": "order", "value": (number % keys).to_string()}]})
        };
        if due > sent {
            let asked = Instant::now();
            replica
                .post(
                    &format!("{}/records", deployment.topic),
                    json!({"records": Value::from_iter((sent..due).map(record))}),
                )
                .await
                .ok();
            slowest = slowest.max(asked.elapsed());
            sent = due;
        }
    }
    (sent, slowest)
}

/// Each partition gets a member that takes 100 events a second. The edit comes when the groups are two minutes behind, and the load goes on.
async fn moves_behind_lag(tenant: &str, keys: u64, rate: u64, partitions: usize, routing: &str) {
    let settings = |routing: &str| {
        format!(
            "{routing}, moves: {{groups: [TOPIC-java, {{name: TOPIC, reset: earliest}}]}}, overflow: {{}}"
        )
    };
    let deployment =
        Deployment::start(Cluster::shared().await, 3, 3, &settings("partitions: 3")).await;
    let groups = Groups::start(&deployment, partitions, Duration::from_millis(10)).await;
    let started = Instant::now();
    let has_settled = std::cell::Cell::new(false);
    let edit = async {
        let mut lag = 0;
        while lag < 12_000 {
            pause(1.0).await;
            let skew = deployment.replicas[0]
                .admin(&format!("/v1/topics/{}/skew?scope=fleet", deployment.topic))
                .await
                .ok();
            let lags = skew["partitions"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|load| load["lag"][&deployment.topic].as_u64());
            lag = lags.max().unwrap_or(0);
        }
        let edited = Instant::now();
        deployment.cluster.grow(&deployment.topic, partitions).await;
        deployment.reload(&settings(routing)).await;
        while deployment.status(0).await["state"] != "settled" {
            assert!(
                edited.elapsed() < Duration::from_secs(600),
                "{}",
                deployment.status(0).await
            );
            pause(0.25).await;
        }
        println!(
            "{tenant}: behind {lag} records, which take {} s to read, settled after {:.1?}",
            lag / 100,
            edited.elapsed()
        );
        has_settled.set(true);
    };
    // The load falls once it can no longer add to the lag of the old partitions, so that the groups can finish.
    let is_deferred = std::cell::Cell::new(false);
    let watch = async {
        while deployment.overflow().await["queues"][0]["events"].as_u64() < Some(1000) {
            pause(0.5).await;
        }
        is_deferred.set(true);
    };
    let (load, trickle, (), ()) = tokio::join!(
        send(&deployment, tenant, keys, rate, || !is_deferred.get()),
        send(&deployment, "other", 50, 20, || !has_settled.get()),
        edit,
        watch
    );
    println!(
        "{tenant}: the slowest answer took {:.2?}",
        load.1.max(trickle.1)
    );
    groups.finish(load.0 + trickle.0, started).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_hot_key_is_isolated_behind_two_minutes_of_lag() {
    let isolated = "partitions: 4, routing: {policy: rules, rules: [{when: {key: {equals: hot.0}}, partition: 3}], otherwise: {partitions: [0, 1, 2]}}";
    moves_behind_lag("hot", 1, 200, 4, isolated).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_topic_grows_behind_two_minutes_of_lag() {
    moves_behind_lag("many", 1000, 600, 6, "partitions: 6").await;
}

/// One tenant sends 1,000 events a second for so many seconds, and four others send 5 each until that has been processed.
async fn flood(what: &str, pace: &str, work: Duration, seconds: u64) {
    let settings = format!("partitions: 3, key: '{{header:tenant}}.{{header:order}}', {pace}");
    let deployment = Deployment::start(Cluster::shared().await, 3, 3, &settings).await;
    let groups = Groups::start(&deployment, 3, work).await;
    let started = Instant::now();
    let is_done = std::cell::Cell::new(false);
    let loud = async {
        let (sent, slowest) = send(&deployment, "loud", 300, 1000, || {
            started.elapsed() < Duration::from_secs(seconds)
        })
        .await;
        let count = |processed: &[Processed]| {
            processed
                .iter()
                .filter(|event| event.key.starts_with("loud"))
                .count() as u64
        };
        let mut took = [None; 2];
        while took.contains(&None) {
            assert!(started.elapsed() < Duration::from_secs(600));
            for (took, count) in took.iter_mut().zip([
                count(&groups.java.processed()),
                count(&groups.librdkafka.lock()),
            ]) {
                *took = took.or((count >= sent).then(|| started.elapsed()));
            }
            pause(1.0).await;
        }
        println!(
            "{what}: Java and librdkafka had processed the flood after {took:.0?}; the slowest answer took {slowest:.2?}"
        );
        is_done.set(true);
        sent
    };
    let quiet =
        ["a", "b", "c", "d"].map(|tenant| send(&deployment, tenant, 10, 5, || !is_done.get()));
    let (loud, quiet) = tokio::join!(loud, futures_util::future::join_all(quiet));
    for (name, _, processed) in groups
        .finish(
            loud + quiet.iter().map(|(sent, _)| sent).sum::<u64>(),
            started,
        )
        .await
    {
        let (of_loud, of_others): (Vec<_>, Vec<_>) = processed
            .iter()
            .partition(|event| event.key.starts_with("loud"));
        let worst = |events: &[&Processed]| events.iter().map(|event| event.delay).max().unwrap();
        let last = &of_loud[of_loud.len() - 1000..];
        println!(
            "{what}, {name}: the others waited at most {:.1?}, the flood {:.1?}, and its last 1,000 events {:.1?}",
            worst(&of_others),
            worst(&of_loud),
            worst(last)
        );
    }
}

const PACE: &str = "pace: {by: '{header:tenant}', rate: 100}";

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_flood_without_pace_delays_everyone() {
    flood("without pace", "", Duration::from_millis(15), 20).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_flood_with_pace_delays_only_itself() {
    flood("with pace", PACE, Duration::from_millis(15), 20).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn a_flood_that_the_groups_can_take_catches_up() {
    flood("fast groups", PACE, Duration::ZERO, 40).await;
}

/// Every move is a deferral, and the hot key is deferred by `pace` throughout. `MOVES` sets another number than 200.
async fn deferrals_under_faults(delivery: &str, isolation: &str) {
    let moves: usize = std::env::var("MOVES").map_or(200, |count| count.parse().unwrap());
    let settings = |number: usize| {
        format!(
            "partitions: {}, {delivery}, moves: {{groups: [TOPIC]}}, pace: {{rate: 300}}",
            [12, 7, 9, 4][number % 4]
        )
    };
    let mut deployment = Deployment::start(Cluster::alone().await, 12, 3, &settings(0)).await;
    let options = format!(
        "--group {} --rate 1000 --senders 8 --batch 20 --hot-key hot --deadline 30s --commit-interval 200ms --isolation {isolation}",
        deployment.topic
    );
    let verify = Verify::until_stopped(
        &deployment.cluster,
        &deployment.replicas,
        &deployment.topic,
        &options,
    )
    .await;
    for number in 1..=moves {
        deployment.reload(&settings(number)).await;
        eventually("the keys are deferred", async || {
            deployment.status(0).await["state"] != "waiting"
        })
        .await;
        pause(fastrand::f64() / 4.0).await;
        if number % 5 == 4 {
            deployment.reload(&settings(number - 1)).await;
            deployment.settled().await;
            deployment.reload(&settings(number)).await;
        }
        deployment.suffer_fault(number).await;
        deployment.settled().await;
    }
    writes_flow(&deployment.replicas).await;
    let report = verify.stop().await.passed(&format!("{moves} deferrals"));
    assert!(report.count("deferred") > report.count("written") / 4);
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn two_hundred_deferrals_under_faults() {
    deferrals_under_faults("delivery: ordered", "read_uncommitted").await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn two_hundred_deferrals_of_owned_partitions_under_faults() {
    deferrals_under_faults("delivery: exactly_once", "read_committed").await;
}
