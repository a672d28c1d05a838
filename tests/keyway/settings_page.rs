//! Makes docs/settings.md from the program's JSON Schema.

use serde_json::Value;

use crate::{
    repository::assert_current,
    support::{binary, succeed},
};

/// These are large, or are used in several places. Any other object is listed under its parent, with a longer name.
const SECTIONS: [&str; 8] = [
    "Kafka",
    "Callers",
    "Topic",
    "Condition",
    "Range",
    "SubjectVersion",
    "Tls",
    "Rate",
];

/// Objects that a setting takes, each with what its settings' names have after that setting's.
type Nested<'a> = Vec<(&'static str, &'a Value)>;

/// What a setting takes, in words.
fn takes<'a>(
    setting: &'a Value,
    schema: &'a Value,
    joint: &'static str,
    nested: &mut Nested<'a>,
) -> String {
    if let Some(name) = setting["$ref"]
        .as_str()
        .and_then(|path| path.rsplit('/').next())
    {
        let target = &schema["$defs"][name];
        if SECTIONS.contains(&name) {
            return format!("[{name}](#{})", name.to_lowercase());
        }
        if target["properties"].is_object() {
            nested.push((joint, target));
            return "object".into();
        }
        if name.starts_with(char::is_lowercase) {
            return name.into();
        }
        return takes(target, schema, joint, nested);
    }
    if let Some(choices) = ["anyOf", "oneOf", "enum"]
        .into_iter()
        .find_map(|name| setting[name].as_array())
    {
        let choices = choices.iter().filter(|choice| choice["type"] != "null");
        return Vec::from_iter(choices.map(|choice| takes(choice, schema, joint, nested)))
            .join(", ");
    }
    let kind = setting["type"].as_str().or(setting["type"][0].as_str());
    match (setting.as_str(), kind, setting["required"][0].as_str()) {
        (Some(word), ..) => format!("`{word}`"),
        (_, _, Some(only)) => format!("`{{{only}: ...}}`"),
        (_, Some("array"), _) => format!(
            "list of {}",
            takes(&setting["items"], schema, "[].", nested)
        ),
        (_, Some("object"), _) => format!(
            "map of {}",
            takes(&setting["additionalProperties"], schema, ".*.", nested)
        ),
        (_, kind, _) => kind.unwrap().into(),
    }
}

fn add_rows(page: &mut String, prefix: &str, object: &Value, schema: &Value) {
    let required = object["required"].as_array();
    for (name, setting) in object["properties"].as_object().unwrap() {
        let default = match &setting["default"] {
            _ if required.is_some_and(|names| names.contains(&name.as_str().into())) => {
                "required".into()
            }
            Value::Null | Value::Array(_) | Value::Object(_) => String::new(),
            value => format!("`{}`", value.to_string().trim_matches('"')),
        };
        let meaning = setting["description"]
            .as_str()
            .unwrap_or_else(|| panic!("{name} has no doc comment"));
        let mut nested = Vec::new();
        let kind = takes(setting, schema, ".", &mut nested);
        *page += &format!("| `{prefix}{name}` | {kind} | {default} | {meaning} |\n");
        for (joint, inner) in nested {
            add_rows(page, &format!("{prefix}{name}{joint}"), inner, schema);
        }
    }
}

#[test]
fn the_settings_page_is_the_programs() {
    let schema: Value = serde_json::from_str(&succeed(binary().arg("schema"))).unwrap();
    let mut page = "# Settings\n\nA dot in a name stands for nesting. A required setting is needed only if its parent is given.\n".to_owned();
    let sections = SECTIONS.map(|name| (name, &schema["$defs"][name]));
    for (title, section) in [("Top level", &schema)].into_iter().chain(sections) {
        page += &format!(
            "\n## {title}\n\n| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n"
        );
        add_rows(&mut page, "", section, &schema);
    }
    assert_current("docs/settings.md", &page);
}
