//! The keys and values of one run. Each can be worked out again from its numbers, so none is kept.

use super::Landed;

/// One event in this many is a large one, where large ones are asked for.
const LARGE_EVERY: u32 = 997;

#[derive(Clone)]
pub struct Payloads {
    /// Tells this run's records from everything else in the topic.
    pub run: String,
    /// The name of key 0, if a rule must know it beforehand.
    pub hot_key: Option<String>,
    pub bytes: usize,
    pub large_bytes: Option<usize>,
    /// The timestamp of every record, in epoch milliseconds, unless that is left to the gateway.
    pub timestamp: Option<i64>,
    /// The pointer of the field that the topic orders by, and its first value.
    pub sequence: Option<(String, i64)>,
}

impl Payloads {
    pub fn key(&self, key: u32) -> String {
        match &self.hot_key {
            Some(name) if key == 0 => name.clone(),
            _ => format!("verify-{}-{key}", self.run),
        }
    }

    pub fn value(&self, key: u32, number: u32) -> String {
        let mut value = format!(
            r#"{{"verify":"{}/{key}/{number}/","price":10.50,"#,
            self.run
        );
        if let Some((pointer, start)) = &self.sequence {
            let names = pointer
                .rsplit('/')
                .take(pointer.matches('/').count())
                .map(|name| name.replace("~1", "/").replace("~0", "~"));
            let nested = names.fold((start + i64::from(number)).to_string(), |inner, name| {
                format!("{{{}:{inner}}}", serde_json::json!(name))
            });
            value.extend([&nested[1..nested.len() - 1], ","]);
        }
        let size = self
            .large_bytes
            .filter(|_| {
                key.wrapping_mul(31)
                    .wrapping_add(number)
                    .is_multiple_of(LARGE_EVERY)
            })
            .unwrap_or(self.bytes);
        let padding = "x".repeat(size.saturating_sub(value.len() + r#""pad":"é"}"#.len()));
        value + r#""pad":"é"# + &padding + r#""}"#
    }

    pub fn body(&self, events: impl Iterator<Item = (u32, u32)>) -> String {
        let timestamp = self
            .timestamp
            .map(|ms| format!(r#""timestamp":{ms},"#))
            .unwrap_or_default();
        let record = |(key, number)| {
            format!(
                r#"{{"key":{},"id":"{}-{number}",{timestamp}"value":{}}}"#,
                serde_json::json!(self.key(key)),
                self.run,
                self.value(key, number)
            )
        };
        format!(
            r#"{{"records":[{}]}}"#,
            events.map(record).collect::<Vec<_>>().join(",")
        )
    }

    /// `None` for a record that is not this run's.
    pub fn landed(
        &self,
        stored_key: &[u8],
        value: &[u8],
        partition: u32,
        offset: i64,
    ) -> Option<Landed> {
        let stored_key = String::from_utf8_lossy(stored_key);
        let text = String::from_utf8_lossy(value);
        let stored_key = stored_key.trim_matches('"');
        let numbers = text.split_once(&self.run).and_then(|(_, rest)| {
            let mut numbers = rest.split('/').skip(1).map(str::parse::<u32>);
            Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
        });
        let (key, number) = numbers.or(stored_key.contains(&self.run).then_some((u32::MAX, 0)))?;
        Some(Landed {
            key,
            number,
            partition,
            offset,
            is_intact: stored_key == self.key(key) && text == self.value(key, number),
        })
    }
}
