//! SASL OAUTHBEARER tokens, which all connections share and renew.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use serde_json::json;
use tokio::sync::Mutex;

use super::{KafkaError, aws_iam, oidc::Grant};

/// Below `socket.connection.setup.timeout.ms`, so that a login can still fall back on the cached token.
pub const ISSUER_TIMEOUT: Duration = Duration::from_secs(4);
/// After a failed renewal, logins use the cached token for this long without asking again.
const RETRY_AFTER_MS: i64 = 5000;

pub enum Issuer {
    Oidc(Grant),
    AwsIam { region: String },
}

impl Issuer {
    async fn request_token(&self) -> Result<Token, String> {
        match self {
            Self::Oidc(grant) => grant.request_token().await.map_err(|cause| {
                format!(
                    "no OAuth token from {}: {cause}",
                    grant.url.origin().ascii_serialization()
                )
            }),
            Self::AwsIam { region } => tokio::time::timeout(ISSUER_TIMEOUT, aws_iam::token(region))
                .await
                .unwrap_or_else(|_| Err("the search for credentials timed out".into()))
                .map_err(|cause| format!("no AWS IAM token: {cause}")),
        }
    }
}

pub struct TokenSource {
    issuer: Issuer,
    /// Locked while the issuer is asked, so that connections that open together ask it once.
    cached: Mutex<Option<CachedToken>>,
}

#[derive(Clone)]
pub struct Token {
    pub value: String,
    pub extensions: Vec<(String, String)>,
    pub expires_ms: i64,
}

struct CachedToken {
    token: Token,
    renew_ms: i64,
}

impl TokenSource {
    pub fn new(issuer: Issuer) -> Self {
        Self {
            issuer,
            cached: Mutex::default(),
        }
    }

    /// A token is renewed at half its life, and serves until it expires if the issuer is down.
    pub async fn token(&self) -> Result<Token, KafkaError> {
        let mut cached = self.cached.lock().await;
        if let Some(cached) = cached.as_ref().filter(|cached| now_ms() < cached.renew_ms) {
            return Ok(cached.token.clone());
        }
        let cause = match self.issuer.request_token().await {
            Ok(token) => {
                *cached = Some(CachedToken {
                    renew_ms: now_ms().midpoint(token.expires_ms),
                    token: token.clone(),
                });
                return Ok(token);
            }
            Err(cause) => cause,
        };
        let Some(cached) = cached
            .as_mut()
            .filter(|cached| now_ms() < cached.token.expires_ms)
        else {
            return Err(KafkaError::Authentication(cause));
        };
        tracing::warn!(
            cause,
            "the OAuth token was not renewed, and serves until it expires"
        );
        cached.renew_ms = cached.token.expires_ms.min(now_ms() + RETRY_AFTER_MS);
        Ok(cached.token.clone())
    }
}

impl Token {
    /// The token of `enable.sasl.oauthbearer.unsecure.jwt`, which only a test broker accepts.
    pub fn unsigned(config: &str) -> Self {
        let pairs: BTreeMap<_, _> = config
            .split(' ')
            .filter_map(|pair| pair.split_once('='))
            .collect();
        let get = |name| pairs.get(name).copied();
        let now = now_ms() / 1000;
        let expires = now.saturating_add(
            get("lifeSeconds")
                .and_then(|seconds| seconds.parse().ok())
                .unwrap_or(3600),
        );
        let mut claims = json!({"iat": now, "exp": expires});
        claims[get("principalClaimName").unwrap_or("sub")] = get("principal").into();
        if let Some(scope) = get("scope") {
            claims[get("scopeClaimName").unwrap_or("scope")] = scope.split(',').collect();
        }
        let mut extensions = Vec::new();
        for (name, value) in &pairs {
            if let Some(name) = name.strip_prefix("extension_") {
                extensions.push((name.to_owned(), (*value).to_owned()));
            }
        }
        let parts = [json!({"alg": "none"}), claims]
            .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()) + ".");
        Self {
            value: parts.concat(),
            extensions,
            expires_ms: expires.saturating_mul(1000),
        }
    }
}

pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
