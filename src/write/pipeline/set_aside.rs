//! What becomes of an invalid message where the rest of its request may go on: a dead letter, or a stream's report.

use super::assemble::Assembler;
use crate::model::{ErrorCode, ErrorKind, Event, Rejected, RequestError, Span, Target};

impl Assembler<'_> {
    /// Takes back the events of the message being read. It gives the error back if that must fail the whole request.
    pub fn set_aside(&mut self, original: &[u8], error: RequestError) -> Result<(), RequestError> {
        self.events.list.truncate(self.message_start);
        self.events.identities.truncate(self.message_start);
        self.sorted.discard_message(self.events.messages);
        let follows_failure = matches!(
            error.code,
            ErrorCode::EarlierEventRefused | ErrorCode::EarlierEventFailed
        );
        let is_invalid = is_about_one_message(error.code);
        if self.pipeline.body.has_dead_letters && is_invalid && !follows_failure {
            let original = self.events.intern(original);
            return self.dead_letter(original, &error);
        }
        let is_own_matter =
            is_invalid || follows_failure || error.code == ErrorCode::SchemaUnavailable;
        if self.context.stream.is_none() || !is_own_matter {
            return Err(error);
        }
        if let Some(key) = self.current_key {
            let failed_keys = &mut self.failed_here.failed_keys;
            failed_keys.entry(key).or_insert(error.code);
        }
        self.events.rejected.push(Rejected {
            message: self.events.messages,
            key: self.current_key,
            error,
        });
        self.check_count()
    }

    pub fn dead_letter(
        &mut self,
        original: Span,
        error: &RequestError,
    ) -> Result<(), RequestError> {
        let id = self.identity.as_mut().and_then(|identity| {
            identity.dead_letter_id(
                self.events.bytes(original),
                self.events.messages,
                self.context.headers,
            )
        });
        let mut own = vec![
            ("keyway-error-code", error.code.as_str()),
            ("keyway-error", &error.detail),
        ];
        own.extend(id.as_deref().map(|id| ("keyway-id", id)));
        let own: Vec<_> = own
            .iter()
            .map(|(name, value)| (name.as_bytes().into(), Some(value.as_bytes().into())))
            .collect();
        let headers = self.headers(&own);
        let value = Some(original);
        self.push(Event {
            value,
            headers,
            target: Target::DeadLetter,
            ..Event::default()
        })
    }
}

/// Whether the other messages of the request could be written all the same.
pub fn is_about_one_message(code: ErrorCode) -> bool {
    let is_over_own_limit = matches!(
        code,
        ErrorCode::TooDeep | ErrorCode::KeyTooLarge | ErrorCode::EventTooLarge
    );
    is_over_own_limit
        || matches!(
            code.kind(),
            ErrorKind::Malformed | ErrorKind::Invalid | ErrorKind::Unsupported
        )
}
