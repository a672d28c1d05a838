//! What the user's librdkafka properties mean for the gateway's own connections.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::anyhow;
use kafka_protocol::protocol::StrBytes;
use rdkafka::{ClientConfig, config::NativeClientConfig};
use tokio::net::{TcpSocket, TcpStream, lookup_host};

use super::{Stream, sasl::Login, tls::Tls};
use crate::{
    config::Compression,
    kafka::{Address, ClientSettings, Health, client::without_values},
};

/// Read through librdkafka, so that aliases, spellings and defaults are its own.
pub struct Properties(NativeClientConfig);

impl Properties {
    pub fn new(settings: &ClientConfig) -> anyhow::Result<Self> {
        Ok(Self(
            settings.create_native_config().map_err(without_values)?,
        ))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).ok().filter(|value| !value.is_empty())
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.text(name).is_some_and(|given| given == value)
    }

    fn positive(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok().filter(|&number| number > 0)
    }

    fn time(&self, name: &str) -> Duration {
        Duration::from_millis(self.positive(name).unwrap_or(0).into())
    }

    fn backoff(&self, of: &str) -> Backoff {
        Backoff {
            first: self.time(&format!("{of}.backoff.ms")),
            max: self.time(&format!("{of}.backoff.max.ms")),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Backoff {
    pub first: Duration,
    pub max: Duration,
}

impl Backoff {
    /// Doubles with each failure, and is spread a little so that replicas do not come back together.
    pub fn after(self, failures: u32) -> Duration {
        let doubled = self
            .first
            .saturating_mul(1 << failures.saturating_sub(1).min(16));
        doubled.min(self.max).mul_f32(0.8 + 0.4 * fastrand::f32())
    }
}

pub struct Connector {
    /// Stands for the settings that this was made from.
    pub source: u64,
    pub health: Arc<Health>,
    pub compression: (Compression, Option<u32>),
    /// The longest that a broker may wait for its followers.
    pub request_timeout: Duration,
    pub retry: Backoff,
    pub reconnect: Backoff,
    pub(super) client_id: StrBytes,
    pub(super) setup_timeout: Duration,
    pub(super) socket_timeout: Duration,
    pub(super) max_idle: Duration,
    pub(super) login: Option<Arc<Login>>,
    tls: Option<Tls>,
    /// `Some(true)` allows only IPv4, and `Some(false)` only IPv6.
    wants_ipv4: Option<bool>,
    no_delay: bool,
    keep_alive: bool,
    send_buffer: Option<u32>,
    receive_buffer: Option<u32>,
}

impl Connector {
    pub(in crate::kafka) fn new(connection: &ClientSettings) -> anyhow::Result<Arc<Self>> {
        let given = Properties::new(&connection.settings())?;
        let protocol = given.text("security.protocol").unwrap_or_default();
        let login = protocol
            .starts_with("sasl")
            .then(|| Login::new(&given, connection.tokens.clone()))
            .transpose()?;
        Ok(Arc::new(Self {
            source: connection.identity,
            health: connection.health.clone(),
            compression: (connection.compression, given.positive("compression.level")),
            request_timeout: given.time("request.timeout.ms"),
            retry: given.backoff("retry"),
            reconnect: given.backoff("reconnect"),
            client_id: given.text("client.id").unwrap_or_default().into(),
            setup_timeout: given.time("socket.connection.setup.timeout.ms"),
            socket_timeout: given.time("socket.timeout.ms"),
            max_idle: Some(given.time("connections.max.idle.ms"))
                .filter(|max| !max.is_zero())
                .unwrap_or(Duration::MAX),
            login: login.map(Arc::new),
            tls: protocol
                .ends_with("ssl")
                .then(|| Tls::new(&given))
                .transpose()?,
            wants_ipv4: given
                .text("broker.address.family")
                .filter(|family| family != "any")
                .map(|only| only == "v4"),
            no_delay: given.is("socket.nagle.disable", "true"),
            keep_alive: given.is("socket.keepalive.enable", "true"),
            send_buffer: given.positive("socket.send.buffer.bytes"),
            receive_buffer: given.positive("socket.receive.buffer.bytes"),
        }))
    }

    pub(super) async fn dial(&self, broker: &Address) -> anyhow::Result<Box<dyn Stream>> {
        let found = lookup_host((&*broker.host, broker.port)).await?;
        let found: Vec<_> = found
            .filter(|ip| self.wants_ipv4.is_none_or(|wanted| wanted == ip.is_ipv4()))
            .collect();
        let mut connected = Err(anyhow!("its name has no address of broker.address.family"));
        for &address in &found {
            // An address that stays silent must leave the others some time.
            connected = super::within(
                self.setup_timeout / found.len() as u32,
                self.connect(address),
            )
            .await;
            if connected.is_ok() {
                break;
            }
        }
        Ok(match &self.tls {
            Some(tls) => Box::new(tls.secure(connected?, &broker.host).await?),
            None => Box::new(connected?),
        })
    }

    async fn connect(&self, address: SocketAddr) -> anyhow::Result<TcpStream> {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_nodelay(self.no_delay)?;
        socket.set_keepalive(self.keep_alive)?;
        self.send_buffer
            .map(|bytes| socket.set_send_buffer_size(bytes))
            .transpose()?;
        self.receive_buffer
            .map(|bytes| socket.set_recv_buffer_size(bytes))
            .transpose()?;
        Ok(socket.connect(address).await?)
    }
}
