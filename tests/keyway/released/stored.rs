//! Dead letters and the state file of `send`, as commit b2fbd79 wrote them.

use rdkafka::{Message, message::Headers};

use crate::support::{
    binary,
    cluster::Cluster,
    gateway::{Gateway, Reply},
    succeed,
};

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_dead_letter_has_the_released_value_and_headers() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let dead = cluster.topic(1).await;
    let settings = format!(
        "topics: {{{topic}: {{partitions: 1, key: '{{/k}}', on_invalid: {{dead_letter: {dead}}}, copy_headers: [x-source]}}}}"
    );
    let gateway = cluster.gateway(&settings).await;
    let request = gateway.request(&format!("{topic}/events"), r#"[{"id":2}]"#);
    Reply::of(request.header("x-source", "shop")).await.ok();

    let letter = cluster.read(&dead).remove(0);
    assert_eq!(letter.key(), None);
    assert_eq!(letter.payload().unwrap(), br#"{"id":2}"#);
    let headers: Vec<_> = letter
        .headers()
        .unwrap()
        .iter()
        .filter(|header| header.key != "keyway-request")
        .map(|header| (header.key, str::from_utf8(header.value.unwrap()).unwrap()))
        .collect();
    assert_eq!(
        headers,
        [
            ("keyway-error-code", "missing_key"),
            ("keyway-error", "no key: /k is missing or null"),
            ("x-source", "shop"),
        ]
    );
}

/// The state file says that lines 1 to 5 were sent.
#[tokio::test]
async fn a_released_state_file_is_resumed_behind_its_last_request() {
    let gateway = Gateway::dev("topics: {pushes: {partitions: 2, key: '{/k}'}}").await;
    let lines: String = (1..=7)
        .map(|number| format!("{{\"k\":\"m-{number}\",\"n\":{number}}}\n"))
        .collect();
    gateway.write("events.ndjson", lines);
    gateway.write("state", include_str!("send-state.txt"));
    succeed(
        binary()
            .args(["send", "--url", &gateway.url(""), "--topic", "pushes"])
            .args(["--resume", "state", "events.ndjson"])
            .current_dir(gateway.folder.path()),
    );
    let written = gateway.metric("keyway_events_total{status=\"written\"");
    assert_eq!(written.await, 2.0);
}
