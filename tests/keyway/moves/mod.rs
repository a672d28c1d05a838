//! The fleet, and keys that move while callers send.

mod fleet;
mod groups;
mod in_memory;
mod live;
mod owners;
mod replicas;
mod rights;
mod slow;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    process::{Child, Command},
};

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::Value;

use crate::support::keyway;
use crate::support::{cluster::Cluster, eventually, free_port, gateway::Gateway, root, succeed};

pub use self::live::commit;

pub fn pinned(partition: u32) -> String {
    format!("routing: {{policy: pinned, partition: {partition}}}")
}

/// The keys `x` and `y` on these partitions, and all others on partition 0.
pub fn two_keys_on(x: u32, y: u32) -> String {
    let rule =
        |key, partition| format!("{{when: {{key: {{equals: {key}}}}}, partition: {partition}}}");
    format!(
        "routing: {{policy: rules, rules: [{}, {}], otherwise: {{partition: 0}}}}",
        rule("x", x),
        rule("y", y)
    )
}

/// Replicas that serve one topic, and share a fleet topic of their own.
pub struct Deployment {
    pub cluster: Cluster,
    pub topic: String,
    pub replicas: Vec<Gateway>,
    pub peer_ports: Vec<u16>,
    pub lease: &'static str,
    /// The address at which a replica tells the others to reach it, where that is not its own.
    pub advertised: BTreeMap<usize, u16>,
}

impl Deployment {
    /// `settings` are the topic's, in which `TOPIC` stands for its name.
    pub async fn start(cluster: Cluster, partitions: i32, count: usize, settings: &str) -> Self {
        Self::new(cluster, partitions, count)
            .await
            .started(settings)
            .await
    }

    /// Not started yet.
    pub async fn new(cluster: Cluster, partitions: i32, count: usize) -> Self {
        Self {
            topic: cluster.topic(partitions).await,
            replicas: (0..count)
                .map(|_| Gateway::new(Some(&cluster.listener(0)), ""))
                .collect(),
            peer_ports: (0..count).map(|_| free_port()).collect(),
            lease: "5s",
            advertised: BTreeMap::new(),
            cluster,
        }
    }

    pub async fn started(self, settings: &str) -> Self {
        let mut deployment = self;
        deployment.edit(settings);
        for replica in &mut deployment.replicas {
            replica.start().await;
        }
        deployment.settled().await;
        deployment
    }

    /// A file for one topic that opts out of the fleet, with the fingerprint that `check` asks for.
    pub fn without_fleet(topic: &str, settings: &str) -> String {
        let file = |more: &str| format!("fleet: none\ntopics: {{{topic}: {{{settings}{more}}}}}");
        let unpinned = format!("kafka: {{brokers: [127.0.0.1:1]}}\n{}", file(""));
        let refusal = keyway("check --offline --config k.yaml", &[("k.yaml", &unpinned)]).err;
        let (_, rest) = refusal.split_once("pin `").unwrap();
        file(&format!(", {}", rest.split('`').next().unwrap()))
    }

    pub fn fleet_topic(&self) -> String {
        format!("{}.fleet", self.topic)
    }

    pub fn edit_one(&self, replica: usize, settings: &str) {
        let topic = &self.topic;
        let port = self.peer_ports[replica];
        let advertised = self.advertised.get(&replica).unwrap_or(&port);
        self.replicas[replica].configure(&format!(
            "shutdown_delay: 0s\nfleet: {{topic: {}, lease: {}}}\n\
             peers: {{listen: 127.0.0.1:{port}, advertise: 127.0.0.1:{advertised}, secret: sixteen-characters}}\n\
             topics: {{{topic}: {{{}}}}}",
            self.fleet_topic(),
            self.lease,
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
            let mut looks = 0;
            eventually("the move has settled", async || {
                let status = self.status(replica).await;
                looks += 1;
                if looks % 200 == 0 {
                    println!("the move still waits: {}", status["reason"]);
                }
                status["state"] == "settled"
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

    /// Sends until the answer is final, as a caller would, and gives the event's result.
    pub async fn deliver(&self, replica: usize, key: &str, event: Value) -> Value {
        let mut result = Value::Null;
        eventually("the event gets a final answer", async || {
            let reply = self.replicas[replica].post(&self.events(key), &event).await;
            result = reply.json["results"][0].clone();
            reply.status != 503
        })
        .await;
        result
    }

    pub async fn recreate(&self, partitions: i32) {
        self.cluster.delete(&self.topic).await;
        self.cluster
            .create(NewTopic::new(
                &self.topic,
                partitions,
                TopicReplication::Fixed(3),
            ))
            .await;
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
        Self::of_kind(cluster, topic, group, "Java", "classic")
    }

    /// `kind` is `Java`, `Streams` or `Flink`.
    pub fn of_kind(
        cluster: &Cluster,
        topic: &str,
        group: &str,
        kind: &str,
        protocol: &str,
    ) -> Self {
        let jars = succeed(&mut cluster.script(&format!("jars {}", kind.to_lowercase())));
        let output = tempfile::NamedTempFile::new().unwrap();
        let process = Command::new("java")
            .args([
                "-XX:TieredStopAtLevel=1",
                "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
                "-cp",
            ])
            .arg(format!("{}/*", jars.trim()))
            .arg(root().join(format!("tests/keyway/moves/{kind}Group.java")))
            .args([&cluster.brokers, topic, group, protocol])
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
                let parts: Vec<_> = line.split('/').collect();
                let (key, number) = (parts[1], parts[2]);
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
