//! What every format reads a body with, and where it leaves the events.

use http::HeaderMap;

use super::{Changes, RequestSchemas};
use crate::{
    config::{KeyEncoding, Limits, Split},
    json::{Found, Pointers, Scanner},
    model::{ErrorCode, RequestError, Skip},
    routing::{KeyText, Named},
    schema::Serializer,
};

/// The settings of a topic that say how its bodies are read.
#[derive(Debug)]
pub struct BodyFormat {
    /// The fields that later steps need. They are found while the JSON is checked, so it is scanned only once.
    pub pointers: Pointers,
    pub split: Split,
    pub cdc: Option<Changes>,
    pub has_dead_letters: bool,
    pub key_encoding: Option<KeyEncoding>,
    pub has_key_schema: bool,
    /// Set on an entrance whose `destination` reads the name of a change's table.
    pub is_sorted_by_table: bool,
}

/// An event as a format found it.
#[derive(Default)]
pub struct Draft<'d> {
    pub key: Option<KeyText<'d>>,
    /// The key if nothing else gives one.
    pub default_key: Option<&'d [u8]>,
    pub value: Option<&'d [u8]>,
    /// The JSON that templates read, which is usually the value.
    pub data: Option<&'d [u8]>,
    /// What is stored in place of the value, where the caller has chosen its schema.
    pub framed: Option<&'d [u8]>,
    /// The database, schema and table of a change.
    pub table: [Option<&'d [u8]>; 3],
    pub headers: &'d [Named<'d>],
    pub attributes: &'d [Named<'d>],
    pub timestamp: Option<i64>,
    pub partition: Option<u32>,
    pub destination: Destination,
    /// The id that the format gives, in one part or two.
    pub id: Option<[&'d [u8]; 2]>,
}

#[derive(Clone, Copy, Default)]
pub enum Destination {
    #[default]
    Routed,
    EveryPartition,
    SchemaChanges,
}

/// Takes a request's messages in the order sent. A message is what a caller gets one result for.
pub trait Sink {
    /// The index of the message being read.
    fn message_index(&self) -> u32;

    /// `original` is what a dead-letter topic would get.
    fn begin_message(&mut self, original: &[u8]);

    /// Works out the key early, for a message that may fail before its event is added.
    fn note_key(&mut self, explicit: Option<&KeyText>, data: &[u8], fields: &Found);

    /// Takes the memory that encoding this value needs, before any is used.
    fn reserve_for_encoding(
        &self,
        serializer: &Serializer,
        value: &[u8],
    ) -> Result<(), RequestError>;

    fn add(&mut self, draft: Draft, fields: &Found) -> Result<(), RequestError>;

    fn skip(&mut self, why: Skip) -> Result<(), RequestError>;

    /// Gives the error back unless the message can be set aside, so that the request goes on without it.
    fn end_message(
        &mut self,
        original: &[u8],
        result: Result<(), RequestError>,
    ) -> Result<(), RequestError>;
}

pub struct Reader<'a> {
    pub format: &'a BodyFormat,
    pub headers: &'a HeaderMap,
    pub limits: &'a Limits,
    pub schemas: &'a RequestSchemas,
    pub sink: &'a mut dyn Sink,
}

impl Reader<'_> {
    pub fn scanner<'t>(&self, text: &'t [u8]) -> Scanner<'t> {
        Scanner::new(text, self.limits.depth)
    }

    /// Adds the place of the message being read to an error.
    pub fn here(&self, error: impl Into<RequestError>) -> RequestError {
        error.into().at_event(self.sink.message_index())
    }

    /// Runs `read` for one message of the request.
    pub fn message(
        &mut self,
        original: &[u8],
        read: impl FnOnce(&mut Self) -> Result<(), RequestError>,
    ) -> Result<(), RequestError> {
        self.sink.begin_message(original);
        let result = read(self);
        self.sink
            .end_message(original, result)
            .map_err(|error| self.here(error))
    }

    pub fn note_key_in(&mut self, explicit: Option<&KeyText>, data: &[u8]) {
        let mut fields = Found::default();
        if !self.format.pointers.is_empty() {
            self.read_fields(data, &mut fields).ok();
        }
        self.sink.note_key(explicit, data, &fields);
    }

    pub fn skip(&mut self, why: Skip) -> Result<(), RequestError> {
        self.sink.skip(why)
    }

    /// Adds one event, which is not split any further.
    pub fn add(&mut self, draft: Draft, fields: &Found) -> Result<(), RequestError> {
        self.sink.add(draft, fields)
    }

    /// Adds a message whose `fields` were read when it was scanned.
    pub fn push_read(&mut self, draft: Draft, fields: &Found) -> Result<(), RequestError> {
        let draft = Draft {
            data: draft.value,
            ..draft
        };
        match (&self.format.cdc, draft.value) {
            (Some(changes), Some(message)) => changes.split(message, &draft, self),
            _ => self.add(draft, fields),
        }
    }

    /// Adds a message whose value may or may not be JSON. Templates read `data`, which is usually the value.
    pub fn push_unread(&mut self, draft: Draft, data: Option<&[u8]>) -> Result<(), RequestError> {
        let draft = Draft { data, ..draft };
        let mut fields = Found::default();
        let wanted = self.format.cdc.is_some() || !self.format.pointers.is_empty();
        let read = data
            .filter(|_| wanted)
            .map(|data| self.read_fields(data, &mut fields))
            .transpose();
        match (&self.format.cdc, read) {
            (_, Err(error)) if error.code == ErrorCode::TooDeep || self.format.cdc.is_some() => {
                Err(error)
            }
            (Some(changes), Ok(Some(message))) => changes.split(message, &draft, self),
            (_, read) => self.add(draft, &fields).map_err(|error| match read {
                Err(cause) if error.code == ErrorCode::MissingKey => RequestError::new(
                    error.code,
                    format!(
                        "{}, since the event is not JSON ({})",
                        error.detail, cause.detail
                    ),
                ),
                _ => error,
            }),
        }
    }

    pub fn read_fields<'t>(
        &self,
        data: &'t [u8],
        fields: &mut Found<'t>,
    ) -> Result<&'t [u8], RequestError> {
        let text = crate::text::utf8(data)
            .map_err(|why| RequestError::new(ErrorCode::Malformed, format!("it {why}")))?;
        Ok(self
            .format
            .pointers
            .read_whole(text.as_bytes(), self.limits.depth, fields)?)
    }
}
