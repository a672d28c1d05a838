//! Callers that prove who they are by signing each request's body with a shared secret.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName};
use serde::Deserialize;

use super::{
    Caller,
    webhook_scheme::{self, Claim},
};
use crate::{
    config::{self, At, ConfigErrors, Scheme},
    crypto::{self, HmacKey},
    model::{ErrorCode, RequestError},
};

pub struct Signer {
    pub caller: Arc<Caller>,
    pub keep_trying: Option<Duration>,
    scheme: Scheme,
    header: HeaderName,
    /// White space around a secret is nearly always left from copying it, but a provider may have it too.
    keys: Vec<HmacKey>,
}

impl Signer {
    pub fn build(
        hook: &config::Webhook,
        caller: Arc<Caller>,
        at: &At,
        errors: &mut ConfigErrors,
    ) -> Option<Self> {
        // The secret's form depends on the scheme, so an unreadable scheme would make it look wrong too.
        if errors.is_incomplete(&at.to("scheme")) {
            return None;
        }
        let header = errors.ok(
            &at.to("scheme"),
            webhook_scheme::signature_header(&hook.scheme),
        );
        let mut secrets = vec![hook.secret.expose().trim(), hook.secret.expose()];
        secrets.dedup();
        let keys: Result<_, _> = secrets
            .iter()
            .map(|secret| webhook_scheme::key(&hook.scheme, secret))
            .collect();
        let keys = errors.ok(&at.to("secret"), keys);
        Some(Self {
            caller,
            keep_trying: hook.retry_time(),
            scheme: hook.scheme.clone(),
            header: header?,
            keys: keys?,
        })
    }

    fn has_signed(&self, claim: &Claim, body: &[u8]) -> bool {
        self.keys.iter().any(|key| {
            let expected = key.sign(&[claim.preamble.as_bytes(), body]);
            claim
                .signatures
                .iter()
                .any(|offered| crypto::are_equal(offered, &expected))
        })
    }

    /// Slack tries a new URL with a challenge, which it wants back. That request is no event.
    pub fn challenge(&self, body: &[u8]) -> Option<String> {
        #[derive(Deserialize)]
        struct UrlCheck {
            r#type: String,
            challenge: String,
        }
        if !matches!(self.scheme, Scheme::Slack) {
            return None;
        }
        let check: UrlCheck = serde_json::from_slice(body).ok()?;
        (check.r#type == "url_verification").then_some(check.challenge)
    }
}

/// A request's signature, which only its body can confirm.
pub struct Signature<'a> {
    /// The signers that may write to the request's topic, and what the headers claim in the scheme of each.
    candidates: Vec<(&'a Signer, Claim)>,
}

/// A wrong signature and a topic that the signer may not use look alike, so neither tells of the other.
pub fn mismatch() -> RequestError {
    RequestError::new(
        ErrorCode::Unauthenticated,
        "the webhook signature is not valid for this topic",
    )
}

impl<'a> Signature<'a> {
    /// `None` if the request has no signer's signature header.
    pub(super) fn read(
        signers: &'a [Signer],
        headers: &HeaderMap,
        topic: &str,
        now: i64,
    ) -> Result<Option<Self>, RequestError> {
        let mut candidates = Vec::new();
        let mut refusal = None;
        for signer in signers {
            let value = match signer.scheme {
                Scheme::Standard => webhook_scheme::standard_header(headers, "signature"),
                _ => webhook_scheme::header(headers, signer.header.as_str()),
            };
            let Some(value) = value else {
                continue;
            };
            // The headers are judged before the topic is, or the error would tell which topics have a signer.
            match webhook_scheme::claim(&signer.scheme, value, headers, now) {
                Ok(claim) if signer.caller.may_use(topic) => candidates.push((signer, claim)),
                Ok(_) => refusal = refusal.or_else(|| Some(mismatch())),
                Err(error) => refusal = Some(error),
            }
        }
        if candidates.is_empty() {
            return refusal.map_or(Ok(None), Err);
        }
        Ok(Some(Self { candidates }))
    }

    pub fn may_keep_trying(&self) -> bool {
        self.candidates
            .iter()
            .any(|(signer, _)| signer.keep_trying.is_some())
    }

    /// `body` is as it was sent, before decompression.
    pub fn verify(&self, body: &[u8]) -> Result<&'a Signer, RequestError> {
        self.candidates
            .iter()
            .find(|(signer, claim)| signer.has_signed(claim, body))
            .map(|&(signer, _)| signer)
            .ok_or_else(mismatch)
    }
}
