//! How a command reaches a running gateway.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};

use super::Usage;
use crate::fetch;

#[derive(clap::Args)]
pub struct Credentials {
    /// A token for the gateways
    #[arg(long, env = "KEYWAY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A PEM file with the authority of the gateways' certificates
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

impl Credentials {
    pub fn client(&self, url: &reqwest::Url, timeout: Duration) -> anyhow::Result<reqwest::Client> {
        let mut client = fetch::client_for(url.as_str(), timeout);
        if let Some(token) = &self.token {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Usage("the token cannot go in a header".into()))?;
            value.set_sensitive(true);
            client = client.default_headers(HeaderMap::from_iter([(AUTHORIZATION, value)]));
        }
        if let Some(path) = &self.ca {
            let pem =
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
        }
        Ok(client.build()?)
    }
}
