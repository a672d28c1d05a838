//! Callers and their rights.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};

use crate::support::{
    eventually,
    gateway::{Gateway, Reply},
    json_server,
    signing::{IssuerKey, hmac_sha256},
};

const TOPICS: &str =
    "topics: {orders: {partitions: 1}, shop.eu: {partitions: 1}, payroll: {partitions: 1}}";

async fn write(gateway: &Gateway, topic: &str, token: &str, body: &str) -> Reply {
    Reply::of(
        gateway
            .request(&format!("{topic}/events?key=k"), body.to_owned())
            .bearer_auth(token),
    )
    .await
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

#[tokio::test]
async fn tokens_reach_only_their_topics() {
    let gateway = Gateway::dev(&format!(
        "log: {{level: debug}}\n{TOPICS}\nauth:\n  tokens:\n  - {{name: shop, token: old-secret, topics: [orders, 'shop.*']}}\n  \
         - {{name: shop, sha256: 2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824, topics: [orders]}}\n  \
         - {{name: ops, token: admin-secret, admin: true}}"
    ))
    .await;
    write(&gateway, "shop.eu", "old-secret", "x").await.ok();
    write(&gateway, "orders", "hello", "x").await.ok();
    Reply::of(
        gateway
            .request("orders/events?key=k", "x")
            .basic_auth("anyone", Some("old-secret")),
    )
    .await
    .ok();
    write(&gateway, "orders", "wrong", "x")
        .await
        .refused(401, "unauthenticated", "");
    // The body is over the limit, so a 413 would show that it was looked at first.
    Reply::of(gateway.request("orders/events", vec![0; 17 << 20]))
        .await
        .refused(401, "unauthenticated", "");
    for topic in ["payroll", "absent"] {
        write(&gateway, topic, "old-secret", "x")
            .await
            .refused(403, "forbidden", topic);
    }
    assert_eq!(
        Reply::of(
            gateway
                .client
                .get(gateway.url("/topics"))
                .bearer_auth("old-secret")
        )
        .await
        .ok(),
        json!(["orders", "shop.eu"])
    );

    for path in ["/", "/v1/status", "/v1/topics/orders/skew"] {
        let status = async |token| {
            Reply::of(
                gateway
                    .client
                    .get(gateway.admin_url(path))
                    .bearer_auth(token),
            )
            .await
            .status
        };
        assert_eq!(
            [
                status("wrong").await,
                status("old-secret").await,
                status("admin-secret").await
            ],
            [401, 403, 200],
            "{path}"
        );
    }
    assert_eq!(
        Reply::of(
            gateway
                .client
                .post(gateway.admin_url("/v1/topics/orders/route?key=k"))
                .body("x")
        )
        .await
        .status,
        401
    );
    assert!(!gateway.log().contains("secret"));
    gateway.finish().await;
}

#[tokio::test]
async fn a_rate_is_enforced_with_retry_after() {
    let tokens = "{name: a, token: a, topics: ['*'], rate: {events: 3}}, {name: b, token: b, topics: ['*'], rate: {bytes: 10}}";
    let gateway = Gateway::dev(&format!("{TOPICS}\nauth: {{tokens: [{tokens}]}}")).await;
    for (token, body, too_much, code) in [
        ("a", "[1,2,3]", "[1,2,3,4]", "too_many_events"),
        ("b", "ten bytes.", "eleven bytes", "body_too_large"),
    ] {
        write(&gateway, "orders", token, body).await.ok();
        let mut reply = None;
        eventually("the rate is reached", async || {
            reply
                .insert(write(&gateway, "orders", token, body).await)
                .status
                != 200
        })
        .await;
        reply.unwrap().refused(429, "rate_limited", "a second");
        write(&gateway, "orders", token, too_much)
            .await
            .refused(413, code, "can never fit");
    }
}

fn key_set(key: &IssuerKey, id: &str) -> Value {
    json!({"keys": [key.jwk(id)]})
}

fn jwt(key: &IssuerKey, header: Value, changes: Value) -> String {
    let mut claims = json!({"iss": "issuer", "aud": "keyway", "sub": "shop", "exp": now() + 600, "topics": ["orders"]});
    claims
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    let signed = [&header, &claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let signature = match header["alg"].as_str().unwrap() {
        "none" => Vec::new(),
        "HS256" => hmac_sha256(&key.public_bytes(), &signed),
        algorithm => key.sign(algorithm, &signed),
    };
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
}

fn jwt_settings(source: &str) -> String {
    format!(
        "{TOPICS}\nauth: {{jwt: {{{source}, issuer: issuer, audience: keyway, algorithms: [EdDSA], topics_claim: topics}}}}"
    )
}

#[tokio::test]
async fn a_bad_jwt_gets_401_on_every_route() {
    let [key, other] = [(); 2].map(|()| IssuerKey::ed25519());
    let gateway = Gateway::new(None, &jwt_settings("jwks_file: keys.json"));
    gateway.write("keys.json", key_set(&key, "1").to_string());
    let gateway = gateway.started().await;
    let header = json!({"alg": "EdDSA", "kid": "1"});
    write(
        &gateway,
        "orders",
        &jwt(&key, header.clone(), json!({})),
        "x",
    )
    .await
    .ok();
    write(
        &gateway,
        "payroll",
        &jwt(&key, header.clone(), json!({})),
        "x",
    )
    .await
    .refused(403, "forbidden", "");
    let claims = [
        json!({"exp": now() - 60}),
        json!({"exp": null}),
        json!({"nbf": now() + 60}),
        json!({"aud": "other"}),
        json!({"iss": "other"}),
    ];
    let signatures = [
        jwt(&other, header.clone(), json!({})),
        jwt(&key, json!({"alg": "none"}), json!({})),
        jwt(&key, json!({"alg": "HS256"}), json!({})),
    ];
    for token in claims
        .map(|claims| jwt(&key, header.clone(), claims))
        .into_iter()
        .chain(signatures)
    {
        let writes = [
            "/v1/topics/orders/events",
            "/v1/topics/orders/records",
            "/topics/orders",
            "/topics/orders/partitions/0",
        ];
        let reads = [
            "/v1/topics",
            "/v1/topics/orders",
            "/topics",
            "/topics/orders",
            "/topics/orders/partitions",
            "/topics/orders/partitions/0",
            "/brokers",
        ];
        for request in writes
            .map(|path| gateway.client.post(gateway.url(path)))
            .into_iter()
            .chain(reads.map(|path| gateway.client.get(gateway.url(path))))
        {
            let reply = Reply::of(request.bearer_auth(&token)).await;
            assert_eq!(reply.status, 401, "{token}: {}", reply.text);
        }
    }
}

#[tokio::test]
async fn each_algorithm_accepts_only_its_own_keys_signature() {
    let keys = [
        (
            "rsa",
            IssuerKey::rsa(2048),
            "RS256 RS384 RS512 PS256 PS384 PS512",
        ),
        ("p256", IssuerKey::ec("P-256"), "ES256"),
        ("p384", IssuerKey::ec("P-384"), "ES384"),
        ("ed", IssuerKey::ed25519(), "EdDSA"),
        ("weak", IssuerKey::rsa(1024), "RS256"),
    ];
    let all = "[RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384, EdDSA]";
    let gateway = Gateway::new(
        None,
        &jwt_settings("jwks_file: keys.json").replace("[EdDSA]", all),
    );
    let published = Vec::from_iter(keys.iter().map(|(id, key, _)| key.jwk(id)));
    gateway.write("keys.json", json!({"keys": published}).to_string());
    let gateway = gateway.started().await;
    let status = async |token: &str| write(&gateway, "orders", token, "x").await.status;
    for (id, key, algorithms) in &keys {
        for algorithm in algorithms.split(' ') {
            for (named, ..) in &keys {
                let token = jwt(key, json!({"alg": algorithm, "kid": named}), json!({}));
                let expected = if named == id && *id != "weak" {
                    200
                } else {
                    401
                };
                assert_eq!(
                    status(&token).await,
                    expected,
                    "{algorithm} by {id} as {named}"
                );
            }
            let header = json!({"alg": algorithm, "kid": id});
            let token = jwt(key, header.clone(), json!({}));
            let (signed, signature) = token.rsplit_once('.').unwrap();
            let other = jwt(key, header, json!({"sub": "other"}));
            let (other_signed, _) = other.rsplit_once('.').unwrap();
            for forged in [
                format!("{other_signed}.{signature}"),
                format!("{signed}.{}", &signature[4..]),
                format!("{signed}."),
            ] {
                assert_eq!(status(&forged).await, 401, "{forged}");
            }
        }
    }
}

#[tokio::test]
async fn keys_from_a_url_follow_a_rotation() {
    let [first, second] = [(); 2].map(|()| IssuerKey::ed25519());
    let published = std::sync::Arc::new(parking_lot::Mutex::new(key_set(&first, "1")));
    let served = published.clone();
    let gateway = Gateway::dev(&jwt_settings(&format!(
        "jwks_url: {}",
        json_server(move |_| (200, served.lock().clone()))
    )))
    .await;
    let status = async |key, id| {
        write(
            &gateway,
            "orders",
            &jwt(key, json!({"alg": "EdDSA", "kid": id}), json!({})),
            "x",
        )
        .await
        .status
    };
    assert_eq!(status(&first, "1").await, 200);
    *published.lock() = key_set(&second, "2");
    eventually("the new key is accepted", async || {
        status(&second, "2").await == 200
    })
    .await;
    assert_eq!(status(&first, "1").await, 401);

    *published.lock() = json!("<html>");
    eventually(
        "a key that cannot be looked up is no final refusal",
        async || status(&first, "3").await == 503,
    )
    .await;
    assert_eq!(status(&second, "2").await, 200);
}

#[tokio::test]
async fn a_webhook_signature_covers_the_body_and_the_time() {
    let secret = b"twenty-four secret bytes";
    let settings = format!(
        "{TOPICS}\nauth: {{webhooks: [{{name: debezium, secret: whsec_{}, topics: [orders]}}]}}",
        STANDARD.encode(secret)
    );
    let gateway = Gateway::dev(&settings).await;
    let send = async |topic: &str, time: i64, body: &'static str| {
        let signature = hmac_sha256(secret, &format!("msg_1.{time}.signed"));
        let request = gateway
            .request(&format!("{topic}/events?key=k"), body)
            .header("webhook-id", "msg_1")
            .header("webhook-timestamp", time);
        Reply::of(request.header(
            "webhook-signature",
            format!("v1,b2xk v1,{}", STANDARD.encode(signature)),
        ))
        .await
    };
    send("orders", now(), "signed").await.ok();
    send("orders", now() - 600, "signed").await.refused(
        401,
        "unauthenticated",
        "webhook-timestamp",
    );
    for (topic, body) in [
        ("orders", "altered"),
        ("payroll", "signed"),
        ("absent", "signed"),
    ] {
        send(topic, now(), body)
            .await
            .refused(401, "unauthenticated", "not valid for this topic");
    }
    assert_eq!(gateway.metric("keyway_events_total").await, 1.0);
}

#[tokio::test]
async fn a_jwts_claims_make_its_keys_and_its_subject_is_its_name() {
    let key = IssuerKey::ed25519();
    let settings = jwt_settings("jwks_file: keys.json").replace(
        TOPICS,
        "topics: {orders: {partitions: 1, key: '{caller:tenant}/{caller:name}/{/k}'}}",
    );
    let gateway = Gateway::new(None, &settings);
    gateway.write("keys.json", key_set(&key, "one").to_string());
    let gateway = gateway.started().await;
    let route = async |claims: Value| {
        let token = jwt(&key, json!({"alg": "EdDSA", "kid": "one"}), claims);
        Reply::of(
            gateway
                .request("orders/events?dry_run", r#"{"k":1}"#)
                .bearer_auth(token),
        )
        .await
    };
    assert_eq!(
        route(json!({"tenant": 7, "name": "bank"}))
            .await
            .each("key"),
        json!(["7/shop/1"])
    );
    for tenant in [json!(null), json!(""), json!(["a"])] {
        route(json!({"tenant": tenant})).await.refused(
            403,
            "forbidden",
            "lacks the claim `tenant`",
        );
    }
    route(json!({"tenant": "a/b"}))
        .await
        .refused(403, "forbidden", "separator");
}
