//! The commands of the getting-started page, run as a reader would run them.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use regex::Regex;

use crate::support::{binary, cluster::Cluster, free_port, root, run, succeed};

/// Stops at the first failure, and leaves nothing running.
const PREAMBLE: &str = "set -e\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n";

fn blocks(page: &str, language: &str) -> String {
    Regex::new(&format!(r"(?s)```{language}\n(.*?)```"))
        .unwrap()
        .captures_iter(page)
        .map(|block| block[1].to_owned())
        .collect()
}

fn install(folder: &Path, name: &str, command: &str) {
    let path = folder.join(name);
    fs::write(&path, format!("#!/bin/sh\nexec {command} \"$@\"\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[tokio::test]
#[ignore = "needs real Kafka: scripts/test"]
async fn the_commands_lead_from_nothing_to_a_live_move() {
    let cluster = Cluster::shared().await;
    let folder = tempfile::tempdir().unwrap();
    let jars = succeed(&mut cluster.script("jars"));
    let tools = format!(
        "java -XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=error -cp '{}/*' org.apache.kafka.tools",
        jars.trim()
    );
    for (name, command) in [
        ("kafka-topics.sh", format!("{tools}.TopicCommand")),
        (
            "kafka-console-consumer.sh",
            format!("{tools}.consumer.ConsoleConsumer"),
        ),
        ("keyway", format!("{:?}", binary().get_program())),
    ] {
        install(folder.path(), name, &command);
    }

    // The cluster and the ports are shared with other tests, so only names and addresses are changed.
    let page = fs::read_to_string(root().join("docs/getting-started.md"))
        .unwrap()
        .replace("localhost:9092", &cluster.brokers)
        .replace(":8080", &format!(":{}", free_port()))
        .replace(":8081", &format!(":{}", free_port()))
        .replace("orders", &Cluster::fresh_name())
        .replace("keyway.fleet", &Cluster::fresh_name())
        .replace("billing", &Cluster::fresh_name());
    let script = PREAMBLE.to_owned() + &blocks(&page, "sh");
    let path = format!(
        "{}:{}",
        folder.path().display(),
        std::env::var("PATH").unwrap()
    );
    let ran = run(Command::new("timeout")
        .args(["300", "bash", "-c", &script])
        .env("PATH", path)
        .env("NO_PROXY", "*")
        .current_dir(&folder));
    assert_eq!(ran.code, 0, "{}{}", ran.out, ran.err);

    let shown = blocks(&page, "text");
    assert!(shown.lines().count() > 5);
    let mut rest = ran.out.as_str();
    for line in shown.lines() {
        let Some((_, after)) = rest.split_once(line) else {
            panic!(
                "the page shows `{line}`, but the commands printed:\n{}",
                ran.out
            );
        };
        rest = after;
    }
}
