//! The schemas of one request, which are fetched before it is decoded.

use std::sync::Arc;

use super::{Form, Reader, rest_proxy, rest_proxy_v3};
use crate::{
    config::{Limits, Role},
    model::{RequestError, reject},
    schema::{Choice, Dialect, Versioned, check_structured_key},
};

/// Each can cost a request to the registry.
pub const MAX_CHOICES: usize = 32;

#[derive(Default)]
pub struct RequestSchemas {
    /// The schema of values that come as plain JSON.
    pub value: Option<Result<Arc<Versioned>, RequestError>>,
    /// What became of each schema that the caller named.
    pub chosen: Vec<(Choice, Result<Arc<Versioned>, RequestError>)>,
}

impl RequestSchemas {
    pub const NONE: &Self = &Self {
        value: None,
        chosen: Vec::new(),
    };

    pub fn get(&self, choice: &Choice) -> Result<&Arc<Versioned>, RequestError> {
        match self.chosen.iter().find(|(known, _)| known == choice) {
            Some((_, found)) => found.as_ref().map_err(RequestError::clone),
            None => reject!(
                InvalidSchema,
                "the request names more than the limit of {MAX_CHOICES} schemas at once"
            ),
        }
    }
}

impl Reader<'_> {
    /// `data` in the chosen schema's framing. REST Proxy takes Avro in Avro's own JSON encoding.
    pub(super) fn frame(&self, choice: &Choice, data: &[u8]) -> Result<Vec<u8>, RequestError> {
        let serializer = &self.schemas.get(choice)?.serializer;
        match choice.role {
            Role::Key => check_structured_key(data)?,
            Role::Value => self.sink.reserve_for_encoding(serializer, data)?,
        }
        let mut framed = Vec::new();
        serializer
            .encode(data, choice.role, Dialect::AvroJson, &mut framed)
            .map_err(|misfit| misfit.into_error(choice.role, serializer))?;
        Ok(framed)
    }
}

/// The schemas that a body names. What is wrong with the body is reported when it is decoded.
pub fn choices(form: Form, body: &[u8], limits: &Limits) -> Vec<Choice> {
    let text = || crate::text::utf8(body).unwrap_or_default().as_bytes();
    match form {
        Form::RestProxy {
            encoding: rest_proxy::Encoding::Schema(schema_type),
            ..
        } => rest_proxy::choices(text(), schema_type, limits.depth),
        Form::RestProxyV3(layout) => rest_proxy_v3::choices(text(), layout, limits),
        _ => Vec::new(),
    }
}
