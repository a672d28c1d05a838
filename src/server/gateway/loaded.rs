//! A configuration file, read and built into everything that needs no network.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use openssl::ssl::SslAcceptor;

use crate::{
    config::{self, At, Auth, Config, ConfigErrors, Role},
    kafka::{ClientSettings, TopicLimits},
    model::{ErrorCode, RequestError},
    replicas::owners::{self, OwnerSettings},
    schema::{RegistryClient, Schemas},
    server::auth::Authenticator,
    topics::TopicEntry,
    write::pipeline::{Pipeline, ReadFromRequests},
};

pub struct LoadedConfig {
    pub config: Config,
    /// The file's settings without their secrets.
    pub shown: serde_json::Value,
    /// By their names in the file.
    pub entries: BTreeMap<String, Arc<TopicEntry>>,
    pub auth: Option<Authenticator>,
    pub read_from_requests: ReadFromRequests,
    /// The entrances whose `destination` reads the caller.
    pub entrances_by_caller: Vec<Arc<TopicEntry>>,
    pub tls: Option<SslAcceptor>,
    pub admin_tls: Option<SslAcceptor>,
    pub kafka: ClientSettings,
    pub schemas: Option<Schemas>,
    /// Empty, but it knows the file's lines and inputs.
    pub errors: ConfigErrors,
}

/// Changes the settings between reading and building, as `keyway dev` does.
pub type Adjust = dyn Fn(&mut Config) + Send + Sync;

impl LoadedConfig {
    pub fn load(path: &Path, adjust: &Adjust) -> Result<Self, Box<ConfigErrors>> {
        let mut errors = ConfigErrors::new(path);
        match errors.ok(
            &At::default(),
            std::fs::read(path).map_err(|error| format!("cannot read the file: {error}")),
        ) {
            Some(content) => Self::build(&content, errors, adjust),
            None => Err(Box::new(errors)),
        }
    }

    pub fn build(
        content: &[u8],
        mut errors: ConfigErrors,
        adjust: &Adjust,
    ) -> Result<Self, Box<ConfigErrors>> {
        let Some(config::Parsed { mut config, shown }) = config::parse(content, &mut errors) else {
            return Err(Box::new(errors));
        };
        adjust(&mut config);
        config::validate(&config, &mut errors);
        let mut entries = BTreeMap::new();
        for (name, topic) in &config.topics {
            entries.insert(name.clone(), TopicEntry::build(name, topic, &mut errors));
        }
        // A faulty routing has no meaningful fingerprint.
        if errors.is_empty() {
            for (name, topic) in &config.topics {
                // With a key schema, the fingerprint is known only once the registry has given its id.
                if topic.schema.key.is_none() {
                    check_fingerprint(
                        topic,
                        &entries[name].pipeline,
                        &At::topic(name),
                        &mut errors,
                    );
                }
                check_destination(&config, &entries[name], &mut errors);
                require_fingerprint(&config, &entries[name], &mut errors);
            }
        }
        let auth = match &config.auth {
            Some(Auth::Callers(callers)) => Some(Authenticator::build(callers, &mut errors)),
            Some(Auth::None) | None => None,
        };
        for (name, entry) in &entries {
            if auth.is_none()
                && entry.pipeline.needs_caller()
                && !errors.is_incomplete(&At::top("auth"))
            {
                errors.add(
                    &At::topic(name),
                    "`caller:` and `caller_header` need `auth`, which says who the caller is",
                );
            }
        }
        let [tls, admin_tls] = [("tls", &config.tls), ("admin_tls", &config.admin_tls)]
            .map(|(name, tls)| super::tls::build(tls.as_ref()?, &At::top(name), &mut errors));
        owners::validate(&config, &mut errors);
        let kafka = ClientSettings::build(&config.kafka, &mut errors);
        let registry = config
            .schema_registry
            .as_ref()
            .and_then(|settings| RegistryClient::build(settings, &mut errors));
        if !errors.is_empty() {
            return Err(Box::new(errors));
        }
        let reads_caller = |entry: &&Arc<TopicEntry>| {
            entry
                .pipeline
                .destination()
                .is_some_and(|template| template.reads_caller())
        };
        Ok(Self {
            read_from_requests: ReadFromRequests::of(
                entries.values().map(|entry| &*entry.pipeline),
            ),
            entrances_by_caller: entries.values().filter(reads_caller).cloned().collect(),
            config,
            shown,
            entries,
            auth,
            tls,
            admin_tls,
            kafka,
            schemas: registry.map(Schemas::new),
            errors,
        })
    }

    /// The entry that serves `topic`, which may be any text that a caller has sent.
    pub fn entry_for(&self, topic: &str) -> Option<&Arc<TopicEntry>> {
        self.entries.get(self.config.entry_name(topic)?)
    }

    /// The entry with the schema of `topic`'s keys, if it has one.
    pub async fn with_key_schema(
        &self,
        entry: &Arc<TopicEntry>,
        topic: &str,
    ) -> Result<Arc<TopicEntry>, RequestError> {
        let (Some(wanted), Some(schemas)) = (&entry.settings.schema.key, &self.schemas) else {
            return Ok(entry.clone());
        };
        let found = schemas.configured(topic, Role::Key, wanted).await?;
        let unavailable = |cause: String| {
            RequestError::new(
                ErrorCode::TopicUnavailable,
                format!("the topic `{topic}` is unavailable: {cause}"),
            )
        };
        let entry = entry
            .with_key_schema(found.serializer.registered.clone(), &self.errors)
            .map_err(unavailable)?;
        let mut errors = self.errors.clone();
        check_fingerprint(
            &entry.settings,
            &entry.pipeline,
            &At::topic(&entry.name),
            &mut errors,
        );
        if errors.is_empty() {
            Ok(entry)
        } else {
            Err(unavailable(errors.to_string()))
        }
    }

    /// The entries that run from the start.
    pub fn listed(&self) -> BTreeMap<String, Arc<TopicEntry>> {
        let mut listed = self.entries.clone();
        listed.retain(|name, entry| !entry.settings.starts_on_demand(name));
        listed
    }

    /// Says whether the topic fits. It does not if it needs a partition that Kafka lacks, or records that Kafka may erase.
    pub fn compare(
        &self,
        name: &str,
        actual: u32,
        limits: &TopicLimits,
        errors: &mut ConfigErrors,
    ) -> bool {
        let Some(entry) = self.entry_for(name) else {
            return true;
        };
        let mut fits = true;
        if let Some(settings) = OwnerSettings::of(&entry.settings) {
            fits = errors
                .ok(
                    &At::topic(&entry.name).to("window"),
                    settings.spare_retention_ms(limits),
                )
                .is_some();
        }
        if let Some((partition, at)) = &entry.pipeline.router.highest
            && !entry.settings.follows_kafka()
            && *partition >= actual
        {
            let last = actual.saturating_sub(1);
            let topic = if entry.is_pattern() {
                format!("`{name}`")
            } else {
                "the topic".into()
            };
            errors.add(at, format!("this needs partition {partition}, but in Kafka {topic} has {actual}, numbered 0 to {last}"));
            fits = false;
        }
        fits
    }
}

/// Finds a `destination` that no event could fill in so that an entry serves it.
fn check_destination(config: &Config, entry: &TopicEntry, errors: &mut ConfigErrors) {
    let Some(template) = entry.pipeline.destination() else {
        return;
    };
    let at = At::topic(&entry.name).to("destination");
    let (prefix, mut texts) = template.fixed_texts();
    if let Some(text) = texts.find(|text| !config::is_legal_topic_name(&format!("x{text}"))) {
        return errors.add(&at, format!("`{text}` cannot be part of a topic's name"));
    }
    let could_match = |name: &String| match name.split_once('*') {
        Some((head, _)) => head.starts_with(prefix) || prefix.starts_with(head),
        None => name.starts_with(prefix),
    };
    if !config
        .topics
        .iter()
        .any(|(name, topic)| !topic.is_entrance() && could_match(name))
    {
        errors.add(
            &at,
            format!(
                "no entry serves such topics; add one, such as `\"{prefix}*\": {{partitions: 6}}`"
            ),
        );
    }
}

/// The routing's fingerprint, a hyphen, and one of how the topic is delivered.
fn long_fingerprint(topic: &config::Topic, pipeline: &Pipeline) -> String {
    format!(
        "{}-{}",
        pipeline.fingerprint,
        owners::delivery_fingerprint(topic)
    )
}

/// Where nothing else would notice that keys have moved, the file must say which routing it means.
fn require_fingerprint(config: &Config, entry: &TopicEntry, errors: &mut ConfigErrors) {
    let topic = &entry.settings;
    let at = At::topic(&entry.name);
    let needs_long = config.fleet.is_none() && topic.needs_owner();
    let is_pinned = |pinned: &config::Literal| !needs_long || pinned.0.contains('-');
    if topic.fingerprint.as_ref().is_some_and(is_pinned) {
        return;
    }
    let pin = match (&topic.schema.key, needs_long) {
        (Some(_), _) => {
            "pin a `fingerprint`; given any other, `keyway check` names the right one".to_owned()
        }
        (None, true) => format!(
            "pin `fingerprint: \"{}\"`",
            long_fingerprint(topic, &entry.pipeline)
        ),
        (None, false) => format!("pin `fingerprint: \"{}\"`", entry.pipeline.fingerprint),
    };
    if config.fleet.is_none() {
        errors.add(
            &at,
            format!("with `fleet: none`, nothing else guards its keys through a restart; {pin}"),
        );
    } else if let Some(pattern) = topic.outranking_table_pattern() {
        let at = at.to("cdc").to("tables").to(pattern);
        errors.add(&at, format!("this pattern moves rows that have a key without it; remove it to keep them where they are, or {pin}"));
    }
}

fn check_fingerprint(
    topic: &config::Topic,
    pipeline: &Pipeline,
    at: &At,
    errors: &mut ConfigErrors,
) {
    let Some(config::Literal(pinned)) = &topic.fingerprint else {
        return;
    };
    let long = long_fingerprint(topic, pipeline);
    let remedy = "so see `keyway plan` and pause the topic before you pin the new one";
    let for_routing = if topic.moves.is_some() {
        "so see `keyway plan`; once you pin the new one, they move live"
    } else {
        remedy
    };
    match pinned.split_once('-') {
        _ if *pinned == long || *pinned == pipeline.fingerprint => {}
        Some((routing, _)) if routing == pipeline.fingerprint => {
            errors.add(&at.to("fingerprint"), format!("`delivery`, `id`, `order_by` or `window` has changed, and the fingerprint is now {long}; keys may be reordered or written twice, {remedy}"));
        }
        Some(_) => errors.add(
            &at.to("fingerprint"),
            format!("the routing now has the fingerprint {long}; keys may move, {for_routing}"),
        ),
        None => errors.add(
            &at.to("fingerprint"),
            format!(
                "the routing now has the fingerprint {}; keys may move, {for_routing}",
                pipeline.fingerprint
            ),
        ),
    }
}
