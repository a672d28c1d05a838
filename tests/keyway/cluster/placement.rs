//! Keys land where other clients put them, and `keyway plan` recognises those clients.

use std::{collections::BTreeMap, time::Duration};

use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer},
    producer::{BaseProducer, BaseRecord, Producer},
};
use serde_json::{Value, json};

use crate::support::{assert_contains, cluster::Cluster, eventually, keyway, succeed};

fn keys() -> Vec<String> {
    (0..10_000)
        .map(|number| format!("{}{number}", ["order-", "订单", "é", "😀-", ""][number % 5]))
        .collect()
}

fn write_with_java(cluster: &Cluster, topic: &str, keys: &[String]) {
    let lines = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &lines,
        keys.iter()
            .map(|key| format!("{key}\tv\n"))
            .collect::<String>(),
    )
    .unwrap();
    succeed(
        cluster
            .tool(
                "ConsoleProducer",
                &format!("--topic {topic} --reader-property parse.key=true"),
            )
            .stdin(lines.reopen().unwrap()),
    );
}

fn write_with_librdkafka(cluster: &Cluster, topic: &str, keys: &[String], partitioner: &str) {
    let producer: BaseProducer = cluster
        .settings()
        .set("partitioner", partitioner)
        .set("enable.idempotence", "true")
        .create()
        .unwrap();
    for key in keys.iter() {
        producer
            .send(BaseRecord::to(topic).key(key).payload("v"))
            .unwrap();
    }
    producer.flush(Duration::from_secs(60)).unwrap();
}

fn homes(cluster: &Cluster, topic: &str) -> BTreeMap<Vec<u8>, i32> {
    cluster
        .read(topic)
        .iter()
        .map(|record| (record.key().unwrap().to_vec(), record.partition()))
        .collect()
}

fn plan(cluster: &Cluster, topic: &str, settings: &str, options: &str) -> (i32, Value) {
    let file = format!(
        "kafka: {{{}}}\ntopics: {{{topic}: {{{settings}}}}}",
        cluster.listener(0)
    );
    let ran = keyway(
        &format!("plan --json --config k.yaml --topic {topic}{options}"),
        &[("k.yaml", &file)],
    );
    (ran.code, serde_json::from_str(&ran.out).expect(&ran.err))
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn ten_thousand_keys_land_where_java_and_librdkafka_put_them() {
    let cluster = Cluster::shared().await;
    let keys = keys();
    for (hash, partitioner) in [
        ("murmur2", None),
        ("crc32", Some("consistent_random")),
        ("fnv1a", Some("fnv1a")),
    ] {
        let theirs = cluster.topic(12).await;
        let ours = cluster.topic(12).await;
        match partitioner {
            Some(partitioner) => write_with_librdkafka(&cluster, &theirs, &keys, partitioner),
            None => write_with_java(&cluster, &theirs, &keys),
        }
        let settings = format!("partitions: 12, routing: {{hash: {hash}}}");
        let gateway = cluster
            .gateway(&format!("topics: {{{ours}: {{{settings}}}}}"))
            .await;
        gateway
            .post(
                &format!("{ours}/records"),
                json!({"records": keys.iter().map(|key| json!({"key": key, "value": 1})).collect::<Value>()}),
            )
            .await
            .ok();
        let expected = homes(&cluster, &theirs);
        assert!(
            expected.len() == keys.len() && homes(&cluster, &ours) == expected,
            "{hash}"
        );

        let (code, same) = plan(&cluster, &theirs, &settings, "");
        assert_eq!(
            (code, &same["keys"], &same["moved_keys"]),
            (0, &json!(10_000), &json!(0))
        );
        let (code, other) = plan(
            &cluster,
            &theirs,
            "partitions: 12, routing: {hash: jump}",
            "",
        );
        assert_eq!(
            (code, &other["old_producer"]),
            (
                1,
                &json!({"hash": hash, "partitions": 12, "key_encoding": "text", "has_key_schema": false, "explains": 1.0})
            )
        );
        cluster.delete(&theirs).await;
        cluster.delete(&ours).await;
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn plan_finds_quoted_keys_an_old_count_split_keys_and_lag() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(6).await;
    // The REST proxies write their keys with Jackson, which escapes an emoji.
    let quoted = keys()
        .iter()
        .take(1000)
        .map(|key| format!("\"{key}\"").replace('😀', r"\uD83D\uDE00"))
        .collect::<Vec<_>>();
    write_with_librdkafka(&cluster, &topic, &quoted, "murmur2");
    cluster.grow(&topic, 8).await;
    eventually("the topic has grown", async || {
        (0..3).all(|_| {
            keyway(&format!("init --brokers {}", cluster.brokers), &[])
                .out
                .contains(&format!("{topic}:\n    partitions: 8"))
        })
    })
    .await;
    let (code, found) = plan(&cluster, &topic, "partitions: 6", "");
    assert_eq!(
        (code, &found["old_producer"]),
        (
            1,
            &json!({"hash": "murmur2", "partitions": 6, "key_encoding": "json", "has_key_schema": false, "explains": 1.0})
        )
    );
    assert_eq!(
        plan(&cluster, &topic, "partitions: 6, key_encoding: json", "").0,
        0
    );

    let group: BaseConsumer = cluster.settings().set("group.id", &topic).create().unwrap();
    let mut offsets = TopicPartitionList::new();
    offsets
        .add_partition_offset(&topic, 0, Offset::Offset(10))
        .unwrap();
    eventually("the offset is committed", async || {
        group.commit(&offsets, CommitMode::Sync).is_ok()
    })
    .await;
    let (_, lagging) = plan(
        &cluster,
        &topic,
        "partitions: 8, key_encoding: json",
        &format!(" --group {topic}"),
    );
    assert_eq!(
        lagging["lag"][0],
        json!({"partition": 0, "records": lagging["before"]["events"][0].as_u64().unwrap() - 10})
    );

    write_with_librdkafka(&cluster, &topic, &quoted, "murmur2");
    assert!(
        plan(&cluster, &topic, "partitions: 8, key_encoding: json", "").1["split_keys"].as_u64()
            > Some(500)
    );
    // The keys have moved once, so the routing that they moved to moves none.
    assert_eq!(
        plan(&cluster, &topic, "partitions: 8, key_encoding: json", "").1["moved_keys"],
        0
    );
    let file = keyway(
        &format!("init --rest-proxy --brokers {}", cluster.brokers),
        &[],
    )
    .out;
    assert_contains(
        &keyway("check --offline --config k.yaml", &[("k.yaml", &file)]).out,
        "is good",
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn plan_says_that_stored_keys_are_javas_longs() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(12).await;
    let as_text = "partitions: 12, key: '{/shop}'";
    let as_long = format!("{as_text}, key_encoding: long");
    let gateway = cluster
        .gateway(&format!("topics: {{{topic}: {{{as_long}}}}}"))
        .await;
    let events: Value = (1001..1201).map(|shop| json!({"shop": shop})).collect();
    gateway.post(&format!("{topic}/events"), events).await.ok();
    assert_eq!(homes(&cluster, &topic)[&1001_i64.to_be_bytes()[..]], 11);

    let (code, found) = plan(&cluster, &topic, as_text, "");
    assert_eq!(
        (code, &found["old_producer"]["key_encoding"]),
        (1, &json!("long"))
    );
    assert_eq!(plan(&cluster, &topic, &as_long, "").0, 0);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_group_that_has_not_met_a_new_partition_is_not_ready() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    write_with_librdkafka(&cluster, &topic, &keys()[..100], "murmur2");
    let join = |refresh_ms: &str| {
        let member: BaseConsumer = cluster
            .settings()
            .set("group.id", &topic)
            .set("auto.offset.reset", "earliest")
            .set("auto.commit.interval.ms", "100")
            .set("topic.metadata.refresh.interval.ms", refresh_ms)
            .create()
            .unwrap();
        member.subscribe(&[&topic]).unwrap();
        member
    };
    let ready = |settings| plan(&cluster, &topic, settings, &format!(" --group {topic}"));
    let member = join("300000");
    eventually("the member has committed everything", async || {
        while member.poll(Duration::ZERO).is_some() {}
        cluster.has_committed(&topic, &topic, 1)
    })
    .await;

    cluster.grow(&topic, 2).await;
    let found = ready("partitions: 2");
    assert_eq!(found.1["lag"], json!([{"partition": 0, "records": 0}]));
    assert_eq!((found.0, &found.1["unknown_to_group"]), (1, &json!([1])));

    drop(member);
    let member = join("500");
    eventually("the member has both partitions", async || {
        while member.poll(Duration::ZERO).is_some() {}
        member.assignment().unwrap().count() == 2
    })
    .await;
    assert_eq!(ready("partitions: 2").0, 0);
}
