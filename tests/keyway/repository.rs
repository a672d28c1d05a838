//! Files that must stay true to the program, and the direction of imports.

use std::{fs, path::PathBuf};

use regex::Regex;
use serde_json::Value;

use crate::support::{binary, root, succeed};

/// Any module may import these.
const SHARED: &str = "model text tasks testing";
/// What else each folder of `src` may import. The first entry that fits a file counts.
const ALLOWED_IMPORTS: &[(&str, &str)] = &[
    (
        "model text tasks testing json config metrics budget fetch traces",
        "",
    ),
    ("schema", "config json fetch"),
    ("routing", "config json schema"),
    ("formats", "config json routing schema"),
    ("auth", "config fetch"),
    ("skew", "config routing"),
    ("kafka", "config fetch"),
    ("producer/core", "config kafka"),
    ("producer", "config kafka budget metrics"),
    ("cluster", "config fetch metrics kafka producer"),
    (
        "topics",
        "config metrics budget routing formats schema skew kafka producer cluster",
    ),
    ("fleet/core", "skew"),
    (
        "fleet",
        "config budget routing formats skew kafka producer topics",
    ),
    (
        "gateway",
        "fleet config metrics budget routing formats schema auth kafka producer cluster topics",
    ),
    (
        "publish",
        "fleet config budget formats schema auth kafka producer cluster topics gateway traces",
    ),
    (
        "http",
        "fleet config json metrics budget routing formats schema skew kafka producer cluster topics gateway publish traces find",
    ),
    ("plan", "config json routing formats skew"),
    ("verify", "config"),
    ("send", "fetch json"),
    (
        "find",
        "config routing formats schema kafka cluster json fleet topics gateway",
    ),
    ("app", "config metrics gateway http traces"),
    (
        "cli",
        "fleet config fetch formats schema topics kafka cluster gateway http plan verify app find send",
    ),
];
/// Libraries that only one folder may use.
const CONFINED: [(&str, &str); 4] = [
    ("axum::", "http"),
    ("rdkafka::", "kafka"),
    ("kafka_protocol::", "kafka"),
    ("unsafe ", "kafka"),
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

/// The top-level modules that a file names behind `crate::`.
fn imports(text: &str) -> Vec<String> {
    let single = Regex::new(r"crate::(\w+)").unwrap();
    let grouped = Regex::new(r"(?s)use crate::\{(.*?)\};").unwrap();
    let innermost = Regex::new(r"\{[^{}]*\}").unwrap();
    let mut names: Vec<_> = single
        .captures_iter(text)
        .map(|found| found[1].to_owned())
        .collect();
    for group in grouped.captures_iter(text) {
        let mut flat = group[1].to_owned();
        while flat.contains('{') {
            flat = innermost.replace_all(&flat, "").into_owned();
        }
        names.extend(
            flat.split(',')
                .filter_map(|item| item.split("::").next())
                .map(|name| name.trim().to_owned()),
        );
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn each_folder_imports_only_what_it_may() {
    for path in files(root().join("src"), "rs") {
        let text = fs::read_to_string(&path).unwrap();
        let inside = path
            .strip_prefix(root().join("src"))
            .unwrap()
            .with_extension("");
        let module = inside.iter().next().unwrap().to_str().unwrap();
        if matches!(module, "lib" | "main") {
            continue;
        }
        let entry = ALLOWED_IMPORTS
            .iter()
            .find(|(folders, _)| folders.split(' ').any(|folder| inside.starts_with(folder)));
        let (_, allowed) = entry.unwrap_or_else(|| panic!("{module} is not in ALLOWED_IMPORTS"));
        for name in imports(&text) {
            let is_allowed = name == module
                || allowed
                    .split(' ')
                    .chain(SHARED.split(' '))
                    .any(|known| known == name);
            assert!(is_allowed, "{path:?} imports {name}");
        }
        for (library, owner) in CONFINED {
            assert!(
                module == owner || !text.contains(library),
                "{path:?} has {library}, which belongs in {owner}"
            );
        }
        assert!(
            !inside.starts_with("producer/core") || !text.contains("tokio"),
            "{path:?} must not need a runtime"
        );
    }
}
