//! An operator's ordinary mistakes, and what Keyway makes of them.

use rdkafka::admin::{NewTopic, TopicReplication};

use crate::support::cluster::LoneBroker;
use crate::support::{
    assert_contains, binary, cluster::Cluster, eventually, free_port, gateway::Gateway, keyway, run,
};

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_mistyped_broker_does_not_replace_one_that_works() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let gateway = cluster
        .gateway(&format!("topics: {{{topic}: {{partitions: 1}}}}"))
        .await;
    let good = std::fs::read_to_string(gateway.path("keyway.yaml")).unwrap();
    let mistyped = good.replace(
        &cluster.listener(0),
        &format!("brokers: ['127.0.0.1:{}']", free_port()),
    );
    gateway
        .reloads("failure", || gateway.write("keyway.yaml", mistyped))
        .await;
    assert_contains(&gateway.log(), "the new settings for Kafka cannot be used");
    gateway.post(&format!("{topic}/events?key=k"), 1).await.ok();
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_half_written_file_does_not_make_an_exactly_once_topic_plain() {
    let cluster = Cluster::shared().await;
    let other = cluster.topic(1).await;
    let topic = cluster.topic(1).await;
    let without = format!("topics:\n  {other}: {{partitions: 1}}\n");
    let half = format!("{without}  {topic}:\n    partitions: 1\n");
    let whole = format!("{half}    delivery: exactly_once\n");
    let gateway = cluster.gateway(&whole).await;
    let send = async || {
        crate::once::topics::send(&gateway, &topic, "a")
            .await
            .status
    };
    eventually("the topic is owned", async || send().await == 200).await;

    gateway
        .reloads("success", || gateway.configure(&without))
        .await;
    eventually("the topic's series are gone", async || {
        !gateway.admin("/metrics").await.text.contains(&topic)
    })
    .await;
    gateway
        .reloads("failure", || gateway.configure(&half))
        .await;
    assert_eq!(send().await, 404);
    gateway
        .reloads("success", || gateway.configure(&whole))
        .await;
    eventually("the topic is owned again", async || send().await == 200).await;
    assert_eq!(cluster.values(&topic).len(), 1);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_topic_with_too_few_partitions_is_unavailable_alone() {
    let cluster = Cluster::shared().await;
    let good = cluster.topic(1).await;
    let small = cluster.topic(2).await;
    let gateway = cluster
        .gateway(&format!(
            "topics: {{{good}: {{partitions: 1}}, {small}: {{partitions: 12}}}}"
        ))
        .await;
    gateway.post(&format!("{good}/events?key=k"), 1).await.ok();
    assert_eq!(
        gateway
            .post(&format!("{small}/events?key=k"), 1)
            .await
            .status,
        503
    );
    let checked = run(binary()
        .args(["check", "--config"])
        .arg(gateway.path("keyway.yaml")));
    assert_eq!(checked.code, 1);
    assert_contains(&checked.err, &small);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_broadcast_to_a_missing_topic_is_refused_and_a_new_dead_letter_topic_serves_at_once() {
    let cluster = Cluster::shared().await;
    let missing = Cluster::fresh_name();
    let topic = cluster.topic(1).await;
    let dead = cluster.topic(1).await;
    let settings = |more: &str| {
        let changes =
            "format: canal, cdc: {ddl: broadcast}, routing: {policy: pinned, partition: 0}";
        format!("topics: {{{missing}: {{{changes}}}, {topic}: {{partitions: 1, {more}}}}}")
    };
    let gateway = cluster.gateway(&settings("")).await;
    let ddl = r#"{"database": "d", "table": "t", "type": "ALTER", "isDdl": true, "sql": "ALTER TABLE t"}"#;
    assert_eq!(
        gateway.post(&format!("{missing}/events"), ddl).await.status,
        503
    );

    let with_dead_letters = settings(&format!("on_invalid: {{dead_letter: {dead}}}"));
    gateway
        .reloads("success", || gateway.configure(&with_dead_letters))
        .await;
    gateway
        .post(&format!("{topic}/events"), "\"no key\"")
        .await
        .ok();
    assert_eq!(cluster.count(&dead), 1);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn init_leaves_out_the_topics_of_other_programs() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let internal = format!("_schemas-{topic}");
    cluster
        .create(NewTopic::new(&internal, 1, TopicReplication::Fixed(3)))
        .await;
    let file = keyway(&format!("init --brokers {}", cluster.brokers), &[]).out;
    assert_contains(&file, &topic);
    assert!(!file.contains(&internal), "{file}");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn idle_callers_cannot_take_the_descriptors_that_probes_and_kafka_need() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(3).await;
    let mut gateway = Gateway::new(
        Some(&cluster.listener(0)),
        &format!("topics: {{{topic}: {{partitions: 3}}}}"),
    );
    gateway.descriptor_limit = Some(400);
    gateway.start().await;
    let events = format!("{topic}/events?key=k");
    // This opens the connection that the request below uses, though none to a broker.
    gateway
        .post(&format!("{events}&dry_run=true"), 1)
        .await
        .ok();
    let mut idle = Vec::new();
    for _ in 0..450 {
        idle.push(
            tokio::net::TcpStream::connect(("127.0.0.1", gateway.port))
                .await
                .unwrap(),
        );
    }
    let probe = crate::support::gateway::client()
        .build()
        .unwrap()
        .get(gateway.admin_url("/healthz"));
    assert_eq!(probe.send().await.unwrap().status(), 200);
    gateway.post(&events, 1).await.ok();
    assert!(
        !gateway.log().contains("Too many open files"),
        "{}",
        gateway.log()
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn owners_work_on_brokers_that_want_a_longer_session_timeout() {
    let turn = Cluster::alone().await;
    let broker = LoneBroker::with_properties(&turn, "group.min.session.timeout.ms=12000");
    let gateway = broker
        .cluster()
        .gateway("topics: {t: {partitions: 1, create: {}, delivery: exactly_once, id: '{/id}'}}")
        .await;
    eventually("the event is written", async || {
        gateway.post("t/events?key=k", r#"{"id": 1}"#).await.status == 200
    })
    .await;
}
