//! Settings to paste that give a hot key a partition of its own, or spread keys that collide.

use serde_json::json;

use super::report::{Report, Shape};

/// What the settings must keep of the present routing.
pub struct PresentRouting {
    /// The configured count, or else the one that the routing needs.
    pub partitions: u32,
    pub hash: String,
    pub has_rules: bool,
}

/// `None` where no rule helps, or a key cannot be written out as it is.
pub fn remedy(report: &Report, shape: &Shape) -> Option<String> {
    let routing = shape.routing.as_ref()?;
    let mut loads: Vec<_> = report
        .partitions
        .iter()
        .filter(|load| load.reachable)
        .map(|load| {
            (
                load.partition,
                load.events as f64 / report.events.max(1) as f64,
            )
        })
        .collect();
    let by_share = |a: &(u32, f64), b: &(u32, f64)| a.1.total_cmp(&b.1);
    let (busiest, mut load) = loads.iter().copied().max_by(by_share)?;
    let is_exact = |key: &str| !key.ends_with('…') && !key.contains("\\x");
    let mut keys = report
        .hot_keys
        .iter()
        .filter(|key| key.partition == busiest);
    let mut partitions = routing.partitions;
    let mut moves = Vec::new();
    match report.diagnosis.code {
        "hot_key" => {
            moves.push((
                &keys.next().filter(|key| is_exact(&key.key))?.key,
                partitions,
            ));
            partitions += 1;
        }
        "colliding_keys" | "too_few_keys" => {
            for key in keys.filter(|key| is_exact(&key.key)) {
                let idlest = loads.iter_mut().min_by(|a, b| by_share(a, b))?;
                if idlest.1 + key.share < load - key.share / 2.0 {
                    idlest.1 += key.share;
                    load -= key.share;
                    moves.push((&key.key, idlest.0));
                }
            }
        }
        _ => {}
    }
    if moves.is_empty() {
        return None;
    }
    let mut text = format!(
        "partitions: {partitions}\nrouting:\n  policy: rules\n  hash: {}\n  rules:\n",
        routing.hash
    );
    for (key, partition) in moves {
        let key = json!(key).to_string().replace("${", "$${");
        text += &format!("    - {{when: {{key: {{equals: {key}}}}}, partition: {partition}}}\n");
    }
    if routing.has_rules {
        text += "    # Keep the present rules here.\n";
    }
    if let Some(otherwise) = &shape.otherwise {
        text += &format!("  otherwise: {{partitions: {otherwise:?}}}\n");
    }
    Some(text)
}
