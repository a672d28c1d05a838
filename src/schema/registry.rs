//! Requests to a schema registry with Confluent's API. Every one of them goes to the configured URL.

use std::{collections::HashSet, time::Duration};

use reqwest::{Certificate, Method, StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::MAX_SCHEMA_BYTES;
use crate::{
    config::{self, At, ConfigErrors, RegisteredSchema, SchemaType, Version},
    fetch,
    model::quote,
};

const TIMEOUT: Duration = Duration::from_secs(2);
const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";
/// A schema's text is escaped in an answer.
const MAX_ANSWER_BYTES: usize = 3 * MAX_SCHEMA_BYTES;
const MAX_REFERENCES: usize = 100;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RegistryError {
    #[error("the schema registry cannot be reached: {0}")]
    Unreachable(String),
    #[error("the schema registry denies it to the gateway: {0}")]
    Denied(String),
    #[error("the schema registry does not have it: {0}")]
    NotFound(String),
    #[error("the schema registry refuses it: {0}")]
    Refused(String),
    #[error("what the schema registry has cannot be used: {0}")]
    Unusable(String),
    #[error(
        "it has the write rule {0}, which Keyway does not run; if events may be stored without it, add it to `schema_registry.ignore_rules`"
    )]
    HasRule(String),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RuleSet {
    domain_rules: Option<Vec<Rule>>,
    encoding_rules: Option<Vec<Rule>>,
}

#[derive(Deserialize)]
struct Rule {
    name: Option<String>,
    mode: Option<String>,
    disabled: Option<bool>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    /// -1 stands for the latest.
    version: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    subject: Option<String>,
    id: Option<u32>,
    version: Option<u32>,
    schema: Option<String>,
    schema_type: Option<SchemaType>,
    references: Option<Vec<Reference>>,
    rule_set: Option<RuleSet>,
}

pub struct RegistryClient {
    client: reqwest::Client,
    url: Url,
    settings: config::SchemaRegistry,
}

impl RegistryClient {
    pub fn build(settings: &config::SchemaRegistry, errors: &mut ConfigErrors) -> Option<Self> {
        let at = At::top("schema_registry");
        if errors.is_incomplete(&at) {
            return None;
        }
        if settings.username.is_some() != settings.password.is_some() {
            errors.add(&at, "give `username` and `password` together");
        } else if settings.username.is_some() && settings.token.is_some() {
            errors.add(
                &at.to("token"),
                "give either `token`, or `username` and `password`",
            );
        }
        if settings.refresh.0 < Duration::from_millis(100) {
            errors.add(&at.to("refresh"), "must be at least 100ms");
        }
        let url = errors.ok(&at.to("url"), parse_url(settings))?;
        let mut builder = fetch::client_for(url.as_str(), TIMEOUT);
        if let Some(path) = &settings.ca {
            let pem = errors.read(&at.to("ca"), path)?;
            let certificates = Certificate::from_pem_bundle(&pem)
                .ok()
                .filter(|found| !found.is_empty());
            builder = builder.tls_certs_only(errors.ok(
                &at.to("ca"),
                certificates.ok_or("expected certificates in PEM"),
            )?);
        }
        if let Some(path) = &settings.identity {
            let identity = fetch::identity(&errors.read(&at.to("identity"), path)?);
            let identity =
                identity.map_err(|_| "expected a certificate and its private key in PEM");
            builder = builder.identity(errors.ok(&at.to("identity"), identity)?);
        }
        let client = errors.ok(&at, builder.build().map_err(fetch::describe))?;
        Some(Self {
            client,
            url,
            settings: settings.clone(),
        })
    }

    pub fn refresh_interval(&self) -> Duration {
        self.settings.refresh.0
    }

    /// With the version's number.
    pub async fn version(
        &self,
        subject: &str,
        version: Version,
    ) -> Result<(RegisteredSchema, Option<u32>), RegistryError> {
        let answer = self.get_version(subject, version).await?;
        let number = answer.version;
        Ok((self.with_references(answer, subject).await?, number))
    }

    /// Each context counts its own ids, and `subject` says which is meant.
    pub async fn by_id(&self, id: u32, subject: &str) -> Result<RegisteredSchema, RegistryError> {
        let answer = self
            .get_within(&["schemas", "ids", &id.to_string()], subject)
            .await?;
        let answer = Answer {
            id: Some(id),
            ..answer
        };
        self.with_references(answer, subject).await
    }

    /// Those of the default context.
    pub async fn subjects(&self) -> Result<HashSet<String>, RegistryError> {
        self.send(Method::GET, &["subjects"], None).await
    }

    /// Whether the schema with this id is a version of the subject, and which.
    pub async fn version_of(&self, id: u32, subject: &str) -> Result<Option<u32>, RegistryError> {
        #[derive(Deserialize)]
        struct Use {
            subject: String,
            version: u32,
        }
        let path = ["schemas", "ids", &id.to_string(), "versions"];
        let uses: Vec<Use> = self.get_within(&path, subject).await?;
        // Behind a URL that names a context, the registry answers with that context before each subject.
        let is_meant = |found: &&Use| {
            let (context, name) = split_context(&found.subject);
            let wanted = split_context(subject);
            (context, name) == wanted
                || (wanted == ("", name) && self.url.path().contains("/contexts/"))
        };
        Ok(uses.iter().find(is_meant).map(|found| found.version))
    }

    /// The id and the version that this text has under the subject.
    pub async fn look_up(
        &self,
        subject: &str,
        schema_type: SchemaType,
        text: &str,
    ) -> Result<(u32, Option<u32>), RegistryError> {
        let answer: Answer = self
            .send(
                Method::POST,
                &["subjects", subject],
                Some(body(schema_type, text)),
            )
            .await?;
        Ok((answer.id.ok_or_else(incomplete)?, answer.version))
    }

    pub async fn register(
        &self,
        subject: &str,
        schema_type: SchemaType,
        text: &str,
    ) -> Result<(u32, Option<u32>), RegistryError> {
        let answer: Answer = self
            .send(
                Method::POST,
                &["subjects", subject, "versions"],
                Some(body(schema_type, text)),
            )
            .await?;
        Ok((answer.id.ok_or_else(incomplete)?, answer.version))
    }

    /// Tries the right to register, with a text that no registry accepts as a schema.
    pub async fn check_may_register(&self, subject: &str) -> Result<(), RegistryError> {
        match self.register(subject, SchemaType::Avro, "{").await {
            Ok(_) | Err(RegistryError::Refused(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Tries the address and the credentials.
    pub async fn check_reachable(&self) -> Result<(), RegistryError> {
        match self
            .send::<Value>(Method::GET, &["schemas", "types"], None)
            .await
        {
            Ok(_) | Err(RegistryError::NotFound(_)) => Ok(()),
            // An older registry lacks that route.
            Err(RegistryError::Unreachable(_)) => self.subjects().await.map(drop),
            Err(error) => Err(error),
        }
    }

    async fn get_version(&self, subject: &str, version: Version) -> Result<Answer, RegistryError> {
        self.send(
            Method::GET,
            &["subjects", subject, "versions", &version.to_string()],
            None,
        )
        .await
    }

    /// Confluent's serializers run these. Without them, a field that is to be encrypted would be stored in clear.
    fn refuse_write_rules(&self, rules: RuleSet) -> Result<(), RegistryError> {
        for rule in [rules.domain_rules, rules.encoding_rules]
            .into_iter()
            .flatten()
            .flatten()
        {
            let name = rule.name.unwrap_or_default();
            let runs_on_write = rule.disabled != Some(true) && rule.mode.as_deref() != Some("READ");
            if runs_on_write && !self.ignored_rules().contains(&name) {
                return Err(RegistryError::HasRule(quote(name).to_string()));
            }
        }
        Ok(())
    }

    pub fn ignored_rules(&self) -> &[String] {
        &self.settings.ignore_rules
    }

    /// References are subjects of this registry, whatever their names look like.
    async fn with_references(
        &self,
        answer: Answer,
        subject: &str,
    ) -> Result<RegisteredSchema, RegistryError> {
        self.refuse_write_rules(answer.rule_set.unwrap_or_default())?;
        let text = answer.schema.ok_or_else(incomplete)?;
        let mut size = text.len();
        let mut references = Vec::new();
        let mut seen = HashSet::new();
        // Each has a reference's name and text, and those of its own that have yet to be read.
        let subject = answer
            .subject
            .as_deref()
            .filter(|own| own.starts_with(":."))
            .unwrap_or(subject);
        let mut open = vec![(None, in_context_of(subject, answer.references))];
        while let Some((_, unread)) = open.last_mut() {
            let Some(reference) = unread.pop() else {
                references.extend(open.pop().and_then(|(finished, _)| finished));
                continue;
            };
            if !seen.insert(reference.name.clone()) {
                continue;
            }
            if seen.len() > MAX_REFERENCES || size > MAX_SCHEMA_BYTES {
                let limits = format!(
                    "it is over the limits of {MAX_REFERENCES} references and {MAX_SCHEMA_BYTES} bytes"
                );
                return Err(RegistryError::Unusable(limits));
            }
            let version = reference
                .version
                .try_into()
                .map_or(Version::Latest, Version::Number);
            let referenced = self.get_version(&reference.subject, version).await?;
            let text = referenced.schema.ok_or_else(incomplete)?;
            size += text.len();
            open.push((
                Some((reference.name, text)),
                in_context_of(&reference.subject, referenced.references),
            ));
        }
        Ok(RegisteredSchema {
            id: answer.id.ok_or_else(incomplete)?,
            schema_type: answer.schema_type.unwrap_or_default(),
            text,
            references,
        })
    }

    async fn get_within<T: DeserializeOwned>(
        &self,
        path: &[&str],
        subject: &str,
    ) -> Result<T, RegistryError> {
        let mut url = self.url_of(path)?;
        url.query_pairs_mut().append_pair("subject", subject);
        self.send_to(Method::GET, url, None).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        body: Option<Value>,
    ) -> Result<T, RegistryError> {
        self.send_to(method, self.url_of(path)?, body).await
    }

    fn url_of(&self, path: &[&str]) -> Result<Url, RegistryError> {
        // A URL would drop these, and the request would reach another of the registry's routes.
        if path
            .iter()
            .any(|segment| matches!(*segment, "" | "." | ".."))
        {
            return Err(RegistryError::NotFound("no subject has such a name".into()));
        }
        let mut url = self.url.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(path);
        Ok(url)
    }

    async fn send_to<T: DeserializeOwned>(
        &self,
        method: Method,
        url: Url,
        body: Option<Value>,
    ) -> Result<T, RegistryError> {
        let mut request = self
            .client
            .request(method, url)
            .header("accept", format!("{MEDIA_TYPE}, application/json"));
        if let Some(body) = body {
            request = request
                .header("content-type", MEDIA_TYPE)
                .body(body.to_string());
        }
        if let Some(username) = &self.settings.username {
            request = request.basic_auth(
                username,
                self.settings.password.as_ref().map(config::Secret::expose),
            );
        }
        if let Some(token) = &self.settings.token {
            request = request.bearer_auth(token.expose().trim());
        }
        let response = request
            .send()
            .await
            .map_err(|error| RegistryError::Unreachable(fetch::describe(error)))?;
        let status = response.status();
        let body = fetch::body_within(response, MAX_ANSWER_BYTES).await;
        let body = body.map_err(|error| RegistryError::Unreachable(format!("{error:#}")))?;
        if status.is_success() {
            return serde_json::from_slice(&body).map_err(|error| {
                RegistryError::Unreachable(format!("the answer is not a registry's: {error}"))
            });
        }
        let explanation: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message: String = explanation["message"]
            .as_str()
            .unwrap_or_default()
            .chars()
            .filter(|c| !c.is_control())
            .take(300)
            .collect();
        let cause = if message.is_empty() {
            status.to_string()
        } else {
            message
        };
        Err(match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                RegistryError::Denied(status.to_string())
            }
            // The page of a proxy whose registry is down says nothing about the schema.
            _ if !explanation.is_object() => RegistryError::Unreachable(cause),
            StatusCode::NOT_FOUND => RegistryError::NotFound(cause),
            StatusCode::BAD_REQUEST | StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY => {
                RegistryError::Refused(cause)
            }
            _ => RegistryError::Unreachable(cause),
        })
    }
}

/// `:.eu:orders-value` is the subject `orders-value` of the context `eu`. The default context has no name.
pub fn split_context(subject: &str) -> (&str, &str) {
    let qualified = subject
        .strip_prefix(":.")
        .and_then(|rest| rest.split_once(':'));
    qualified.unwrap_or(("", subject))
}

/// A reference that names no context is in that of the subject which has it.
fn in_context_of(subject: &str, references: Option<Vec<Reference>>) -> Vec<Reference> {
    let (context, _) = split_context(subject);
    let mut references = references.unwrap_or_default();
    for reference in &mut references {
        if !context.is_empty() && !reference.subject.starts_with(":.") {
            reference.subject = format!(":.{context}:{}", reference.subject);
        }
    }
    references
}

fn parse_url(settings: &config::SchemaRegistry) -> Result<Url, &'static str> {
    let url = Url::parse(&settings.url)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("expected a URL such as `https://registry.example:8081`")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("give credentials as `username` and `password`, which are kept out of logs");
    }
    if settings.password.is_some() || settings.token.is_some() {
        fetch::secure_url(&settings.url)?;
    }
    Ok(url)
}

fn incomplete() -> RegistryError {
    RegistryError::Unreachable("its answer lacks the id or the schema".into())
}

/// Registries from before Protobuf and JSON Schema refuse `schemaType`.
fn body(schema_type: SchemaType, text: &str) -> Value {
    match schema_type {
        SchemaType::Avro => json!({"schema": text}),
        other => json!({"schema": text, "schemaType": other}),
    }
}
