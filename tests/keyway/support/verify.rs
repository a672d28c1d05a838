//! `keyway verify` in the background, so that faults can happen while it writes.

use std::{
    io::Read,
    process::{Child, Stdio},
};

use serde_json::Value;

use super::{binary, cluster::Cluster, eventually, gateway::Gateway, signal};

pub struct Verify(Child);

pub struct Report(pub Value);

impl Verify {
    pub fn start(cluster: &Cluster, urls: &[String], topic: &str, options: &str) -> Self {
        let mut command = binary();
        command.args([
            "verify",
            "--json",
            "--brokers",
            &cluster.brokers,
            "--topic",
            topic,
            "--url",
            &urls.join(","),
        ]);
        Self(
            command
                .args(options.split_whitespace())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// Writes until it is stopped. It returns once writes flow.
    pub async fn until_stopped(
        cluster: &Cluster,
        gateways: &[Gateway],
        topic: &str,
        options: &str,
    ) -> Self {
        let verify = Self::start(
            cluster,
            &urls(gateways),
            topic,
            &format!("--events 20000000 --duration 2h {options}"),
        );
        writes_flow(gateways).await;
        verify
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    pub async fn stop(self) -> Report {
        signal(&self.0, "INT");
        self.report().await
    }

    pub async fn report(mut self) -> Report {
        let mut stdout = self.0.stdout.take().unwrap();
        let read = tokio::task::spawn_blocking(move || {
            let mut text = String::new();
            stdout.read_to_string(&mut text).map(|_| text)
        });
        let mut report: Value =
            serde_json::from_str(&read.await.unwrap().unwrap()).expect("verify gave no verdict");
        assert_eq!(self.0.wait().unwrap().success(), report["passed"] == true);
        report["written_by_second"].take();
        Report(report)
    }
}

impl Drop for Verify {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Report {
    #[track_caller]
    pub fn passed(self, what: &str) -> Self {
        println!("{what}: {}", self.0);
        assert_eq!(self.0["passed"], true, "{what}: {:#}", self.0);
        self
    }

    pub fn count(&self, name: &str) -> u64 {
        self.0[name]
            .as_u64()
            .or(self.0["anomalies"][name].as_u64())
            .unwrap()
    }
}

pub fn urls(gateways: &[Gateway]) -> Vec<String> {
    gateways.iter().map(|gateway| gateway.url("")).collect()
}

/// Waits until every gateway has acknowledged more writes, so that an idle run cannot pass.
pub async fn writes_flow(gateways: &[Gateway]) {
    for gateway in gateways {
        let written = async || {
            gateway
                .metric("keyway_events_total{status=\"written\"")
                .await
        };
        let before = written().await;
        eventually("writes are acknowledged", async || {
            written().await >= before + 1000.0
        })
        .await;
    }
}
