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
    time::Duration,
};

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::Value;

use crate::support::keyway;
use crate::support::{
    cluster::Cluster, eventually, free_port, gateway::Gateway, pause, root, succeed,
};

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
        let mut last = Value::Null;
        eventually(&format!("the move says {reason:?}"), async || {
            let given = self.status(0).await["reason"].take();
            if given != last {
                println!("the move says {given}");
                last = given;
            }
            last.as_str().is_some_and(|given| given.contains(reason))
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

    /// In five of every forty rounds, a replica or a broker is killed or frozen, or all replicas are restarted.
    pub async fn suffer_fault(&mut self, round: usize) {
        let victim = round % 3;
        match round % 40 {
            3 => {
                self.replicas[victim].stop("KILL").await;
                self.replicas[victim].start().await;
            }
            6 => {
                self.replicas[victim].signal("STOP");
                pause(9.0).await;
                self.replicas[victim].signal("CONT");
            }
            10 => {
                for replica in &mut self.replicas {
                    replica.stop("TERM").await;
                    replica.start().await;
                }
            }
            12 | 15 => {
                let fault = if round % 40 == 12 { "kill" } else { "pause" };
                self.cluster.fault(&format!("{fault} {}", victim + 1));
                pause(5.0).await;
                self.cluster.heal().await;
            }
            _ => {}
        }
    }

    /// Where one replica writes the key now.
    pub async fn home(&self, replica: usize, key: &str) -> Value {
        self.replicas[replica].post(&self.events(key), 1).await.ok()["results"][0]["partition"]
            .take()
    }
}

#[derive(Clone)]
pub struct Processed {
    pub key: String,
    number: u64,
    /// Since the record's timestamp.
    pub delay: Duration,
}

impl Processed {
    /// From a record's value, `RUN/KEY/NUMBER/...`, which may be followed by `/MILLISECONDS`.
    pub fn parse(line: &str) -> Self {
        let parts: Vec<_> = line.split('/').collect();
        Self {
            key: parts[1].to_owned(),
            number: parts[2].parse().unwrap(),
            delay: Duration::from_millis(parts[parts.len() - 1].parse().unwrap_or(0)),
        }
    }
}

/// How many events a group has processed, each key's without a hole and in order. Replays do not count.
pub fn count_in_order(processed: &[Processed]) -> u64 {
    let mut next = BTreeMap::<&str, u64>::new();
    for Processed { key, number, .. } in processed {
        let next = next.entry(key).or_default();
        assert!(
            number <= next,
            "a group met event {number} of key {key} before event {next}"
        );
        *next += u64::from(number == next);
    }
    next.values().sum()
}

pub struct JavaGroup {
    process: Child,
    output: tempfile::NamedTempFile,
}

impl JavaGroup {
    pub fn start(cluster: &Cluster, topic: &str, group: &str) -> Self {
        Self::of_kind(cluster, topic, group, "Java", "classic")
    }

    /// Each member takes this long over a record.
    pub fn working(
        cluster: &Cluster,
        topic: &str,
        group: &str,
        work: Duration,
        members: usize,
    ) -> Self {
        Self::of_kind(
            cluster,
            topic,
            group,
            "Java",
            &format!("classic {} {members}", work.as_nanos()),
        )
    }

    /// `arguments` begin with the group's protocol. `kind` is `Java`, `Streams` or `Flink`.
    pub fn of_kind(
        cluster: &Cluster,
        topic: &str,
        group: &str,
        kind: &str,
        arguments: &str,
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
            .args([&cluster.brokers, topic, group])
            .args(arguments.split(' '))
            .stdout(File::create(&output).unwrap())
            .spawn()
            .unwrap();
        Self { process, output }
    }

    /// In the order of processing. A line that is still being written is left out.
    pub fn processed(&self) -> Vec<Processed> {
        let text = std::fs::read_to_string(&self.output).unwrap();
        text.split_inclusive('\n')
            .filter_map(|line| line.strip_suffix('\n'))
            .map(Processed::parse)
            .collect()
    }

    pub fn processed_in_order(&self) -> u64 {
        count_in_order(&self.processed())
    }

    /// How many events it has first met after a later one of their key.
    pub fn overtaken(&self) -> usize {
        let mut seen = BTreeMap::<String, BTreeSet<u64>>::new();
        let mut overtaken = 0;
        for Processed { key, number, .. } in self.processed() {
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
