//! The port on which replicas forward events to a partition's owner.

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::post,
};

use super::{Shared, body::Incoming, params::Params};
use crate::{
    model::{RequestError, reject},
    replicas::peers::{PROOF_HEADER, PeerRequest},
    write,
};

pub fn router(gateway: Shared) -> Router {
    super::with_problems(Router::new().route("/v1/forward/{topic}", post(receive)))
        .with_state(gateway)
}

async fn receive(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    request: Request,
) -> Result<Response, RequestError> {
    let (parts, body) = request.into_parts();
    let body = Incoming::new(body, &parts.headers);
    let Some(request) =
        PeerRequest::authenticate(gateway.registry.owners.peers(), &topic, &parts.headers)
    else {
        reject!(
            Unauthenticated,
            "this port is for replicas with the same `peers.secret`"
        )
    };
    Ok(
        match write::receive_forwarded(&gateway, &topic, &request, body).await {
            Ok(reply) => reply.into_response(),
            Err(error) => ([(PROOF_HEADER, request.rejection_proof())], error).into_response(),
        },
    )
}
