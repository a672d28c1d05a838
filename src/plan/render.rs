//! A plan as text for a terminal.

use super::{Plan, Spread};
use crate::config::{Hash, word};

const BAR_WIDTH: u64 = 24;

pub fn render(plan: &Plan) -> String {
    let Plan {
        topic,
        keys,
        events,
        moved_keys,
        ..
    } = plan;
    let mut lines = vec![format!(
        "{topic}: {keys} keys in {events} events; the new routing has the fingerprint {}.",
        plan.fingerprint
    )];
    let (key_share, traffic_share) = (
        100.0 * plan.moved_key_share,
        100.0 * plan.moved_traffic_share,
    );
    lines.push(match (moved_keys, plan.unplaced_keys) {
        (0, 0) => "No key moves.".to_owned(),
        _ => format!("{moved_keys} keys move: {key_share:.1}% of the keys, with {traffic_share:.1}% of the traffic."),
    });
    lines.extend(plan.examples.iter().map(|moved| {
        format!(
            "  {:?}: from {:?} to {}, {} events",
            moved.key, moved.from, moved.to, moved.events
        )
    }));
    for (count, what) in [
        (
            plan.split_keys,
            "keys were already split over several partitions, so their order is not kept today.",
        ),
        (
            plan.unplaced_keys,
            "keys cannot be placed: the new routing refuses them, or needs more than the key.",
        ),
        (
            plan.keyless_events,
            "records have no key, and are left out.",
        ),
    ] {
        lines.extend((count > 0).then(|| format!("{count} {what}")));
    }
    lines.extend(plan.old_producer.as_ref().map(|old| {
        let client = match old.hash {
            Hash::Murmur2 => ", as the Java producer does",
            Hash::Crc32 => ", as librdkafka does by default",
            Hash::Fnv1a => ", as Sarama does",
            Hash::Jump => "",
        };
        let settings = format!(
            "`partitions: {}`, `hash: {}` and `key_encoding: {}`",
            old.partitions,
            word(old.hash),
            word(old.key_encoding)
        );
        format!(
            "{:.1}% of the keys were placed with {settings}{client}.",
            100.0 * old.explains
        )
    }));
    lines.push(String::new());
    lines.extend(table(&plan.before, &plan.after));
    if let Some(lag) = &plan.lag {
        let behind: Vec<_> = lag
            .iter()
            .filter(|lag| lag.records > 0)
            .map(|lag| format!("{} on partition {}", lag.records, lag.partition))
            .collect();
        lines.push(match behind.is_empty() {
            true => "\nThe group has caught up on every partition that keys leave.".to_owned(),
            false => {
                format!(
                    "\nThe group has records left to read, which moved keys would overtake: {}.",
                    behind.join(", ")
                )
            }
        });
    }
    lines.extend(plan.suggestion.as_ref().map(|suggestion| {
        match suggestion.moved_keys {
            0 => {
                "\nNo move of a few keys helps. For one hot key, add a partition and ask again, or choose a finer key."
                    .to_owned()
            }
            moved => format!(
                "\nMoving {moved} keys brings the skew to {:.2}:\n\n{}",
                suggestion.skew_ratio,
                suggestion.yaml.trim_end()
            ),
        }
    }));
    lines.join("\n") + "\n"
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
