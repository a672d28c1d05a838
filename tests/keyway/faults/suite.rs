//! Two replicas under every fault, judged by `keyway verify`.

use rdkafka::admin::{NewTopic, TopicReplication};
use serde_json::json;

use crate::support::{
    cluster::Cluster,
    eventually,
    gateway::Gateway,
    pause,
    proxy::Proxy,
    succeed,
    verify::{Verify, urls, writes_flow},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Length {
    Short,
    Long,
}

struct Suite {
    cluster: Cluster,
    topic: String,
    length: Length,
    rng: fastrand::Rng,
}

/// Returns how many events were sent. `SEED` picks other brokers, keys and proxy faults.
pub async fn run(length: Length) -> u64 {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let cluster = Cluster::alone().await;
    let mut suite = Suite {
        topic: cluster.topic(12).await,
        cluster,
        length,
        rng: fastrand::Rng::with_seed(seed),
    };
    let sent =
        suite.real_faults().await + suite.proxy_faults().await + suite.topic_made_again().await;
    suite.cluster.delete(&suite.topic).await;
    sent
}

impl Suite {
    async fn replicas(&self, listener: u16) -> [Gateway; 2] {
        let settings = format!(
            "request_timeout: 3s\nabandon_after: 6s\nshutdown_delay: 200ms\ntopics: {{{}: {{partitions: 12}}}}",
            self.topic
        );
        let [first, second] =
            [(); 2].map(|()| Gateway::new(Some(&self.cluster.listener(listener)), &settings));
        [first.started().await, second.started().await]
    }

    fn options(&mut self, more: &str) -> String {
        format!(
            "--deadline 10s --hang-up 2 --seed {} {more}",
            self.rng.u32(..)
        )
    }

    fn by_length(&self, short: f64, long: f64) -> f64 {
        if self.length == Length::Long {
            long
        } else {
            short
        }
    }

    async fn real_faults(&mut self) -> u64 {
        let mut gateways = self.replicas(0).await;
        let options = self.options("--large-bytes 20000");
        let verify = Verify::until_stopped(&self.cluster, &gateways, &self.topic, &options).await;
        let cluster = &self.cluster;
        let topic = &self.topic;
        let calm = self.by_length(0.0, 5.0);
        let recover = async |gateways: &[Gateway]| {
            cluster.heal().await;
            writes_flow(gateways).await;
            pause(calm).await;
        };
        // Two frozen brokers stay so past `abandon_after`.
        for (fault, count, seconds) in [
            ("kill", 1, 4.0),
            ("term", 1, 1.0),
            ("pause", 1, 5.0),
            ("pause", 2, 8.0),
        ] {
            let first = self.rng.usize(..3);
            for broker in first..first + count {
                cluster.fault(&format!("{fault} {}", broker % 3 + 1));
            }
            pause(seconds).await;
            recover(&gateways).await;
        }
        self.move_leaders();
        recover(&gateways).await;
        cluster.set(topic, "max.message.bytes", "10000").await;
        let refused = async |gateway: &Gateway| {
            gateway
                .metric("keyway_rejected_requests_total{code=\"event_too_large\"")
                .await
                > 0.0
        };
        eventually("the lower limit is known", async || {
            refused(&gateways[0]).await && refused(&gateways[1]).await
        })
        .await;
        recover(&gateways).await;
        cluster.set(topic, "max.message.bytes", "1048588").await;
        cluster.grow(topic, 16).await;
        recover(&gateways).await;
        for (replica, signal, code) in [(0, "TERM", Some(0)), (1, "KILL", None)] {
            assert_eq!(gateways[replica].stop(signal).await, code);
            gateways[replica].start().await;
            recover(&gateways).await;
        }
        let report = verify.stop().await.passed("real faults");
        assert!(
            report.count("unknown") > 0 && report.count("not_written") > 0,
            "the faults did not bite"
        );
        for gateway in gateways {
            gateway.finish().await;
        }
        report.count("sent")
    }

    /// Gives every partition another preferred leader, and elects it.
    fn move_leaders(&self) {
        let order = |partition: usize| json!({"topic": self.topic, "partition": partition, "replicas": ([0, 1, 2].map(|place| (partition / 4 + place) % 3 + 1))});
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            json!({"version": 1, "partitions": (0..12).map(order).collect::<Vec<_>>()}).to_string(),
        )
        .unwrap();
        succeed(&mut self.cluster.tool(
            "reassign.ReassignPartitionsCommand",
            &format!(
                "--execute --reassignment-json-file {}",
                file.path().display()
            ),
        ));
        let elected = succeed(&mut self.cluster.tool(
            "LeaderElectionCommand",
            "--election-type preferred --all-topic-partitions",
        ));
        crate::support::assert_contains(&elected, "Successfully completed leader election");
    }

    async fn proxy_faults(&mut self) -> u64 {
        let proxy = Proxy::start(&self.cluster, self.rng.u64(..));
        let gateways = self.replicas(20).await;
        let options = self.options("--senders 32");
        let verify = Verify::until_stopped(&self.cluster, &gateways, &self.topic, &options).await;
        for (spoiled, refused) in [(100, 0), (20, 2), (100, 10), (0, 0)] {
            {
                let mut plan = proxy.plan.lock();
                (plan.spoiled, plan.refused) = (spoiled, refused);
            }
            pause(if spoiled == 0 {
                0.0
            } else {
                self.by_length(6.0, 25.0)
            })
            .await;
            writes_flow(&gateways).await;
        }
        let report = verify.stop().await.passed("proxy faults");
        let faults = proxy.plan.lock().faults;
        let replaced = gateways[0]
            .metric("keyway_producer_replacements_total")
            .await
            + gateways[1]
                .metric("keyway_producer_replacements_total")
                .await;
        println!("proxy faults: {faults} batches spoiled, {replaced} new epochs");
        assert!(faults > 20 && replaced > 0.0, "the faults did not bite");
        report.count("sent")
    }

    /// The deleted topic takes its records with it, so only what is written afterwards can be judged.
    async fn topic_made_again(&mut self) -> u64 {
        let gateways = self.replicas(0).await;
        let options = self.options("");
        let doomed = Verify::until_stopped(&self.cluster, &gateways, &self.topic, &options).await;
        self.cluster.delete(&self.topic).await;
        let post = async |gateway: &Gateway| {
            gateway
                .post(&format!("{}/events?key=k", self.topic), "x")
                .await
        };
        eventually("the loss is named", async || {
            post(&gateways[0]).await.text.contains("does not exist")
        })
        .await;
        self.cluster
            .create(NewTopic::new(&self.topic, 12, TopicReplication::Fixed(3)))
            .await;
        writes_flow(&gateways).await;
        drop(doomed);
        let options = format!("{options} --events {}", self.by_length(20_000.0, 200_000.0));
        Verify::start(&self.cluster, &urls(&gateways), &self.topic, &options)
            .report()
            .await
            .passed("topic made again")
            .count("sent")
    }
}
