//! The parameters in a request's path and query.

use axum::extract::{FromRequestParts, Path};
use http::request::Parts;
use serde::de::DeserializeOwned;

use crate::model::{ErrorCode, RequestError};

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
