//! The part of `keyway check` that asks the schema registry.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    cli::print,
    config::{self, At, ConfigErrors, Role},
    server::gateway::LoadedConfig,
    topics::TopicEntry,
};

/// `topics` are the names in Kafka that the file serves.
pub async fn run(loaded: &LoadedConfig, topics: &[String], errors: &mut ConfigErrors) {
    let Some(schemas) = &loaded.schemas else {
        return;
    };
    if errors
        .ok(
            &At::top("schema_registry"),
            schemas.client.check_reachable().await,
        )
        .is_none()
    {
        return;
    }
    let exact_names = loaded
        .entries
        .keys()
        .filter(|name| !config::is_pattern(name));
    let names: BTreeSet<_> = topics.iter().chain(exact_names).collect();
    for name in names {
        if let Some(entry) = loaded.entry_for(name) {
            check_topic(loaded, entry, name, errors).await;
        }
    }
}

async fn check_topic(
    loaded: &LoadedConfig,
    entry: &Arc<TopicEntry>,
    name: &str,
    errors: &mut ConfigErrors,
) {
    let Some(schemas) = &loaded.schemas else {
        return;
    };
    let settings = &entry.settings.schema;
    let at = At::topic(&entry.name).to("schema");
    if let Some(wanted) = &settings.value {
        match schemas.configured(name, Role::Value, wanted).await {
            Ok(found) => print(format!(
                "{name}: values have schema {}, which is {:?}\n",
                found.serializer.id, found.serializer.schema_type
            )),
            Err(error) if settings.register => print(format!("note: {name}: {}\n", error.detail)),
            Err(error) => errors.add(&at.to("value"), error.detail),
        }
    }
    if settings.key.is_some()
        && let Some(complete) = errors.ok(
            &at.to("key"),
            loaded
                .with_key_schema(entry, name)
                .await
                .map_err(|error| error.detail),
        )
    {
        print(format!(
            "{name}: with the id of its key schema, fingerprint {}\n",
            complete.pipeline.fingerprint
        ));
    }
    if settings.register {
        let subject = settings
            .value
            .clone()
            .unwrap_or_default()
            .subject(name, Role::Value);
        let result = schemas.client.check_may_register(&subject).await;
        errors.ok(
            &at.to("register"),
            result.map_err(|error| format!("cannot register under `{subject}`, since {error}")),
        );
    }
}
