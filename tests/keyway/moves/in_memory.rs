//! A move as `keyway dev` shows it, and what the skew report proposes.

use serde_json::{Value, json};

use crate::support::{assert_contains, eventually, gateway::Gateway, keyway};

fn file(settings: &str) -> String {
    let settings = settings.trim_end().replace('\n', "\n    ");
    format!("topics:\n  t:\n    key: '{{/k}}'\n    moves: {{}}\n    {settings}")
}

async fn send_with_hot_key(gateway: &Gateway) -> Value {
    let key = |number: u32| {
        if number % 5 < 3 {
            "order-1".to_owned()
        } else {
            format!("k{number}")
        }
    };
    let events: Value = (0..5000).map(|number| json!({"k": key(number)})).collect();
    gateway.post("t/events", events).await.ok();
    gateway.admin("/v1/topics/t/skew?scope=fleet").await.ok()
}

#[tokio::test]
async fn the_proposed_rule_isolates_the_hot_key_live_and_ends_the_alarm() {
    let gateway = Gateway::dev(&file("partitions: 12")).await;
    let before = send_with_hot_key(&gateway).await;
    assert_eq!(before["diagnosis"]["code"], "hot_key");

    gateway
        .reloads("success", || {
            gateway.configure(&file(before["remedy"].as_str().unwrap()))
        })
        .await;
    let followed = keyway(
        &format!(
            "move --topic t --timeout 60s --url {}",
            gateway.admin_url("")
        ),
        &[],
    );
    assert_eq!(followed.code, 0, "{}{}", followed.out, followed.err);
    assert_contains(&followed.out, "t has settled");

    let mut after = send_with_hot_key(&gateway).await;
    eventually(
        "the new routing has been watched for long enough",
        async || {
            after = gateway.admin("/v1/topics/t/skew?scope=fleet").await.ok();
            after["diagnosis"]["code"] != "too_little_traffic"
        },
    )
    .await;
    assert_eq!(
        (&after["diagnosis"]["code"], &after["remedy"]),
        (&json!("balanced"), &Value::Null)
    );
    assert_eq!(after["partitions"][12]["events"], 3000);
    assert_eq!(
        after["partitions"][0]["events"],
        before["partitions"][0]["events"]
    );
    assert_eq!(
        gateway
            .metric(r#"keyway_partition_isolated{partition="12""#)
            .await,
        1.0
    );
    gateway.finish().await;
}

#[tokio::test]
async fn a_move_waits_for_missing_partitions_and_a_changed_key_needs_the_pause() {
    let gateway = Gateway::dev(&file("partitions: 2")).await;
    gateway
        .reloads("success", || gateway.configure(&file("partitions: 5")))
        .await;
    eventually("the move names what it waits for", async || {
        gateway
            .admin("/v1/topics/t/move")
            .await
            .text
            .contains("needs 5 partitions, and Kafka has 4")
    })
    .await;
    gateway.post("t/events", json!({"k": "a"})).await.ok();
    assert_eq!(gateway.metric("keyway_move_unsettled").await, 1.0);
    let followed = keyway(
        &format!(
            "move --topic t --timeout 1s --url {}",
            gateway.admin_url("")
        ),
        &[],
    );
    assert_eq!(followed.code, 1);
    assert_contains(&followed.out, "add the others");

    let other_key = file("partitions: 2").replace("/k", "/other");
    gateway
        .reloads("failure", || gateway.configure(&other_key))
        .await;
    gateway
        .reloads("success", || {
            gateway.configure(&format!("{other_key}\n    paused: true"))
        })
        .await;
    eventually("the new key is in force", async || {
        let topic = gateway.get("/v1/topics/t").await.ok();
        topic["fingerprint"] == topic["wanted_fingerprint"]
    })
    .await;
}

#[test]
fn opting_out_of_the_fleet_needs_fingerprints_and_allows_neither_moves_nor_follow() {
    for (settings, error) in [
        ("partitions: 1, moves: {}", "remove `fleet: none`"),
        ("partitions: follow", "give a number"),
        ("partitions: 1", "pin `fingerprint: \""),
    ] {
        let file = format!(
            "kafka: {{brokers: [127.0.0.1:1]}}\nfleet: none\ntopics: {{t: {{{settings}}}}}"
        );
        let checked = keyway("check --offline --config k.yaml", &[("k.yaml", &file)]);
        assert_eq!(checked.code, 2);
        assert_contains(&checked.err, error);
    }
}
