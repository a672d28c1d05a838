//! Encrypts and authenticates what replicas send each other, under their shared secret.

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    constant_time::verify_slices_are_equal,
    hmac,
};
use bytes::Bytes;

#[derive(Clone, Copy)]
pub enum Direction {
    Request = 0,
    Reply = 1,
}

impl Direction {
    fn nonce(self) -> Nonce {
        Nonce::assume_unique_for_key([self as u8; 12])
    }
}

/// The keys of one request. They are derived from a random ticket, so no key and nonce are ever used twice.
pub struct Exchange {
    secret: hmac::Key,
    topic_and_ticket: String,
}

impl Exchange {
    pub fn new(secret: &hmac::Key, topic: &str, ticket: &str) -> Self {
        Self {
            secret: secret.clone(),
            topic_and_ticket: format!("{topic} {ticket}"),
        }
    }

    /// The purposes are part of the format: another word gives another key, which other releases would not share.
    fn derive(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(
            &self.secret,
            format!("{purpose} {}", self.topic_and_ticket).as_bytes(),
        )
    }

    fn key(&self) -> LessSafeKey {
        let key = UnboundKey::new(&AES_256_GCM, self.derive("seal").as_ref());
        LessSafeKey::new(key.expect("SHA-256 gives a key of the right length"))
    }

    /// Shows that the sender knows the secret, before any memory is spent on its body.
    pub fn pass(&self) -> String {
        const_hex::encode(self.derive("pass"))
    }

    pub fn is_pass(&self, given: &[u8]) -> bool {
        verify_slices_are_equal(given, self.pass().as_bytes()).is_ok()
    }

    pub fn rejection_proof(&self) -> String {
        const_hex::encode(self.derive("reject"))
    }

    pub fn is_rejection_proof(&self, given: &[u8]) -> bool {
        verify_slices_are_equal(given, self.rejection_proof().as_bytes()).is_ok()
    }

    pub fn seal(&self, direction: Direction, mut message: Vec<u8>) -> Vec<u8> {
        let sealed =
            self.key()
                .seal_in_place_append_tag(direction.nonce(), Aad::empty(), &mut message);
        sealed.expect("a message is far below AES-GCM's limit");
        message
    }

    pub fn open(&self, direction: Direction, message: Bytes) -> Option<Vec<u8>> {
        let mut message = Vec::from(message);
        let length = self
            .key()
            .open_in_place(direction.nonce(), Aad::empty(), &mut message)
            .ok()?
            .len();
        message.truncate(length);
        Some(message)
    }
}

pub fn random_ticket() -> String {
    let mut ticket = [0; 16];
    aws_lc_rs::rand::fill(&mut ticket).expect("the system gives random bytes");
    const_hex::encode(ticket)
}
