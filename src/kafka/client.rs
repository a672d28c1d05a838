//! A pool of connections for every request but Produce. All topics and groups share it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use futures_util::{StreamExt, stream::FuturesUnordered};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{
    Address, BrokerConnection, ClientSettings, KafkaError,
    connection::{Api, Connector, RequestOptions},
    health::Health,
};
use crate::system;

/// More are kept until the next `close_spent`, or a burst of requests would connect and log in again and again.
const MAX_IDLE_PER_BROKER: usize = 16;
/// A broker that has not answered in this time may be frozen, so the next one is asked as well.
const ASK_NEXT_AFTER: Duration = Duration::from_millis(500);

pub struct Client {
    connector: ArcSwap<Connector>,
    health: Health,
    /// Whom to ask when any broker will do, the preferred one first.
    brokers: Mutex<VecDeque<Address>>,
    idle: Mutex<HashMap<Address, Vec<BrokerConnection>>>,
}

impl Client {
    pub fn new(settings: &ClientSettings) -> Result<Arc<Self>, KafkaError> {
        let connector = Connector::new(settings)?;
        let mut brokers = connector.bootstrap.clone();
        fastrand::shuffle(&mut brokers);
        Ok(Arc::new(Self {
            connector: ArcSwap::from_pointee(connector),
            health: Health::default(),
            brokers: Mutex::new(brokers.into()),
            idle: Mutex::default(),
        }))
    }

    pub fn connector(&self) -> Arc<Connector> {
        self.connector.load_full()
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Goes on with the settings of `other`. Connections that are in use finish their request first.
    pub(super) fn adopt_settings(&self, other: &Client) {
        self.connector.store(other.connector());
        *self.brokers.lock() = other.brokers.lock().clone();
        self.idle.lock().clear();
    }

    /// The bootstrap brokers stay on the list, since a cluster may come back with other addresses.
    pub(super) fn learn_brokers(&self, live: &[Address]) {
        let connector = self.connector();
        let mut brokers = self.brokers.lock();
        brokers.retain(|known| live.contains(known) || connector.bootstrap.contains(known));
        for broker in live {
            if !brokers.contains(broker) {
                brokers.push_back(broker.clone());
            }
        }
    }

    pub(super) fn prefer_another_broker(&self) {
        self.brokers.lock().rotate_left(1);
    }

    /// Closes the idle connections that are spent, or that only a burst of requests has needed.
    pub(super) fn close_spent(&self) {
        let connector = self.connector();
        self.idle.lock().retain(|_, connections| {
            connections.retain_mut(|connection| connection.is_usable(&connector, system::now()));
            connections.truncate(MAX_IDLE_PER_BROKER);
            !connections.is_empty()
        });
    }

    pub(super) async fn send<R: Api>(
        &self,
        broker: &Address,
        request: &R,
    ) -> Result<R::Response, KafkaError> {
        self.send_with(broker, request, &RequestOptions::default())
            .await
    }

    pub(super) async fn send_with<R: Api>(
        &self,
        broker: &Address,
        request: &R,
        options: &RequestOptions,
    ) -> Result<R::Response, KafkaError> {
        self.with_connection(broker, async |connection| {
            connection.send_with(request, options).await
        })
        .await
    }

    pub(super) async fn send_to_any<R: Api>(&self, request: &R) -> Result<R::Response, KafkaError> {
        self.ask_any(|broker| async move { self.send(&broker, request).await })
            .await
    }

    /// The first good answer to a question that any broker can answer.
    pub(super) async fn ask_any<T, F>(&self, ask: impl Fn(Address) -> F) -> Result<T, KafkaError>
    where
        F: Future<Output = Result<T, KafkaError>>,
    {
        let mut unasked = self.brokers.lock().clone();
        let mut asked = FuturesUnordered::new();
        let mut best_error: Option<KafkaError> = None;
        loop {
            if let Some(broker) = unasked.pop_front() {
                let answer = ask(broker.clone());
                asked.push(async move { (broker, answer.await) });
            }
            match tokio::time::timeout(ASK_NEXT_AFTER, asked.next()).await {
                Ok(Some((broker, Ok(answer)))) => {
                    self.prefer(&broker);
                    return Ok(answer);
                }
                Ok(Some((_, Err(error))))
                    if !best_error.as_ref().is_some_and(KafkaError::names_a_cause) =>
                {
                    best_error = Some(error)
                }
                Ok(None) => return Err(best_error.unwrap_or(KafkaError::NoLeader)),
                Ok(Some(_)) | Err(_) => {}
            }
        }
    }

    fn prefer(&self, broker: &Address) {
        let mut brokers = self.brokers.lock();
        if let Some(place) = brokers.iter().position(|known| known == broker) {
            brokers.rotate_left(place);
        }
    }

    pub(super) async fn with_connection<T>(
        &self,
        broker: &Address,
        work: impl AsyncFnOnce(&mut BrokerConnection) -> Result<T, KafkaError>,
    ) -> Result<T, KafkaError> {
        let mut connection = self.check_out(broker).await?;
        let result = work(&mut connection).await;
        self.check_in(broker, connection);
        result
    }

    pub(super) async fn check_out(&self, broker: &Address) -> Result<BrokerConnection, KafkaError> {
        let connector = self.connector();
        if let Some(idle) = self.idle.lock().get_mut(broker) {
            while let Some(mut connection) = idle.pop() {
                if connection.is_usable(&connector, system::now()) {
                    return Ok(connection);
                }
            }
        }
        let opened = BrokerConnection::open(connector, broker).await;
        opened.inspect_err(|error| {
            self.health
                .report(format_args!("cannot connect to {broker}"), error)
        })
    }

    pub(super) fn check_in(&self, broker: &Address, mut connection: BrokerConnection) {
        if connection.is_usable(&self.connector.load(), system::now()) {
            self.idle
                .lock()
                .entry_ref(broker)
                .or_default()
                .push(connection);
        }
    }
}
