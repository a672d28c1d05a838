//! How to reach the cluster.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, OnceLock},
};

use rdkafka::ClientConfig;

use super::{
    Health,
    connection::Connector,
    oauth::TokenSource,
    properties::{DEFAULTS, check},
};
use crate::config::{self, At, Compression, ConfigErrors};

#[derive(Clone)]
pub struct ClientSettings {
    properties: BTreeMap<String, String>,
    pub(super) compression: Compression,
    /// Stands for every setting and the contents of the files that they name.
    pub identity: u64,
    pub(super) tokens: Option<Arc<TokenSource>>,
    pub health: Arc<Health>,
    connector: OnceLock<Arc<Connector>>,
}

impl PartialEq for ClientSettings {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

impl ClientSettings {
    pub fn build(kafka: &config::Kafka, errors: &mut ConfigErrors) -> Self {
        let at = At::top("kafka");
        if kafka.brokers.is_empty() && !errors.is_incomplete(&at.to("brokers")) {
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
        let compression = config::word(kafka.compression);
        let mut identity = format!("{given:?}{:?}{compression}", kafka.brokers).into_bytes();
        let tokens = TokenSource::take_from(&mut given, &at, errors).map(Arc::new);
        given.retain(|name, value| errors.ok(&at.to(name), check(name, value)).unwrap_or(false));
        for (name, path) in given
            .iter_mut()
            .filter(|(name, _)| name.starts_with("ssl.") && name.ends_with(".location"))
        {
            let resolved = errors.resolve(Path::new(path));
            if path != "probe" && !resolved.is_dir() {
                identity.extend(
                    errors
                        .read(&at.to(name), Path::new(path))
                        .unwrap_or_default(),
                );
            }
            if path != "probe" {
                *path = resolved.to_string_lossy().into_owned();
            }
        }
        let mut properties: BTreeMap<_, _> = DEFAULTS
            .iter()
            .map(|&(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        properties.extend(given);
        properties.insert("bootstrap.servers".into(), kafka.brokers.join(","));
        Self {
            properties,
            compression: kafka.compression,
            identity: xxhash_rust::xxh3::xxh3_64(&identity),
            tokens,
            health: Arc::default(),
            connector: OnceLock::new(),
        }
    }

    /// What every writer connects by. It is made on first use, since that parses certificates and keys.
    pub fn connector(&self) -> anyhow::Result<Arc<Connector>> {
        if let Some(made) = self.connector.get() {
            return Ok(made.clone());
        }
        let made = Connector::new(self)?;
        Ok(self.connector.get_or_init(|| made).clone())
    }

    /// Settings for every librdkafka client.
    pub(super) fn settings(&self) -> ClientConfig {
        let mut settings: ClientConfig = self.properties.clone().into_iter().collect();
        settings.set_log_level(rdkafka::config::RDKafkaLogLevel::Debug);
        settings.set("allow.auto.create.topics", "false");
        settings
    }
}
