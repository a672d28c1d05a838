//! An idempotent producer that sends all of a broker's waves in one request.
//!
//! It keeps the connections and the producer id. What to send, and when to try again, is its caller's matter.

mod batch;
mod cluster_identity;
mod coordinator;
mod sequence;
mod shipment;
#[cfg(test)]
mod tests;
mod transaction;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use hashbrown::HashMap;
use kafka_protocol::{ResponseError, messages::InitProducerIdRequest};

use self::cluster_identity::ClusterIdentity;
pub use self::{
    batch::Record,
    sequence::{BaseSequence, ProducerIdAndEpoch, Report, Sequence, Verdict},
    shipment::Shipment,
    transaction::{Note, Transactions},
};
use super::{
    Address, ClientSettings,
    connection::{BrokerConnection, Connector, check},
};

const ID_RETRIES: u32 = 6;

/// The connections to one broker.
#[derive(Default)]
struct Pool {
    idle: Vec<BrokerConnection>,
    in_use: usize,
    is_opening: bool,
    failures: u32,
    /// Set after a failure to connect, and while the broker throttles.
    not_before: Option<Instant>,
}

enum Finished {
    Opening(
        anyhow::Result<(
            BrokerConnection,
            Option<ProducerIdAndEpoch>,
            ClusterIdentity,
        )>,
    ),
    Flight(u64, BrokerConnection, shipment::Answer),
}

pub enum Landing {
    Connected,
    /// The producer id was dropped, since the broker may belong to another cluster.
    OtherCluster,
    Unreachable,
    /// The flight's number, and a verdict for each of its waves.
    Answered(u64, Vec<(usize, Verdict)>),
}

pub struct Producer {
    /// What a sequence starts with. A new connection asks for one while there is none.
    pub identity: Option<ProducerIdAndEpoch>,
    connector: Arc<Connector>,
    max_links: usize,
    pools: HashMap<Address, Pool>,
    under_way: FuturesUnordered<BoxFuture<'static, (Address, Finished)>>,
    flights: u64,
    /// Where the producer id comes from.
    cluster: Option<ClusterIdentity>,
}

impl Producer {
    pub fn new(connection: &ClientSettings, max_links: usize) -> anyhow::Result<Self> {
        let (pools, under_way) = Default::default();
        Ok(Self {
            identity: None,
            connector: connection.connector()?,
            max_links,
            pools,
            under_way,
            flights: 0,
            cluster: None,
        })
    }

    /// Goes on with these settings, and says whether they are new. Flights that are under way still land.
    pub fn follow(&mut self, connection: &ClientSettings) -> bool {
        let Some(connector) = connection
            .connector()
            .ok()
            .filter(|connector| !Arc::ptr_eq(connector, &self.connector))
        else {
            return false;
        };
        (self.connector, self.identity) = (connector, None);
        self.pools
            .values_mut()
            .for_each(|pool| (pool.idle, pool.not_before) = (Vec::new(), None));
        true
    }

    /// Stands for the settings in use.
    pub fn source(&self) -> u64 {
        self.connector.source
    }

    pub fn pause_after(&self, attempts: u32) -> Duration {
        self.connector.retry.after(attempts)
    }

    /// Sends what `load` gives, if the broker has a connection to spare; if it could have one, opens it.
    /// Retries leave the last connection to new waves. Returns the flight's number.
    pub fn send(
        &mut self,
        broker: &Address,
        topic: &str,
        is_retry: bool,
        now: Instant,
        load: impl FnOnce(u64, ProducerIdAndEpoch) -> Shipment,
    ) -> Option<u64> {
        let pool = self.pools.entry_ref(broker).or_default();
        let limit = (self.max_links - usize::from(is_retry)).max(1);
        if pool.in_use >= limit || pool.not_before.is_some_and(|not_before| now < not_before) {
            return None;
        }
        let usable = std::iter::from_fn(|| pool.idle.pop())
            .find_map(|mut link| link.is_usable(now).then_some(link));
        let (Some(mut link), Some(identity)) = (usable, self.identity) else {
            if !std::mem::replace(&mut pool.is_opening, true) {
                let (connector, broker, needs_identity) = (
                    self.connector.clone(),
                    broker.clone(),
                    self.identity.is_none(),
                );
                let known = self.cluster.as_ref().filter(|_| !needs_identity);
                let topic = known.map_or(topic, |cluster| &cluster.topic).to_owned();
                self.under_way.push(Box::pin(async move {
                    let opened = async {
                        let (mut link, identity) = open(connector, &broker, needs_identity).await?;
                        let cluster = ClusterIdentity::read(&mut link, topic).await?;
                        Ok((link, identity, cluster))
                    };
                    let opened = opened.await;
                    (broker, Finished::Opening(opened))
                }));
            }
            return None;
        };
        self.flights += 1;
        let (number, broker, shipment) =
            (self.flights, broker.clone(), load(self.flights, identity));
        if shipment.is_empty() {
            pool.idle.push(link);
            return None;
        }
        pool.in_use += 1;
        self.under_way.push(Box::pin(async move {
            let answer = shipment.send(&mut link, None).await;
            (broker, Finished::Flight(number, link, answer))
        }));
        Some(number)
    }

    /// Drives what is under way until some of it ends. Dropping this loses nothing.
    pub async fn landing(&mut self) -> Landing {
        let Some((broker, finished)) = self.under_way.next().await else {
            return std::future::pending().await;
        };
        let (pool, now) = (self.pools.entry_ref(&broker).or_default(), Instant::now());
        let (link, landing) = match finished {
            Finished::Opening(Ok((link, identity, cluster))) => {
                (pool.is_opening, pool.failures) = (false, 0);
                if !Arc::ptr_eq(&link.connector, &self.connector) {
                    return Landing::Connected;
                }
                if self.identity.is_none() {
                    (self.identity, self.cluster) = (identity, Some(cluster));
                } else if !self
                    .cluster
                    .as_ref()
                    .is_some_and(|known| known.is_same_cluster(&cluster))
                {
                    // A connection that asked about another topic at the start is only dropped.
                    if self
                        .cluster
                        .as_ref()
                        .is_some_and(|known| known.topic != cluster.topic)
                    {
                        return Landing::Connected;
                    }
                    self.identity = None;
                    self.pools.values_mut().for_each(|pool| pool.idle.clear());
                    return Landing::OtherCluster;
                }
                (link, Landing::Connected)
            }
            Finished::Opening(Err(error)) => {
                (pool.is_opening, pool.failures) = (false, pool.failures.saturating_add(1));
                pool.not_before = Some(now + self.connector.reconnect.after(pool.failures));
                self.connector
                    .health
                    .note(format!("cannot write to {broker}: {error:#}"), false);
                return Landing::Unreachable;
            }
            Finished::Flight(number, link, (verdicts, throttle)) => {
                pool.in_use -= 1;
                pool.not_before = pool
                    .not_before
                    .max((!throttle.is_zero()).then(|| now + throttle));
                (link, Landing::Answered(number, verdicts))
            }
        };
        let pool = self.pools.entry_ref(&broker).or_default();
        pool.idle
            .extend(Arc::ptr_eq(&link.connector, &self.connector).then_some(link));
        landing
    }

    /// Connects to a broker and gets a producer id, as the first wave would. Blocks, and writes nothing.
    pub fn probe(connection: &ClientSettings, broker: &Address) -> anyhow::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime
            .block_on(open(connection.connector()?, broker, true))
            .map(drop)
    }

    /// Closes the connections that are spent, and forgets the brokers that have none.
    pub fn tidy(&mut self, now: Instant) {
        self.pools.retain(|_, pool| {
            pool.idle.retain_mut(|link| link.is_usable(now));
            pool.is_opening
                || pool.in_use + pool.idle.len() > 0
                || pool.not_before.is_some_and(|time| now < time)
        });
    }
}

async fn open(
    connector: Arc<Connector>,
    broker: &Address,
    needs_identity: bool,
) -> anyhow::Result<(BrokerConnection, Option<ProducerIdAndEpoch>)> {
    let (source, mut link) = (
        connector.source,
        BrokerConnection::open(connector, broker).await?,
    );
    if !needs_identity {
        return Ok((link, None));
    }
    let request = InitProducerIdRequest::default()
        .with_transactional_id(None)
        .with_transaction_timeout_ms(-1);
    let mut answer = link.ask(&request).await?;
    // A broker that has never given an id must fetch some first.
    for attempt in 1..=ID_RETRIES {
        if answer.error_code != ResponseError::CoordinatorLoadInProgress.code() {
            break;
        }
        tokio::time::sleep(link.connector.retry.after(attempt)).await;
        answer = link.ask(&request).await?;
    }
    check(answer.error_code).context("it gives no producer id")?;
    Ok((
        link,
        Some(ProducerIdAndEpoch {
            source,
            id: answer.producer_id.0,
            epoch: answer.producer_epoch,
        }),
    ))
}
