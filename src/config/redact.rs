//! Shows a file's settings without their secrets.

use serde_json::Value as Json;

use super::tree::{Node, Value};

pub const REDACTED: &str = "[redacted]";

/// Whether a setting or librdkafka property of this name holds a secret.
pub fn is_sensitive(name: &str) -> bool {
    let parts = [
        "password",
        "secret",
        "passphrase",
        "key.pem",
        "jaas",
        "oauthbearer.config",
        "oauthbearer.extensions",
    ];
    matches!(name, "token" | "sha256") || parts.iter().any(|part| name.contains(part))
}

/// References such as `${file:...}` stay as written, since any of them may stand for a secret.
pub fn redacted(node: &Node) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::Text { text, written } => written.as_ref().unwrap_or(text).as_str().into(),
        Value::List(items) => items.iter().map(|(_, item)| redacted(item)).collect(),
        Value::Map(entries) => Json::from_iter(entries.iter().map(|(name, entry)| {
            let hidden = is_sensitive(name) && matches!(entry.value, Value::Text { .. });
            (
                name.as_str(),
                if hidden {
                    REDACTED.into()
                } else {
                    redacted(entry)
                },
            )
        })),
    }
}
