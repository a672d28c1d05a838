//! SASL OAUTHBEARER tokens by the client-credentials grant. The property names are librdkafka's.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use super::KafkaError;
use crate::{
    config::{At, ConfigErrors},
    fetch,
    model::quote,
};

/// Below `socket.connection.setup.timeout.ms`, so that a login can still fall back on the cached token.
const ISSUER_TIMEOUT: Duration = Duration::from_secs(4);
/// After a failed renewal, logins use the cached token for this long without asking again.
const RETRY_AFTER_MS: i64 = 5000;
const DEFAULT_LIFETIME_SECONDS: i64 = 300;
const MAX_LIFETIME_SECONDS: i64 = 365 * 86_400;

pub struct TokenSource {
    url: reqwest::Url,
    client_id: String,
    secret: String,
    scope: Option<String>,
    extensions: Vec<(String, String)>,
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

#[derive(Default, Deserialize)]
#[serde(default)]
struct IssuerResponse {
    access_token: Option<String>,
    /// Some issuers send this number as a string.
    expires_in: serde_json::Value,
    error: String,
}

impl TokenSource {
    /// Removes the properties that describe the grant, if they ask for one.
    pub fn take_from(
        properties: &mut BTreeMap<String, String>,
        at: &At,
        errors: &mut ConfigErrors,
    ) -> Option<Self> {
        let mut take = |name: &str| properties.remove(&format!("sasl.oauthbearer.{name}"));
        if !take("method").is_some_and(|method| method.eq_ignore_ascii_case("oidc")) {
            return None;
        }
        let scope = take("scope");
        let mut extensions = Vec::new();
        for pair in take("extensions").unwrap_or_default().split(',') {
            if let Some((name, value)) = pair.split_once('=') {
                extensions.push((name.trim().to_owned(), value.trim().to_owned()));
            }
        }
        let mut require = |name: &str| {
            let value = take(name).ok_or("required with `sasl.oauthbearer.method: oidc`");
            errors.ok(&at.to(format!("sasl.oauthbearer.{name}")), value)
        };
        let url = require("token.endpoint.url");
        let client_id = require("client.id");
        let secret = require("client.secret");
        let url = errors.ok(
            &at.to("sasl.oauthbearer.token.endpoint.url"),
            fetch::secure_url(&url?),
        )?;
        Some(Self {
            url,
            client_id: client_id?,
            secret: secret?,
            scope,
            extensions,
            cached: Mutex::default(),
        })
    }

    /// A token is renewed at half its life, and serves until it expires if the issuer is down.
    pub async fn token(&self) -> Result<Token, KafkaError> {
        let mut cached = self.cached.lock().await;
        if let Some(cached) = cached.as_ref().filter(|cached| now_ms() < cached.renew_ms) {
            return Ok(cached.token.clone());
        }
        let cause = match self.request_token().await {
            Ok(token) => {
                *cached = Some(CachedToken {
                    renew_ms: now_ms().midpoint(token.expires_ms),
                    token: token.clone(),
                });
                return Ok(token);
            }
            Err(cause) => format!(
                "no OAuth token from {}: {cause}",
                self.url.origin().ascii_serialization()
            ),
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

    async fn request_token(&self) -> Result<Token, String> {
        let asked_ms = now_ms();
        let client = fetch::client_for(self.url.as_str(), ISSUER_TIMEOUT)
            .build()
            .map_err(fetch::describe)?;
        let request = client
            .post(self.url.clone())
            .basic_auth(&self.client_id, Some(&self.secret))
            .header("content-type", "application/x-www-form-urlencoded")
            .body(self.form());
        let response = request.send().await.map_err(fetch::describe)?;
        let status = response.status();
        let body = fetch::small_body(response)
            .await
            .map_err(|error| error.to_string())?;
        let response: IssuerResponse = serde_json::from_slice(&body).unwrap_or_default();
        if !status.is_success() {
            return Err(format!("it answered {status} {}", quote(response.error)));
        }
        let seconds = response
            .expires_in
            .as_i64()
            .or_else(|| response.expires_in.as_str()?.parse().ok());
        let seconds = seconds
            .unwrap_or(DEFAULT_LIFETIME_SECONDS)
            .clamp(1, MAX_LIFETIME_SECONDS);
        Ok(Token {
            value: response
                .access_token
                .ok_or("its answer has no access_token")?,
            extensions: self.extensions.clone(),
            expires_ms: asked_ms + seconds * 1000,
        })
    }

    fn form(&self) -> String {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials");
        if let Some(scope) = &self.scope {
            form.append_pair("scope", scope);
        }
        form.finish()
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

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
