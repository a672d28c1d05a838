//! How to reach the cluster, as the file says it.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use rdkafka::ClientConfig;

use super::{
    Address,
    oauth::TokenSource,
    properties::{self, Checked},
};
use crate::config::{self, At, Compression, ConfigErrors};

#[derive(Clone)]
pub struct ClientSettings {
    bootstrap: Vec<Address>,
    properties: BTreeMap<String, String>,
    compression: Compression,
    tokens: Option<Arc<TokenSource>>,
    hash: u64,
}

impl ClientSettings {
    pub fn build(kafka: &config::Kafka, errors: &mut ConfigErrors) -> Self {
        let at = At::top("kafka");
        let bootstrap: Vec<_> = kafka
            .brokers
            .iter()
            .flat_map(|list| list.split([',', ' ']))
            .filter_map(Address::parse)
            .collect();
        if bootstrap.is_empty() && !errors.is_incomplete(&at.to("brokers")) {
            errors.add(
                &at.to("brokers"),
                "list at least one broker, as `host:port`",
            );
        }

        let at = at.to("properties");
        let mut given: BTreeMap<_, _> = kafka
            .properties
            .iter()
            .map(|(name, value)| (name.clone(), value.0.clone()))
            .collect();
        let mut hashed =
            format!("{given:?}{bootstrap:?}{}", config::word(kafka.compression)).into_bytes();
        let tokens = TokenSource::take_from(&mut given, &at, errors).map(Arc::new);
        let mut accepted: BTreeMap<_, _> = properties::DEFAULTS
            .iter()
            .map(|&(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        for (name, mut value) in given {
            match errors.ok(&at.to(&name), properties::check(&name, &value)) {
                Some(Checked::PassedOn) => {}
                Some(Checked::WithoutEffect(why)) => {
                    errors.add_ambiguity(&at.to(&name), format!("`{name}` has no effect: {why}"));
                    continue;
                }
                Some(Checked::AlwaysSo) | None => continue,
            }
            if name.starts_with("ssl.") && name.ends_with(".location") && value != "probe" {
                let resolved = errors.resolve(Path::new(&value));
                if !resolved.is_dir() {
                    hashed.extend(
                        errors
                            .read(&at.to(&name), Path::new(&value))
                            .unwrap_or_default(),
                    );
                }
                value = resolved.to_string_lossy().into_owned();
            }
            accepted.insert(name, value);
        }
        accepted.insert("bootstrap.servers".into(), kafka.brokers.join(","));
        Self {
            bootstrap,
            properties: accepted,
            compression: kafka.compression,
            tokens,
            hash: xxhash_rust::xxh3::xxh3_64(&hashed),
        }
    }

    /// Changes with any setting, and with the content of any file that a setting names.
    pub fn hash(&self) -> u64 {
        self.hash
    }

    pub(super) fn bootstrap(&self) -> &[Address] {
        &self.bootstrap
    }

    pub(super) fn compression(&self) -> Compression {
        self.compression
    }

    pub(super) fn tokens(&self) -> Option<Arc<TokenSource>> {
        self.tokens.clone()
    }

    pub(super) fn for_librdkafka(&self) -> ClientConfig {
        let mut config: ClientConfig = self.properties.clone().into_iter().collect();
        config.set("allow.auto.create.topics", "false");
        config
    }
}
