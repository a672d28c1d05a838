//! What changes about an event whose value is stored in the topic's schema.

use super::assemble::Assembler;
use crate::{
    config::SchemaType,
    formats::{Destination, Draft},
    json::Found,
    model::RequestError,
    routing::Named,
    schema::Serializer,
};

impl<'a> Assembler<'a> {
    /// `None` unless the draft has plain JSON that is to be encoded.
    pub(super) fn value_schema(&self, draft: &Draft) -> Option<&'a Serializer> {
        let schema = self.context.schemas.value.as_ref()?.as_ref().ok()?;
        let is_for_own_topic = !matches!(draft.destination, Destination::SchemaChanges);
        (is_for_own_topic && draft.framed.is_none() && draft.value.is_some())
            .then_some(&schema.serializer)
    }

    pub(super) fn add_with_schema(
        &mut self,
        schema: &Serializer,
        draft: Draft,
        fields: &Found,
    ) -> Result<(), RequestError> {
        let relabelled =
            (!draft.attributes.is_empty()).then(|| relabel(draft.headers, schema.schema_type));
        let draft = Draft {
            headers: relabelled.as_deref().unwrap_or(draft.headers),
            ..draft
        };
        // Templates do not see what only names a union's branch, so that a key does not depend on it.
        let pointers = &self.pipeline.body.pointers;
        let sent = draft.data.filter(|_| !pointers.is_empty());
        let bare = sent.and_then(|sent| schema.without_wrappers(sent));
        let mut bare_fields = Found::default();
        if let Some(bare) = &bare {
            pointers.read_whole(bare, self.context.limits.depth, &mut bare_fields)?;
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        let result = self.assemble(
            draft,
            if bare.is_some() { &bare_fields } else { fields },
            &mut scratch,
        );
        self.scratch = scratch;
        result
    }
}

/// In the Kafka binding of CloudEvents, `content-type` describes the value as it is stored. Under a schema that is
/// Confluent's framing, which no JSON parser reads. A structured event's label would send it to one too.
fn relabel<'h>(headers: &[Named<'h>], schema_type: SchemaType) -> Vec<Named<'h>> {
    let stored: &[u8] = match schema_type {
        SchemaType::Avro => b"application/avro",
        SchemaType::Protobuf => b"application/protobuf",
        SchemaType::Json => b"application/octet-stream",
    };
    let mut headers = headers.to_vec();
    headers.retain(|(name, _)| **name != *b"content-type");
    headers.push((b"content-type".into(), Some(stored.into())));
    headers
}
