//! Moves and changes that meet a silent replica, a topic that does not fit, or a fleet topic that is lost.

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::json;

use super::{Deployment, commit, pinned, two_keys_on};
use crate::support::{cluster::Cluster, eventually, gateway::Reply, pause};

fn with_moves(routing: &str) -> String {
    format!("{routing}, moves: {{groups: []}}")
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn no_key_moves_while_a_replica_without_moves_may_be_alive() {
    let mut deployment = Deployment::new(Cluster::shared().await, 2, 2).await;
    deployment.lease = "1s";
    let deployment = deployment.started(&pinned(0)).await;
    let frozen = &deployment.replicas[1];
    assert_eq!(deployment.home(1, "a").await, 0);
    frozen.signal("STOP");
    pause(2.0).await;
    deployment.edit_one(0, &with_moves(&pinned(1)));
    pause(4.0).await;

    let waiting = tokio::spawn(Reply::of(frozen.request(&deployment.events("a"), "1")));
    let meanwhile = deployment.home(0, "a").await;
    frozen.signal("CONT");
    assert_eq!(
        waiting.await.unwrap().ok()["results"][0]["partition"],
        meanwhile
    );
    assert_eq!(meanwhile, 0);
    deployment.edit(&with_moves(&pinned(1)));
    eventually("the key has moved", async || {
        deployment.home(1, "a").await == 1
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_routing_that_does_not_fit_is_never_in_force() {
    let mut deployment = Deployment::new(Cluster::shared().await, 4, 1).await;
    deployment.edit(&with_moves("partitions: 40"));
    deployment.replicas[0].start().await;
    let refused = deployment.replicas[0]
        .post(&deployment.events("a"), 1)
        .await;
    refused.refused(503, "topic_unavailable", "it has 4 partitions");
    deployment.reload(&with_moves("partitions: 4")).await;
    assert_eq!(
        deployment.deliver(0, "a", json!(1)).await["status"],
        "written"
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_followed_topic_that_is_made_again_smaller_is_served() {
    let deployment = Deployment::start(Cluster::shared().await, 4, 1, "partitions: follow").await;
    deployment.deliver(0, "a", json!(1)).await;
    deployment.recreate(1).await;
    eventually("the key is on the only partition", async || {
        deployment.deliver(0, "d", json!(1)).await["partition"] == 0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_move_waits_only_for_partitions_that_keys_leave_and_can_be_called_off() {
    let settings = |x, y| {
        format!(
            "{}, moves: {{groups: [TOPIC], hold: 1s}}",
            two_keys_on(x, y)
        )
    };
    let deployment = Deployment::start(Cluster::shared().await, 4, 1, &settings(1, 2)).await;
    deployment.home(0, "x").await;
    commit(&deployment, &[0, 0, 0, 0]).await;
    deployment.reload(&settings(3, 2)).await;
    deployment
        .waits_for("1 record left to read on partition 1")
        .await;
    deployment.reload(&settings(1, 2)).await;
    deployment.settled().await;
    assert_eq!(deployment.home(0, "x").await, 1);

    // The group is still behind on the partition of x, which stays.
    deployment.reload(&settings(1, 3)).await;
    deployment.settled().await;
    assert_eq!(deployment.home(0, "y").await, 3);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn no_pattern_reaches_a_fleet_topic_and_a_foreign_record_there_is_ignored() {
    let deployment =
        Deployment::start(Cluster::shared().await, 1, 1, &with_moves(&pinned(0))).await;
    let cluster = &deployment.cluster;
    let fleet_topic = deployment.fleet_topic();
    let name = Cluster::fresh_name();
    let other = cluster
        .gateway(&format!(
            "topics: {{{fleet_topic}: {{{0}}}, '*{name}*': {{{0}}}}}",
            pinned(0)
        ))
        .await;
    other
        .post(&format!("{fleet_topic}/events?key=order-1"), 1)
        .await
        .ok();
    pause(1.0).await;
    assert_eq!(deployment.home(0, "a").await, 0);

    for reserved in [
        format!("keyway.fleet.shop.{name}"),
        format!("{name}-store-changelog"),
    ] {
        cluster
            .create(NewTopic::new(&reserved, 1, TopicReplication::Fixed(3)))
            .await;
        pause(1.1).await;
        let refused = other.post(&format!("{reserved}/events?key=a"), 1).await;
        refused.refused(404, "unknown_topic", "not configured");
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_deleted_fleet_topic_is_restored_and_is_not_taken_for_a_first_start() {
    let mut deployment = Deployment::start(Cluster::shared().await, 3, 2, &pinned(1)).await;
    assert_eq!(deployment.home(1, "x").await, 1);
    deployment.replicas[1].stop("TERM").await;
    deployment.cluster.delete(&deployment.fleet_topic()).await;
    deployment.edit_one(1, &pinned(2));
    deployment.replicas[1].start().await;
    for replica in 0..2 {
        assert_eq!(
            deployment.deliver(replica, "x", json!(1)).await["partition"],
            1
        );
    }

    // With no replica left to restore it, the other file needs a pause.
    for replica in &mut deployment.replicas {
        replica.stop("TERM").await;
    }
    deployment.cluster.delete(&deployment.fleet_topic()).await;
    deployment.replicas[1].start().await;
    let refused = deployment.replicas[1]
        .post(&deployment.events("x"), 1)
        .await;
    refused.refused(
        503,
        "fleet_unavailable",
        "was last served with the fingerprint",
    );
    deployment.edit(&format!("{}, paused: true", pinned(2)));
    eventually("the file's routing is in force", async || {
        deployment.status(1).await["state"] == "settled"
    })
    .await;
    deployment.edit(&pinned(2));
    assert_eq!(deployment.deliver(1, "x", json!(1)).await["partition"], 2);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_fleet_that_is_turned_on_again_does_not_revive_its_old_routing() {
    let mut deployment = Deployment::start(Cluster::shared().await, 3, 1, &pinned(1)).await;
    assert_eq!(deployment.home(0, "x").await, 1);
    deployment.replicas[0].stop("TERM").await;
    let topic = &deployment.topic;
    let without_fleet = Deployment::without_fleet(topic, &pinned(2));
    deployment.replicas[0].configure(&format!("shutdown_delay: 1s\n{without_fleet}"));
    deployment.replicas[0].start().await;
    assert_eq!(deployment.home(0, "x").await, 2);

    deployment.replicas[0].stop("TERM").await;
    deployment.edit(&pinned(2));
    deployment.replicas[0].start().await;
    assert_eq!(deployment.home(0, "x").await, 2);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_change_during_a_pause_covers_the_idle_topics_of_a_pattern() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let settings = |entry: &str| {
        format!(
            "fleet: {{topic: fleet.{topic}}}\ntopics: {{'{topic}*': {{partitions: 1, stop_when_idle: 1s, {entry}}}}}"
        )
    };
    let gateway = cluster.gateway(&settings("key: '{/old}'")).await;
    let events = format!("{topic}/events");
    gateway.post(&events, json!({"old": "a"})).await.ok();
    pause(3.0).await;
    for entry in [
        "key: '{/old}', paused: true",
        "key: '{/new}', paused: true",
        "key: '{/new}'",
    ] {
        gateway
            .reloads("success", || gateway.configure(&settings(entry)))
            .await;
    }
    gateway.post(&events, json!({"new": "a"})).await.ok();
}
