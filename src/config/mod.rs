//! The configuration file: its settings, and how they are parsed, checked and shown.
//!
//! The doc comments on the settings become the JSON Schema and the reference page.

mod auth;
mod cdc;
mod choice;
mod decode;
mod errors;
mod fleet;
mod gateway;
mod none_or;
mod overflow;
mod patterns;
mod redact;
mod routing;
mod schemas;
mod table_file;
mod topic;
mod tree;
mod validate;
mod values;

pub use auth::*;
pub use cdc::*;
pub use choice::word;
pub use errors::{At, ConfigErrors, Input};
pub use fleet::*;
pub use gateway::*;
pub use overflow::*;
pub use patterns::*;
pub use redact::is_sensitive;
pub use routing::*;
pub use schemas::*;
pub use table_file::TableFile;
pub use topic::*;
pub use validate::validate;
pub use values::{Literal, Secret, Size, Time};

pub struct Parsed {
    pub config: Config,
    /// The file's settings, safe to show.
    pub shown: serde_json::Value,
}

/// Reads what it can of `content`. The result is only fit for use while `errors` stays empty.
pub fn parse(content: &[u8], errors: &mut ConfigErrors) -> Option<Parsed> {
    let text = errors.ok(
        &At::default(),
        crate::text::utf8(content).map_err(|why| format!("the file {why}")),
    )?;
    let mut root = tree::parse(text)
        .map_err(|(line, message)| errors.add_at_line(line, message))
        .ok()?;
    root.prepare(&At::default(), errors);
    let shown = redact::redacted(&root);
    let mut config: Config = decode::decode(root, errors)?;
    for topic in config.topics.values_mut() {
        topic.add_implied_settings();
    }
    // `topics` is sorted by name, and of two patterns the one that comes first in the file wins.
    for name in shown["topics"]
        .as_object()
        .into_iter()
        .flat_map(|topics| topics.keys())
    {
        if is_pattern(name) && config.topics.contains_key(name) {
            config.patterns.push(name.clone());
        }
    }
    Some(Parsed { config, shown })
}

pub fn schema() -> serde_json::Value {
    schemars::schema_for!(Config).to_value()
}
