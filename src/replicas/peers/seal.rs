//! Encrypts and authenticates what replicas send each other, under their shared secret.

use openssl::symm::{Cipher, decrypt_aead, encrypt_aead};

use crate::crypto::{self, HmacKey};

const TAG_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub enum Direction {
    Request = 0,
    Reply = 1,
}

impl Direction {
    fn nonce(self) -> [u8; 12] {
        [self as u8; 12]
    }
}

/// The keys of one request. They are derived from a random ticket, so no key and nonce are ever used twice.
pub struct Exchange {
    secret: HmacKey,
    topic_and_ticket: String,
}

impl Exchange {
    pub fn new(secret: &HmacKey, topic: &str, ticket: &str) -> Self {
        Self {
            secret: secret.clone(),
            topic_and_ticket: format!("{topic} {ticket}"),
        }
    }

    /// The purposes are part of the format: another word gives another key, which other releases would not share.
    fn derive(&self, purpose: &str) -> Vec<u8> {
        self.secret
            .sign(&[purpose.as_bytes(), b" ", self.topic_and_ticket.as_bytes()])
    }

    /// Shows that the sender knows the secret, before any memory is spent on its body.
    pub fn pass(&self) -> String {
        const_hex::encode(self.derive("pass"))
    }

    pub fn is_pass(&self, given: &[u8]) -> bool {
        crypto::are_equal(given, self.pass().as_bytes())
    }

    pub fn rejection_proof(&self) -> String {
        const_hex::encode(self.derive("reject"))
    }

    pub fn is_rejection_proof(&self, given: &[u8]) -> bool {
        crypto::are_equal(given, self.rejection_proof().as_bytes())
    }

    pub fn seal(&self, direction: Direction, message: &[u8]) -> Vec<u8> {
        let key = self.derive("seal");
        let nonce = direction.nonce();
        let mut tag = [0; TAG_BYTES];
        let mut sealed = encrypt_aead(
            Cipher::aes_256_gcm(),
            &key,
            Some(&nonce),
            &[],
            message,
            &mut tag,
        )
        .expect("a message is far below AES-GCM's limit");
        // Or the vector would double in size for the tag.
        sealed.reserve_exact(TAG_BYTES);
        sealed.extend(tag);
        sealed
    }

    pub fn open(&self, direction: Direction, sealed: &[u8]) -> Option<Vec<u8>> {
        let key = self.derive("seal");
        let nonce = direction.nonce();
        let (message, tag) = sealed.split_last_chunk::<TAG_BYTES>()?;
        decrypt_aead(Cipher::aes_256_gcm(), &key, Some(&nonce), &[], message, tag).ok()
    }
}

pub fn random_ticket() -> String {
    const_hex::encode(crypto::random_bytes::<16>())
}
