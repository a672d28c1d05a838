//! The manual's examples are run, and its tables are compared with the program.

use std::{fs, path::PathBuf, process::Command};

use regex::Regex;

use crate::support::{assert_contains, binary, gateway::Gateway, pki, root, run, succeed};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().unwrap() == "md")
        .chain(["README.md", "CONTRIBUTING.md"].map(|name| root().join(name)));
    pages
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn captures(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern)
        .unwrap()
        .captures_iter(text)
        .map(|found| found[1].to_owned())
        .collect()
}

fn page(name: &str) -> String {
    fs::read_to_string(root().join(name)).unwrap()
}

#[test]
fn every_configuration_is_good() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["server", "ca"] {
        drop(pki::certificate(folder.path(), name));
    }
    fs::write(folder.path().join("keys.csv"), "m-9.1,4").unwrap();
    let mut files: Vec<_> = pages()
        .iter()
        .flat_map(|(_, text)| captures(r"(?s)```yaml\n(.*?)```", text))
        .collect();
    files.extend(["examples/compose/keyway.yaml", "examples/cdc/keyway.yaml"].map(page));
    assert!(files.len() > 10);
    for file in files {
        let defaults = [
            ("kafka:", " {brokers: [127.0.0.1:1]}\n"),
            ("topics:\n", "  t: {partitions: 1}\n"),
        ];
        let added: String = defaults
            .iter()
            .filter(|(name, _)| !file.contains(name))
            .flat_map(|(name, value)| [*name, value])
            .collect();
        fs::write(folder.path().join("k.yaml"), added + &file).unwrap();
        let variables = captures(r"\$\{(\w+)\}", &file)
            .into_iter()
            .map(|name| (name, "0123456789abcdef0123456789abcdef"));
        let ran = run(binary()
            .args(["check", "--offline", "--config", "k.yaml"])
            .envs(variables)
            .current_dir(&folder));
        assert_eq!(ran.code, 0, "{file}{}", ran.err);
    }
}

#[tokio::test]
async fn every_console_example_prints_what_it_shows() {
    let mut count = 0;
    for (_, text) in pages()
        .iter()
        .filter(|(_, text)| text.contains("```console"))
    {
        let gateway = Gateway::demo().await;
        for example in captures(r"(?m)^\$ (curl .*\n.*)$", text) {
            let (command, shown) = example.split_once('\n').unwrap();
            let command = command.replace("localhost:8080", &gateway.url(""));
            assert_eq!(
                succeed(
                    Command::new("sh")
                        .args(["-c", &command])
                        .env("NO_PROXY", "*")
                ),
                shown
            );
            count += 1;
        }
    }
    assert!(count > 5);
}

#[test]
fn every_link_code_and_metric_is_where_the_manual_says() {
    let alerts = (root().join("alerts"), page("helm/keyway/files/rules.yaml"));
    for (path, text) in pages().into_iter().chain([alerts]) {
        for link in captures(r"(?:\]\(|runbook_url: )([^)\s:]+)[)\n]", &text) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let headings = captures(
                r"(?m)^#+ (.*)$",
                &String::from_utf8_lossy(&fs::read(&target).expect(&link)),
            );
            assert!(
                anchor.is_empty()
                    || headings
                        .iter()
                        .any(|heading| heading.to_lowercase().replace(' ', "-") == anchor),
                "{link} in {path:?}"
            );
        }
    }
    for (source, pattern, manual) in [
        ("src/model/error.rs", r#""(\w+)" [A-Z]\w+ ""#, "docs/api.md"),
        (
            "src/telemetry/metrics.rs",
            r#""(keyway_\w+)""#,
            "docs/monitoring.md",
        ),
    ] {
        let names = captures(pattern, &page(source));
        assert!(names.len() > 20);
        for name in names.iter() {
            assert_contains(&page(manual), &format!("`{name}`"));
        }
    }
}
