//! Encrypts and authenticates what replicas send each other, under their shared secret.

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hmac,
};
use bytes::Bytes;

use crate::text;

#[derive(Clone, Copy)]
pub enum Direction {
    Request = 0,
    Reply = 1,
}

/// The key of one exchange. It is derived from a random ticket, so no nonce is ever used twice.
pub struct Seal(LessSafeKey);

impl Seal {
    /// Also gives the pass, which shows that the sender knows the secret before its body is read.
    pub fn new(secret: &hmac::Key, topic: &str, ticket: &str) -> (Self, String) {
        let derive =
            |purpose: &str| hmac::sign(secret, format!("{purpose} {topic} {ticket}").as_bytes());
        let key = UnboundKey::new(&AES_256_GCM, derive("seal").as_ref())
            .expect("SHA-256 gives a key of the right length");
        (
            Self(LessSafeKey::new(key)),
            text::hex(derive("pass").as_ref()),
        )
    }

    pub fn close(&self, direction: Direction, mut message: Vec<u8>) -> Vec<u8> {
        let sealed = self.0.seal_in_place_append_tag(
            Nonce::assume_unique_for_key([direction as u8; 12]),
            Aad::empty(),
            &mut message,
        );
        sealed.map_or(Vec::new(), |()| message)
    }

    pub fn open(&self, direction: Direction, message: Bytes) -> Option<Vec<u8>> {
        let mut message = Vec::from(message);
        let length = self
            .0
            .open_in_place(
                Nonce::assume_unique_for_key([direction as u8; 12]),
                Aad::empty(),
                &mut message,
            )
            .ok()?
            .len();
        message.truncate(length);
        Some(message)
    }
}

pub fn random_ticket() -> Option<String> {
    let mut ticket = [0; 16];
    aws_lc_rs::rand::fill(&mut ticket)
        .ok()
        .map(|()| text::hex(&ticket))
}
