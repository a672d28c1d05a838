//! A running `keyway`, and requests to it.

use std::sync::LazyLock;
use std::{
    ffi::OsString,
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use native_tls::TlsConnector;
use serde_json::Value;

use super::{binary, eventually, free_port, signal};

pub struct Gateway {
    pub port: u16,
    pub admin_port: u16,
    pub folder: tempfile::TempDir,
    pub client: reqwest::Client,
    /// Another build to run, in place of the one under test.
    pub binary: Option<OsString>,
    /// A limit on open files, both soft and hard.
    pub descriptor_limit: Option<u32>,
    /// What every configuration of this gateway starts with.
    head: String,
    command: &'static str,
    is_demo: bool,
    process: Option<Child>,
}

pub struct Reply {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub text: String,
    pub json: Value,
}

impl Reply {
    pub async fn of(request: reqwest::RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        let text = response.text().await.unwrap();
        Self {
            status,
            headers,
            json: serde_json::from_str(&text).unwrap_or_default(),
            text,
        }
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json
    }

    /// Asserts a problem that says that nothing was written.
    #[track_caller]
    pub fn refused(&self, status: u16, code: &str, detail: &str) {
        assert_eq!(
            (
                self.status,
                self.json["code"].as_str(),
                self.json.get("results")
            ),
            (status, Some(code), None),
            "{}",
            self.text
        );
        assert_eq!(self.headers["content-type"], "application/problem+json");
        assert_eq!(
            self.headers.contains_key("retry-after"),
            self.json["retryable"] == true
        );
        super::assert_contains(self.json["detail"].as_str().unwrap(), detail);
    }

    /// One member of every result.
    pub fn each(&self, member: &str) -> Value {
        self.json["results"]
            .as_array()
            .unwrap_or_else(|| panic!("{}", self.text))
            .iter()
            .map(|result| result[member].clone())
            .collect()
    }
}

pub fn tls_client() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .timeout(Duration::from_secs(60))
}

/// For plain HTTP. All share one connector, since each new one would read the system's certificates.
pub fn client() -> reqwest::ClientBuilder {
    static UNUSED_TLS: LazyLock<TlsConnector> = LazyLock::new(|| TlsConnector::new().unwrap());
    tls_client().tls_backend_preconfigured(UNUSED_TLS.clone())
}

impl Gateway {
    /// Not started yet. Without `kafka` settings, it runs on the in-memory broker.
    pub fn new(kafka: Option<&str>, settings: &str) -> Self {
        let port = free_port();
        let admin_port = free_port();
        let mut head = format!("listen: 127.0.0.1:{port}\nadmin_listen: 127.0.0.1:{admin_port}\n");
        head.extend(kafka.map(|kafka| format!("kafka: {{{kafka}}}\n")));
        let folder = tempfile::tempdir().unwrap();
        let command = if kafka.is_some() { "serve" } else { "dev" };
        let gateway = Self {
            port,
            admin_port,
            folder,
            client: client().build().unwrap(),
            head,
            command,
            is_demo: false,
            binary: None,
            descriptor_limit: None,
            process: None,
        };
        gateway.configure(settings);
        gateway
    }

    pub async fn dev(settings: &str) -> Self {
        Self::new(None, settings).started().await
    }

    /// `keyway dev` with no file.
    pub async fn demo() -> Self {
        let mut gateway = Self::new(None, "");
        gateway.is_demo = true;
        gateway.started().await
    }

    pub async fn started(mut self) -> Self {
        self.start().await;
        self
    }

    pub fn spawn(&mut self) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path("log"))
            .unwrap();
        let mut command = self.binary.as_ref().map_or_else(binary, Command::new);
        if let Some(limit) = self.descriptor_limit {
            let program = command.get_program().to_owned();
            command = Command::new("sh");
            command
                .arg("-c")
                .arg(format!(r#"ulimit -n {limit} && exec "$0" "$@""#))
                .arg(program);
        }
        command.arg(self.command);
        if self.is_demo {
            command.arg(format!("--port={}", self.port));
            command.arg(format!("--admin-port={}", self.admin_port));
        } else {
            command.arg("--config").arg(self.path("keyway.yaml"));
        }
        command.stdout(log.try_clone().unwrap()).stderr(log);
        self.process = Some(command.spawn().unwrap());
    }

    pub async fn start(&mut self) {
        self.spawn();
        eventually("the gateway is ready", async || {
            assert_eq!(
                self.process.as_mut().unwrap().try_wait().unwrap(),
                None,
                "{}",
                self.log()
            );
            self.client
                .get(self.admin_url("/readyz"))
                .send()
                .await
                .is_ok_and(|response| response.status() == 200)
        })
        .await;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path("new"), content).unwrap();
        fs::rename(self.path("new"), self.path(name)).unwrap();
    }

    pub fn configure(&self, settings: &str) {
        self.write("keyway.yaml", format!("{}{settings}\n", self.head));
    }

    /// Waits until whatever `change` does has led to a reload with this result.
    pub async fn reloads(&self, result: &str, change: impl FnOnce()) {
        let series = format!("keyway_config_reloads_total{{result=\"{result}\"}}");
        let before = self.metric(&series).await;
        change();
        eventually(&format!("a reload ends in {result}"), async || {
            self.metric(&series).await > before
        })
        .await;
    }

    pub fn signal(&self, name: &str) {
        signal(self.process.as_ref().unwrap(), name);
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        let process = self.process.as_mut().unwrap();
        eventually("the gateway exits", async || {
            process.try_wait().unwrap().is_some()
        })
        .await;
        self.process.take().unwrap().wait().unwrap().code()
    }

    pub async fn stop(&mut self, signal: &str) -> Option<i32> {
        self.signal(signal);
        self.exit_code().await
    }

    /// A number from the kernel's status of the process, such as `VmHWM` in KiB.
    pub fn process_status(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!(
            "/proc/{}/status",
            self.process.as_ref().unwrap().id()
        ))
        .unwrap();
        status
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn admin_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.admin_port)
    }

    /// `route` is what follows `/v1/topics/`.
    pub fn request(&self, route: &str, body: impl Into<reqwest::Body>) -> reqwest::RequestBuilder {
        self.client
            .post(self.url(&format!("/v1/topics/{route}")))
            .body(body)
    }

    pub async fn post(&self, route: &str, body: impl ToString) -> Reply {
        Reply::of(self.request(route, body.to_string())).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::of(self.client.get(self.url(path))).await
    }

    pub async fn admin(&self, path: &str) -> Reply {
        Reply::of(self.client.get(self.admin_url(path))).await
    }

    /// The sum of the series that start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> f64 {
        let text = self.admin("/metrics").await.text;
        let values: Vec<f64> = text
            .lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!values.is_empty(), "there is no series {prefix}");
        values.iter().sum()
    }

    /// Ends a test: no memory may still be held.
    pub async fn finish(self) {
        eventually("all memory is given back", async || {
            self.metric("keyway_queued_bytes").await == 0.0
        })
        .await;
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log
                .lines()
                .filter(|line| !line.contains("request failed"))
                .collect();
            eprintln!(
                "the gateway's log ends with:\n{}",
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
        if let Some(process) = &mut self.process {
            process.kill().ok();
            process.wait().ok();
        }
    }
}
