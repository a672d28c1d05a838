//! The direction of imports between the folders of `src`.

use std::fs;

use regex::Regex;

use crate::{repository::files, support::root};

/// From the bottom up. A folder may import itself and those on earlier lines. The longest name that fits a file counts.
const LAYERS: &[&str] = &[
    "model crypto text testing shared system",
    "tasks json config fetch write/budget",
    "telemetry schema",
    "routing kafka server/auth",
    "formats topics/skew producer/core",
    "write/pipeline producer replicas/peers",
    "replicas/owners",
    "topics",
    "replicas",
    "server/gateway",
    "write server/find",
    "server",
    "cli simulation",
];
/// Words that may stand only in these folders.
const CONFINED: [(&str, &str); 4] = [
    ("axum::", "server/http"),
    ("rdkafka::", "kafka"),
    ("kafka_protocol::", "kafka simulation"),
    ("unsafe ", "kafka"),
];

fn is_inside(path: &str, folder: &str) -> bool {
    format!("{path}/").starts_with(&format!("{folder}/"))
}

/// The line of `LAYERS` and the folder that a module belongs to.
fn layer(path: &str) -> (usize, &'static str) {
    let folders = (0..)
        .zip(LAYERS)
        .flat_map(|(line, folders)| folders.split(' ').map(move |folder| (line, folder)));
    folders
        .filter(|(_, folder)| is_inside(path, folder))
        .max_by_key(|(_, folder)| folder.len())
        .unwrap_or_else(|| panic!("{path} is not in LAYERS"))
}

/// What a file names behind `crate::`, with `/` between the parts.
fn imports(text: &str) -> Vec<String> {
    let innermost = Regex::new(r"([\w:]+)::\{([^{}]*)\}").unwrap();
    let mut text = text.to_owned();
    while innermost.is_match(&text) {
        let flatten = |group: &regex::Captures| {
            let items = group[2].split(',').map(str::trim);
            let paths = items.filter(|item| !item.is_empty());
            let paths: Vec<_> = paths.map(|item| format!("{}::{item}", &group[1])).collect();
            paths.join(",")
        };
        text = innermost.replace_all(&text, flatten).into_owned();
    }
    let path = Regex::new(r"\bcrate::([\w:]+)").unwrap();
    path.captures_iter(&text)
        .map(|found| found[1].replace("::", "/"))
        .collect()
}

#[test]
fn each_folder_imports_only_what_it_may() {
    for file in files(root().join("src"), "rs") {
        let text = fs::read_to_string(&file).unwrap();
        let path = file.strip_prefix(root().join("src")).unwrap();
        let path = path.with_extension("").to_str().unwrap().to_owned();
        if matches!(path.as_str(), "lib" | "main") {
            continue;
        }
        let (line, folder) = layer(&path);
        for import in imports(&text) {
            let (imported_line, imported) = layer(&import);
            assert!(
                imported == folder || imported_line < line,
                "{path} imports {import}"
            );
        }
        for (word, folders) in CONFINED {
            let is_at_home = folders.split(' ').any(|folder| is_inside(&path, folder));
            assert!(is_at_home || !text.contains(word), "{path} has {word}");
        }
        let must_be_pure = path.split('/').any(|part| part == "core");
        assert!(
            !must_be_pure || !text.contains("tokio"),
            "{path} must not need a runtime"
        );
    }
}
