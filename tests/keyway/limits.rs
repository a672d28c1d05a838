//! Input past a limit, and callers that are slow, idle or many.

use std::io::Write;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::{
    assert_contains, eventually,
    gateway::{Gateway, Reply},
};

const TOPICS: &str =
    "topics: {a: {routing: {policy: round_robin}}, b: {routing: {policy: round_robin}}}";

async fn open(gateway: &Gateway, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", gateway.port))
        .await
        .unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

fn head(length: usize) -> String {
    format!("POST /v1/topics/a/events HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n")
}

async fn until_closed(mut stream: TcpStream) -> String {
    let mut text = String::new();
    tokio::time::timeout(
        std::time::Duration::from_secs(60),
        stream.read_to_string(&mut text),
    )
    .await
    .expect("the connection stays open")
    .ok();
    text
}

#[tokio::test]
async fn a_body_past_a_limit_is_refused_and_the_caller_hears_it() {
    let gateway = Gateway::dev(&format!(
        "limits: {{body: 1MiB, events: 10, depth: 8}}\n{TOPICS}"
    ))
    .await;
    let big = vec![b'x'; 8 << 20];
    Reply::of(gateway.request("a/events", big.clone()))
        .await
        .refused(
            413,
            "body_too_large",
            "8388608 bytes, over limits.body of 1048576",
        );
    Reply::of(
        gateway
            .request("a/events", big.clone())
            .header("transfer-encoding", "chunked"),
    )
    .await
    .refused(413, "body_too_large", "1048576");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&big[..2 << 20]).unwrap();
    // Members one after another: gigabytes, if it were ever inflated.
    for (encoding, member) in [
        ("gzip", gzip.finish().unwrap()),
        ("zstd", zstd::encode_all(&big[..], 1).unwrap()),
    ] {
        let bomb = gateway
            .request("a/events", member.repeat((1 << 20) / member.len()))
            .header("content-encoding", encoding);
        Reply::of(bomb)
            .await
            .refused(413, "body_too_large", "after decompression");
        let cut = gateway
            .request("a/events", member[..20].to_vec())
            .header("content-encoding", encoding);
        Reply::of(cut).await.refused(400, "malformed", encoding);
    }
    gateway.post("a/events", "{}".repeat(11)).await.refused(
        413,
        "too_many_events",
        "event 10: the request has more than limits.events of 10",
    );
    gateway.post("a/events", "[".repeat(1 << 20)).await.refused(
        413,
        "too_deep",
        "limits.depth of 8",
    );
    assert_eq!(gateway.metric("keyway_events_total").await, 0.0);
    gateway.finish().await;
}

#[tokio::test]
async fn a_caller_that_is_slow_with_its_headers_is_cut_off() {
    let gateway = Gateway::dev(&format!(
        "header_timeout: 500ms\nidle_timeout: 1h\n{TOPICS}"
    ))
    .await;
    let silent = open(&gateway, "").await;
    let slow = open(&gateway, "POST /v1/top").await;
    assert_eq!(until_closed(silent).await, "");
    assert_eq!(until_closed(slow).await, "");
}

#[tokio::test]
async fn a_caller_that_is_slow_with_its_body_is_told_so() {
    let gateway = Gateway::dev(&format!("body_timeout: 500ms\nidle_timeout: 1h\n{TOPICS}")).await;
    let slow = open(&gateway, &(head(10) + "abc")).await;
    assert_contains(
        &until_closed(slow).await,
        "only 3 bytes arrived within body_timeout",
    );
    gateway.finish().await;
}

#[tokio::test]
async fn an_idle_connection_is_closed() {
    let gateway = Gateway::dev(&format!("header_timeout: 1h\nidle_timeout: 1s\n{TOPICS}")).await;
    let idle = open(&gateway, &(head(1) + "x")).await;
    assert_contains(&until_closed(idle).await, "200 OK");
}

#[tokio::test]
async fn memory_is_taken_before_a_body_is_read_and_no_topic_takes_it_all() {
    let gateway = Gateway::dev(&format!("limits: {{body: 1MiB, memory: 8MiB}}\n{TOPICS}")).await;
    let mut uploads = Vec::new();
    for _ in 0..3 {
        uploads.push(open(&gateway, &head(1_000_000)).await);
    }
    eventually("the uploads hold memory", async || {
        gateway.metric("keyway_queued_bytes").await > 6e6
    })
    .await;
    gateway
        .post("a/events", "x".repeat(500_000))
        .await
        .refused(429, "overloaded", "limits.memory");
    gateway.post("b/events", "x".repeat(500_000)).await.ok();
    drop(uploads);
    gateway.finish().await;
}

#[tokio::test]
async fn connections_are_capped_and_the_admin_port_still_answers() {
    let gateway = Gateway::dev(&format!(
        "limits: {{connections: 2}}\nheader_timeout: 5m\n{TOPICS}"
    ))
    .await;
    let held = [open(&gateway, "").await, open(&gateway, "").await];
    let waiting = open(
        &gateway,
        "GET /v1/topics HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n",
    )
    .await;
    eventually("the cap is reached", async || {
        gateway.metric("keyway_http_connections").await == 2.0
    })
    .await;
    assert_eq!(
        (
            gateway.admin("/healthz").await.status,
            gateway.metric("keyway_http_requests_total").await
        ),
        (200, 0.0)
    );
    drop(held);
    assert_contains(&until_closed(waiting).await, "200 OK");
}

#[tokio::test]
async fn without_kafka_the_gateway_is_live_unready_and_honest() {
    let mut gateway = Gateway::new(
        Some(&format!(
            "brokers: [127.0.0.1:{}]",
            crate::support::free_port()
        )),
        &format!("shutdown_delay: 0s\n{TOPICS}"),
    );
    gateway.spawn();
    eventually("it serves", async || gateway.log().contains("serving")).await;
    assert_eq!(
        (
            gateway.admin("/healthz").await.status,
            gateway.admin("/readyz").await.status
        ),
        (200, 503)
    );
    gateway
        .post("a/events", "x")
        .await
        .refused(503, "kafka_unavailable", "Kafka has not answered");
    assert_eq!(gateway.stop("TERM").await, Some(0));
}
