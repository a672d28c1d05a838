//! Changes to a JSON Schema that leave its meaning alone.

use jsonschema::Draft;
use serde_json::{Map, Value, json};

/// Java's classes of ASCII characters, as the inside of a pair of brackets.
const JAVA_CLASSES: [(&str, &str); 12] = [
    ("Lower", "a-z"),
    ("Upper", "A-Z"),
    ("Alpha", "a-zA-Z"),
    ("Digit", "0-9"),
    ("Alnum", "a-zA-Z0-9"),
    ("XDigit", "0-9a-fA-F"),
    ("Punct", r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e"),
    ("Graph", r"\x21-\x7e"),
    ("Print", r"\x20-\x7e"),
    ("Blank", r"\x20\t"),
    ("Space", r"\x20\t\n\x0b\f\r"),
    ("Cntrl", r"\x00-\x1f\x7f"),
];

/// Calls `change` on every schema within this one, the innermost first.
fn each_schema(schema: &mut Value, change: &impl Fn(&mut Map<String, Value>)) {
    let keywords = match schema {
        Value::Array(list) => return list.iter_mut().for_each(|item| each_schema(item, change)),
        Value::Object(keywords) => keywords,
        _ => return,
    };
    for (keyword, value) in keywords.iter_mut() {
        match (keyword.as_str(), value) {
            ("const" | "enum" | "default" | "examples", _) => {}
            (
                "properties" | "patternProperties" | "definitions" | "$defs" | "dependencies"
                | "dependentSchemas",
                Value::Object(named),
            ) => named
                .values_mut()
                .for_each(|inner| each_schema(inner, change)),
            (_, value) => each_schema(value, change),
        }
    }
    change(keywords);
}

/// Rewrites what only Java's libraries understand.
pub fn from_java(schema: &mut Value) {
    each_schema(schema, &|keywords| {
        let stated = json!({"$schema": keywords.get("$schema")});
        if !stated["$schema"].is_string() || Draft::Draft7.detect(&stated) == Draft::Unknown {
            keywords.shift_remove("$schema");
        }
        if let Some(Value::String(pattern)) = keywords.get_mut("pattern") {
            *pattern = from_java_pattern(pattern);
        }
        if let Some(Value::Object(patterns)) = keywords.get_mut("patternProperties") {
            let translate =
                |(pattern, schema): (String, Value)| (from_java_pattern(&pattern), schema);
            *patterns = std::mem::take(patterns)
                .into_iter()
                .map(translate)
                .collect();
        }
    });
}

fn from_java_pattern(mut rest: &str) -> String {
    let mut pattern = String::new();
    let mut is_in_class = false;
    while let Some(first) = rest.chars().next() {
        let class = rest
            .strip_prefix(r"\p{")
            .and_then(|open| open.split_once('}'));
        let class = class.and_then(|(name, after)| {
            Some((
                JAVA_CLASSES.iter().find(|(known, _)| *known == name)?.1,
                after,
            ))
        });
        if let Some((members, after)) = class {
            pattern += &if is_in_class {
                members.to_owned()
            } else {
                format!("[{members}]")
            };
            rest = after;
        } else if let Some(open) = rest.strip_prefix(r"\Q") {
            let (quoted, after) = open.split_once(r"\E").unwrap_or((open, ""));
            pattern += &regex::escape(quoted);
            rest = after;
        } else if let Some(after) = rest.strip_prefix(r"\Z") {
            pattern += r"\n?$";
            rest = after;
        } else {
            is_in_class = first == '[' || (is_in_class && first != ']');
            let characters = if first == '\\' { 2 } else { 1 };
            let length = rest.chars().take(characters).map(char::len_utf8).sum();
            pattern += &rest[..length];
            rest = &rest[length..];
        }
    }
    pattern
}

/// To explain why a value fits no alternative, the validator explains each of them, which takes time and memory that
/// multiply with every level. Behind a double negation it only asks whether they fit.
pub fn hide_alternatives(schema: &mut Value) {
    each_schema(schema, &|keywords| {
        for keyword in ["oneOf", "anyOf"] {
            if keywords.get(keyword).is_some_and(Value::is_array) {
                let hidden = json!({"not": {"not": {keyword: keywords.shift_remove(keyword)}}});
                if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
                    all.push(hidden);
                }
            }
        }
    });
}

/// What it means that a value has failed this negation, if [`hide_alternatives`] made it.
pub fn hidden_cause(negated: &Value) -> Option<&'static str> {
    if negated["not"]["oneOf"].is_array() {
        return Some("it must fit exactly one of the schemas under `oneOf`");
    }
    negated["not"]["anyOf"]
        .is_array()
        .then_some("it fits none of the schemas under `anyOf`")
}
