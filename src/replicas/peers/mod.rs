//! Forwarding between replicas. Messages are sealed with the shared secret, so the port needs no certificate.
//!
//! A replica only ever submits what it receives to its own producer, so nothing can loop.

mod receive;
pub mod seal;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    io,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;

pub use self::receive::{Forwarded, PeerRequest};
use self::{
    seal::{Direction, Exchange, random_ticket},
    wire::Deadline,
};
use crate::{
    config::Config,
    crypto::HmacKey,
    fetch,
    model::{Attempt, ErrorCode, Events, Outcome},
};

/// Carries a request's ticket and pass.
const PEER_HEADER: &str = "keyway-peer";
/// Shows that a rejection comes from a replica, which has then written nothing of the request.
pub const PROOF_HEADER: &str = "keyway-peer-proof";
/// How long after its deadline a forwarded request can still be taken for one in time.
pub const CLOCK_SKEW: Duration = Duration::from_millis(wire::CLOCK_SKEW_MS as u64);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Each request ends at its caller's deadline instead.
const NO_TIMEOUT: Duration = Duration::from_secs(86_400);

pub struct Peers {
    /// Where others reach this replica; empty without `peers`.
    address: String,
    replica_name: String,
    /// `None` without `peers`.
    channel: Option<Channel>,
}

struct Channel {
    secret: HmacKey,
    client: reqwest::Client,
}

impl Peers {
    pub fn new(config: &Config) -> Self {
        let Some(peers) = &config.peers else {
            let host = std::env::var("HOSTNAME")
                .or_else(|_| std::fs::read_to_string("/etc/hostname"))
                .unwrap_or_default();
            return Self {
                address: String::new(),
                replica_name: format!("{}:{}", host.trim(), config.listen.port()),
                channel: None,
            };
        };
        let address = peers.advertise.clone().unwrap_or(peers.listen.to_string());
        let client = fetch::client_for("http:", NO_TIMEOUT)
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(config.idle_timeout.0 / 2)
            .build()
            .expect("a client without TLS or a proxy can be built");
        let secret = HmacKey::sha256(peers.secret.expose().as_bytes());
        Self {
            replica_name: address.clone(),
            address,
            channel: Some(Channel { secret, client }),
        }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Names this replica to Kafka, and stays the same when it restarts.
    pub fn replica_name(&self) -> &str {
        &self.replica_name
    }

    pub fn can_reach(&self, address: &str) -> bool {
        self.channel.is_some() && !address.is_empty() && address != self.address
    }

    /// One attempt for each of `indexes`, which must be grouped by partition.
    pub async fn forward(
        &self,
        address: &str,
        topic: &str,
        events: &Events,
        indexes: &[u32],
        deadline: Instant,
    ) -> Vec<Attempt> {
        let all = |attempt| vec![attempt; indexes.len()];
        let Some(channel) = &self.channel else {
            return all(Attempt::NotTaken);
        };
        let ticket = random_ticket();
        let exchange = Exchange::new(&channel.secret, topic, &ticket);
        let message = wire::encode_events(events, indexes, Deadline::at(deadline));
        let request = http::Request::post(format!("http://{address}/v1/forward/{topic}"))
            .header(PEER_HEADER, format!("{ticket} {}", exchange.pass()))
            .body(exchange.seal(Direction::Request, &message).into());
        let Ok(request) = request else {
            return all(Attempt::NotTaken);
        };
        let lost = Attempt::Finished(Outcome::Unknown(ErrorCode::DeliveryInterrupted));
        match channel.send(request).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                all(Attempt::NotTaken)
            }
            Err(_) => all(lost),
            Ok(response) if response.status().is_client_error() => {
                all(interpret_rejection(&response, &exchange, address))
            }
            Ok(response) => open_reply(&channel.secret, topic, &ticket, response.into_body())
                .filter(|attempts| attempts.len() == indexes.len())
                .unwrap_or_else(|| all(lost)),
        }
    }
}

impl Channel {
    /// `ConnectionRefused` stands for every failure before anything was sent.
    async fn send(&self, request: http::Request<Bytes>) -> io::Result<http::Response<Bytes>> {
        #[cfg(test)]
        if let Some(sent) =
            crate::system::simulated::host().map(|host| host.send_to_peer(request.clone()))
        {
            return sent.await;
        }
        let request = request
            .try_into()
            .or(Err(io::ErrorKind::ConnectionRefused))?;
        let response = match self.client.execute(request).await {
            Err(error) if error.is_connect() => return Err(io::ErrorKind::ConnectionRefused.into()),
            response => http::Response::from(response.map_err(io::Error::other)?),
        };
        let (head, body) = response.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?;
        Ok(http::Response::from_parts(head, body.to_bytes()))
    }
}

/// Without its proof, a rejection may come from something in between that has passed the request on as well.
fn interpret_rejection(
    response: &http::Response<Bytes>,
    exchange: &Exchange,
    address: &str,
) -> Attempt {
    let status = response.status();
    let is_proven = response
        .headers()
        .get(PROOF_HEADER)
        .is_some_and(|proof| exchange.is_rejection_proof(proof.as_bytes()));
    if status == StatusCode::UNAUTHORIZED && !is_proven {
        tracing::warn!(address, "a replica refuses this one's peers.secret");
    }
    match (status, is_proven) {
        (StatusCode::TOO_MANY_REQUESTS, true) => {
            Attempt::Finished(Outcome::NotWritten(ErrorCode::Overloaded))
        }
        (StatusCode::TOO_MANY_REQUESTS, false) => {
            Attempt::Finished(Outcome::Unknown(ErrorCode::Overloaded))
        }
        (_, true) => Attempt::NotTaken,
        (_, false) => Attempt::Finished(Outcome::Unknown(ErrorCode::NoOwner)),
    }
}

/// A reply starts with a ticket of its own. A replayed request would otherwise get a second reply under one nonce.
fn open_reply(secret: &HmacKey, topic: &str, ticket: &str, reply: Bytes) -> Option<Vec<Attempt>> {
    let reply_ticket = str::from_utf8(reply.get(..ticket.len())?).ok()?;
    let exchange = Exchange::new(secret, topic, &format!("{ticket}{reply_ticket}"));
    wire::decode_attempts(&exchange.open(Direction::Reply, &reply[ticket.len()..])?)
}
