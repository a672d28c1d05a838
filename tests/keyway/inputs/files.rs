//! Lookup tables, key samples and settings as people export and type them.

use serde_json::{Value, json};

use crate::support::{Ran, assert_contains, gateway::Gateway, keyway};

const KAFKA: &str = "kafka: {brokers: [127.0.0.1:1]}\n";
const LOOKUP: &str = "topics: {t: {partitions: 12, routing: {policy: rules, rules: [{lookup: t.csv}], otherwise: {partition: 0}}}}";

fn check(settings: &str, table: &str) -> Ran {
    keyway(
        "check --offline --config k.yaml",
        &[("k.yaml", settings), ("t.csv", table)],
    )
}

async fn serve(table: &str) -> Gateway {
    let gateway = Gateway::new(None, LOOKUP);
    gateway.write("t.csv", table);
    gateway.started().await
}

async fn partition(gateway: &Gateway, key: &str) -> Value {
    gateway
        .post(&format!("t/events?dry_run=true&key={key}"), 1)
        .await
        .each("partition")[0]
        .take()
}

fn plan(sample: &str) -> Ran {
    let settings = format!("{KAFKA}topics: {{t: {{partitions: 12}}}}");
    keyway(
        "plan --json --config k.yaml --topic t --keys k.csv",
        &[("k.yaml", &settings), ("k.csv", sample)],
    )
}

#[tokio::test]
async fn ordinary_lookup_tables_are_read() {
    for table in [
        "partition_key,partition,note\nm-1,7,big\n",
        "key,partition\nm-1,7\n# m-2,5\n# m-2,6\n",
        "a,3\nb,4\nm-1,7\n",
    ] {
        let checked = check(&format!("{KAFKA}{LOOKUP}"), table);
        assert_eq!(checked.code, 0, "{table}: {}", checked.err);
        let gateway = serve(table).await;
        assert_eq!(partition(&gateway, "m-1").await, 7);
        assert_eq!(partition(&gateway, "m-2").await, 0);
    }
}

#[test]
fn a_no_break_space_in_a_key_fails_check() {
    let checked = check(
        &format!("{KAFKA}{LOOKUP}"),
        "key,partition\nbig\u{a0}shop,7\n",
    );
    assert_eq!(checked.code, 2);
    assert_contains(&checked.err, "has a no-break space");
}

#[test]
fn ordinary_key_samples_are_counted_right() {
    for (sample, keys, events) in [
        ("\"key\"\n\"order-1\"\n\"order-2\"\n", 2, 2),
        ("order_id\norder-1\norder-2\norder-1\n", 2, 3),
        ("key,\norder-1,\norder-2,\n", 2, 2),
        ("key\n\"Acme, Inc.\"\nother\n", 2, 2),
        ("key,note\norder-1,big\norder-2,\n", 2, 2),
        ("key,count\norder-1,\"12,500\"\n", 1, 12_500),
        ("customer_id;events\nc-1;3\nc-2;4\n", 2, 7),
    ] {
        let ran = plan(sample);
        let counted: Value = serde_json::from_str(&ran.out).expect(&ran.err);
        assert_eq!(
            (&counted["keys"], &counted["events"]),
            (&json!(keys), &json!(events)),
            "{sample}"
        );
    }
}

#[test]
fn a_count_that_could_be_a_fraction_is_refused() {
    let ran = plan("key,count\norder-1,\"12,5\"\n");
    assert_eq!(ran.code, 2);
    assert_contains(&ran.err, "line 2");
}

#[test]
fn booleans_are_yamls() {
    for (word, code) in [("True", 0), ("FALSE", 0), ("yes", 2)] {
        let checked = check(
            &format!("{KAFKA}topics: {{t: {{partitions: 1, paused: {word}}}}}"),
            "",
        );
        assert_eq!(checked.code, code, "{word}: {}", checked.err);
    }
}

#[test]
fn a_property_without_effect_is_named() {
    let settings = "kafka: {brokers: [127.0.0.1:1], properties: {linger.ms: 60000}}\ntopics: {t: {partitions: 1}}";
    let checked = check(settings, "");
    assert_eq!(checked.code, 2);
    assert_contains(&checked.err, "linger.ms");
}

#[test]
fn the_long_fingerprint_guards_the_delivery_and_the_short_one_stays_valid() {
    let file = |settings: &str| {
        format!("{KAFKA}fleet: none\ntopics: {{t: {{partitions: 12, {settings}}}}}")
    };
    let advice = check(&file("delivery: exactly_once"), "").err;
    let long = advice
        .split("`fingerprint: \"")
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap();
    let short = long.split('-').next().unwrap();
    assert_eq!(
        check(
            &file(&format!("delivery: exactly_once, fingerprint: {long}")),
            ""
        )
        .code,
        0
    );
    assert_eq!(check(&file(&format!("fingerprint: '{short}'")), "").code, 0);
    let changed = check(&file(&format!("fingerprint: {long}")), "");
    assert_eq!(changed.code, 2);
    assert_contains(&changed.err, "`delivery`");
}
