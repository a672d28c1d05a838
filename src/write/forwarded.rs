//! Events that another replica has decoded, placed and checked, and that join the write path at its last step.

use std::sync::Arc;

use super::{
    Body,
    dispatch::{Dispatch, Origin},
    hold,
};
use crate::{
    model::{Attempt, ErrorCode, Outcome, RequestError, reject},
    producer::Admitted,
    replicas::peers::{Forwarded, PeerRequest},
    server::gateway::Gateway,
    system,
};

/// A forwarded body holds routed records with their identities, which can outgrow the body that they came from.
const MAX_GROWTH: usize = 5;

/// The sealed reply. After an error, nothing has been queued.
pub async fn receive_forwarded(
    gateway: &Gateway,
    topic: &str,
    request: &PeerRequest<'_>,
    mut body: impl Body,
) -> Result<Vec<u8>, RequestError> {
    let snapshot = gateway.snapshot();
    let config = &snapshot.loaded.config;
    let Some(served) = snapshot
        .topics
        .get(topic)
        .filter(|served| served.owned().is_some())
    else {
        reject!(
            UnknownTopic,
            "this replica does not own partitions of the topic"
        )
    };
    served.topic().mark_used();
    let limit = MAX_GROWTH * config.limits.body.0;
    let mut permit = served.topic().take_memory(body.announced(limit)?)?;
    let sealed = body.read(limit, config.body_timeout.0, &mut permit).await?;
    let Some(Forwarded { events, deadline }) = request.open(sealed) else {
        reject!(Unauthenticated, "the message is not a replica's")
    };
    permit.cover_events(&events)?;
    let not_taken = vec![Attempt::NotTaken; events.list.len()];
    let gate = snapshot.gates.get(topic).map(|gate| &**gate);
    let placed = hold::place_forwarded(served.clone(), gate, events);
    let Some(placed) = placed.filter(|_| system::now() < deadline) else {
        return Ok(request.reply(&not_taken));
    };
    let admitted = Arc::new(Admitted {
        events: Arc::new(placed.events),
        permit,
    });
    let dispatch = Dispatch {
        registry: &gateway.registry,
        served: &placed.served,
        gate,
        origin: Origin::Peer,
        deadline,
    };
    let outcomes = dispatch.run(&admitted, placed.lease).await?.outcomes;
    let attempt = |outcome| match outcome {
        Outcome::NotWritten(ErrorCode::NoOwner) => Attempt::NotTaken,
        outcome => Attempt::Finished(outcome),
    };
    Ok(request.reply(&Vec::from_iter(outcomes.into_iter().map(attempt))))
}
