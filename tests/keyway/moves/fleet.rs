//! The fleet topic as the memory of the routing in force.

use serde_json::{Value, json};

use super::Deployment;
use crate::support::{assert_contains, cluster::Cluster, eventually, gateway::Gateway};

const ON_0: &str = "routing: {policy: pinned, partition: 0}";

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_replica_with_another_file_places_keys_as_the_rest_do_even_after_all_restart() {
    let mut deployment = Deployment::start(
        Cluster::shared().await,
        4,
        2,
        &format!("{ON_0}, paused: true"),
    )
    .await;
    // Large enough to be stored in several parts.
    let table: String = (0..40_000)
        .map(|number| format!("merchant-{number},3\n"))
        .collect();
    for replica in &deployment.replicas {
        replica.write("t.csv", &table);
    }
    let looked_up = "partitions: 4, routing: {policy: rules, rules: [{lookup: t.csv}], otherwise: {partition: 1}}";
    deployment
        .reload(&format!("{looked_up}, paused: true"))
        .await;
    deployment.settled().await;

    deployment.edit(ON_0);
    for replica in &mut deployment.replicas {
        replica.stop("TERM").await;
        std::fs::remove_file(replica.path("t.csv")).unwrap();
    }
    deployment.replicas[0].start().await;
    assert_eq!(deployment.home(0, "merchant-39999").await, 3);
    assert_eq!(deployment.home(0, "other").await, 1);
    deployment
        .waits_for("needs `moves` or `paused: true`")
        .await;
    let topic = deployment.replicas[0]
        .get(&format!("/v1/topics/{}", deployment.topic))
        .await
        .ok();
    assert_ne!(topic["fingerprint"], topic["wanted_fingerprint"]);
    let fleet = deployment.replicas[0].admin("/v1/fleet").await.ok();
    assert_eq!(fleet["replicas"].as_array().unwrap().len(), 1);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_move_begins_once_all_replicas_want_it_and_skew_adds_them_up() {
    let deployment = Deployment::start(
        Cluster::shared().await,
        2,
        2,
        &format!("{ON_0}, moves: {{groups: []}}"),
    )
    .await;
    let on_1 = "routing: {policy: pinned, partition: 1}, moves: {groups: []}";
    deployment.edit_one(0, on_1);
    deployment.waits_for("has another routing").await;
    assert_eq!(
        [deployment.home(0, "a").await, deployment.home(1, "a").await],
        [0, 0]
    );
    let skew = format!("/v1/topics/{}/skew?scope=fleet", deployment.topic);
    eventually("both replicas' events are counted", async || {
        deployment.replicas[0].admin(&skew).await.json["events"] == 2
    })
    .await;

    deployment.reload(on_1).await;
    deployment.settled().await;
    assert_eq!(
        [deployment.home(0, "a").await, deployment.home(1, "a").await],
        [1, 1]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_record_of_a_later_format_is_an_error_until_it_is_removed() {
    let deployment = Deployment::start(
        Cluster::shared().await,
        1,
        1,
        &format!("{ON_0}, moves: {{groups: []}}"),
    )
    .await;
    let fleet_topic = deployment.fleet_topic();
    let says = async |deployment: &Deployment, error: &str| {
        let replica = &deployment.replicas[0];
        eventually(error, async || {
            replica.admin("/v1/fleet").await.text.contains(error)
        })
        .await;
    };
    let intruder = deployment
        .cluster
        .gateway(&format!("topics: {{{fleet_topic}: {{{ON_0}}}}}"))
        .await;
    intruder
        .post(&format!("{fleet_topic}/events?key=2/decision/x"), 1)
        .await
        .ok();
    says(&deployment, "cannot be read").await;
    deployment.replicas[0]
        .post(&deployment.events("a"), 1)
        .await
        .refused(503, "fleet_unavailable", "2/decision/x");
    let tombstone = json!({"records": [{"key": "2/decision/x", "tombstone": true}]});
    intruder
        .post(&format!("{fleet_topic}/records"), tombstone)
        .await
        .ok();
    eventually("the topic is served again", async || {
        deployment.replicas[0]
            .post(&deployment.events("a"), 1)
            .await
            .status
            == 200
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_fleet_topic_that_retention_would_empty_keeps_the_replica_unready() {
    let cluster = Cluster::shared().await;
    let fleet_topic = cluster.topic(1).await;
    let settings = format!(
        "fleet: {{topic: {fleet_topic}}}\ntopics: {{t: {{partitions: 1, moves: {{groups: []}}}}}}"
    );
    let mut gateway = Gateway::new(Some(&cluster.listener(0)), &settings);
    gateway.spawn();
    eventually("the policy is named", async || {
        gateway.log().contains("cleanup.policy=delete")
    })
    .await;
    assert_contains(
        &gateway.admin("/readyz").await.text,
        "waiting for the fleet topic",
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_misspelt_group_or_a_compacted_topic_stops_a_move_before_any_hold() {
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, ON_0).await;
    let on_1 =
        |moves: &str| format!("routing: {{policy: pinned, partition: 1}}, moves: {{{moves}}}");
    deployment.reload(&on_1("groups: [TOPIC-misspelt]")).await;
    deployment.waits_for("is its name right?").await;
    deployment
        .cluster
        .set(&deployment.topic, "cleanup.policy", "compact")
        .await;
    deployment.waits_for("allow_compacted").await;
    assert_eq!(deployment.home(0, "a").await, 0);
    deployment
        .reload(&on_1("groups: [], allow_compacted: true"))
        .await;
    deployment.settled().await;
    assert_eq!(deployment.home(0, "a").await, 1);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn ids_and_positions_follow_their_key_there_and_back_and_through_a_restart() {
    let pinned = |partition: u32| {
        let order_by = "order_by: {field: /n, contiguous: true, wait: 1s, unknown_key: reject}";
        format!(
            "routing: {{policy: pinned, partition: {partition}}}, delivery: exactly_once, id: '{{/id}}', {order_by}, moves: {{groups: []}}"
        )
    };
    let mut deployment = Deployment::start(Cluster::shared().await, 2, 2, &pinned(0)).await;
    let send = async |deployment: &Deployment, n: usize| -> Value {
        let mut result = Value::Null;
        eventually("an owner answers", async || {
            let reply = deployment.replicas[n % 2]
                .post(&deployment.events("a"), json!({"id": n, "n": n}))
                .await;
            assert!(matches!(reply.status, 200 | 503), "{}", reply.text);
            result = reply.json["results"][0].clone();
            reply.status == 200
        })
        .await;
        result
    };
    send(&deployment, 1).await;
    for (n, partition) in [(2, 1), (3, 0)] {
        deployment.reload(&pinned(partition)).await;
        deployment.settled().await;
        let repeat = send(&deployment, n - 1).await;
        assert_eq!(
            repeat,
            json!({"status": "written", "partition": partition, "duplicate": true})
        );
        assert_eq!(send(&deployment, n).await["partition"], partition);
    }
    for replica in &mut deployment.replicas {
        replica.stop("TERM").await;
    }
    for replica in &mut deployment.replicas {
        replica.start().await;
    }
    assert_eq!(send(&deployment, 2).await["duplicate"], true);
    assert_eq!(deployment.cluster.values(&deployment.topic).len(), 3);
}
