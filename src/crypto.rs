//! Hashes, HMACs, keys, random bytes and comparison of secrets, from the OpenSSL that also does all TLS.

use openssl::{
    error::ErrorStack,
    hash::MessageDigest,
    pkey::{PKey, Private},
    sha::Sha256,
    sign::Signer,
};

#[derive(Clone)]
pub struct HmacKey {
    hash: MessageDigest,
    secret: PKey<Private>,
}

impl HmacKey {
    /// The secret must not be empty.
    pub fn new(hash: MessageDigest, secret: &[u8]) -> Self {
        let secret = PKey::hmac(secret).expect("OpenSSL takes any secret that is not empty");
        Self { hash, secret }
    }

    pub fn sha256(secret: &[u8]) -> Self {
        Self::new(MessageDigest::sha256(), secret)
    }

    /// The HMAC of the parts, one behind the other.
    pub fn sign(&self, parts: &[&[u8]]) -> Vec<u8> {
        let sign = || -> Result<_, ErrorStack> {
            let mut signer = Signer::new(self.hash, &self.secret)?;
            for part in parts {
                signer.update(part)?;
            }
            signer.sign_to_vec()
        };
        sign().expect("OpenSSL has HMAC")
    }
}

/// OpenSSL's function of that name looks the algorithm up on every call, which takes longer than hashing a key.
pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hasher = Sha256::new();
    hasher.update(bytes);
    hasher.finish()
}

/// Takes the same time wherever they differ, so that a caller cannot guess a secret byte by byte.
pub fn are_equal(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && openssl::memcmp::eq(one, other)
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    openssl::rand::rand_bytes(&mut bytes).expect("the system gives random bytes");
    bytes
}

/// Refuses an encrypted key, for whose password OpenSSL would otherwise ask at the terminal.
pub fn private_key(pem: &[u8]) -> Result<PKey<Private>, ErrorStack> {
    PKey::private_key_from_pem_passphrase(pem, b"")
}
