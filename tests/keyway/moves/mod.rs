//! The fleet, and keys that move while callers send.

mod fleet;
mod in_memory;
mod live;
mod slow;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    process::{Child, Command},
};

use serde_json::Value;

use crate::support::{cluster::Cluster, eventually, free_port, gateway::Gateway, root, succeed};

pub use self::live::commit;

/// Replicas that serve one topic, and share a fleet topic of their own.
pub struct Deployment {
    pub cluster: Cluster,
    pub topic: String,
    pub replicas: Vec<Gateway>,
    peer_ports: Vec<u16>,
}

impl Deployment {
    /// `settings` are the topic's, in which `TOPIC` stands for its name.
    pub async fn start(cluster: Cluster, partitions: i32, count: usize, settings: &str) -> Self {
        let mut deployment = Self {
            topic: cluster.topic(partitions).await,
            replicas: (0..count)
                .map(|_| Gateway::new(Some(&cluster.listener(0)), ""))
                .collect(),
            peer_ports: (0..count).map(|_| free_port()).collect(),
            cluster,
        };
        deployment.edit(settings);
        for replica in &mut deployment.replicas {
            replica.start().await;
        }
        deployment.settled().await;
        deployment
    }

    pub fn fleet_topic(&self) -> String {
        format!("{}.fleet", self.topic)
    }

    pub fn edit_one(&self, replica: usize, settings: &str) {
        let topic = &self.topic;
        let port = self.peer_ports[replica];
        self.replicas[replica].configure(&format!(
            "shutdown_delay: 0s\nfleet: {{topic: {}, lease: 5s}}\npeers: {{listen: 127.0.0.1:{port}, secret: sixteen-characters}}\n\
             topics: {{{topic}: {{{}}}}}",
            self.fleet_topic(),
            settings.replace("TOPIC", topic)
        ));
    }

    pub fn edit(&self, settings: &str) {
        for replica in 0..self.replicas.len() {
            self.edit_one(replica, settings);
        }
    }

    /// Edits every file, and waits until each replica has read it.
    pub async fn reload(&self, settings: &str) {
        for (index, replica) in self.replicas.iter().enumerate() {
            replica
                .reloads("success", || {
                    self.edit_one(index, settings);
                    replica.signal("HUP");
                })
                .await;
        }
    }

    pub async fn status(&self, replica: usize) -> Value {
        self.replicas[replica]
            .admin(&format!("/v1/topics/{}/move", self.topic))
            .await
            .ok()
    }

    pub async fn settled(&self) {
        for replica in 0..self.replicas.len() {
            eventually("the move has settled", async || {
                self.status(replica).await["state"] == "settled"
            })
            .await;
        }
    }

    pub async fn waits_for(&self, reason: &str) {
        eventually(&format!("the move says {reason:?}"), async || {
            self.status(0).await["reason"]
                .as_str()
                .is_some_and(|given| given.contains(reason))
        })
        .await;
    }

    pub fn events(&self, key: &str) -> String {
        format!("{}/events?key={key}", self.topic)
    }

    /// Where one replica writes the key now.
    pub async fn home(&self, replica: usize, key: &str) -> Value {
        self.replicas[replica].post(&self.events(key), 1).await.ok()["results"][0]["partition"]
            .take()
    }
}

pub struct JavaGroup {
    process: Child,
    output: tempfile::NamedTempFile,
}

impl JavaGroup {
    pub fn start(cluster: &Cluster, topic: &str, group: &str) -> Self {
        let jars = succeed(&mut cluster.script("jars"));
        let output = tempfile::NamedTempFile::new().unwrap();
        let process = Command::new("java")
            .args([
                "-XX:TieredStopAtLevel=1",
                "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
                "-cp",
            ])
            .arg(format!("{}/*", jars.trim()))
            .arg(root().join("tests/keyway/moves/JavaGroup.java"))
            .args([&cluster.brokers, topic, group])
            .stdout(File::create(&output).unwrap())
            .spawn()
            .unwrap();
        Self { process, output }
    }

    /// The key and number of each event, in the order of processing. A line that is still being written is left out.
    fn processed(&self) -> Vec<(String, u64)> {
        let text = std::fs::read_to_string(&self.output).unwrap();
        text.split_inclusive('\n')
            .filter_map(|line| line.strip_suffix('\n'))
            .map(|line| {
                let (key, number) = line.split_once(' ').unwrap();
                (key.to_owned(), number.parse().unwrap())
            })
            .collect()
    }

    /// How many events it has processed, each key's without a hole and in order. Replays do not count.
    pub fn processed_in_order(&self) -> u64 {
        let mut next = BTreeMap::<String, u64>::new();
        for (key, number) in self.processed() {
            let next = next.entry(key.clone()).or_default();
            assert!(
                number <= *next,
                "Java met event {number} of key {key} before event {next}"
            );
            *next += u64::from(number == *next);
        }
        next.values().sum()
    }

    /// How many events it has first met after a later one of their key.
    pub fn overtaken(&self) -> usize {
        let mut seen = BTreeMap::<String, BTreeSet<u64>>::new();
        let mut overtaken = 0;
        for (key, number) in self.processed() {
            let seen = seen.entry(key).or_default();
            let is_new = seen.insert(number);
            overtaken += usize::from(is_new && seen.last() != Some(&number));
        }
        overtaken
    }

    pub fn signal(&self, name: &str) {
        crate::support::signal(&self.process, name);
    }
}

impl Drop for JavaGroup {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
