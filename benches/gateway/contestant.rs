//! The gateways that are measured, and what the kernel says of their processes.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command, Stdio},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, bail};

use crate::{
    cluster::{Cluster, MUTUAL_TLS, PROXY},
    loads::Load,
};

/// Linux counts CPU time in hundredths of a second.
const TICKS: f64 = 100.0;
const AVRO_SCHEMA: &str = r#"{"type": "record", "name": "Order", "fields": [{"name": "k", "type": "string"},
    {"name": "amount", "type": "int"}, {"name": "state", "type": "string"}, {"name": "note", "type": "string"}]}"#;

#[derive(Clone)]
pub struct Peer {
    name: String,
    is_rest_proxy: bool,
    pid: u32,
    url: http::Uri,
}

impl FromStr for Peer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let [name, dialect @ ("ndjson" | "rest-proxy"), pid, url] =
            text.splitn(4, ',').collect::<Vec<_>>()[..]
        else {
            bail!("expected NAME,ndjson|rest-proxy,PID,URL")
        };
        let url: http::Uri = url.parse()?;
        anyhow::ensure!(
            matches!(url.host(), Some("127.0.0.1" | "localhost")),
            "a peer runs on this machine's loopback"
        );
        Ok(Self {
            name: name.into(),
            is_rest_proxy: dialect == "rest-proxy",
            pid: pid.parse()?,
            url,
        })
    }
}

#[derive(Default)]
pub struct Contestant {
    pub name: String,
    pub pid: u32,
    pub address: String,
    pub path: String,
    /// Only Keyway has one.
    pub admin_address: String,
    pub is_rest_proxy: bool,
    child: Option<Child>,
    /// The schema registry, which lives as long as the gateway.
    registry: Option<Box<Contestant>>,
}

impl From<&Peer> for Contestant {
    fn from(peer: &Peer) -> Self {
        let mut contestant = Self::of_process(&peer.name, peer.pid);
        contestant.address = peer
            .url
            .authority()
            .map(ToString::to_string)
            .unwrap_or_default();
        contestant.path = peer.url.path().into();
        contestant.is_rest_proxy = peer.is_rest_proxy;
        contestant
    }
}

pub fn free_port() -> anyhow::Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?
        .local_addr()?
        .port())
}

pub fn under_test() -> PathBuf {
    std::env::var_os("KEYWAY_BINARY").map_or(env!("CARGO_BIN_EXE_keyway").into(), PathBuf::from)
}

fn settings(cluster: &Cluster, load: &Load, port: u16, admin_port: u16) -> String {
    let mut file = format!("listen: 127.0.0.1:{port}\nadmin_listen: 127.0.0.1:{admin_port}\n");
    // A new connection is silent during the other gateways' turns, and the default timeout would close it.
    file += "header_timeout: 10m\n";
    if load.is_tls {
        let (cert, key) = (
            cluster.folder.join("cert.pem"),
            cluster.folder.join("key.pem"),
        );
        file += &format!(
            "tls: {{cert: {cert:?}, key: {key:?}}}\nkafka:\n  brokers: {:?}\n  properties: {{security.protocol: SSL, \
             ssl.ca.location: {cert:?}, ssl.certificate.location: {cert:?}, ssl.key.location: {key:?}}}\n",
            cluster.addresses(MUTUAL_TLS)
        );
    } else {
        let listener = if load.distance_ms > 0 { PROXY } else { 0 };
        file += &format!("kafka: {{brokers: {:?}}}\n", cluster.addresses(listener));
    }
    let name = if load.topics > 1 {
        "bench-*".into()
    } else {
        load.topic_names().remove(0)
    };
    file + &format!(
        "topics:\n  '{name}': {{partitions: {}, {}}}\n",
        load.partitions, load.settings
    )
}

async fn await_move(admin_port: u16, topic: &str) -> anyhow::Result<()> {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()?;
    let url = format!("http://127.0.0.1:{admin_port}/v1/topics/{topic}/move");
    for _ in 0..100 {
        let status: serde_json::Value =
            serde_json::from_slice(&client.get(&url).send().await?.bytes().await?)?;
        if status["partitions"][0].is_object() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    bail!("the move did not begin")
}

impl Contestant {
    /// With its default settings. `KEYWAY_BINARY` measures another build.
    pub async fn keyway(
        cluster: &Cluster,
        load: &Load,
        other_build: Option<&PathBuf>,
    ) -> anyhow::Result<Self> {
        let port = free_port()?;
        let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
        let admin_port = free_port()?;
        let file = folder.join(format!("bench-{port}.yaml"));
        let mut settings = settings(cluster, load, port, admin_port);
        // A shared fleet topic would keep an earlier load's routing in force. Other builds run with their defaults.
        if other_build.is_none() {
            settings += &format!("fleet: {{topic: bench.fleet.{port}}}\n");
        }
        let mut registry = None;
        if load.settings.contains("schema") {
            let (process, url) = Self::registry().await?;
            settings += &format!("schema_registry: {{url: '{url}'}}\n");
            registry = Some(Box::new(process));
        }
        fs::write(&file, &settings)?;
        fs::write(
            folder.join("keys.csv"),
            (0..load.lookup)
                .map(|key| format!("order-{key},{}\n", key % 12))
                .collect::<String>(),
        )?;

        let name = other_build.map_or("Keyway".into(), |binary| binary.to_string_lossy());
        let mut command = Command::new(other_build.cloned().unwrap_or_else(under_test));
        let path = if load.is_rest_proxy {
            "/topics/{topic}"
        } else {
            "/v1/topics/{topic}/events"
        };
        let command = command.args(["serve", "--config"]).arg(&file);
        let mut keyway = Self::spawn(&name, command, port, path).await?;
        keyway.is_rest_proxy = load.is_rest_proxy;
        keyway.registry = registry;
        keyway.admin_address = format!("127.0.0.1:{admin_port}");
        if load.is_moving {
            fs::write(&file, settings.replace("partitions: 12", "partitions: 11"))?;
            await_move(admin_port, &load.topic_names()[0]).await?;
        }
        Ok(keyway)
    }

    /// The one of `keyway dev`, with a schema for the topic `bench`.
    pub async fn registry() -> anyhow::Result<(Self, String)> {
        let (port, registry_port) = (free_port()?, free_port()?);
        let mut command = Command::new(under_test());
        command.args(
            format!("dev --port {port} --admin-port 0 --registry-port {registry_port}").split(' '),
        );
        let process = Self::spawn("The registry", command.stdout(Stdio::null()), port, "/").await?;
        let url = format!("http://127.0.0.1:{registry_port}");
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()?;
        let body = serde_json::json!({"schema": AVRO_SCHEMA}).to_string();
        client
            .post(format!("{url}/subjects/bench-value/versions"))
            .body(body)
            .send()
            .await?
            .error_for_status()?;
        Ok((process, url))
    }

    pub async fn baseline() -> anyhow::Result<Self> {
        let port = free_port()?;
        Self::spawn(
            "Bare baseline",
            Command::new(std::env::current_exe()?).args(["baseline", &port.to_string()]),
            port,
            "/",
        )
        .await
    }

    pub fn of_child(name: &str, child: Child) -> Self {
        let mut contestant = Self::of_process(name, child.id());
        contestant.child = Some(child);
        contestant
    }

    /// One that someone else ends.
    pub fn of_process(name: &str, pid: u32) -> Self {
        let mut contestant = Self::default();
        contestant.name = name.into();
        contestant.pid = pid;
        contestant
    }

    pub async fn spawn(
        name: &str,
        command: &mut Command,
        port: u16,
        path: &str,
    ) -> anyhow::Result<Self> {
        let mut contestant = Self::of_child(name, command.stderr(Stdio::null()).spawn()?);
        contestant.address = format!("127.0.0.1:{port}");
        contestant.path = path.into();
        for _ in 0..100 {
            if tokio::net::TcpStream::connect(&contestant.address)
                .await
                .is_ok()
            {
                // The port is open a little before the gateway has heard from a distant broker.
                tokio::time::sleep(Duration::from_secs(2)).await;
                return Ok(contestant);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        bail!("{name} did not start")
    }

    pub fn forget_peak(&self) {
        fs::write(format!("/proc/{}/clear_refs", self.pid), "5").ok();
    }

    pub fn memory_mib(&self, field: &str) -> anyhow::Result<f64> {
        memory_mib(self.pid, field)
    }
}

pub fn memory_mib(pid: u32, field: &str) -> anyhow::Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status
        .lines()
        .find(|line| line.starts_with(field))
        .and_then(|line| line.split_whitespace().nth(1));
    Ok(kib.context("the process has ended")?.parse::<f64>()? / 1024.0)
}

impl Drop for Contestant {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

pub fn cpu_seconds(pid: u32) -> anyhow::Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))
        .with_context(|| format!("no process {pid}; the benchmark needs Linux"))?;
    let after_name = stat
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace();
    after_name
        .skip(11)
        .take(2)
        .map(|ticks| Ok(ticks.parse::<f64>()? / TICKS))
        .sum()
}
