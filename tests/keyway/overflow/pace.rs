//! Tenants that flood a topic.

use serde_json::{Value, json};

use crate::{
    moves::Deployment,
    support::{
        assert_contains,
        cluster::Cluster,
        eventually,
        gateway::{Gateway, Reply},
        keyway, pause,
    },
};

/// Sends one tenant's events, numbered from 0 over a few keys.
struct Tenant {
    name: &'static str,
    sent: u64,
}

impl Tenant {
    fn new(name: &'static str) -> Self {
        Self { name, sent: 0 }
    }

    async fn send(&mut self, gateway: &Gateway, topic: &str, count: u64) -> Reply {
        let event = |number: u64| json!({"tenant": self.name, "order": number % 5, "n": number});
        let reply = gateway
            .post(
                &format!("{topic}/events"),
                Value::from_iter((self.sent..self.sent + count).map(event)),
            )
            .await;
        if reply.status == 200 {
            self.sent += count;
        }
        reply
    }

    async fn flood(&mut self, gateways: &[Gateway], topic: &str) {
        let mut turn = 0;
        eventually("the tenant is deferred", async || {
            turn += 1;
            self.send(&gateways[turn % gateways.len()], topic, 4)
                .await
                .ok()["results"][0]["deferred"]
                == true
        })
        .await;
    }

    /// Asserts that each key's events are in order, and says how many there are.
    fn count_in_order(&self, values: &[String]) -> u64 {
        let mut next = [0, 1, 2, 3, 4];
        let mut count = 0;
        for event in values
            .iter()
            .map(|value| serde_json::from_str::<Value>(value).unwrap())
            .filter(|event| event["tenant"] == self.name)
        {
            let next = &mut next[event["order"].as_u64().unwrap() as usize];
            assert_eq!(event["n"], *next);
            *next += 5;
            count += 1;
        }
        count
    }
}

const KEYED: &str = "partitions: 3, key: '{/tenant}.{/order}'";

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn only_the_flood_is_deferred_and_only_it_gets_429_past_max_delay() {
    let settings = |pace: &str| {
        format!("{KEYED}, moves: {{groups: [stopped]}}, overflow: {{max_delay: 4s}}, {pace}")
    };
    let deployment = Deployment::start(
        Cluster::shared().await,
        3,
        2,
        &settings("pace: {by: '{/tenant}', rate: 10}"),
    )
    .await;
    let Deployment {
        topic,
        replicas,
        cluster,
        ..
    } = &deployment;
    deployment.can_defer().await;
    let (mut loud, mut quiet) = (Tenant::new("<loud>"), Tenant::new("quiet"));
    loud.flood(replicas, topic).await;
    loud.send(&replicas[0], topic, 2000).await.ok();
    let queue = deployment
        .queue(|queue| queue["events"].as_u64() > Some(1000) && queue["tenant"] == loud.name)
        .await;
    assert_eq!(
        (&queue["reason"], &queue["state"]),
        (&json!("pace"), &json!("copying"))
    );
    eventually("the flood gets 429", async || {
        pause(0.5).await;
        assert_eq!(
            quiet.send(&replicas[1], topic, 2).await.each("deferred"),
            json!([null, null])
        );
        loud.send(&replicas[1], topic, 1).await.status == 429
    })
    .await;
    let fleet_topic = cluster.values(&deployment.fleet_topic()).concat();
    assert!(!fleet_topic.contains(loud.name) && fleet_topic.contains("\"tenant\""));

    deployment.reload(&settings("")).await;
    eventually("the tenant is no longer deferred", async || {
        deployment.overflow().await["queues"] == json!([])
    })
    .await;
    assert_eq!(
        loud.send(&replicas[0], topic, 1).await.each("deferred"),
        json!([null])
    );
    let values = cluster.values(topic);
    assert_eq!(
        (loud.count_in_order(&values), quiet.count_in_order(&values)),
        (loud.sent, quiet.sent)
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_patterns_queue_is_copied_after_a_crash_though_no_request_comes() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(3).await;
    let file = |more: &str| {
        format!(
            "fleet: {{topic: fleet.{topic}, lease: 3s}}\ntopics: {{'{topic}*': {{{KEYED}, {more}}}}}"
        )
    };
    let mut gateway = cluster
        .gateway(&file(
            "moves: {groups: [stopped]}, pace: {by: '{/tenant}', rate: 10}",
        ))
        .await;
    let mut loud = Tenant::new("loud");
    loud.flood(std::slice::from_ref(&gateway), &topic).await;
    loud.send(&gateway, &topic, 3000).await.ok();
    pause(1.0).await;
    gateway.stop("KILL").await;
    gateway.configure(&file("overflow: {}"));
    gateway.start().await;
    eventually("every event is copied", async || {
        loud.count_in_order(&cluster.values(&topic)) == loud.sent
    })
    .await;
}

#[tokio::test]
async fn dev_needs_nothing_but_the_setting() {
    let gateway = Gateway::dev(&format!(
        "topics: {{t: {{{KEYED}, pace: {{by: '{{/tenant}}', rate: 10}}}}}}"
    ))
    .await;
    let mut loud = Tenant::new("loud");
    loud.flood(std::slice::from_ref(&gateway), "t").await;
    eventually("the tenant is no longer deferred", async || {
        gateway.admin("/v1/topics/t/overflow").await.ok()["queues"] == json!([])
    })
    .await;
    assert_eq!(
        gateway
            .metric(r#"keyway_partition_events_total{partition="0",topic="t""#)
            .await
            + gateway
                .metric(r#"keyway_partition_events_total{partition="1",topic="t""#)
                .await
            + gateway
                .metric(r#"keyway_partition_events_total{partition="2",topic="t""#)
                .await,
        loud.sent as f64
    );
    gateway
        .post("keyway.overflow.t/events", "{}")
        .await
        .refused(404, "unknown_topic", "");
}

#[test]
fn a_tenant_must_be_part_of_the_key() {
    let file = format!(
        "kafka: {{brokers: [127.0.0.1:1]}}\ntopics: {{t: {{{KEYED}, pace: {{by: '{{/region}}', rate: 10}}}}}}"
    );
    assert_contains(
        &keyway("check --offline --config k.yaml", &[("k.yaml", &file)]).err,
        "this can name only parts of the key",
    );
}
