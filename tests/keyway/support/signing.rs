//! What callers sign with: HMACs, and the keys of an issuer of JWTs.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use openssl::{
    bn::BigNumContext,
    ec::PointConversionForm,
    ecdsa::EcdsaSig,
    hash::MessageDigest,
    pkey::{Id, PKey, Private},
    rsa::{Padding, Rsa},
    sign::{RsaPssSaltlen, Signer},
};
use serde_json::{Value, json};

pub fn hmac_sha256(secret: &[u8], text: &str) -> Vec<u8> {
    let key = PKey::hmac(secret).unwrap();
    let mut signer = Signer::new(MessageDigest::sha256(), &key).unwrap();
    signer.sign_oneshot_to_vec(text.as_bytes()).unwrap()
}

pub struct IssuerKey(PKey<Private>);

impl IssuerKey {
    pub fn ed25519() -> Self {
        Self(PKey::generate_ed25519().unwrap())
    }

    pub fn rsa(bits: u32) -> Self {
        Self(PKey::from_rsa(Rsa::generate(bits).unwrap()).unwrap())
    }

    pub fn ec(curve: &str) -> Self {
        Self(PKey::ec_gen(curve).unwrap())
    }

    pub fn public_bytes(&self) -> Vec<u8> {
        self.0.raw_public_key().unwrap()
    }

    /// Its entry in a key set.
    pub fn jwk(&self, id: &str) -> Value {
        let text = |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes);
        if let Ok(rsa) = self.0.rsa() {
            return json!({"kty": "RSA", "kid": id, "n": text(&rsa.n().to_vec()), "e": text(&rsa.e().to_vec())});
        }
        if let Ok(ec) = self.0.ec_key() {
            let mut scratch = BigNumContext::new().unwrap();
            let point = ec
                .public_key()
                .to_bytes(ec.group(), PointConversionForm::UNCOMPRESSED, &mut scratch)
                .unwrap();
            let (x, y) = point[1..].split_at(point.len() / 2);
            return json!({"kty": "EC", "kid": id, "crv": format!("P-{}", self.0.bits()), "x": text(x), "y": text(y)});
        }
        json!({"kty": "OKP", "kid": id, "crv": "Ed25519", "x": text(&self.public_bytes())})
    }

    /// As RFC 7518 says for the algorithm.
    pub fn sign(&self, algorithm: &str, text: &str) -> Vec<u8> {
        let mut signer = match MessageDigest::from_name(&format!("SHA{}", &algorithm[2..])) {
            Some(hash) => Signer::new(hash, &self.0).unwrap(),
            None => Signer::new_without_digest(&self.0).unwrap(),
        };
        if algorithm.starts_with("PS") {
            signer.set_rsa_padding(Padding::PKCS1_PSS).unwrap();
            signer
                .set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)
                .unwrap();
        }
        let signature = signer.sign_oneshot_to_vec(text.as_bytes()).unwrap();
        if self.0.id() != Id::EC {
            return signature;
        }
        let numbers = EcdsaSig::from_der(&signature).unwrap();
        let length = self.0.bits() as i32 / 8;
        [numbers.r(), numbers.s()]
            .map(|number| number.to_vec_padded(length).unwrap())
            .concat()
    }
}
