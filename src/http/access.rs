//! What every route asks first: who is calling, and which topic they mean.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use http::{HeaderMap, request::Parts};
use serde::de::DeserializeOwned;

use crate::{
    auth::Caller,
    gateway::{Served, Snapshot},
    model::{ErrorCode, RequestError, quote, reject},
};

/// The parameters in a route's path, refused as a problem if they cannot be read.
pub struct Params<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Params<T> {
    type Rejection = RequestError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, RequestError> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(params)| Self(params)).map_err(|_| {
            RequestError::new(ErrorCode::NotFound, "the path names no topic or partition")
        })
    }
}

/// A request's rights; without `auth`, all of them.
pub struct Access(pub Option<Arc<Caller>>);

impl Access {
    pub async fn of(snapshot: &Snapshot, headers: &HeaderMap) -> Result<Self, RequestError> {
        match &snapshot.setup.auth {
            Some(auth) => Ok(Self(Some(auth.caller(headers).await?))),
            None => Ok(Self(None)),
        }
    }

    pub async fn admin(snapshot: &Snapshot, headers: &HeaderMap) -> Result<(), RequestError> {
        match Self::of(snapshot, headers).await?.0 {
            Some(caller) if !caller.is_admin => {
                reject!(
                    Forbidden,
                    "the caller {} lacks the admin right",
                    quote(&caller.name)
                )
            }
            _ => Ok(()),
        }
    }

    /// The right comes before the lookup, so that a caller cannot tell which other topics exist.
    pub fn topic<'a>(
        &self,
        snapshot: &'a Snapshot,
        name: &str,
    ) -> Result<&'a Served, RequestError> {
        if let Some(caller) = self.0.as_ref().filter(|caller| !caller.may_use(name)) {
            reject!(
                Forbidden,
                "the caller {} may not use the topic {}",
                quote(&caller.name),
                quote(name)
            );
        }
        let Some(served) = snapshot.topics.get(name) else {
            reject!(UnknownTopic, "the topic {} is not configured", quote(name))
        };
        Ok(served)
    }

    pub fn topics<'a>(&self, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a Served> {
        snapshot.topics.values().filter(|served| {
            self.0
                .as_ref()
                .is_none_or(|caller| caller.may_use(&served.topic().name))
        })
    }
}

/// A query string's names and values as bytes, since a key need not be UTF-8.
pub fn query(uri: &http::Uri) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    let decode = |text: &str| {
        percent_encoding::percent_decode_str(&text.replace('+', " ")).collect::<Vec<u8>>()
    };
    let pairs = uri
        .query()
        .unwrap_or_default()
        .split('&')
        .filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(move |(name, value)| (decode(name), decode(value)))
}
