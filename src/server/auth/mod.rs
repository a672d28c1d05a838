//! Who is calling, and what they may do.

mod jwt;
mod jwt_signature;
mod rate;
mod webhook;
mod webhook_scheme;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use http::{HeaderMap, header::AUTHORIZATION};

pub use self::webhook::{Signature, mismatch as signature_mismatch};
use self::{jwt::Verifier, rate::Limiter};
use crate::{
    config::{self, At, ConfigErrors},
    crypto,
    model::{Claims, NAME_CLAIM, RequestError, reject},
    text,
};

#[derive(Debug)]
pub struct Caller {
    pub name: Arc<str>,
    pub claims: Claims,
    pub is_admin: bool,
    topics: Vec<String>,
    limiter: Option<Arc<Limiter>>,
}

impl Caller {
    pub fn may_use(&self, topic: &str) -> bool {
        self.topics
            .iter()
            .any(|pattern| crate::text::matches_pattern(pattern, topic))
    }

    pub fn spend(&self, events: usize, bytes: usize) -> Result<(), RequestError> {
        self.limiter
            .as_ref()
            .map_or(Ok(()), |limiter| limiter.spend(&self.name, events, bytes))
    }
}

pub struct Authenticator {
    /// By the SHA-256 of the token, in hex, so that comparing takes the same time whatever its length.
    tokens: Vec<(String, Arc<Caller>)>,
    jwt: Option<Verifier>,
    webhooks: Vec<webhook::Signer>,
}

impl Authenticator {
    pub fn build(config: &config::Callers, errors: &mut ConfigErrors) -> Self {
        let at = At::top("auth");
        if config.tokens.is_empty()
            && config.jwt.is_none()
            && config.webhooks.is_empty()
            && !errors.is_incomplete(&at)
        {
            errors.add(
                &at,
                "nobody could call; give `tokens`, `jwt` or `webhooks`, or say `auth: none`",
            );
        }
        let mut limiters = HashMap::<String, (Option<config::Rate>, Option<Arc<Limiter>>)>::new();
        let mut caller = |name: &String,
                          claims: &BTreeMap<String, config::Literal>,
                          topics: &[String],
                          is_admin: bool,
                          rate: Option<config::Rate>,
                          at: &At,
                          errors: &mut ConfigErrors| {
            let (first, limiter) = limiters
                .entry(name.clone())
                .or_insert_with(|| (rate, Limiter::build(rate, at, errors)));
            if *first != rate {
                errors.add(
                    &at.to("rate"),
                    format!("entries named `{name}` share one rate, so they must state the same"),
                );
            }
            if topics.is_empty() && !is_admin && !errors.is_incomplete(at) {
                errors.add(
                    &at.to("topics"),
                    "list the topics that this caller may use; `\"*\"` stands for all",
                );
            }
            if claims.contains_key(NAME_CLAIM) {
                errors.add(
                    &at.to("claims").to(NAME_CLAIM),
                    "`caller:name` is the entry's own `name`; call this claim otherwise",
                );
            }
            let claims = claims
                .iter()
                .map(|(claim, value)| (claim.clone(), value.0.clone()));
            Arc::new(Caller {
                claims: Claims::new(name, claims.collect()),
                name: name.as_str().into(),
                is_admin,
                topics: topics.to_vec(),
                limiter: limiter.clone(),
            })
        };
        let mut tokens = Vec::<(String, Arc<Caller>)>::new();
        let mut webhooks = Vec::new();
        for (index, token) in config.tokens.iter().enumerate() {
            let at = at.to("tokens").to(index);
            let caller = caller(
                &token.name,
                &token.claims,
                &token.topics,
                token.admin,
                token.rate,
                &at,
                errors,
            );
            let Some(hash) = (!errors.is_incomplete(&at))
                .then(|| errors.ok(&at, token_hash(token)))
                .flatten()
            else {
                continue;
            };
            if let Some((_, first)) = tokens.iter().find(|(known, _)| *known == hash) {
                errors.add(&at, format!("this token is also that of `{}`", first.name));
            }
            tokens.push((hash, caller));
        }
        for (index, hook) in config.webhooks.iter().enumerate() {
            let at = at.to("webhooks").to(index);
            let caller = caller(
                &hook.name,
                &hook.claims,
                &hook.topics,
                false,
                hook.rate,
                &at,
                errors,
            );
            webhooks.extend(webhook::Signer::build(hook, caller, &at, errors));
        }
        let jwt = config
            .jwt
            .as_ref()
            .and_then(|jwt| Verifier::build(jwt, &at.to("jwt"), errors));
        Self {
            tokens,
            jwt,
            webhooks,
        }
    }

    /// Keeps what was fetched before a reload, in case the issuer is down now.
    pub fn inherit(&self, earlier: &Self) {
        for (jwt, earlier) in self.jwt.iter().zip(&earlier.jwt) {
            jwt.inherit(earlier);
        }
    }

    pub async fn caller(&self, headers: &HeaderMap) -> Result<Arc<Caller>, RequestError> {
        if self.tokens.is_empty() && self.jwt.is_none() {
            reject!(
                Unauthenticated,
                "the request has no signature header of a webhook scheme that is configured"
            );
        }
        let Some(token) = presented_token(headers) else {
            reject!(
                Unauthenticated,
                "send a token as `Authorization: Bearer`, or as the Basic password"
            )
        };
        let hash = sha256(token.trim_ascii());
        let mut found = None;
        for (known, caller) in &self.tokens {
            if crypto::are_equal(known.as_bytes(), hash.as_bytes()) {
                found = Some(caller);
            }
        }
        match (found, &self.jwt) {
            (Some(caller), _) => Ok(caller.clone()),
            (None, Some(jwt)) => jwt.verify(&token).await.map(Arc::new),
            (None, None) => reject!(Unauthenticated, "the token is not known"),
        }
    }

    /// The request's webhook signature, if that is how it authenticates. Only its body can confirm it.
    pub fn signature(
        &self,
        headers: &HeaderMap,
        topic: &str,
    ) -> Result<Option<Signature<'_>>, RequestError> {
        if headers.contains_key(AUTHORIZATION) {
            return Ok(None);
        }
        Signature::read(
            &self.webhooks,
            headers,
            topic,
            jiff::Timestamp::now().as_second(),
        )
    }
}

fn sha256(bytes: &[u8]) -> String {
    const_hex::encode(crypto::sha256(bytes))
}

/// HTTP drops the white space around a header's value, so no caller could present it.
fn trimmed(secret: &config::Secret) -> &str {
    secret.expose().trim_ascii()
}

fn token_hash(token: &config::Token) -> Result<String, &'static str> {
    match (
        token.token.as_ref().map(trimmed),
        token.sha256.as_ref().map(trimmed),
    ) {
        (Some(""), None) => Err("`token` is empty"),
        (Some(token), None) => Ok(sha256(token.as_bytes())),
        (None, Some(hash))
            if hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) =>
        {
            Ok(hash.to_ascii_lowercase())
        }
        (None, Some(_)) => Err("`sha256` must be 64 hex digits"),
        _ => Err("give exactly one of `token` and `sha256`"),
    }
}

fn presented_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, credentials) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let credentials = credentials.trim().as_bytes();
    let token = if scheme.eq_ignore_ascii_case("basic") {
        text::base64(credentials)?
            .splitn(2, |&byte| byte == b':')
            .nth(1)?
            .to_vec()
    } else {
        scheme
            .eq_ignore_ascii_case("bearer")
            .then(|| credentials.to_vec())?
    };
    (!token.is_empty()).then_some(token)
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_match_whole_names() {
        for (pattern, name, expected) in [
            ("orders", "orders", true),
            ("orders", "orders-eu", false),
            ("*", "x", true),
            ("shop.*", "shop.orders", true),
            ("shop.*", "shopXorders", false),
            ("a*b*c", "a-b-c", true),
            ("a*b*c", "a-c", false),
            ("ab*ba", "aba", false),
        ] {
            assert_eq!(
                crate::text::matches_pattern(pattern, name),
                expected,
                "{pattern} {name}"
            );
        }
    }
}
