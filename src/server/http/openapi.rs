//! The API document. Its error answers come from the table of codes, so the two cannot drift apart.

use serde_json::{Map, Value, json};
use utoipa::OpenApi;

use super::problem::{self, Problem};
use crate::model::{ErrorCode, RequestError};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Version {
    #[value(name = "3.1")]
    Latest,
    /// For generators that refuse 3.1.
    #[value(name = "3.0")]
    Older,
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Keyway", description = "An HTTP gateway for Kafka that keeps each business key's events in order."),
    components(schemas(Problem)),
    tags((name = "events", description = "Write to a topic."), (name = "topics", description = "See how topics are routed.")),
)]
struct Base;

pub(super) fn base() -> utoipa::openapi::OpenApi {
    Base::openapi()
}

pub fn render(version: Version) -> String {
    let mut document = json!(super::documented().into_openapi());
    document["servers"] = json!([{"url": "/"}]);
    document["security"] = json!([{"bearer": []}, {"basic": []}, {}]);
    document["components"]["securitySchemes"] = json!({
        "bearer": {"type": "http", "scheme": "bearer", "description": "A fixed token or a JWT."},
        "basic": {"type": "http", "scheme": "basic", "description": "Any user name, with the token as the password."},
    });
    for name in ["Records", "EventRecord", "RecordHeader"] {
        document["components"]["schemas"][name]["additionalProperties"] = false.into();
    }
    document["components"]["schemas"]["Answer"]["examples"] =
        json!([{"results": [{"status": "written", "partition": 10, "offset": 41}]}]);
    let events =
        &mut document["paths"]["/v1/topics/{topic}/events"]["post"]["requestBody"]["content"];

    events["application/json"]["schema"] =
        json!({"description": "One event of any shape, or a list of them."});
    // With `application/octet-stream` here, openapi-python-client tests the body against `Any`, which raises.
    events["*/*"] = json!({"schema": {"type": "string", "format": "binary"}, "example": r#"{"order_id":"order-1"}"#});
    for (path, operations) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in operations.as_object_mut().into_iter().flatten() {
            add_problems(path, method, &mut operation["responses"]);
        }
    }
    if version == Version::Older {
        document["openapi"] = "3.0.3".into();
        document["info"]["license"] = json!({"name": env!("CARGO_PKG_LICENSE")});
        downgrade(&mut document);
    }
    format!("{document:#}\n")
}

fn add_problems(path: &str, method: &str, responses: &mut Value) {
    let applies = |code: &&ErrorCode| match code {
        ErrorCode::MethodNotAllowed => false,
        // Only REST Proxy's routes let a caller name a schema.
        ErrorCode::MissingKeySchema | ErrorCode::MissingValueSchema => false,
        ErrorCode::TooManyTopics
        | ErrorCode::KafkaUnavailable
        | ErrorCode::TopicUnavailable
        | ErrorCode::SchemaUnavailable => path.contains("{topic}"),
        ErrorCode::Unauthenticated | ErrorCode::KeySetUnavailable | ErrorCode::Internal => true,
        ErrorCode::Forbidden | ErrorCode::UnknownTopic | ErrorCode::NotFound => {
            path.contains("{topic}")
        }
        _ => method == "post",
    };
    let codes: Vec<_> = ErrorCode::ALL.iter().filter(applies).collect();
    for codes in codes.chunk_by(|a, b| a.kind() == b.kind()) {
        let lines: Vec<_> = codes
            .iter()
            .map(|code| format!("- `{}`: {}", code.as_str(), code.meaning()))
            .collect();
        let mut example = json!(Problem::new(
            &crate::model::RequestError::of(*codes[0]),
            None
        ));
        if codes.contains(&&ErrorCode::DeadlineExceeded) {
            example = json!(Problem::new(
                &RequestError::new(
                    ErrorCode::DeadlineExceeded,
                    "1 of 2 events are not known to be written"
                ),
                None
            ));
            example["results"] = json!([
                {"status": "written", "partition": 10, "offset": 41},
                {"status": "unknown", "partition": 3, "code": "deadline_exceeded", "retryable": true},
            ]);
        }
        let content = json!({problem::MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}, "example": example}});
        let response = &mut responses[problem::status(*codes[0]).as_str()];
        *response = json!({"description": lines.join("\n"), "content": content});
        if codes[0].retryable() {
            response["headers"] = json!({"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}});
        }
    }
}

/// The document has no null unions, so only a schema's list of examples needs rewriting.
fn downgrade(value: &mut Value) {
    let list_to_one = |object: &mut Map<String, Value>| {
        if let Some(first) = object
            .get("examples")
            .and_then(|examples| examples.get(0))
            .cloned()
        {
            object.shift_remove("examples");
            object.insert("example".into(), first);
        }
    };
    match value {
        Value::Object(object) => {
            list_to_one(object);
            object.values_mut().for_each(downgrade);
        }
        Value::Array(items) => items.iter_mut().for_each(downgrade),
        _ => {}
    }
}
