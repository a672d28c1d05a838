//! The receiving side of a forwarded request.

use std::time::Instant;

use bytes::Bytes;
use http::HeaderMap;

use super::{
    PEER_HEADER, Peers,
    seal::{Direction, Exchange, random_ticket},
    wire,
};
use crate::{
    crypto::HmacKey,
    model::{Attempt, Events},
};

/// A request whose sender has shown, before its body is read, that it knows the secret.
pub struct PeerRequest<'a> {
    secret: &'a HmacKey,
    topic: &'a str,
    ticket: &'a str,
    exchange: Exchange,
}

pub struct Forwarded {
    pub events: Events,
    pub deadline: Instant,
}

impl<'a> PeerRequest<'a> {
    pub fn authenticate(peers: &'a Peers, topic: &'a str, headers: &'a HeaderMap) -> Option<Self> {
        let secret = &peers.channel.as_ref()?.secret;
        let (ticket, pass) = headers.get(PEER_HEADER)?.to_str().ok()?.split_once(' ')?;
        let exchange = Exchange::new(secret, topic, ticket);
        exchange.is_pass(pass.as_bytes()).then_some(Self {
            secret,
            topic,
            ticket,
            exchange,
        })
    }

    pub fn open(&self, body: Bytes) -> Option<Forwarded> {
        let message = self.exchange.open(Direction::Request, &body)?;
        let (events, deadline) = wire::decode_events(message.into()).ok()?;
        Some(Forwarded {
            events,
            deadline: deadline.to_instant(),
        })
    }

    pub fn reply(&self, attempts: &[Attempt]) -> Vec<u8> {
        let reply_ticket = random_ticket();
        let exchange = Exchange::new(
            self.secret,
            self.topic,
            &format!("{}{reply_ticket}", self.ticket),
        );
        [
            reply_ticket.into_bytes(),
            exchange.seal(Direction::Reply, &wire::encode_attempts(attempts)),
        ]
        .concat()
    }

    /// Goes with a rejection, and only if nothing of the request was queued.
    pub fn rejection_proof(&self) -> String {
        self.exchange.rejection_proof()
    }
}
