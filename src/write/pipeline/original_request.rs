//! What a dead letter keeps of its request, so that it can be sent again.

use std::collections::BTreeSet;

use super::{Context, Pipeline};
use crate::{
    config::Role,
    formats::Form,
    model::{Latin1, NAME_CLAIM, OriginalRequest, Route},
    routing::Source,
};

/// The headers and claims that a file reads. Any other could be a secret.
#[derive(Debug, Default)]
pub struct ReadFromRequests {
    headers: BTreeSet<String>,
    claims: BTreeSet<String>,
}

impl ReadFromRequests {
    /// It covers all entries, since an entrance's dead letter is also read by its destination.
    pub fn of<'a>(pipelines: impl Iterator<Item = &'a Pipeline>) -> Self {
        let mut read = Self::default();
        for pipeline in pipelines {
            read.headers.extend(
                pipeline
                    .copy_headers
                    .iter()
                    .map(|(name, _)| name.to_string()),
            );
            for source in pipeline.sources() {
                match source {
                    Source::Header(name) => read.headers.insert(name.to_string()),
                    Source::Caller(claim) => read.claims.insert(claim.clone()),
                    Source::Field(..) | Source::Attribute(_) => false,
                };
            }
        }
        read
    }

    fn has_header(&self, name: &str) -> bool {
        matches!(name, "content-type" | "traceparent" | "tracestate")
            || name.starts_with("ce-")
            || self.headers.contains(name)
    }
}

/// Where a request was sent.
#[derive(Clone, Copy)]
pub struct SentTo<'a> {
    pub topic: &'a str,
    pub read: &'a ReadFromRequests,
}

impl Context<'_> {
    pub(super) fn original_request(&self) -> Option<OriginalRequest> {
        if let Some(redriven) = self.redriven {
            return Some(redriven.request.clone());
        }
        let SentTo { topic, read } = self.sent_to?;
        let (route, partition) = match self.form {
            Form::Events => (Route::Events, None),
            Form::Records => (Route::Records, None),
            Form::RestProxy { partition, .. } => (Route::RestProxyV2, partition),
            Form::RestProxyV3(_) => (Route::RestProxyV3, None),
        };
        let schema_id = |role: Role| {
            let (_, found) = self
                .schemas
                .chosen
                .iter()
                .find(|(choice, _)| route == Route::RestProxyV2 && choice.role == role)?;
            Some(found.as_ref().ok()?.serializer.registered.id)
        };
        let headers = self
            .headers
            .iter()
            .filter(|(name, _)| read.has_header(name.as_str()));
        let is_read = |claim: &str| claim == NAME_CLAIM || read.claims.contains(claim);
        Some(OriginalRequest {
            topic: topic.to_owned(),
            route,
            key: self.key.map(Latin1::of),
            partition,
            key_schema_id: schema_id(Role::Key),
            value_schema_id: schema_id(Role::Value),
            headers: headers
                .map(|(name, value)| (name.to_string(), Latin1::of(value.as_bytes())))
                .collect(),
            caller: self
                .caller
                .map(|caller| caller.only(is_read))
                .unwrap_or_default(),
        })
    }
}
