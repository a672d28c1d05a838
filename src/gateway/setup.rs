//! A configuration file, read and built into everything that needs no network.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use crate::{
    auth::Authenticator,
    config::{self, At, Auth, Config, Faults},
    formats::Decoder,
    kafka::{Connection, TopicLimits},
    once::{self, Promises},
};

pub struct Setup {
    pub config: Config,
    /// The file's settings without their secrets.
    pub shown: serde_json::Value,
    pub decoders: BTreeMap<String, Arc<Decoder>>,
    pub auth: Option<Authenticator>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub admin_tls: Option<Arc<rustls::ServerConfig>>,
    pub connection: Connection,
    /// Empty, but it knows the file's lines and inputs.
    pub faults: Faults,
}

/// Changes the settings between reading and building, as `keyway dev` does.
pub type Adjust = dyn Fn(&mut Config) + Send + Sync;

impl Setup {
    pub fn load(path: &Path, adjust: &Adjust) -> Result<Self, Box<Faults>> {
        let mut faults = Faults::new(path);
        match faults.ok(
            &At::default(),
            std::fs::read(path).map_err(|error| format!("cannot read the file: {error}")),
        ) {
            Some(content) => Self::build(&content, faults, adjust),
            None => Err(Box::new(faults)),
        }
    }

    pub fn build(content: &[u8], mut faults: Faults, adjust: &Adjust) -> Result<Self, Box<Faults>> {
        let Some(config::Parsed { mut config, shown }) = config::parse(content, &mut faults) else {
            return Err(Box::new(faults));
        };
        adjust(&mut config);
        config::validate(&config, &mut faults);
        let mut decoders = BTreeMap::new();
        for (name, topic) in &config.topics {
            decoders.insert(
                name.clone(),
                Arc::new(Decoder::build(topic, &At::topic(name), &mut faults)),
            );
        }
        // A faulty routing has no meaningful fingerprint.
        if faults.is_empty() {
            for (name, topic) in &config.topics {
                let actual = &decoders[name].fingerprint;
                if topic
                    .fingerprint
                    .as_ref()
                    .is_some_and(|pinned| pinned.0 != *actual)
                {
                    let way_out = "keys may move, so see `keyway plan` and pause the topic before you pin the new one";
                    faults.add(
                        &At::topic(name).to("fingerprint"),
                        format!("the routing now has the fingerprint {actual}; {way_out}"),
                    );
                }
            }
        }
        let auth = match &config.auth {
            Some(Auth::Callers(callers)) => Some(Authenticator::build(callers, &mut faults)),
            Some(Auth::None) | None => None,
        };
        let [tls, admin_tls] = [("tls", &config.tls), ("admin_tls", &config.admin_tls)]
            .map(|(name, tls)| super::tls::build(tls.as_ref()?, &At::top(name), &mut faults));
        once::validate(&config, &mut faults);
        let connection = Connection::build(&config.kafka, &mut faults);
        if !faults.is_empty() {
            return Err(Box::new(faults));
        }
        Ok(Self {
            config,
            shown,
            decoders,
            auth,
            tls,
            admin_tls,
            connection,
            faults,
        })
    }

    /// Every topic that the gateway writes to, served or not.
    pub fn topic_names(&self) -> Vec<String> {
        let side = self
            .config
            .topics
            .values()
            .flat_map(config::Topic::side_topics)
            .map(|(_, name)| name.to_owned());
        let names: std::collections::BTreeSet<_> =
            self.config.topics.keys().cloned().chain(side).collect();
        names.into_iter().collect()
    }

    /// Adds a fault if the topic needs a partition that Kafka lacks, or records that Kafka may erase.
    pub fn compare(&self, name: &str, actual: u32, limits: &TopicLimits, faults: &mut Faults) {
        if let Some(promises) = self.config.topics.get(name).and_then(Promises::of) {
            faults.ok(&At::topic(name).to("window"), promises.fit(limits));
        }
        let highest = self
            .decoders
            .get(name)
            .and_then(|decoder| decoder.router.highest.as_ref());
        if let Some((partition, at)) = highest.filter(|(partition, _)| *partition >= actual) {
            faults.add(
                at,
                format!(
                    "this needs partition {partition}, but in Kafka the topic has {actual}, numbered 0 to {}",
                    actual.max(1) - 1
                ),
            );
        }
    }
}
