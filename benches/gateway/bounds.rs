//! Inputs that could make a gateway hold much more than they are, each at its usual size and at ten times that.
//!
//! Every trial has a gateway of its own, under a cap on memory and time.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::{
    cluster::Cluster,
    contestant::{self, Contestant},
    loads,
};

/// With the usual size of each.
pub const TRIALS: [(&str, usize); 13] = [
    ("nested-alternatives", 4),
    ("json-schema-values", 500_000),
    ("protobuf-values", 500_000),
    ("cloudevent-members", 100_000),
    ("quiet-streams", 11),
    ("one-schema-topics", 30),
    ("unknown-subjects", 5_000),
    ("avro-fields", 2_000),
    ("lookup-rows", 100_000),
    ("lookup-topics", 10),
    ("paced-tenants", 200_000),
    ("copied-events", 200_000),
    ("top-records", 100_000),
];
const MEMORY_CAP_KIB: usize = 2 << 20;
const TIME_CAP: Duration = Duration::from_secs(120);
const MOST_TOPICS: usize = 300;
const KEYED: &str = "partitions: 1, key: '{/k|header:x-key}'";
/// The group never commits, so a deferred tenant gets only its rate.
const PACED: &str =
    "partitions: 1, key: '{/t}.{/n}', moves: {groups: [absent]}, pace: {by: '{/t}', rate: 100}";
const LOOKUP: &str = "partitions: follow, key: '{/k|header:x-key}', routing: {policy: rules, rules: [{lookup: rows.csv}]}";

struct Trial {
    client: reqwest::Client,
    registry_url: String,
    _registry: Contestant,
    gateway: Option<Contestant>,
    admin_port: u16,
    /// When the gateway was ready, or began to start where its start is what is measured.
    started: Instant,
}

pub async fn run(cluster: &Cluster, names: &[(&str, usize)]) -> anyhow::Result<()> {
    let mut topics = loads::all().remove(0);
    (topics.topics, topics.partitions) = (MOST_TOPICS, 1);
    cluster.prepare(&topics).await?;
    println!(
        "\n| Input | Size | Answer | Seconds | Resident MiB | Peak MiB |\n|---|---|---|---|---|---|"
    );
    for &(name, usual) in names {
        for size in [usual, 10 * usual] {
            // The topics remember the routing that last served them, and these trials have one of their own.
            if ["lookup", "paced", "copied", "top"]
                .iter()
                .any(|kind| name.starts_with(kind))
            {
                cluster.clean(&topics).await?;
                cluster.prepare(&topics).await?;
            }
            let (_registry, registry_url) = Contestant::registry().await?;
            let mut trial = Trial {
                client: reqwest::Client::builder()
                    .no_proxy()
                    .tls_certs_only([])
                    .build()?,
                registry_url,
                _registry,
                gateway: None,
                admin_port: contestant::free_port()?,
                started: Instant::now(),
            };
            let ran = tokio::time::timeout(TIME_CAP, trial.run(cluster, name, size)).await;
            ran.with_context(|| format!("{name} took over {TIME_CAP:?}"))??;
        }
    }
    cluster.clean(&topics).await
}

fn folder() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

fn write_table(rows: usize) -> std::io::Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let table: String = (0..rows)
        .map(|row| format!("m-{row:07}-{:07x},0\n", rng.u32(..1 << 28)))
        .collect();
    fs::write(folder().join("rows.new"), table)?;
    fs::rename(folder().join("rows.new"), folder().join("rows.csv"))
}

impl Trial {
    async fn run(&mut self, cluster: &Cluster, name: &str, size: usize) -> anyhow::Result<()> {
        let checked = format!("{KEYED}, schema: {{value: {{}}}}");
        let values = || format!(r#"{{"m":[{}{{}}]}}"#, "{},".repeat(size));
        let mut streams = Vec::new();
        let status = match name {
            "nested-alternatives" => {
                let node = |op| json!({"properties": {"op": {"pattern": op}, "args": {"items": {"$ref": "#"}}}, "required": ["args"]});
                let schema = json!({"oneOf": [node("and"), node("or"), node("not"), {"required": ["leaf"]}]});
                self.register(0, "JSON", schema).await?;
                self.start(cluster, &checked).await?;
                let event = format!(
                    r#"{}{{"laef":1}}{}"#,
                    r#"{"op":"and","args":["#.repeat(size),
                    "]}".repeat(size)
                );
                self.post(0, "application/json", event).await?
            }
            "json-schema-values" => {
                self.register(0, "JSON", json!({"type": "object"})).await?;
                self.start(cluster, &checked).await?;
                self.post(0, "application/json", values()).await?
            }
            "protobuf-values" => {
                self.register(
                    0,
                    "PROTOBUF",
                    "syntax = 'proto3'; message M { repeated M m = 1; }",
                )
                .await?;
                self.start(cluster, &checked).await?;
                self.post(0, "application/json", values()).await?
            }
            "cloudevent-members" => {
                self.start(cluster, KEYED).await?;
                let members: String = (0..size)
                    .map(|number| format!(r#""a{number}":1,"#))
                    .collect();
                self.post(
                    0,
                    "application/cloudevents+json",
                    format!(r#"{{{members}"id":"1"}}"#),
                )
                .await?
            }
            "quiet-streams" => {
                self.start(cluster, KEYED).await?;
                for _ in 0..size {
                    streams.push(self.open_stream().await?);
                }
                self.post(1, "application/json", "{}".into()).await?
            }
            "one-schema-topics" => {
                let messages: String = (0..400)
                    .map(|n| {
                        format!(
                            "message M{n} {{ string a = 1; int64 b = 2; repeated M0 c = 3; }}\n"
                        )
                    })
                    .collect();
                for topic in 0..size {
                    self.register(topic, "PROTOBUF", format!("syntax = 'proto3'; {messages}"))
                        .await?;
                }
                self.start(cluster, &checked).await?;
                self.post_to_each(0..size).await?
            }
            "unknown-subjects" => {
                self.start(cluster, &format!("{checked}, create: {{}}"))
                    .await?;
                self.post_to_each(MOST_TOPICS..MOST_TOPICS + size).await?
            }
            "paced-tenants" => {
                self.start(cluster, PACED).await?;
                self.post_events(size, |number| format!("t{number}"))
                    .await?
            }
            "top-records" => return self.top(cluster, size).await,
            "copied-events" => self.copy(cluster, size).await?,
            "lookup-rows" | "lookup-topics" => {
                let (rows, topics) = if name == "lookup-rows" {
                    (size, 1)
                } else {
                    (1_000_000, size)
                };
                write_table(rows)?;
                let started = Instant::now();
                self.start(cluster, LOOKUP).await?;
                self.started = started;
                let status = self.post_to_each(0..topics).await?;
                self.report(name, size, status)?;
                self.reload_table().await?;
                return self.report(&format!("{name}, reloaded"), size, status);
            }
            _ => {
                let fields = Vec::from_iter(
                    (0..size).map(|n| json!({"name": format!("f{n}"), "type": "int"})),
                );
                self.register(
                    0,
                    "AVRO",
                    json!({"type": "record", "name": "R", "fields": fields}),
                )
                .await?;
                self.start(cluster, &checked).await?;
                let reversed: Value = (0..size).rev().map(|n| (format!("f{n}"), 1)).collect();
                self.post(
                    0,
                    "application/x-ndjson",
                    format!("{reversed}\n").repeat(20),
                )
                .await?
            }
        };
        self.report(name, size, status)
    }

    fn report(&self, name: &str, size: usize, status: u16) -> anyhow::Result<()> {
        let seconds = self.started.elapsed().as_secs_f64();
        let gateway = self.gateway.as_ref().context("no gateway runs")?;
        let [resident, peak] = ["VmRSS", "VmHWM"].map(|field| gateway.memory_mib(field));
        println!(
            "| {name} | {size} | {status} | {seconds:.2} | {:.0} | {:.0} |",
            resident?, peak?
        );
        Ok(())
    }

    async fn register(
        &self,
        topic: usize,
        schema_type: &str,
        schema: impl ToString,
    ) -> anyhow::Result<()> {
        let url = format!(
            "{}/subjects/bench-1-{topic}-value/versions",
            self.registry_url
        );
        let body = json!({"schemaType": schema_type, "schema": schema.to_string()});
        self.client
            .post(url)
            .body(body.to_string())
            .send()
            .await?
            .error_for_status()?;
        Ok(())
    }

    async fn start(&mut self, cluster: &Cluster, settings: &str) -> anyhow::Result<()> {
        let port = contestant::free_port()?;
        let file = folder().join("bounds.yaml");
        let text = format!(
            "listen: 127.0.0.1:{port}\nadmin_listen: 127.0.0.1:{}\nkafka: {{brokers: {:?}}}\nfleet: {{topic: bench.fleet.{port}}}\n\
             schema_registry: {{url: '{}'}}\ntopics: {{'bench-1-*': {{{settings}}}}}\n",
            self.admin_port,
            cluster.addresses(0),
            self.registry_url
        );
        fs::write(&file, text)?;
        let mut command = Command::new("sh");
        command.arg("-c").arg(format!(
            r#"ulimit -d {MEMORY_CAP_KIB} && exec "$0" serve --config "$1""#
        ));
        command.arg(contestant::under_test()).arg(file);
        self.gateway = Some(Contestant::spawn("Keyway", &mut command, port, "/").await?);
        self.started = Instant::now();
        Ok(())
    }

    fn address(&self) -> &str {
        self.gateway.as_ref().map_or("", |gateway| &gateway.address)
    }

    async fn post(&self, topic: usize, media_type: &str, body: String) -> anyhow::Result<u16> {
        let url = format!("http://{}/v1/topics/bench-1-{topic}/events", self.address());
        let answer = self
            .client
            .post(url)
            .header("x-key", "k")
            .header("content-type", media_type)
            .body(body)
            .send()
            .await?;
        let status = answer.status().as_u16();
        answer.bytes().await?;
        Ok(status)
    }

    /// Sends events of 200 bytes, a thousand at a time, and gives the highest status.
    async fn post_events(
        &self,
        count: usize,
        tenant: impl Fn(usize) -> String,
    ) -> anyhow::Result<u16> {
        let mut highest = 0;
        for first in (0..count).step_by(1000) {
            let event = |number| {
                format!(
                    "{{\"t\":\"{}\",\"n\":{number},\"note\":\"{:165}\"}}\n",
                    tenant(number),
                    ""
                )
            };
            let body = (first..first + 1000).map(event).collect();
            highest = highest.max(self.post(0, "application/x-ndjson", body).await?);
        }
        Ok(highest)
    }

    /// Fills a tenant's queue, and then takes `pace` away. The time runs from that edit until the queue is out of use.
    async fn copy(&mut self, cluster: &Cluster, count: usize) -> anyhow::Result<u16> {
        self.start(cluster, PACED).await?;
        while !self.overflow().await?.contains("copying") {
            self.post_events(1000, |_| "loud".into()).await?;
        }
        let status = self.post_events(count, |_| "loud".into()).await?;
        let file = folder().join("bounds.yaml");
        fs::write(
            &file,
            fs::read_to_string(&file)?.replace("pace: {by: '{/t}', rate: 100}", "overflow: {}"),
        )?;
        self.wait_for_reload().await?;
        self.started = Instant::now();
        while self.overflow().await?.contains("copying") {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(status)
    }

    /// Its memory is looked at every 10 ms while it runs.
    async fn top(&mut self, cluster: &Cluster, count: usize) -> anyhow::Result<()> {
        self.start(cluster, "partitions: 1, key: '{/t}'").await?;
        self.post_events(count, |number| format!("t{}", number % 100_000))
            .await?;
        let started = Instant::now();
        let mut top = Command::new(contestant::under_test());
        top.args(["top", "--topic", "bench-1-0", "--brokers", &cluster.brokers]);
        let mut top = top.stdout(std::process::Stdio::null()).spawn()?;
        let mut peak = 0.0;
        while top.try_wait()?.is_none() {
            peak = contestant::memory_mib(top.id(), "VmHWM").unwrap_or(peak);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        println!(
            "| top-records | {count} | {} | {:.2} | | {peak:.0} |",
            top.wait()?,
            started.elapsed().as_secs_f64()
        );
        Ok(())
    }

    async fn overflow(&self) -> reqwest::Result<String> {
        let url = format!(
            "http://127.0.0.1:{}/v1/topics/bench-1-0/overflow",
            self.admin_port
        );
        self.client.get(url).send().await?.text().await
    }

    /// Gives the highest status.
    async fn post_to_each(&self, topics: std::ops::Range<usize>) -> anyhow::Result<u16> {
        let mut highest = 0;
        for some in Vec::from_iter(topics).chunks(10) {
            let posts = some
                .iter()
                .map(|&topic| self.post(topic, "application/json", "{}".into()));
            highest = try_join_all(posts)
                .await?
                .into_iter()
                .fold(highest, u16::max);
        }
        Ok(highest)
    }

    /// A stream that has had the report on one record of 900 kB, and stays open.
    async fn open_stream(&self) -> anyhow::Result<tokio::net::TcpStream> {
        let record = json!({"value": {"type": "STRING", "data": "x".repeat(900_000)}}).to_string();
        let head = "POST /v3/clusters/c/topics/bench-1-0/records HTTP/1.1\r\nhost: localhost\r\nx-key: k\r\ntransfer-encoding: chunked\r\n\r\n";
        let mut stream = tokio::net::TcpStream::connect(self.address()).await?;
        stream
            .write_all(format!("{head}{:x}\r\n{record}\r\n", record.len()).as_bytes())
            .await?;
        let mut answer = Vec::new();
        while !String::from_utf8_lossy(&answer).contains("error_code") {
            anyhow::ensure!(
                tokio::io::AsyncReadExt::read_buf(&mut stream, &mut answer).await? > 0,
                "the stream was closed"
            );
        }
        Ok(stream)
    }

    /// The new table has the same rows and one more comment, so that no pause is needed.
    async fn reload_table(&mut self) -> anyhow::Result<()> {
        let path = folder().join("rows.csv");
        fs::write(
            folder().join("rows.new"),
            fs::read_to_string(&path)? + "# a comment\n",
        )?;
        fs::rename(folder().join("rows.new"), path)?;
        self.started = Instant::now();
        self.wait_for_reload().await
    }

    async fn wait_for_reload(&self) -> anyhow::Result<()> {
        let url = format!("http://127.0.0.1:{}/metrics", self.admin_port);
        while !self
            .client
            .get(&url)
            .send()
            .await?
            .text()
            .await?
            .contains("keyway_config_reloads_total{result=\"success\"} 1")
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }
}
