//! A stream of records, for as long as the caller likes.
//!
//! What has arrived goes down the write path as one chunk, and the next chunk waits for its outcomes. So memory is
//! bounded, and each chunk knows which keys have failed before it.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    extract::{Request, State},
    response::Response,
};
use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, header};
use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio::{sync::mpsc, time::timeout};

use super::{
    MEDIA_TYPE, Place, check_request,
    chunks::Cutter,
    report::{self, Report},
};
use crate::{
    config::Limits,
    formats::{Form, rest_proxy_v3::Layout},
    model::{ErrorCode, RequestError, quote, reject},
    server::http::{Shared, body::Incoming, params::Params, problem, rest_proxy::Failure},
    write::{self, Access, Options, Published, budget::Permit, pipeline::Stream},
};

const MAX_CHUNK_BYTES: usize = 256 << 10;
const MAX_CHUNK_RECORDS: usize = 1000;
/// Some clients read nothing until they have sent everything, so their reports wait here, within the budget.
const MAX_UNREAD_CHUNKS: usize = 4096;
const MAX_FAILED_KEYS: usize = 100_000;
const FAILED_KEY_BYTES: usize = 40;
const PAUSE_WHEN_OVERLOADED: Duration = Duration::from_millis(50);
/// How soon a stream that is quiet notices that the gateway is stopping.
const LOOK_UP_EVERY: Duration = Duration::from_millis(250);

struct Reading {
    body: Body,
    cutter: Cutter,
    has_ended: bool,
}

struct Session {
    gateway: Shared,
    place: Place,
    headers: HeaderMap,
    stream: Arc<Stream>,
    /// Once records have failed whose keys are not known, no later one may be written.
    broken: Option<RequestError>,
    chunk_records: usize,
    /// For the keys that have failed.
    permit: Permit,
    /// For what has been read and not yet written. A quiet stream has none, and so keeps no pause waiting.
    unwritten: Option<Permit>,
    reports: mpsc::Sender<(Bytes, Option<Permit>)>,
}

/// The protocol sends status 200 before any record, so only what is known by then gets a status of its own.
pub async fn produce(
    State(gateway): State<Shared>,
    place: Result<Params<Place>, RequestError>,
    request: Request,
) -> Result<Response, Failure> {
    let checked = check_request(&request);
    let (parts, body) = request.into_parts();
    let mut incoming = Incoming::new(body, &parts.headers);
    let Params(place) = place?;
    admit(&gateway, &place, &parts.headers).await?;
    checked?;
    let (reports, mut unread) = mpsc::channel(MAX_UNREAD_CHUNKS);
    let session = Session {
        permit: gateway.streams.take(0)?,
        unwritten: None,
        gateway,
        place,
        headers: parts.headers,
        stream: Arc::default(),
        broken: None,
        chunk_records: MAX_CHUNK_RECORDS,
        reports,
    };
    let mut body = incoming.take();
    // hyper tells a caller with `Expect` to go on only if the body is asked for before the answer begins.
    let first = body.frame().now_or_never();
    let first = futures_util::stream::iter(
        first
            .flatten()
            .map(|frame| frame.map(|frame| frame.into_data().unwrap_or_default())),
    );
    tokio::spawn(
        session.run(Body::from_stream(futures_util::StreamExt::chain(
            first,
            body.into_data_stream(),
        ))),
    );
    let reports = futures_util::stream::poll_fn(move |context| {
        unread
            .poll_recv(context)
            .map(|next| next.map(|(bytes, _permit)| Ok::<_, Infallible>(bytes)))
    });
    Ok(problem::json(MEDIA_TYPE, Body::from_stream(reports)))
}

async fn admit(gateway: &Shared, place: &Place, headers: &HeaderMap) -> Result<(), RequestError> {
    let snapshot = gateway.snapshot();
    Access::of(&snapshot, headers).await?.check(&place.topic)?;
    if snapshot.loaded.entry_for(&place.topic).is_none() {
        reject!(
            UnknownTopic,
            "the topic {} is not configured",
            quote(&place.topic)
        );
    }
    if headers
        .get(header::CONTENT_ENCODING)
        .is_some_and(|encoding| encoding != "identity")
    {
        reject!(
            UnsupportedEncoding,
            "a stream cannot be compressed; `records:batch` can"
        );
    }
    Ok(())
}

impl Session {
    async fn run(mut self, body: Body) {
        let mut reading = Reading {
            body,
            cutter: Cutter::default(),
            has_ended: false,
        };
        if let Err(error) = self.read_all(&mut reading).await {
            tracing::info!(
                topic = self.place.topic,
                code = error.code.as_str(),
                detail = error.detail,
                "a stream was ended"
            );
            self.send(&[Report::not_written(&error)]).await.ok();
            // It reads on for a while, so that a caller that is still sending gets to see the last report.
            drop(Incoming::new(reading.body, &HeaderMap::new()));
        }
    }

    async fn read_all(&mut self, reading: &mut Reading) -> Result<(), RequestError> {
        let mut progress_at = Instant::now();
        loop {
            let loaded = self.gateway.snapshot().loaded.clone();
            let config = &loaded.config;
            let mut records = Vec::new();
            let cut = self.gather(reading, &config.limits, &mut records);
            let is_quiet = records.is_empty();

            self.write(&records, config.request_timeout.0).await?;
            cut?;
            if !is_quiet {
                drop(records);
                reading.cutter.shrink();
                self.unwritten = None;
                self.cover(reading.cutter.buffered())?;
            }
            if self.gateway.is_stopping() && !reading.has_ended {
                reject!(
                    DeliveryInterrupted,
                    "the gateway is stopping, so this record and all later ones were not read"
                );
            }
            if !is_quiet || reading.cutter.buffered() == 0 {
                progress_at = Instant::now();
            }
            let is_stalled = progress_at.elapsed() > config.body_timeout.0;
            if is_quiet && !self.wait_for_more(reading, is_stalled).await? {
                return Ok(());
            }
        }
    }

    /// Waits a moment for more of the body, and says whether the stream goes on.
    async fn wait_for_more(
        &mut self,
        reading: &mut Reading,
        is_stalled: bool,
    ) -> Result<bool, RequestError> {
        let buffered = reading.cutter.buffered();
        if reading.has_ended && buffered > 0 {
            reject!(Malformed, "the stream ends {buffered} bytes into a record");
        }
        if reading.has_ended || self.reports.is_closed() {
            return Ok(false);
        }
        if is_stalled {
            reject!(
                SlowBody,
                "a record did not arrive whole within body_timeout"
            );
        }
        if let Ok(frame) = timeout(LOOK_UP_EVERY, reading.body.frame()).await {
            self.take_frame(frame, reading)?;
        }
        Ok(true)
    }

    /// Collects one chunk from what has arrived, and waits for nothing. The records before an error still stand.
    fn gather(
        &mut self,
        reading: &mut Reading,
        limits: &Limits,
        records: &mut Vec<Bytes>,
    ) -> Result<(), RequestError> {
        let mut size = 0;
        while records.len() < self.chunk_records.min(limits.events) && size < MAX_CHUNK_BYTES {
            if let Some(record) = reading.cutter.next(limits)? {
                size += record.len();
                records.push(record);
            } else if !reading.has_ended
                && let Some(frame) = reading.body.frame().now_or_never()
            {
                self.take_frame(frame, reading)?;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// A body that breaks off counts as ended, since its whole records still stand.
    fn take_frame(
        &mut self,
        frame: Option<Result<Frame<Bytes>, axum::Error>>,
        reading: &mut Reading,
    ) -> Result<(), RequestError> {
        let Some(Ok(frame)) = frame else {
            reading.has_ended = true;
            return Ok(());
        };
        let data = frame.into_data().unwrap_or_default();
        self.permit
            .cover_body(self.stream.failed_keys.len() * FAILED_KEY_BYTES)?;
        if !data.trim_ascii().is_empty() || reading.cutter.buffered() > 0 {
            self.cover(reading.cutter.buffered() + data.len())?;
            reading.cutter.push(&data);
        }
        Ok(())
    }

    /// A topic that runs is charged itself, so that its streams cannot use up the share of all others.
    fn cover(&mut self, bytes: usize) -> Result<(), RequestError> {
        if let Some(permit) = &mut self.unwritten {
            return permit.cover_body(bytes);
        }
        if bytes > 0 {
            let snapshot = self.gateway.snapshot();
            let topic = snapshot
                .topics
                .get(&self.place.topic)
                .map(|served| served.topic());
            self.unwritten = Some(match topic.filter(|topic| !topic.is_paused()) {
                Some(topic) => topic.take_memory(bytes)?,
                None => self.gateway.streams.take(bytes)?,
            });
        }
        Ok(())
    }

    /// Reports on each record.
    async fn write(
        &mut self,
        mut records: &[Bytes],
        patience: Duration,
    ) -> Result<(), RequestError> {
        while !records.is_empty() {
            let chunk: Vec<_> = records
                .iter()
                .take(self.chunk_records)
                .map(|record| &record[..])
                .collect();
            let published = self.publish_when_there_is_room(&chunk, patience).await;
            // A caller's rate can be below what one chunk holds.
            let is_too_large = |error: &RequestError| {
                matches!(
                    error.code,
                    ErrorCode::TooManyEvents | ErrorCode::BodyTooLarge
                )
            };
            if chunk.len() > 1 && published.as_ref().is_err_and(is_too_large) {
                self.chunk_records = chunk.len() / 2;
                continue;
            }
            let reports = self.reports_on(&chunk, published);
            Arc::make_mut(&mut self.stream).earlier_messages += chunk.len() as u64;
            self.send(&reports).await?;
            records = &records[chunk.len()..];
        }
        Ok(())
    }

    /// Not reading on is how a stream is told to slow down.
    async fn publish_when_there_is_room(
        &self,
        chunk: &[&[u8]],
        patience: Duration,
    ) -> Result<Published, RequestError> {
        let started = Instant::now();
        loop {
            let published = self.publish(chunk).await;
            let lacks_room = |error: &RequestError| {
                matches!(error.code, ErrorCode::Overloaded | ErrorCode::RateLimited)
            };
            if !published.as_ref().is_err_and(lacks_room) || started.elapsed() >= patience {
                return published;
            }
            drop(published);
            tokio::time::sleep(PAUSE_WHEN_OVERLOADED).await;
        }
    }

    fn reports_on(
        &mut self,
        chunk: &[&[u8]],
        published: Result<Published, RequestError>,
    ) -> Vec<Report> {
        match published {
            Ok(published) => {
                self.note_failures(&published);
                report::all(&published, chunk, &self.place)
            }
            Err(error) => {
                self.break_off(
                    format!("an earlier record of the stream failed: {}", error.detail),
                    error.code,
                );
                chunk.iter().map(|_| Report::not_written(&error)).collect()
            }
        }
    }

    async fn publish(&self, records: &[&[u8]]) -> Result<Published, RequestError> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let options = Options {
            stream: Some(self.stream.clone()),
            ..Options::of(Form::RestProxyV3(Layout::Stream))
        };
        let request = write::Request {
            topic: &self.place.topic,
            headers: self.headers.clone(),
            options: Ok(options),
            access: None,
        };
        write::publish(&self.gateway, request, Bytes::from(records.concat())).await
    }

    fn break_off(&mut self, detail: String, cause: ErrorCode) {
        let code = if cause.retryable() {
            ErrorCode::EarlierEventFailed
        } else {
            ErrorCode::EarlierEventRefused
        };
        self.broken
            .get_or_insert_with(|| RequestError::new(code, detail));
    }

    fn note_failures(&mut self, published: &Published) {
        let failed_keys = &mut Arc::make_mut(&mut self.stream).failed_keys;
        for part in &published.parts {
            let events = &part.events;
            for (event, outcome) in events.list.iter().zip(part.outcomes.iter().flatten()) {
                if let Some(code) = outcome.failure() {
                    failed_keys
                        .entry(Stream::key_of(events, event))
                        .or_insert(code);
                }
            }
            for rejected in &events.rejected {
                if let Some(key) = rejected.key {
                    failed_keys.entry(key).or_insert(rejected.error.code);
                }
            }
        }
        if failed_keys.len() > MAX_FAILED_KEYS {
            self.break_off(
                format!("more than {MAX_FAILED_KEYS} keys of the stream have failed"),
                ErrorCode::Overloaded,
            );
        }
    }

    async fn send(&self, reports: &[Report]) -> Result<(), RequestError> {
        let mut text = Vec::new();
        for report in reports {
            serde_json::to_writer(&mut text, report).expect("a report is plain data");
            text.extend(b"\r\n");
        }
        let patience = self.gateway.snapshot().loaded.config.body_timeout.0;
        let handed_over = async {
            // These records have been decided, so their reports wait for memory and are never dropped for want of it.
            let mut permit = self.gateway.streams.take(text.len());
            while permit.is_err()
                && self.reports.capacity() < MAX_UNREAD_CHUNKS
                && !self.reports.is_closed()
            {
                tokio::time::sleep(PAUSE_WHEN_OVERLOADED).await;
                permit = self.gateway.streams.take(text.len());
            }
            self.reports.send((text.into(), permit.ok())).await.is_ok()
        };
        match timeout(patience, handed_over).await {
            Ok(true) => Ok(()),
            _ => reject!(SlowBody, "the caller does not read its reports"),
        }
    }
}
