//! Providers' signatures. `scripts/interop` checks Stripe's and Slack's against their own libraries as well.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::support::signing::hmac_sha256;
use crate::support::{
    assert_contains,
    cluster::Cluster,
    gateway::{Gateway, Reply},
    keyway,
};

const SETTINGS: &str = r#"
topics: {hooks: {partitions: 1, keyless: round_robin}, other: {partitions: 1, keyless: round_robin}}
auth:
  webhooks:
    - {name: stripe, scheme: stripe, secret: whsec_old, topics: [hooks]}
    - {name: stripe, scheme: stripe, secret: whsec_new, topics: [hooks]}
    - {name: github, scheme: github, secret: "It's a Secret to Everybody", topics: [hooks]}
    - {name: shopify, scheme: shopify, secret: Jefe, topics: [hooks]}
    - {name: slack, scheme: slack, secret: slack-secret, topics: [hooks]}
    - {name: own, scheme: {hmac: {header: X-Signature, hash: sha1, prefix: "sha1="}}, secret: Jefe, topics: [hooks]}
"#;
/// With the key `Jefe`, the second test case of RFC 2202 and of RFC 4231.
const RFC_TEXT: &str = "what do ya want for nothing?";

pub fn sign(secret: &str, text: &str) -> String {
    const_hex::encode(hmac_sha256(secret.as_bytes(), text))
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

async fn post(gateway: &Gateway, topic: &str, body: &str, headers: &[(&str, &str)]) -> Reply {
    let mut request = gateway.request(&format!("{topic}/events"), body.to_owned());
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    Reply::of(request).await
}

#[tokio::test]
async fn published_vectors_pass_for_their_body_and_topic_alone() {
    let gateway = Gateway::dev(SETTINGS).await;
    let rfc_4231 =
        const_hex::decode("5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843")
            .unwrap();
    for (body, header) in [
        // From GitHub's page on validating deliveries.
        (
            "Hello, World!",
            (
                "x-hub-signature-256",
                "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17",
            ),
        ),
        (
            RFC_TEXT,
            ("x-shopify-hmac-sha256", &STANDARD.encode(rfc_4231)),
        ),
        (
            RFC_TEXT,
            (
                "x-signature",
                "sha1=effcdf6ae5eb2fa2d27416d5f184df9c259a7c79",
            ),
        ),
    ] {
        assert_eq!(
            post(&gateway, "hooks", body, &[header])
                .await
                .each("status"),
            json!(["written"])
        );
        for (topic, body) in [
            ("hooks", "another body"),
            ("other", body),
            ("missing", body),
        ] {
            post(&gateway, topic, body, &[header]).await.refused(
                401,
                "unauthenticated",
                "not valid for this topic",
            );
        }
    }
}

#[tokio::test]
async fn stripe_may_sign_with_either_secret_but_not_long_ago() {
    let gateway = Gateway::dev(SETTINGS).await;
    let send = async |secret, time: i64| {
        let header = format!(
            "t={time},v1={},v1={},v0=00",
            sign("unknown", ""),
            sign(secret, &format!("{time}.{{}}"))
        );
        post(&gateway, "hooks", "{}", &[("stripe-signature", &header)]).await
    };
    send("whsec_old", now()).await.ok();
    send("whsec_new", now()).await.ok();
    send("whsec_other", now())
        .await
        .refused(401, "unauthenticated", "not valid");
    send("whsec_new", now() - 400)
        .await
        .refused(401, "unauthenticated", "within 300 seconds");
}

#[tokio::test]
async fn slack_gets_its_challenge_back_and_it_is_not_written() {
    let gateway = Gateway::dev(SETTINGS).await;
    let send = async |secret, time: i64, body: &str| {
        let signature = format!("v0={}", sign(secret, &format!("v0:{time}:{body}")));
        post(
            &gateway,
            "hooks",
            body,
            &[
                ("x-slack-signature", &signature),
                ("x-slack-request-timestamp", &time.to_string()),
            ],
        )
        .await
    };
    let check = r#"{"token":"t","challenge":"3eZbrw1a","type":"url_verification"}"#;
    assert_eq!(
        send("slack-secret", now(), check).await.ok(),
        json!({"challenge": "3eZbrw1a"})
    );
    send("wrong", now(), check)
        .await
        .refused(401, "unauthenticated", "not valid");
    send("slack-secret", now() + 400, check).await.refused(
        401,
        "unauthenticated",
        "within 300 seconds",
    );
    let event = send("slack-secret", now(), r#"{"type":"event_callback"}"#).await;
    assert_eq!(event.each("offset"), json!([0]));
}

#[test]
fn a_scheme_that_cannot_work_is_refused() {
    for (entry, cause) in [
        ("scheme: strpe, secret: s", "stripe"),
        ("scheme: github, secret: ''", "the secret is empty"),
        (
            "scheme: {hmac: {header: Authorization}}, secret: s",
            "where tokens go",
        ),
        (
            "scheme: {hmac: {header: 'a b'}}, secret: s",
            "not the name of an HTTP header",
        ),
    ] {
        let file = format!(
            "kafka: {{brokers: [127.0.0.1:1]}}\ntopics: {{t: {{partitions: 1}}}}\nauth: {{webhooks: [{{name: n, topics: [t], {entry}}}]}}"
        );
        let ran = keyway("check --offline --config k.yaml", &[("k.yaml", &file)]);
        assert_eq!(ran.code, 2, "{entry}");
        assert_contains(&ran.err, cause);
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn with_keep_first_a_changed_retry_is_a_duplicate() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let settings = |choice| {
        format!(
            "topics: {{{topic}: {{partitions: 1, key: '{{/k}}', id: '{{/id}}', delivery: exactly_once, on_id_conflict: {choice}}}}}"
        )
    };
    let gateway = cluster.gateway(&settings("reject")).await;
    let route = format!("{topic}/events");
    let event = |id: u32, attempt: u32| json!({"k": "a", "id": id, "attempt": attempt});
    gateway.post(&route, event(1, 1)).await.ok();
    assert_eq!(
        gateway.post(&route, event(1, 2)).await.each("code"),
        json!(["id_conflict"])
    );

    gateway
        .reloads("success", || gateway.configure(&settings("keep_first")))
        .await;
    let reply = gateway
        .post(&route, json!([event(1, 3), event(2, 1), event(2, 2)]))
        .await;
    assert_eq!(reply.each("duplicate"), json!([true, null, true]));
    assert_eq!(
        cluster.values(&topic),
        [event(1, 1).to_string(), event(2, 1).to_string()]
    );
}
