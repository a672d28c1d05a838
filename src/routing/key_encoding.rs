//! From a key's text to the bytes that Kafka stores and hashes, and back.

use std::borrow::Cow;

use super::template::{KeyKind, KeyText};
use crate::{
    config::KeyEncoding,
    json::jackson,
    model::{RequestError, quote, reject},
};

/// Where the text of a UUID has its hyphens.
const UUID_HYPHENS: [usize; 4] = [8, 13, 18, 23];

pub fn encode<'a>(encoding: KeyEncoding, key: KeyText<'a>) -> Result<Cow<'a, [u8]>, RequestError> {
    let text = || str::from_utf8(&key.text).unwrap_or_default();
    let (encoded, expected) = match (encoding, key.kind) {
        (KeyEncoding::Text, _) | (_, KeyKind::Bytes) => return Ok(key.text),
        (KeyEncoding::Json, KeyKind::Literal) => return Ok(jackson::escape_surrogates(key.text)),
        (KeyEncoding::Json, KeyKind::String) => {
            let mut quoted = Vec::with_capacity(key.text.len() + 2);
            jackson::write_string(&mut quoted, &key.text);
            return Ok(quoted.into());
        }
        (KeyEncoding::Int, _) => (
            text()
                .parse::<i32>()
                .ok()
                .map(|number| number.to_be_bytes().to_vec()),
            "a whole number of 32 bits",
        ),
        (KeyEncoding::Long, _) => (
            text()
                .parse::<i64>()
                .ok()
                .map(|number| number.to_be_bytes().to_vec()),
            "a whole number of 64 bits",
        ),
        (KeyEncoding::Uuid, _) => (canonical_uuid(&key.text), "a UUID"),
    };
    let Some(encoded) = encoded else {
        reject!(
            InvalidKey,
            "the key {} is not {expected}, which `key_encoding` asks for",
            quote(&key.text)
        )
    };
    Ok(encoded.into())
}

/// Java's `UUIDSerializer` writes `UUID.toString()`: lower case, with hyphens.
fn canonical_uuid(text: &[u8]) -> Option<Vec<u8>> {
    let mut canonical = text.to_ascii_lowercase();
    if canonical.len() == 32 {
        for place in UUID_HYPHENS {
            canonical.insert(place, b'-');
        }
    }
    let fits = |(place, byte): (usize, &u8)| {
        if UUID_HYPHENS.contains(&place) {
            *byte == b'-'
        } else {
            byte.is_ascii_hexdigit()
        }
    };
    (canonical.len() == 36 && canonical.iter().enumerate().all(fits)).then_some(canonical)
}

/// The digits of a key that is stored as an integer.
pub fn integer_text(encoding: KeyEncoding, key: &[u8]) -> Option<String> {
    match encoding {
        KeyEncoding::Int => Some(i32::from_be_bytes(key.try_into().ok()?).to_string()),
        KeyEncoding::Long => Some(i64::from_be_bytes(key.try_into().ok()?).to_string()),
        KeyEncoding::Text | KeyEncoding::Json | KeyEncoding::Uuid => None,
    }
}
