//! The fleet and a move with the least rights that the manual lists. `check` names each one that is missing.

use super::pinned;
use crate::{
    cluster::rights::limited_gateway,
    support::{
        assert_contains,
        cluster::Cluster,
        eventually, keyway,
        protocol::{Operation, Resource},
    },
};

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn each_missing_right_is_named_and_those_are_enough_for_a_move() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(2).await;
    let fleet = Cluster::fresh_name();
    let group = Cluster::fresh_name();
    let ids = format!("keyway.{topic}.");
    for (resource, name) in [
        (Resource::Topic, &topic),
        (Resource::Topic, &fleet),
        (Resource::Group, &group),
        (Resource::TransactionalId, &ids),
    ] {
        cluster.allow("ANONYMOUS", Operation::All, resource, name);
    }
    cluster.allow("limited", Operation::Write, Resource::Topic, &topic);
    let file = |partition| {
        let moves = format!("moves: {{groups: [{{name: {group}, reset: earliest}}]}}");
        format!(
            "fleet: {{topic: {fleet}}}\ntopics: {{{topic}: {{{}, {moves}}}}}",
            pinned(partition)
        )
    };
    let mut gateway = limited_gateway(&cluster, &file(0));
    let command = format!("check --config {}", gateway.path("keyway.yaml").display());
    let findings = || {
        let checked = keyway(&command, &[]);
        checked.out + &checked.err
    };
    eventually("the ACLs apply", async || {
        findings().contains("Read right on `")
    })
    .await;
    gateway.spawn();
    eventually("the gateway says what it lacks", async || {
        gateway
            .log()
            .contains("grant Create, Write and Read on it, or opt out")
    })
    .await;
    assert_eq!(gateway.admin("/readyz").await.status, 503);

    for (finding, operation, resource, name) in [
        (
            "Describe and Write rights on it",
            Operation::Write,
            Resource::Topic,
            &fleet,
        ),
        (
            "Describe right on the group",
            Operation::Describe,
            Resource::Group,
            &group,
        ),
        ("Read right on `", Operation::Read, Resource::Topic, &topic),
        (
            "Write right on the transactional ids",
            Operation::Write,
            Resource::TransactionalId,
            &ids,
        ),
    ] {
        assert_contains(&findings(), finding);
        cluster.allow("limited", operation, resource, name);
        eventually("the right applies", async || !findings().contains(finding)).await;
    }
    // The cluster itself has no ACL, so everyone may create topics.
    eventually("the fleet topic is made", async || {
        findings().contains("Read right on it; grant")
    })
    .await;
    cluster.allow("limited", Operation::Read, Resource::Topic, &fleet);
    eventually("check passes", async || keyway(&command, &[]).code == 0).await;

    let route = format!("{topic}/events?key=x");
    eventually("the event is written", async || {
        gateway.post(&route, 1).await.status == 200
    })
    .await;
    cluster
        .commit(&group, &topic, &[cluster.count(&topic)])
        .await;
    gateway
        .reloads("success", || gateway.configure(&file(1)))
        .await;
    eventually("the move has settled", async || {
        gateway
            .admin(&format!("/v1/topics/{topic}/move"))
            .await
            .json["state"]
            == "settled"
    })
    .await;
    assert_eq!(gateway.post(&route, 2).await.each("partition")[0], 1);
}
