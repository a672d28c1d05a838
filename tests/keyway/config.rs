//! `keyway check --offline`, and what a bad file does to `serve`.

use crate::support::{Ran, assert_contains, keyway};

const KAFKA: &str = "kafka: {brokers: [127.0.0.1:1]}\n";

fn check(file: &str, others: &[(&str, &str)]) -> Ran {
    keyway(
        "check --offline --show --config k.yaml",
        &[&[("k.yaml", file)], others].concat(),
    )
}

#[test]
fn every_fault_is_reported_at_once_with_its_line() {
    let file = r#"listen: 0.0.0.0:8080
request_timeot: 5s
limits: {body: lots}
kafka:
  brokers: [127.0.0.1:1]
  properties:
    acks: 1
    topic.request.required.acks: 0
    sasl.usernmae: me
topics:
  a:
    partitons: 3
    key: "{order_id}"
  b:
    partitions: 3
    key: "{/id}"
    routing:
      policy: rules
      rules:
        - {when: {key: {prefix: x}}, partition: 3}
        - {when: {field: /status, equals: paid}, partition: 0}
        - {when: {key: {regex: "("}}, partition: 0}
  c:
    routing: {policy: pinned, partition: 0, hash: crc32}
  d: {key: "{/id}"}
  e: {partitions: 2, format: cannal}
  f: {partitions: 2, partitions: 3}
  g: {partitions: "${NO_SUCH_VARIABLE}"}
"#;
    let expected = [
        "1: listen: 0.0.0.0:8080 is reachable beyond loopback",
        "2: request_timeot: unknown setting; did you mean `request_timeout`?",
        "3: limits.body: expected a whole number of bytes",
        "7: kafka.properties.acks: `acks` cannot be changed",
        "8: kafka.properties.topic.request.required.acks:",
        "did you mean `sasl.username`?",
        "12: topics.a.partitons: unknown setting; did you mean `partitions`?",
        "13: topics.a.key: `order_id` is not a JSON pointer",
        "20: topics.b.routing.rules.0.partition: partition 3 does not exist",
        "21: topics.b.routing.rules.1.when.field: `/status` is no fixed part of the key",
        "22: topics.b.routing.rules.2.when.key.regex: invalid regular expression",
        "24: topics.c.routing.hash: has no effect with `policy: pinned`",
        "25: topics.d.partitions: required wherever keys are hashed",
        "26: topics.e.format: unknown choice `cannal`; did you mean `canal`?",
        "27: `partitions` is already set on line 27",
        "28: topics.g.partitions: the environment variable NO_SUCH_VARIABLE is not set",
    ];
    for ran in [
        check(file, &[]),
        keyway("serve --config k.yaml", &[("k.yaml", file)]),
    ] {
        assert_eq!(
            (ran.code, ran.err.lines().count()),
            (2, expected.len()),
            "{}",
            ran.err
        );
        for (line, expected) in ran.err.lines().zip(expected) {
            assert_contains(line, expected);
        }
    }
}

#[test]
fn unreadable_and_doubtful_files_say_why() {
    let topics = "topics: {t: {partitions: 1}}";
    for (file, message) in [
        (String::new(), "the file is empty"),
        ("topics: [\n".into(), "k.yaml:2: invalid YAML"),
        (
            format!("{KAFKA}topics: {{t: {{partitions: 1, key: {{/id}}}}}}"),
            "needs quotes",
        ),
        (format!("{KAFKA}auth:\n{topics}"), "k.yaml:2: auth: "),
        (
            format!("{KAFKA}limits: {{memory: 20MiB}}\n{topics}"),
            "`limits.memory` (20MiB) must be at least twice `limits.body` (16MiB)",
        ),
        (
            format!("{KAFKA}topics: {{t: {{partitions: 1, fingerprint: abc}}}}"),
            "the routing now has the fingerprint",
        ),
        (topics.into(), "kafka.brokers: list at least one broker"),
    ] {
        let ran = check(&file, &[]);
        assert_eq!(ran.code, 2, "{file}");
        assert_contains(&ran.err, message);
    }
}

#[test]
fn a_lookup_table_is_read_as_a_spreadsheet_saves_it() {
    let file = format!(
        "\u{feff}{KAFKA}topics: {{t: {{partitions: 4, routing: {{policy: rules, rules: [{{lookup: keys.csv}}]}}}}}}\r\n"
    );
    let with = |table| check(&file, &[("keys.csv", table)]);
    let clean = with("007,1\nm-2,3\n");
    assert_eq!(
        (
            clean.code,
            &with("\u{feff}Big ones;\r\nkey;partition\r\n\r\nm-2;3\r\n007;1\r\n").out
        ),
        (0, &clean.out)
    );
    assert_ne!(with("7,1\nm-2,3\n").out, clean.out);
    assert_contains(
        &with("a,1\nb,2\na,3\n").err,
        "keys.csv: line 3: the key \"a\" is already on line 1",
    );
    assert_contains(
        &with("a,4\n").err,
        "keys.csv: line 1: partition 4 does not exist",
    );
}

#[test]
fn secrets_are_never_shown() {
    let file = |rest| {
        format!(
            "auth: {{tokens: [{{name: a, token: hunter1, topics: [t]}}]}}\ntopics: {{t: {{partitions: 1{rest}}}}}\n\
             kafka: {{brokers: [127.0.0.1:1], properties: {{sasl.password: hunter2, sasl.username: \"${{file:secret}}\"}}}}"
        )
    };
    let good = check(&file(""), &[("secret", "hunter3\n")]);
    let bad = check(
        &file(", format: \"${file:secret}\""),
        &[("secret", "hunter3\n")],
    );
    assert_eq!((good.code, bad.code), (0, 2));
    assert_contains(&good.out, r#""sasl.password": "[redacted]""#);
    assert!(
        ![good.out, good.err, bad.out, bad.err]
            .concat()
            .contains("hunter")
    );
}
