//! YAML as a tree of text with line numbers. Scalars stay text, so `007` and long ids keep their digits.

use std::{collections::HashMap, path::Path};

use saphyr_parser::{Event, Parser, ScalarStyle};

use super::{At, ConfigErrors};

/// Bounds what nested aliases can expand to.
const MAX_ALIASED_NODES: usize = 200_000;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Text {
        text: String,
        /// As written, where `${...}` was expanded. Messages show this, since the result may be a secret.
        written: Option<String>,
    },
    List(Vec<(usize, Node)>),
    Map(Vec<(String, Node)>),
}

type Problem = (usize, String);

struct Reader<'a> {
    parser: Parser<'a, saphyr_parser::StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    aliased: usize,
}

pub fn parse(text: &str) -> Result<Node, Problem> {
    let mut reader = Reader {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        aliased: 0,
    };
    let root = reader.node(0)?.ok_or((
        1,
        "the file is empty; `keyway init` prints a starting point".to_owned(),
    ))?;
    match reader.node(0)? {
        Some(Node { line, value }) if !matches!(value, Value::Null) => Err((
            line,
            "a second YAML document starts here; a file holds one".to_owned(),
        )),
        _ => Ok(root),
    }
}

impl Reader<'_> {
    /// The next node, or `None` at the end of a list, a map or the file.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Problem> {
        let Some(next) = self.parser.next_event() else {
            return Ok(None);
        };
        let (event, span) = next.map_err(|error| {
            (
                error.marker().line(),
                format!("invalid YAML: {}", error.info()),
            )
        })?;
        let line = span.start.line();
        if depth > MAX_DEPTH {
            return Err((
                line,
                format!("settings are nested deeper than {MAX_DEPTH} levels"),
            ));
        }
        let (value, anchor) = match event {
            Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(None),
            Event::Scalar(text, ScalarStyle::Plain, anchor, _)
                if matches!(&*text, "" | "~" | "null") =>
            {
                (Value::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (
                Value::Text {
                    text: text.into_owned(),
                    written: None,
                },
                anchor,
            ),
            Event::SequenceStart(anchor, _) => {
                let mut items = Vec::new();
                while let Some(item) = self.node(depth + 1)? {
                    items.push((items.len(), item));
                }
                (Value::List(items), anchor)
            }
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?, anchor),
            Event::Alias(anchor) => {
                let node = self
                    .anchors
                    .get(&anchor)
                    .ok_or((line, "an alias refers to itself".to_owned()))?;
                self.aliased += node.size();
                if self.aliased > MAX_ALIASED_NODES {
                    return Err((
                        line,
                        format!("aliases expand to more than {MAX_ALIASED_NODES} values"),
                    ));
                }
                (node.value.clone(), 0)
            }
            _ => return self.node(depth),
        };
        let node = Node { line, value };
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn map(&mut self, depth: usize) -> Result<Value, Problem> {
        let mut entries = Vec::<(String, Node)>::new();
        let mut merged = Vec::new();
        while let Some(name) = self.node(depth)? {
            let (Value::Text { text, .. }, Some(Node { value, .. })) =
                (name.value, self.node(depth)?)
            else {
                return Err((name.line, "the name of a setting must be text".to_owned()));
            };
            match (text.as_str(), value) {
                ("<<", Value::Map(inherited)) => merged.extend(inherited),
                (_, value) => entries.push((
                    text,
                    Node {
                        line: name.line,
                        value,
                    },
                )),
            }
        }
        merged.retain(|(name, _)| entries.iter().all(|(own, _)| own != name));
        entries.extend(merged);
        Ok(Value::Map(entries))
    }
}

impl Node {
    fn size(&self) -> usize {
        1 + match &self.value {
            Value::List(items) => items.iter().map(|(_, item)| item.size()).sum(),
            Value::Map(entries) => entries.iter().map(|(_, entry)| entry.size()).sum(),
            _ => 0,
        }
    }

    /// Expands `${...}`, notes each setting's line and reports names that are given twice.
    pub fn prepare(&mut self, at: &At, errors: &mut ConfigErrors) {
        errors.lines.insert(at.clone(), self.line);
        match &mut self.value {
            Value::Text { text, .. } if has_curly_quotes(text) => {
                errors.add(
                    at,
                    "YAML takes curly quotes for a part of the text; use straight ones",
                );
            }
            Value::Text { text, written } if text.contains("${") => {
                match expand(text, at, errors) {
                    Some(expanded) => *written = Some(std::mem::replace(text, expanded)),
                    None => errors.dropped.push(at.clone()),
                }
            }
            Value::List(items) => items
                .iter_mut()
                .for_each(|(index, item)| item.prepare(&at.to(index), errors)),
            Value::Map(entries) => entries.retain_mut(|(name, entry)| {
                let first = errors.lines.get(&at.to(&name)).copied();
                match first {
                    Some(first) => errors.add_at_line(
                        entry.line,
                        format!("`{name}` is already set on line {first}"),
                    ),
                    None => entry.prepare(&at.to(name), errors),
                }
                first.is_none()
            }),
            _ => {}
        }
    }

    pub fn remove(&mut self, path: &[String]) {
        let [step, rest @ ..] = path else { return };
        match &mut self.value {
            Value::List(items) => remove_from(items, step, rest),
            Value::Map(entries) => remove_from(entries, step, rest),
            _ => {}
        }
    }
}

/// As a word processor or a chat leaves them.
fn has_curly_quotes(text: &str) -> bool {
    text.starts_with(['“', '”', '„', '‘', '’'])
        && text.chars().count() > 1
        && text.ends_with(['”', '“', '’', '‘'])
}

fn remove_from<Name: ToString>(children: &mut Vec<(Name, Node)>, step: &str, rest: &[String]) {
    match children
        .iter()
        .position(|(name, _)| name.to_string() == step)
    {
        Some(index) if rest.is_empty() => drop(children.remove(index)),
        Some(index) => children[index].1.remove(rest),
        None => {}
    }
}

fn expand(mut text: &str, at: &At, errors: &mut ConfigErrors) -> Option<String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            text = after;
            continue;
        }
        let (name, rest) = errors.ok(
            at,
            after
                .split_once('}')
                .ok_or("`${` is not closed; write `$${` for those characters"),
        )?;
        let value = match name.strip_prefix("file:") {
            Some(path) => {
                let content = String::from_utf8(errors.read(at, Path::new(path))?);
                errors.ok(at, content.map_err(|_| format!("{path} is not UTF-8 text")))?
            }
            None => errors.ok(
                at,
                std::env::var(name)
                    .map_err(|_| format!("the environment variable {name} is not set")),
            )?,
        };
        // `echo` and editors end a secret with a line break, whether it is then mounted as a file or as a variable.
        let value = value
            .trim_start_matches('\u{feff}')
            .trim_end_matches(['\r', '\n']);
        if value.contains('\0') {
            errors.add(
                at,
                format!("`${{{name}}}` has zero bytes, as UTF-16 does; it must be UTF-8"),
            );
        }
        expanded.extend([before, value]);
        text = rest;
    }
    Some(expanded + text)
}
