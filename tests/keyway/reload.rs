//! Reloads, on the in-memory broker.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    assert_contains, eventually,
    gateway::{Gateway, Reply},
};

fn orders(settings: &str) -> String {
    format!("topics:\n  orders: {{partitions: 12, {settings}}}\n")
}

async fn partition(gateway: &Gateway) -> serde_json::Value {
    gateway
        .post("orders/events?key=order-1&dry_run=true", "x")
        .await
        .each("partition")[0]
        .take()
}

#[tokio::test]
async fn new_topics_and_limits_apply_and_a_bad_file_changes_nothing() {
    let gateway = Gateway::dev(&orders("")).await;
    gateway.reloads("success", || gateway.signal("HUP")).await;
    gateway
        .reloads("success", || {
            gateway.configure(&format!(
                "limits: {{events: 1}}\n{}  more: {{partitions: 2}}",
                orders("")
            ))
        })
        .await;
    gateway.post("more/events?key=k", "x").await.ok();
    gateway
        .post("orders/events?key=k", "[1,2]")
        .await
        .refused(413, "too_many_events", "");

    gateway
        .reloads("failure", || {
            gateway.configure(&orders("routing: {policy: pinned, partition: 12}"))
        })
        .await;
    assert_eq!(
        gateway.metric("keyway_config_last_reload_successful").await,
        0.0
    );
    assert_contains(
        &gateway.log(),
        "keyway.yaml:4: topics.orders.routing.partition: partition 12 does not exist",
    );
    gateway.post("more/events?key=k", "x").await.ok();

    gateway
        .reloads("success", || gateway.configure(&orders("")))
        .await;
    gateway
        .post("more/events?key=k", "x")
        .await
        .refused(404, "unknown_topic", "");
    assert_eq!(
        gateway.metric("keyway_config_last_reload_successful").await,
        1.0
    );
    gateway.finish().await;
}

#[tokio::test]
async fn routing_changes_only_while_the_topic_is_paused() {
    let gateway = Gateway::dev(&orders("")).await;
    let fingerprint = gateway.get("/v1/topics/orders").await.ok()["fingerprint"].take();
    gateway
        .reloads("failure", || {
            gateway.configure(&orders("routing: {hash: crc32}"))
        })
        .await;
    assert_contains(&gateway.log(), "set `paused: true`");
    assert_eq!(partition(&gateway).await, 10);

    gateway
        .reloads("success", || gateway.configure(&orders("paused: true")))
        .await;
    gateway
        .post("orders/events?key=order-1", "x")
        .await
        .refused(503, "paused", "");
    gateway
        .reloads("failure", || {
            gateway.configure(&orders(&format!(
                "paused: true, routing: {{hash: crc32}}, fingerprint: {fingerprint}"
            )))
        })
        .await;
    gateway
        .reloads("success", || {
            gateway.configure(&orders("routing: {hash: crc32}"))
        })
        .await;
    assert_eq!(
        gateway
            .post("orders/events?key=order-1", "x")
            .await
            .each("partition"),
        json!([crc32fast::hash(b"order-1") % 12])
    );
    assert!(
        !gateway
            .admin("/metrics")
            .await
            .text
            .contains(fingerprint.as_str().unwrap())
    );
}

#[tokio::test]
async fn a_new_routing_waits_for_requests_that_began_under_the_old_one() {
    let gateway = Gateway::dev(&orders("")).await;
    let mut upload = tokio::net::TcpStream::connect(("127.0.0.1", gateway.port))
        .await
        .unwrap();
    upload.write_all(b"POST /v1/topics/orders/events?key=order-1 HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: 1\r\n\r\n").await.unwrap();
    eventually("the upload is admitted", async || {
        gateway.metric("keyway_queued_bytes").await > 0.0
    })
    .await;
    gateway.configure(&orders(
        "paused: true, routing: {policy: pinned, partition: 0}",
    ));
    eventually("the reload waits", async || {
        gateway
            .admin("/v1/status")
            .await
            .text
            .contains("has drained")
    })
    .await;
    assert_eq!(partition(&gateway).await, 10);

    let mut answer = String::new();
    let done = r#"keyway_config_reloads_total{result="success"}"#;
    upload.write_all(b"x").await.unwrap();
    upload.read_to_string(&mut answer).await.unwrap();
    assert_contains(&answer, r#""status":"written","partition":10"#);
    eventually("the reload applies", async || {
        gateway.metric(done).await == 1.0
    })
    .await;
    eventually("the routing is in force", async || {
        partition(&gateway).await == 0
    })
    .await;
}

#[tokio::test]
async fn a_secret_or_lookup_table_swapped_as_kubernetes_does_is_picked_up() {
    let settings = orders("paused: true, routing: {policy: rules, rules: [{lookup: keys.csv}]}");
    let gateway = Gateway::new(
        None,
        &format!(
            "auth: {{tokens: [{{name: a, token: \"${{file:token}}\", topics: [orders]}}]}}\n{settings}"
        ),
    );
    swap(&gateway, "..1", "first\n", "k,1");
    for name in ["token", "keys.csv"] {
        symlink(format!("..data/{name}"), gateway.path(name)).unwrap();
    }
    let gateway = gateway.started().await;
    let route = async |token| {
        Reply::of(
            gateway
                .request("orders/events?key=k&dry_run=true", "x")
                .bearer_auth(token),
        )
        .await
    };
    assert_eq!(route("first").await.each("partition"), json!([1]));
    gateway
        .reloads("success", || swap(&gateway, "..2", "second\n", "k,2"))
        .await;
    assert_eq!(route("first").await.status, 401);
    eventually("the table is in force", async || {
        route("second").await.each("partition") == json!([2])
    })
    .await;
}

fn swap(gateway: &Gateway, version: &str, token: &str, table: &str) {
    fs::create_dir(gateway.path(version)).unwrap();
    fs::write(gateway.path(version).join("token"), token)
        .and(fs::write(gateway.path(version).join("keys.csv"), table))
        .unwrap();
    symlink(version, gateway.path("..new"))
        .and_then(|()| fs::rename(gateway.path("..new"), gateway.path("..data")))
        .unwrap();
}
