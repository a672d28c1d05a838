//! Patterns and entrances on real Kafka.

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, cluster::Cluster, eventually, free_port, gateway::Gateway, keyway,
};

async fn create(cluster: &Cluster, name: &str, partitions: i32) {
    cluster
        .create(NewTopic::new(name, partitions, TopicReplication::Fixed(3)))
        .await;
}

async fn described(gateway: &Gateway, topic: &str) -> Value {
    gateway.get(&format!("/v1/topics/{topic}")).await.json
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_topic_is_served_from_its_creation_until_its_deletion() {
    let cluster = Cluster::shared().await;
    let topic = Cluster::fresh_name();
    let gateway = cluster
        .gateway(&format!("topics: {{{topic}*: {{partitions: 2}}}}"))
        .await;
    let route = format!("{topic}/events?key=k");
    gateway
        .post(&route, "early")
        .await
        .refused(404, "unknown_topic", "does not exist in Kafka");
    create(&cluster, &topic, 2).await;
    eventually("the topic takes an event", async || {
        gateway.post(&route, "first").await.status == 200
    })
    .await;
    assert_eq!(cluster.values(&topic), ["first"]);
    cluster.delete(&topic).await;
    eventually("the topic is unknown", async || {
        gateway.get(&format!("/v1/topics/{topic}")).await.status == 404
    })
    .await;
    gateway.finish().await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn the_first_request_creates_its_topic_as_the_entry_says() {
    let cluster = Cluster::shared().await;
    let topic = Cluster::fresh_name();
    let gateway = cluster
        .gateway(&format!(
            "topics:\n  {topic}-bad*: {{partitions: 1, create: {{config: {{no.such: 1}}}}}}\n  \
             {topic}*: {{partitions: 3, create: {{replicas: 2, config: {{retention.ms: 7200000}}}}}}"
        ))
        .await;
    gateway
        .post(&format!("{topic}-bad/events?key=k"), "x")
        .await
        .refused(503, "topic_unavailable", "no.such");
    gateway
        .post(&format!("{topic}/events?key=k"), "first")
        .await
        .ok();
    let in_kafka = gateway.get(&format!("/topics/{topic}")).await.ok();
    assert_eq!(in_kafka["configs"]["retention.ms"], "7200000");
    assert_eq!(
        in_kafka["partitions"][2]["replicas"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(cluster.values(&topic), ["first"]);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_tenant_with_too_few_partitions_fails_alone_and_its_requests_write_nothing() {
    let cluster = Cluster::shared().await;
    let prefix = Cluster::fresh_name();
    create(&cluster, &format!("{prefix}-good"), 3).await;
    create(&cluster, &format!("{prefix}-small"), 1).await;
    let gateway = cluster
        .gateway(&format!("topics: {{in: {{destination: '{prefix}-{{/t}}', key: '{{/t}}'}}, {prefix}-*: {{partitions: 3}}}}"))
        .await;
    let both = gateway
        .post("in/events", r#"[{"t":"good","n":1},{"t":"small"}]"#)
        .await;
    both.refused(503, "topic_unavailable", "it has 1 partitions");
    gateway
        .post("in/events", r#"{"t":"good","n":2}"#)
        .await
        .ok();
    assert_eq!(
        cluster.values(&format!("{prefix}-good")),
        [r#"{"t":"good","n":2}"#]
    );
    let ran = keyway(
        &format!("check --config {}", gateway.path("keyway.yaml").display()),
        &[],
    );
    assert_contains(&ran.err, &format!("in Kafka `{prefix}-small` has 1"));
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn follow_keeps_its_first_count_through_growth_and_an_idle_stop() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(2).await;
    let gateway = cluster
        .gateway(&format!(
            "topics: {{{topic}*: {{partitions: follow, stop_when_idle: 1s}}}}"
        ))
        .await;
    assert_eq!(
        described(&gateway, &topic).await["configured_partitions"],
        2
    );
    cluster.grow(&topic, 5).await;
    eventually("the topic has stopped", async || {
        gateway.metric("keyway_pattern_topics").await == 0.0
    })
    .await;
    eventually("the growth is seen", async || {
        described(&gateway, &topic).await["actual_partitions"] == 5
    })
    .await;
    assert_eq!(
        described(&gateway, &topic).await["configured_partitions"],
        2
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn in_a_fleet_growth_is_a_live_move_or_waits_as_drift() {
    let cluster = Cluster::shared().await;
    let moving = cluster.topic(2).await;
    let waiting = cluster.topic(2).await;
    let settings = format!(
        "fleet: {{topic: {}}}\ntopics:\n  {moving}*: {{partitions: follow, moves: {{groups: []}}}}\n  {waiting}: {{partitions: follow}}",
        Cluster::fresh_name()
    );
    let gateway = cluster.gateway(&settings).await;
    for topic in [&moving, &waiting] {
        gateway
            .post(&format!("{topic}/events?key=k"), "x")
            .await
            .ok();
        cluster.grow(topic, 5).await;
    }
    eventually("the move has settled", async || {
        described(&gateway, &moving).await["configured_partitions"] == 5
    })
    .await;
    let later = cluster.gateway(&settings).await;
    later
        .post(&format!("{waiting}/events?key=k"), "x")
        .await
        .ok();
    assert_eq!(
        described(&later, &waiting).await["configured_partitions"],
        2
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn exactly_once_holds_through_an_entrance_two_replicas_and_an_idle_stop() {
    let cluster = Cluster::shared().await;
    let prefix = Cluster::fresh_name();
    let kafka = format!("{}, owner_group: {prefix}", cluster.listener(0));
    let mut replicas = Vec::new();
    for _ in 0..2 {
        let settings = format!(
            "peers: {{listen: '127.0.0.1:{}', secret: sixteen-characters}}\ntopics:\n  in: {{destination: '{prefix}-{{/t}}'}}\n  \
             {prefix}-*: {{partitions: 2, key: '{{/k}}', id: '{{/k}}', delivery: exactly_once, create: {{replicas: 3}}, stop_when_idle: 2s}}",
            free_port()
        );
        replicas.push(Gateway::new(Some(&kafka), &settings).started().await);
    }
    let events: Value = (0..8)
        .map(|number| json!({"t": number % 2, "k": number}))
        .collect();
    let deliver = async |gateway: &Gateway| {
        eventually("the events are written", async || {
            gateway.post("in/events", &events).await.status == 200
        })
        .await;
    };
    for replica in &replicas {
        deliver(replica).await;
    }
    for replica in &replicas {
        eventually("the topics have stopped", async || {
            replica.metric("keyway_pattern_topics").await == 0.0
        })
        .await;
    }
    deliver(&replicas[1]).await;
    for tenant in 0..2 {
        assert_eq!(cluster.values(&format!("{prefix}-{tenant}")).len(), 4);
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn init_prints_one_pattern_that_replaces_a_rest_proxy() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(3).await;
    let ran = keyway(
        &format!("init --brokers {} --rest-proxy --pattern", cluster.brokers),
        &[],
    );
    // In the default fleet, its `*` would give it a say in every other test's topics.
    let topics = &ran.out[ran.out.find("topics:").unwrap()..];
    let gateway = cluster
        .gateway(&format!("fleet: {{topic: keyway.fleet.{topic}}}\n{topics}"))
        .await;
    let request = gateway
        .client
        .post(gateway.url(&format!("/topics/{topic}/partitions/2")))
        .header("content-type", "application/vnd.kafka.json.v2+json")
        .body(r#"{"records":[{"value":1}]}"#);
    assert_eq!(
        crate::support::gateway::Reply::of(request).await.ok()["offsets"][0]["partition"],
        2
    );
    let listed = gateway.get("/topics").await;
    assert_contains(&listed.text, &topic);
    assert!(!listed.text.contains("__"));
}
