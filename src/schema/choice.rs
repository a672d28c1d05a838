//! Which schema a key or value gets: the one that the topic names, or one that a REST Proxy caller may choose.

use std::sync::Arc;

use super::{
    MAX_SCHEMA_BYTES, RegistryError, Schemas, Versioned,
    cache::{Question, compile},
    registry::split_context,
};
use crate::{
    config::{
        RegisteredSchema, Role, SchemaType, SubjectNameStrategy, SubjectVersion, TopicSchemas,
        Version,
    },
    model::{ErrorCode, RequestError, quote, reject},
};

const MAX_SUBJECT_BYTES: usize = 1024;

/// What a REST Proxy caller says about a schema.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub role: Role,
    /// The format that the caller says that its data is in.
    pub schema_type: Option<SchemaType>,
    pub naming: Naming,
    pub which: Which,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Naming {
    /// The topic's strategy applies.
    Unstated,
    Strategy(SubjectNameStrategy),
    Subject(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Which {
    /// The version that the topic names, or else the latest.
    Unstated,
    Version(u32),
    Id(u32),
    Text(String),
}

/// Asking again helps unless the schema itself is at fault. A write rule counts as the file's fault, since its events
/// must not go to a dead-letter topic in clear.
fn unavailable(what: String, error: RegistryError) -> RequestError {
    let code = match error {
        RegistryError::Unusable(_) => ErrorCode::InvalidSchema,
        _ => ErrorCode::SchemaUnavailable,
    };
    RequestError::new(code, format!("no schema for {what}, since {error}"))
}

/// The same for a schema that the caller names, who may have named one that does not exist.
fn unusable(role: Role, error: RegistryError) -> RequestError {
    match error {
        RegistryError::Unreachable(_) | RegistryError::Denied(_) => {
            unavailable(format!("the {role}"), error)
        }
        _ => RequestError::new(
            ErrorCode::InvalidSchema,
            format!("the {role}'s schema cannot be used, since {error}"),
        ),
    }
}

fn version_of(topic: &str, role: Role, wanted: &SubjectVersion) -> Question {
    Question::Version {
        subject: wanted.subject(topic, role),
        version: wanted.version,
        message: wanted.message.clone(),
    }
}

impl Schemas {
    /// Keeps the schemas of these topics whatever else callers ask for, and forgets those of topics that have stopped.
    pub fn keep_for<'a>(&self, topics: impl Iterator<Item = (&'a str, &'a TopicSchemas)>) {
        let questions = topics.flat_map(|(topic, settings)| {
            [Role::Key, Role::Value].map(|role| Some(version_of(topic, role, settings.of(role)?)))
        });
        self.pin(questions.flatten().collect());
    }

    /// The schema that the file names.
    pub async fn configured(
        &self,
        topic: &str,
        role: Role,
        wanted: &SubjectVersion,
    ) -> Result<Arc<Versioned>, RequestError> {
        let place = || {
            format!(
                "version {} of the subject `{}`",
                wanted.version,
                wanted.subject(topic, role)
            )
        };
        self.get(version_of(topic, role, wanted))
            .await
            .map_err(|error| unavailable(place(), error))
    }

    /// For reading a record back. The subject says which context the id is in.
    pub async fn by_id(&self, id: u32, subject: &str) -> Result<Arc<Versioned>, RegistryError> {
        let subject = subject.to_owned();
        self.get(Question::AnyId { id, subject }).await
    }

    /// A topic that names a subject takes only versions of that subject, and for its keys only the one version.
    pub async fn chosen(
        &self,
        topic: &str,
        settings: &TopicSchemas,
        choice: &Choice,
    ) -> Result<Arc<Versioned>, RequestError> {
        let role = choice.role;
        let configured = settings.of(role);
        let own_subject = configured.cloned().unwrap_or_default().subject(topic, role);
        let strategy = match choice.naming {
            Naming::Strategy(stated) => stated,
            _ if configured.is_some() => SubjectNameStrategy::TopicName,
            _ => settings.subject_name_strategy,
        };
        let subject = self.subject(topic, &own_subject, strategy, choice).await?;
        if configured.is_some() && subject != own_subject {
            reject!(
                InvalidSchema,
                "the topic takes only {role}s of the subject `{own_subject}`, and not of {}",
                quote(subject)
            );
        }
        let message = configured.and_then(|configured| configured.message.clone());
        let question = match (&choice.which, configured) {
            (Which::Unstated, Some(configured)) => {
                return check_type(choice, self.configured(topic, role, configured).await?);
            }
            (Which::Unstated, None) => Question::Version {
                subject,
                version: Version::Latest,
                message,
            },
            (Which::Version(number), _) => Question::Version {
                subject,
                version: Version::Number(*number),
                message,
            },
            (&Which::Id(id), _) => {
                // Senders that have one schema for keys and values often register it only once.
                let other_role = if role == Role::Key {
                    Role::Value
                } else {
                    Role::Key
                };
                let is_free = configured.is_none() && subject == own_subject;
                let mut subjects = vec![subject];
                subjects.extend(is_free.then(|| format!("{topic}-{other_role}")));
                Question::Id {
                    id,
                    subjects,
                    message,
                }
            }
            (Which::Text(text), _) => {
                // The right to one topic is no right to change the subjects of another.
                let is_topics =
                    subject == own_subject || !matches!(choice.naming, Naming::Subject(_));
                let is_fixed = role == Role::Key && configured.is_some();
                let may_register = settings.register && is_topics && !is_fixed;
                Question::Text {
                    subject,
                    schema_type: choice.schema_type.unwrap_or_default(),
                    text: text.clone(),
                    may_register,
                    message,
                }
            }
        };
        let found = self
            .get(question)
            .await
            .map_err(|error| unusable(role, error))?;
        if let Some(fixed) = settings
            .key_schema
            .as_ref()
            .filter(|fixed| role == Role::Key && fixed.id != found.serializer.id)
        {
            reject!(
                InvalidSchema,
                "the topic's keys have schema {}, and schema {} would move them",
                fixed.id,
                found.serializer.id
            );
        }
        check_type(choice, found)
    }

    async fn subject(
        &self,
        topic: &str,
        own_subject: &str,
        strategy: SubjectNameStrategy,
        choice: &Choice,
    ) -> Result<String, RequestError> {
        let role = choice.role;
        if matches!(&choice.which, Which::Text(text) if text.len() > MAX_SCHEMA_BYTES) {
            reject!(
                InvalidSchema,
                "the {role}'s schema is over the limit of {MAX_SCHEMA_BYTES} bytes"
            );
        }
        let prefix = match (&choice.naming, strategy) {
            (Naming::Subject(subject), _) if subject.len() > MAX_SUBJECT_BYTES => {
                reject!(
                    InvalidSchema,
                    "`subject` is over the limit of {MAX_SUBJECT_BYTES} bytes"
                )
            }
            (Naming::Subject(subject), _) => return Ok(subject.clone()),
            (_, SubjectNameStrategy::TopicName) => return Ok(own_subject.to_owned()),
            (_, SubjectNameStrategy::RecordName) => String::new(),
            (_, SubjectNameStrategy::TopicRecordName) => format!("{topic}-"),
        };
        let serializer = match &choice.which {
            Which::Id(id) => self
                .by_id(*id, own_subject)
                .await
                .map(|found| found.serializer.clone()),
            Which::Text(text) => {
                let unregistered = RegisteredSchema {
                    id: 0,
                    schema_type: choice.schema_type.unwrap_or_default(),
                    text: text.clone(),
                    references: Vec::new(),
                };
                compile(unregistered, None).await
            }
            Which::Unstated | Which::Version(_) => {
                reject!(
                    InvalidSchema,
                    "a `subject_name_strategy` by record needs `schema` or `schema_id`"
                )
            }
        };
        let serializer = serializer.map_err(|error| unusable(role, error))?;
        let Some(name) = serializer.record_name() else {
            reject!(
                InvalidSchema,
                "the {role}'s schema names no record to take the subject from"
            )
        };
        Ok(match split_context(own_subject) {
            ("", _) => prefix + name,
            (context, _) => format!(":.{context}:{prefix}{name}"),
        })
    }
}

fn check_type(choice: &Choice, found: Arc<Versioned>) -> Result<Arc<Versioned>, RequestError> {
    let actual = found.serializer.schema_type;
    if let Some(stated) = choice.schema_type.filter(|stated| *stated != actual) {
        reject!(
            InvalidSchema,
            "the {} is sent as {stated:?}, but schema {} is {actual:?}",
            choice.role,
            found.serializer.id
        );
    }
    Ok(found)
}
