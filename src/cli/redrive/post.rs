//! Posts one dead letter to a gateway, and reads what became of it.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;

use super::letter::Letter;
use crate::{
    cli::MAX_ANSWER_BYTES,
    fetch,
    model::{ErrorCode, Skip},
    server::http::redrive::{ENVELOPE_HEADER, Envelope},
};

pub struct Gateway {
    pub client: reqwest::Client,
    pub url: reqwest::Url,
    pub is_dry_run: bool,
}

pub enum Fate {
    Passed,
    /// The gateway has written it to a dead-letter topic again.
    SetAside,
    /// It is refused for good, and has not been kept.
    Refused {
        code: String,
        detail: String,
    },
    /// Nothing was written.
    Later(String),
    /// It may have been written.
    Unknown(String),
    /// No letter could pass.
    Stopped(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    code: Option<String>,
    detail: String,
    retryable: bool,
    status: serde_json::Value,
    results: Vec<Answer>,
    records: Vec<Answer>,
}

impl Answer {
    fn may_have_written(&self) -> bool {
        self.status == "written"
            || self.status == "unknown"
            || self
                .results
                .iter()
                .chain(&self.records)
                .any(Self::may_have_written)
    }
}

impl Gateway {
    /// With a `refusal`, the letter is only written back.
    pub async fn post(
        &self,
        dead_letter_topic: &str,
        letter: &Letter,
        refusal: Option<(String, String)>,
    ) -> Fate {
        let body = if refusal.is_some() {
            letter.value.clone()
        } else {
            letter.body()
        };
        let envelope = Envelope {
            letter: format!("{dead_letter_topic}@{}", letter.offset),
            request: letter.request.clone(),
            is_dry_run: self.is_dry_run,
            refusal,
        };
        let envelope = STANDARD.encode(serde_json::to_vec(&envelope).expect("it is plain data"));
        let response = match self
            .client
            .post(self.url.clone())
            .header(ENVELOPE_HEADER, envelope)
            .body(body)
            .send()
            .await
        {
            Ok(response) => response,
            Err(error) if error.is_connect() => return Fate::Later(fetch::describe(error)),
            Err(error) => return Fate::Unknown(fetch::describe(error)),
        };
        let status = response.status();
        let body = fetch::body_within(response, MAX_ANSWER_BYTES)
            .await
            .unwrap_or_default();
        let answer: Answer = serde_json::from_slice(&body).unwrap_or_default();
        let Some(code) = &answer.code else {
            return match answer.results.first() {
                Some(result) if result.code.as_deref() == Some(Skip::DeadLettered.as_str()) => {
                    Fate::SetAside
                }
                Some(_) => Fate::Passed,
                None if status.is_client_error() => {
                    Fate::Stopped(format!("the answer, {status}, is not a gateway's"))
                }
                None => Fate::Unknown(format!("the answer, {status}, is not a gateway's")),
            };
        };
        let cause = format!("{} ({code})", answer.detail);
        match ErrorCode::named(code) {
            Some(ErrorCode::Internal) => Fate::Unknown(cause),
            Some(ErrorCode::Unauthenticated | ErrorCode::UnknownTopic) => Fate::Stopped(cause),
            _ if answer.retryable && answer.may_have_written() => Fate::Unknown(cause),
            _ if answer.retryable => Fate::Later(cause),
            _ => Fate::Refused {
                code: code.clone(),
                detail: answer.detail,
            },
        }
    }
}
