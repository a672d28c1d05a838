//! The least rights that the manual lists are enough, and `check` names each one that is missing.
//! The gateway logs in with SASL PLAIN and no TLS.

use serde_json::json;

use crate::support::{
    assert_contains,
    cluster::Cluster,
    eventually,
    gateway::Gateway,
    keyway,
    protocol::{Operation, Resource},
};

const SASL_WITHOUT_TLS: u16 = 50;

/// Makes a topic, with its group and transactional ids, that the user `limited` has only the Write right on.
async fn locked_topic(cluster: &Cluster) -> String {
    let topic = cluster.topic(2).await;
    cluster.allow("ANONYMOUS", Operation::All, Resource::Topic, &topic);
    cluster.allow(
        "ANONYMOUS",
        Operation::All,
        Resource::Group,
        &format!("keyway.{topic}"),
    );
    cluster.allow(
        "ANONYMOUS",
        Operation::All,
        Resource::TransactionalId,
        &format!("keyway.{topic}."),
    );
    cluster.allow("limited", Operation::Write, Resource::Topic, &topic);
    topic
}

pub fn limited_gateway(cluster: &Cluster, settings: &str) -> Gateway {
    let login = "security.protocol: SASL_PLAINTEXT, sasl.mechanism: PLAIN, sasl.username: limited, sasl.password: test-secret";
    let kafka = format!(
        "{}, properties: {{{login}}}",
        cluster.listener(SASL_WITHOUT_TLS)
    );
    Gateway::new(Some(&kafka), settings)
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_plain_topic_needs_only_the_write_right() {
    let cluster = Cluster::shared().await;
    let topic = locked_topic(&cluster).await;
    let gateway = limited_gateway(&cluster, &format!("topics: {{{topic}: {{partitions: 2}}}}"))
        .started()
        .await;
    eventually("the event is written", async || {
        gateway
            .post(&format!("{topic}/events?key=k"), "x")
            .await
            .status
            == 200
    })
    .await;
    assert_eq!(cluster.values(&topic), ["x"]);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn check_names_each_right_that_exactly_once_lacks_and_those_are_enough() {
    let cluster = Cluster::shared().await;
    let topic = locked_topic(&cluster).await;
    let gateway = limited_gateway(
        &cluster,
        &format!("topics: {{{topic}: {{partitions: 2, delivery: exactly_once}}}}"),
    );
    let check = || {
        keyway(
            &format!("check --config {}", gateway.path("keyway.yaml").display()),
            &[],
        )
    };
    eventually("the ACLs apply", async || check().err.lines().count() == 4).await;
    let findings = check().err;
    for right in [
        "Read right on it",
        "Read right on the group",
        "Write right on the transactional ids",
        "DescribeConfigs",
    ] {
        assert_contains(&findings, right);
    }

    cluster.allow("limited", Operation::Read, Resource::Topic, &topic);
    cluster.allow(
        "limited",
        Operation::DescribeConfigs,
        Resource::Topic,
        &topic,
    );
    cluster.allow(
        "limited",
        Operation::Read,
        Resource::Group,
        &format!("keyway.{topic}"),
    );
    cluster.allow(
        "limited",
        Operation::Write,
        Resource::TransactionalId,
        &format!("keyway.{topic}."),
    );
    eventually("check passes", async || check().code == 0).await;
    assert!(!check().out.contains("not fenced"));
    let gateway = gateway.started().await;
    let body = json!({"records": [{"key": "k", "id": "1", "value_text": "x"}]});
    gateway.post(&format!("{topic}/records"), &body).await.ok();
    assert_eq!(
        gateway
            .post(&format!("{topic}/records"), &body)
            .await
            .each("duplicate"),
        json!([true])
    );
}
