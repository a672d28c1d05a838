//! Standard Webhooks signatures: HMAC-SHA256 over the id, the timestamp and the body.

use std::sync::Arc;

use aws_lc_rs::{constant_time, hmac};
use http::HeaderMap;

use super::Caller;
use crate::{
    model::{ErrorCode, RequestError, reject},
    text,
};

/// How far a timestamp may be from now, which bounds how long a captured request can be replayed.
const TOLERANCE_SECONDS: u64 = 300;

pub struct Secret(hmac::Key);

impl Secret {
    pub fn parse(secret: &str) -> Result<Self, &'static str> {
        let bytes = text::base64(secret.strip_prefix("whsec_").unwrap_or(secret).as_bytes())
            .filter(|bytes| bytes.len() >= 16);
        bytes
            .map(|bytes| Self(hmac::Key::new(hmac::HMAC_SHA256, &bytes)))
            .ok_or("expected at least 16 bytes in base64, after an optional `whsec_`")
    }
}

pub struct Signature<'a> {
    id: &'a str,
    timestamp: &'a str,
    signatures: &'a str,
    /// Those that may write to the request's topic.
    signers: Vec<&'a (Secret, Arc<Caller>)>,
}

/// A wrong signature and a topic that the signer may not use look alike, so neither tells of the other.
pub fn mismatch() -> RequestError {
    RequestError::new(
        ErrorCode::Unauthenticated,
        "the webhook signature is not valid for this topic",
    )
}

impl<'a> Signature<'a> {
    pub(super) fn read(
        headers: &'a HeaderMap,
        signers: Vec<&'a (Secret, Arc<Caller>)>,
        now: i64,
    ) -> Result<Self, RequestError> {
        let parts = ["webhook-id", "webhook-timestamp", "webhook-signature"]
            .map(|name| headers.get(name)?.to_str().ok());
        let [Some(id), Some(timestamp), Some(signatures)] = parts else {
            reject!(
                Unauthenticated,
                "a signed request has `webhook-id`, `webhook-timestamp` and `webhook-signature`"
            )
        };
        if !timestamp
            .parse::<i64>()
            .is_ok_and(|sent| sent.abs_diff(now) <= TOLERANCE_SECONDS)
        {
            reject!(
                Unauthenticated,
                "`webhook-timestamp` must be within {TOLERANCE_SECONDS} seconds of now"
            );
        }
        if signers.is_empty() {
            Err(mismatch())
        } else {
            Ok(Self {
                id,
                timestamp,
                signatures,
                signers,
            })
        }
    }

    /// `body` is as it was sent, before decompression.
    pub fn verify(&self, body: &[u8]) -> Result<Arc<Caller>, RequestError> {
        let offered: Vec<_> = self
            .signatures
            .split(' ')
            .filter_map(|entry| text::base64(entry.strip_prefix("v1,")?.as_bytes()))
            .collect();
        let signed = |Secret(key): &Secret| {
            let mut mac = hmac::Context::with_key(key);
            for part in [
                self.id.as_bytes(),
                b".",
                self.timestamp.as_bytes(),
                b".",
                body,
            ] {
                mac.update(part);
            }
            let expected = mac.sign();
            offered.iter().any(|offered| {
                constant_time::verify_slices_are_equal(offered, expected.as_ref()).is_ok()
            })
        };
        self.signers
            .iter()
            .find(|(secret, _)| signed(secret))
            .map(|(_, caller)| caller.clone())
            .ok_or_else(mismatch)
    }
}
