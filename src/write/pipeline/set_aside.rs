//! What becomes of an invalid message where the rest of its request may go on: a dead letter, or a stream's report.

use super::assemble::Assembler;
use crate::{
    model::{
        ERROR_CODE_HEADER, ERROR_HEADER, ErrorCode, ErrorKind, Event, LETTER_ID_HEADER,
        REQUEST_HEADER, Rejected, RequestError, Span, Target,
    },
    routing::Source,
};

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

    /// Writes a dead letter back, which has been refused for a cause that otherwise fails a request.
    pub fn keep_refused(
        &mut self,
        original: &[u8],
        refusal: &RequestError,
    ) -> Result<(), RequestError> {
        if !self.pipeline.body.has_dead_letters {
            return Err(refusal.clone());
        }
        let original = self.events.intern(original);
        self.dead_letter(original, refusal)?;
        self.events.messages += 1;
        Ok(())
    }

    pub fn dead_letter(
        &mut self,
        original: Span,
        error: &RequestError,
    ) -> Result<(), RequestError> {
        let request = self.context.original_request();
        let mut scope = self.context.key.unwrap_or_default().to_vec();
        for source in self.pipeline.sources() {
            if let (Source::Caller(claim), Some(caller)) = (source, self.context.caller) {
                scope.extend([b"\n", caller.get(claim).unwrap_or_default().as_bytes()].concat());
            }
        }
        let id = self.identity.as_mut().and_then(|identity| {
            identity.dead_letter_id(
                self.events.bytes(original),
                self.events.messages,
                self.context.headers,
                &scope,
            )
        });
        let mut own = vec![
            (ERROR_CODE_HEADER, error.code.as_str()),
            (ERROR_HEADER, &error.detail),
        ];
        own.extend(id.as_deref().map(|id| (LETTER_ID_HEADER, id)));
        let request =
            request.map(|request| serde_json::to_string(&request).expect("it is plain data"));
        own.extend(request.as_deref().map(|request| (REQUEST_HEADER, request)));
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
