//! `keyway plan` on a file of keys.

use serde_json::Value;

use crate::support::{assert_contains, keyway};

fn file(topic: &str) -> String {
    format!(
        "kafka: {{brokers: [127.0.0.1:1]}}\ntopics:\n  t:\n    {}\n",
        topic.replace('\n', "\n    ")
    )
}

fn plan(old: &str, new: &str, keys: (&str, &str), options: &str) -> String {
    let ran = keyway(
        &format!(
            "plan --config new --from old --topic t --keys {}{options}",
            keys.0
        ),
        &[("old", &file(old)), ("new", &file(new)), keys],
    );
    assert_eq!(ran.code, 0, "{}", ran.err);
    ran.out
}

#[test]
fn growing_to_sixteen_moves_three_quarters_or_with_jump_one_quarter() {
    let keys: String = (0..20_000)
        .map(|number| format!("order-{number}\r\n"))
        .collect();
    for (hash, expected) in [("murmur2", 0.75), ("jump", 0.25)] {
        let [old, new] =
            [12, 16].map(|count| format!("partitions: {count}\nrouting: {{hash: {hash}}}"));
        let moved: Value =
            serde_json::from_str(&plan(&old, &new, ("keys", &keys), " --json")).unwrap();
        assert!(
            (moved["moved_key_share"].as_f64().unwrap() - expected).abs() < 0.02,
            "{moved}"
        );
        assert_contains(&plan(&old, &old, ("keys", &keys), ""), "No key moves.");
    }
}

#[test]
fn the_suggested_rules_do_what_the_plan_says() {
    let header = "key,count\n".to_owned();
    let keys = (0..2000).fold(header, |table, number| {
        table + &format!("k{number},{}\n", if number < 12 { 900 } else { 5 })
    });
    let today = "partitions: 12";
    let first: Value = serde_json::from_str(&plan(
        today,
        today,
        ("keys.csv", &keys),
        " --suggest --json",
    ))
    .unwrap();
    let suggestion = &first["suggestion"];
    let second: Value = serde_json::from_str(&plan(
        today,
        suggestion["yaml"].as_str().unwrap(),
        ("keys.csv", &keys),
        " --json",
    ))
    .unwrap();
    assert_eq!(
        (&second["moved_keys"], &second["after"]["skew_ratio"]),
        (&suggestion["moved_keys"], &suggestion["skew_ratio"])
    );
    assert!(
        second["moved_keys"].as_u64() < Some(10)
            && second["after"]["skew_ratio"].as_f64() < second["before"]["skew_ratio"].as_f64(),
        "{second}"
    );
}

#[test]
fn a_hot_key_is_suggested_only_for_a_partition_of_its_own() {
    let mut keys = "key,count\nhot,6000\n".to_owned();
    keys.extend((0..4000).map(|number| format!("k{number},1\n")));
    let shared = plan(
        "partitions: 12",
        "partitions: 12",
        ("keys.csv", &keys),
        " --suggest",
    );
    assert_contains(
        &shared,
        r#"The hottest key, "hot", has 60.0% of the events."#,
    );
    assert_contains(&shared, r#"{equals: "hot"}}, partition: 12}"#);
    let spare = "partitions: 13\nrouting: {policy: rules, rules: [{when: {key: {equals: x}}, partition: 0}], otherwise: {partitions: [0, 1, 2, 3]}}";
    assert_contains(
        &plan(spare, spare, ("keys.csv", &keys), " --suggest"),
        r#"{equals: "hot"}}, partition: 4}"#,
    );
    let checked = keyway(
        "check --offline --config k.yaml",
        &[("k.yaml", &file(spare))],
    );
    assert_contains(
        &checked.out,
        "partitions [4, 5, 6, 7, 8, 9, 10, 11, 12] get no key",
    );
}
