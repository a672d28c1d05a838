//! What an operator sees of an incident: `keyway top`, lag, and the fleet's errors.

use serde_json::{Value, json};

use crate::{
    moves::Deployment,
    support::{assert_contains, cluster::Cluster, eventually, gateway::Reply, keyway},
};

const HOT: &str = "hot\u{1b}[2J\u{9b}\u{202e}";

/// A topic whose keys librdkafka's hash has placed, with one that has half of the events, and a group that has read nothing.
async fn incident(replicas: usize) -> Deployment {
    let deployment = Deployment::start(
        Cluster::shared().await,
        6,
        replicas,
        "partitions: 6, key: '{/k}', routing: {hash: crc32}",
    )
    .await;
    let event = |number: u32| json!({"k": if number.is_multiple_of(2) { HOT.into() } else { format!("key-{number}") }});
    deployment.replicas[0]
        .post(
            &format!("{}/events", deployment.topic),
            Value::from_iter((0..6000).map(event)),
        )
        .await
        .ok();
    deployment
        .cluster
        .commit(
            &format!("{}-g", deployment.topic),
            &deployment.topic,
            &[0; 6],
        )
        .await;
    deployment
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn top_plan_and_the_page_see_the_same_and_give_the_same_advice() {
    let deployment = incident(1).await;
    let Deployment {
        topic,
        cluster,
        replicas,
        ..
    } = &deployment;
    let top = |options: &str| {
        keyway(
            &format!(
                "top -b {} -t {topic} -F kcat.conf{options}",
                cluster.brokers
            ),
            &[("kcat.conf", "\u{feff}# kcat\r\nclient.id = top\r\n")],
        )
        .out
    };
    let (text, as_json) = (top(""), top(" --json --max-records 3000"));
    assert!(!format!("{text}{as_json}").contains(['\u{1b}', '\u{9b}', '\u{202e}']));
    assert_contains(&text, "`partitions: 6`, `hash: crc32`");
    let view: Value = serde_json::from_str(&as_json).unwrap();
    let skew = &view["skew"];
    assert_eq!(
        (
            &skew["diagnosis"]["code"],
            &skew["hot_keys"][0]["key"],
            &view["offsets"]
        ),
        (&json!("hot_key"), &json!(HOT), &json!(6000))
    );
    assert!(skew["events"].as_u64() <= Some(3000));
    let hot = &skew["partitions"][skew["hot_keys"][0]["partition"].as_u64().unwrap() as usize];
    assert!(hot["lag"][format!("{topic}-g")].as_u64() > Some(3000));

    let page = replicas[0]
        .admin(&format!("/v1/topics/{topic}/skew"))
        .await
        .ok();
    let config = replicas[0].path("keyway.yaml");
    let plan = |options: &str| {
        let command = format!(
            "plan --config {} --topic {topic} {options} --json",
            config.display()
        );
        serde_json::from_str::<Value>(&keyway(&command, &[]).out).unwrap()
    };
    assert_eq!(
        [&plan("--suggest")["suggestion"]["yaml"], &skew["remedy"]],
        [&page["remedy"]; 2]
    );
    assert_eq!(
        plan("--last 150")["before"]["skew_ratio"],
        page["skew_ratio"]
    );

    let file = format!(
        "kafka: {{{}}}\nfleet: {{topic: {topic}.none}}\ntopics: {{'{topic}*': {{partitions: follow}}}}",
        cluster.listener(0)
    );
    let planned = keyway(
        &format!("plan --config k.yaml --topic {topic}"),
        &[("k.yaml", &file)],
    );
    assert_contains(&planned.out, "`hash: crc32`");
    let found = (1..20).step_by(2).map(|number| {
        keyway(
            &format!("find --config k.yaml --topic {topic} key-{number}"),
            &[("k.yaml", &file)],
        )
        .out
    });
    assert!(
        found
            .into_iter()
            .any(|found| found.contains("Found 1 record")
                && found.contains("another producer has written it"))
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn one_replica_shows_the_lag_and_the_errors_of_all() {
    let deployment = incident(2).await;
    let Deployment {
        topic,
        replicas,
        cluster,
        ..
    } = &deployment;
    eventually("the lag is in the metrics", async || {
        replicas[1]
            .admin("/metrics")
            .await
            .text
            .contains("keyway_group_lag{")
    })
    .await;
    assert_eq!(
        replicas[1]
            .metric(&format!(r#"keyway_group_lag{{group="{topic}-g""#))
            .await,
        6000.0
    );

    replicas[0]
        .post(&format!("{topic}/events?dry_run=true"), "{")
        .await
        .refused(400, "malformed", "");
    replicas[0]
        .post(&format!("{topic}/events?key=secret-key"), r#"{"k":"a"}"#)
        .await
        .refused(422, "key_mismatch", "secret-key");
    let mut errors = Value::Null;
    eventually("the other replica knows of the error", async || {
        errors = replicas[1].admin("/v1/status").await.ok()["errors"].take();
        errors != json!([])
    })
    .await;
    assert_eq!(
        (
            errors.as_array().unwrap().len(),
            &errors[0]["code"],
            &errors[0]["topic"]
        ),
        (1, &json!("key_mismatch"), &json!(topic))
    );
    assert_contains(errors[0]["message"].as_str().unwrap(), "secret-key");
    assert!(
        !cluster
            .values(&deployment.fleet_topic())
            .concat()
            .contains("secret-key")
    );

    deployment.edit("partitions: 5, key: '{/k}', moves: {}, fingerprint: '0123456789abcdef'");
    eventually("the edit is refused", async || {
        replicas[0].log().contains("they move live")
    })
    .await;
    let followed = keyway(
        &format!(
            "move --url {} --topic {topic} --timeout 1s",
            replicas[0].admin_url("")
        ),
        &[],
    );
    assert_eq!(followed.code, 1);
    assert_contains(&followed.out, "has not taken its file");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_failed_requests_log_line_names_its_caller() {
    let cluster = Cluster::shared().await;
    let gateway = cluster.gateway("auth: {tokens: [{name: shop, token: sixteen-characters, topics: [t]}]}\ntopics: {t: {partitions: 1}}").await;
    for topic in ["t", "other"] {
        Reply::of(
            gateway
                .request(&format!("{topic}/events"), "{}")
                .bearer_auth("sixteen-characters"),
        )
        .await;
    }
    eventually("both are logged", async || {
        gateway.log().matches(r#"caller="shop""#).count() == 2
    })
    .await;
}
