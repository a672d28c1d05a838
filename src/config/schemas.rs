//! Settings for the schema registry, and for the schemas of a topic.

use std::{borrow::Cow, fmt, path::PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{Secret, Time, choice::choice};

choice!(SubjectNameStrategy: TopicName, RecordName, TopicRecordName);

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SchemaRegistry {
    /// Where a registry with Confluent's API is. With credentials it must be `https`, or `http` on loopback. A change needs a restart.
    pub url: String,
    /// The user of Basic authentication.
    pub username: Option<String>,
    /// That user's password.
    pub password: Option<Secret>,
    /// A bearer token, in place of a user.
    pub token: Option<Secret>,
    /// A PEM file of the authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with a client certificate and its private key.
    pub identity: Option<PathBuf>,
    /// How often a subject that is in use is asked for its `latest` version.
    #[serde(default = "default_refresh")]
    pub refresh: Time,
    /// Names of data contract rules that need not run. Keyway runs none, so it refuses a schema with any other write rule, such as one that encrypts a field.
    #[serde(default)]
    pub ignore_rules: Vec<String>,
}

pub fn default_refresh() -> Time {
    Time::seconds(10)
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TopicSchemas {
    /// The schema that values are checked against and stored in. `{}` takes the defaults.
    pub value: Option<SubjectVersion>,
    /// The schema of keys. Its `version` is required, since a key's bytes begin with its schema's id.
    pub key: Option<SubjectVersion>,
    /// Registers the schemas that REST Proxy callers send.
    pub register: bool,
    /// Under which subjects REST Proxy callers' schemas must be, unless a v3 record says so itself.
    pub subject_name_strategy: SubjectNameStrategy,
    /// What the registry has answered for `key`.
    #[serde(skip)]
    pub key_schema: Option<RegisteredSchema>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SubjectVersion {
    /// The subject; `TOPIC-value` or `TOPIC-key` when unset.
    pub subject: Option<String>,
    /// A number, or `latest`.
    pub version: Version,
    /// For Protobuf, the message's full name; the file's first message when unset.
    pub message: Option<String>,
}

impl SubjectVersion {
    pub fn subject(&self, topic: &str, role: Role) -> String {
        self.subject
            .clone()
            .unwrap_or_else(|| format!("{topic}-{role}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Key,
    Value,
}

impl fmt::Display for Role {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Key => "key",
            Self::Value => "value",
        })
    }
}

impl TopicSchemas {
    pub fn of(&self, role: Role) -> Option<&SubjectVersion> {
        match role {
            Role::Key => self.key.as_ref(),
            Role::Value => self.value.as_ref(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum Version {
    #[default]
    Latest,
    Number(u32),
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.parse() {
            Ok(number @ 1..) => Ok(Self::Number(number)),
            _ if text == "latest" => Ok(Self::Latest),
            _ => Err("expected `latest`, or a version's number from 1"),
        }
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => out.write_str("latest"),
            Self::Number(number) => write!(out, "{number}"),
        }
    }
}

impl JsonSchema for Version {
    fn schema_name() -> Cow<'static, str> {
        "Version".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["latest"]}]})
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum SchemaType {
    #[default]
    Avro,
    Protobuf,
    Json,
}

/// A schema as the registry has it. The fleet topic stores a key's in this form.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct RegisteredSchema {
    pub id: u32,
    pub schema_type: SchemaType,
    pub text: String,
    /// The name and text of each schema that it needs, directly or not. Each comes after those that it needs itself.
    pub references: Vec<(String, String)>,
}
