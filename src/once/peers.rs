//! Forwarding between replicas. Messages are sealed with the shared secret, so the port needs no certificate.
//!
//! A replica only ever submits what it receives to its own owner, so nothing can loop.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aws_lc_rs::{constant_time, hmac};
use bytes::Bytes;

use super::{
    Fate, Once, Work, dispatch,
    seal::{Direction, Seal, random_ticket},
    wire,
};
use crate::{
    config::Config,
    fetch,
    ingest::Permit,
    model::{ErrorCode, Events, Outcome, RequestError, reject},
};

/// How far the replicas' clocks may differ. It also bounds how long a captured message can be replayed.
const CLOCK_SKEW_MS: i64 = 5000;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Peers {
    /// Where others reach this replica; empty without `peers`.
    pub address: String,
    /// Names this replica to Kafka, and stays the same when it restarts.
    pub identity: String,
    link: Option<(hmac::Key, reqwest::Client)>,
}

impl Peers {
    pub fn new(config: &Config) -> Self {
        let address = config
            .peers
            .as_ref()
            .map(|peers| peers.advertise.clone().unwrap_or(peers.listen.to_string()));
        let host = || {
            std::env::var("HOSTNAME")
                .or_else(|_| std::fs::read_to_string("/etc/hostname"))
                .unwrap_or_default()
        };
        let link = config.peers.as_ref().and_then(|peers| {
            let client = fetch::client_for("http:", Duration::from_secs(86_400))
                .connect_timeout(CONNECT_TIMEOUT);
            let client = client
                .pool_idle_timeout(config.idle_timeout.0 / 2)
                .build()
                .ok()?;
            Some((
                hmac::Key::new(hmac::HMAC_SHA256, peers.secret.expose().as_bytes()),
                client,
            ))
        });
        let identity = address
            .clone()
            .unwrap_or_else(|| format!("{}:{}", host().trim(), config.listen.port()));
        Self {
            address: address.unwrap_or_default(),
            identity,
            link,
        }
    }

    pub fn can_reach(&self, address: &str) -> bool {
        self.link.is_some() && !address.is_empty() && address != self.address
    }

    pub async fn forward(
        &self,
        address: &str,
        topic: &str,
        batch: &Events,
        indexes: &[u32],
        deadline: Instant,
    ) -> Vec<Fate> {
        let all = |fate: Fate| vec![fate; indexes.len()];
        let (Some((secret, client)), Some(ticket)) = (&self.link, random_ticket()) else {
            return all(None);
        };
        let left = deadline
            .saturating_duration_since(Instant::now())
            .as_millis() as i64;
        let (seal, pass) = Seal::new(secret, topic, &ticket);
        let body = seal.close(
            Direction::Request,
            wire::encode_events(
                batch,
                indexes,
                [left, jiff::Timestamp::now().as_millisecond() + left],
            ),
        );
        let request = client
            .post(format!("http://{address}/v1/forward/{topic}"))
            .header("keyway-peer", format!("{ticket} {pass}"));
        let fates = match request.body(body).send().await {
            Err(error) if error.is_connect() => return all(None),
            Ok(response) if response.status().is_client_error() => {
                if response.status() == 401 {
                    tracing::warn!(address, "a replica refuses this one's peers.secret");
                }
                return all(None);
            }
            Ok(response) => response
                .bytes()
                .await
                .ok()
                .and_then(|reply| open_reply(secret, topic, &ticket, reply)),
            Err(_) => None,
        };
        fates
            .filter(|fates| fates.len() == indexes.len())
            .unwrap_or_else(|| all(Some(Outcome::Unknown(ErrorCode::DeliveryInterrupted))))
    }
}

/// A reply has a ticket of its own, since a replayed request would otherwise get a second one under one nonce.
fn open_reply(
    secret: &hmac::Key,
    topic: &str,
    ticket: &str,
    mut reply: Bytes,
) -> Option<Vec<Fate>> {
    let own = (reply.len() >= ticket.len()).then(|| reply.split_to(ticket.len()))?;
    let (seal, _) = Seal::new(
        secret,
        topic,
        &format!("{ticket}{}", std::str::from_utf8(&own).ok()?),
    );
    wire::decode_fates(&seal.open(Direction::Reply, reply)?)
}

/// A forwarded request whose sender knows the secret, before its body is read.
pub struct Visit<'a> {
    once: &'a Once,
    secret: &'a hmac::Key,
    ticket: &'a str,
    seal: Seal,
}

impl Once {
    pub fn greet<'a>(&'a self, headers: &'a http::HeaderMap) -> Option<Visit<'a>> {
        let (secret, _) = self.shared.peers.link.as_ref()?;
        let (ticket, pass) = headers.get("keyway-peer")?.to_str().ok()?.split_once(' ')?;
        let (seal, expected) = Seal::new(secret, &self.shared.topic.name, ticket);
        constant_time::verify_slices_are_equal(pass.as_bytes(), expected.as_bytes()).ok()?;
        Some(Visit {
            once: self,
            secret,
            ticket,
            seal,
        })
    }
}

impl Visit<'_> {
    pub async fn answer(self, body: Bytes, mut permit: Permit) -> Result<Vec<u8>, RequestError> {
        let opened = self
            .seal
            .open(Direction::Request, body)
            .and_then(|body| wire::decode_events(body.into()).ok());
        let (Some((batch, [left, end])), Some(own)) = (opened, random_ticket()) else {
            reject!(Unauthenticated, "the message is not a replica's")
        };
        permit.cover_events(&batch)?;
        let left = left.min(
            end.saturating_sub(jiff::Timestamp::now().as_millisecond())
                .saturating_add(CLOCK_SKEW_MS),
        );
        let (shared, indexes) = (
            &self.once.shared,
            Vec::from_iter(0..batch.list.len() as u32),
        );
        let deadline = Instant::now() + Duration::from_millis(left.clamp(0, 86_400_000) as u64);
        let fates = dispatch::submit(
            shared,
            &Arc::new(Work {
                batch,
                _permit: permit,
            }),
            &indexes,
            deadline,
        )
        .await;
        let (seal, _) = Seal::new(
            self.secret,
            &shared.topic.name,
            &format!("{}{own}", self.ticket),
        );
        Ok([
            own.into_bytes(),
            seal.close(Direction::Reply, wire::encode_fates(&fates)),
        ]
        .concat())
    }
}
