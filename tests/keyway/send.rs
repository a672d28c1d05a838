//! `keyway send`, and the short answer that it asks for.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::support::{
    Ran, assert_contains, binary,
    cluster::Cluster,
    eventually,
    gateway::{Gateway, Reply},
    pause, run,
};

const ORDERS: &str = "topics: {orders: {partitions: 1, key: '{/k}'}}";

fn lines(count: usize) -> Vec<String> {
    (1..=count)
        .map(|number| format!(r#"{{"k":"key-{}","n":{number}}}"#, number % 7))
        .collect()
}

fn command(gateway: &Gateway, topic: &str, arguments: &str) -> Command {
    let mut command = binary();
    command
        .args(["send", "--url", &gateway.url(""), "--topic", topic])
        .args(arguments.split_whitespace());
    command.current_dir(gateway.folder.path());
    command
}

fn send(gateway: &Gateway, arguments: &str) -> Ran {
    run(&mut command(gateway, "orders", arguments))
}

async fn written(gateway: &Gateway) -> f64 {
    gateway
        .metric("keyway_events_total{status=\"written\"")
        .await
}

#[tokio::test]
async fn a_short_answer_has_counts_unless_the_results_are_needed() {
    let gateway = Gateway::dev(ORDERS).await;
    let post = async |route| {
        Reply::of(
            gateway
                .request(route, lines(3).join("\n"))
                .header("prefer", "wait=5, return=minimal"),
        )
        .await
    };
    let reply = post("orders/events").await;
    assert_eq!(reply.headers["preference-applied"], "return=minimal");
    assert_eq!(
        reply.ok(),
        json!({"results": [], "counts": {"written": 3, "duplicates": 0, "skipped": 0}})
    );
    assert_eq!(
        post("orders/events?dry_run").await.each("status"),
        json!(["routed", "routed", "routed"])
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn files_as_people_save_them_and_a_pipe_arrive_in_order() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let gateway = cluster
        .gateway(&format!(
            "limits: {{events: 100}}\n{}",
            ORDERS.replace("orders", &topic)
        ))
        .await;
    let all = lines(3000);
    gateway.write(
        "windows",
        format!("\u{feff}{}\r\n\r\n", all[..1000].join("\r\n")),
    );
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed
        .write_all(all[1000..2000].join("\n").as_bytes())
        .unwrap();
    gateway.write("packed", packed.finish().unwrap());
    gateway.write("piped", all[2000..].join("\n\n"));

    let ran = run(command(&gateway, &topic, "windows packed -")
        .stdin(fs::File::open(gateway.path("piped")).unwrap()));
    assert_eq!(
        (ran.code, ran.out),
        (0, format!("3000 lines written to `{topic}`\n")),
        "{}",
        ran.err
    );
    assert_eq!(cluster.values(&topic), all);
}

#[tokio::test]
async fn a_line_from_a_slow_pipe_does_not_wait_for_the_next() {
    let gateway = Gateway::dev(ORDERS).await;
    let mut sender = command(&gateway, "orders", "")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    writeln!(sender.stdin.as_ref().unwrap(), "{}", lines(1)[0]).unwrap();
    eventually("the line is written", async || {
        written(&gateway).await == 1.0
    })
    .await;
    assert!(sender.wait().unwrap().success());
}

#[tokio::test]
async fn a_bad_line_or_a_refusal_is_named_and_the_mended_file_goes_on() {
    let gateway = Gateway::dev(ORDERS).await;
    let mut all = lines(6);
    for (index, bad, cause) in [
        (2, "{\"k\":", "f: line 3: "),
        (4, "{\"no_key\":1}", "f: line 5: no key"),
    ] {
        let good = std::mem::replace(&mut all[index], bad.into());
        gateway.write("f", all.join("\n") + "\n");
        let ran = send(&gateway, "--resume state f");
        assert_eq!(ran.code, 1);
        assert_contains(&ran.err, cause);
        assert_eq!(written(&gateway).await, 2.0);
        all[index] = good;
    }
    gateway.write("f", all.join("\n") + "\n");
    assert_eq!(
        send(&gateway, "--resume state f").out,
        "4 lines written to `orders`, 2 sent by an earlier run\n"
    );

    all[3] = all[0].clone();
    gateway.write("f", all.join("\n"));
    assert_contains(
        &send(&gateway, "--resume state f").err,
        "f: lines 3-6: this part has changed",
    );
    assert_contains(
        &send(&gateway, "--resume state f f").err,
        "give the same arguments",
    );
    assert_contains(&send(&gateway, "--resume f f").err, "not a state file");
    assert_contains(&send(&gateway, "f missing").err, "cannot read missing");
    assert_contains(
        &run(&mut command(&gateway, "other", "f")).err,
        "not configured",
    );
    assert_eq!(written(&gateway).await, 6.0);
}

/// As if the process had died while it wrote down that its last request was answered.
fn tear_last_step(gateway: &Gateway) {
    let state = fs::read(gateway.path("state")).unwrap();
    gateway.write("state", &state[..state.len() - 3]);
}

#[tokio::test]
async fn on_a_plain_topic_a_resumed_run_says_which_lines_may_be_doubled() {
    let gateway = Gateway::dev(ORDERS).await;
    gateway.write("f", lines(5).join("\n") + "\n");
    assert_eq!(send(&gateway, "--resume state f").err, "");
    tear_last_step(&gateway);
    let ran = send(&gateway, "--resume state f");
    assert_eq!(
        (ran.code, &*ran.err),
        (0, "keyway: f: lines 1-5 may be in the topic twice\n")
    );
    assert_eq!(written(&gateway).await, 10.0);
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn killed_again_and_again_it_writes_each_line_once_even_without_ids() {
    let cluster = Cluster::shared().await;
    let topic = cluster.topic(1).await;
    let settings = format!(
        "limits: {{events: 1000}}\ntopics: {{{topic}: {{partitions: 1, key: '{{/k}}', delivery: exactly_once}}}}"
    );
    let gateway = cluster.gateway(&settings).await;
    // Equal lines are different events, and must all arrive.
    let all = [lines(20_000), lines(20_000)].concat();
    gateway.write("f", all.join("\n"));
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..8 {
        let before = written(&gateway).await;
        let mut sender = command(&gateway, &topic, "--resume state f")
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        eventually("more is written", async || {
            written(&gateway).await > before || sender.try_wait().unwrap().is_some()
        })
        .await;
        pause(rng.f64() / 20.0).await;
        sender.kill().unwrap();
        sender.wait().unwrap();
    }
    crate::support::succeed(&mut command(&gateway, &topic, "--resume state f"));
    tear_last_step(&gateway);
    let ran = run(&mut command(&gateway, &topic, "--resume state f"));
    assert_contains(&ran.out, "of them already there");
    assert_eq!(ran.err, "");
    assert!(cluster.values(&topic) == all, "the topic is not the file");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_dump_by_kcat_gives_an_equal_topic_at_the_rate_asked_for() {
    let cluster = Cluster::shared().await;
    let (source, copy) = (cluster.topic(3).await, cluster.topic(3).await);
    let gateway = cluster.gateway(&format!("topics: {{{source}: {{partitions: 3, delivery: exactly_once}}, {copy}: {{partitions: 3, split: none}}, {copy}-events: {{partitions: 1}}}}")).await;
    let record = |n: usize| match n % 4 {
        0 => json!({"key": format!("k{}", n % 5), "tombstone": true}),
        1 => {
            json!({"key_base64": "AP8KIg==", "value_base64": "AAAAAAHD/wpc", "headers": [{"name": "b", "value_base64": "/wA="}]})
        }
        2 => {
            json!({"key": "ключ", "value_text": "", "headers": [{"name": "by", "value": "a"}, {"name": "by"}]})
        }
        _ => json!({"key": format!("k{}", n % 5), "value": [{"n": n}]}),
    };
    let records = json!({"records": Vec::from_iter((0..40).map(record))});
    Reply::of(
        gateway
            .request(&format!("{source}/records"), records.to_string())
            .header("idempotency-key", "1"),
    )
    .await
    .ok();
    let dump = Command::new("kcat")
        .args([
            "-C",
            "-J",
            "-e",
            "-q",
            "-b",
            &cluster.brokers,
            "-t",
            &source,
        ])
        .output()
        .unwrap();
    gateway.write("dump.json", dump.stdout);

    assert_contains(
        &run(&mut command(
            &gateway,
            &format!("{copy}-events"),
            "dump.json",
        ))
        .err,
        "add --records",
    );
    let started = std::time::Instant::now();
    assert_contains(
        &crate::support::succeed(&mut command(
            &gateway,
            &copy,
            "--records --rate 20 dump.json",
        )),
        "40 lines written",
    );
    assert!(started.elapsed().as_millis() >= 1900);
    let contents = |topic: &str| {
        use rdkafka::{Message, message::Headers};
        Vec::from_iter(cluster.read(topic).iter().map(|record| {
            let headers = Vec::from_iter(
                record
                    .headers()
                    .into_iter()
                    .flat_map(Headers::iter)
                    .filter(|header| header.key != "keyway-once"),
            );
            format!(
                "{:?}",
                (
                    record.partition(),
                    record.key(),
                    record.payload(),
                    record.timestamp(),
                    headers
                )
            )
        }))
    };
    assert_eq!(contents(&copy), contents(&source));

    gateway.write("records.json", format!("{}\n[1]\n", record(3)));
    assert_contains(
        &run(&mut command(&gateway, &copy, "--records records.json")).err,
        "line 2: it is an array",
    );
    assert_eq!(cluster.count(&copy), 41);
}
