//! JSON Schema. A value that fits is stored as it was sent.

use std::error::Error;

use jsonschema::{Draft, Retrieve, Uri, Validator};
use serde_json::Value;

use super::{Misfit, check_json};
use crate::config::RegisteredSchema;

pub struct JsonSchema {
    validator: Validator,
    title: Option<String>,
}

/// The only place where `$ref` is looked up, so that no schema can make the gateway fetch a URL or read a file.
struct References(Vec<(String, Value)>);

impl Retrieve for References {
    fn retrieve(&self, uri: &Uri<String>) -> Result<Value, Box<dyn Error + Send + Sync>> {
        // A relative name has been resolved against the `$id` of the schema that uses it.
        let is_named = |name: &str| {
            uri.as_str() == name
                || uri
                    .as_str()
                    .ends_with(&format!("/{}", name.trim_start_matches(['.', '/'])))
        };
        let found = self
            .0
            .iter()
            .filter(|(name, _)| is_named(name))
            .max_by_key(|(name, _)| name.len());
        Ok(found
            .ok_or("it is not among the schema's references in the registry")?
            .1
            .clone())
    }
}

fn parse(text: &str) -> Result<Value, String> {
    check_json(text.as_bytes()).map_err(|misfit| misfit.cause)?;
    serde_json::from_str(text).map_err(|error| error.to_string())
}

impl JsonSchema {
    pub fn compile(schema: &RegisteredSchema) -> Result<Self, String> {
        let root = parse(&schema.text)?;
        let mut references = Vec::new();
        for (name, text) in &schema.references {
            references.push((name.clone(), parse(text)?));
        }
        let mut options = jsonschema::options().with_retriever(References(references));
        // Confluent's serializers assume this draft too.
        if root.get("$schema").is_none() {
            options = options.with_draft(Draft::Draft7);
        }
        Ok(Self {
            validator: options.build(&root).map_err(|error| error.to_string())?,
            title: root["title"].as_str().map(str::to_owned),
        })
    }

    pub fn title(&self) -> Option<&str> {
        self.title.as_deref()
    }

    pub fn encode(&self, json: &[u8], out: &mut Vec<u8>) -> Result<(), Misfit> {
        check_json(json)?;
        let value: Value =
            serde_json::from_slice(json).map_err(|error| Misfit::new(error.to_string()))?;
        if let Err(error) = self.validator.validate(&value) {
            return Err(Misfit {
                path: error.instance_path().to_string(),
                cause: error.masked_with("it").to_string(),
            });
        }
        out.extend_from_slice(json.trim_ascii());
        Ok(())
    }
}
