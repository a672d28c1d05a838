//! The produce and metadata routes of REST Proxy v2, with its answers and error codes.

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::{any, get},
};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use super::{
    Shared,
    answer::{self, Message, Results},
    events,
    params::{self, Params},
    problem,
};
use crate::{
    config::Role,
    formats::{Form, rest_proxy::Encoding},
    kafka::{self, PartitionDescription},
    model::{ErrorCode, Outcome, RequestError, Target, UNKNOWN_OFFSET, reject},
    write::{Access, Options, Published},
};

const MEDIA_TYPE: &str = "application/vnd.kafka.v2+json";

#[derive(Deserialize)]
struct Place {
    topic: String,
    partition: Option<u32>,
}

/// A refusal in REST Proxy's form.
pub struct Failure(RequestError);

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let code = self.0.code;
        let status = problem::status(self.0.code).as_u16();
        let error_code = match code {
            ErrorCode::UnknownTopic | ErrorCode::Unauthenticated | ErrorCode::Forbidden => {
                u32::from(status) * 100 + 1
            }
            ErrorCode::NotFound => 40402,
            ErrorCode::EmptyBody => 422,
            ErrorCode::MissingKeySchema => 42201,
            ErrorCode::MissingValueSchema => 42202,
            ErrorCode::SchemaMismatch => 42203,
            ErrorCode::InvalidSchema => 42205,
            _ => status.into(),
        };
        let mut response = problem::mark(
            reply(json!({"error_code": error_code, "message": self.0.detail})),
            self.0,
        );
        if code == ErrorCode::EmptyBody {
            *response.status_mut() = StatusCode::UNPROCESSABLE_ENTITY;
        }
        response
    }
}

fn reply(body: Value) -> Response {
    problem::json(MEDIA_TYPE, body.to_string())
}

pub fn routes() -> Router<Shared> {
    let no_consuming = async || {
        (
            StatusCode::NOT_FOUND,
            reply(
                json!({"error_code": 404, "message": "Keyway only produces; consuming is not offered"}),
            ),
        )
    };
    let mut routes = Router::new()
        .route("/", get(async || reply(json!({}))))
        .route("/consumers/{*rest}", any(no_consuming));
    for (path, methods) in [
        ("/topics", get(list_topics)),
        ("/topics/{topic}", get(describe_topic).post(produce)),
        ("/topics/{topic}/partitions", get(describe_partitions)),
        (
            "/topics/{topic}/partitions/{partition}",
            get(describe_partitions).post(produce),
        ),
        (
            "/topics/{topic}/partitions/{partition}/offsets",
            get(describe_offsets),
        ),
        ("/brokers", get(list_brokers)),
    ] {
        // The proxies take a slash at the end too.
        routes = routes
            .route(path, methods.clone())
            .route(&format!("{path}/"), methods);
    }
    routes
}

async fn produce(
    State(gateway): State<Shared>,
    place: Result<Params<Place>, RequestError>,
    request: Request,
) -> Result<Response, Failure> {
    let Params(Place { topic, partition }) = place?;
    let is_async = params::query(request.uri())
        .any(|(name, value)| name == b"async" && value.eq_ignore_ascii_case(b"true"));
    let options = options(&request, partition);
    let response = offsets(events::publish(&gateway, &topic, request, options, None).await?);
    if is_async && response.status() == StatusCode::OK {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    Ok(response)
}

fn options(request: &Request, partition: Option<u32>) -> Result<Options, RequestError> {
    if params::query(request.uri()).any(|(name, _)| name == b"dry_run") {
        reject!(Malformed, "`dry_run` is offered on the /v1 routes only");
    }
    let encoding = Encoding::of(request.headers())?;
    Ok(Options::of(Form::RestProxy {
        encoding,
        partition,
    }))
}

/// What became of one record. A skipped or dead-lettered one has only nulls.
#[derive(Default, Serialize)]
struct Offset {
    partition: Option<u32>,
    offset: Option<i64>,
    error_code: Option<u32>,
    error: Option<String>,
}

impl Offset {
    fn of(results: Results, index: usize) -> Self {
        let result = results.event(index);
        match results.outcome(index).and_then(Outcome::failure) {
            Some(code) => Self {
                error_code: Some(if code.retryable() { 50003 } else { 50002 }),
                error: Some(format!("{}: {}", result.status, code.meaning())),
                ..Self::default()
            },
            None if results.located(index).1.target == Target::Own => Self {
                partition: result.partition,
                offset: result.deferred.map(|_| UNKNOWN_OFFSET).or(result.offset),
                ..Self::default()
            },
            None => Self::default(),
        }
    }
}

fn offsets(published: Published) -> Response {
    let results = Results(&published);
    let offset = |message| match message {
        Message::Events(indexes) => Offset::of(results, results.worst(indexes)),
        Message::Skipped(_) => Offset::default(),
    };
    let mut body = Vec::with_capacity(answer::RESULT_BYTES * (1 + results.message_count()));
    body.extend(br#"{"offsets":"#);
    serde_json::Serializer::new(&mut body)
        .collect_seq(results.messages().map(offset))
        .expect("offsets are plain data");
    for role in [Role::Key, Role::Value] {
        let chosen = published.parts[0]
            .schemas
            .chosen
            .iter()
            .find(|(choice, _)| choice.role == role);
        let id = chosen.and_then(|(_, found)| Some(found.as_ref().ok()?.serializer.id));
        body.extend(format!(",\"{role}_schema_id\":{}", json!(id)).bytes());
    }
    body.push(b'}');
    answer::respond(MEDIA_TYPE, body, results.failure(), published)
}

async fn list_topics(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let snapshot = gateway.snapshot();
    let access = Access::of(&snapshot, &headers).await?;
    let names = gateway.servable_names().await.into_iter();
    Ok(reply(names.filter(|name| access.may_use(name)).collect()))
}

async fn list_brokers(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    Access::of(&gateway.snapshot(), &headers).await?;
    Ok(reply(
        json!({"brokers": gateway.registry.metadata.cluster().brokers}),
    ))
}

async fn describe_topic(
    State(gateway): State<Shared>,
    place: Result<Params<Place>, RequestError>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    Ok(reply(describe(&gateway, &place?.0.topic, &headers).await?))
}

async fn describe_partitions(
    State(gateway): State<Shared>,
    place: Result<Params<Place>, RequestError>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let Params(Place { topic, partition }) = place?;
    let all = describe(&gateway, &topic, &headers).await?["partitions"].take();
    let Some(partition) = partition else {
        return Ok(reply(all));
    };
    Ok(reply(
        all.get(partition as usize)
            .ok_or_else(|| no_partition(partition))?
            .clone(),
    ))
}

async fn describe_offsets(
    State(gateway): State<Shared>,
    place: Result<Params<Place>, RequestError>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let Params(Place { topic, partition }) = place?;
    let partition = partition.unwrap_or_default();
    if describe(&gateway, &topic, &headers).await?["partitions"]
        .get(partition as usize)
        .is_none()
    {
        return Err(no_partition(partition).into());
    }
    let (snapshot, served) = gateway.running_topic(&topic).await?;
    let asked = gateway
        .registry
        .metadata
        .offsets(served.topic().cached(), vec![partition]);
    let offsets = kafka::within(snapshot.loaded.config.request_timeout.0, asked)
        .await
        .map_err(|error| {
            RequestError::new(
                ErrorCode::TopicUnavailable,
                format!("the partition's offsets cannot be read: {error}"),
            )
        })?;
    let held = &offsets[&partition];
    Ok(reply(
        json!({"beginning_offset": held.start, "end_offset": held.end}),
    ))
}

fn no_partition(partition: u32) -> RequestError {
    RequestError::new(
        ErrorCode::NotFound,
        format!("the topic has no partition {partition}"),
    )
}

pub(super) async fn describe(
    gateway: &Shared,
    name: &str,
    headers: &HeaderMap,
) -> Result<Value, RequestError> {
    let snapshot = gateway.snapshot();
    Access::of(&snapshot, headers).await?.check(name)?;
    let (_, served) = gateway.running_topic(name).await?;
    let state = served.topic().state();
    let description = state.description.as_ref().map_err(RequestError::clone)?;
    let partitions: Value = description
        .partitions
        .iter()
        .enumerate()
        .map(describe_partition)
        .collect();
    Ok(json!({"name": name, "configs": *state.configs, "partitions": partitions}))
}

fn describe_partition((index, partition): (usize, &PartitionDescription)) -> Value {
    let leader = partition.leader.as_ref().map_or(-1, |(id, _)| *id);
    let replica = |broker: &i32| json!({"broker": broker, "leader": *broker == leader, "in_sync": partition.in_sync.contains(broker)});
    json!({"partition": index, "leader": leader, "replicas": partition.replicas.iter().map(replica).collect::<Value>()})
}
