//! The records route's body as the API document describes it.
#![expect(dead_code, reason = "the body itself is read without a tree")]

use serde_json::Value;
use utoipa::ToSchema;

/// Records that spell out their parts.
#[derive(ToSchema)]
pub struct Records {
    /// Records of one key are written in this order.
    records: Vec<EventRecord>,
}

/// One event. It has exactly one of `value`, `value_text`, `value_base64` and `tombstone`.
#[derive(ToSchema)]
struct EventRecord {
    /// The key. Where the topic has a template, the two must agree.
    #[schema(nullable = false)]
    key: Option<String>,
    /// A binary key, in place of `key`.
    #[schema(nullable = false)]
    key_base64: Option<String>,
    /// Any JSON, stored as sent.
    #[schema(required = false)]
    value: Value,
    /// Text, stored as UTF-8.
    #[schema(nullable = false)]
    value_text: Option<String>,
    /// Bytes.
    #[schema(nullable = false)]
    value_base64: Option<String>,
    /// `true` writes a null value, which deletes the key on a compacted topic.
    #[schema(nullable = false)]
    tombstone: Option<bool>,
    /// Headers, in order. A name may repeat.
    #[schema(nullable = false)]
    headers: Option<Vec<RecordHeader>>,
    /// Epoch milliseconds.
    #[schema(nullable = false, minimum = 1)]
    timestamp: Option<i64>,
    /// Needs `allow_partition` on the topic.
    #[schema(nullable = false, minimum = 0)]
    partition: Option<i32>,
    /// What a topic with `delivery: exactly_once` recognises a repeat by. Other topics ignore it.
    #[schema(nullable = false)]
    id: Option<String>,
}

/// A record header. Without `value` and `value_base64`, its value is null.
#[derive(ToSchema)]
struct RecordHeader {
    /// The header's name.
    name: String,
    /// Text.
    #[schema(nullable = false)]
    value: Option<String>,
    /// Bytes.
    #[schema(nullable = false)]
    value_base64: Option<String>,
}
