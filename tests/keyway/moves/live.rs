//! Moves that a consumer group has to keep up with.

use serde_json::json;

use super::Deployment;
use crate::support::{cluster::Cluster, eventually, verify::Verify};

/// Commits for the group that has the topic's name, as its member would.
pub async fn commit(deployment: &Deployment, offsets: &[i64]) {
    let topic = &deployment.topic;
    deployment.cluster.commit(topic, topic, offsets).await;
}

fn hot_on(partition: u32, hold: &str) -> String {
    let rules = format!("[{{when: {{key: {{equals: hot}}}}, partition: {partition}}}]");
    format!(
        "partitions: 2, routing: {{policy: rules, rules: {rules}, otherwise: {{partition: 0}}}}, moves: {{groups: [TOPIC], hold: {hold}}}"
    )
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn with_a_stopped_consumer_the_move_waits_says_for_whom_and_refuses_nobody() {
    let deployment = Deployment::start(Cluster::shared().await, 2, 2, &hot_on(0, "2s")).await;
    deployment.home(0, "hot").await;
    commit(&deployment, &[0]).await;
    deployment.reload(&hot_on(1, "2s")).await;
    deployment
        .waits_for("has no members, and no offset on partitions [1]")
        .await;
    commit(&deployment, &[0, 0]).await;
    let reason = format!(
        "the group `{}` has 1 record left to read on partition 0",
        deployment.topic
    );
    deployment.waits_for(&reason).await;
    let skew = deployment.replicas[0]
        .admin(&format!("/v1/topics/{}/skew?scope=fleet", deployment.topic))
        .await
        .ok();
    assert_eq!(skew["partitions"][0]["lag"], json!({&deployment.topic: 1}));
    eventually("a request has been held and released", async || {
        assert_eq!(deployment.home(1, "hot").await, 0);
        deployment.replicas[1]
            .metric("keyway_move_held_requests_total")
            .await
            > 0.0
    })
    .await;

    // No key has switched, so a file that changes back ends the move.
    deployment.reload(&hot_on(0, "2s")).await;
    deployment.settled().await;
    assert_eq!(deployment.home(0, "hot").await, 0);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_long_hold_refuses_only_moving_keys_until_the_group_has_caught_up() {
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, &hot_on(0, "10m")).await;
    deployment.home(0, "hot").await;
    commit(&deployment, &[0, 0]).await;
    deployment.reload(&hot_on(1, "10m")).await;
    deployment.waits_for("1 record left").await;
    let held = deployment.replicas[0]
        .post(&deployment.events("hot"), 1)
        .await;
    held.refused(503, "moving", "nothing was written");
    assert_eq!(deployment.home(0, "stays").await, 0);

    // The record of the key that stays lies behind the cut, and need not be read.
    let (home, ()) = tokio::join!(deployment.home(0, "hot"), commit(&deployment, &[1, 0]));
    assert_eq!(home, 1);
    deployment.settled().await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_group_processes_every_key_in_order_while_the_topic_grows_and_shrinks() {
    let settings = |count: u32| format!("partitions: {count}, moves: {{groups: [TOPIC]}}");
    let deployment = Deployment::start(Cluster::alone().await, 6, 3, &settings(6)).await;
    let options = format!(
        "--group {} --rate 1000 --senders 4 --batch 20",
        deployment.topic
    );
    let verify = Verify::until_stopped(
        &deployment.cluster,
        &deployment.replicas,
        &deployment.topic,
        &options,
    )
    .await;
    deployment.cluster.grow(&deployment.topic, 12).await;
    for count in [12, 4] {
        deployment.reload(&settings(count)).await;
        deployment.settled().await;
    }
    let report = verify.stop().await.passed("moves");
    assert_eq!(report.count("failed_requests"), 0);
    assert_eq!(
        report.count("processed_out_of_order") + report.count("skipped"),
        0
    );
}
