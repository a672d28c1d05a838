//! Says in plain words why a topic is skewed, and what would help.

use serde::Serialize;

use super::report::{HotKey, Shape};

/// From this ratio of the busiest partition to the mean, a topic is skewed.
const SKEWED: f64 = 1.5;
/// With fewer events a partition, chance alone can give that ratio.
const EVENTS_TO_JUDGE: u64 = 50;
/// With fewer keys a partition, a hash cannot be expected to spread them evenly.
const KEYS_TO_SPREAD: usize = 3;

#[derive(Serialize)]
pub struct Diagnosis {
    pub code: &'static str,
    pub detail: String,
    pub advice: &'static str,
}

/// A window by one measure. Loads are shares of the whole.
pub struct Evidence {
    pub unit: &'static str,
    pub events: u64,
    /// Known only while the keys are few.
    pub distinct_keys: Option<usize>,
    pub ratio: f64,
    /// The reachable partitions that keys share, and those that one key has to itself.
    pub partitions: Vec<(u32, f64)>,
    pub isolated: Vec<u32>,
    pub rules: Vec<f64>,
    /// Heaviest first.
    pub keys: Vec<HotKey>,
}

pub fn diagnose(by_events: &Evidence, by_bytes: &Evidence, shape: &Shape) -> Diagnosis {
    let count = by_events.partitions.len();
    let events = by_events.events;
    let calm = |code, detail| Diagnosis {
        code,
        detail,
        advice: "",
    };
    let is_skewed = |evidence: &Evidence| evidence.ratio >= SKEWED;
    let is_enough = events >= EVENTS_TO_JUDGE * count.max(1) as u64;
    let is_rest_even = !is_enough || !(is_skewed(by_events) || is_skewed(by_bytes));
    if let Some(key) = by_events.keys.first()
        && by_events.isolated.contains(&key.partition)
        && is_rest_even
    {
        let detail = format!(
            "The key {:?} sends {:.0}% of the events, and has partition {} to itself.",
            key.key,
            100.0 * key.share,
            key.partition
        );
        return calm("balanced", detail);
    }
    if count == 1 {
        return calm("balanced", "The policy reaches one partition only.".into());
    }
    if !is_enough {
        return calm(
            "too_little_traffic",
            format!("{events} events are too few to judge {count} partitions."),
        );
    }
    match [by_events, by_bytes]
        .into_iter()
        .find(|evidence| is_skewed(evidence))
    {
        Some(evidence) => explain(evidence, shape),
        None => calm(
            "balanced",
            format!(
                "The busiest partition has {:.2} times the mean.",
                by_events.ratio
            ),
        ),
    }
}

fn explain(evidence: &Evidence, shape: &Shape) -> Diagnosis {
    let Evidence {
        unit,
        distinct_keys,
        partitions,
        ..
    } = evidence;
    let (busiest, load) = partitions
        .iter()
        .copied()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .unwrap_or_default();
    let fair = partitions.iter().map(|(_, share)| share).sum::<f64>() / partitions.len() as f64;
    let percent = |share: f64| format!("{:.0}% of the {unit}", 100.0 * share);
    let there: Vec<_> = evidence
        .keys
        .iter()
        .filter(|key| key.partition == busiest)
        .collect();
    let even_key_share = distinct_keys.map_or(0.0, |count| 1.0 / count.max(1) as f64);
    let stands_out =
        |key: &HotKey| key.share >= SKEWED * even_key_share || *distinct_keys == Some(1);
    let explains_excess = |share: f64| share >= 0.6 * (load - fair);
    let diagnosis = |code, detail, advice| Diagnosis {
        code,
        detail,
        advice,
    };

    let second = there.get(1).map_or(0.0, |key| key.share);
    let is_alone = |key: &HotKey| key.share >= 2.0 * second || key.share >= SKEWED * fair;
    if let Some(key) = there
        .first()
        .filter(|key| stands_out(key) && explains_excess(key.share) && is_alone(key))
    {
        let detail = format!(
            "The key {:?} sends {} to partition {busiest}.",
            key.key,
            percent(key.share)
        );
        let advice = "More partitions will not help. Give this key a partition of its own with a rule, or choose a finer key.";
        return diagnosis("hot_key", detail, advice);
    }
    let rules = evidence
        .rules
        .iter()
        .zip(shape.rule_names)
        .zip(&shape.reach_by_rule);
    let mut overloaded = rules.filter(|((share, _), reach)| {
        reach.contains(&busiest) && **share / reach.len() as f64 >= SKEWED * fair
    });
    if let Some(((share, name), reach)) = overloaded.next() {
        let detail = format!(
            "The rule {name:?} sends {} to {} of {} partitions.",
            percent(*share),
            reach.len(),
            partitions.len()
        );
        return diagnosis(
            "rule_takes_most",
            detail,
            "Give that rule more partitions, or narrow its condition.",
        );
    }
    if let Some(count) =
        distinct_keys.filter(|&count| count > 0 && count < KEYS_TO_SPREAD * partitions.len())
    {
        let detail = format!(
            "Only {count} keys share {} partitions, and partition {busiest} has {}.",
            partitions.len(),
            percent(load)
        );
        return diagnosis(
            "too_few_keys",
            detail,
            "Choose a finer key, or place these with rules.",
        );
    }
    if there.is_empty() && *distinct_keys == Some(0) {
        let detail = format!(
            "Events without keys send {} to partition {busiest}.",
            percent(load)
        );
        return diagnosis(
            "uneven_without_keys",
            detail,
            "Look at the partitions that callers name, and for partitions without a leader.",
        );
    }
    let names: Vec<_> = there
        .iter()
        .take(4)
        .map(|key| format!("{:?}", key.key))
        .collect();
    let among = if names.is_empty() {
        String::new()
    } else {
        format!(", among them {}", names.join(", "))
    };
    let detail = format!(
        "Several keys{among} collide on partition {busiest}, which has {}.",
        percent(load)
    );
    diagnosis("colliding_keys", detail, "Move some of them with rules.")
}
