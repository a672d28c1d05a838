//! Moves on topics with `exactly_once` or `order_by`.

use std::{sync::Arc, time::Duration};

use futures_util::future::{join_all, select};
use rdkafka::Message;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::Mutex,
};

use super::{Deployment, pinned, two_keys_on};
use crate::support::{cluster::Cluster, eventually, free_port, gateway::Reply, pause};

const ONCE: &str = "delivery: exactly_once, id: '{/n}', moves: {groups: []}";

fn once(routing: &str) -> String {
    format!("{routing}, {ONCE}")
}

fn partitions_and_values(deployment: &Deployment) -> Vec<(i32, String)> {
    let records = deployment.cluster.read(&deployment.topic);
    let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap()).into_owned();
    records
        .iter()
        .map(|record| (record.partition(), text(record.payload())))
        .collect()
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_moved_id_is_forgotten_with_the_topic() {
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, &once(&pinned(0))).await;
    deployment.deliver(0, "a", json!({"n": 1})).await;
    deployment.reload(&once(&pinned(1))).await;
    deployment.settled().await;
    deployment.recreate(2).await;
    let result = deployment.deliver(0, "a", json!({"n": 1})).await;
    assert_eq!(
        (&result["status"], result.get("duplicate")),
        (&json!("written"), None)
    );
    assert_eq!(
        partitions_and_values(&deployment),
        [(1, r#"{"n":1}"#.into())]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_second_key_that_leaves_a_quiet_partition_takes_its_ids_along() {
    let deployment =
        Deployment::start(Cluster::shared().await, 3, 1, &once(&two_keys_on(0, 0))).await;
    for key in ["x", "y"] {
        deployment.deliver(0, key, json!({"n": 1})).await;
    }
    // The fence is probed with a marker, which would make the partition's end differ between the moves.
    pause(2.0).await;
    for routing in [two_keys_on(1, 0), two_keys_on(1, 2)] {
        deployment.reload(&once(&routing)).await;
        deployment.settled().await;
    }
    assert_eq!(
        deployment.deliver(0, "y", json!({"n": 1})).await["duplicate"],
        true
    );
    assert_eq!(deployment.cluster.values(&deployment.topic).len(), 2);
}

/// Stands before a replica's peer port. While `held` is `Some`, it takes requests in and breaks their connections.
struct PeerProxy {
    target: u16,
    held: Mutex<Option<Vec<Vec<u8>>>>,
}

impl PeerProxy {
    async fn start(port: u16, target: u16) -> Arc<Self> {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let proxy = Arc::new(Self {
            target,
            held: Mutex::new(Some(Vec::new())),
        });
        let serving = proxy.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(stream));
            }
        });
        proxy
    }

    async fn serve(self: Arc<Self>, mut stream: TcpStream) {
        if let Some(held) = &mut *self.held.lock().await {
            pause(0.2).await;
            let mut request = Vec::with_capacity(1 << 16);
            stream.read_buf(&mut request).await.unwrap();
            return held.push(request);
        }
        let mut target = TcpStream::connect(("127.0.0.1", self.target))
            .await
            .unwrap();
        copy_bidirectional(&mut stream, &mut target).await.ok();
    }

    /// Ends the holding, and gives the requests that it has held.
    async fn open(&self) -> Vec<Vec<u8>> {
        self.held.lock().await.take().unwrap()
    }

    async fn deliver_late(&self, request: &[u8]) {
        let mut target = TcpStream::connect(("127.0.0.1", self.target))
            .await
            .unwrap();
        target.write_all(request).await.unwrap();
        let mut status = [0; 12];
        target.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
}

/// The replica that owns partition 0 of two, once each has one.
async fn owner_of_partition_0(deployment: &Deployment) -> usize {
    let mut owner = None;
    eventually("each replica owns one partition", async || {
        let last_assignments = deployment.replicas.iter().map(|replica| {
            let log = replica.log();
            log.lines()
                .rfind(|line| line.contains("owns partitions"))
                .unwrap_or_default()
                .to_owned()
        });
        let last: Vec<_> = last_assignments.collect();
        owner = last.iter().position(|line| line.contains("[0]"));
        owner.is_some() && last.iter().any(|line| line.contains("[1]"))
    })
    .await;
    owner.unwrap()
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn a_forward_that_arrives_after_its_key_has_moved_is_not_written() {
    let mut deployment = Deployment::new(Cluster::shared().await, 2, 2).await;
    let mut proxies = Vec::new();
    for replica in 0..2 {
        let port = free_port();
        deployment.advertised.insert(replica, port);
        proxies.push(PeerProxy::start(port, deployment.peer_ports[replica]).await);
    }
    let timed = |partition| {
        format!(
            "{}, order_by: {{field: /n, wait: 10ms, unknown_key: accept, late: write}}, moves: {{groups: []}}",
            pinned(partition)
        )
    };
    let deployment = deployment.started(&timed(0)).await;
    let owner = owner_of_partition_0(&deployment).await;
    deployment.deliver(owner, "a", json!({"n": 0})).await;

    let reply = deployment.replicas[1 - owner]
        .post(&deployment.events("a"), json!({"n": 1}))
        .await;
    assert_eq!(reply.each("status"), json!(["unknown"]));
    let late = proxies[owner].open().await;
    proxies[1 - owner].open().await;
    deployment.reload(&timed(1)).await;
    deployment.settled().await;
    deployment.deliver(0, "a", json!({"n": 1})).await;
    proxies[owner].deliver_late(&late[0]).await;
    assert_eq!(
        partitions_and_values(&deployment),
        [(0, r#"{"n":0}"#.into()), (1, r#"{"n":1}"#.into())]
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_owner_that_is_frozen_past_its_lease_writes_nothing_to_the_old_partition() {
    let mut deployment = Deployment::new(Cluster::shared().await, 2, 2).await;
    deployment.lease = "1s";
    // The wait keeps the event with the owner until that is frozen.
    let timed = |partition| {
        format!(
            "{}, order_by: {{field: /n, wait: 1500ms, unknown_key: accept}}",
            once(&pinned(partition))
        )
    };
    let deployment = deployment.started(&timed(0)).await;
    let owner = owner_of_partition_0(&deployment).await;
    let frozen = &deployment.replicas[owner];
    deployment.deliver(owner, "a", json!({"n": 0})).await;
    deployment.deliver(1 - owner, "b", json!({"n": 0})).await;

    let before = deployment.status(owner).await["from"].take();
    let first = tokio::spawn(Reply::of(
        frozen.request(&deployment.events("a"), r#"{"n":1}"#),
    ));
    deployment.edit_one(1 - owner, &timed(1));
    deployment.replicas[1 - owner].signal("HUP");
    pause(0.2).await;
    frozen.signal("STOP");
    deployment.edit_one(owner, &timed(1));
    // It thaws as soon as the other has moved the key without it, and before it would stop by itself as an owner.
    for _ in 0..50 {
        pause(0.05).await;
        let status = deployment.status(1 - owner).await;
        if status["state"] == "settled" && status["from"] != before {
            break;
        }
    }
    frozen.signal("CONT");
    first.await.unwrap();
    deployment.settled().await;
    deployment.deliver(1 - owner, "a", json!({"n": 1})).await;
    let mut written = partitions_and_values(&deployment);
    written.retain(|(_, value)| value == r#"{"n":1}"#);
    assert_eq!(written.len(), 1, "{written:?}");
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn an_earlier_event_that_comes_during_a_move_is_not_late() {
    let timed = |partition| {
        format!(
            "{}, order_by: {{field: /n, wait: 3s, unknown_key: accept}}, moves: {{groups: []}}",
            pinned(partition)
        )
    };
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, &timed(0)).await;
    deployment.deliver(0, "a", json!({"n": 10})).await;
    let earlier = async {
        pause(0.2).await;
        deployment.reload(&timed(1)).await;
        pause(1.0).await;
        deployment.deliver(0, "a", json!({"n": 30})).await
    };
    let (later, earlier) = tokio::join!(deployment.deliver(0, "a", json!({"n": 40})), earlier);
    assert_eq!([&earlier["status"], &later["status"]], ["written"; 2]);
    let values = deployment.cluster.values(&deployment.topic);
    assert_eq!(values, [10, 30, 40].map(|n| json!({"n": n}).to_string()));
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn events_of_a_key_that_stays_do_not_keep_a_move_from_settling() {
    let timed = |x| {
        format!(
            "{}, order_by: {{field: /n, wait: 3s, unknown_key: accept}}, moves: {{groups: []}}",
            two_keys_on(x, 0)
        )
    };
    let deployment = Deployment::start(Cluster::shared().await, 2, 1, &timed(0)).await;
    deployment.deliver(0, "y", json!({"n": 0})).await;
    let traffic = join_all((1..400).map(async |n| {
        tokio::time::sleep(Duration::from_millis(100 * n)).await;
        deployment.deliver(0, "y", json!({"n": n})).await
    }));
    let moved = async {
        pause(0.5).await;
        deployment.reload(&timed(1)).await;
        deployment.settled().await;
    };
    let first = select(Box::pin(moved), Box::pin(traffic)).await;
    assert!(
        matches!(first, futures_util::future::Either::Left(_)),
        "the move outlasted the traffic"
    );
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn windows_that_do_not_fit_are_not_kept_and_are_read_again_once_they_do() {
    let settings = |memory| {
        format!("partitions: 1, delivery: exactly_once, id: '{{/n}}', window_memory: {memory}")
    };
    let mut deployment = Deployment::start(Cluster::shared().await, 1, 1, &settings("1MiB")).await;
    deployment.deliver(0, "a", json!({"n": 0})).await;
    let events: Vec<_> = (1..5000).map(|n| json!({"n": n})).collect();
    deployment.replicas[0]
        .post(&deployment.events("a"), json!(events))
        .await
        .ok();
    deployment.replicas[0].stop("TERM").await;
    deployment.edit(&settings("64KiB"));
    deployment.replicas[0].start().await;

    // It cannot tell that this is a repeat, and must not write it.
    assert_eq!(
        deployment.deliver(0, "a", json!({"n": 7})).await["code"],
        "window_full"
    );
    deployment.reload(&settings("1MiB")).await;
    eventually("the id is known again", async || {
        deployment.deliver(0, "a", json!({"n": 7})).await["duplicate"] == true
    })
    .await;
    assert_eq!(deployment.cluster.values(&deployment.topic).len(), 5000);
}
