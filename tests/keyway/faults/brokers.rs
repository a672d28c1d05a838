//! Brokers that forget producers, enforce quotas, or describe leaders of the past.

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    cluster::Cluster,
    eventually,
    gateway::Gateway,
    proxy::{Proxy, Treatment},
};

fn old_record(id: &str) -> Value {
    let two_days_ago = jiff::Timestamp::now().as_millisecond() - 2 * 86_400_000;
    json!({"records": [{"key": "k", "id": id, "value_text": id, "timestamp": two_days_ago}]})
}

/// A broker that restarts forgets a producer whose last batch is this old, and would store a retry again.
#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_old_event_whose_answer_is_lost_is_not_sent_again() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(1).await;
    let proxy = Proxy::start(&cluster, 1);
    let gateway = cluster
        .proxied_gateway(&format!("topics: {{{topic}: {{partitions: 1}}}}"))
        .await;
    proxy.plan.lock().script = vec![Treatment::WriteThen(None)];
    let reply = gateway
        .post(&format!("{topic}/records"), old_record("a"))
        .await;
    assert_eq!(
        (reply.status, reply.each("status")),
        (503, json!(["unknown"]))
    );
    assert_eq!(proxy.plan.lock().requests, 1);
    assert_eq!(cluster.values(&topic), ["a"]);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_owner_settles_an_old_event_in_doubt_from_the_log() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(1).await;
    let proxy = Proxy::start(&cluster, 1);
    let gateway = cluster
        .proxied_gateway(&format!(
            "topics: {{{topic}: {{partitions: 1, delivery: exactly_once}}}}"
        ))
        .await;
    let route = format!("{topic}/records");
    gateway.post(&route, old_record("warm")).await.ok();
    for (id, treatment) in [
        ("stored", Treatment::WriteThen(None)),
        ("lost", Treatment::Cut),
        ("late", Treatment::Late(std::time::Duration::from_secs(2))),
    ] {
        proxy.plan.lock().script = vec![treatment];
        let reply = gateway.post(&route, old_record(id)).await;
        assert_eq!(
            (reply.status, reply.each("duplicate")),
            (200, json!([null])),
            "{}",
            reply.text
        );
    }
    let is_fenced = async || proxy.plan.lock().late_errors == [crate::support::proxy::OLD_EPOCH];
    eventually("the broker has refused the late copy", is_fenced).await;
    assert_eq!(cluster.values(&topic), ["warm", "stored", "lost", "late"]);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_quota_is_obeyed_counted_and_named() {
    let cluster = Cluster::shared().await;
    for delivery in ["ordered", "exactly_once"] {
        let topic = cluster.topic(1).await;
        cluster.set_produce_quota(&topic, 10_000.0);
        let kafka = format!(
            "{}, properties: {{client.id: {topic}}}",
            cluster.listener(0)
        );
        let settings = format!(
            "request_timeout: 2s\ntopics: {{{topic}: {{partitions: 1, delivery: {delivery}}}}}"
        );
        let gateway = Gateway::new(Some(&kafka), &settings).started().await;
        let send = async |id: u32, size| {
            let record = json!({"key": "k", "id": id.to_string(), "value_text": "x".repeat(size)});
            gateway
                .post(&format!("{topic}/records"), json!({"records": [record]}))
                .await
        };
        eventually("the first event is written", async || {
            send(0, 1).await.status == 200
        })
        .await;
        send(1, 500_000).await.ok();

        let throttled = send(2, 1).await;
        assert_eq!(
            (throttled.status, throttled.each("status")),
            (503, json!(["not_written"]))
        );
        assert_contains(&throttled.text, "quota");
        assert_contains(&gateway.log(), "a quota throttles the gateway");
        assert!(gateway.metric("keyway_kafka_throttled_seconds_total").await > 2.0);
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_broker_with_stale_metadata_is_not_believed() {
    let cluster = Cluster::alone().await;
    let topic = Cluster::fresh_name();
    cluster
        .create(NewTopic::new(
            &topic,
            1,
            TopicReplication::Variable(&[&[1, 2, 3]]),
        ))
        .await;
    let proxy = Proxy::start(&cluster, 1);
    let first_broker = cluster.ports(20)[0];
    // From its first answer on, this broker behaves as one that is cut off from the controller.
    proxy.plan.lock().stale_metadata_port = Some(first_broker);
    let kafka = format!("brokers: [127.0.0.1:{first_broker}]");
    let gateway = Gateway::new(
        Some(&kafka),
        &format!("topics: {{{topic}: {{partitions: 1}}}}"),
    )
    .started()
    .await;
    let route = format!("{topic}/events?key=k");
    gateway.post(&route, "before").await.ok();

    eventually("the leader has moved", async || {
        cluster.elect(&topic, [2, 3, 1])
    })
    .await;
    gateway.post(&route, "after").await.ok();
    // Each refused batch makes the gateway ask the next broker, so the stale one comes up again.
    for _ in 0..6 {
        proxy.plan.lock().script = vec![Treatment::Answer(crate::support::proxy::NOT_LEADER)];
        gateway.post(&route, "later").await.ok();
        crate::support::pause(0.25).await;
        assert_eq!(
            gateway
                .get(&format!("/topics/{topic}/partitions/0"))
                .await
                .json["leader"],
            2
        );
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn other_makers_error_codes_have_their_meaning() {
    const UNSUPPORTED_FORMAT: i16 = 43;
    const DUPLICATE_SEQUENCE: i16 = 46;
    const INVALID_PRODUCER_ID_MAPPING: i16 = 49;
    const UNKNOWN_PRODUCER_ID: i16 = 59;
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(1).await;
    let proxy = Proxy::start(&cluster, 1);
    let gateway = cluster
        .proxied_gateway(&format!("topics: {{{topic}: {{partitions: 1}}}}"))
        .await;
    let send = async |value: &str, treatment| {
        proxy.plan.lock().script = vec![treatment];
        gateway.post(&format!("{topic}/events?key=k"), value).await
    };
    send("mapping", Treatment::Answer(INVALID_PRODUCER_ID_MAPPING))
        .await
        .ok();
    send("unknown", Treatment::Answer(UNKNOWN_PRODUCER_ID))
        .await
        .ok();
    let producer_ids: std::collections::HashSet<_> = proxy
        .plan
        .lock()
        .batches
        .iter()
        .map(|batch| batch.0)
        .collect();
    assert_eq!(producer_ids.len(), 3);
    assert_eq!(
        send("format", Treatment::Answer(UNSUPPORTED_FORMAT))
            .await
            .each("code"),
        json!(["broker_refused"])
    );
    let repeated = send("repeated", Treatment::WriteThen(Some(DUPLICATE_SEQUENCE)))
        .await
        .ok();
    assert_eq!(
        repeated["results"],
        json!([{"status": "written", "partition": 0}])
    );
    assert_eq!(cluster.values(&topic), ["mapping", "unknown", "repeated"]);
    assert_contains(
        &gateway.log(),
        "the broker does not expect the producer's sequence",
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn no_produce_request_is_larger_than_hosted_brokers_take() {
    const EVENT_HUBS_LIMIT: usize = 1_046_528;
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    let proxy = Proxy::start(&cluster, 1);
    let gateway = cluster
        .proxied_gateway(&format!("topics: {{{topic}: {{partitions: 12}}}}"))
        .await;
    let records: Vec<_> = (0..1200)
        .map(|key| json!({"key": key, "value_text": "x".repeat(10_000)}))
        .collect();
    gateway
        .post(&format!("{topic}/records"), json!({"records": records}))
        .await
        .ok();
    assert!((900_000..=EVENT_HUBS_LIMIT).contains(&proxy.plan.lock().largest_request));
    cluster.delete(&topic).await;
}
