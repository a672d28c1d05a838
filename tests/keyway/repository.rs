//! Files that must stay true to the program.

use std::{fs, path::PathBuf};

use serde_json::Value;

use crate::support::{binary, root, succeed};

pub fn files(folder: PathBuf, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let found = entries.flat_map(|path| {
        if path.is_dir() {
            files(path, extension)
        } else {
            vec![path]
        }
    });
    found
        .filter(|path| path.extension().is_some_and(|own| own == extension))
        .collect()
}

/// With `UPDATE=1`, writes the file instead.
fn assert_current(path: &str, expected: &str) {
    if std::env::var_os("UPDATE").is_some() {
        fs::write(root().join(path), expected).unwrap();
    }
    assert!(
        fs::read_to_string(root().join(path)).unwrap() == expected,
        "{path} is out of date: run UPDATE=1 cargo test repository"
    );
}

#[test]
fn the_committed_api_documents_are_the_programs() {
    for (path, version) in [
        ("openapi/openapi.json", "3.1"),
        ("openapi/openapi-3.0.json", "3.0"),
    ] {
        let document = succeed(binary().args(["openapi", "--spec", version]));
        assert!(
            !document.contains("oneOf") && !document.contains("\"null\""),
            "generated clients stumble over unions"
        );
        assert_current(path, &document);
    }
}

/// What a setting takes, in words. Adds the sections that it refers to.
fn takes<'a>(
    setting: &'a Value,
    schema: &'a Value,
    sections: &mut Vec<(&'a str, &'a Value)>,
) -> String {
    if let Some(name) = setting["$ref"]
        .as_str()
        .and_then(|path| path.rsplit('/').next())
    {
        let target = &schema["$defs"][name];
        if target["properties"].is_null() {
            return if name.starts_with(char::is_lowercase) {
                name.into()
            } else {
                takes(target, schema, sections)
            };
        }
        sections.extend(
            sections
                .iter()
                .all(|(known, _)| *known != name)
                .then_some((name, target)),
        );
        return format!("[{name}](#{})", name.to_lowercase());
    }
    if let Some(choices) = ["anyOf", "oneOf", "enum"]
        .into_iter()
        .find_map(|name| setting[name].as_array())
    {
        return choices
            .iter()
            .filter(|choice| choice["type"] != "null")
            .map(|choice| takes(choice, schema, sections))
            .collect::<Vec<_>>()
            .join(", ");
    }
    match (
        setting.as_str(),
        setting["type"].as_str().or(setting["type"][0].as_str()),
        setting["required"][0].as_str(),
    ) {
        (Some(word), ..) => format!("`{word}`"),
        (_, _, Some(only)) => format!("`{{{only}: ...}}`"),
        (_, Some("array"), _) => format!("list of {}", takes(&setting["items"], schema, sections)),
        (_, Some("object"), _) => format!(
            "map of {}",
            takes(&setting["additionalProperties"], schema, sections)
        ),
        (_, kind, _) => kind.unwrap().into(),
    }
}

#[test]
fn the_settings_page_is_the_programs_schema() {
    let schema: Value = serde_json::from_str(&succeed(binary().arg("schema"))).unwrap();
    let mut page =
        "# Settings\n\nMade from the program's own schema by `UPDATE=1 cargo test repository`.\n"
            .to_owned();
    let mut sections = vec![("Top level", &schema)];
    let mut next = 0;
    while let Some(&(title, section)) = sections.get(next) {
        page += &format!(
            "\n## {title}\n\n| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n"
        );
        for (name, setting) in section["properties"].as_object().unwrap() {
            let default = match &setting["default"] {
                _ if section["required"]
                    .as_array()
                    .is_some_and(|required| required.contains(&name.as_str().into())) =>
                {
                    "required".into()
                }
                Value::Null | Value::Array(_) | Value::Object(_) => String::new(),
                value => format!("`{}`", value.to_string().trim_matches('"')),
            };
            let meaning = setting["description"]
                .as_str()
                .unwrap_or_else(|| panic!("{name} has no doc comment"));
            page += &format!(
                "| `{name}` | {} | {default} | {meaning} |\n",
                takes(setting, &schema, &mut sections)
            );
        }
        next += 1;
    }
    assert_current("docs/settings.md", &page);
}
