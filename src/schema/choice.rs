//! Which schema a key or value gets: the one that the topic names, or one that a REST Proxy caller may choose.

use std::sync::Arc;

use super::{MAX_SCHEMA_BYTES, RegistryError, Schemas, Serializer, Versioned, cache::Question};
use crate::{
    config::{RegisteredSchema, Role, SchemaType, SubjectVersion, TopicSchemas, Version},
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
    TopicName,
    RecordName,
    TopicRecordName,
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

fn unavailable(what: String, error: RegistryError) -> RequestError {
    RequestError::new(
        ErrorCode::SchemaUnavailable,
        format!("no schema for {what}, since {error}"),
    )
}

impl Schemas {
    /// The schema that the file names.
    pub async fn configured(
        &self,
        topic: &str,
        role: Role,
        wanted: &SubjectVersion,
    ) -> Result<Arc<Versioned>, RequestError> {
        let question = Question::Version {
            subject: wanted.subject(topic, role),
            version: wanted.version,
            message: wanted.message.clone(),
        };
        let place = || {
            format!(
                "version {} of the subject `{}`",
                wanted.version,
                wanted.subject(topic, role)
            )
        };
        self.get(question, true)
            .await
            .map_err(|error| unavailable(place(), error))
    }

    /// For reading a record back.
    pub async fn by_id(&self, id: u32) -> Result<Arc<Versioned>, RegistryError> {
        self.get(
            Question::Id {
                id,
                subject: None,
                message: None,
            },
            false,
        )
        .await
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
        let subject = subject(topic, &own_subject, choice)?;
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
            (Which::Id(id), _) => Question::Id {
                id: *id,
                subject: configured.map(|_| subject),
                message,
            },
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
            .get(question, false)
            .await
            .map_err(|error| match error {
                RegistryError::Unreachable(_) | RegistryError::Denied(_) => {
                    unavailable(format!("the {role}"), error)
                }
                _ => RequestError::new(
                    ErrorCode::InvalidSchema,
                    format!("the {role}'s schema cannot be used, since {error}"),
                ),
            })?;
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

fn subject(topic: &str, own_subject: &str, choice: &Choice) -> Result<String, RequestError> {
    if matches!(&choice.which, Which::Text(text) if text.len() > MAX_SCHEMA_BYTES) {
        reject!(
            InvalidSchema,
            "the {}'s schema is over the limit of {MAX_SCHEMA_BYTES} bytes",
            choice.role
        );
    }
    let prefix = match (&choice.naming, &choice.which) {
        (Naming::Subject(subject), _) if subject.len() > MAX_SUBJECT_BYTES => {
            reject!(
                InvalidSchema,
                "`subject` is over the limit of {MAX_SUBJECT_BYTES} bytes"
            )
        }
        (Naming::Subject(subject), _) => return Ok(subject.clone()),
        (Naming::TopicName, _) | (_, Which::Id(_)) => return Ok(own_subject.to_owned()),
        (Naming::RecordName, _) => String::new(),
        (Naming::TopicRecordName, _) => format!("{topic}-"),
    };
    let Which::Text(text) = &choice.which else {
        reject!(
            InvalidSchema,
            "a `subject_name_strategy` by record needs `schema` or `schema_id`"
        )
    };
    let schema = RegisteredSchema {
        id: 0,
        schema_type: choice.schema_type.unwrap_or_default(),
        text: text.clone(),
        references: Vec::new(),
    };
    match Serializer::compile(&schema, None)
        .as_ref()
        .map(Serializer::record_name)
    {
        Ok(Some(name)) => Ok(prefix + name),
        Ok(None) => reject!(
            InvalidSchema,
            "the {}'s schema names no record to take the subject from",
            choice.role
        ),
        Err(cause) => reject!(
            InvalidSchema,
            "the {}'s schema is not valid: {}",
            choice.role,
            quote(cause)
        ),
    }
}
