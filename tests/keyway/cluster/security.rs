//! Secured Kafka.

use std::{
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::json;

use crate::support::{
    assert_contains, binary, cluster::Cluster, eventually, gateway::Gateway, json_server, keyway,
    pause, pki, succeed,
};

const SASL: u16 = 30;
const MUTUAL: u16 = 40;

fn gateway(cluster: &Cluster, listener: u16, topic: &str, properties: &str) -> Gateway {
    let protocol = if listener == SASL { "SASL_SSL" } else { "SSL" };
    let kafka = format!(
        "{}, properties: {{security.protocol: {protocol}, ssl.ca.location: ca.pem, {properties}}}",
        cluster.listener(listener)
    );
    let gateway = Gateway::new(
        Some(&kafka),
        &format!("log: {{level: debug}}\ntopics: {{{topic}: {{partitions: 1}}}}"),
    );
    gateway.write("ca.pem", std::fs::read(Cluster::file("cert.pem")).unwrap());
    gateway.write("password", "test-secret");
    gateway
}

fn password(mechanism: &str) -> String {
    format!(
        "sasl.mechanism: {mechanism}, sasl.username: gateway, sasl.password: \"${{file:password}}\""
    )
}

fn complaint(gateway: &Gateway) -> String {
    let ran = keyway(
        &format!("check --config {}", gateway.path("keyway.yaml").display()),
        &[],
    );
    assert!(ran.code == 1 && !ran.err.contains("-secret"), "{}", ran.err);
    ran.err
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn passwords_and_client_certificates_work() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let folder = tempfile::tempdir().unwrap();
    let [certificate, key] = ["cert.pem", "key.pem"].map(Cluster::file);
    let [locked, store, foreign, foreign_key] =
        ["locked.pem", "store.p12", "foreign.pem", "foreign.key"]
            .map(|name| folder.path().join(name));
    let openssl = |arguments: &str| {
        let mut command = Command::new("openssl");
        command
            .args(arguments.split(' '))
            .args(["-passout", "pass:test-secret"]);
        command
    };
    succeed(
        openssl("pkey -aes256")
            .arg("-in")
            .arg(&key)
            .arg("-out")
            .arg(&locked),
    );
    succeed(
        openssl("pkcs12 -export")
            .arg("-in")
            .arg(&certificate)
            .arg("-inkey")
            .arg(&key)
            .arg("-out")
            .arg(&store),
    );
    pki::certificate(folder.path(), "foreign");
    let files = |certificate, key| {
        format!("ssl.certificate.location: {certificate:?}, ssl.key.location: {key:?}")
    };
    let inline = |name, path: &Path| format!("ssl.{name}.pem: \"${{file:{}}}\"", path.display());
    let ways = [
        (SASL, password("SCRAM-SHA-512")),
        (SASL, password("SCRAM-SHA-256")),
        (SASL, password("PLAIN")),
        // The broker asks for a certificate, and would refuse this one.
        (SASL, format!("{}, {}", password("PLAIN"), files(&foreign, &foreign_key))),
        (SASL, "sasl.mechanisms: OAUTHBEARER, enable.sasl.oauthbearer.unsecure.jwt: true, sasl.oauthbearer.config: principal=gateway scope=a".into()),
        (MUTUAL, files(&certificate, &key)),
        (MUTUAL, format!("{}, ssl.key.password: test-secret", files(&certificate, &locked))),
        (MUTUAL, format!("{}, {}", inline("certificate", &certificate), inline("key", &key))),
        (MUTUAL, format!("ssl.keystore.location: {store:?}, ssl.keystore.password: test-secret")),
    ];
    for (listener, properties) in &ways {
        let gateway = gateway(&cluster, *listener, &topic, properties)
            .started()
            .await;
        // Large enough for many TLS records.
        gateway
            .post(&format!("{topic}/events?key=k"), "x".repeat(900_000))
            .await
            .ok();
        assert!(!gateway.log().contains("test-secret"));
    }
    assert_eq!(cluster.read(&topic).len(), ways.len());
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_wrong_password_or_authority_is_named_and_a_mended_one_is_picked_up() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let untrusting = gateway(&cluster, SASL, &topic, &password("PLAIN"));
    pki::certificate(untrusting.folder.path(), "ca");
    assert_contains(
        &complaint(&untrusting),
        "the broker's certificate is not trusted",
    );

    let mut gateway = gateway(&cluster, SASL, &topic, &password("SCRAM-SHA-512"));
    gateway.write("password", "wrong-secret");
    assert_contains(&complaint(&gateway), "authentication failed");
    gateway.spawn();
    eventually("it serves", async || gateway.log().contains("serving")).await;
    let post = async || gateway.post(&format!("{topic}/events?key=k"), "x").await;
    eventually("the cause is named", async || {
        post().await.text.contains("authentication failed")
    })
    .await;
    gateway.write("password", "test-secret");
    eventually("the new password is used", async || {
        post().await.status == 200
    })
    .await;

    // Settings that no client can be made from leave the old ones in force.
    gateway.write("ca.pem", "not a certificate");
    let status = async || gateway.admin("/v1/status").await.text;
    eventually("the new settings are refused", async || {
        status().await.contains("cannot be used")
    })
    .await;
    post().await.ok();
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_oauth_token_is_renewed_without_traffic() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let issued = Arc::new(AtomicU32::new(0));
    let counted = issued.clone();
    let url = json_server(move |authorization| {
        if authorization != format!("Basic {}", STANDARD.encode("gateway:test-secret")) {
            return (401, json!({"error": "invalid_client"}));
        }
        counted.fetch_add(1, Relaxed);
        (
            200,
            json!({"access_token": unsigned_token(5), "expires_in": 4}),
        )
    });
    let properties = oauth(&url);
    let gateway = gateway(&cluster, SASL, &topic, &properties).started().await;
    gateway
        .post(&format!("{topic}/events?key=k"), "x")
        .await
        .ok();
    let before = issued.load(Relaxed);
    eventually("the first token has long expired", async || {
        issued.load(Relaxed) >= before + 3
    })
    .await;
    gateway
        .post(&format!("{topic}/events?key=k"), "x")
        .await
        .ok();
    let planned = keyway(
        &format!(
            "plan --topic {topic} --config {}",
            gateway.path("keyway.yaml").display()
        ),
        &[],
    );
    assert_contains(&(planned.out + &planned.err), "1 key in 2 events");
    let brokers = format!("127.0.0.1:{}", cluster.ports(SASL)[0]);
    let mut verify = binary();
    verify.args([
        "verify",
        "--events",
        "100",
        "--topic",
        &topic,
        "--url",
        &gateway.url(""),
        "--brokers",
        &brokers,
    ]);
    let tls = format!(
        "security.protocol: SASL_SSL, ssl.ca.location: {}",
        Cluster::file("cert.pem").display()
    );
    for property in format!("{tls}, {properties}").split(", ") {
        verify.args([
            "-X",
            &property
                .replacen(": ", "=", 1)
                .replace("\"${file:password}\"", "test-secret"),
        ]);
    }
    succeed(&mut verify);
    gateway.write("password", "wrong-secret");
    assert_contains(&complaint(&gateway), "invalid_client");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_oauth_token_serves_until_it_expires_while_its_issuer_is_down() {
    const LIFETIME: i64 = 40;
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let asked = Arc::new(AtomicU32::new(0));
    let counted = asked.clone();
    let url = json_server(move |_| match counted.fetch_add(1, Relaxed) {
        0 => (
            200,
            json!({"access_token": unsigned_token(LIFETIME), "expires_in": LIFETIME}),
        ),
        _ => (503, json!({})),
    });
    // The connection of a heartbeat must not be there for the write to use.
    let properties = format!("{}, connections.max.idle.ms: 1000", oauth(&url));
    let gateway = gateway(&cluster, SASL, &topic, &properties).started().await;
    // The first write opens a connection, which logs in with a token that is past half its life.
    pause(LIFETIME as f64 / 2.0 + 1.0).await;
    gateway
        .post(&format!("{topic}/events?key=k"), "x")
        .await
        .ok();
    assert!(asked.load(Relaxed) > 1);
}

fn unsigned_token(lifetime: i64) -> String {
    let now = jiff::Timestamp::now().as_second();
    let parts = [
        json!({"alg": "none"}),
        json!({"sub": "gateway", "iat": now - 1, "exp": now + lifetime}),
    ];
    parts
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()) + ".")
        .concat()
}

fn oauth(url: &str) -> String {
    format!(
        "sasl.mechanism: OAUTHBEARER, sasl.oauthbearer.method: oidc, sasl.oauthbearer.token.endpoint.url: {url}, \
         sasl.oauthbearer.client.id: gateway, sasl.oauthbearer.client.secret: \"${{file:password}}\", \
         sasl.oauthbearer.extensions: logicalCluster=a"
    )
}
