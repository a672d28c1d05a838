//! Groups that the file does not list, and what counts as proof that one will read a new partition.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rdkafka::{
    Message,
    consumer::{BaseConsumer, Consumer},
};

use super::{Deployment, commit, pinned};
use crate::support::{cluster::Cluster, eventually};

/// An application on librdkafka with the default offset reset, which is busy for 10 s whenever it has caught up.
struct SlowPoller {
    values: Arc<Mutex<Vec<String>>>,
    is_stopped: Arc<AtomicBool>,
}

impl SlowPoller {
    fn start(deployment: &Deployment) -> Self {
        let mut settings = deployment.cluster.settings();
        settings
            .set("group.id", &deployment.topic)
            .set("topic.metadata.refresh.interval.ms", "500")
            .set("auto.commit.interval.ms", "1000");
        let consumer: BaseConsumer = settings.create().unwrap();
        consumer.subscribe(&[&deployment.topic]).unwrap();
        let poller = Self {
            values: Arc::default(),
            is_stopped: Arc::default(),
        };
        let values = poller.values.clone();
        let is_stopped = poller.is_stopped.clone();
        std::thread::spawn(move || {
            while !is_stopped.load(Relaxed) {
                match consumer.poll(Duration::from_secs(1)) {
                    Some(Ok(record)) => values
                        .lock()
                        .push(String::from_utf8_lossy(record.payload().unwrap()).into()),
                    None if !values.lock().is_empty() => {
                        std::thread::sleep(Duration::from_secs(10))
                    }
                    _ => {}
                }
            }
        });
        poller
    }
}

impl Drop for SlowPoller {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_slow_poller_with_the_default_reset_skips_nothing_when_the_topic_grows() {
    let settings = |count: u32| format!("partitions: {count}, moves: {{}}");
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, &settings(2)).await;
    commit(&deployment, &[0, 0]).await;
    let poller = SlowPoller::start(&deployment);
    deployment.deliver(0, "first", "first".into()).await;
    eventually("the group reads", async || !poller.values.lock().is_empty()).await;

    deployment.cluster.grow(&deployment.topic, 4).await;
    deployment.reload(&settings(4)).await;
    deployment.settled().await;
    let mut on_new_partitions = 0;
    for number in 0..40 {
        let result = deployment
            .deliver(0, &format!("key-{number}"), number.into())
            .await;
        on_new_partitions += u32::from(result["partition"].as_u64() > Some(1));
    }
    assert!(on_new_partitions > 0);
    eventually("every event is delivered", async || {
        poller.values.lock().len() >= 41
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_group_that_is_not_listed_is_waited_for_unless_it_is_ignored() {
    let settings =
        |partition, moves: &str| format!("{}, moves: {{hold: 1s, {moves}}}", pinned(partition));
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, &settings(0, "")).await;
    deployment.home(0, "x").await;
    commit(&deployment, &[0, 0]).await;
    deployment.reload(&settings(1, "")).await;
    deployment
        .waits_for(&format!(
            "the group `{}` has 1 record left",
            deployment.topic
        ))
        .await;

    deployment.reload(&settings(1, "ignore: ['t*']")).await;
    deployment.settled().await;
    assert_eq!(deployment.home(0, "x").await, 1);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_change_during_a_pause_waits_for_the_groups_too() {
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, &pinned(0)).await;
    deployment.home(0, "x").await;
    commit(&deployment, &[0, 0]).await;
    deployment
        .reload(&format!("{}, paused: true", pinned(0)))
        .await;
    deployment
        .reload(&format!("{}, paused: true", pinned(1)))
        .await;
    deployment.waits_for("has 1 record left").await;
    deployment.reload(&pinned(1)).await;
    let early = deployment.replicas[0]
        .post(&deployment.events("x"), 2)
        .await;
    early.refused(503, "moving", "nothing was written");

    commit(&deployment, &[1, 0]).await;
    deployment.settled().await;
    assert_eq!(deployment.home(0, "x").await, 1);
}
