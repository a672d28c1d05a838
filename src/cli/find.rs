//! `keyway find`.

use std::{path::PathBuf, time::Duration};

use super::{Usage, load, print};
use crate::{
    replicas::fleet::Period,
    server::find::{self, Bounds, Found, Place, Record},
    text::counted,
};

const SHOWN_CHARACTERS: usize = 200;

#[derive(clap::Args)]
pub struct Find {
    /// The configuration file
    #[arg(long, value_name = "FILE", env = "KEYWAY_CONFIG")]
    config: PathBuf,
    /// The topic
    #[arg(long)]
    topic: String,
    /// How many offsets to read from the end of each of the key's partitions
    #[arg(long, value_name = "OFFSETS", default_value_t = 1_000_000)]
    last: u64,
    /// How many of the key's latest records to show
    #[arg(long, value_name = "RECORDS", default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    /// When to give up
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print JSON, with whole values
    #[arg(long)]
    json: bool,
    /// The key, as a caller would send it
    #[arg(allow_negative_numbers = true)]
    key: String,
}

impl Find {
    /// Says whether the key has any record.
    pub async fn run(self) -> anyhow::Result<bool> {
        let loaded = load(&self.config)?;
        let bounds = Bounds {
            last: self.last,
            limit: self.limit.into(),
            timeout: self.timeout,
            with_values: true,
        };
        let found = match find::find(&loaded, &self.topic, self.key.as_bytes(), &bounds).await {
            Ok(found) => found,
            Err(error) if error.code.retryable() => anyhow::bail!(error.detail),
            Err(error) => return Err(Usage(error.detail).into()),
        };
        if self.json {
            print(serde_json::to_string_pretty(&found)? + "\n");
        } else {
            print(render(&found).join("\n") + "\n");
        }
        Ok(found.count > 0 || found.waiting.is_some_and(|waiting| waiting.count > 0))
    }
}

fn render(found: &Found) -> Vec<String> {
    let mut lines: Vec<_> = found.places.iter().map(describe_place).collect();
    for searched in found.searched.iter().filter(|searched| !searched.whole) {
        lines.push(format!(
            "Partition {} was read only from offset {}; raise --last to read more.",
            searched.partition, searched.from
        ));
    }
    let shown = found.records.len() as u64;
    lines.push(if shown < found.count {
        format!(
            "Found {}, of which these are the last {shown}.",
            counted(found.count, "record")
        )
    } else {
        format!("Found {}.", counted(found.count, "record"))
    });
    if shown > 0 {
        lines.extend(table("partition", &found.records));
        lines.extend(describe_groups(found));
    }
    if let Some(waiting) = found.waiting.as_ref().filter(|waiting| waiting.count > 0) {
        lines.push(format!(
            "Deferred, and waiting in `{}`: {}.",
            waiting.topic,
            counted(waiting.count, "record")
        ));
        lines.extend(table("queue", &waiting.records));
        if waiting.searched.iter().any(|searched| !searched.whole) {
            lines.push("Only the end of a queue was read; raise --last to read more.".into());
        }
    }
    lines.extend(found.notes.iter().map(|note| format!("Note: {note}.")));
    lines
}

fn table(first_column: &str, records: &[Record]) -> Vec<String> {
    let mut lines = vec![format!(
        "\n{first_column:>9} {:>12}  {:<24}  value",
        "offset", "time"
    )];
    for record in records {
        let time = record.time.as_deref().unwrap_or("");
        lines.push(format!(
            "{:>9} {:>12}  {time:<24}  {}",
            record.partition,
            record.offset,
            describe_value(record)
        ));
    }
    lines.push(String::new());
    lines
}

fn describe_groups(found: &Found) -> Vec<String> {
    let mut lines = Vec::new();
    for group in &found.groups {
        let name = group.name.escape_debug();
        let unread: Vec<_> = found
            .records
            .iter()
            .filter(|record| !record.read_by.contains(&group.name))
            .collect();
        lines.push(match unread.first() {
            None => format!("The group `{name}` has read all of them."),
            Some(next) => format!(
                "The group `{name}` has not read {} of them, the first at offset {} of partition {}.",
                unread.len(), next.offset, next.partition
            ),
        });
    }
    if found.groups.is_empty() && found.notes.is_empty() {
        lines.push("No group has committed an offset on this topic.".into());
    }
    lines
}

fn describe_place(place: &Place) -> String {
    let routing = match place.routing {
        Period::Earlier => "An earlier routing",
        Period::InForce => "The routing in force",
        Period::Next => "The routing that keys are moving to",
    };
    match (&place.rule, &place.partitions[..]) {
        (Some(rule), [partition]) => {
            format!("{routing} puts the key in partition {partition}, by `{rule}`.")
        }
        (Some(_), _) => format!("{routing} puts the key in a partition that the topic lacks."),
        (None, _) => {
            format!("{routing} does not place the key by itself, so every partition was read.")
        }
    }
}

/// Control characters are escaped, so that a value can neither break the table nor steer the terminal.
fn describe_value(record: &Record) -> String {
    match (&record.value, record.value_bytes) {
        (Some(text), _) => {
            let mut shown = String::new();
            for character in text.chars().take(SHOWN_CHARACTERS) {
                if character.is_control() {
                    shown.extend(character.escape_debug());
                } else {
                    shown.push(character);
                }
            }
            if text.chars().nth(SHOWN_CHARACTERS).is_some() {
                shown.push('…');
            }
            shown
        }
        (None, Some(bytes)) => format!("({bytes} bytes)"),
        (None, None) => "(tombstone)".into(),
    }
}
