//! A dead letter, and the request that sends it again.

use anyhow::Context;
use bytes::Bytes;

use crate::{
    cli::Usage,
    formats::RECORD_MEMBERS,
    json::{self, Object},
    kafka::StoredRecord,
    model::{
        ERROR_CODE_HEADER, LETTER_ID_HEADER, Latin1, OriginalRequest, REDRIVEN_HEADER,
        REQUEST_HEADER, Route,
    },
};

/// How a dead letter without `keyway-request` was sent.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum SentAs {
    Events,
    Records,
    Cloudevents,
    RestProxyJson,
    RestProxyBinary,
    RestProxyV3,
}

pub struct Letter {
    pub offset: i64,
    pub value: Bytes,
    pub request: OriginalRequest,
}

/// Equal for the copies that a sender's retries have left. A letter that has failed again is no copy of its first self.
pub fn id_of(record: &StoredRecord) -> Option<u128> {
    let id = record
        .header(LETTER_ID_HEADER)
        .filter(|_| record.header(REDRIVEN_HEADER).is_none())?;
    Some(xxhash_rust::xxh3::xxh3_128(id))
}

/// What is known of the letters that do not say how they were sent.
pub struct Unlabelled<'a> {
    pub topic: &'a str,
    pub sent_as: Option<SentAs>,
    /// Whether other topics have the same dead-letter topic.
    pub may_be_anothers: bool,
}

impl Letter {
    /// `None` for a record that is no dead letter.
    pub fn read(record: &StoredRecord, unlabelled: &Unlabelled) -> anyhow::Result<Option<Self>> {
        if record.header(ERROR_CODE_HEADER).is_none() {
            return Ok(None);
        }
        let request = match record.header(REQUEST_HEADER) {
            Some(json) => serde_json::from_slice(json)
                .with_context(|| format!("its header `{REQUEST_HEADER}` is damaged"))?,
            None => unlabelled.request(record)?,
        };
        Ok(Some(Self {
            offset: record.offset,
            value: Bytes::copy_from_slice(record.value.unwrap_or_default()),
            request,
        }))
    }

    pub fn body(&self) -> Bytes {
        if !matches!(self.request.route, Route::Records | Route::RestProxyV2) {
            return self.value.clone();
        }
        let mut head = String::from("{");
        for (member, id) in [
            ("key_schema_id", self.request.key_schema_id),
            ("value_schema_id", self.request.value_schema_id),
        ] {
            head.extend(id.map(|id| format!(r#""{member}":{id},"#)));
        }
        [head.as_bytes(), br#""records":["#, &self.value, b"]}"]
            .concat()
            .into()
    }
}

impl Unlabelled<'_> {
    fn request(&self, record: &StoredRecord) -> Result<OriginalRequest, Usage> {
        let value = record.value.unwrap_or_default();
        let is_json = json::is_value(value);
        let object = is_json
            .then(|| Object::parse(value))
            .flatten()
            .unwrap_or_default();
        let is_record_member = |name: &[u8]| {
            name == b"partition_id"
                || RECORD_MEMBERS
                    .iter()
                    .any(|member| member.as_bytes() == name)
        };
        let has_value = object
            .0
            .iter()
            .any(|(name, _)| name.starts_with(b"value") || **name == *b"tombstone");
        let ask = |doubt: &str| {
            Usage(format!(
                "it is from version 0.1.0 and {doubt}; say with --old-as how such letters were sent to `{}`",
                self.topic
            ))
        };
        let sent_as = match self.sent_as {
            Some(sent_as) => sent_as,
            None if self.may_be_anothers => return Err(ask("could be another topic's")),
            None if has_value && object.0.iter().all(|(name, _)| is_record_member(name)) => {
                return Err(ask("could be an event or a whole record"));
            }
            None if object.get("specversion").is_some() => {
                return Err(ask("could be an event or a structured CloudEvent"));
            }
            None => SentAs::Events,
        };
        // Broken JSON has to fail again, and must not be stored as text.
        let was_read_as_json = matches!(
            record.header(ERROR_CODE_HEADER),
            Some(b"malformed" | b"too_deep" | b"unsupported_encoding")
        );
        let (route, media_type) = match sent_as {
            SentAs::Events if is_json || was_read_as_json => (Route::Events, "application/json"),
            SentAs::Events => (Route::Events, "application/octet-stream"),
            SentAs::Cloudevents => (Route::Events, "application/cloudevents+json"),
            SentAs::Records => (Route::Records, "application/json"),
            SentAs::RestProxyJson => (Route::RestProxyV2, "application/vnd.kafka.json.v2+json"),
            SentAs::RestProxyBinary => (Route::RestProxyV2, "application/vnd.kafka.binary.v2+json"),
            SentAs::RestProxyV3 => (Route::RestProxyV3, "application/json"),
        };
        // What `copy_headers` has put on the letter came from its request.
        let copied = record.headers().filter(|(name, _)| {
            !name.starts_with(b"keyway-") && !name.eq_ignore_ascii_case(b"content-type")
        });
        let mut headers = Vec::from_iter(copied.map(|(name, value)| {
            (
                String::from_utf8_lossy(name).into_owned(),
                Latin1::of(value.unwrap_or_default()),
            )
        }));
        headers.push(("content-type".into(), Latin1::of(media_type.as_bytes())));
        Ok(OriginalRequest {
            topic: self.topic.to_owned(),
            route,
            headers,
            ..OriginalRequest::default()
        })
    }
}
