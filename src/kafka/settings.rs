//! How to reach the cluster, as the file says it.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use rdkafka::ClientConfig;

use super::{
    Address,
    oauth::{Issuer, TokenSource},
    oidc::Grant,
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
        let mut issuer = Grant::take_from(&mut given, &at, errors).map(Issuer::Oidc);
        if let Some(aws) = &kafka.aws_iam {
            hashed.extend(aws.region.as_bytes());
            apply_aws_iam(aws, issuer.is_some(), &mut given, errors);
            issuer = Some(Issuer::AwsIam {
                region: aws.region.clone(),
            });
        }
        let tokens = issuer.map(|issuer| Arc::new(TokenSource::new(issuer)));
        let mut accepted: BTreeMap<_, _> = properties::DEFAULTS
            .iter()
            .map(|&(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        for (name, mut value) in given {
            match errors.ok(&at.to(&name), properties::check(&name, &value)) {
                Some(Checked::PassedOn) => {}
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

/// MSK takes IAM only as OAUTHBEARER over TLS, so the file need not say so.
fn apply_aws_iam(
    aws: &config::AwsIam,
    has_other_issuer: bool,
    properties: &mut BTreeMap<String, String>,
    errors: &mut ConfigErrors,
) {
    let at = At::top("kafka").to("aws_iam");
    let is_legal = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let is_region = aws.region.contains('-') && aws.region.bytes().all(is_legal);
    if !is_region && !errors.is_incomplete(&at) {
        errors.add(&at.to("region"), "expected a region such as `eu-west-1`");
    }
    let protocol = properties
        .entry("security.protocol".into())
        .or_insert_with(|| "SASL_SSL".into());
    let uses_sasl = protocol.to_ascii_uppercase().starts_with("SASL_");
    let mechanisms = ["sasl.mechanism", "sasl.mechanisms"].map(|name| properties.remove(name));
    let has_other_mechanism = mechanisms
        .iter()
        .flatten()
        .any(|mechanism| !mechanism.eq_ignore_ascii_case("OAUTHBEARER"));
    properties.insert("sasl.mechanisms".into(), "OAUTHBEARER".into());
    if !uses_sasl || has_other_mechanism || has_other_issuer {
        errors.add(&at, "`properties` asks for another way to log in; remove `security.protocol` and the `sasl.` settings there");
    }
}
