//! Settings for callers and their rights.

use std::{borrow::Cow, collections::BTreeMap, num::NonZeroU32, path::PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer};

use super::{Literal, Secret, Size, Time, choice::choice, none_or::NoneOr};

choice!(HmacHash: Sha256, Sha1, Sha512);
choice!(HmacEncoding: Hex, Base64);

#[derive(Clone)]
pub enum Auth {
    None,
    Callers(Box<Callers>),
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Callers {
    /// Fixed tokens, sent as a Bearer token or as the Basic password.
    pub tokens: Vec<Token>,
    /// JWTs from one issuer, sent the same way.
    pub jwt: Option<Jwt>,
    /// Senders that sign their requests, such as Stripe, GitHub or Debezium Server. List one twice to rotate its secret.
    pub webhooks: Vec<Webhook>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Token {
    /// The caller's name in logs. Entries with one name share a rate, as in a rotation.
    pub name: String,
    /// The token itself. Give this or `sha256`.
    pub token: Option<Secret>,
    /// The token's SHA-256, in hex.
    pub sha256: Option<Secret>,
    /// The topics that the caller may use; `*` stands for any run of characters.
    #[serde(default)]
    pub topics: Vec<String>,
    /// Whether the caller may see the status page and skew reports of all topics, which show keys.
    #[serde(default)]
    pub admin: bool,
    /// What templates and rules read as `caller:CLAIM`, such as `{tenant: acme}`.
    #[serde(default)]
    pub claims: BTreeMap<String, Literal>,
    /// The caller's rate on each replica.
    pub rate: Option<Rate>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Jwt {
    /// A file with the issuer's public keys. Give this or `jwks_url`.
    pub jwks_file: Option<PathBuf>,
    /// Where the issuer publishes its keys: `https`, or `http` on loopback.
    pub jwks_url: Option<String>,
    /// The required `iss`.
    pub issuer: String,
    /// The required `aud`.
    pub audience: String,
    /// The accepted signatures, such as `[RS256, ES256]`. Shared-secret ones are refused.
    pub algorithms: Vec<String>,
    /// The topics that every holder of a valid token may use.
    #[serde(default)]
    pub topics: Vec<String>,
    /// A claim with further topic patterns, as a list or separated by spaces.
    pub topics_claim: Option<String>,
    /// A claim that gives the admin right when it is `true`.
    pub admin_claim: Option<String>,
    /// The rate of each `sub` on each replica.
    pub rate: Option<Rate>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// The caller's name in logs.
    pub name: String,
    /// How requests are signed. `standard` is the Standard Webhooks scheme.
    #[serde(default)]
    pub scheme: Scheme,
    /// The signing secret, as the sender shows it. For `standard`, that is base64 after an optional `whsec_`.
    pub secret: Secret,
    /// The topics that the caller may write to.
    pub topics: Vec<String>,
    /// What templates and rules read as `caller:CLAIM`, such as `{tenant: acme}`.
    #[serde(default)]
    pub claims: BTreeMap<String, Literal>,
    /// For how long the gateway itself retries a delivery that has failed. When unset, that is `1h` for `github` and `0s` for the others.
    pub keep_trying: Option<Time>,
    /// The caller's rate on each replica.
    pub rate: Option<Rate>,
}

impl Webhook {
    pub fn retry_time(&self) -> Option<std::time::Duration> {
        let default = matches!(self.scheme, Scheme::Github).then_some(Time::seconds(3600));
        Some(self.keep_trying.or(default)?.0).filter(|time| !time.is_zero())
    }
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Scheme {
    #[default]
    Standard,
    Stripe,
    Github,
    Shopify,
    Slack,
    /// For any other sender that puts an HMAC of the body in a header.
    Hmac(Hmac),
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hmac {
    /// The header that holds the signature.
    pub header: String,
    /// The hash function.
    #[serde(default)]
    pub hash: HmacHash,
    /// How the signature is written.
    #[serde(default)]
    pub encoding: HmacEncoding,
    /// The text before the signature, such as `sha256=`.
    #[serde(default)]
    pub prefix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rate {
    /// Events a second, and so the most in one request.
    pub events: Option<NonZeroU32>,
    /// Bytes a second after decompression, and so the most in one request.
    pub bytes: Option<Size>,
}

impl<'de> Deserialize<'de> for Auth {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let callers = deserializer.deserialize_any(NoneOr {
            expected: "`tokens`, `jwt` or `webhooks`",
            if_empty: None,
        })?;
        Ok(callers.map_or(Self::None, Self::Callers))
    }
}

impl JsonSchema for Auth {
    fn schema_name() -> Cow<'static, str> {
        "Auth".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "oneOf": [{ "enum": ["none"] }, generator.subschema_for::<Callers>()] })
    }
}
