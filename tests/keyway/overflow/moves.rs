//! Moves behind a group that lags. The tests commit for it.

use rdkafka::{
    Message,
    admin::{NewTopic, TopicReplication},
    message::Headers,
};
use serde_json::{Value, json};

use super::DEFERRED_HEADER;
use crate::{
    moves::{Deployment, commit, two_keys_on},
    support::{assert_contains, cluster::Cluster, eventually, gateway::Reply, keyway},
};

fn x_on(partition: u32, more: &str) -> String {
    format!(
        "partitions: 2, {}, moves: {{groups: [TOPIC]}}, {more}",
        two_keys_on(partition, 0)
    )
}

/// The key `x` is being moved to partition 1, behind a group that has read one of its three events.
async fn deferring(more: &str) -> Deployment {
    let deployment = Deployment::start(Cluster::shared().await, 2, 2, &x_on(0, more)).await;
    deployment.can_defer().await;
    let mut first = Value::Null;
    for number in 1..=3 {
        let result = deployment.deliver(0, "x", json!({"n": number})).await;
        if number == 1 {
            first = result;
        }
    }
    commit(&deployment, &[0, 0]).await;
    deployment.reload(&x_on(1, more)).await;
    deployment
        .waits_for("has not been seen to commit; no key is deferred")
        .await;
    assert_eq!(deployment.overflow().await["queues"], json!([]));
    commit(&deployment, &[first["offset"].as_i64().unwrap() + 1, 0]).await;
    deployment.queue(|queue| queue["state"] == "waiting").await;
    deployment
}

async fn catch_up(deployment: &Deployment) {
    let cut = deployment.status(0).await["partitions"][0]["cut"]
        .as_i64()
        .unwrap();
    commit(deployment, &[cut, 0]).await;
}

/// The partition and number of each of the topic's records.
fn numbers(deployment: &Deployment) -> Vec<(i32, u64)> {
    let number = |record: &rdkafka::message::OwnedMessage| {
        serde_json::from_slice::<Value>(record.payload().unwrap()).unwrap()["n"]
            .as_u64()
            .unwrap()
    };
    let records = deployment.cluster.read(&deployment.topic);
    records
        .iter()
        .map(|record| (record.partition(), number(record)))
        .collect()
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_moving_keys_events_wait_in_sight_and_arrive_as_they_were_sent() {
    let deployment = deferring("overflow: {}").await;
    let Deployment {
        topic,
        replicas,
        cluster,
        ..
    } = &deployment;
    let an_hour_ago = jiff::Timestamp::now().as_millisecond() - 3_600_000;
    let record = json!({"records": [
        {"key": "x", "value": {"n": 4}, "headers": [{"name": "trace", "value": "t-1"}], "timestamp": an_hour_ago},
        {"key": "y", "value": {"n": 40}},
    ]});
    let results = replicas[1]
        .post(&format!("{topic}/records"), record)
        .await
        .ok()["results"]
        .take();
    assert_eq!(
        results[0],
        json!({"status": "written", "partition": 1, "deferred": true})
    );
    assert_eq!(
        results[1],
        json!({"status": "written", "partition": 0, "offset": 3})
    );
    let rest = replicas[0]
        .client
        .post(replicas[0].url(&format!("/topics/{topic}")))
        .header("content-type", "application/vnd.kafka.binary.v2+json");
    let rest = Reply::of(rest.body(r#"{"records":[{"key":"eA==","value":"eyJuIjo1fQ=="}]}"#))
        .await
        .ok();
    assert_eq!(
        (
            &rest["offsets"][0]["partition"],
            &rest["offsets"][0]["offset"]
        ),
        (&json!(1), &json!(-1))
    );
    let forged = json!({"records": [{"key": "y", "value": 1, "headers": [{"name": DEFERRED_HEADER, "value": "1"}]}]});
    replicas[0]
        .post(&format!("{topic}/records"), forged)
        .await
        .refused(422, "invalid_event", "the gateway's own");

    let queue = deployment.queue(|queue| queue["events"] == 2).await;
    assert_eq!(
        (&queue["reason"], &queue["slowest_group"]),
        (&json!("move"), &json!(topic))
    );
    assert_eq!(
        replicas[0]
            .metric(r#"keyway_overflow_events{reason="move""#)
            .await,
        2.0
    );
    let config = replicas[0].path("keyway.yaml");
    let found = keyway(
        &format!("find --config {} --topic {topic} x", config.display()),
        &[],
    )
    .out;
    assert_contains(
        &found,
        &format!("waiting in `keyway.overflow.{topic}`: 2 records"),
    );
    let followed = keyway(
        &format!(
            "move --url {} --topic {topic} --timeout 1s",
            replicas[0].admin_url("")
        ),
        &[],
    )
    .out;
    assert_contains(&followed, "has deferred 2 events");
    let checked = keyway(&format!("check --config {}", config.display()), &[]);
    assert_eq!(checked.code, 0, "{}", checked.err);

    catch_up(&deployment).await;
    deployment.settled().await;
    assert_eq!(
        deployment.deliver(1, "x", json!({"n": 6})).await["deferred"],
        Value::Null
    );
    assert_eq!(
        numbers(&deployment),
        [(0, 1), (0, 2), (0, 3), (0, 40), (1, 4), (1, 5), (1, 6)]
    );
    let copy = &cluster.read(topic)[4];
    assert_eq!(copy.timestamp().to_millis(), Some(an_hour_ago));
    assert_eq!(
        Vec::from_iter(copy.headers().unwrap().iter().map(|header| header.key)),
        ["trace", DEFERRED_HEADER]
    );
    eventually("the copied records are deleted", async || {
        cluster.read(&format!("keyway.overflow.{topic}")).is_empty()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn ids_follow_a_key_into_its_queue_and_out_of_it_across_restarts() {
    let mut deployment = deferring("overflow: {}, delivery: exactly_once, id: '{/n}'").await;
    let repeat = async |deployment: &Deployment, number: u32| {
        deployment.deliver(1, "x", json!({"n": number})).await["duplicate"] == true
    };
    assert!(repeat(&deployment, 2).await);
    assert!(!repeat(&deployment, 4).await);
    assert!(repeat(&deployment, 4).await);
    catch_up(&deployment).await;
    deployment.settled().await;
    for replica in &mut deployment.replicas {
        replica.stop("TERM").await;
        replica.start().await;
    }
    assert!(repeat(&deployment, 2).await && repeat(&deployment, 4).await);
    assert!(!repeat(&deployment, 5).await);
    assert_eq!(
        numbers(&deployment),
        [(0, 1), (0, 2), (0, 3), (1, 4), (1, 5)]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn overflow_cannot_be_removed_while_events_wait_and_taking_the_edit_back_returns_them() {
    let mut deployment = deferring("overflow: {}").await;
    deployment.deliver(0, "x", json!({"n": 4})).await;
    deployment.edit_one(1, &x_on(1, ""));
    eventually("the edit is put off", async || {
        let error = deployment.replicas[1].admin("/v1/status").await.ok()["reload_error"].take();
        error
            .as_str()
            .is_some_and(|error| error.contains("takes effect once they have been copied"))
    })
    .await;
    deployment.replicas[1].stop("KILL").await;
    deployment.replicas[1].start().await;
    deployment.replicas[1]
        .post(&deployment.events("x"), "{}")
        .await
        .refused(503, "fleet_unavailable", "put `overflow` back");

    deployment.reload(&x_on(0, "overflow: {}")).await;
    deployment.settled().await;
    deployment.deliver(1, "x", json!({"n": 5})).await;
    assert_eq!(
        numbers(&deployment),
        [1, 2, 3, 4, 5].map(|number| (0, number))
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_copy_that_the_topic_refuses_stops_its_queue_until_that_is_mended() {
    let deployment = deferring("overflow: {}").await;
    let Deployment { topic, cluster, .. } = &deployment;
    let large = String::from_iter((0..20_000).map(|_| fastrand::alphanumeric()));
    for (number, note) in [(4, ""), (5, large.as_str()), (6, "")] {
        deployment
            .deliver(0, "x", json!({"n": number, "note": note}))
            .await;
    }
    cluster.set(topic, "max.message.bytes", "5000").await;
    catch_up(&deployment).await;
    deployment
        .waits_for("with `event_too_large`; raise the topic's `max.message.bytes`")
        .await;
    assert_eq!(
        deployment.replicas[0].metric("keyway_overflow_stuck").await,
        1.0
    );
    cluster.set(topic, "max.message.bytes", "1000000").await;
    deployment.settled().await;
    assert_eq!(
        numbers(&deployment),
        [(0, 1), (0, 2), (0, 3), (1, 4), (1, 5), (1, 6)]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn nothing_is_deferred_to_a_topic_that_could_drop_it() {
    let deployment = Deployment::new(Cluster::shared().await, 2, 1).await;
    let overflow = format!("keyway.overflow.{}", deployment.topic);
    deployment
        .cluster
        .create(NewTopic::new(&overflow, 2, TopicReplication::Fixed(3)))
        .await;
    let deployment = deployment.started(&x_on(0, "overflow: {}")).await;
    let finding = "could drop events that wait; set `retention.ms=-1`";
    assert_contains(
        &keyway(
            &format!(
                "check --config {}",
                deployment.replicas[0].path("keyway.yaml").display()
            ),
            &[],
        )
        .err,
        finding,
    );
    deployment.reload(&x_on(1, "overflow: {}")).await;
    deployment.waits_for(finding).await;
    assert_eq!(deployment.home(0, "x").await, 0);
}

mod slow {
    use super::*;

    #[tokio::test]
    #[ignore = "slow: scripts/upgrade"]
    async fn in_a_rolling_upgrade_the_released_version_neither_meets_nor_overtakes_deferred_keys() {
        let released = std::env::var_os("KEYWAY_RELEASED_BINARY")
            .expect("this test needs the released build: run scripts/upgrade");
        let mut deployment = deferring("overflow: {}").await;
        deployment.deliver(0, "x", json!({"n": 4})).await;
        deployment.replicas[1].stop("TERM").await;
        deployment.replicas[1].binary = Some(released);
        deployment.edit_one(1, &x_on(1, ""));
        deployment.replicas[1].spawn();
        let old = &deployment.replicas[1];
        eventually("it listens", async || {
            old.client
                .get(old.admin_url("/healthz"))
                .send()
                .await
                .is_ok()
        })
        .await;
        eventually("it says why it cannot serve", async || {
            let refused = old.post(&deployment.events("x"), "{}").await;
            assert_eq!(refused.status, 503);
            refused.text.contains("is not in version 1 of the format")
        })
        .await;
        catch_up(&deployment).await;
        eventually("the move has settled", async || {
            deployment.status(0).await["state"] == "settled"
        })
        .await;
        assert_eq!(numbers(&deployment), [(0, 1), (0, 2), (0, 3), (1, 4)]);

        deployment.replicas[1].stop("KILL").await;
        eventually("the overflow topic is out of use", async || {
            deployment
                .cluster
                .read(&format!("keyway.overflow.{}", deployment.topic))
                .is_empty()
        })
        .await;
        crate::support::pause(6.0).await;
        deployment.replicas[1].start().await;
        eventually("the new replica says why nobody is deferred", async || {
            let error = deployment.overflow().await["error"].to_string();
            error.contains("runs version 0.1, which cannot defer keys")
        })
        .await;

        // Once the files agree, the released version begins a move of the only kind that it knows.
        deployment.edit_one(1, &x_on(0, ""));
        deployment.edit_one(0, &x_on(0, "overflow: {}"));
        deployment.waits_for("commits them within a hold").await;
        assert_eq!(deployment.overflow().await["queues"], json!([]));
    }
}
