//! The conditions of rules. Every test reads text, as a key does, so `7` and `"7"` go the same way.

use hashbrown::HashSet;
use regex::bytes::Regex;

use super::{
    Decimal, Fingerprint,
    key::{Key, Keying},
    subject::{Reading, Source, Subject},
};
use crate::{
    config::{self, At, ConfigErrors, Literal},
    json::Pointers,
};

#[derive(Debug)]
pub enum Condition {
    Key(Test),
    Value(Source, Test),
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
}

#[derive(Debug)]
pub enum Test {
    Equals(Vec<u8>),
    Among(HashSet<Vec<u8>>),
    Prefix(Vec<u8>),
    Regex(Regex),
    Range([Option<(Decimal, String)>; 2]),
    Exists(bool),
}

pub struct Builder<'a> {
    pub keying: &'a Keying,
    pub allow_split_keys: bool,
    pub pointers: &'a mut Pointers,
    pub errors: &'a mut ConfigErrors,
}

impl Builder<'_> {
    pub fn condition(&mut self, config: &config::Condition, at: &At) -> Option<Condition> {
        if self.errors.is_incomplete(at) {
            return None;
        }
        let sources = [
            config
                .field
                .as_ref()
                .map(|pointer| ("field", Source::field(pointer, self.pointers))),
            config
                .header
                .as_ref()
                .map(|name| ("header", Source::header(name))),
            config
                .ce
                .as_ref()
                .map(|name| ("ce", Source::attribute(name))),
            config
                .caller
                .as_ref()
                .map(|claim| ("caller", Source::caller(claim))),
        ];
        let others = [
            config.key.is_some(),
            config.all.is_some(),
            config.any.is_some(),
            config.not.is_some(),
        ];
        if sources.iter().flatten().count() + others.into_iter().filter(|&set| set).count() != 1 {
            self.errors
                .add(at, "a condition has exactly one of `key`, `field`, `header`, `ce`, `caller`, `all`, `any` and `not`");
            return None;
        }
        if let Some((setting, source)) = sources.into_iter().flatten().next() {
            let source = self.errors.ok(&at.to(setting), source)?;
            self.refuse_split(&source, &at.to(setting));
            return Some(Condition::Value(source, self.test(&config.test(), at)?));
        }
        if !self.tests(&config.test(), at).is_empty() {
            self.errors.add(
                at,
                "a test goes beside `field`, `header`, `ce` or `caller`, or inside `key: {...}`",
            );
        }
        match config {
            config::Condition {
                key: Some(test), ..
            } => self.test(test, &at.to("key")).map(Condition::Key),
            config::Condition { all: Some(all), .. } => {
                self.list(all, &at.to("all")).map(Condition::All)
            }
            config::Condition { any: Some(any), .. } => {
                self.list(any, &at.to("any")).map(Condition::Any)
            }
            _ => Some(Condition::Not(Box::new(
                self.condition(config.not.as_ref()?, &at.to("not"))?,
            ))),
        }
    }

    fn refuse_split(&mut self, source: &Source, at: &At) {
        let template = self.keying.template.as_ref();
        if !self.allow_split_keys
            && template.is_some_and(|template| {
                template.depends_on(source) && template.has_adjacent_parts()
            })
        {
            self.errors.add_unless_in_force(at, "two parts of the key have no text between them, so one key could meet this rule in two ways; test the key, or set `allow_split_keys: true`");
        }
        if !self.allow_split_keys && !template.is_some_and(|template| template.depends_on(source)) {
            let key = template
                .map(|template| format!(" `{template}`"))
                .unwrap_or_default();
            let cause = format!(
                "`{source}` is no fixed part of the key{key}, so one key could reach two partitions"
            );
            self.errors.add(
                at,
                format!("{cause}; test the key, or set `allow_split_keys: true`"),
            );
        }
    }

    fn list(&mut self, list: &[config::Condition], at: &At) -> Option<Vec<Condition>> {
        if list.is_empty() {
            self.errors.add(at, "list at least one condition");
        }
        let built: Vec<_> = list
            .iter()
            .enumerate()
            .map(|(index, item)| self.condition(item, &at.to(index)))
            .collect();
        built.into_iter().collect()
    }

    fn test(&mut self, config: &config::Test, at: &At) -> Option<Test> {
        let mut tests = self.tests(config, at);
        if tests.len() != 1 {
            let tests = "`equals`, `in`, `prefix`, `regex`, `range` and `exists`";
            self.errors.add(
                at,
                format!("give exactly one of {tests}; `all` combines several"),
            );
        }
        tests.pop()?
    }

    /// One entry for each test that is set; `None` where it is faulty.
    fn tests(&mut self, config: &config::Test, at: &At) -> Vec<Option<Test>> {
        let bytes = |literal: &Literal| literal.0.clone().into_bytes();
        let tests = [
            config
                .equals
                .as_ref()
                .map(|text| Some(Test::Equals(bytes(text)))),
            config
                .among
                .as_ref()
                .map(|list| Some(Test::Among(list.iter().map(bytes).collect()))),
            config
                .prefix
                .as_ref()
                .map(|text| Some(Test::Prefix(bytes(text)))),
            config.regex.as_ref().map(|text| {
                self.errors
                    .ok(&at.to("regex"), super::regex(text))
                    .map(Test::Regex)
            }),
            config
                .range
                .as_ref()
                .map(|bounds| self.errors.ok(&at.to("range"), range(bounds))),
            config.exists.map(|exists| Some(Test::Exists(exists))),
        ];
        tests.into_iter().flatten().collect()
    }
}

fn range(config: &config::Range) -> Result<Test, &'static str> {
    let bound = |bound: &Option<Literal>| {
        let parsed = bound
            .as_ref()
            .map(|Literal(text)| Some((Decimal::parse(text.as_bytes())?, text.clone())));
        parsed
            .map(|bound| bound.ok_or("`min` and `max` are decimal numbers"))
            .transpose()
    };
    match [bound(&config.min)?, bound(&config.max)?] {
        [None, None] => Err("give `min`, `max` or both"),
        [Some(min), Some(max)] if min.0 > max.0 => {
            Err("`min` is above `max`, so nothing can match")
        }
        bounds => Ok(Test::Range(bounds)),
    }
}

impl Test {
    fn passes(&self, reading: Reading) -> bool {
        match (self, reading.text().as_deref()) {
            (Test::Exists(wanted), _) => *wanted != matches!(reading, Reading::Absent),
            (_, None) => false,
            (Test::Equals(wanted), Some(text)) => text == wanted,
            (Test::Among(set), Some(text)) => set.contains(text),
            (Test::Prefix(prefix), Some(text)) => text.starts_with(prefix),
            (Test::Regex(regex), Some(text)) => regex.is_match(text),
            (Test::Range([min, max]), Some(text)) => Decimal::parse(text).is_some_and(|number| {
                min.as_ref().is_none_or(|min| min.0 <= number)
                    && max.as_ref().is_none_or(|max| number <= max.0)
            }),
        }
    }

    fn describe(&self, print: &mut Fingerprint) {
        match self {
            Test::Equals(text) => print.add("in", text),
            Test::Among(set) => {
                let mut sorted: Vec<_> = set.iter().collect();
                sorted.sort();
                for text in sorted {
                    print.add("in", text);
                }
            }
            Test::Prefix(prefix) => print.add("prefix", prefix),
            Test::Regex(regex) => print.add("regex", regex.as_str()),
            Test::Range(bounds) => bounds
                .iter()
                .for_each(|bound| print.add("range", bound.as_ref().map_or("", |b| &b.1))),
            Test::Exists(wanted) => print.add("exists", wanted.to_string()),
        }
    }
}

impl Condition {
    /// Fails with the source whose value cannot be known, as a tombstone's fields cannot.
    pub fn holds(
        &self,
        keying: &Keying,
        key: Option<&Key>,
        subject: &Subject,
    ) -> Result<bool, &Source> {
        match self {
            Condition::Key(test) => match key {
                Some(key) => Ok(test.passes(Reading::Text(&keying.shown(&key.bytes)))),
                None => Ok(test.passes(Reading::Absent)),
            },
            // A key has been checked to be its caller's, so it tells even for a tombstone.
            Condition::Value(Source::Caller(_), _)
                if let Some(holds) = self.holds_for_key(keying, key.map(|key| &*key.bytes)) =>
            {
                Ok(holds)
            }
            Condition::Value(source, test) => match (key, &keying.template) {
                (Some(key), Some(template)) if !key.from_template && template.is_only(source) => {
                    Ok(test.passes(Reading::Text(&keying.decode(&key.bytes))))
                }
                (Some(key), Some(template))
                    if !key.from_template && template.depends_on(source) =>
                {
                    Err(source)
                }
                _ if subject.value.is_none() && matches!(source, Source::Field(..)) => Err(source),
                (Some(key), Some(template)) if !template.is_only(source) => {
                    let passes = test.passes(source.read(subject));
                    // Of the events that share a key, only those that agree with its first reading may be placed.
                    match template.first_reading(&keying.decode(&key.bytes), source) {
                        Some(first)
                            if key.from_template && test.passes(Reading::Text(first)) != passes =>
                        {
                            Err(source)
                        }
                        _ => Ok(passes),
                    }
                }
                _ => Ok(test.passes(source.read(subject))),
            },
            Condition::Not(inner) => inner.holds(keying, key, subject).map(|holds| !holds),
            Condition::All(list) | Condition::Any(list) => {
                let decisive = matches!(self, Condition::Any(_));
                let mut result = Ok(!decisive);
                for condition in list {
                    match condition.holds(keying, key, subject) {
                        Ok(holds) if holds == decisive => return Ok(decisive),
                        Ok(_) => {}
                        unknown => result = unknown,
                    }
                }
                result
            }
        }
    }

    /// Whether it holds for every event that is accepted under this key, if the key alone tells.
    pub fn holds_for_key(&self, keying: &Keying, key: Option<&[u8]>) -> Option<bool> {
        match self {
            Condition::Key(test) => Some(match key {
                Some(key) => test.passes(Reading::Text(&keying.shown(key))),
                None => test.passes(Reading::Absent),
            }),
            Condition::Value(source, test) => {
                let template = keying.template.as_ref()?;
                if !template.depends_on(source) {
                    return None;
                }
                let text = keying.decode(key?);
                let part = template.first_reading(&text, source)?;
                Some(test.passes(Reading::Text(part)))
            }
            Condition::Not(inner) => inner.holds_for_key(keying, key).map(|holds| !holds),
            Condition::All(list) | Condition::Any(list) => {
                let decisive = matches!(self, Condition::Any(_));
                let mut result = Some(!decisive);
                for condition in list {
                    match condition.holds_for_key(keying, key) {
                        Some(holds) if holds == decisive => return Some(decisive),
                        Some(_) => {}
                        None => result = None,
                    }
                }
                result
            }
        }
    }

    pub fn sources(&self) -> Vec<&Source> {
        match self {
            Condition::Key(_) => Vec::new(),
            Condition::Value(source, _) => vec![source],
            Condition::Not(inner) => inner.sources(),
            Condition::All(list) | Condition::Any(list) => {
                list.iter().flat_map(Condition::sources).collect()
            }
        }
    }

    /// The texts of all keys that it holds for, if it names them one by one.
    pub fn named_keys(&self, keying: &Keying) -> Option<Vec<&[u8]>> {
        let template = keying.template.as_ref();
        let test = match self {
            // With a schema, keys of different bytes could have one text.
            _ if keying.has_schema() => return None,
            Condition::Key(test) => test,
            Condition::Value(source, test) if template?.is_only(source) => test,
            _ => return None,
        };
        match test {
            Test::Equals(text) => Some(vec![text]),
            Test::Among(texts) => Some(texts.iter().map(Vec::as_slice).collect()),
            _ => None,
        }
    }

    pub fn describe(&self, print: &mut Fingerprint) {
        match self {
            Condition::Key(test) => {
                print.add("test", "key");
                test.describe(print);
            }
            Condition::Value(source, test) => {
                print.add("test", source.to_string());
                test.describe(print);
            }
            Condition::Not(inner) => {
                print.add("not", "");
                inner.describe(print);
            }
            Condition::All(list) | Condition::Any(list) => {
                print.add(
                    if matches!(self, Condition::All(_)) {
                        "all"
                    } else {
                        "any"
                    },
                    list.len().to_string(),
                );
                for condition in list.iter() {
                    condition.describe(print);
                }
            }
        }
    }
}
