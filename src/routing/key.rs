//! An event's key: from the topic's template or pattern, or as the caller gave it.

use std::borrow::Cow;

use regex::bytes::Regex;

use super::{
    Fingerprint,
    subject::Subject,
    template::{KeyText, Template},
};
use crate::{
    config::{self, At, ConfigErrors, KeyEncoding},
    json::{self, Pointers},
    model::{ErrorCode, RequestError, quote, reject},
};

#[derive(Debug)]
pub struct Keying {
    pub(super) template: Option<Template>,
    pattern: Option<Regex>,
    encoding: KeyEncoding,
    optional: bool,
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
            .and_then(|text| errors.ok(&at.to("key"), Template::parse(text, pointers)));
        let pattern = topic
            .key_regex
            .as_ref()
            .and_then(|text| errors.ok(&at.to("key_regex"), super::regex(text)));
        let optional = topic.keyless == config::Keyless::RoundRobin;
        Self {
            template,
            pattern,
            encoding: topic.key_encoding.unwrap_or_default(),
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
            .map(|key| self.encode(key));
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
        match (derived.map(|key| self.encode(key)), explicit) {
            (Ok(derived), Some(explicit)) if derived != explicit => {
                reject!(
                    KeyMismatch,
                    "the key {} differs from {}, which the event gives",
                    quote(explicit),
                    quote(derived)
                )
            }
            (Ok(bytes), _) => Ok(Some(Key {
                bytes,
                from_template: true,
            })),
            (Err(error), explicit)
                if error.code == ErrorCode::MissingKey && (explicit.is_some() || self.optional) =>
            {
                Ok(explicit.map(|bytes| Key {
                    bytes,
                    from_template: false,
                }))
            }
            (Err(error), _) => Err(error.within("no key")),
        }
    }

    fn encodes_quotes(&self, key: &KeyText) -> bool {
        self.encoding == KeyEncoding::Json && key.is_string
    }

    fn encode<'a>(&self, key: KeyText<'a>) -> Cow<'a, [u8]> {
        if !self.encodes_quotes(&key) {
            return key.text;
        }
        let mut quoted = Vec::with_capacity(key.text.len() + 2);
        json::write_string(&mut quoted, &key.text);
        Cow::Owned(quoted)
    }

    /// The text that key bytes stand for.
    pub(super) fn decode<'a>(&self, key: &'a [u8]) -> Cow<'a, [u8]> {
        (self.encoding == KeyEncoding::Json)
            .then(|| json::string(key))
            .flatten()
            .unwrap_or(Cow::Borrowed(key))
    }

    pub(super) fn describe(&self, print: &mut Fingerprint) {
        self.template
            .iter()
            .for_each(|template| print.add("key", template.to_string()));
        self.pattern
            .iter()
            .for_each(|pattern| print.add("key_regex", pattern.as_str()));
        print.add("key_encoding", config::word(self.encoding));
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
