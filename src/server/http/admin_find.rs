//! Finds a key for an admin, within tighter bounds than the command's, since a serving replica does the reading.

use std::time::Duration;

use axum::{Json, extract::State};
use http::{HeaderMap, Uri};
use tokio::sync::Semaphore;

use super::{
    Shared,
    params::{self, Params},
};
use crate::{
    model::{RequestError, reject},
    server::find::{self, Bounds, Found},
    write::Access,
};

static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);

pub async fn find(
    State(gateway): State<Shared>,
    Params(topic): Params<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Json<Found>, RequestError> {
    let snapshot = gateway.snapshot();
    Access::admin(&snapshot, &headers).await?;
    let Ok(_turn) = ONE_AT_A_TIME.try_acquire() else {
        reject!(Overloaded, "another search is running on this replica")
    };
    let key = params::query(&uri)
        .find(|(name, _)| name == b"key")
        .map(|(_, key)| key)
        .unwrap_or_default();
    let bounds = Bounds {
        last: 100_000,
        limit: 100,
        timeout: Duration::from_secs(20),
        // Without `auth`, whoever may scrape metrics would otherwise be able to read the topics.
        with_values: snapshot.loaded.auth.is_some(),
    };
    Ok(Json(
        find::find(&snapshot.loaded, &topic, &key, &bounds).await?,
    ))
}
