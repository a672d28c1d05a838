//! Deliveries that the gateway retries for a sender that never does.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    support::{
        assert_contains,
        cluster::Cluster,
        eventually,
        gateway::{Gateway, Reply},
        pause, root,
    },
    webhooks::sign,
};

const SECRET: &str = "a-secret";

fn payload(number: usize, padding: usize) -> String {
    json!({"repository": {"id": 7}, "number": number, "padding": "x".repeat(padding)}).to_string()
}

async fn deliver(gateway: &Gateway, topic: &str, number: usize, padding: usize) -> Reply {
    let body = payload(number, padding);
    let request = gateway
        .request(&format!("{topic}/events"), body.clone())
        .header(
            "x-hub-signature-256",
            format!("sha256={}", sign(SECRET, &body)),
        );
    // GitHub hangs up after that long.
    Reply::of(
        request
            .header("x-github-event", "push")
            .header("x-github-delivery", format!("delivery-{number}"))
            .timeout(Duration::from_secs(10)),
    )
    .await
}

async fn during_an_outage(count: usize) {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(6).await;
    let manual = std::fs::read_to_string(root().join("docs/webhooks.md")).unwrap();
    let snippet = manual
        .split("```")
        .find(|block| block.contains("scheme: github"))
        .unwrap();
    let settings = snippet
        .replace("yaml\n", "")
        .replace("[github]", &format!("[{topic}]"))
        .replace("  github:", &format!("  {topic}:"))
        .replace("${GITHUB_WEBHOOK_SECRET}", SECRET);
    let gateway = cluster.gateway(&settings).await;
    deliver(&gateway, &topic, 0, 0).await.ok();

    for broker in 1..=3 {
        cluster.fault(&format!("kill {broker}"));
    }
    join_all((1..=count).map(async |number| {
        pause(number as f64).await;
        deliver(&gateway, &topic, number, 0)
            .await
            .refused(503, "still_trying", "1h");
    }))
    .await;
    assert_eq!(
        gateway.metric("keyway_waiting_deliveries").await,
        count as f64
    );
    cluster.heal().await;
    let healed = Instant::now();
    eventually("no delivery waits", async || {
        gateway.metric("keyway_waiting_deliveries").await == 0.0
    })
    .await;
    println!(
        "{count} deliveries were written {:?} after the cluster was whole",
        healed.elapsed()
    );
    assert_eq!(
        cluster.values(&topic),
        Vec::from_iter((0..=count).map(|number| payload(number, 0)))
    );
    gateway.finish().await;
}

#[tokio::test]
async fn what_waits_is_bounded_and_is_written_or_logged_by_the_end() {
    let settings = |paused: &str| {
        format!(
            "request_timeout: 1s\nshutdown_delay: 0s\nlimits: {{memory: 8MiB, body: 1MiB}}\n\
         auth: {{tokens: [{{name: shop, token: shops-token, topics: [other]}}], webhooks: [{{name: github, scheme: github, secret: {SECRET}, topics: [t]}}]}}\n\
         topics: {{t: {{partitions: 1, key: '{{/repository/id}}', paused: {paused}}}, other: {{partitions: 1, key: '{{/repository/id}}'}}}}"
        )
    };
    let mut gateway = Gateway::dev(&settings("true")).await;
    for number in 0..2 {
        deliver(&gateway, "t", number, 300_000)
            .await
            .refused(503, "still_trying", "");
    }
    deliver(&gateway, "t", 2, 300_000)
        .await
        .refused(429, "overloaded", "not kept");
    Reply::of(
        gateway
            .request("other/events", payload(0, 900_000))
            .bearer_auth("shops-token"),
    )
    .await
    .ok();
    gateway
        .reloads("success", || gateway.configure(&settings("false")))
        .await;
    eventually("they are written", async || {
        gateway.metric("keyway_waiting_deliveries").await == 0.0
    })
    .await;
    assert_eq!(
        deliver(&gateway, "t", 3, 0).await.each("offset"),
        json!([2])
    );
    assert_eq!(gateway.metric("keyway_dropped_deliveries_total").await, 1.0);

    gateway
        .reloads("success", || gateway.configure(&settings("true")))
        .await;
    deliver(&gateway, "t", 4, 0)
        .await
        .refused(503, "still_trying", "");
    assert_eq!(gateway.stop("TERM").await, Some(0));
    let dropped = String::from_iter(
        gateway
            .log()
            .lines()
            .filter(|line| line.contains("is dropped")),
    );
    assert_contains(&dropped, "delivery-2");
    assert_contains(&dropped, "delivery-4");
    assert_eq!(dropped.matches("delivery-").count(), 2);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn deliveries_outlast_a_short_outage() {
    during_an_outage(4).await;
}

mod slow {
    #[tokio::test]
    #[ignore = "slow: scripts/faults"]
    async fn deliveries_outlast_an_outage_of_two_minutes() {
        super::during_an_outage(120).await;
    }
}
