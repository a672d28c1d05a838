//! Schemas and the registry, on the native routes and on REST Proxy's.

mod ecosystem;
mod native;
mod rest_proxy_v2;
mod rest_proxy_v3;

use serde_json::{Value, json};

use crate::support::{
    eventually,
    gateway::{Gateway, Reply},
};

/// The in-memory registry of a running `keyway dev`.
pub struct Registry {
    pub url: String,
    client: reqwest::Client,
}

impl Registry {
    pub async fn of(gateway: &Gateway) -> Self {
        eventually("the registry's address is printed", async || {
            gateway.log().contains("Registry:")
        })
        .await;
        let log = gateway.log();
        let url = log
            .lines()
            .find_map(|line| line.strip_prefix("Registry:"))
            .unwrap()
            .trim()
            .to_owned();
        Self {
            url,
            client: gateway.client.clone(),
        }
    }

    /// One that other gateways can use, for as long as the returned process runs.
    pub async fn alone() -> (Self, Gateway) {
        let mut host = Gateway::new(None, "topics: {unused: {partitions: 1}}");
        host.binary = Some(env!("CARGO_BIN_EXE_keyway").into());
        host.start().await;
        (Self::of(&host).await, host)
    }

    pub async fn register(&self, subject: &str, schema_type: &str, schema: impl ToString) -> u64 {
        let body = json!({"schemaType": schema_type, "schema": schema.to_string()});
        self.post(subject, body).await
    }

    pub async fn post(&self, subject: &str, body: Value) -> u64 {
        let request = self
            .client
            .post(format!("{}/subjects/{subject}/versions", self.url))
            .body(body.to_string());
        Reply::of(request).await.ok()["id"].as_u64().unwrap()
    }
}

/// An Avro record with an `id`, and with these other fields.
pub fn order(others: &[Value]) -> Value {
    let fields = [&[json!({"name": "id", "type": "string"})], others].concat();
    json!({"type": "record", "name": "Order", "fields": fields})
}

pub fn note() -> Value {
    json!({"name": "note", "type": ["null", "string"], "default": null})
}
