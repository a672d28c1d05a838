//! Keys that are stored in a registered schema.

use std::{borrow::Cow, sync::Arc};

use super::template::{KeyKind, KeyText};
use crate::{
    config::Role,
    json::{self, Object},
    model::{RequestError, reject},
    schema::{Dialect, Serializer, check_structured_key},
};

#[derive(Debug)]
pub struct KeySchema {
    serializer: Arc<Serializer>,
    /// Where the schema is a record with one field, a key may be just that field's value.
    only_field: Option<String>,
}

impl KeySchema {
    pub fn new(serializer: Arc<Serializer>) -> Self {
        Self {
            only_field: serializer.only_field(),
            serializer,
        }
    }

    /// The schema's id, and for Protobuf the message. Fingerprints hold this text, so it changes only when the bytes
    /// of keys do, and the fleet then asks for a pause.
    pub fn head(&self) -> String {
        let encoding = if self.serializer.has_second_key_encoding() {
            "/2"
        } else {
            ""
        };
        format!(
            "{}/{}{encoding}",
            self.serializer.id,
            self.serializer.record_name().unwrap_or_default()
        )
    }

    /// A query string or a lookup table cannot say whether `42` is a number, so the schema decides. The reading that
    /// the key came with is tried first.
    pub fn encode<'a>(&self, key: KeyText<'a>) -> Result<Cow<'a, [u8]>, RequestError> {
        check_structured_key(&key.text)?;
        let mut quoted = Vec::new();
        json::write_string(&mut quoted, &key.text);
        let is_json = str::from_utf8(&key.text).is_ok() && json::is_value(&key.text);
        let mut readings = match key.kind {
            KeyKind::Bytes => return self.check_framed(key.text),
            _ if !is_json => vec![quoted],
            KeyKind::String if !key.text.starts_with(b"{") || self.only_field.is_none() => {
                vec![quoted, key.text.to_vec()]
            }
            _ => vec![key.text.to_vec(), quoted],
        };
        if let Some(field) = &self.only_field {
            for reading in readings
                .iter_mut()
                .filter(|reading| !reading.starts_with(b"{"))
            {
                *reading = Object::default().write_with(&[(field, reading)]);
            }
        }
        let mut framed = Vec::new();
        let Err(misfit) =
            self.serializer
                .encode(&readings[0], Role::Key, Dialect::Plain, &mut framed)
        else {
            return Ok(framed.into());
        };
        match readings.get(1).map(|other| {
            self.serializer
                .encode(other, Role::Key, Dialect::Plain, &mut framed)
        }) {
            Some(Ok(())) => Ok(framed.into()),
            _ => Err(misfit.into_error(Role::Key, &self.serializer)),
        }
    }

    /// Bytes that stood for the same key in another form would go to another partition.
    fn check_framed<'a>(&self, bytes: Cow<'a, [u8]>) -> Result<Cow<'a, [u8]>, RequestError> {
        match self.serializer.decode(&bytes) {
            Ok(_) => Ok(bytes),
            Err(cause) => reject!(SchemaMismatch, "the key is given as bytes, and {cause}"),
        }
    }

    /// The text that `encode` made these bytes from.
    pub fn text(&self, framed: &[u8]) -> Option<Vec<u8>> {
        let decoded = self.serializer.decode(framed).ok()?;
        let field = self
            .only_field
            .as_ref()
            .and_then(|field| Object::parse(&decoded)?.get(field));
        let raw = field.unwrap_or(&decoded);
        Some(json::scalar(raw).map_or_else(|| decoded.clone(), Cow::into_owned))
    }
}
