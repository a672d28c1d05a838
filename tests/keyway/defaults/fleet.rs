//! The fleet that a file gets when it says nothing of one.

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::{Value, json};

use crate::support::{cluster::Cluster, eventually, gateway::Gateway, pause};

async fn homes(gateway: &Gateway, topic: &str) -> Value {
    let events: Value = (0..40)
        .map(|key| json!({"k": format!("customer-{key}"), "other": key}))
        .collect();
    gateway
        .post(&format!("{topic}/events"), events)
        .await
        .each("partition")
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn no_restart_and_no_second_replica_moves_a_key() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(12).await;
    let file = |count: u32, field: &str| {
        format!(
            "shutdown_delay: 0s\ntopics: {{{topic}: {{partitions: {count}, key: '{{/{field}}}'}}}}"
        )
    };
    let mut first = cluster.gateway(&file(6, "k")).await;
    let before = homes(&first, &topic).await;
    assert!(!first.log().contains("WARN"), "{}", first.log());

    let second = cluster.gateway(&file(12, "k")).await;
    assert_eq!(homes(&second, &topic).await, before);
    assert!(
        second
            .log()
            .contains("keys are placed by the routing in force")
    );
    second
        .reloads("success", || second.configure(&file(6, "k")))
        .await;
    second
        .reloads("failure", || second.configure(&file(12, "k")))
        .await;
    assert_eq!(homes(&second, &topic).await, before);
    drop(second);
    for (count, field, signal) in [(12, "k", "TERM"), (6, "other", "KILL")] {
        first.stop(signal).await;
        first.configure(&file(count, field));
        first.start().await;
        assert_eq!(homes(&first, &topic).await, before);
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn after_the_fleet_topic_is_lost_a_reload_goes_back_to_the_earlier_file() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(12).await;
    let fleet_topic = format!("{topic}.fleet");
    let file = |count: u32| {
        format!(
            "shutdown_delay: 0s\nfleet: {{topic: {fleet_topic}}}\ntopics: {{{topic}: {{partitions: {count}, key: '{{/k}}'}}}}"
        )
    };
    let mut gateway = cluster.gateway(&file(6)).await;
    let before = homes(&gateway, &topic).await;
    // The routing is noted outside the fleet topic a moment after it has come into force.
    pause(3.0).await;
    gateway.stop("TERM").await;
    cluster.delete(&fleet_topic).await;

    gateway.configure(&file(12));
    gateway.start().await;
    let events = format!("{topic}/events");
    let refused = gateway.post(&events, json!({"k": "a"})).await;
    refused.refused(503, "fleet_unavailable", "go back to the earlier file");
    gateway
        .reloads("success", || gateway.configure(&file(6)))
        .await;
    assert_eq!(homes(&gateway, &topic).await, before);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn two_deployments_share_the_default_fleet_topic_and_do_not_notice_each_other() {
    let cluster = Cluster::shared().await;
    let topics = [cluster.topic(12).await, cluster.topic(12).await];
    // Each has an entrance of the same name, with a key of its own.
    let file = |topic: &str, count: u32, field: &str| {
        format!(
            "topics: {{{topic}: {{partitions: {count}, moves: {{}}}}, in: {{key: '{{/{field}}}', destination: '{topic}{{/suffix}}'}}, '{topic}-*': {{partitions: 1, create: {{}}}}}}"
        )
    };
    let shop = cluster.gateway(&file(&topics[0], 6, "a")).await;
    let bank = cluster.gateway(&file(&topics[1], 6, "b")).await;
    let event = json!({"a": "of-shop", "b": "of-bank", "suffix": "-x"});
    for (gateway, key) in [(&shop, "of-shop"), (&bank, "of-bank")] {
        assert_eq!(
            gateway
                .post("in/events?dry_run=true", &event)
                .await
                .each("key")[0],
            key
        );
    }

    bank.signal("STOP");
    shop.reloads("success", || shop.configure(&file(&topics[0], 12, "a")))
        .await;
    eventually("the move has settled", async || {
        shop.admin(&format!("/v1/topics/{}/move", topics[0]))
            .await
            .json["state"]
            == "settled"
    })
    .await;
    // Had the move waited for the frozen replica's lease to end, that replica would be gone from the list.
    let replicas = shop.admin("/v1/fleet").await.ok()["replicas"].take();
    bank.signal("CONT");
    let own = bank.admin("/v1/fleet").await.ok()["replicas"].take();
    let name = &own
        .as_array()
        .unwrap()
        .iter()
        .find(|replica| replica["is_self"] == true)
        .unwrap()["name"];
    assert!(
        replicas
            .as_array()
            .unwrap()
            .iter()
            .any(|replica| replica["name"] == *name)
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn the_fleet_topic_holds_no_hot_key_in_clear() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(2).await;
    let file = format!("fleet: {{topic: {topic}.fleet}}\ntopics: {{{topic}: {{partitions: 2}}}}");
    let replicas = [cluster.gateway(&file).await, cluster.gateway(&file).await];
    for replica in &replicas {
        replica
            .post(&format!("{topic}/events?key=customer-7"), 1)
            .await
            .ok();
    }
    eventually("both replicas' events count for the key", async || {
        let skew = replicas[0]
            .admin(&format!("/v1/topics/{topic}/skew?scope=fleet"))
            .await
            .json;
        skew["hot_keys"][0]["key"] == "customer-7"
            && skew["events"] == 2
            && skew["hot_keys"][0]["share"] == 1.0
    })
    .await;
    assert!(
        !cluster
            .values(&format!("{topic}.fleet"))
            .concat()
            .contains("customer-7")
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn while_the_fleet_topic_is_offline_a_topic_without_moves_is_written() {
    let cluster = Cluster::alone().await;
    let plain = cluster.topic(1).await;
    let moving = cluster.topic(1).await;
    let fleet = Cluster::fresh_name();
    cluster
        .create(
            NewTopic::new(&fleet, 1, TopicReplication::Variable(&[&[3]]))
                .set("cleanup.policy", "compact")
                .set("min.insync.replicas", "1"),
        )
        .await;
    let topics = format!("{plain}: {{partitions: 1}}, {moving}: {{partitions: 1, moves: {{}}}}");
    let gateway = cluster
        .gateway(&format!(
            "request_timeout: 2s\nfleet: {{topic: {fleet}, lease: 1s}}\ntopics: {{{topics}}}"
        ))
        .await;
    let status = async |topic: &str| {
        gateway
            .post(&format!("{topic}/events?key=k"), 1)
            .await
            .status
    };
    assert_eq!([status(&plain).await, status(&moving).await], [200, 200]);

    cluster.fault("kill 3");
    pause(3.0).await;
    eventually("the plain topic has a leader again", async || {
        status(&plain).await == 200
    })
    .await;
    assert_eq!([status(&moving).await, status(&plain).await], [503, 200]);
    cluster.heal().await;
    cluster.delete(&fleet).await;
}
