//! Long runs, and runs that measure. `scripts/faults` runs them on a release build and shows their figures.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::suite;
use crate::support::{
    cluster::Cluster,
    eventually,
    gateway::{Gateway, Reply},
    pause,
    proxy::Proxy,
    verify::{Verify, urls},
};

/// In the kernel's unit, KiB.
const MIB: f64 = 1024.0;
const DEFAULT_BUDGET_MIB: f64 = 256.0;
const OVERHEAD_MIB: f64 = 100.0;

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn five_million_events_under_every_fault() {
    let mut sent = 0;
    for _ in 0..5 {
        sent += suite::run(suite::Length::Long).await;
        if sent >= 5_000_000 {
            return println!("long run: {sent} events");
        }
    }
    panic!("only {sent} events were sent");
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn five_hundred_callers_on_frozen_kafka() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    let large: String = (0..100)
        .map(|key| format!("{{\"k\":{key},\"pad\":\"{}\"}}\n", "x".repeat(9980)))
        .collect();
    let tiny: String = (0..100_000)
        .map(|key| format!("{{\"k\":{}}}", key % 1000))
        .collect();
    for (name, body) in [("1 MB bodies", large), ("100,000 tiny events", tiny)] {
        let gateway = cluster
            .gateway(&format!(
                "topics: {{{topic}: {{partitions: 12, key: \"{{/k}}\"}}}}"
            ))
            .await;
        let route = format!("{topic}/events");
        let packed = bytes::Bytes::from(zstd::encode_all(body.as_bytes(), 1).unwrap());
        gateway.post(&route, &body).await.ok();
        for broker in 1..=3 {
            cluster.fault(&format!("pause {broker}"));
        }
        let body = bytes::Bytes::from(body);
        let started = Instant::now();
        let call = async |caller: usize| {
            let request = match caller % 3 {
                0 => gateway.request(&route, body.clone()),
                1 => gateway
                    .request(&route, body.clone())
                    .header("transfer-encoding", "chunked"),
                _ => gateway
                    .request(&route, packed.clone())
                    .header("content-encoding", "zstd"),
            };
            let response = request.send().await.unwrap();
            assert!(
                matches!(response.status().as_u16(), 429 | 503)
                    && response.headers().contains_key("retry-after")
            );
            started.elapsed()
        };
        let (waits, probe) = tokio::join!(join_all((0..500).map(call)), gateway.admin("/healthz"));
        assert_eq!(probe.status, 200);
        for broker in 1..=3 {
            cluster.fault(&format!("resume {broker}"));
        }
        let thawed = Instant::now();
        let all_partitions = (0..100)
            .map(|key| format!("{{\"k\":{key}}}"))
            .collect::<String>();
        eventually("service resumes", async || {
            gateway.post(&route, &all_partitions).await.status == 200
        })
        .await;
        let slowest = waits.into_iter().max().unwrap();
        let peak = gateway.process_status("VmHWM") as f64 / MIB;
        println!(
            "frozen Kafka, {name}: peak {peak:.0} MiB, slowest answer {slowest:.1?}, resumed after {:.1?}",
            thawed.elapsed()
        );
        assert!(
            peak < DEFAULT_BUDGET_MIB + OVERHEAD_MIB,
            "the manual's sizing rule does not hold"
        );
        gateway.finish().await;
        cluster.heal().await;
    }
    cluster.delete(&topic).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn one_partition_stalled_for_a_minute() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    let proxy = Proxy::start(&cluster, 1);
    let settings = format!("topics: {{{topic}: {{partitions: 12, allow_partition: true}}}}");
    let gateway = cluster.proxied_gateway(&settings).await;
    let send = async |partition: usize, seconds: u64| {
        let body = serde_json::json!({"records": vec![serde_json::json!({"partition": partition, "value_text": "x".repeat(200)}); 20]}).to_string();
        let started = Instant::now();
        let mut answers = Vec::new();
        while started.elapsed() < Duration::from_secs(seconds) {
            let sent = Instant::now();
            answers.push((
                Reply::of(gateway.request(&format!("{topic}/records"), body.clone()))
                    .await
                    .status,
                sent.elapsed(),
            ));
            pause(0.01).await;
        }
        answers
    };
    join_all((0..12).map(|partition| send(partition, 10))).await;
    proxy.plan.lock().stalled = Some(5);
    let mut answers = join_all((0..12).map(|partition| send(partition, 60))).await;
    assert!(answers.remove(5).iter().all(|(status, _)| *status == 503));
    let mut healthy = answers.concat();
    assert!(healthy.iter().all(|(status, _)| *status == 200));
    healthy.sort();
    let counted = gateway
        .metric(&format!(r#"keyway_waves_total{{topic="{topic}"}}"#))
        .await;
    let batches = proxy
        .plan
        .lock()
        .batches
        .iter()
        .filter(|(.., name)| *name == topic)
        .count();
    println!(
        "stalled partition: p99 {:.1?} of {} other requests; {batches} batches",
        healthy[healthy.len() * 99 / 100].1,
        healthy.len()
    );
    assert_eq!(counted, batches as f64, "a batch was split");
    cluster.delete(&topic).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn fifty_thousand_short_connections() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    // Connections to brokers open on demand, so they are limited to one each and opened before the count.
    let kafka = format!("{}, producers: 1", cluster.listener(0));
    let gateway = Gateway::new(
        Some(&kafka),
        &format!("topics: {{{topic}: {{partitions: 12}}}}"),
    )
    .started()
    .await;
    for key in 0..100 {
        gateway
            .post(&format!("{topic}/events?key={key}"), "x")
            .await
            .ok();
    }
    let connect = async |first: usize| {
        for number in (first..50_000).step_by(50) {
            let (path, status) = if number % 2 == 0 {
                (topic.clone(), "200")
            } else {
                (format!("t{number}"), "404")
            };
            let request = format!(
                "POST /v1/topics/{path}/events?key={number} HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: 1\r\n\r\nx"
            );
            let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", gateway.port))
                .await
                .unwrap();
            let mut answer = String::new();
            stream
                .write_all(request.as_bytes())
                .await
                .and(stream.read_to_string(&mut answer).await)
                .unwrap();
            assert_eq!(&answer[9..12], status);
        }
    };
    let census = async || {
        (
            gateway.admin("/metrics").await.text.lines().count(),
            gateway.metric("process_open_fds").await,
        )
    };
    pause(2.0).await;
    let before = census().await;
    join_all((0..50).map(connect)).await;
    // Metadata is asked of each broker in turn, which can open one more connection to each.
    eventually("the connections are closed", async || {
        census().await.1 <= before.1 + 3.0
    })
    .await;
    let after = census().await;
    println!(
        "short connections: {before:?} metric lines and descriptors before, and {after:?} after"
    );
    assert_eq!(after.0, before.0);
    cluster.delete(&topic).await;
}

#[tokio::test]
#[ignore = "slow: scripts/faults"]
async fn soak_for_ten_minutes() {
    let cluster = Cluster::alone().await;
    let topic = cluster.topic(12).await;
    let gateways = [cluster
        .gateway(&format!("topics: {{{topic}: {{partitions: 12}}}}"))
        .await];
    let options =
        "--events 20000000 --duration 605s --senders 4 --keys 2500 --batch 20 --hang-up 2";
    let verify = Verify::start(&cluster, &urls(&gateways), &topic, options);
    let mut samples = Vec::new();
    for minute in 1..=10 {
        pause(60.0).await;
        let resident = gateways[0].process_status("VmRSS") as f64 / MIB;
        let threads = gateways[0].process_status("Threads");
        let descriptors = gateways[0].metric("process_open_fds").await;
        println!(
            "soak, minute {minute}: {resident:.1} MiB, {threads} threads, {descriptors} descriptors"
        );
        samples.push((resident, threads, descriptors));
    }
    // By the second minute every table has its size. Up to `kafka.producers` connections a broker may still open.
    let (resident, threads, descriptors) = samples[1];
    for later in &samples[2..] {
        assert!(
            later.0 < resident + 8.0 && later.1 <= threads + 2 && later.2 <= descriptors + 12.0,
            "{samples:?}"
        );
    }
    verify.report().await.passed("soak");
    cluster.delete(&topic).await;
}
