use std::collections::HashMap;

use super::*;
use crate::{config::Hash, routing::hash::place};

fn twelve() -> Shape<'static> {
    Shape {
        partitions: 12,
        reach_by_rule: vec![(0..12).collect()],
        rule_names: &[],
        show_key: &<[u8]>::to_vec,
        otherwise: None,
        is_balanced: false,
        routing: None,
    }
}

/// A minute of `count` hashed events, whose key and size `next` draws.
fn minute(count: u64, mut next: impl FnMut(&mut fastrand::Rng) -> (String, u32)) -> Window {
    let mut window = Window::default();
    let mut rng = fastrand::Rng::with_seed(1);
    for index in 0..count {
        let (key, bytes) = next(&mut rng);
        let sample = Sample {
            key: Some(key.as_bytes()),
            partition: place(Hash::Murmur2, key.as_bytes(), 12),
            bytes,
            via: Via::Policy,
        };
        window.record(index * 60 / count, true, [sample].into_iter());
    }
    window
}

fn background(rng: &mut fastrand::Rng) -> (String, u32) {
    (format!("key-{}", rng.u32(..10_000)), 200)
}

#[test]
fn a_key_with_sixty_percent_is_named_and_forgotten_a_minute_later() {
    let window = minute(100_000, |rng| {
        if rng.f64() < 0.6 {
            ("order-1".into(), 200)
        } else {
            background(rng)
        }
    });
    let report = window.report(59, &twelve(), &[]);
    let top = &report.hot_keys[0];
    assert_eq!(
        (report.diagnosis.code, top.key.as_str(), top.partition),
        ("hot_key", "order-1", 10)
    );
    assert!((top.share - 0.6).abs() < 0.01 && top.error < 0.01);
    assert_eq!(report.split_keys.events, 0);
    let later = window.report(120, &twelve(), &[]);
    assert_eq!(
        (later.skew_ratio, later.hot_keys.len(), later.diagnosis.code),
        (0.0, 0, "too_little_traffic")
    );
    assert_eq!(
        later
            .history
            .iter()
            .map(|moment| moment.events_per_second * 10.0)
            .sum::<f64>()
            .round(),
        100_000.0
    );
}

#[test]
fn the_top_ten_of_zipf_over_a_million_keys_match_an_exact_count_in_fixed_memory() {
    let mut sum = 0.0;
    let cumulative: Vec<f64> = (1..=1_000_000)
        .map(|rank| {
            sum += 1.0 / f64::from(rank);
            sum
        })
        .collect();
    let mut exact = HashMap::<String, u64>::new();
    let window = minute(600_000, |rng| {
        let draw = rng.f64() * sum;
        let key = format!("key-{}", cumulative.partition_point(|&below| below < draw));
        *exact.entry(key.clone()).or_default() += 1;
        (key, 200)
    });
    let mut exact: Vec<_> = exact.into_iter().collect();
    exact.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let report = window.report(59, &twelve(), &[]);
    assert_eq!(report.hot_keys.len(), 10);
    for (hot, (key, count)) in report.hot_keys.iter().zip(exact) {
        assert_eq!(hot.key, key);
        assert!((hot.share..=hot.share + hot.error + 1e-12).contains(&(count as f64 / 600_000.0)));
    }
    let tables: usize = window.slices.iter().map(|slice| slice.keys.memory()).sum();
    assert!(tables + size_of_val(&window.splits.last_seen[..]) < 2 << 20);
}

#[test]
fn each_cause_has_its_diagnosis() {
    let code = |window: Window| window.report(59, &twelve(), &[]).diagnosis.code;
    assert_eq!(code(minute(50_000, background)), "balanced");
    assert_eq!(code(minute(100, background)), "too_little_traffic");
    assert_eq!(
        code(minute(5_000, |rng| (
            format!("region-{}", rng.u32(..4)),
            200
        ))),
        "too_few_keys"
    );
    assert_eq!(
        code(minute(50_000, |rng| if rng.f64() < 0.01 {
            ("big".into(), 50_000)
        } else {
            background(rng)
        })),
        "hot_key"
    );
    let together: Vec<_> = (0..)
        .map(|n| format!("shop-{n}"))
        .filter(|key| place(Hash::Murmur2, key.as_bytes(), 12) == 3)
        .take(4)
        .collect();
    let collide = |rng: &mut fastrand::Rng| {
        if rng.f64() < 0.2 {
            (together[rng.usize(..4)].clone(), 200)
        } else {
            background(rng)
        }
    };
    assert_eq!(code(minute(50_000, collide)), "colliding_keys");
}

#[test]
fn rules_are_blamed_only_for_what_they_can_reach() {
    let names = ["eu".to_owned(), "otherwise".to_owned()];
    let code = |reach_by_rule: Vec<Vec<u32>>, place: fn(u32) -> (u32, u16)| {
        let mut window = Window::default();
        for n in 0..10_000u32 {
            let ((partition, rule), key) = (place(n), n.to_le_bytes());
            window.record(
                0,
                false,
                [Sample {
                    key: Some(&key),
                    partition,
                    bytes: 9,
                    via: Via::Rule(rule),
                }]
                .into_iter(),
            );
        }
        window
            .report(
                0,
                &Shape {
                    partitions: 12,
                    reach_by_rule,
                    rule_names: &names,
                    show_key: &<[u8]>::to_vec,
                    otherwise: None,
                    is_balanced: false,
                    routing: None,
                },
                &[],
            )
            .diagnosis
            .code
    };
    assert_eq!(
        code(vec![vec![0], vec![1, 2, 3]], |n| if n % 10 < 7 {
            (0, 0)
        } else {
            (1 + n % 3, 1)
        }),
        "rule_takes_most"
    );
    assert_eq!(
        code(vec![vec![0], vec![1, 2, 3]], |n| (
            n % 4,
            u16::from(n % 4 > 0)
        )),
        "balanced"
    );
    assert_eq!(code(vec![vec![5]], |_| (5, 0)), "balanced");
}

#[test]
fn a_key_on_two_partitions_is_counted_and_shown() {
    let mut window = Window::default();
    let samples = [1, 1, 4].map(|partition| Sample {
        key: Some(b"a\xff"),
        partition,
        bytes: 1,
        via: Via::Caller,
    });
    assert_eq!(window.record(0, true, samples.into_iter()), 1);
    let example = &window.report(0, &twelve(), &[]).split_keys.examples[0];
    assert_eq!(
        (example.key.as_str(), example.partitions),
        ("a\\xff", [1, 4])
    );
}

#[test]
fn a_topic_stays_within_its_share_of_memory_and_still_names_its_hot_key() {
    let share = super::MEMORY / 1000;
    let mut window = Window::default();
    window.limit_memory(share);
    for number in 0..60_000_u64 {
        let key = if number % 2 == 0 {
            "hot".into()
        } else {
            format!("key-{number}")
        };
        let sample = Sample {
            key: Some(key.as_bytes()),
            partition: 0,
            bytes: 1,
            via: crate::model::Via::Policy,
        };
        window.record(number / 1000, true, std::iter::once(sample));
    }
    let keys: usize = window.slices.iter().map(|slice| slice.keys.memory()).sum();
    assert!(keys + size_of_val(&window.splits.last_seen[..]) <= share);
    assert_eq!(window.report(59, &twelve(), &[]).hot_keys[0].key, "hot");
}

#[test]
fn replicas_add_up_to_bounds_that_hold_a_keys_true_share() {
    let hot = minute(10_000, |rng| {
        if rng.bool() {
            ("order-1".into(), 200)
        } else {
            background(rng)
        }
    });
    let calm = minute(30_000, background);
    let own = hot.report(59, &twelve(), &[]);
    let all = calm.report(59, &twelve(), &[hot.summary(59, &<[u8]>::to_vec)]);
    let top = &all.hot_keys[0];
    assert_eq!((all.events, top.key.as_str()), (40_000, "order-1"));
    assert!((top.share - own.hot_keys[0].share / 4.0).abs() < 0.001 && top.error < 0.01);
}

fn with_rules(otherwise: Option<Vec<u32>>) -> Shape<'static> {
    let routing = PresentRouting {
        partitions: 12,
        hash: "murmur2".into(),
        has_rules: true,
        otherwise,
    };
    Shape {
        routing: Some(routing),
        ..twelve()
    }
}

#[test]
fn the_remedy_isolates_the_key_that_is_hot_by_bytes_and_keeps_refusing_other_keys() {
    let window = minute(50_000, |rng| match rng.u32(..100) {
        0 => ("big\u{9b}".into(), 50_000),
        1..=3 => ("frequent".into(), 200),
        _ => background(rng),
    });
    let remedy = window.report(59, &with_rules(None), &[]).remedy.unwrap();
    assert!(
        remedy.contains(r#"{equals: "big\u009b"}}, partition: 12}"#)
            && remedy.ends_with("otherwise: reject\n"),
        "{remedy}"
    );
}

#[test]
fn the_remedy_is_the_same_at_each_look_at_one_load() {
    let together = Vec::from_iter(
        (0..)
            .map(|n| format!("shop-{n}"))
            .filter(|key| place(Hash::Murmur2, key.as_bytes(), 12) == 3)
            .take(3),
    );
    let remedies = (0..6).map(|look| {
        let mut rng = fastrand::Rng::with_seed(look);
        let window = minute(100_000, |_| match rng.usize(..100) {
            0..=2 => (together[0].clone(), 200),
            3..=4 => (together[1].clone(), 200),
            5 => (together[2].clone(), 200),
            _ => (format!("key-{}", rng.u32(..)), 200),
        });
        window
            .report(59, &with_rules(Some((0..12).collect())), &[])
            .remedy
            .unwrap()
    });
    let partitions = std::collections::BTreeSet::from_iter(remedies.map(|remedy| {
        (
            remedy.starts_with("partitions: 12"),
            remedy.contains(&together[0]),
        )
    }));
    assert_eq!(partitions, [(true, true)].into());
}

#[test]
fn a_change_of_routing_keeps_the_history_and_raises_no_alarm() {
    let mut window = minute(60_000, background);
    window.clear(59);
    window.record(
        60,
        false,
        (0..5000).map(|_| Sample {
            key: Some(b"first"),
            partition: 0,
            bytes: 1,
            via: Via::Policy,
        }),
    );
    let report = window.report(61, &twelve(), &[]);
    assert_eq!(report.diagnosis.code, "too_little_traffic");
    assert!(
        report
            .history
            .iter()
            .all(|moment| moment.events_per_second == 1000.0)
    );
}
