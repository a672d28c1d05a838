//! A topic's view as text for a terminal.

use std::time::Duration;

use super::View;
use crate::{cli::plan::describe_producer, text::counted};

const BAR_WIDTH: u64 = 24;
/// Of more partitions, the busiest are shown.
const MAX_ROWS: usize = 48;

pub fn render(view: &View) -> String {
    let skew = &view.skew;
    let since = humantime::format_duration(Duration::from_secs(skew.window_seconds));
    let mut lines = vec![format!(
        "{}: {} read, of {} offsets in the last {since}; the skew is {:.2}.",
        view.topic,
        counted(skew.events, "record"),
        view.offsets,
        skew.skew_ratio
    )];
    lines.push(
        format!("{} {}", skew.diagnosis.detail, skew.diagnosis.advice)
            .trim_end()
            .to_owned(),
    );
    lines.push(view.producer.as_ref().map_or(
        "No common hash explains where the keys are.".into(),
        describe_producer,
    ));
    lines.extend(skew.split_keys.examples.first().map(|split| {
        format!(
            "Some keys are on several partitions, such as {:?} on {:?}.",
            split.key, split.partitions
        )
    }));
    lines.extend(
        skew.lag_error
            .as_ref()
            .map(|error| format!("The lag is unknown: {error}.")),
    );

    lines.push(format!(
        "\n{:>9} {:>10} {:>12} {:24} {:>10}  group",
        "partition", "records", "bytes", "", "lag"
    ));
    let mut loads = Vec::from_iter(&skew.partitions);
    loads.sort_by_key(|load| std::cmp::Reverse(load.events));
    let most = loads.first().map_or(1, |load| load.events.max(1));
    loads.truncate(MAX_ROWS);
    loads.sort_by_key(|load| load.partition);
    for load in loads {
        let bar = "█".repeat((load.events * BAR_WIDTH).div_ceil(most) as usize);
        let furthest = load
            .lag
            .iter()
            .flatten()
            .max_by_key(|(_, records)| **records);
        let lag = furthest.map_or(String::new(), |(group, records)| {
            format!("{records:>10}  {}", group.escape_debug())
        });
        lines.push(
            format!(
                "{:>9} {:>10} {:>12} {bar:24} {lag}",
                load.partition, load.events, load.bytes
            )
            .trim_end()
            .to_owned(),
        );
    }
    if !skew.hot_keys.is_empty() {
        lines.push(format!("\n{:>9} {:>10}  key", "partition", "share"));
        lines.extend(skew.hot_keys.iter().map(|key| {
            format!(
                "{:>9} {:>9.1}%  {:?}",
                key.partition,
                100.0 * key.share,
                key.key
            )
        }));
    }
    lines.extend(skew.remedy.as_ref().map(|remedy| {
        format!(
            "\nBehind Keyway, these settings would help:\n\n{}",
            remedy.trim_end()
        )
    }));
    lines.extend(skew.remedy_warning.clone());
    lines.join("\n") + "\n"
}
