//! A plan as text for a terminal.

use super::{Lag, Plan, Spread, recognise::Producer};
use crate::{
    config::{Hash, KeyEncoding, word},
    text::counted,
};

const BAR_WIDTH: u64 = 24;

pub fn render(plan: &Plan) -> String {
    let mut lines = summary(plan);
    lines.extend(plan.old_producer.as_ref().map(describe_producer));
    lines.push(String::new());
    lines.extend(table(&plan.before, &plan.after));
    if let (Some(lag), Some(unknown)) = (&plan.lag, &plan.unknown_to_group) {
        lines.push(String::new());
        lines.extend(describe_group(lag, unknown));
        lines.extend(match plan.move_seconds {
            Some(seconds) => Some(format!("At its present speed, the group needs about {seconds} s for that. A move takes as long, and beyond a few seconds it needs `overflow`.")),
            None => lag.iter().any(|lag| lag.records > 0).then(|| "It has not committed while this looked, so a move could wait for good.".into()),
        });
        lines.extend(plan.warning.clone());
    }
    if let Some(suggestion) = &plan.suggestion {
        lines.push(String::new());
        lines.push(match suggestion.moved_keys {
            _ if let Some(round) = &suggestion.round => {
                format!("The topic balances itself. Under this load, {round}.")
            }
            0 => "No move of a few keys helps.".to_owned(),
            moved => format!(
                "Moving {} brings the skew to {:.2}:\n\n{}",
                counted(moved as u64, "key"),
                suggestion.skew_ratio,
                suggestion.yaml.trim_end()
            ),
        });
    }
    lines.join("\n") + "\n"
}

fn summary(plan: &Plan) -> Vec<String> {
    let keys = counted(plan.keys, "key");
    let events = counted(plan.events, "event");
    let mut lines = vec![format!(
        "{}: {keys} in {events}; the new routing has the fingerprint {}.",
        plan.topic, plan.fingerprint
    )];
    lines.extend(plan.hottest_key.as_ref().map(|hottest| {
        format!(
            "The hottest key, {:?}, has {:.1}% of the events.",
            hottest.key,
            100.0 * hottest.share
        )
    }));
    let shares = format!(
        "{:.1}% of the keys, with {:.1}% of the traffic",
        100.0 * plan.moved_key_share,
        100.0 * plan.moved_traffic_share
    );
    lines.push(match (plan.moved_keys, plan.unplaced_keys) {
        (0, 0) => "No key moves.".to_owned(),
        (1, _) => format!("1 key moves: {shares}."),
        (moved, _) => format!("{moved} keys move: {shares}."),
    });
    for moved in &plan.examples {
        lines.push(format!(
            "  {:?}: from {:?} to {}, {}",
            moved.key,
            moved.from,
            moved.to,
            counted(moved.events, "event")
        ));
    }
    for (count, noun, what) in [
        (
            plan.split_keys,
            "key",
            "already reached several partitions, by an earlier move or by a producer that splits keys.",
        ),
        (
            plan.unplaced_keys,
            "key",
            "cannot be placed: the new routing refuses them, or needs more than the key.",
        ),
        (
            plan.keyless_events,
            "record",
            "without a key had to be left out.",
        ),
    ] {
        if count > 0 {
            lines.push(format!("{} {what}", counted(count, noun)));
        }
    }
    lines
}

pub fn describe_producer(old: &Producer) -> String {
    let client = match old.hash {
        Hash::Murmur2 => ", as the Java producer does",
        Hash::Crc32 => ", as librdkafka does by default",
        Hash::Fnv1a => ", as Sarama does",
        Hash::Jump => "",
    };
    let stored_as = match old.key_encoding {
        _ if old.has_key_schema => {
            " The stored keys look framed with a schema, which needs `schema.key` in place of `key_encoding`."
        }
        KeyEncoding::Long => {
            " The stored keys are 8-byte integers, and not the digits that a template gives by default."
        }
        KeyEncoding::Int => {
            " The stored keys are 4-byte integers, and not the digits that a template gives by default."
        }
        KeyEncoding::Text | KeyEncoding::Json | KeyEncoding::Uuid => "",
    };
    let settings = format!(
        "`partitions: {}`, `hash: {}` and `key_encoding: {}`",
        old.partitions,
        word(old.hash),
        word(old.key_encoding)
    );
    format!(
        "{:.1}% of the keys were placed with {settings}{client}.{stored_as}",
        100.0 * old.explains
    )
}

fn describe_group(lag: &[Lag], unknown: &[u32]) -> Vec<String> {
    let behind = lag.iter().filter(|lag| lag.records > 0);
    let behind: Vec<_> = behind
        .map(|lag| format!("{} on partition {}", lag.records, lag.partition))
        .collect();
    let mut lines = Vec::new();
    if !behind.is_empty() {
        lines.push(format!(
            "The group has records left to read, which moved keys would overtake: {}.",
            behind.join(", ")
        ));
    }
    if !unknown.is_empty() {
        lines.push(format!(
            "The group does not read partitions {unknown:?} yet, and with `auto.offset.reset=latest` would skip their first records. \
             Consumers meet new partitions at their next metadata refresh, which by default can take five minutes."
        ));
    }
    if lines.is_empty() {
        lines.push("The group has caught up on every partition that keys leave, and reads every partition that they go to.".into());
    }
    lines
}

fn table(before: &Spread, after: &Spread) -> Vec<String> {
    let most = before
        .events
        .iter()
        .chain(&after.events)
        .copied()
        .max()
        .unwrap_or(0)
        .max(1);
    let cell = |spread: &Spread, partition: usize| {
        let events = spread.events.get(partition).copied().unwrap_or(0);
        format!(
            "{events:>10} {}",
            "█".repeat((events * BAR_WIDTH).div_ceil(most) as usize)
        )
    };
    let row = |label: &str, before: String, after: String| {
        format!("{label:>9} {before:<36}{after}")
            .trim_end()
            .to_owned()
    };
    let rows = (0..before.events.len().max(after.events.len()))
        .map(|index| row(&index.to_string(), cell(before, index), cell(after, index)));
    let head = row(
        "partition",
        format!("{:>10}", "before"),
        format!("{:>10}", "after"),
    );
    let foot = row(
        "skew",
        format!("{:>10.2}", before.skew_ratio),
        format!("{:>10.2}", after.skew_ratio),
    );
    [head].into_iter().chain(rows).chain([foot]).collect()
}
