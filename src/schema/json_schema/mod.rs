//! JSON Schema. A value that fits is stored as it was sent, and a key in one fixed form.

mod adapt;
mod key;

use std::{error::Error, sync::Arc};

use jsonschema::{
    Draft, PatternOptions, Retrieve, Uri, Validator, error::ValidationErrorKind, json::JsonText,
};
use serde_json::{Value, json};

use super::{Misfit, check_json};
use crate::config::RegisteredSchema;

/// The schema is reached through a reference, since only the root is held to its draft's own schema. Java's
/// libraries take much that those forbid.
const ROOT: &str = "json-schema:///keyway-root.json";
/// For each regular expression.
const MAX_PATTERN_BYTES: usize = 2 << 20;

pub struct JsonSchema {
    validator: Arc<Validator<JsonText>>,
    /// Finds where a value fails in linear time. `None` if no such form of the schema could be made.
    explainer: Option<Arc<Validator<JsonText>>>,
    /// The schema first, and then its references.
    documents: Vec<(String, Value)>,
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

fn validator(
    documents: Vec<(String, Value)>,
    draft: Draft,
) -> Result<Arc<Validator<JsonText>>, String> {
    let patterns = PatternOptions::fancy_regex().size_limit(MAX_PATTERN_BYTES);
    let options = jsonschema::options_for::<JsonText>()
        .with_retriever(References(documents))
        .with_pattern_options(patterns)
        .with_draft(draft);
    let built = options.build(&json!({"$ref": ROOT}));
    built.map(Arc::new).map_err(|error| error.to_string())
}

impl JsonSchema {
    pub fn compile(schema: &RegisteredSchema) -> Result<Self, String> {
        let mut documents = vec![(ROOT.to_owned(), parse(&schema.text)?)];
        for (name, text) in &schema.references {
            documents.push((name.clone(), parse(text)?));
        }
        for (_, document) in &mut documents {
            adapt::from_java(document);
        }
        // Confluent's serializers assume this draft too.
        let draft = Draft::Draft7.detect(&documents[0].1);
        let checker = validator(documents.clone(), draft)?;
        let mut opaque = documents.clone();
        for (_, document) in &mut opaque {
            adapt::hide_alternatives(document);
        }
        // It fails where a `$ref` points into a list of alternatives.
        let explainer = if opaque == documents {
            Some(checker.clone())
        } else {
            validator(opaque, draft).ok()
        };
        Ok(Self {
            validator: checker,
            explainer,
            documents,
        })
    }

    pub fn title(&self) -> Option<&str> {
        self.documents[0].1["title"].as_str()
    }

    /// Whether equal values can differ in more than the escapes of one string.
    pub fn has_structure(&self) -> bool {
        !matches!(
            self.documents[0].1["type"].as_str(),
            Some("string" | "integer" | "boolean")
        )
    }

    pub fn encode(&self, json: &[u8], is_key: bool, out: &mut Vec<u8>) -> Result<(), Misfit> {
        check_json(json)?;
        let document = JsonText::parse(json).map_err(|error| Misfit::new(error.to_string()))?;
        if !self.validator.is_valid(document.root()) {
            let error = self
                .explainer
                .as_ref()
                .and_then(|explainer| explainer.validate(document.root()).err());
            let Some(error) = error else {
                return Err(Misfit::new("it is not valid under that schema"));
            };
            let cause = match error.kind() {
                ValidationErrorKind::Not { schema } => adapt::hidden_cause(schema),
                _ => None,
            };
            let mut misfit = Misfit::new(
                cause.map_or_else(|| error.masked_with("it").to_string(), str::to_owned),
            );
            misfit.path = error.instance_path().to_string();
            return Err(misfit);
        }
        if is_key {
            let root = &self.documents[0].1;
            return key::write(json.trim_ascii(), root, root, out).map_err(Misfit::new);
        }
        out.extend_from_slice(json.trim_ascii());
        Ok(())
    }
}
