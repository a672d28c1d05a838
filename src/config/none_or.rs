//! Settings that are either the word `none` or a map.

use std::fmt;

use serde::{Deserialize, de};

/// Written by hand because an untagged enum would hide which setting inside the map is wrong.
pub struct NoneOr<T> {
    pub expected: &'static str,
    /// What a setting without a value means, if that is allowed.
    pub if_empty: Option<T>,
}

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for NoneOr<T> {
    type Value = Option<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "`none`, or a map with {}", self.expected)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        match self.if_empty {
            Some(settings) => Ok(Some(settings)),
            None => Err(E::invalid_type(de::Unexpected::Unit, &self)),
        }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        match text {
            "none" => Ok(None),
            _ => Err(E::invalid_value(de::Unexpected::Other("other text"), &self)),
        }
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(de::value::MapAccessDeserializer::new(map)).map(Some)
    }
}
