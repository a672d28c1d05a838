//! `keyway redrive`.

use std::{process::Command, time::Duration};

use rdkafka::{
    Message,
    message::{Header, OwnedHeaders},
    producer::{BaseProducer, BaseRecord, Producer},
};
use serde_json::{Value, json};

use crate::{
    support::{
        assert_contains, binary,
        cluster::{Cluster, header_values},
        eventually,
        gateway::{Gateway, Reply},
        run, succeed,
    },
    tenants::AUTH,
};

/// A topic whose file refuses every event, until it is mended.
struct Broken {
    cluster: Cluster,
    gateway: Gateway,
    topic: String,
    dead: String,
    settings: &'static str,
}

impl Broken {
    async fn start(settings: &'static str) -> Self {
        let cluster = Cluster::shared().await;
        let (topic, dead) = (cluster.topic(1).await, cluster.topic(1).await);
        let mut broken = Self {
            gateway: Gateway::new(Some(&cluster.listener(0)), ""),
            cluster,
            topic,
            dead,
            settings,
        };
        broken.configure("timestamp: {field: /bad_time}");
        broken.gateway.start().await;
        broken
    }

    fn configure(&self, more: &str) {
        let Self {
            topic,
            dead,
            settings,
            ..
        } = self;
        self.gateway.configure(&format!("request_timeout: 3s\n{AUTH}\ntopics: {{{topic}: {{partitions: 1, on_invalid: {{dead_letter: {dead}}}, {settings}, {more}}}}}"));
    }

    async fn mend(&self, more: &str) {
        self.gateway
            .reloads("success", || {
                self.configure(more);
                self.gateway.signal("HUP");
            })
            .await;
    }

    fn request(&self, tenant: &str, route: &str, body: impl ToString) -> reqwest::RequestBuilder {
        self.gateway
            .request(&format!("{}/{route}", self.topic), body.to_string())
            .bearer_auth(format!("token-of-{tenant}"))
    }

    fn redrive(&self, options: &str) -> Command {
        let mut command = binary();
        command.args([
            "redrive",
            "--config",
            "keyway.yaml",
            "--token",
            "token-of-operator",
            "--url",
            &self.gateway.url(""),
            "--topic",
            &self.topic,
        ]);
        command
            .args(options.split_whitespace())
            .current_dir(self.gateway.folder.path());
        command
    }
}

fn event(n: usize) -> Value {
    json!({"k": n % 7, "n": n, "bad_time": "soon"})
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn letters_return_with_their_bytes_headers_and_caller_while_the_topic_is_paused() {
    let broken = Broken::start("key: '{caller:tenant}.{/k}', caller_header: true, copy_headers: [x-source], delivery: exactly_once").await;
    let Broken {
        cluster,
        topic,
        dead,
        gateway,
        ..
    } = &broken;
    let spaced = "{ \"k\": 1,\n \"price\": 1.10, \"bad_time\": [] }";
    let proxy = |path: String, media_type: &str, body: Value| {
        gateway
            .client
            .post(gateway.url(&path))
            .bearer_auth("token-of-acme")
            .header("content-type", media_type)
            .body(body.to_string())
    };
    let requests = [
        broken
            .request("acme", "events", format!("[{spaced}, {}]", event(1)))
            .header("x-source", "shop")
            .header("x-api-key", "a-secret"),
        broken.request(
            "acme2",
            "records",
            json!({"records": [{"value": event(2), "headers": [{"name": "own", "value": "x"}]}]}),
        ),
        broken
            .request("acme", "events", event(3))
            .header("content-type", "application/json")
            .header("ce-specversion", "1.0")
            .header("ce-id", "3")
            .header("ce-source", "/s")
            .header("ce-type", "t"),
        proxy(
            format!("/topics/{topic}"),
            "application/vnd.kafka.json.v2+json",
            json!({"records": [{"value": event(4)}]}),
        ),
        proxy(
            format!("/v3/clusters/c/topics/{topic}/records"),
            "application/json",
            json!({"value": {"type": "JSON", "data": event(5)}}),
        ),
        broken
            .request("acme", "events", "{\"k\":")
            .header("content-type", "application/x-ndjson"),
    ];
    for (id, request) in requests.into_iter().enumerate() {
        let request = request.header("idempotency-key", id);
        // The second is its sender's retry.
        for request in [request.try_clone().unwrap(), request] {
            Reply::of(request).await.ok();
        }
    }
    assert_eq!((cluster.read(topic).len(), cluster.count(dead)), (0, 14));
    assert!(!header_values(&cluster.read(dead)[0], "keyway-request")[0].contains("a-secret"));

    broken.mend("paused: true").await;
    let dry = run(&mut broken.redrive("--dry-run"));
    assert_contains(
        &dry.out,
        "invalid_timestamp: 6 would pass, 0 would fail\n  malformed: 0 would pass, 1 would fail",
    );
    assert_eq!(
        (dry.code, cluster.read(topic).len(), cluster.count(dead)),
        (1, 0, 14)
    );
    assert_contains(
        &run(&mut broken.redrive("")).out,
        "6 passed and 1 failed again",
    );
    assert_contains(
        &run(&mut broken.redrive("")).out,
        "0 passed and 1 failed again",
    );
    assert_eq!(cluster.count(dead), 16);

    let records = cluster.read(topic);
    let keys = Vec::from_iter(
        records
            .iter()
            .map(|record| str::from_utf8(record.key().unwrap()).unwrap()),
    );
    assert_eq!(
        keys,
        ["acme.1", "acme.1", "acme2.2", "acme.3", "acme.4", "acme.5"]
    );
    assert_eq!(records[0].payload().unwrap(), spaced.as_bytes());
    for (index, name, value) in [
        (0, "x-source", "shop"),
        (2, "own", "x"),
        (2, "keyway-caller", "acme2-prod"),
        (3, "ce_id", "3"),
    ] {
        assert_eq!(header_values(&records[index], name), [value]);
    }
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_letter_that_its_owner_refuses_is_kept() {
    let broken =
        Broken::start("key: '{/k}', order_by: {field: /n, wait: 100ms, unknown_key: accept}").await;
    Reply::of(broken.request("acme", "events", event(7)))
        .await
        .ok();
    Reply::of(broken.request(
        "acme",
        "events",
        json!({"k": 0, "n": 8, "bad_time": jiff::Timestamp::now().to_string()}),
    ))
    .await
    .ok();
    broken.mend("").await;
    assert_contains(
        &run(&mut broken.redrive("")).out,
        "0 passed and 1 failed again",
    );
    let kept = &broken.cluster.read(&broken.dead)[1];
    assert_eq!(
        (
            header_values(kept, "keyway-error-code"),
            kept.payload().unwrap()
        ),
        (vec!["late".into()], event(7).to_string().as_bytes())
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn letters_of_b2fbd79_return_and_an_ambiguous_one_is_asked_about() {
    let broken = Broken::start("key: '{/k}', copy_headers: [x-source]").await;
    let producer: BaseProducer = broken.cluster.settings().create().unwrap();
    for value in [event(1), json!({"value": event(2)})] {
        let headers = [
            ("keyway-error-code", "invalid_timestamp"),
            ("keyway-error", "..."),
            ("x-source", "shop"),
        ];
        let headers = headers
            .into_iter()
            .fold(OwnedHeaders::new(), |all, (key, value)| {
                all.insert(Header {
                    key,
                    value: Some(value),
                })
            });
        let value = value.to_string();
        producer
            .send(
                BaseRecord::<(), _>::to(&broken.dead)
                    .payload(&value)
                    .headers(headers),
            )
            .unwrap();
    }
    producer.flush(Duration::from_secs(60)).unwrap();
    broken.mend("").await;
    let asked = run(&mut broken.redrive(""));
    assert_eq!(asked.code, 2, "{}", asked.err);
    assert_contains(&asked.err, "--old-as");
    succeed(&mut broken.redrive("--old-as records"));
    assert_eq!(
        broken.cluster.values(&broken.topic),
        [1, 2].map(|n| event(n).to_string())
    );
    assert_eq!(
        header_values(&broken.cluster.read(&broken.topic)[0], "x-source"),
        ["shop"]
    );
}

async fn return_through_kills(count: usize, kills: usize, settings: &'static str) {
    let broken = Broken::start(settings).await;
    Reply::of(
        broken
            .request("acme", "events", Value::from_iter((0..count).map(event)))
            .header("idempotency-key", "all"),
    )
    .await
    .ok();
    broken.mend("").await;
    for kill in 1..=kills {
        let mut process = broken
            .redrive(if kill % 2 == 0 { "" } else { "--resume state" })
            .spawn()
            .unwrap();
        eventually("more letters have returned", async || {
            broken.cluster.count(&broken.topic) as usize >= count * kill / (kills + 2)
        })
        .await;
        process.kill().unwrap();
        assert!(
            !process.wait().unwrap().success(),
            "it ended before the kill"
        );
    }
    succeed(&mut broken.redrive("--resume state"));
    assert_contains(&succeed(&mut broken.redrive("")), "Of 0 dead letters");
    assert!(
        broken.cluster.values(&broken.topic)
            == Vec::from_iter((0..count).map(|n| event(n).to_string()))
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn letters_return_in_order_and_once_through_kills() {
    return_through_kills(900, 2, "key: '{/k}'").await;
}

mod slow {
    #[tokio::test]
    #[ignore = "slow: scripts/faults"]
    async fn ten_thousand_letters_return_through_kills() {
        super::return_through_kills(10_000, 5, "key: '{/k}'").await;
        super::return_through_kills(10_000, 5, "key: '{/k}', delivery: exactly_once").await;
    }
}
