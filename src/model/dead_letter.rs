//! The headers of a dead letter.

use serde::{Deserialize, Serialize};

use super::{Claims, RequestError};

pub const ERROR_CODE_HEADER: &str = "keyway-error-code";
pub const ERROR_HEADER: &str = "keyway-error";
pub const LETTER_ID_HEADER: &str = "keyway-id";
pub const REQUEST_HEADER: &str = "keyway-request";
/// On each record that was made from a dead letter: that letter's topic, `@`, and its offset.
pub const REDRIVEN_HEADER: &str = "keyway-redriven";

/// What it takes to send a dead letter's value again. Dead letters keep this as JSON, so members may only be added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OriginalRequest {
    /// The topic or entrance that the request named.
    pub topic: String,
    pub route: Route,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Latin1>,
    /// The partition in a REST Proxy path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<u32>,
    /// The schemas that a REST Proxy v2 body named beside its records.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_schema_id: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_schema_id: Option<u32>,
    pub headers: Vec<(String, Latin1)>,
    pub caller: Claims,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    #[default]
    Events,
    Records,
    RestProxyV2,
    RestProxyV3,
}

/// Bytes as JSON text, one character for each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latin1(String);

impl Latin1 {
    pub fn of(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().map(char::from).collect())
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.chars().map(|character| character as u8).collect()
    }
}

/// Marks a request whose body is one dead letter.
#[derive(Clone, Debug)]
pub struct Redriven {
    /// The value of [`REDRIVEN_HEADER`].
    pub letter: String,
    pub request: OriginalRequest,
    /// Set where the letter has been refused again, and is only to be kept.
    pub refusal: Option<RequestError>,
}
