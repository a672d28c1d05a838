//! The admin routes of the fleet: its replicas, a topic's move and deferrals, and skew over all replicas.

use axum::{Json, extract::State};
use http::{HeaderMap, Uri};
use serde_json::{Value, json};

use super::{
    Shared,
    params::{self, Params},
};
use crate::{
    model::{RequestError, quote, reject},
    replicas::{
        fleet::{Fleet, MoveStatus, OverflowStatus},
        moves::core::GroupLag,
    },
    write::Access,
};

fn fleet(gateway: &Shared) -> Result<&Fleet, RequestError> {
    match &gateway.fleet {
        Some(fleet) => Ok(fleet),
        None => reject!(NotFound, "the configuration says `fleet: none`"),
    }
}

pub async fn replicas(
    State(gateway): State<Shared>,
    headers: HeaderMap,
) -> Result<Json<Value>, RequestError> {
    Access::admin(&gateway.snapshot(), &headers).await?;
    Ok(Json(json!(fleet(&gateway)?.status())))
}

pub async fn move_status(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    headers: HeaderMap,
) -> Result<Json<MoveStatus>, RequestError> {
    Access::admin(&gateway.snapshot(), &headers).await?;
    let fleet = fleet(&gateway)?;
    gateway.running_topic(&topic).await?;
    match fleet.move_status(&topic) {
        Some(status) => Ok(Json(MoveStatus {
            reload_error: gateway.reload_error(),
            ..status
        })),
        None => reject!(
            UnknownTopic,
            "the topic {} is not configured",
            quote(&topic)
        ),
    }
}

pub async fn overflow(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    headers: HeaderMap,
) -> Result<Json<OverflowStatus>, RequestError> {
    Access::admin(&gateway.snapshot(), &headers).await?;
    let fleet = fleet(&gateway)?;
    gateway.running_topic(&topic).await?;
    match fleet.overflow_status(&topic) {
        Some(status) => Ok(Json(status)),
        None => reject!(NotFound, "the topic {} has no `overflow`", quote(&topic)),
    }
}

pub async fn skew(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Json<Value>, RequestError> {
    Access::admin(&gateway.snapshot(), &headers).await?;
    let (snapshot, served) = gateway.running_topic(&topic).await?;
    let served = snapshot.in_force(&served);
    let scope = params::query(&uri)
        .find(|(name, _)| name == b"scope")
        .map(|(_, scope)| scope);
    let fleet = match scope.as_deref() {
        None | Some(b"replica") => return Ok(Json(json!(served.skew(gateway.second(), &[])))),
        Some(b"fleet") => fleet(&gateway)?,
        Some(other) => reject!(
            Malformed,
            "`scope` is {}; expected `replica` or `fleet`",
            quote(other)
        ),
    };
    let mut report = served.skew(gateway.second(), &fleet.other_replicas_loads(&served));
    GroupLag::add_to(&mut report, &gateway.lag_now(&snapshot, &served).await);
    Ok(Json(json!(report)))
}
