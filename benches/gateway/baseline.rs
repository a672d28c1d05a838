//! The least that axum and librdkafka can do: a plain idempotent producer at linger 5 ms, with no promises.

use axum::{Router, body::Bytes, extract::State, http::StatusCode, routing::post};
use rdkafka::{
    ClientConfig,
    client::DefaultClientContext,
    producer::{FutureProducer, FutureRecord},
    util::AsyncRuntime,
};

/// The crate is built without rdkafka's own binding to tokio.
struct Tokio;

impl AsyncRuntime for Tokio {
    type Delay = tokio::time::Sleep;

    fn spawn<T: Future<Output = ()> + Send + 'static>(task: T) {
        tokio::spawn(task);
    }

    fn delay_for(duration: std::time::Duration) -> Self::Delay {
        tokio::time::sleep(duration)
    }
}

type Producer = FutureProducer<DefaultClientContext, Tokio>;

#[derive(serde::Deserialize)]
pub struct Keyed<'a> {
    pub k: &'a str,
}

#[tokio::main]
pub async fn serve(brokers: &str, port: u16) -> anyhow::Result<()> {
    let mut settings = ClientConfig::new();
    settings
        .set("bootstrap.servers", brokers)
        .set("enable.idempotence", "true")
        .set("linger.ms", "5");
    let producer: Producer = settings
        .set("partitioner", "murmur2")
        .set("socket.nagle.disable", "true")
        .create()?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    Ok(axum::serve(
        listener,
        Router::new().route("/", post(publish)).with_state(producer),
    )
    .await?)
}

async fn publish(State(producer): State<Producer>, body: Bytes) -> Result<String, StatusCode> {
    let mut deliveries = Vec::new();
    for line in body.split(|&byte| byte == b'\n') {
        let Keyed { k } = serde_json::from_slice(line).map_err(|_| StatusCode::BAD_REQUEST)?;
        deliveries.push(
            producer
                .send_result(FutureRecord::to("bench").key(k).payload(line))
                .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?,
        );
    }
    let mut places = Vec::new();
    for delivery in deliveries {
        let Ok(Ok(delivered)) = delivery.await else {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        };
        places.push((delivered.partition, delivered.offset));
    }
    serde_json::to_string(&places).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
