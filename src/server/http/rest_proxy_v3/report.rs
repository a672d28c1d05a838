//! What REST Proxy v3 says about each record. Only a record that is in Kafka, or was set aside on purpose, gets 200.

use serde::Serialize;

use super::Place;
use crate::{
    config::{Role, SchemaType},
    formats::{
        rest_proxy::Encoding,
        rest_proxy_v3::{self, DataFormat},
    },
    model::{ErrorCode, Event, Outcome, RequestError, Span, Target, UNKNOWN_OFFSET},
    server::http::{
        answer::{Message, Results},
        problem,
    },
    write::{Part, Published},
};

pub const SUCCESS: u32 = 200;

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    #[serde(flatten)]
    written: Option<Written>,
}

#[derive(Serialize)]
struct Written {
    cluster_id: String,
    /// The dead-letter topic, for a record that went there.
    topic_name: String,
    partition_id: Option<u32>,
    offset: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Stored>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Stored>,
}

#[derive(Default, Serialize)]
struct Stored {
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    format: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema_id: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema_version: Option<u32>,
    size: i64,
}

impl Report {
    pub fn not_written(error: &RequestError) -> Self {
        Self::failure("not_written", error.code, &error.detail)
    }

    fn failure(status: &str, code: ErrorCode, detail: &str) -> Self {
        let (error_code, prefix) = match code {
            ErrorCode::Unauthenticated => (40101, ""),
            ErrorCode::Forbidden => (40301, ""),
            ErrorCode::UnknownTopic => (40401, ""),
            ErrorCode::SchemaMismatch => (422, "Error: 42203 : "),
            ErrorCode::InvalidSchema => (422, "Error: 42206 : "),
            ErrorCode::BrokerRefused | ErrorCode::EarlierEventRefused => (50002, ""),
            _ if problem::status(code).is_server_error() => (50003, ""),
            _ => (problem::status(code).as_u16().into(), ""),
        };
        let message = format!("{prefix}{status} ({}): {detail}", code.as_str());
        Self {
            error_code: Some(error_code),
            message: Some(message),
            ..Self::default()
        }
    }
}

/// One for each of `records`, which are the texts that were published.
pub fn all(published: &Published, records: &[&[u8]], place: &Place) -> Vec<Report> {
    let results = Results(published);
    let mut reports = Vec::with_capacity(records.len());
    for (message, record) in results.messages().zip(records) {
        reports.push(match message {
            Message::Events(indexes) => of_event(results, results.worst(indexes), record, place),
            Message::Skipped(why) => Report {
                error_code: Some(SUCCESS),
                message: Some(format!("skipped ({})", why.as_str())),
                ..Report::default()
            },
        });
    }
    for rejected in published
        .parts
        .iter()
        .flat_map(|part| &part.events.rejected)
    {
        reports[rejected.message as usize] = Report::not_written(&rejected.error);
    }
    reports
}

fn of_event(results: Results, index: usize, record: &[u8], place: &Place) -> Report {
    let result = results.event(index);
    if let Some(code) = results.outcome(index).and_then(Outcome::failure) {
        return Report::failure(result.status, code, code.meaning());
    }
    let (part, event) = results.located(index);
    let topic = part.served.targets.get(event.target);
    let is_as_sent = event.target == Target::Own;
    // A duplicate has the time of its first copy, and a broker may stamp its own.
    let knows_time =
        is_as_sent && result.duplicate.is_none() && !topic.state().limits.uses_log_append_time;
    let time = jiff::Timestamp::from_millisecond(event.timestamp)
        .ok()
        .filter(|_| knows_time);
    Report {
        id: None,
        error_code: Some(SUCCESS),
        message: result.code.map(|why| format!("skipped ({why})")),
        written: Some(Written {
            cluster_id: place.cluster.clone(),
            topic_name: topic.name().to_owned(),
            partition_id: result.partition,
            offset: result.deferred.map(|_| UNKNOWN_OFFSET).or(result.offset),
            timestamp: time.map(|time| format!("{time:.3}")),
            key: stored(part, event, record, Role::Key).filter(|_| is_as_sent),
            value: stored(part, event, record, Role::Value).filter(|_| is_as_sent),
        }),
    }
}

fn stored(part: &Part, event: &Event, record: &[u8], role: Role) -> Option<Stored> {
    let span: Option<Span> = if role == Role::Key {
        event.key
    } else {
        event.value
    };
    let mut stored = Stored {
        size: span.map_or(-1, |span| span.len.into()),
        ..Stored::default()
    };
    match rest_proxy_v3::data_of(record, role)?.format {
        DataFormat::Embedded(Encoding::Binary) => stored.format = Some("BINARY"),
        DataFormat::Embedded(Encoding::Text) => stored.format = Some("STRING"),
        DataFormat::Embedded(_) => stored.format = Some("JSON"),
        DataFormat::Schema(choice) => {
            if let Ok(schema) = part.schemas.get(&choice) {
                stored.format = Some(match schema.serializer.schema_type {
                    SchemaType::Avro => "AVRO",
                    SchemaType::Protobuf => "PROTOBUF",
                    SchemaType::Json => "JSONSCHEMA",
                });
                stored.subject = schema.subject.clone();
                stored.schema_id = Some(schema.serializer.id);
                stored.schema_version = schema.version;
            }
        }
    }
    Some(stored)
}
