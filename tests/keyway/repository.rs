//! Files that must stay true to the program, and the direction of imports.

use std::{fs, path::PathBuf};

use serde_json::Value;

use crate::support::{binary, root, succeed};

/// Each module may import only those before it.
const LAYERS: [&str; 21] = [
    "testing", "text", "model", "fetch", "budget", "json", "config", "routing", "formats", "kafka",
    "metrics", "skew", "ingest", "once", "auth", "gateway", "http", "plan", "verify", "app", "cli",
];

fn files(folder: PathBuf, extension: &str) -> Vec<PathBuf> {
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
    let (mut sections, mut next) = (vec![("Top level", &schema)], 0);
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

#[test]
fn no_module_imports_against_the_flow() {
    let grouped = regex::Regex::new(r"(?s)use crate::\{(.*?)\};").unwrap();
    let (nested, word) = (
        regex::Regex::new(r"\{[^{}]*\}").unwrap(),
        regex::Regex::new(r"crate::(\w+)").unwrap(),
    );
    for path in files(root().join("src"), "rs") {
        let (text, inside) = (
            fs::read_to_string(&path).unwrap(),
            path.strip_prefix(root().join("src"))
                .unwrap()
                .with_extension(""),
        );
        let module = inside.iter().next().unwrap().to_str().unwrap();
        if matches!(module, "lib" | "main") {
            continue;
        }
        let rank = |name: &str| {
            LAYERS
                .iter()
                .position(|layer| *layer == name)
                .unwrap_or_else(|| panic!("{name} is in no layer"))
        };
        let mut imported: Vec<String> = word
            .captures_iter(&text)
            .map(|found| found[1].to_owned())
            .collect();
        for group in grouped.captures_iter(&text) {
            let flat = (0..3).fold(group[1].to_owned(), |text, _| {
                nested.replace_all(&text, "").into_owned()
            });
            imported.extend(
                flat.split(',')
                    .filter_map(|item| item.split("::").next())
                    .map(|name| name.trim().to_owned())
                    .filter(|name| !name.is_empty()),
            );
        }
        imported
            .iter()
            .for_each(|name| assert!(rank(name) <= rank(module), "{path:?} imports {name}"));
        for (library, owner) in [
            ("axum::", "http"),
            ("rdkafka::", "kafka"),
            ("unsafe ", "kafka"),
        ] {
            assert!(
                module == owner || !text.contains(library),
                "{path:?} has {library}, which belongs in {owner}"
            );
        }
    }
}
