//! What each kind of webhook sender signs, and where it puts the signature.

use http::{HeaderMap, HeaderName, header::AUTHORIZATION};
use openssl::hash::MessageDigest;

use crate::{
    config::{Hmac, HmacEncoding, HmacHash, Scheme},
    crypto::HmacKey,
    model::{RequestError, reject},
    text,
};

/// How far a timestamp may be from now, which bounds how long a captured request can be replayed.
const TOLERANCE_SECONDS: u64 = 300;

/// What a request's headers claim. It is true if one of the signatures is the HMAC of the preamble and the body.
pub struct Claim {
    pub preamble: String,
    /// A sender that is rotating its secret signs with each of them.
    pub signatures: Vec<Vec<u8>>,
}

pub fn key(scheme: &Scheme, secret: &str) -> Result<HmacKey, &'static str> {
    let hash = match scheme {
        Scheme::Standard => return standard_key(secret),
        Scheme::Hmac(Hmac {
            hash: HmacHash::Sha1,
            ..
        }) => MessageDigest::sha1(),
        Scheme::Hmac(Hmac {
            hash: HmacHash::Sha512,
            ..
        }) => MessageDigest::sha512(),
        _ => MessageDigest::sha256(),
    };
    if secret.trim().is_empty() {
        return Err("the secret is empty, so anyone could sign");
    }
    Ok(HmacKey::new(hash, secret.as_bytes()))
}

fn standard_key(secret: &str) -> Result<HmacKey, &'static str> {
    let encoded = secret.trim().trim_start_matches("whsec_");
    match text::base64(encoded.as_bytes()) {
        Some(bytes) if bytes.len() >= 16 => Ok(HmacKey::sha256(&bytes)),
        _ => Err("expected at least 16 bytes in base64, after an optional `whsec_`"),
    }
}

/// The header whose presence says that a request is signed in this way.
pub fn signature_header(scheme: &Scheme) -> Result<HeaderName, &'static str> {
    let name = match scheme {
        Scheme::Standard => "webhook-signature",
        Scheme::Stripe => "stripe-signature",
        Scheme::Github => "x-hub-signature-256",
        Scheme::Shopify => "x-shopify-hmac-sha256",
        Scheme::Slack => "x-slack-signature",
        Scheme::Hmac(hmac) => &hmac.header,
    };
    match HeaderName::try_from(name) {
        Ok(name) if name == AUTHORIZATION => {
            Err("`Authorization` is where tokens go, so it cannot hold a signature")
        }
        Ok(name) => Ok(name),
        Err(_) => Err("`header` is not the name of an HTTP header"),
    }
}

/// `value` is that of the signature header.
pub fn claim(
    scheme: &Scheme,
    value: &str,
    headers: &HeaderMap,
    now: i64,
) -> Result<Claim, RequestError> {
    Ok(match scheme {
        Scheme::Standard => standard(value, headers, now)?,
        Scheme::Stripe => stripe(value, now)?,
        Scheme::Slack => slack(value, headers, now)?,
        Scheme::Github => body_only(value, "sha256=", HmacEncoding::Hex),
        Scheme::Shopify => body_only(value, "", HmacEncoding::Base64),
        Scheme::Hmac(hmac) => body_only(value, &hmac.prefix, hmac.encoding),
    })
}

fn standard(value: &str, headers: &HeaderMap, now: i64) -> Result<Claim, RequestError> {
    let (Some(id), Some(timestamp)) = (
        standard_header(headers, "id"),
        standard_header(headers, "timestamp"),
    ) else {
        reject!(
            Unauthenticated,
            "a signed request has `webhook-id`, `webhook-timestamp` and `webhook-signature`"
        )
    };
    check_time(timestamp, "`webhook-timestamp`", now)?;
    Ok(Claim {
        preamble: format!("{id}.{timestamp}."),
        signatures: decode(value.split(' '), "v1,", HmacEncoding::Base64),
    })
}

fn stripe(value: &str, now: i64) -> Result<Claim, RequestError> {
    let timestamp = value
        .split(',')
        .find_map(|entry| entry.trim().strip_prefix("t="))
        .unwrap_or_default();
    check_time(timestamp, "`t` in `Stripe-Signature`", now)?;
    Ok(Claim {
        preamble: format!("{timestamp}."),
        signatures: decode(value.split(','), "v1=", HmacEncoding::Hex),
    })
}

fn slack(value: &str, headers: &HeaderMap, now: i64) -> Result<Claim, RequestError> {
    let timestamp = header(headers, "x-slack-request-timestamp").unwrap_or_default();
    check_time(timestamp, "`X-Slack-Request-Timestamp`", now)?;
    Ok(Claim {
        preamble: format!("v0:{timestamp}:"),
        signatures: decode([value], "v0=", HmacEncoding::Hex),
    })
}

fn body_only(value: &str, prefix: &str, encoding: HmacEncoding) -> Claim {
    Claim {
        preamble: String::new(),
        signatures: decode([value], prefix, encoding),
    }
}

/// Svix, which many providers send through, has the standard's headers under names of its own.
pub fn standard_header<'a>(headers: &'a HeaderMap, part: &str) -> Option<&'a str> {
    ["webhook", "svix"]
        .into_iter()
        .find_map(|prefix| header(headers, &format!("{prefix}-{part}")))
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn check_time(timestamp: &str, name: &str, now: i64) -> Result<(), RequestError> {
    match timestamp.parse::<i64>() {
        Ok(sent) if sent.abs_diff(now) <= TOLERANCE_SECONDS => Ok(()),
        _ => reject!(
            Unauthenticated,
            "{name} must be within {TOLERANCE_SECONDS} seconds of now"
        ),
    }
}

/// Entries with another prefix are signatures of another version, and are passed over.
fn decode<'a>(
    entries: impl IntoIterator<Item = &'a str>,
    prefix: &str,
    encoding: HmacEncoding,
) -> Vec<Vec<u8>> {
    entries
        .into_iter()
        .filter_map(|entry| entry.trim().strip_prefix(prefix))
        .filter_map(|signature| match encoding {
            HmacEncoding::Hex => const_hex::decode(signature).ok(),
            HmacEncoding::Base64 => text::base64(signature.as_bytes()),
        })
        .collect()
}
