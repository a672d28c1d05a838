//! The connections that carry Produce requests, and the check that they all lead to one cluster.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use hashbrown::HashMap;

use super::core::ProduceId;
use crate::{
    kafka::{
        Address, BrokerConnection, Client, ClusterIdentity, KafkaError, PartitionResponse, Produce,
        ProduceResult, ProducerIdAndEpoch, init_producer_id,
    },
    system, tasks,
};

const CLOSE_SPENT_EVERY: Duration = Duration::from_secs(1);

pub enum Completed {
    Response {
        id: ProduceId,
        result: ProduceResult,
    },
    Connected {
        broker: Address,
        round_trip: Duration,
        producer: Option<ProducerIdAndEpoch>,
    },
    ConnectFailed {
        broker: Address,
    },
    /// The connection was dropped, and so must every producer id be.
    ClusterChanged {
        broker: Address,
    },
}

struct Opened {
    connection: BrokerConnection,
    round_trip: Duration,
    identity: Option<ClusterIdentity>,
    producer: Option<ProducerIdAndEpoch>,
}

enum Work {
    Opened(Result<Opened, KafkaError>),
    Produced {
        id: ProduceId,
        connection: Option<BrokerConnection>,
        result: ProduceResult,
    },
}

struct Finished {
    broker: Address,
    /// The value of `Connections::clusters_seen` when the work began.
    cluster: u64,
    work: Work,
}

pub struct Connections {
    client: Arc<Client>,
    idle: HashMap<Address, Vec<BrokerConnection>>,
    running: FuturesUnordered<BoxFuture<'static, Finished>>,
    /// The topic that every new connection is asked about, and what the first one said.
    witness_topic: Option<Arc<str>>,
    identity: Option<ClusterIdentity>,
    clusters_seen: u64,
    settings_hash: u64,
    closed_spent_at: Instant,
}

impl Connections {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            settings_hash: client.connector().settings_hash,
            client,
            idle: HashMap::new(),
            running: FuturesUnordered::new(),
            witness_topic: None,
            identity: None,
            clusters_seen: 0,
            closed_spent_at: system::now(),
        }
    }

    pub fn connect(&mut self, broker: Address, needs_producer_id: bool, topic: Arc<str>) {
        self.idle.remove(&broker);
        let witness_topic = self.witness_topic.get_or_insert(topic).clone();
        let connector = self.client.connector();
        let address = broker.clone();
        let open = async move {
            let mut connection = BrokerConnection::open(connector, &address).await?;
            let identity = ClusterIdentity::read(&mut connection, &witness_topic).await?;
            let mut producer = None;
            if needs_producer_id {
                producer = Some(init_producer_id(&mut connection).await?);
            }
            let round_trip = connection.measure_round_trip().await?;
            Ok(Opened {
                connection,
                round_trip,
                identity,
                producer,
            })
        };
        self.start(broker, open.map(Work::Opened));
    }

    pub fn produce(&mut self, id: ProduceId, broker: Address, produce: Produce) {
        let Some(mut connection) = self.take_usable(&broker) else {
            let result = ProduceResult::all(PartitionResponse::NotSent, &produce);
            return self.start(broker, async move {
                Work::Produced {
                    id,
                    connection: None,
                    result,
                }
            });
        };
        let client = self.client.clone();

        let send = async move {
            let result = produce.send(&mut connection, client.health()).await;
            Work::Produced {
                id,
                connection: Some(connection),
                result,
            }
        };
        // Encoding, checksums, compression and TLS run on a task of their own, so that all cores share that work.
        self.start(broker, tasks::run_supervised("produce", send));
    }

    fn start(&mut self, broker: Address, work: impl Future<Output = Work> + Send + 'static) {
        let cluster = self.clusters_seen;
        self.running.push(
            work.map(move |work| Finished {
                broker,
                cluster,
                work,
            })
            .boxed(),
        );
    }

    fn take_usable(&mut self, broker: &Address) -> Option<BrokerConnection> {
        let connector = self.client.connector();
        let idle = self.idle.get_mut(broker)?;
        while let Some(mut connection) = idle.pop() {
            if connection.is_usable(&connector, system::now()) {
                return Some(connection);
            }
        }
        None
    }

    /// Drives the work that is under way until some of it ends. Dropping this future loses nothing.
    pub async fn next_completed(&mut self) -> Completed {
        let Some(Finished {
            broker,
            cluster,
            work,
        }) = self.running.next().await
        else {
            return std::future::pending().await;
        };
        let is_current = cluster == self.clusters_seen;
        match work {
            Work::Produced {
                id,
                connection,
                result,
            } => {
                self.idle
                    .entry(broker)
                    .or_default()
                    .extend(connection.filter(|_| is_current));
                Completed::Response { id, result }
            }
            Work::Opened(Ok(opened)) if is_current => self.on_opened(broker, opened),
            Work::Opened(Ok(_)) => Completed::ConnectFailed { broker },
            Work::Opened(Err(error)) => {
                self.client
                    .health()
                    .report(format_args!("cannot write to {broker}"), &error);
                Completed::ConnectFailed { broker }
            }
        }
    }

    fn on_opened(&mut self, broker: Address, opened: Opened) -> Completed {
        if opened.identity.is_some() && self.identity.is_none() {
            self.identity = opened.identity;
        } else if opened.identity.is_none() || opened.identity != self.identity {
            // The topic may only have been deleted, but a wiped cluster looks just the same.
            return match self.forget_cluster() {
                Some(_) => Completed::ClusterChanged { broker },
                None => Completed::ConnectFailed { broker },
            };
        }

        self.idle
            .entry(broker.clone())
            .or_default()
            .push(opened.connection);
        Completed::Connected {
            broker,
            round_trip: opened.round_trip,
            producer: opened.producer,
        }
    }

    /// Says whether the settings for Kafka have changed since the last call. New ones may lead to another cluster.
    pub fn follow_settings(&mut self) -> bool {
        let current = self.client.connector().settings_hash;
        let has_changed = std::mem::replace(&mut self.settings_hash, current) != current;
        if has_changed {
            self.forget_cluster();
        }
        has_changed
    }

    fn forget_cluster(&mut self) -> Option<ClusterIdentity> {
        self.clusters_seen += 1;
        self.witness_topic = None;
        self.idle.clear();
        self.identity.take()
    }

    /// Now and then, closes the idle connections that the broker has closed or that have been idle too long.
    pub fn close_spent(&mut self) {
        let now = system::now();
        if now < self.closed_spent_at + CLOSE_SPENT_EVERY {
            return;
        }
        self.closed_spent_at = now;
        let connector = self.client.connector();
        self.idle.retain(|_, connections| {
            connections.retain_mut(|connection| connection.is_usable(&connector, now));
            !connections.is_empty()
        });
    }
}
