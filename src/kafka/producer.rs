//! An idempotent producer that takes waves and reports on each as a whole.
//!
//! Its linger is so long that nothing leaves before [`Producer::settle`] flushes, so a wave is one batch.
//! The broker takes or refuses a batch whole, and a lane has no second one behind it.

use std::{
    ffi::{c_char, c_int, c_void},
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use hashbrown::HashMap;
use parking_lot::Mutex;
use rdkafka::{
    ClientConfig,
    bindings::{self as rd, rd_kafka_resp_err_t as ErrorCode, rd_kafka_vtype_t as Kind},
    client::Client,
    error::RDKafkaErrorCode,
};

use super::{
    Connection,
    client::{self, Context},
};
use crate::{
    event::{Batch, Event},
    refusal::Code,
};

const PRODUCE_API: i16 = 0;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub batch: &'a Batch,
    pub event: &'a Event,
    /// Headers of the gateway's own, after the event's.
    pub added: &'a [(&'static str, Vec<u8>)],
}

/// What became of a wave.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    /// Each event's offset.
    Written(Vec<i64>),
    /// The broker refused the only copy that was ever sent.
    Refused(Code),
    /// Nothing left the gateway.
    Returned,
    /// Any of the events may be in the log. `denied` says that the topic took its right away.
    Unknown { denied: bool },
}

#[derive(Default)]
struct Flight {
    round: u64,
    size: usize,
    /// Reports that librdkafka still owes.
    awaited: usize,
    offsets: Vec<i64>,
    error: Option<(ErrorCode, rd::rd_kafka_msg_status_t)>,
}

#[derive(Default)]
struct Flights {
    open: HashMap<usize, Flight>,
    closed: Vec<(usize, Flight)>,
    round: u64,
    open_in_round: usize,
}

#[derive(Default)]
pub(super) struct State {
    flights: Mutex<Flights>,
    /// Produce requests that ended, well or badly.
    attempts: AtomicU64,
}

struct TopicHandle(NonNull<rd::rd_kafka_topic_t>);

// SAFETY: librdkafka's topic handles may be used from any thread.
unsafe impl Send for TopicHandle {}

impl Drop for TopicHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is owned, and its client is dropped after it.
        unsafe { rd::rd_kafka_topic_destroy(self.0.as_ptr()) }
    }
}

pub struct Producer {
    // Declared before the client, which must outlive them.
    topics: HashMap<String, TopicHandle>,
    pub(super) client: Arc<Client<Context<State>>>,
    /// Attempts that are explained by a reported wave, or that ended before the open waves began.
    explained_attempts: u64,
    failed: bool,
}

impl Producer {
    pub fn new(connection: &Connection) -> anyhow::Result<Self> {
        Self::with_settings(connection, &connection.producer_settings())
    }

    pub(super) fn with_settings(connection: &Connection, settings: &ClientConfig) -> anyhow::Result<Self> {
        let client = client::open(connection, settings, State::default(), |native| {
            // SAFETY: the configuration is live, and the callbacks take the client's context.
            unsafe {
                rd::rd_kafka_conf_set_dr_msg_cb(native.ptr(), Some(on_delivery));
                rd::rd_kafka_conf_interceptor_add_on_new(
                    native.ptr(),
                    c"keyway".as_ptr(),
                    Some(on_new),
                    ptr::null_mut(),
                );
            }
        })?;
        Ok(Self { topics: HashMap::new(), client: Arc::new(client), explained_attempts: 0, failed: false })
    }

    /// Hands over a wave, to leave at the next [`Self::settle`]. Its report will carry `id`.
    pub fn hand<'a>(
        &mut self,
        id: usize,
        topic: &str,
        partition: u32,
        records: impl ExactSizeIterator<Item = Record<'a>>,
    ) {
        let size = records.len();
        let handle = self.topic(topic);
        let taken = |record: &Record| handle.is_some_and(|topic| self.produce(id, topic, partition, *record));
        let awaited = records.take_while(taken).count();
        self.failed |= awaited < size;
        let flights = &mut *self.client.context().state.flights.lock();
        let flight = Flight { round: flights.round, size, awaited, offsets: Vec::with_capacity(size), error: None };
        if awaited == 0 {
            flights.closed.push((id, flight));
        } else {
            flights.open.insert(id, flight);
            flights.open_in_round += 1;
        }
    }

    /// Sends what was handed over, and waits until this round is reported or `timeout` passes.
    /// Waves of earlier rounds are reported when they end, but are not waited for.
    pub fn settle(&mut self, timeout: Duration) -> Vec<(usize, Report)> {
        if self.is_idle() {
            client::poll(&self.client);
        } else {
            // SAFETY: the client is live. rdkafka's own flush would wait out a fixed 100 ms.
            unsafe { rd::rd_kafka_flush(self.client.native_ptr(), timeout.as_millis() as c_int) };
        }
        let context = self.client.context();
        let flights = &mut *context.state.flights.lock();
        (flights.round, flights.open_in_round) = (flights.round + 1, 0);
        let answered = |flight: &Flight| flight.error.map_or(!flight.offsets.is_empty(), |(code, _)| code as i32 > 0);
        self.explained_attempts += flights.closed.iter().filter(|(_, flight)| answered(flight)).count() as u64;
        let attempts = context.state.attempts.load(SeqCst);
        let retried = attempts > self.explained_attempts;
        if flights.open.is_empty() {
            self.explained_attempts = attempts;
        }
        let report = |(id, flight): (usize, Flight)| {
            if let Some((code, _)) = flight.error {
                self.failed = true;
                context.health.note(format!("a batch failed: {}", client::describe(code)), false);
            }
            (id, flight.report(retried))
        };
        flights.closed.drain(..).map(report).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.client.context().state.flights.lock().open.is_empty()
    }

    /// After any failure the producer's sequence numbers cannot be trusted, and it must be replaced.
    pub fn has_failed(&self) -> bool {
        // SAFETY: the client is live, and no text is asked for.
        self.failed || unsafe { rd::rd_kafka_fatal_error(self.client.native_ptr(), ptr::null_mut(), 0) } as i32 != 0
    }

    /// Stops sending and retrying. Once is not enough: a request that fails later is queued again.
    pub fn purge(&self, in_flight_too: bool) {
        let flags = rd::RD_KAFKA_PURGE_F_QUEUE | rd::RD_KAFKA_PURGE_F_NON_BLOCKING;
        let flags = flags | if in_flight_too { rd::RD_KAFKA_PURGE_F_INFLIGHT } else { 0 };
        // SAFETY: the client is live.
        unsafe { rd::rd_kafka_purge(self.client.native_ptr(), flags) };
    }

    /// Closes the producer on a thread of its own, since that waits for frozen brokers.
    pub fn discard(self) {
        self.purge(true);
        std::thread::spawn(move || drop(self));
    }

    fn topic(&mut self, name: &str) -> Option<NonNull<rd::rd_kafka_topic_t>> {
        if !self.topics.contains_key(name) {
            // SAFETY: the client is live and the name is a C string; a null configuration means the client's.
            let handle = unsafe {
                rd::rd_kafka_topic_new(self.client.native_ptr(), client::c_string(name).as_ptr(), ptr::null_mut())
            };
            self.topics.insert(name.to_owned(), TopicHandle(NonNull::new(handle)?));
        }
        self.topics.get(name).map(|handle| handle.0)
    }

    fn produce(
        &self,
        id: usize,
        topic: NonNull<rd::rd_kafka_topic_t>,
        partition: u32,
        Record { batch, event, added }: Record,
    ) -> bool {
        type Value = rd::rd_kafka_vu_s__bindgen_ty_1;
        let raw = |bytes: Option<&[u8]>| {
            bytes.map_or((ptr::null_mut(), 0), |bytes| (bytes.as_ptr().cast_mut().cast::<c_void>(), bytes.len()))
        };
        let ((key, key_len), (value, value_len)) = (raw(batch.key(event)), raw(batch.value(event)));
        let (topic, partition, opaque) = (topic.as_ptr(), partition as i32, ptr::without_provenance_mut(id));
        if event.headers.len == 0 && added.is_empty() && event.timestamp == 0 {
            // SAFETY: the topic is live, and librdkafka copies the key and the value before it returns.
            return unsafe {
                rd::rd_kafka_produce(topic, partition, rd::RD_KAFKA_MSG_F_COPY, value, value_len, key, key_len, opaque)
            } == 0;
        }
        // SAFETY: as above, and headers are copied too. librdkafka owns the list once the call succeeds.
        unsafe {
            let headers = rd::rd_kafka_headers_new(event.headers.len as usize + added.len());
            for (name, value) in
                batch.headers(event).chain(added.iter().map(|(name, value)| (name.as_bytes(), Some(&value[..]))))
            {
                let (value, value_len) = raw(value);
                rd::rd_kafka_header_add(headers, name.as_ptr().cast(), name.len() as isize, value, value_len as isize);
            }
            let memory = |ptr, size| Value { mem: rd::rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 { ptr, size } };
            let parts = [
                (Kind::RD_KAFKA_VTYPE_RKT, Value { rkt: topic }),
                (Kind::RD_KAFKA_VTYPE_PARTITION, Value { i32_: partition }),
                (Kind::RD_KAFKA_VTYPE_MSGFLAGS, Value { i: rd::RD_KAFKA_MSG_F_COPY }),
                (Kind::RD_KAFKA_VTYPE_KEY, memory(key, key_len)),
                (Kind::RD_KAFKA_VTYPE_VALUE, memory(value, value_len)),
                (Kind::RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: event.timestamp }),
                (Kind::RD_KAFKA_VTYPE_OPAQUE, Value { ptr: opaque }),
                (Kind::RD_KAFKA_VTYPE_HEADERS, Value { headers }),
            ]
            .map(|(vtype, u)| rd::rd_kafka_vu_t { vtype, u });
            let taken =
                client::take_error(rd::rd_kafka_produceva(self.client.native_ptr(), parts.as_ptr(), parts.len()))
                    .is_ok();
            if !taken {
                rd::rd_kafka_headers_destroy(headers);
            }
            taken
        }
    }
}

impl Flight {
    /// librdkafka calls an attempt that ends in NOT_LEADER "not persisted" although its batch can be in
    /// the log (KAFKA-13574). So a refusal is believed only if no request of this producer was `retried`.
    fn report(self, retried: bool) -> Report {
        let Some((error, status)) = self.error else {
            return match self.offsets.len() {
                0 => Report::Returned,
                // A success without an offset was inferred by librdkafka, never confirmed by the broker.
                count if count == self.size && self.offsets.iter().all(|&offset| offset >= 0) => {
                    Report::Written(self.offsets)
                }
                _ => Report::Unknown { denied: false },
            };
        };
        let code = match error.into() {
            RDKafkaErrorCode::MessageSizeTooLarge | RDKafkaErrorCode::MessageBatchTooLarge => Code::EventTooLarge,
            RDKafkaErrorCode::InvalidTimestamp => Code::InvalidTimestamp,
            RDKafkaErrorCode::InvalidRecord
            | RDKafkaErrorCode::InvalidMessage
            | RDKafkaErrorCode::UnsupportedCompressionType => Code::BrokerRefused,
            RDKafkaErrorCode::TopicAuthorizationFailed => Code::TopicUnavailable,
            _ => return Report::Unknown { denied: false },
        };
        if retried || !self.offsets.is_empty() || status != rd::rd_kafka_msg_status_t::RD_KAFKA_MSG_STATUS_NOT_PERSISTED
        {
            return Report::Unknown { denied: code == Code::TopicUnavailable };
        }
        Report::Refused(code)
    }
}

unsafe extern "C" fn on_delivery(
    handle: *mut rd::rd_kafka_t,
    message: *const rd::rd_kafka_message_t,
    opaque: *mut c_void,
) {
    // SAFETY: librdkafka passes a live message, and the opaque pointer is the client's context.
    let (context, delivered) = unsafe { (&*opaque.cast::<Context<State>>(), &*message) };
    let (flights, id) = (&mut *context.state.flights.lock(), delivered._private.addr());
    let Some(flight) = flights.open.get_mut(&id) else { return };
    match delivered.err {
        ErrorCode::RD_KAFKA_RESP_ERR_NO_ERROR => flight.offsets.push(delivered.offset),
        // SAFETY: the message is live.
        code => match (flight.error, (code, unsafe { rd::rd_kafka_message_status(message) })) {
            // Parts of one wave that end differently were not one batch, and nothing is certain about them.
            (Some(first), this) if first != this => {
                flight.error = Some((ErrorCode::RD_KAFKA_RESP_ERR__INCONSISTENT, this.1))
            }
            (_, this) => flight.error = Some(this),
        },
    }
    flight.awaited -= 1;
    if flight.awaited > 0 {
        return;
    }
    flights.open_in_round -= usize::from(flight.round == flights.round);
    flights.closed.extend(flights.open.remove_entry(&id));
    if flights.open_in_round == 0 {
        // SAFETY: this runs inside the flush of the same handle, which it ends early.
        unsafe { rd::rd_kafka_yield(handle) };
    }
}

unsafe extern "C" fn on_new(
    handle: *mut rd::rd_kafka_t,
    _: *const rd::rd_kafka_conf_t,
    _: *mut c_void,
    _: *mut c_char,
    _: usize,
) -> ErrorCode {
    // SAFETY: interceptors are added from exactly this callback, when the handle already has its opaque pointer.
    unsafe {
        rd::rd_kafka_interceptor_add_on_response_received(
            handle,
            c"keyway".as_ptr(),
            Some(on_response),
            rd::rd_kafka_opaque(handle),
        )
    }
}

unsafe extern "C" fn on_response(
    _: *mut rd::rd_kafka_t,
    _socket: c_int,
    _broker_name: *const c_char,
    _broker: i32,
    api: i16,
    _version: i16,
    _correlation: i32,
    _size: usize,
    _round_trip: i64,
    error: ErrorCode,
    opaque: *mut c_void,
) -> ErrorCode {
    let is_purge =
        matches!(error, ErrorCode::RD_KAFKA_RESP_ERR__PURGE_QUEUE | ErrorCode::RD_KAFKA_RESP_ERR__PURGE_INFLIGHT);
    if api == PRODUCE_API && !is_purge {
        // SAFETY: the opaque pointer is the client's context, which outlives the broker threads.
        unsafe { &*opaque.cast::<Context<State>>() }.state.attempts.fetch_add(1, SeqCst);
    }
    ErrorCode::RD_KAFKA_RESP_ERR_NO_ERROR
}
