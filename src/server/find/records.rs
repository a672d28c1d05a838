//! Reads a key's records from the ends of its partitions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Serialize;

use super::Bounds;
use crate::{
    kafka::{KafkaError, TopicReader},
    schema::{self, Schemas},
};

/// A larger value is reported by its size alone.
const MAX_VALUE_BYTES: usize = 64 << 10;

#[derive(Serialize)]
pub struct Record {
    pub partition: u32,
    pub offset: i64,
    /// The record's timestamp, in RFC 3339.
    pub time: Option<String>,
    /// `None` for a tombstone.
    pub value_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_base64: Option<String>,
    /// The groups whose committed offset is past it.
    pub read_by: Vec<String>,
    #[serde(skip)]
    stored_value: Option<Vec<u8>>,
    /// The latest timestamp up to here in its partition. Sorting by it keeps each partition's order.
    #[serde(skip)]
    sort_time: i64,
}

/// The offsets of one partition that were read.
#[derive(Serialize)]
pub struct Searched {
    pub partition: u32,
    pub from: i64,
    pub to: i64,
    /// Whether the partition holds nothing before `from`.
    pub whole: bool,
}

#[derive(Default)]
pub struct Matches {
    pub searched: Vec<Searched>,
    pub count: u64,
    /// The latest of them, the oldest first.
    pub latest: Vec<Record>,
}

/// `starts` has the partitions, each with the first offset that is of interest.
pub async fn read(
    reader: &TopicReader,
    starts: BTreeMap<u32, i64>,
    keys: &BTreeSet<Vec<u8>>,
    bounds: &Bounds,
) -> Result<Matches, KafkaError> {
    let mut matches = Matches::default();
    for (partition, start) in starts {
        let mut held = reader.offsets_of(partition).await?;
        held.start = held.start.max(start);
        let from = held
            .start
            .max(held.end.saturating_sub_unsigned(bounds.last));
        matches.searched.push(Searched {
            partition,
            from,
            to: held.end,
            whole: from == held.start,
        });
        let mut latest = VecDeque::new();
        let mut sort_time = i64::MIN;
        reader
            .read(
                &BTreeMap::from([(partition, from..held.end)]),
                |_, record| {
                    if !record.key.is_some_and(|key| keys.contains(key)) {
                        return;
                    }
                    matches.count += 1;
                    sort_time = sort_time.max(record.timestamp);
                    latest.push_back(Record {
                        partition,
                        offset: record.offset,
                        time: jiff::Timestamp::from_millisecond(record.timestamp)
                            .ok()
                            .map(|time| format!("{time:.3}")),
                        value_bytes: record.value.map(<[u8]>::len),
                        value: None,
                        value_base64: None,
                        read_by: Vec::new(),
                        stored_value: record
                            .value
                            .filter(|value| value.len() <= MAX_VALUE_BYTES)
                            .map(<[u8]>::to_vec),
                        sort_time,
                    });
                    if latest.len() > bounds.limit {
                        latest.pop_front();
                    }
                },
            )
            .await?;
        matches.latest.extend(latest);
        matches.latest.sort_by_key(|record| record.sort_time);
        matches
            .latest
            .drain(..matches.latest.len().saturating_sub(bounds.limit));
    }
    Ok(matches)
}

/// Whether the last record of any partition has a key in Confluent's framing, as REST Proxy callers can write.
pub async fn has_framed_keys(reader: &TopicReader) -> bool {
    const PARTITIONS_TRIED: u32 = 64;
    const OFFSETS_TRIED: i64 = 5;
    let mut ends = BTreeMap::new();
    for partition in 0..reader.partition_count().min(PARTITIONS_TRIED) {
        if let Ok(held) = reader.offsets_of(partition).await {
            ends.insert(
                partition,
                held.start.max(held.end - OFFSETS_TRIED)..held.end,
            );
        }
    }
    let mut is_framed = false;
    let read = reader.read(&ends, |_, record| {
        is_framed |= record.key.is_some_and(schema::looks_framed)
    });
    read.await.is_ok() && is_framed
}

impl Record {
    /// Fills in the value as text where it can. If its schema cannot decode it, the error says why.
    pub async fn show_value(
        &mut self,
        schemas: Option<&Schemas>,
        subject: &str,
    ) -> Result<(), String> {
        let Some(mut bytes) = self.stored_value.take() else {
            return Ok(());
        };
        if let (Some(schemas), Some((id, _))) = (schemas, schema::unframe(&bytes)) {
            let schema = schemas
                .by_id(id, subject)
                .await
                .map_err(|error| error.to_string());
            match schema.and_then(|schema| schema.serializer.show(&bytes)) {
                Ok(json) => bytes = json,
                Err(cause) => {
                    self.value_base64 = Some(STANDARD.encode(bytes));
                    return Err(format!(
                        "a value with the schema id {id} is not decoded: {cause}"
                    ));
                }
            }
        }
        match String::from_utf8(bytes) {
            Ok(text) => self.value = Some(text),
            Err(error) => self.value_base64 = Some(STANDARD.encode(error.as_bytes())),
        }
        Ok(())
    }
}
