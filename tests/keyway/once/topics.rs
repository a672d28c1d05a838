//! An `exactly_once` topic that is made again, grown, reconfigured or given side topics.

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::{
    cluster::Cluster,
    eventually,
    gateway::{Gateway, Reply},
    proxy::Proxy,
};

pub async fn send(gateway: &Gateway, topic: &str, id: &str) -> Reply {
    let record = json!({"key": "k", "id": id, "value_text": id});
    gateway
        .post(&format!("{topic}/records"), json!({"records": [record]}))
        .await
}

fn settings(topic: &str, more: &str) -> String {
    format!("topics: {{{topic}: {{delivery: exactly_once, {more}}}}}")
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_window_belongs_to_one_life_of_its_topic() {
    let cluster = Cluster::shared().await;
    for ids in [["old", "new", "new"], ["new", "new", "old"]] {
        let topic = cluster.topic(1).await;
        let gateway = cluster.gateway(&settings(&topic, "partitions: 1")).await;
        send(&gateway, &topic, "old").await.ok();
        cluster.delete(&topic).await;
        cluster
            .create(NewTopic::new(&topic, 1, TopicReplication::Fixed(3)))
            .await;
        for id in ids {
            eventually("the id is acknowledged", async || {
                send(&gateway, &topic, id).await.status == 200
            })
            .await;
        }
        assert_eq!(
            cluster.values(&topic),
            [ids[0], if ids[0] == "old" { "new" } else { "old" }]
        );
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_event_that_the_broker_always_finds_too_large_fails_alone() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(3).await;
    let proxy = Proxy::start(&cluster, 1);
    proxy.plan.lock().max_batch_bytes = Some(5000);
    let gateway = cluster
        .proxied_gateway(&settings(&topic, "partitions: 3"))
        .await;
    let large = "x".repeat(6000);
    let (refused, neighbour) = tokio::join!(
        send(&gateway, &topic, &large),
        send(&gateway, &topic, "small")
    );
    assert_eq!(
        (refused.status, refused.each("code")),
        (413, json!(["event_too_large"]))
    );
    neighbour.ok();
    assert_eq!(cluster.values(&topic), ["small"]);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn new_partitions_are_owned_as_soon_as_they_are_routed_to() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let gateway = cluster.gateway(&settings(&topic, "partitions: 1")).await;
    send(&gateway, &topic, "before").await.ok();
    gateway
        .reloads("success", || {
            gateway.configure(&settings(&topic, "partitions: 1, paused: true"))
        })
        .await;
    cluster.grow(&topic, 4).await;
    let grown = settings(
        &topic,
        "partitions: 4, routing: {policy: rules, rules: [{when: {key: {prefix: k}}, partition: 3}]}",
    );
    gateway
        .reloads("success", || gateway.configure(&grown))
        .await;
    assert_eq!(
        send(&gateway, &topic, "after").await.ok()["results"][0]["partition"],
        3
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_new_window_takes_over_while_a_request_to_another_topic_is_open() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(2).await;
    let other = cluster.topic(1).await;
    let file = |more: &str| {
        format!(
            "topics: {{{other}: {{partitions: 1}}, {topic}: {{partitions: 2, delivery: exactly_once, {more}}}}}"
        )
    };
    let gateway = cluster.gateway(&file("")).await;
    send(&gateway, &topic, "a").await.ok();
    let mut upload = tokio::net::TcpStream::connect(("127.0.0.1", gateway.port))
        .await
        .unwrap();
    let head = format!(
        "POST /v1/topics/{other}/events?key=k HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n"
    );
    upload.write_all(head.as_bytes()).await.unwrap();
    eventually("the upload is admitted", async || {
        gateway.metric("keyway_queued_bytes").await > 0.0
    })
    .await;

    gateway
        .reloads("success", || gateway.configure(&file("paused: true")))
        .await;
    gateway
        .reloads("success", || gateway.configure(&file("window: 20m")))
        .await;
    assert_eq!(
        send(&gateway, &topic, "a").await.each("duplicate"),
        json!([true])
    );
    send(&gateway, &topic, "b").await.ok();
    eventually("one owner has both partitions", async || {
        gateway.metric("keyway_owned_partitions").await == 2.0
    })
    .await;
    assert_eq!(cluster.values(&topic), ["a", "b"]);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn dead_letters_and_schema_changes_go_to_their_own_topics() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let dead = cluster.topic(1).await;
    let ddl = cluster.topic(1).await;
    let more = format!(
        r#"partitions: 1, id: "{{/id}}", format: canal, cdc: {{ddl: {{topic: {ddl}}}}}, on_invalid: {{dead_letter: {dead}}}"#
    );
    let gateway = cluster.gateway(&settings(&topic, &more)).await;
    let row =
        r#"{"id":1,"database":"d","table":"t","type":"INSERT","pkNames":["n"],"data":[{"n":"1"}]}"#;
    let without_id = row.replace(r#""id":1,"#, "");
    let alter = r#"{"database":"d","table":"t","type":"ALTER","isDdl":true,"sql":"ALTER"}"#;
    let reply = gateway
        .post(
            &format!("{topic}/events"),
            [&without_id, row, alter, row].concat(),
        )
        .await;
    assert_eq!(
        reply.each("status"),
        json!(["skipped", "written", "written", "written"]),
        "{}",
        reply.text
    );
    assert_eq!(reply.each("duplicate"), json!([null, null, null, true]));
    assert_eq!(
        [&topic, &dead, &ddl].map(|name| cluster.values(name)),
        [[row], [&without_id], [alter]]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn windows_carry_over_when_owner_group_is_switched_on_and_off() {
    let cluster = Cluster::shared().await;
    let first = cluster.topic(2).await;
    let second = cluster.topic(2).await;
    let topic = "{partitions: 2, delivery: exactly_once}";
    let start = async |group: &str, topics: &[&String]| {
        let entries: Vec<_> = topics
            .iter()
            .map(|name| format!("{name}: {topic}"))
            .collect();
        let settings = format!("shutdown_delay: 0s\ntopics: {{{}}}", entries.join(", "));
        Gateway::new(
            Some(&format!("{}, {group}", cluster.listener(0))),
            &settings,
        )
        .started()
        .await
    };
    let mut gateway = start("", &[&first]).await;
    send(&gateway, &first, "a").await.ok();
    gateway.stop("TERM").await;

    let mut gateway = start(&format!("owner_group: {first}.owners"), &[&first, &second]).await;
    assert_eq!(
        send(&gateway, &first, "a").await.each("duplicate"),
        json!([true])
    );
    send(&gateway, &second, "b").await.ok();
    gateway.stop("TERM").await;

    let gateway = start("", &[&second]).await;
    assert_eq!(
        send(&gateway, &second, "b").await.each("duplicate"),
        json!([true])
    );
    assert_eq!(
        [&first, &second].map(|name| cluster.values(name)),
        [["a"], ["b"]]
    );
}

#[tokio::test]
async fn window_memory_is_raised_without_a_pause() {
    let file = |memory: u32| settings("t", &format!("partitions: 1, window_memory: {memory}"));
    let gateway = Gateway::dev(&file(32)).await;
    send(&gateway, "t", "a").await.ok();
    assert_eq!(
        send(&gateway, "t", "b").await.each("code"),
        json!(["window_full"])
    );
    gateway
        .reloads("success", || gateway.configure(&file(64)))
        .await;
    send(&gateway, "t", "b").await.ok();
    assert_eq!(
        send(&gateway, "t", "a").await.each("duplicate"),
        json!([true])
    );
}
