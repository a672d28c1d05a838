//! One connection to one broker. It carries one request at a time, as the broker would serve them anyway.

mod api;
mod certificate;
mod connector;
mod sasl;
mod tls;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt};
use kafka_protocol::{
    messages::{
        ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader,
        api_versions_response::ApiVersion,
    },
    protocol::{Decodable, Encodable, HeaderVersion, StrBytes},
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

pub use self::{
    api::Api,
    connector::{Backoff, Connector},
};
use super::{
    Address, KafkaError,
    error::{check, within},
};
use crate::system;

/// A longer response is another protocol, such as TLS on a port that was taken for plain.
const MAX_RESPONSE_BYTES: usize = 128 << 20;
/// The share of a SASL session after which the connection is replaced, before the broker would cut it.
const SESSION_SHARE: f32 = 0.85;
const ROUND_TRIP_SAMPLES: usize = 12;
/// Events wait for a new connection, so a broker that is clearly distant is not asked again at all.
const MEASURE_FOR: Duration = Duration::from_millis(20);

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Where one request differs from the connection's settings.
#[derive(Clone, Default)]
pub struct RequestOptions {
    pub timeout: Option<Duration>,
    pub client_id: Option<StrBytes>,
}

pub struct BrokerConnection {
    connector: Arc<Connector>,
    frames: FramedRead<Box<dyn Stream>, LengthDelimitedCodec>,
    versions: Vec<ApiVersion>,
    correlation_id: i32,
    /// `None` from the start of a request until its response is read. A request that fails or is cancelled
    /// therefore retires the connection, whose next bytes could be that request's response.
    idle_since: Option<Instant>,
    session_ends: Option<Instant>,
    fastest_response: Duration,
}

impl BrokerConnection {
    pub async fn open(connector: Arc<Connector>, broker: &Address) -> Result<Self, KafkaError> {
        within(
            connector.setup_timeout,
            Self::connect_and_log_in(connector, broker),
        )
        .await
    }

    async fn connect_and_log_in(
        connector: Arc<Connector>,
        broker: &Address,
    ) -> Result<Self, KafkaError> {
        let stream = connector.connect(broker).await?;
        let frames = LengthDelimitedCodec::builder()
            .max_frame_length(MAX_RESPONSE_BYTES)
            .new_read(stream);
        let mut connection = Self {
            connector,
            frames,
            versions: Vec::new(),
            correlation_id: 0,
            idle_since: None,
            session_ends: None,
            fastest_response: Duration::MAX,
        };
        let offered = connection
            .exchange(&ApiVersionsRequest::default(), 0, None)
            .await;
        let offered = offered.map_err(|error| connection.connector.explain_first_failure(error))?;
        check(offered.error_code)?;
        connection.versions = offered.api_keys;
        if let Some(login) = connection.connector.login.clone() {
            let began = system::now();
            if let Some(session) = login.run(&mut connection).await? {
                connection.session_ends = began.checked_add(session.mul_f32(SESSION_SHARE));
            }
        }
        Ok(connection)
    }

    pub fn connector(&self) -> &Arc<Connector> {
        &self.connector
    }

    /// About what the network takes: the fastest response, after some requests that cost the broker nothing.
    ///
    /// A connection's first responses alone would make a busy broker next door look milliseconds away.
    pub async fn measure_round_trip(&mut self) -> Result<Duration, KafkaError> {
        let started = system::now();
        for _ in 0..ROUND_TRIP_SAMPLES {
            if system::elapsed(started) + self.fastest_response > MEASURE_FOR {
                break;
            }
            self.send(&ApiVersionsRequest::default()).await?;
        }
        Ok(self.fastest_response)
    }

    /// A batch sent on a connection that the broker has closed would be left in doubt for nothing.
    pub fn is_usable(&mut self, current: &Connector, now: Instant) -> bool {
        let Some(idle_since) = self.idle_since else {
            return false;
        };
        self.connector.settings_hash == current.settings_hash
            && now.saturating_duration_since(idle_since) < self.connector.max_idle
            && self.session_ends.is_none_or(|end| now < end)
            // A broker says nothing unasked, so anything to read is the end of the stream.
            && self.frames.next().now_or_never().is_none()
    }

    pub async fn send<R: Api>(&mut self, request: &R) -> Result<R::Response, KafkaError> {
        self.send_with(request, &RequestOptions::default()).await
    }

    pub async fn send_with<R: Api>(
        &mut self,
        request: &R,
        options: &RequestOptions,
    ) -> Result<R::Response, KafkaError> {
        let version = self.version_of::<R>()?;
        let timeout = options.timeout.unwrap_or(self.connector.socket_timeout);
        within(
            timeout,
            self.exchange(request, version, options.client_id.clone()),
        )
        .await
    }

    pub fn offers(&self, key: ApiKey) -> bool {
        self.versions
            .iter()
            .any(|offer| offer.api_key == key as i16)
    }

    /// For a request whose shape changes with its version, so that the caller has to choose one.
    pub async fn send_version<R: Api>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Result<R::Response, KafkaError> {
        let is_offered = |offer: &ApiVersion| {
            offer.api_key == R::KEY as i16
                && (offer.min_version..=offer.max_version).contains(&version)
        };
        if !self.versions.iter().any(is_offered) {
            return Err(KafkaError::Unsupported(format!("{:?}", R::KEY)));
        }
        let timeout = self.connector.socket_timeout;
        within(timeout, self.exchange(request, version, None)).await
    }

    /// The highest version that both sides speak.
    pub fn version_of<R: Api>(&self) -> Result<i16, KafkaError> {
        if let Some(offer) = self
            .versions
            .iter()
            .find(|offer| offer.api_key == R::KEY as i16)
        {
            let version = offer.max_version.min(*R::VERSIONS.end());
            if version >= offer.min_version.max(*R::VERSIONS.start()) {
                return Ok(version);
            }
        }
        Err(KafkaError::Unsupported(format!("{:?}", R::KEY)))
    }

    async fn exchange<R: Api>(
        &mut self,
        request: &R,
        version: i16,
        client_id: Option<StrBytes>,
    ) -> Result<R::Response, KafkaError> {
        self.idle_since = None;
        self.correlation_id = self.correlation_id.checked_add(1).unwrap_or(0);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY as i16)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(
                client_id.unwrap_or_else(|| self.connector.client_id.clone()),
            ));
        let sent_at = system::now();
        self.frames
            .get_mut()
            .write_all(&encode(&header, request, version)?)
            .await?;

        let mut frame = self.read_frame().await?;
        self.fastest_response = self.fastest_response.min(system::elapsed(sent_at));
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version))
            .map_err(KafkaError::malformed)?;
        if header.correlation_id != self.correlation_id {
            return Err(KafkaError::malformed("the broker answered another request"));
        }
        let response = R::Response::decode(&mut frame, version).map_err(KafkaError::malformed)?;
        self.idle_since = Some(system::now());
        Ok(response)
    }

    async fn read_frame(&mut self) -> Result<Bytes, KafkaError> {
        match self.frames.next().await {
            Some(Ok(frame)) => Ok(frame.freeze()),
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => Err(
                KafkaError::Settings("the answer is not Kafka's; check security.protocol".into()),
            ),
            Some(Err(error)) => Err(error.into()),
            None => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the broker closed the connection",
            )
            .into()),
        }
    }
}

/// Encodes straight behind the length. The codec's own encoder would copy every batch once more.
fn encode<R: Api>(
    header: &RequestHeader,
    request: &R,
    version: i16,
) -> Result<BytesMut, KafkaError> {
    let header_version = R::header_version(version);
    let header_size = header
        .compute_size(header_version)
        .map_err(KafkaError::malformed)?;
    let size = header_size
        + request
            .compute_size(version)
            .map_err(KafkaError::malformed)?;
    let mut frame = BytesMut::with_capacity(4 + size);
    frame.put_u32(size as u32);
    header
        .encode(&mut frame, header_version)
        .map_err(KafkaError::malformed)?;
    request
        .encode(&mut frame, version)
        .map_err(KafkaError::malformed)?;
    Ok(frame)
}
