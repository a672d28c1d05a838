//! Checks the signatures of JWTs with OpenSSL, so that `jsonwebtoken` needs no second library for that.

use anyhow::{Context, bail, ensure};
use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind,
    crypto::{CryptoProvider, JwtVerifier, KeyUtils},
    errors::ErrorKind,
    signature,
};
use openssl::{
    bn::{BigNum, BigNumContext},
    ec::{EcGroup, EcKey, EcPoint},
    ecdsa::EcdsaSig,
    error::ErrorStack,
    hash::{MessageDigest, hash},
    nid::Nid,
    pkey::{Id, PKey},
    rsa::{Padding, Rsa},
    sign::{RsaPssSaltlen, Verifier},
};

/// RFC 7518 allows no smaller key.
const MIN_RSA_BITS: i32 = 2048;

static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::UnsupportedAlgorithm.into()),
    verifier_factory: |&algorithm, key| {
        let key = key.clone();
        Ok(Box::new(PublicKey { algorithm, key }))
    },
    key_utils: KeyUtils::new_unimplemented(),
};

/// Every call after the first does nothing.
pub fn use_openssl() {
    PROVIDER.install_default().ok();
}

struct PublicKey {
    algorithm: Algorithm,
    key: DecodingKey,
}

impl JwtVerifier for PublicKey {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}

impl signature::Verifier<Vec<u8>> for PublicKey {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), signature::Error> {
        let verdict = self.has_signed(message, signature);
        // A bad signature can leave an error in the thread's queue, which would fail the next TLS read on that thread.
        drop(ErrorStack::get());
        match verdict {
            Ok(true) => Ok(()),
            Ok(false) | Err(_) => Err(signature::Error::new()),
        }
    }
}

impl PublicKey {
    fn has_signed(&self, message: &[u8], signature: &[u8]) -> anyhow::Result<bool> {
        use Algorithm::*;
        use AlgorithmFamily as Family;
        // The token names the algorithm, so it must not be able to have a key read as one of another kind.
        match (self.algorithm, self.key.family()) {
            (RS256 | RS384 | RS512, Family::Rsa) => self.rsa(Padding::PKCS1, message, signature),
            (PS256 | PS384 | PS512, Family::Rsa) => {
                self.rsa(Padding::PKCS1_PSS, message, signature)
            }
            (ES256, Family::Ec) => self.ecdsa(Nid::X9_62_PRIME256V1, message, signature),
            (ES384, Family::Ec) => self.ecdsa(Nid::SECP384R1, message, signature),
            (EdDSA, Family::Ed) => self.ed25519(message, signature),
            _ => Ok(false),
        }
    }

    fn hash(&self) -> MessageDigest {
        use Algorithm::*;
        match self.algorithm {
            RS512 | PS512 => MessageDigest::sha512(),
            RS384 | PS384 | ES384 => MessageDigest::sha384(),
            _ => MessageDigest::sha256(),
        }
    }

    fn rsa(&self, padding: Padding, message: &[u8], signature: &[u8]) -> anyhow::Result<bool> {
        let DecodingKeyKind::RsaModulusExponent { n, e } = self.key.kind() else {
            bail!("a key set gives a modulus and an exponent")
        };
        let modulus = BigNum::from_slice(n)?;
        let exponent = BigNum::from_slice(e)?;
        // With the exponent 1, anyone could sign.
        ensure!(modulus.num_bits() >= MIN_RSA_BITS && exponent.num_bits() > 1);
        let key = PKey::from_rsa(Rsa::from_public_components(modulus, exponent)?)?;
        let mut verifier = Verifier::new(self.hash(), &key)?;
        verifier.set_rsa_padding(padding)?;
        if padding == Padding::PKCS1_PSS {
            verifier.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
        }
        Ok(verifier.verify_oneshot(signature, message)?)
    }

    fn ecdsa(&self, curve: Nid, message: &[u8], signature: &[u8]) -> anyhow::Result<bool> {
        let group = EcGroup::from_curve_name(curve)?;
        let mut scratch = BigNumContext::new()?;
        let point = EcPoint::from_bytes(&group, self.key.try_get_as_bytes()?, &mut scratch)?;
        let key = EcKey::from_public_key(&group, &point)?;
        // A JWT has the two numbers side by side, each as long as the curve's.
        let length = group.degree() as usize / 8;
        let halves = signature.split_at_checked(length);
        let (r, s) = halves
            .filter(|(_, s)| s.len() == length)
            .context("the signature has another length")?;
        let signature =
            EcdsaSig::from_private_components(BigNum::from_slice(r)?, BigNum::from_slice(s)?)?;
        Ok(signature.verify(&hash(self.hash(), message)?, &key)?)
    }

    fn ed25519(&self, message: &[u8], signature: &[u8]) -> anyhow::Result<bool> {
        let key = PKey::public_key_from_raw_bytes(self.key.try_get_as_bytes()?, Id::ED25519)?;
        Ok(Verifier::new_without_digest(&key)?.verify_oneshot(signature, message)?)
    }
}

#[cfg(test)]
mod tests {
    use openssl::ec::PointConversionForm;
    use signature::Verifier;

    use super::*;

    #[test]
    fn a_signature_of_zeros_is_refused_and_leaves_no_error_behind() -> anyhow::Result<()> {
        let group = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
        let mut scratch = BigNumContext::new()?;
        let point = EcKey::generate(&group)?.public_key().to_bytes(
            &group,
            PointConversionForm::UNCOMPRESSED,
            &mut scratch,
        )?;
        let key = PublicKey {
            algorithm: Algorithm::ES256,
            key: DecodingKey::from_ec_der(&point),
        };
        assert!(key.verify(b"message", &vec![0; 64]).is_err());
        assert!(ErrorStack::get().errors().is_empty());
        Ok(())
    }
}
