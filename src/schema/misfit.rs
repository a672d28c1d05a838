//! Where and why a value does not fit its schema.

use std::{fmt, sync::Arc};

use super::Serializer;
use crate::{
    json,
    model::{ErrorCode, RequestError, suggest},
};

/// Each is compared with the unknown name, for every event that is set aside.
const MAX_SUGGESTIONS: usize = 200;

#[derive(Debug)]
pub struct Misfit {
    /// A JSON pointer.
    pub(super) path: String,
    pub(super) cause: String,
    /// A name that is none of these. The closest is sought only for the misfit that is reported, since a union makes many.
    unknown: Option<Box<(String, Arc<[String]>)>>,
}

impl Misfit {
    pub(super) fn new(cause: impl Into<String>) -> Self {
        Self {
            path: String::new(),
            cause: cause.into(),
            unknown: None,
        }
    }

    pub(super) fn unknown(cause: impl Into<String>, name: &str, known: &Arc<[String]>) -> Self {
        Self {
            unknown: Some(Box::new((name.to_owned(), known.clone()))),
            ..Self::new(cause)
        }
    }

    pub(super) fn within(mut self, step: impl fmt::Display) -> Self {
        self.path = format!("/{step}{}", self.path);
        self
    }

    pub fn into_error(mut self, what: impl fmt::Display, schema: &Serializer) -> RequestError {
        if let Some((name, known)) = self.unknown.as_deref() {
            let known = Vec::from_iter(known.iter().take(MAX_SUGGESTIONS).map(String::as_str));
            self.cause = format!("{}; {}", self.cause, suggest(name, &known));
        }
        // Both can quote the caller's text, of any length.
        let short = |text: &str| {
            text.chars()
                .take(300)
                .flat_map(escape_control)
                .collect::<String>()
        };
        let place = if self.path.is_empty() {
            String::new()
        } else {
            format!(" at {}", short(&self.path))
        };
        let detail = format!(
            "the {what} does not fit schema {}{place}: {}",
            schema.id,
            short(&self.cause)
        );
        RequestError::new(ErrorCode::SchemaMismatch, detail)
    }
}

fn escape_control(character: char) -> Vec<char> {
    if character.is_control() {
        character.escape_default().collect()
    } else {
        vec![character]
    }
}

impl From<json::Error> for Misfit {
    fn from(error: json::Error) -> Self {
        Self::new(match error {
            json::Error::Syntax { at, expected } => {
                format!("it is not JSON; expected {expected} at byte {at}")
            }
            json::Error::TooDeep { limit } => {
                format!("it is nested deeper than the limit of {limit} for schemas")
            }
        })
    }
}
