//! What the user's librdkafka properties mean for the gateway's own connections.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use kafka_protocol::protocol::StrBytes;
use tokio::net::{TcpSocket, TcpStream, lookup_host};

use super::{Stream, sasl::Login, tls::Tls};
use crate::{
    config::Compression,
    kafka::{Address, ClientSettings, KafkaError, error::within, librdkafka::Properties},
};

#[derive(Clone, Copy)]
pub struct Backoff {
    pub first: Duration,
    pub max: Duration,
}

impl Backoff {
    fn read(properties: &Properties, of: &str) -> Self {
        Self {
            first: properties.millis(&format!("{of}.backoff.ms")),
            max: properties.millis(&format!("{of}.backoff.max.ms")),
        }
    }

    /// Doubles with each failure, and is spread a little so that replicas do not come back together.
    pub fn after(self, failures: u32) -> Duration {
        let doubled = self
            .first
            .saturating_mul(1 << failures.saturating_sub(1).min(16));
        doubled.min(self.max).mul_f32(0.8 + 0.4 * fastrand::f32())
    }
}

/// Opens connections by one set of settings. Making it parses certificates and keys, so it is shared.
pub struct Connector {
    pub settings_hash: u64,
    pub bootstrap: Vec<Address>,
    pub compression: Compression,
    pub compression_level: Option<u32>,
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
    family: AddressFamily,
    no_delay: bool,
    keep_alive: bool,
    send_buffer: Option<u32>,
    receive_buffer: Option<u32>,
}

#[derive(Clone, Copy)]
enum AddressFamily {
    Any,
    V4,
    V6,
}

impl Connector {
    pub fn new(settings: &ClientSettings) -> Result<Self, KafkaError> {
        let properties = Properties::new(&settings.for_librdkafka())?;
        let protocol = properties.text("security.protocol").unwrap_or_default();
        let mut login = None;
        if protocol.starts_with("sasl") {
            login = Some(Arc::new(Login::new(&properties, settings.tokens())?));
        }
        let mut tls = None;
        if protocol.ends_with("ssl") {
            tls = Some(Tls::new(&properties)?);
        }
        let max_idle = properties.millis("connections.max.idle.ms");
        Ok(Self {
            settings_hash: settings.hash(),
            bootstrap: settings.bootstrap().to_vec(),
            compression: settings.compression(),
            compression_level: properties.positive("compression.level"),
            request_timeout: properties.millis("request.timeout.ms"),
            retry: Backoff::read(&properties, "retry"),
            reconnect: Backoff::read(&properties, "reconnect"),
            client_id: properties.text("client.id").unwrap_or_default().into(),
            setup_timeout: properties.millis("socket.connection.setup.timeout.ms"),
            socket_timeout: properties.millis("socket.timeout.ms"),
            max_idle: if max_idle.is_zero() {
                Duration::MAX
            } else {
                max_idle
            },
            login,
            tls,
            family: match properties.text("broker.address.family").as_deref() {
                Some("v4") => AddressFamily::V4,
                Some("v6") => AddressFamily::V6,
                _ => AddressFamily::Any,
            },
            no_delay: properties.is("socket.nagle.disable", "true"),
            keep_alive: properties.is("socket.keepalive.enable", "true"),
            send_buffer: properties.positive("socket.send.buffer.bytes"),
            receive_buffer: properties.positive("socket.receive.buffer.bytes"),
        })
    }

    pub(super) async fn connect(&self, broker: &Address) -> Result<Box<dyn Stream>, KafkaError> {
        #[cfg(test)]
        if let Some(host) = crate::system::simulated::host() {
            return Ok(Box::new(host.connect_to_broker(broker.port)?));
        }
        let stream = self.connect_to_host(broker).await?;
        Ok(match &self.tls {
            Some(tls) => Box::new(tls.secure(stream, &broker.host).await?),
            None => Box::new(stream),
        })
    }

    /// With TLS 1.3, a broker refuses a client's certificate only when the first response is read.
    pub(super) fn explain_first_failure(&self, error: KafkaError) -> KafkaError {
        if self.tls.is_some() && error.to_string().contains("alert") {
            return KafkaError::Tls(format!(
                "the broker refused TLS; check the client certificate: {error}"
            ));
        }
        error
    }

    async fn connect_to_host(&self, broker: &Address) -> Result<TcpStream, KafkaError> {
        let mut addresses: Vec<_> = lookup_host((&*broker.host, broker.port)).await?.collect();
        addresses.retain(|address| match self.family {
            AddressFamily::Any => true,
            AddressFamily::V4 => address.is_ipv4(),
            AddressFamily::V6 => address.is_ipv6(),
        });
        let mut last_error =
            io::Error::other("its name has no address of broker.address.family").into();
        for &address in &addresses {
            // An address that stays silent must leave the others some time.
            match within(
                self.setup_timeout / addresses.len() as u32,
                self.connect_socket(address),
            )
            .await
            {
                Ok(stream) => return Ok(stream),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    async fn connect_socket(&self, address: SocketAddr) -> Result<TcpStream, KafkaError> {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()?
        } else {
            TcpSocket::new_v6()?
        };
        socket.set_nodelay(self.no_delay)?;
        socket.set_keepalive(self.keep_alive)?;
        if let Some(bytes) = self.send_buffer {
            socket.set_send_buffer_size(bytes)?;
        }
        if let Some(bytes) = self.receive_buffer {
            socket.set_recv_buffer_size(bytes)?;
        }
        Ok(socket.connect(address).await?)
    }
}
