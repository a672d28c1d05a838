//! SASL OAUTHBEARER tokens by the client-credentials grant.
//!
//! librdkafka's own needs libcurl, which its static build leaves out. The property names are librdkafka's.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use crate::{
    config::{At, ConfigErrors},
    fetch,
};

pub struct TokenSource {
    url: reqwest::Url,
    pub client_id: String,
    secret: String,
    scope: Option<String>,
    /// Names and values in turn.
    pub extensions: Vec<String>,
    /// The last token and when it was fetched, shared by the clients that start together.
    cached: Mutex<Option<(i64, Token)>>,
}

#[derive(Clone)]
pub struct Token {
    pub value: String,
    pub expires_ms: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    access_token: Option<String>,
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
        let [url, client_id, secret] =
            ["token.endpoint.url", "client.id", "client.secret"].map(|name| {
                errors.ok(
                    &at.to(format!("sasl.oauthbearer.{name}")),
                    take(name).ok_or("required with `sasl.oauthbearer.method: oidc`"),
                )
            });
        let scope = take("scope");
        let pairs = take("extensions").unwrap_or_default();
        let pairs = pairs.split(',').filter_map(|pair| pair.split_once('='));
        let extensions = pairs
            .flat_map(|(name, value)| [name.trim().to_owned(), value.trim().to_owned()])
            .collect();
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
            cached: Mutex::new(None),
        })
    }

    /// Blocks, on whichever thread librdkafka asks from.
    pub fn token(&self) -> Result<Token, String> {
        let mut cached = self.cached.lock();
        let now = jiff::Timestamp::now().as_millisecond();
        if let Some((_, token)) = cached
            .as_ref()
            .filter(|(fetched, token)| now - fetched < token.expires_ms - now)
        {
            return Ok(token.clone());
        }
        // The caller may be inside a runtime already, and a second one needs a thread of its own.
        let run = || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(self.fetch(now))
        };
        let fetched = std::thread::scope(|scope| scope.spawn(run).join())
            .map_err(|_| "the token request panicked")?;
        let token = fetched.map_err(|error| {
            format!(
                "no OAuth token from {}: {error:#}",
                self.url.origin().ascii_serialization()
            )
        })?;
        *cached = Some((now, token.clone()));
        Ok(token)
    }

    async fn fetch(&self, now: i64) -> anyhow::Result<Token> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials")
            .extend_pairs(self.scope.iter().map(|scope| ("scope", scope)));
        let request = fetch::client_for(self.url.as_str(), Duration::from_secs(5))
            .build()?
            .post(self.url.clone());
        let request = request.basic_auth(&self.client_id, Some(&self.secret));
        let request = request
            .header("content-type", "application/x-www-form-urlencoded")
            .body(form.finish());
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        let answer: Answer =
            serde_json::from_slice(&fetch::small_body(response).await?).unwrap_or_default();
        if !status.is_success() {
            bail!("it answered {status} {}", crate::model::quote(answer.error));
        }
        let seconds = answer
            .expires_in
            .as_i64()
            .or_else(|| answer.expires_in.as_str()?.parse().ok())
            .unwrap_or(300);
        let value = answer
            .access_token
            .context("its answer has no access_token")?;
        Ok(Token {
            value,
            expires_ms: now + seconds.clamp(1, 86_400 * 365) * 1000,
        })
    }
}

/// The token and extensions of `enable.sasl.oauthbearer.unsecure.jwt`, which only a test broker accepts.
pub fn unsigned_token(config: &str) -> (String, Vec<String>) {
    let pairs = || config.split(' ').filter_map(|pair| pair.split_once('='));
    let get = |wanted| {
        pairs()
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value)
    };
    let now = jiff::Timestamp::now().as_second();
    let life = get("lifeSeconds")
        .and_then(|seconds| seconds.parse().ok())
        .unwrap_or(3600);
    let mut claims = json!({"iat": now, "exp": now.saturating_add(life)});
    claims[get("principalClaimName").unwrap_or("sub")] = get("principal").into();
    if let Some(scope) = get("scope") {
        claims[get("scopeClaimName").unwrap_or("scope")] = scope.split(',').collect();
    }
    let token = [json!({"alg": "none"}), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()) + ".")
        .concat();
    let extensions =
        pairs().filter_map(|(name, value)| Some([name.strip_prefix("extension_")?, value]));
    (token, extensions.flatten().map(String::from).collect())
}
