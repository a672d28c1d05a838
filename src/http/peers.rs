//! The port on which replicas forward events to a partition's owner.

use axum::{
    Router,
    extract::{Request, State},
    routing::post,
};

use super::{Shared, access::Params, body::Incoming};
use crate::model::{RequestError, reject};

/// A forwarded body is routed records with their marks, which can outgrow the body that they came from.
const GROWTH: usize = 5;

pub fn router(gateway: Shared) -> Router {
    super::with_problems(Router::new().route("/v1/forward/{topic}", post(receive)))
        .with_state(gateway)
}

async fn receive(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    request: Request,
) -> Result<Vec<u8>, RequestError> {
    let ((parts, body), snapshot) = (request.into_parts(), gateway.current.load_full());
    let (mut incoming, config) = (Incoming::new(body, &parts.headers), &snapshot.setup.config);
    let greeted = snapshot
        .topics
        .get(&topic)
        .and_then(|served| Some((served, served.once.as_ref()?.greet(&parts.headers)?)));
    let Some((served, visit)) = greeted else {
        reject!(
            Unauthenticated,
            "this port is for replicas with the same `peers.secret` and topic"
        )
    };
    let limit = GROWTH * config.limits.body.0;
    let mut permit = served.topic().account.take(incoming.announced(limit)?)?;
    let body = incoming
        .read(limit, config.body_timeout.0, &mut permit)
        .await?;
    visit.answer(body, permit).await
}
