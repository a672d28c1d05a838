//! Kinds of value that settings take.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

macro_rules! text_schema {
    ($type:ty, $name:literal, $schema:tt) => {
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                $name.into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

/// A length of time, such as `500ms`, `10s` or `10m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub std::time::Duration);
text_schema!(Time, "duration", { "type": "string" });

impl Time {
    pub const fn seconds(seconds: u64) -> Self {
        Self(std::time::Duration::from_secs(seconds))
    }
}

impl TryFrom<String> for Time {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // The bound keeps sums of instants from overflowing.
        let parsed = humantime::parse_duration(&text)
            .ok()
            .filter(|time| time.as_secs() <= 100 * 365 * 86_400);
        parsed
            .map(Self)
            .ok_or("expected a duration with its unit, such as `500ms`, `10s` or `10m`")
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        humantime::format_duration(time.0).to_string()
    }
}

/// A number of bytes, such as `4096`, `64KiB` or `1MB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(pub usize);
text_schema!(Size, "size", { "type": ["string", "integer"] });

const UNITS: [(&str, usize); 7] = [
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
    ("B", 1),
    ("kB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
];

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        let unit = if unit.is_empty() { "B" } else { unit.trim() };
        let factor = UNITS
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(unit));
        let bytes = number
            .parse::<usize>()
            .ok()
            .zip(factor)
            .and_then(|(number, unit)| number.checked_mul(unit.1));
        bytes
            .map(Self)
            .ok_or("expected a whole number of bytes, such as `4096`, `64KiB`, `16MiB` or `1GiB`")
    }
}

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Size> for String {
    fn from(Size(bytes): Size) -> Self {
        let (unit, factor) = UNITS
            .into_iter()
            .find(|(_, factor)| bytes % factor == 0)
            .unwrap_or(("B", 1));
        format!("{}{unit}", bytes / factor)
    }
}

/// Text that YAML may also spell as a number or a boolean. It is taken as written.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Literal(pub String);
text_schema!(Literal, "scalar", { "type": ["string", "number", "boolean"] });

/// Text that no log or message shows.
#[derive(Clone, PartialEq, Eq, Deserialize)]
pub struct Secret(String);
text_schema!(Secret, "secret", { "type": "string" });

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(super::redact::REDACTED)
    }
}
