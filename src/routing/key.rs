//! An event's key: from the topic's template or pattern, or as the caller gave it.

use std::borrow::Cow;

use regex::bytes::Regex;

use super::{
    Fingerprint, key_encoding,
    key_schema::KeySchema,
    subject::Subject,
    template::{KeyKind, KeyText, Template},
};
use crate::{
    config::{self, At, ConfigErrors, KeyEncoding},
    json::{self, Pointers},
    model::{ErrorCode, RequestError, quote, reject},
    schema::Serializer,
};

#[derive(Debug)]
pub struct Keying {
    pub(super) template: Option<Template>,
    pattern: Option<Regex>,
    encoding: KeyEncoding,
    schema: KeyFraming,
    optional: bool,
    reads_caller: bool,
}

#[derive(Debug)]
enum KeyFraming {
    None,
    /// The file names this subject and version, and the registry has not been asked yet. No event is routed so.
    Wanted(String),
    Known(KeySchema),
}

#[derive(Debug)]
pub struct Key<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// Whether the template's parts were all read from the event, so that rules may read them too.
    pub from_template: bool,
}

impl Keying {
    pub fn build(
        topic: &config::Topic,
        at: &At,
        pointers: &mut Pointers,
        errors: &mut ConfigErrors,
    ) -> Self {
        if topic.key.is_some() && topic.key_regex.is_some() {
            errors.add(
                &at.to("key_regex"),
                "`key` and `key_regex` both give the key; keep one",
            );
        }
        let template = topic
            .key
            .as_ref()
            .and_then(|text| errors.ok(&at.to("key"), Template::parse_key(text, pointers)));
        let pattern = topic
            .key_regex
            .as_ref()
            .and_then(|text| errors.ok(&at.to("key_regex"), super::regex(text)));
        let schema = match (&topic.schema.key, &topic.schema.key_schema) {
            (None, _) => KeyFraming::None,
            (Some(wanted), None) => KeyFraming::Wanted(serde_json::json!(wanted).to_string()),
            (Some(wanted), Some(registered)) => {
                let compiled = errors.ok(
                    &at.to("schema"),
                    Serializer::compile(registered, wanted.message.as_deref()),
                );
                compiled.map_or(KeyFraming::None, |serializer| {
                    KeyFraming::Known(KeySchema::new(serializer))
                })
            }
        };
        let optional = topic.keyless == config::Keyless::RoundRobin;
        let reads_caller = template.as_ref().is_some_and(Template::reads_caller);
        if reads_caller && optional {
            errors.add(&at.to("keyless"), "an event without a key would belong to no caller, and could repeat another's id; remove this");
        }
        if reads_caller && topic.is_entrance() {
            errors.add(&at.to("key"), "a caller could go round the entrance; put a key with `caller:` in the entry of its destinations");
        }
        Self {
            reads_caller,
            template,
            pattern,
            encoding: topic.key_encoding.unwrap_or_default(),
            schema,
            optional,
        }
    }

    pub fn is_derived(&self) -> bool {
        self.template.is_some() || self.pattern.is_some()
    }

    pub fn key<'a>(
        &self,
        explicit: Option<KeyText<'a>>,
        subject: &Subject<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Option<Key<'a>>, RequestError> {
        let explicit = explicit
            .filter(|key| !key.text.is_empty())
            .map(|key| self.encode(key))
            .transpose()?;
        if let (true, Some(template), Some(caller)) =
            (self.reads_caller, &self.template, subject.caller)
        {
            let text = explicit.as_deref().map(|key| self.decode(key));
            template
                .check_caller(caller, text.as_deref())
                .map_err(|error| error.within("the key"))?;
        }
        let derived = match (&self.template, &self.pattern) {
            (Some(template), _) => template.render(subject, scratch),
            (_, Some(pattern)) => matched(pattern, subject.value.unwrap_or_default()),
            _ => {
                return Ok(explicit.map(|bytes| Key {
                    bytes,
                    from_template: false,
                }));
            }
        };
        let derived = match derived {
            Ok(derived) => self.encode(derived)?,
            Err(error)
                if error.code == ErrorCode::MissingKey && (explicit.is_some() || self.optional) =>
            {
                return Ok(explicit.map(|bytes| Key {
                    bytes,
                    from_template: false,
                }));
            }
            Err(error) => return Err(error.within("no key")),
        };
        if let Some(explicit) = explicit.filter(|explicit| *explicit != derived) {
            reject!(
                KeyMismatch,
                "the key {} differs from {}, which the event gives",
                quote(self.shown(&explicit)),
                quote(self.shown(&derived))
            );
        }
        Ok(Some(Key {
            bytes: derived,
            from_template: true,
        }))
    }

    /// Whether the key that `subject` gives is a JSON string. An entrance tells its destination, whose
    /// `key_encoding` may depend on it.
    pub fn derived_kind(&self, subject: &Subject) -> KeyKind {
        let mut joined = Vec::new();
        let rendered = self
            .template
            .as_ref()
            .and_then(|template| template.render(subject, &mut joined).ok());
        rendered.map_or(KeyKind::String, |key| key.kind)
    }

    pub fn encode<'a>(&self, key: KeyText<'a>) -> Result<Cow<'a, [u8]>, RequestError> {
        match &self.schema {
            KeyFraming::Known(schema) => schema.encode(key),
            KeyFraming::None | KeyFraming::Wanted(_) => key_encoding::encode(self.encoding, key),
        }
    }

    /// Equal where texts become the same bytes.
    pub(super) fn encoding_name(&self) -> String {
        match &self.schema {
            KeyFraming::Known(schema) => schema.head(),
            KeyFraming::None | KeyFraming::Wanted(_) => config::word(self.encoding),
        }
    }

    pub fn has_schema(&self) -> bool {
        !matches!(self.schema, KeyFraming::None)
    }

    /// The text of a key that is not stored as text: an integer's digits, or what its schema decodes it to.
    pub fn text_of_binary(&self, key: &[u8]) -> Option<Vec<u8>> {
        match &self.schema {
            KeyFraming::Known(schema) => schema.text(key),
            _ => key_encoding::integer_text(self.encoding, key).map(String::into_bytes),
        }
    }

    /// A key as rules test it and people read it.
    pub fn shown<'a>(&self, key: &'a [u8]) -> Cow<'a, [u8]> {
        self.text_of_binary(key).map_or(key.into(), Cow::Owned)
    }

    /// The text that key bytes stand for.
    pub(super) fn decode<'a>(&self, key: &'a [u8]) -> Cow<'a, [u8]> {
        match self.encoding {
            KeyEncoding::Json => json::string(key).unwrap_or(key.into()),
            _ => self.shown(key),
        }
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        for template in self.template.iter() {
            print.add("key", template.to_string());
        }
        for pattern in self.pattern.iter() {
            print.add("key_regex", pattern.as_str());
        }
        print.add("key_encoding", config::word(self.encoding));
        match &self.schema {
            KeyFraming::None => {}
            KeyFraming::Wanted(subject_version) => print.add("key_schema", subject_version),
            KeyFraming::Known(schema) => print.add("key_schema_head", schema.head()),
        }
    }
}

fn matched<'a>(pattern: &Regex, value: &'a [u8]) -> Result<KeyText<'a>, RequestError> {
    let group = usize::from(pattern.captures_len() > 1);
    match pattern
        .captures(value)
        .and_then(|groups| groups.get(group))
        .filter(|found| !found.is_empty())
    {
        Some(found) => Ok(KeyText::string(found.as_bytes())),
        None => reject!(
            MissingKey,
            "key_regex `{pattern}` finds nothing in {}",
            quote(value)
        ),
    }
}
