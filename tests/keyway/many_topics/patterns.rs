//! Patterns on the in-memory broker.

use serde_json::json;

use crate::support::{
    assert_contains, eventually,
    gateway::{Gateway, Reply},
    keyway,
};

const TENANTS: &str = "topics:\n  tenant-*: {partitions: 4, key: '{/id}', create: {}}";
const EVENT: &str = r#"{"id":"a"}"#;

#[tokio::test]
async fn an_exact_name_wins_and_then_the_first_pattern_in_the_file() {
    let gateway = Gateway::dev(
        "topics:\n  z-b*: {partitions: 2, create: {}}\n  z-*: {partitions: 3, create: {}}\n  '*': {partitions: 5, create: {}}\n  z-big: {partitions: 7}",
    )
    .await;
    for (topic, partitions) in [("z-b1", 2), ("z-a", 3), ("other", 5), ("z-big", 7)] {
        gateway
            .post(&format!("{topic}/events?key=k"), "x")
            .await
            .ok();
        let described = gateway.get(&format!("/v1/topics/{topic}")).await.ok();
        assert_eq!(described["configured_partitions"], partitions, "{topic}");
    }
    gateway.finish().await;
}

#[tokio::test]
async fn a_pattern_reaches_no_internal_topic_and_no_illegal_name() {
    let gateway = Gateway::dev(
        "fleet: {topic: our.fleet}\ntopics:\n  '*': {partitions: 1, create: {}, on_invalid: {dead_letter: dead}}",
    )
    .await;
    let long = "x".repeat(250);
    for name in [
        "__consumer_offsets",
        "_schemas",
        "our.fleet",
        "dead",
        "connect-offsets",
        "a%20b",
        "%2A",
        "%C3%A9",
        &long,
    ] {
        let reply = gateway.post(&format!("{name}/events?key=k"), "x").await;
        reply.refused(404, "unknown_topic", "is not configured");
    }
    gateway.post("ordinary/events?key=k", "x").await.ok();
}

#[tokio::test]
async fn a_refused_request_and_a_dry_run_create_no_topic() {
    let gateway = Gateway::dev(TENANTS).await;
    gateway
        .post("tenant-a/events", "{}")
        .await
        .refused(422, "missing_key", "/id");
    assert_eq!(
        gateway
            .post("tenant-a/events?dry_run", EVENT)
            .await
            .each("status"),
        json!(["routed"])
    );
    assert_eq!(gateway.get("/topics").await.ok(), json!([]));
    gateway.post("tenant-a/events", EVENT).await.ok();
    assert_eq!(gateway.get("/topics").await.ok(), json!(["tenant-a"]));
    gateway.finish().await;
}

#[tokio::test]
async fn a_forged_webhook_creates_no_topic() {
    let auth = "auth:\n  tokens: [{name: t, token: t, topics: ['*']}]\n  webhooks: [{name: w, secret: MDEyMzQ1Njc4OWFiY2RlZg==, topics: ['*']}]\n";
    let gateway = Gateway::dev(&format!("{auth}{TENANTS}")).await;
    let forged = gateway
        .request("tenant-a/events", EVENT)
        .header("webhook-id", "1")
        .header("webhook-timestamp", jiff::Timestamp::now().as_second())
        .header("webhook-signature", "v1,AAAA");
    Reply::of(forged)
        .await
        .refused(401, "unauthenticated", "signature");
    let listed = gateway.client.get(gateway.url("/topics")).bearer_auth("t");
    assert_eq!(Reply::of(listed).await.ok(), json!([]));
}

#[tokio::test]
async fn max_topics_bounds_creation_even_for_requests_that_come_together() {
    let gateway = Gateway::dev("topics:\n  t-*: {partitions: 1, create: {}, max_topics: 3}").await;
    let routes: Vec<_> = (0..20)
        .map(|number| format!("t-{number}/events?key=k"))
        .collect();
    let replies =
        futures_util::future::join_all(routes.iter().map(|route| gateway.post(route, "x"))).await;
    let (taken, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert_eq!(taken.len(), 3);
    for reply in refused {
        reply.refused(429, "too_many_topics", "max_topics");
    }
    assert_eq!(
        gateway.get("/topics").await.ok().as_array().unwrap().len(),
        3
    );
}

#[tokio::test]
async fn neither_tenants_nor_unknown_names_add_series() {
    let gateway = Gateway::dev(&format!("{TENANTS}\n  known-*: {{partitions: 1}}")).await;
    let exercise = async |number: u32| {
        gateway
            .post(&format!("tenant-{number}/events"), EVENT)
            .await
            .ok();
        for name in ["known", "unknown"] {
            let reply = gateway
                .post(&format!("{name}-{number}/events?key=k"), "x")
                .await;
            reply.refused(404, "unknown_topic", "");
        }
        gateway
            .admin("/metrics")
            .await
            .text
            .matches("topic=")
            .count()
    };
    let series = exercise(0).await;
    for number in 1..20 {
        assert_eq!(exercise(number).await, series);
    }
    assert_eq!(
        gateway
            .metric(r#"keyway_events_total{status="written",topic="tenant-*"}"#)
            .await,
        20.0
    );
    assert_eq!(
        gateway
            .metric(r#"keyway_pattern_topics{topic="tenant-*"}"#)
            .await,
        20.0
    );
}

#[tokio::test]
async fn a_tenant_that_gets_listed_gets_series_of_its_own() {
    let gateway = Gateway::dev(TENANTS).await;
    gateway.post("tenant-a/events", EVENT).await.ok();
    let listed = format!("{TENANTS}\n  tenant-a: {{partitions: 4, key: '{{/id}}'}}");
    gateway
        .reloads("success", || gateway.configure(&listed))
        .await;
    gateway.post("tenant-a/events", EVENT).await.ok();
    assert_eq!(
        gateway
            .metric(r#"keyway_events_total{status="written",topic="tenant-a"}"#)
            .await,
        1.0
    );
    assert_eq!(
        gateway
            .metric(r#"keyway_waves_total{topic="tenant-a"}"#)
            .await,
        1.0
    );
}

#[tokio::test]
async fn the_status_shows_a_bounded_number_of_tenants_and_finds_the_others() {
    let gateway = Gateway::dev(TENANTS).await;
    for number in 0..60 {
        gateway
            .post(&format!("tenant-{number}/events"), EVENT)
            .await
            .ok();
    }
    gateway.post("tenant-59/events", EVENT).await.ok();
    let status = gateway.admin("/v1/status").await.ok();
    assert_eq!(status["topics"].as_array().unwrap().len(), 50);
    assert_eq!(status["topics"][0]["name"], "tenant-59");
    assert_eq!(status["patterns"][0]["running"], 60);
    assert_eq!(
        gateway.admin("/v1/status?filter=tenant-9").await.ok()["topics"][0]["name"],
        "tenant-9"
    );
}

#[tokio::test]
async fn an_idle_topic_stops_and_its_next_event_starts_it_again() {
    let gateway = Gateway::dev(
        "topics:\n  t-*: {partitions: 1, create: {}, stop_when_idle: 1s, series_by_topic: true}",
    )
    .await;
    assert_eq!(
        gateway.post("t-a/events?key=k", "x").await.each("offset"),
        json!([0])
    );
    assert_contains(&gateway.admin("/metrics").await.text, r#"topic="t-a""#);
    eventually("the topic's series are gone", async || {
        !gateway.admin("/metrics").await.text.contains("t-a\"")
    })
    .await;
    assert_eq!(gateway.metric("keyway_pattern_topics").await, 0.0);
    assert_eq!(
        gateway.post("t-a/events?key=k", "x").await.each("offset"),
        json!([1])
    );
}

#[tokio::test]
async fn a_reload_does_not_reroute_a_tenant_unless_it_is_paused() {
    let gateway = Gateway::dev(TENANTS).await;
    gateway.post("tenant-a/events", EVENT).await.ok();
    let shadowed = "topics:\n  tenant-a*: {partitions: 2, key: '{/id}'}\n  tenant-*: {partitions: 4, key: '{/id}'}";
    for changed in [&TENANTS.replace('4', "2"), shadowed] {
        gateway
            .reloads("failure", || gateway.configure(changed))
            .await;
    }
    let paused = TENANTS.replace('4', "2, paused: true");
    gateway
        .reloads("success", || gateway.configure(&paused))
        .await;
    for topic in ["tenant-a", "tenant-b"] {
        gateway
            .post(&format!("{topic}/events"), EVENT)
            .await
            .refused(503, "paused", topic);
    }
}

#[test]
fn check_names_what_is_wrong_with_a_pattern_or_an_entrance() {
    for (topics, cause) in [
        (
            "t-*: {partitions: 1, delivery: exactly_once}",
            "needs `kafka.owner_group`",
        ),
        (
            "t: {partitions: 1, max_topics: 5}",
            "unless the name is a pattern",
        ),
        ("t *: {partitions: 1}", "a Kafka topic's name"),
        ("t-*: {partitions: all}", "or `follow`"),
        (
            "in: {destination: 'x.{/a}', partitions: 3}, x.*: {partitions: 1}",
            "an entrance only decodes",
        ),
        (
            "in: {destination: 'x.{/a}'}, y.*: {partitions: 1}",
            "no entry serves such topics",
        ),
        (
            "in: {destination: 'x/{/a}'}, '*': {partitions: 1}",
            "cannot be part of a topic's name",
        ),
        (
            "in: {destination: '{cdc:table}'}, '*': {partitions: 1}",
            "needs a `format`",
        ),
        (
            "in: {destination: '{cdc:tabel}', format: canal}, '*': {partitions: 1}",
            "did you mean `cdc:table`",
        ),
        (
            "t: {partitions: 1, key: '{cdc:table}'}",
            "only an entrance's `destination`",
        ),
    ] {
        let file = format!("kafka: {{brokers: ['127.0.0.1:1']}}\ntopics: {{{topics}}}");
        let ran = keyway("check --offline --config k.yaml", &[("k.yaml", &file)]);
        assert_eq!(ran.code, 2, "{topics}");
        assert_contains(&ran.err, cause);
    }
}
