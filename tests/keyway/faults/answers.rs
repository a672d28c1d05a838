//! What single requests are told when things go wrong.

use std::time::Duration;

use rdkafka::{
    Message,
    admin::{NewTopic, TopicReplication},
};
use serde_json::{Value, json};

use crate::support::{
    cluster::Cluster,
    eventually,
    gateway::{Gateway, Reply},
    proxy::{NOT_LEADER, OLD_EPOCH, OUT_OF_SEQUENCE, Proxy, TOO_LARGE, Treatment},
};

fn settings(topic: &str, more: &str) -> String {
    format!(
        "request_timeout: 3s\nshutdown_delay: 2s\n{more}\ntopics: {{{topic}: {{partitions: 3, allow_partition: true}}}}"
    )
}

/// One record for each of `partitions`, whose value is `tag`.
fn request(
    gateway: &Gateway,
    topic: &str,
    tag: &str,
    partitions: &[u32],
) -> reqwest::RequestBuilder {
    let records: Value = partitions
        .iter()
        .map(|partition| json!({"key": partition, "partition": partition, "value_text": tag}))
        .collect();
    gateway.request(
        &format!("{topic}/records"),
        json!({"records": records}).to_string(),
    )
}

fn log(cluster: &Cluster, topic: &str) -> Vec<String> {
    cluster
        .read(topic)
        .iter()
        .map(|record| {
            format!(
                "{}:{}",
                record.partition(),
                record.payload().unwrap().escape_ascii()
            )
        })
        .collect()
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_slow_partition_holds_up_only_its_own_events_even_if_the_caller_hangs_up() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(3).await;
    let proxy = Proxy::start(&cluster, 1);
    let gateway = cluster
        .proxied_gateway(&settings(&topic, "abandon_after: 5m"))
        .await;
    let send = async |tag, partitions| Reply::of(request(&gateway, &topic, tag, partitions)).await;
    send("warm", &[0, 1, 2]).await.ok();

    proxy.plan.lock().stalled = Some(1);
    let first = send("first", &[0, 1, 2]).await;
    assert_eq!(
        (first.status, first.each("status"), first.each("partition")),
        (
            503,
            json!(["written", "unknown", "written"]),
            json!([0, 1, 2])
        )
    );
    let held = gateway.metric("keyway_queued_bytes").await;
    assert_eq!(
        send("second", &[1, 2]).await.each("status"),
        json!(["not_written", "written"])
    );
    assert!(
        gateway
            .metric("keyway_lane_oldest_seconds{partition=\"1\"")
            .await
            > 3.0
            && held > 0.0
    );
    eventually("only the first is held", async || {
        gateway.metric("keyway_queued_bytes").await == held
    })
    .await;
    tokio::select! {
        _ = send("hung up", &[1]) => panic!("the stalled partition answered"),
        () = eventually("the request is queued", async || gateway.metric("keyway_queued_bytes").await > held) => {}
    }

    proxy.plan.lock().stalled = None;
    eventually("everything is decided", async || {
        gateway.metric("keyway_queued_bytes").await == 0.0
    })
    .await;
    assert_eq!(
        gateway
            .metric("keyway_late_outcomes_total{status=\"written\"")
            .await,
        1.0
    );
    assert_eq!(
        gateway
            .metric("keyway_events_total{status=\"written\"")
            .await,
        7.0
    );
    assert_eq!(
        log(&cluster, &topic),
        [
            "0:warm",
            "0:first",
            "1:warm",
            "1:first",
            "1:hung up",
            "2:warm",
            "2:first",
            "2:second"
        ]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_refused_batch_fails_its_key_only_and_an_abandoned_one_is_never_retried() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(3).await;
    let proxy = Proxy::start(&cluster, 1);
    let gateway = cluster
        .proxied_gateway(&settings(&topic, "abandon_after: 4s"))
        .await;
    let send = async |tag, partitions| Reply::of(request(&gateway, &topic, tag, partitions)).await;

    // The wave is halved, and its first event is refused again, with the second behind it.
    proxy.plan.lock().script = vec![Treatment::Answer(TOO_LARGE); 2];
    let refused = send("refused", &[0, 0]).await;
    assert_eq!(
        (refused.status, refused.each("code")),
        (413, json!(["event_too_large", "earlier_event_refused"]))
    );
    send("warm", &[0]).await.ok();

    // Two events leave together and are refused; each alone is fine.
    proxy.plan.lock().script = vec![Treatment::Answer(TOO_LARGE)];
    send("again", &[0, 0]).await.ok();

    proxy.plan.lock().stalled = Some(1);
    assert_eq!(
        send("abandoned", &[1]).await.each("status"),
        json!(["unknown"])
    );
    eventually("the wave is given up", async || {
        gateway
            .metric("keyway_late_outcomes_total{status=\"unknown\"")
            .await
            == 1.0
    })
    .await;
    proxy.plan.lock().stalled = None;
    send("after", &[1]).await.ok();
    assert_eq!(
        log(&cluster, &topic),
        ["0:warm", "0:again", "0:again", "1:after"]
    );
    assert_eq!(
        gateway.metric("keyway_producer_replacements_total").await,
        1.0
    );
    gateway.finish().await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_refusal_is_believed_only_of_the_only_copy_and_a_stale_copy_is_shut_out() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(3).await;
    let proxy = Proxy::start(&cluster, 1);
    let gateway = cluster.proxied_gateway(&settings(&topic, "")).await;
    let send = async |tag, script: &[Treatment]| {
        proxy.plan.lock().script = script.to_vec();
        Reply::of(request(&gateway, &topic, tag, &[0]))
            .await
            .each("status")
    };
    assert_eq!(
        send(
            "repeated",
            &[
                Treatment::WriteThen(None),
                Treatment::WriteThen(Some(NOT_LEADER))
            ]
        )
        .await,
        json!(["written"])
    );
    assert_eq!(
        send("renumbered", &[Treatment::Answer(OUT_OF_SEQUENCE)]).await,
        json!(["written"])
    );
    assert_eq!(
        send(
            "doubted",
            &[
                Treatment::WriteThen(Some(NOT_LEADER)),
                Treatment::Answer(TOO_LARGE)
            ]
        )
        .await,
        json!(["unknown"])
    );
    assert_eq!(
        send(
            "stale",
            &[
                Treatment::Late(Duration::from_secs(4)),
                Treatment::Answer(TOO_LARGE)
            ]
        )
        .await,
        json!(["unknown"])
    );
    assert_eq!(send("after", &[]).await, json!(["written"]));
    eventually("the stale copy has arrived", async || {
        proxy.plan.lock().late_errors == [OLD_EPOCH]
    })
    .await;
    assert_eq!(
        log(&cluster, &topic),
        ["0:repeated", "0:renumbered", "0:doubted", "0:after"]
    );
    gateway.finish().await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_request_over_many_partitions_costs_one_produce_request_a_broker() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    let proxy = Proxy::start(&cluster, 1);
    let settings = format!("topics: {{{topic}: {{partitions: 12, allow_partition: true}}}}");
    let gateway = cluster.proxied_gateway(&settings).await;
    let all = Vec::from_iter(0..12);
    Reply::of(request(&gateway, &topic, "warm", &all))
        .await
        .ok();
    let before = proxy.plan.lock().requests;
    Reply::of(request(&gateway, &topic, "counted", &all))
        .await
        .ok();
    assert!((1..=3).contains(&(proxy.plan.lock().requests - before)));
    cluster.delete(&topic).await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_frozen_follower_fails_no_partition_that_only_shares_its_leader() {
    let cluster = Cluster::alone().await;
    let topic = Cluster::fresh_name();
    cluster
        .create(NewTopic::new(
            &topic,
            3,
            TopicReplication::Variable(&[&[1, 2], &[1, 3], &[1, 3]]),
        ))
        .await;
    let gateway = cluster.gateway(&settings(&topic, "")).await;
    let send = async |partitions| Reply::of(request(&gateway, &topic, "x", partitions)).await;
    send(&[0, 1, 2]).await.ok();
    cluster.fault("pause 2");
    assert_eq!(
        send(&[0, 1, 2]).await.each("status"),
        json!(["unknown", "written", "written"])
    );
    send(&[1, 2]).await.ok();
    cluster.heal().await;
    cluster.delete(&topic).await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_partition_without_a_leader_fails_alone_and_a_frozen_cluster_lets_the_gateway_stop() {
    let cluster = Cluster::alone().await;
    let topic = Cluster::fresh_name();
    cluster
        .create(
            NewTopic::new(&topic, 3, TopicReplication::Variable(&[&[1], &[2], &[3]]))
                .set("min.insync.replicas", "1"),
        )
        .await;
    let mut gateway = cluster.gateway(&settings(&topic, "")).await;
    cluster.fault("term 2");
    eventually("the lost leader is known", async || {
        gateway
            .get(&format!("/topics/{topic}/partitions/1"))
            .await
            .json["leader"]
            == -1
    })
    .await;
    let reply = Reply::of(request(&gateway, &topic, "x", &[0, 1, 2])).await;
    assert_eq!(
        (reply.status, reply.each("status")),
        (503, json!(["written", "not_written", "written"]))
    );
    let proxied = gateway
        .client
        .post(gateway.url(&format!("/topics/{topic}/partitions/1")))
        .header("content-type", "application/vnd.kafka.text.v2+json");
    let proxied = Reply::of(proxied.body(r#"{"records":[{"value":"x"}]}"#)).await;
    assert_eq!(
        (proxied.status, &proxied.json["offsets"][0]["error_code"]),
        (503, &json!(50003))
    );

    for fault in ["pause 1", "pause 3"] {
        cluster.fault(fault);
    }
    assert_eq!(
        Reply::of(request(&gateway, &topic, "frozen", &[0]))
            .await
            .status,
        503
    );
    assert_eq!(gateway.admin("/readyz").await.status, 200);
    gateway.signal("TERM");
    eventually("the gateway is unready", async || {
        gateway.admin("/readyz").await.status == 503
    })
    .await;
    assert_eq!(
        gateway.get("/v1/topics").await.headers["connection"],
        "close"
    );
    assert_eq!(gateway.exit_code().await, Some(0));
    cluster.heal().await;
    cluster.delete(&topic).await;
}
