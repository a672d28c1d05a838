//! JWTs, checked against a key set with a fixed issuer, audience and algorithms.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, DecodingKey, Validation, errors::ErrorKind, jwk::Jwk};
use serde_json::Value;

use super::{Caller, jwt_signature, rate::Limiter};
use crate::{
    config::{self, At, ConfigErrors},
    fetch,
    model::{Claims, RequestError, reject},
};

const REFRESH_EVERY: Duration = Duration::from_secs(300);
/// An unknown key id starts a fetch, but callers cannot make the gateway hammer the issuer.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(5);
const CLOCK_LEEWAY_SECONDS: u64 = 5;

type Keys = Vec<(Option<String>, DecodingKey)>;

#[derive(Default)]
struct KeySet {
    url: Option<reqwest::Url>,
    keys: ArcSwap<Keys>,
    last_fetch: tokio::sync::Mutex<Option<Instant>>,
    has_failed: AtomicBool,
}

pub struct Verifier {
    config: config::Jwt,
    algorithms: Vec<Algorithm>,
    set: Arc<KeySet>,
    limiter: Option<Arc<Limiter>>,
}

impl Verifier {
    pub fn build(config: &config::Jwt, at: &At, errors: &mut ConfigErrors) -> Option<Self> {
        jwt_signature::use_openssl();
        let mut algorithm = |name: &String| {
            let public = name.parse().ok().filter(|_| !name.starts_with("HS"));
            errors.ok(
                &at.to("algorithms"),
                public.ok_or(format!(
                    "`{name}` is not a public-key algorithm that Keyway has; those are RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384 and EdDSA"
                )),
            )
        };
        let algorithms = config
            .algorithms
            .iter()
            .filter_map(&mut algorithm)
            .collect();
        if config.algorithms.is_empty() {
            errors.add(&at.to("algorithms"), "list at least one, such as `RS256`");
        }
        if config.topics.is_empty() && config.topics_claim.is_none() && config.admin_claim.is_none()
        {
            errors.add(
                at,
                "a token would give no right; set `topics`, `topics_claim` or `admin_claim`",
            );
        }
        let set = match (&config.jwks_file, &config.jwks_url) {
            (Some(path), None) => {
                let content = errors.read(&at.to("jwks_file"), path)?;
                KeySet {
                    keys: ArcSwap::from_pointee(
                        errors.ok(&at.to("jwks_file"), parse_keys(&content))?,
                    ),
                    ..KeySet::default()
                }
            }
            (None, Some(url)) => KeySet {
                url: Some(errors.ok(&at.to("jwks_url"), fetch::secure_url(url))?),
                ..KeySet::default()
            },
            _ => return errors.ok(at, Err("give exactly one of `jwks_file` and `jwks_url`")),
        };
        Some(Self {
            config: config.clone(),
            algorithms,
            set: Arc::new(set),
            limiter: Limiter::build(config.rate, at, errors),
        })
    }

    pub fn inherit(&self, earlier: &Self) {
        if self.set.url.is_some() && self.set.url == earlier.set.url {
            self.set.keys.store(earlier.set.keys.load_full());
        }
    }

    pub async fn verify(&self, token: &[u8]) -> Result<Caller, RequestError> {
        let Ok(header) = jsonwebtoken::decode_header(token) else {
            reject!(Unauthenticated, "the token is not known, nor a signed JWT")
        };
        if !self.algorithms.contains(&header.alg) {
            reject!(Unauthenticated, "the JWT's algorithm is not accepted");
        }
        let fits = |(id, _): &&(Option<String>, DecodingKey)| {
            header.kid.is_none() || id.is_none() || *id == header.kid
        };
        if self.set.keys.load().iter().any(|key| fits(&key)) {
            self.set.refresh_in_background();
        } else {
            self.set.fetch(MIN_FETCH_INTERVAL).await;
        }
        let keys = self.set.keys.load();
        // The issuer may have just begun to sign with a new key.
        if !keys.iter().any(|key| fits(&key))
            && (keys.is_empty() || self.set.has_failed.load(Relaxed))
        {
            reject!(
                KeySetUnavailable,
                "the issuer's keys cannot be fetched; the gateway's log says why"
            );
        }
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&self.config.issuer]);
        validation.set_audience(&[&self.config.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        (validation.validate_nbf, validation.leeway) = (true, CLOCK_LEEWAY_SECONDS);
        let mut why = "is not signed by any of the issuer's keys";
        for (_, key) in keys.iter().filter(fits) {
            why = match jsonwebtoken::decode::<Value>(token, key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(decoded) => return Ok(self.caller(&decoded.claims)),
                Err(ErrorKind::ExpiredSignature) => "has expired",
                Err(ErrorKind::ImmatureSignature) => "is not valid yet",
                Err(ErrorKind::InvalidAudience) => "is for another audience",
                Err(ErrorKind::InvalidIssuer) => "is from another issuer",
                Err(ErrorKind::MissingRequiredClaim(_)) => "lacks one of `exp`, `iss` and `aud`",
                Err(_) => why,
            };
        }
        reject!(Unauthenticated, "the JWT {why}")
    }

    fn caller(&self, claims: &Value) -> Caller {
        let claim =
            |name: &Option<String>| name.as_ref().map_or(&Value::Null, |name| &claims[name]);
        let mut topics = self.config.topics.clone();
        match claim(&self.config.topics_claim) {
            Value::String(list) => topics.extend(list.split_whitespace().map(String::from)),
            Value::Array(list) => {
                topics.extend(list.iter().filter_map(Value::as_str).map(String::from))
            }
            _ => {}
        }
        let name = claims["sub"].as_str().unwrap_or_default();
        let text = |(claim, value): (&String, &Value)| match value {
            Value::String(text) => Some((claim.clone(), text.clone())),
            // A larger number has passed through a float, and could equal another tenant's.
            Value::Number(number) if !number.is_f64() => Some((claim.clone(), number.to_string())),
            _ => None,
        };
        let texts = claims.as_object().into_iter().flatten().filter_map(text);
        Caller {
            name: name.into(),
            claims: Claims::new(name, texts.collect()),
            is_admin: claim(&self.config.admin_claim) == true,
            topics,
            limiter: self.limiter.clone(),
        }
    }
}

impl KeySet {
    fn refresh_in_background(self: &Arc<Self>) {
        let is_due =
            |last: &Option<Instant>| last.is_none_or(|last| last.elapsed() >= REFRESH_EVERY);
        if self.url.is_some() && self.last_fetch.try_lock().is_ok_and(|last| is_due(&last)) {
            let set = self.clone();
            tokio::spawn(async move { set.fetch(REFRESH_EVERY).await });
        }
    }

    /// Fetches the keys unless that was tried within `interval`. A failure leaves the old ones in force.
    async fn fetch(&self, interval: Duration) {
        let Some(url) = &self.url else { return };
        let mut last = self.last_fetch.lock().await;
        if last.is_some_and(|last| last.elapsed() < interval) {
            return;
        }
        *last = Some(Instant::now());
        let fetched = async {
            let response = fetch::new_client(url.as_str(), Duration::from_secs(4))
                .await?
                .get(url.clone())
                .send()
                .await;
            let response = response
                .and_then(reqwest::Response::error_for_status)
                .map_err(reqwest::Error::without_url)?;
            parse_keys(&fetch::small_body(response).await?).map_err(anyhow::Error::msg)
        };
        let fetched = fetched.await;
        self.has_failed.store(fetched.is_err(), Relaxed);
        match fetched {
            Ok(keys) => self.keys.store(Arc::new(keys)),
            Err(error) => tracing::warn!(
                error = format!("{error:#}"),
                "cannot fetch auth.jwt.jwks_url"
            ),
        }
    }
}

/// Java writes a modulus with the zero byte that keeps its sign positive, which RFC 7518 forbids and tells readers to expect.
fn without_leading_zero(key: &Value) -> Value {
    let mut key = key.clone();
    let modulus = key["n"]
        .as_str()
        .and_then(|text| URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok());
    if let Some(modulus) = modulus {
        key["n"] = URL_SAFE_NO_PAD
            .encode(modulus.strip_prefix(&[0]).unwrap_or(&modulus))
            .into();
    }
    key
}

/// Keys for other uses, or of kinds that are not known, are passed over.
fn parse_keys(content: &[u8]) -> Result<Keys, &'static str> {
    let set: Value = serde_json::from_slice(crate::text::without_bom(content))
        .map_err(|_| "the key set is not JSON in UTF-8")?;
    let listed = set["keys"]
        .as_array()
        .ok_or("a key set is an object with a list of `keys`")?;
    let signing = listed
        .iter()
        .filter(|key| key["kty"] != "oct" && key["use"] != "enc");
    let parsed =
        signing.filter_map(|key| serde_json::from_value::<Jwk>(without_leading_zero(key)).ok());
    let keys: Keys = parsed
        .filter_map(|jwk| Some((jwk.common.key_id.clone(), DecodingKey::from_jwk(&jwk).ok()?)))
        .collect();
    if keys.is_empty() {
        Err("the key set has no public signing key")
    } else {
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_modulus_is_the_same_with_a_leading_zero() {
        assert_eq!(
            super::without_leading_zero(&json!({"n": "AP8B"})),
            json!({"n": "_wE"})
        );
        assert_eq!(
            super::without_leading_zero(&json!({"n": "_wE"})),
            json!({"n": "_wE"})
        );
    }
}
