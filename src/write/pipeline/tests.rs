use proptest::prelude::*;

use super::*;
use crate::{
    formats::rest_proxy,
    model::{ErrorCode, Event},
    testing::{damaged, seeded},
};

const ORDERS: &str = r#"{partitions: 12, key: "{/id}"}"#;
const PINNED: &str = "{routing: {policy: pinned, partition: 0}}";
const JSON: Headers = &[("content-type", "application/json")];
const PROXY: Form = Form::RestProxy {
    encoding: rest_proxy::Encoding::Json,
    partition: None,
};

type Headers<'a> = &'a [(&'static str, &'a str)];

pub fn pipeline(settings: &str) -> Pipeline {
    let mut errors = ConfigErrors::default();
    let parsed =
        config::parse(format!("topics: {{t: {settings}}}").as_bytes(), &mut errors).unwrap();
    let pipeline = Pipeline::build(&parsed.config.topics["t"], &At::topic("t"), &mut errors);
    assert!(errors.is_empty(), "{errors}");
    pipeline
}

pub fn decode(
    pipeline: &Pipeline,
    form: Form,
    headers: Headers,
    body: impl AsRef<[u8]>,
) -> Result<Events, RequestError> {
    let headers = headers
        .iter()
        .map(|&(name, value)| (HeaderName::from_static(name), value.parse().unwrap()))
        .collect();
    let writable = [true, false, true];
    let context = Context {
        schemas: RequestSchemas::NONE,
        stream: None,
        caller: None,
        sent_to: None,
        redriven: None,
        next: None,
        form,
        headers: &headers,
        key: None,
        limits: &Limits::default(),
        writable: &writable,
        admission: &AdmitAll,
    };
    pipeline.decode(&Bytes::copy_from_slice(body.as_ref()), &context)
}

fn decode_events(
    settings: &str,
    headers: Headers,
    body: impl AsRef<[u8]>,
) -> Result<Events, RequestError> {
    decode(&pipeline(settings), Form::Events, headers, body)
}

fn records(settings: &str, list: &str) -> Result<Events, RequestError> {
    decode(
        &pipeline(settings),
        Form::Records,
        JSON,
        format!(r#"{{"records":[{list}]}}"#),
    )
}

pub fn texts<'a>(
    events: &'a Events,
    part: fn(&'a Events, &Event) -> Option<&'a [u8]>,
) -> Vec<String> {
    events
        .list
        .iter()
        .map(|event| {
            part(events, event).map_or("<null>".into(), |bytes| {
                String::from_utf8_lossy(bytes).into()
            })
        })
        .collect()
}

fn partitions(events: Result<Events, RequestError>) -> Vec<u32> {
    events
        .unwrap()
        .list
        .iter()
        .map(|event| event.partition)
        .collect()
}

fn header_texts(events: &Events) -> Vec<String> {
    let show = |(name, value): (&[u8], Option<&[u8]>)| {
        format!(
            "{}={}",
            name.escape_ascii(),
            value.unwrap_or(b"<null>").escape_ascii()
        )
    };
    events.headers(&events.list[0]).map(show).collect()
}

#[track_caller]
pub fn assert_refused(result: Result<Events, RequestError>, code: ErrorCode, detail: &str) {
    let error = result.expect_err(detail);
    assert!(
        error.code == code && error.detail.contains(detail),
        "{error:?}"
    );
}

#[test]
fn a_key_is_its_text_however_it_is_written() {
    let events = decode_events(
        ORDERS,
        JSON,
        r#"[{"id":"order-1"},{"\u0069d":"order\u002d1"},{"id":9007199254740993,"price":10.50},{"id":true}]"#,
    )
    .unwrap();
    assert_eq!(
        texts(&events, Events::key),
        ["order-1", "order-1", "9007199254740993", "true"]
    );
    assert_eq!(
        texts(&events, Events::value)[2],
        r#"{"id":9007199254740993,"price":10.50}"#
    );
    assert_eq!(partitions(Ok(events))[..2], [10, 10]);
    assert_eq!(
        partitions(decode_events(
            r#"{partitions: 12, key: "{/id}", key_encoding: json}"#,
            JSON,
            r#"{"id":"order-1"}"#
        )),
        [8]
    );
    let parts = decode_events(
        r#"{partitions: 3, key: "{{{/a/0|/b}}}.{header:Region}"}"#,
        &[("region", "eu")],
        r#"{"a":[1]}{"a":null,"b":"x"}"#,
    );
    assert_eq!(texts(&parts.unwrap(), Events::key), ["{1}.eu", "{x}.eu"]);
}

#[test]
fn an_unusable_key_names_the_event_and_the_field() {
    for (event, code, detail) in [
        (
            "{}",
            ErrorCode::MissingKey,
            "event 1: no key: /id is missing or null",
        ),
        (
            r#"{"id":null}"#,
            ErrorCode::MissingKey,
            "/id is missing or null",
        ),
        (r#"{"id":""}"#, ErrorCode::MissingKey, "/id is empty"),
        (r#"{"id":{}}"#, ErrorCode::InvalidKey, "/id is an object"),
        (
            r#"{"id":"\ud800"}"#,
            ErrorCode::InvalidKey,
            "not valid Unicode",
        ),
        (
            r#"{"id":1,"id":2}"#,
            ErrorCode::InvalidKey,
            "event 1: the member /id is named twice",
        ),
        (
            r#"{"id":1,}"#,
            ErrorCode::Malformed,
            "event 1: invalid JSON at byte",
        ),
        (
            &format!(r#"{{"id":"{}"}}"#, "k".repeat(65_537)),
            ErrorCode::KeyTooLarge,
            "65537 bytes, over limits.key of 65536",
        ),
        (
            &"[".repeat(100_000),
            ErrorCode::TooDeep,
            "limits.depth of 512",
        ),
    ] {
        assert_refused(
            decode_events(ORDERS, JSON, format!(r#"[{{"id":1}},{event}]"#)),
            code,
            detail,
        );
    }
    assert_refused(
        decode_events(ORDERS, &[("content-type", "text/plain")], "hello"),
        ErrorCode::MissingKey,
        "not JSON",
    );
    assert_refused(
        records(ORDERS, r#"{"key":"a","value":{"id":"b"}}"#),
        ErrorCode::KeyMismatch,
        "\"a\" differs from \"b\"",
    );
    assert_refused(
        records("{partitions: 3}", r#"{"key":"","value":1}"#),
        ErrorCode::MissingKey,
        "must give one",
    );
}

#[test]
fn keyless_events_have_a_null_key_and_skip_partitions_without_a_leader() {
    let events = decode_events(
        r#"{partitions: 3, key: "{/id}", keyless: round_robin}"#,
        JSON,
        r#"{}{"id":null}{"id":""}{}"#,
    )
    .unwrap();
    assert_eq!(texts(&events, Events::key), ["<null>"; 4]);
    assert_eq!(partitions(Ok(events)), [0, 2, 0, 2]);
}

#[test]
fn json_as_people_send_it_reads_as_the_clean_form() {
    let [a, b] = [r#"{"id":"a"}"#, r#"{"id": "é"}"#];
    for (content_type, body) in [
        (
            "application/json",
            format!("\u{feff} [\r\n{a} ,\r\n {b}\r\n]\r\n"),
        ),
        ("APPLICATION/JSON; Charset=\"UTF-8\"", format!("{a}{b}")),
        ("application/vnd.shop+json", format!("{a}\n{b}\n")),
        (
            "application/x-ndjson",
            format!("\u{feff}{a}\r\n\r\n  \n{b}"),
        ),
        ("application/jsonl", format!("{a}\r{b}\r")),
        ("application/x-www-form-urlencoded", format!("[{a},{b}]")),
        ("", format!("{a}\n{b}")),
    ] {
        assert_eq!(
            texts(
                &decode_events(ORDERS, &[("content-type", content_type)], body).unwrap(),
                Events::value
            ),
            [a, b],
            "{content_type}"
        );
    }
    let utf16: Vec<u8> = "\u{feff}{}"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_refused(
        decode_events(PINNED, &[], utf16),
        ErrorCode::UnsupportedEncoding,
        "UTF-16",
    );
    assert_refused(
        decode_events(ORDERS, JSON, b"{\"id\":\"\xe9\"}"),
        ErrorCode::UnsupportedEncoding,
        "not UTF-8 at byte 7",
    );
    assert_refused(
        decode_events(
            ORDERS,
            &[("content-type", "application/json; charset=latin1")],
            b,
        ),
        ErrorCode::UnsupportedEncoding,
        "latin1",
    );
    assert_refused(
        decode_events(PINNED, &[], "{\"cut\":"),
        ErrorCode::Malformed,
        "event 0",
    );
    assert_refused(
        decode_events(PINNED, JSON, ""),
        ErrorCode::EmptyBody,
        "empty",
    );
    assert_eq!(decode_events(ORDERS, JSON, "[]").unwrap().messages, 0);
}

#[test]
fn other_bodies_are_one_event_unless_the_topic_splits_them() {
    let values = |settings, headers, body| {
        texts(
            &decode_events(settings, headers, body).unwrap(),
            Events::value,
        )
    };
    assert_eq!(
        values(PINNED, &[], "[warn] disk\nfull"),
        ["[warn] disk\nfull"]
    );
    assert_eq!(
        values(PINNED, &[("content-type", "text/plain")], "[1,2]"),
        ["[1,2]"]
    );
    assert_eq!(
        values(
            "{split: none, routing: {policy: round_robin}}",
            JSON,
            "[1, 2]\n"
        ),
        ["[1, 2]\n"]
    );
    let settings =
        r#"{partitions: 4, split: lines, key_regex: 'user=(\w+)', copy_headers: [X-Syslog-Host]}"#;
    let events = decode_events(
        settings,
        &[("x-syslog-host", "web")],
        "in user=ann\r\n\nout user=bo",
    )
    .unwrap();
    assert_eq!(
        (texts(&events, Events::key), texts(&events, Events::value)),
        (
            vec!["ann".into(), "bo".into()],
            vec!["in user=ann".into(), "out user=bo".into()]
        )
    );
    assert_eq!(header_texts(&events), ["X-Syslog-Host=web"]);
}

#[test]
fn a_timestamp_comes_from_a_field_without_a_float() {
    let settings = "{routing: {policy: round_robin}, timestamp: {field: /date, unit: s}}";
    let events = decode_events(
        settings,
        JSON,
        r#"[{"date":1700000000.123456},{"date":"2023-11-14T23:13:20+01:00"},{}]"#,
    )
    .unwrap();
    assert_eq!(
        events
            .list
            .iter()
            .map(|event| event.timestamp)
            .collect::<Vec<_>>(),
        [1_700_000_000_123, 1_700_000_000_000, 0]
    );
    assert_refused(
        decode_events(settings, JSON, r#"{"date":"01/02/2024"}"#),
        ErrorCode::InvalidTimestamp,
        "/date",
    );
}

#[test]
fn a_forgotten_value_never_deletes() {
    let events = records(
        PINNED,
        r#"{"tombstone":true},{"value_text":""},{"value":null},{"value_base64":"aGk"}"#,
    )
    .unwrap();
    assert_eq!(texts(&events, Events::value), ["<null>", "", "null", "hi"]);
    let beside_null = records(
        PINNED,
        r#"{"value":null,"tombstone":true},{"value":null,"value_text":"a"}"#,
    )
    .unwrap();
    assert_eq!(texts(&beside_null, Events::value), ["<null>", "a"]);
    for (record, detail) in [
        (r#"{"key":"a"}"#, "exactly one of"),
        (r#"{"value":1,"tombstone":true}"#, "exactly one of"),
        (
            r#"{"vaule":1}"#,
            "event 0: unknown member \"vaule\"; did you mean `value`?",
        ),
        (r#"{"value":1,"value":2}"#, "`value` is named twice"),
        (
            r#"{"value_base64":"*"}"#,
            "`value_base64` is not standard base64",
        ),
        (r#"{"value":1,"partition":-1}"#, "`partition`"),
        (
            r#"{"value":1,"headers":[{"key":"a"}]}"#,
            "header 0: unknown member",
        ),
    ] {
        assert_refused(records(PINNED, record), ErrorCode::Malformed, detail);
    }
    assert_refused(
        records(PINNED, r#"{"value":1,"partition":0}"#),
        ErrorCode::InvalidPartition,
        "allow_partition",
    );
}

#[test]
fn headers_arrive_in_order_with_a_valid_trace_context() {
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let body = r#"{"records":[{"value":1,"headers":[{"name":"a","value":"1"},{"name":"a","value_base64":"/w=="},{"name":"b"}]}]}"#;
    let traced = |parent| {
        header_texts(
            &decode(
                &pipeline(PINNED),
                Form::Records,
                &[("traceparent", parent), ("tracestate", "k=v")],
                body,
            )
            .unwrap(),
        )
    };
    assert_eq!(
        traced(parent),
        [
            "a=1",
            "a=\\xff",
            "b=<null>",
            &format!("traceparent={parent}"),
            "tracestate=k=v"
        ]
    );
    assert_eq!(traced("00-nonsense").len(), 3);
}

#[test]
fn the_first_matching_rule_wins_with_every_condition() {
    let settings = r#"{partitions: 9, key: "{/m}.{/n}", allow_split_keys: true, routing: {policy: rules, otherwise: reject, rules: [
        {when: {field: /m, equals: 007}, partition: 0},
        {when: {field: /n, in: [9007199254740993]}, partition: 1},
        {when: {key: {prefix: eu-}}, partition: 2},
        {when: {all: [{key: {regex: '^x+\.'}}, {not: {field: /n, range: {min: 1.5, max: 10}}}]}, partition: 3},
        {when: {any: [{header: Urgent, exists: true}, {field: /vip, equals: true}]}, partition: 4},
        {when: {field: /n, range: {max: 10}}, partitions: [7, 5]}]}}"#;
    let body = r#"{"m":"007","n":1}{"m":7,"n":9007199254740993}{"m":"eu-1","n":1}{"m":"xx","n":10.01}{"m":"a","n":1,"vip":true}{"m":"xx","n":"10"}"#;
    assert_eq!(
        partitions(decode_events(settings, JSON, body)),
        [
            0,
            1,
            2,
            3,
            4,
            [7, 5][crate::routing::hash::place(config::Hash::Murmur2, b"xx.10", 2) as usize]
        ]
    );
    assert_eq!(
        partitions(decode_events(
            settings,
            &[("urgent", "1")],
            r#"{"m":"a","n":99}"#
        )),
        [4]
    );
    assert_refused(
        decode_events(settings, JSON, r#"{"m":7,"n":9007199254740992}"#),
        ErrorCode::Unroutable,
        "no rule matches",
    );
}

#[test]
fn a_tombstone_follows_its_key_or_is_refused() {
    let settings = |key| {
        format!(
            "{{partitions: 4, key: \"{key}\", routing: {{policy: rules, otherwise: {{partition: 1}}, rules: [{{when: {{field: /m, in: [big]}}, partition: 3}}]}}}}"
        )
    };
    assert_eq!(
        partitions(records(
            &settings("{/m}"),
            r#"{"key":"big","tombstone":true},{"key":"small","tombstone":true}"#
        )),
        [3, 1]
    );
    assert_refused(
        records(
            &settings("{/m}.{/n}"),
            r#"{"key":"big.1","tombstone":true}"#,
        ),
        ErrorCode::Unroutable,
        "reads /m",
    );
}

#[test]
fn a_dead_letter_topic_takes_what_cannot_be_keyed() {
    let settings = r#"{partitions: 2, key: "{/id}", on_invalid: {dead_letter: bin}}"#;
    let events = decode_events(
        settings,
        &[("content-type", "application/x-ndjson")],
        "{}\n{\"id\":1}\nbroken",
    )
    .unwrap();
    assert_eq!(
        events
            .list
            .iter()
            .map(|event| event.target)
            .collect::<Vec<_>>(),
        [Target::DeadLetter, Target::Own, Target::DeadLetter]
    );
    assert_eq!(
        header_texts(&events),
        [
            "keyway-error-code=missing_key",
            "keyway-error=no key: /id is missing or null"
        ]
    );
    assert_eq!(texts(&events, Events::value)[2], "broken");
}

const BINARY_EVENT: Headers = &[
    ("content-type", "application/json"),
    ("ce-specversion", "1.0"),
    ("ce-id", "1"),
    ("ce-source", "/shop"),
    ("ce-type", "paid"),
    ("ce-partitionkey", "\"a%20b\""),
];
const STRUCTURED_EVENT: &str = r#"{"specversion":"1.0","id":"1","source":"/shop","type":"paid","partitionkey":"a b","data":{"n":5}}"#;

#[test]
fn cloudevents_have_one_key_in_every_mode() {
    for (settings, key) in [
        ("{partitions: 4}", "a b"),
        (r#"{partitions: 4, key: "{ce:type}/{/n}"}"#, "paid/5"),
    ] {
        let binary = decode_events(settings, BINARY_EVENT, r#"{"n":5}"#).unwrap();
        let events = decode_events(
            settings,
            &[("content-type", "application/cloudevents-batch+json")],
            format!("[{STRUCTURED_EVENT}]"),
        )
        .unwrap();
        assert_eq!(
            [texts(&binary, Events::key), texts(&events, Events::key)],
            [[key]; 2]
        );
        assert_eq!(
            header_texts(&binary)[4..],
            ["ce_partitionkey=a b", "content-type=application/json"]
        );
        assert_eq!(texts(&events, Events::value), [STRUCTURED_EVENT]);
        assert_eq!(
            header_texts(&events),
            ["content-type=application/cloudevents+json; charset=UTF-8"]
        );
    }
    assert_eq!(
        texts(
            &decode_events(PINNED, BINARY_EVENT, "").unwrap(),
            Events::value
        ),
        [""]
    );
    assert_refused(
        decode_events(PINNED, &BINARY_EVENT[..3], "1"),
        ErrorCode::InvalidEvent,
        "`source`",
    );
}

#[test]
fn rest_proxy_keys_are_confluents_bytes_once_the_topic_says_so() {
    let body = r#"{"value_schema":null,"records":[{"key":"order\u002d1","value":{"a": 1.50}},{"key":{ "b":[1.50,1e3,1e-4,"\u001f"] }},{"key":7,"value":null}]}"#;
    let events = decode(
        &pipeline("{partitions: 12, key_encoding: json}"),
        PROXY,
        &[],
        body,
    )
    .unwrap();
    assert_eq!(
        texts(&events, Events::key),
        [r#""order-1""#, r#"{"b":[1.5,1000.0,1.0E-4,"\u001F"]}"#, "7"]
    );
    assert_eq!(
        texts(&events, Events::value),
        [r#"{"a": 1.50}"#, "<null>", "<null>"]
    );
    assert_eq!(
        partitions(decode(
            &pipeline("{partitions: 12, key_encoding: text}"),
            PROXY,
            &[],
            body
        ))[0],
        10
    );
    assert_refused(
        decode(&pipeline("{partitions: 12}"), PROXY, &[], body),
        ErrorCode::InvalidKey,
        "`key_encoding`",
    );
    let huge = format!(r#"{{"records":[{{"key":["{}"]}}]}}"#, "k".repeat(1 << 20));
    assert_refused(
        decode(
            &pipeline("{partitions: 12, key_encoding: json}"),
            PROXY,
            &[],
            huge,
        ),
        ErrorCode::KeyTooLarge,
        "`key` has",
    );
}

#[test]
fn fingerprints_never_change_and_follow_only_the_routing() {
    let print = |settings| pipeline(settings).fingerprint;
    let rules = r#"{partitions: 4, key: "{/m}", routing: {policy: rules, hash: jump, rules: [{when: {not: {field: /m, in: [b, a]}}, partitions: [1, 0]}]}}"#;
    let canal = "{partitions: 12, format: canal, cdc: {tables: {a.b: {columns: [id]}}}}";
    assert_eq!(
        [ORDERS, PINNED, rules, canal].map(print),
        [
            "68f28b7871b7a8c6",
            "f14cb7fecead5afa",
            "7180dceb366856a9",
            "960a043d5e58ca7e"
        ]
    );
    assert_eq!(
        print(
            r#"{partitions: 12, key: "{/id}", key_encoding: text, paused: true, routing: {hash: murmur2}}"#
        ),
        print(ORDERS)
    );
    assert_ne!(print(r#"{partitions: 16, key: "{/id}"}"#), print(ORDERS));
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn no_decoder_panics_on_damaged_input(seed: u64) {
        let keyed = pipeline(r#"{partitions: 3, key: "{/n}", key_encoding: json, timestamp: {field: /t}}"#);
        for (form, content_type, body) in [
            (Form::Events, "", r#"[{"n":"a\n","t":1e3},{"n":2}]"#),
            (Form::Events, "application/x-ndjson", "{\"n\":1}\n{\"n\":2}"),
            (Form::Events, "application/cloudevents+json", STRUCTURED_EVENT),
            (Form::Records, "", r#"{"records":[{"value":{"n":1},"headers":[{"name":"a","value":"b"}]},{"key":"k","tombstone":true}]}"#),
            (PROXY, "", r#"{"records":[{"key":{"a":[1.5]},"value":"v","headers":[{"key":"a","value":"YQ=="}]}]}"#),
        ] {
            let result = decode(&keyed, form, &[("content-type", content_type)], damaged(body.as_bytes(), seed));
            prop_assert!(result.map_or_else(|error| !error.code.retryable(), |events| events.list.len() == events.messages as usize));
        }
    }
}
