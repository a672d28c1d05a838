//! The tenant that a key belongs to. It is read from the key alone, so that all of a key's events have the same.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Keying, Template};
use crate::{crypto::sha256, json::Pointers};

/// The places of the key template's parts that name a tenant. Without any, it is the whole key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TenantParts(Vec<usize>);

/// Stands for a tenant in the fleet topic, whose readers need not be allowed to read keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TenantId(#[serde(with = "const_hex")] [u8; 16]);

impl TenantId {
    /// A cryptographic hash, or one tenant could choose a name that gets another deferred.
    pub fn of(name: &[u8]) -> Self {
        Self(*sha256(name).first_chunk().expect("SHA-256 has 32 bytes"))
    }
}

impl TenantParts {
    pub fn of(by: &str, keying: &Keying) -> Result<Self, String> {
        let by = Template::parse_key(by, &mut Pointers::default())?;
        let Some(key) = &keying.template else {
            return Err(
                "this can name only parts of a `key` template; without one, leave it out".into(),
            );
        };
        let places = key
            .places_of(&by)
            .ok_or_else(|| format!("this can name only parts of the key, which is \"{key}\""))?;
        if key.has_adjacent_parts() {
            return Err("the key's parts touch, so nothing says where a tenant ends; put a separator between them".into());
        }
        Ok(Self(places))
    }

    /// `key` is as it is stored. Several parts are joined by dots.
    pub fn tenant<'a>(&self, keying: &Keying, key: &'a [u8]) -> Cow<'a, [u8]> {
        let text = keying.decode(key);
        let Some(template) = keying.template.as_ref().filter(|_| !self.0.is_empty()) else {
            return text;
        };
        if let (&[place], &Cow::Borrowed(text)) = (&self.0[..], &text) {
            return template.part_of(text, place).unwrap_or(text).into();
        }
        let parts: Option<Vec<_>> = self
            .0
            .iter()
            .map(|&place| template.part_of(&text, place))
            .collect();
        parts
            .map_or_else(|| text.to_vec(), |parts| parts.join(&b'.'))
            .into()
    }
}
