//! The in-memory schema registry of `keyway dev`. It has the routes that serializers use, and checks no compatibility.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, State},
    routing::{get, post},
};
use bytes::Bytes;
use http::{StatusCode, Uri};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::params;
use crate::{config::SchemaType, schema::split_context};

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Schema {
    schema: String,
    #[serde(default)]
    schema_type: SchemaType,
    #[serde(default)]
    references: Option<Vec<Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rule_set: Option<Value>,
}

/// One context, which counts its own ids.
#[derive(Default)]
struct Store {
    /// A schema's id is its place here, counted from 1.
    schemas: Vec<Schema>,
    /// The id of each version.
    subjects: BTreeMap<String, Vec<usize>>,
}

#[derive(Default)]
struct Contexts(Mutex<BTreeMap<String, Store>>);

impl Contexts {
    fn of(&self, subject: &str) -> MappedMutexGuard<'_, Store> {
        let (context, _) = split_context(subject);
        MutexGuard::map(self.0.lock(), |stores| {
            stores.entry(context.to_owned()).or_default()
        })
    }

    /// That of the request's `subject` parameter.
    fn asked_for(&self, uri: &Uri) -> MappedMutexGuard<'_, Store> {
        let (_, subject) = params::query(uri)
            .find(|(name, _)| name == b"subject")
            .unwrap_or_default();
        self.of(&String::from_utf8_lossy(&subject))
    }
}

type Shared = State<Arc<Contexts>>;
type Answer = Result<Json<Value>, (StatusCode, Json<Value>)>;

fn failure(code: u32, message: &str) -> (StatusCode, Json<Value>) {
    let status = StatusCode::from_u16((code / 100) as u16).unwrap_or_default();
    (
        status,
        Json(json!({"error_code": code, "message": message})),
    )
}

impl Store {
    fn register(&mut self, subject: String, schema: Schema) -> Value {
        if !self.schemas.contains(&schema) {
            self.schemas.push(schema.clone());
        }
        let id = 1 + self
            .schemas
            .iter()
            .take_while(|known| **known != schema)
            .count();
        let versions = self.subjects.entry(subject.clone()).or_default();
        if !versions.contains(&id) {
            versions.push(id);
        }
        let version = 1 + versions.iter().take_while(|known| **known != id).count();
        self.describe(&subject, version, id)
    }

    fn describe(&self, subject: &str, version: usize, id: usize) -> Value {
        let mut described = json!(self.schemas[id - 1]);
        described["subject"] = subject.into();
        described["version"] = version.into();
        described["id"] = id.into();
        described
    }

    fn versions(&self, subject: &str) -> Result<&[usize], (StatusCode, Json<Value>)> {
        Ok(self
            .subjects
            .get(subject)
            .ok_or_else(|| failure(40401, "there is no such subject"))?)
    }
}

/// Texts that differ only in white space are one schema, where they are JSON.
fn parse(body: &[u8]) -> Result<Schema, (StatusCode, Json<Value>)> {
    let invalid = |error: serde_json::Error| failure(42201, &error.to_string());
    let mut schema: Schema = serde_json::from_slice(body).map_err(invalid)?;
    if schema.schema_type != SchemaType::Protobuf {
        schema.schema = serde_json::from_str::<Value>(&schema.schema)
            .map_err(invalid)?
            .to_string();
    }
    schema.references.get_or_insert_default();
    Ok(schema)
}

async fn register(State(store): Shared, Path(subject): Path<String>, body: Bytes) -> Answer {
    Ok(Json(
        store.of(&subject).register(subject.clone(), parse(&body)?),
    ))
}

async fn look_up(State(store): Shared, Path(subject): Path<String>, body: Bytes) -> Answer {
    let schema = parse(&body)?;
    let store = store.of(&subject);
    let found = (1..)
        .zip(store.versions(&subject)?)
        .find(|(_, id)| store.schemas[*id - 1] == schema);
    let (version, id) = found.ok_or_else(|| failure(40403, "the subject has no such schema"))?;
    Ok(Json(store.describe(&subject, version, *id)))
}

async fn version(State(store): Shared, Path((subject, version)): Path<(String, String)>) -> Answer {
    let store = store.of(&subject);
    let versions = store.versions(&subject)?;
    let number = if version == "latest" {
        versions.len()
    } else {
        version.parse().unwrap_or(0)
    };
    let id = versions
        .get(number.wrapping_sub(1))
        .ok_or_else(|| failure(40402, "the subject has no such version"))?;
    Ok(Json(store.describe(&subject, number, *id)))
}

async fn by_id(State(store): Shared, Path(id): Path<usize>, uri: Uri) -> Answer {
    let store = store.asked_for(&uri);
    Ok(Json(json!(
        store
            .schemas
            .get(id.wrapping_sub(1))
            .ok_or_else(|| failure(40403, "there is no such schema"))?
    )))
}

async fn uses(State(store): Shared, Path(id): Path<usize>, uri: Uri) -> Json<Value> {
    let store = store.asked_for(&uri);
    let in_subject = |(subject, versions): (&String, &Vec<usize>)| {
        Some(
            json!({"subject": subject, "version": 1 + versions.iter().position(|known| *known == id)?}),
        )
    };
    Json(store.subjects.iter().filter_map(in_subject).collect())
}

/// Serves on loopback until the process ends. It begins with these Avro schemas, by subject.
pub fn start(port: u16, avro_schemas: &[(&str, &str)]) -> std::io::Result<SocketAddr> {
    let store = Contexts::default();
    for (subject, text) in avro_schemas {
        let schema = parse(json!({"schema": text}).to_string().as_bytes())
            .expect("the demo's schemas are JSON");
        store.of(subject).register(subject.to_string(), schema);
    }
    let routes = Router::new()
        .route(
            "/subjects",
            get(async |State(store): Shared| {
                Json(json!(Vec::from_iter(store.of("").subjects.keys())))
            }),
        )
        .route("/subjects/{subject}", post(look_up))
        .route("/subjects/{subject}/versions", post(register))
        .route("/subjects/{subject}/versions/{version}", get(version))
        .route("/schemas/ids/{id}", get(by_id))
        .route("/schemas/ids/{id}/versions", get(uses))
        .fallback(async || failure(40400, "there is no such route"))
        .with_state(Arc::new(store));
    let listener = std::net::TcpListener::bind(("127.0.0.1", port))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await
        })
    });
    Ok(address)
}
