//! Tokens from an OAuth issuer, by the client-credentials grant. The property names are librdkafka's.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::oauth::{ISSUER_TIMEOUT, Token, now_ms};
use crate::{
    config::{At, ConfigErrors},
    fetch,
    model::quote,
};

const DEFAULT_LIFETIME_SECONDS: i64 = 300;
const MAX_LIFETIME_SECONDS: i64 = 365 * 86_400;

pub struct Grant {
    pub url: reqwest::Url,
    client_id: String,
    secret: String,
    scope: Option<String>,
    extensions: Vec<(String, String)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IssuerResponse {
    access_token: Option<String>,
    /// Some issuers send this number as a string.
    expires_in: serde_json::Value,
    error: String,
}

impl Grant {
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
        })
    }

    pub async fn request_token(&self) -> Result<Token, String> {
        let asked_ms = now_ms();
        let client = fetch::new_client(self.url.as_str(), ISSUER_TIMEOUT)
            .await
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
