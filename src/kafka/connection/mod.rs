//! One connection to one broker, which carries one request at a time.

mod certificate;
mod connector;
mod sasl;
mod tls;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut, BytesMut};
use futures_util::FutureExt;
use kafka_protocol::{
    ResponseError,
    error::ParseResponseErrorCode,
    messages::{api_versions_response::ApiVersion, *},
    protocol::{Decodable, Encodable, HeaderVersion},
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use self::connector::{Backoff, Connector};
use super::Address;

/// Anything longer is another protocol, such as TLS on a port that was taken for plain.
const MAX_ANSWER: usize = 16 << 20;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A request, with the versions of it that mean what the gateway expects.
pub trait Ask: Encodable + HeaderVersion {
    type Answer: Decodable + HeaderVersion;
    const KEY: ApiKey;
    const VERSIONS: (i16, i16);
}

macro_rules! asks {
    ($($key:ident $min:literal..=$max:literal: $request:ty => $answer:ty;)*) => {$(
        impl Ask for $request {
            type Answer = $answer;
            const KEY: ApiKey = ApiKey::$key;
            const VERSIONS: (i16, i16) = ($min, $max);
        }
    )*};
}

// Later versions of those for transactions belong to another protocol (KIP-890), and earlier ones of
// TxnOffsetCommit would fence nobody.
asks! {
    ApiVersions 0..=0: ApiVersionsRequest => ApiVersionsResponse;
    SaslHandshake 1..=1: SaslHandshakeRequest => SaslHandshakeResponse;
    SaslAuthenticate 0..=2: SaslAuthenticateRequest => SaslAuthenticateResponse;
    Metadata 4..=12: MetadataRequest => MetadataResponse;
    InitProducerId 0..=4: InitProducerIdRequest => InitProducerIdResponse;
    Produce 3..=10: ProduceRequest => ProduceResponse;
    FindCoordinator 1..=2: FindCoordinatorRequest => FindCoordinatorResponse;
    AddPartitionsToTxn 0..=3: AddPartitionsToTxnRequest => AddPartitionsToTxnResponse;
    AddOffsetsToTxn 0..=3: AddOffsetsToTxnRequest => AddOffsetsToTxnResponse;
    TxnOffsetCommit 3..=3: TxnOffsetCommitRequest => TxnOffsetCommitResponse;
    EndTxn 0..=3: EndTxnRequest => EndTxnResponse;
}

pub fn check(error_code: i16) -> Result<(), ResponseError> {
    error_code.err().map_or(Ok(()), Err)
}

pub struct BrokerConnection {
    pub connector: Arc<Connector>,
    stream: Box<dyn Stream>,
    versions: Vec<ApiVersion>,
    correlation: i32,
    /// Cleared while a request is under way, so that one that fails or is dropped spoils the link.
    idle_since: Option<Instant>,
    /// Shortly before the broker would end the SASL session.
    expires: Option<Instant>,
}

impl BrokerConnection {
    pub async fn open(connector: Arc<Connector>, broker: &Address) -> anyhow::Result<Self> {
        let timeout = connector.setup_timeout;
        let open = async {
            let stream = connector.dial(broker).await?;
            let mut link = Self {
                connector,
                stream,
                versions: Vec::new(),
                correlation: 0,
                idle_since: None,
                expires: None,
            };
            let offered = link.exchange(&ApiVersionsRequest::default(), 0).await?;
            check(offered.error_code)?;
            link.versions = offered.api_keys;
            if let Some(login) = link.connector.login.clone() {
                let began = Instant::now();
                let session = login
                    .run(&mut link)
                    .await
                    .context("authentication failed")?;
                link.expires = session.and_then(|session| began.checked_add(session.mul_f32(0.85)));
            }
            Ok(link)
        };
        within(timeout, open).await
    }

    /// The link that was kept, or a new one in its place.
    pub async fn revive<'a>(
        kept: &'a mut Option<Self>,
        connector: &Arc<Connector>,
        broker: &Address,
    ) -> anyhow::Result<&'a mut Self> {
        let link = match kept.take_if(|link| link.is_usable(Instant::now())) {
            Some(link) => link,
            None => Self::open(connector.clone(), broker).await?,
        };
        Ok(kept.insert(link))
    }

    /// A request on a link that the broker has closed would leave its events in doubt for nothing.
    pub fn is_usable(&mut self, now: Instant) -> bool {
        self.idle_since
            .is_some_and(|since| now.saturating_duration_since(since) < self.connector.max_idle)
            && self.expires.is_none_or(|expires| now < expires)
            && self.stream.read(&mut [0]).now_or_never().is_none()
    }

    pub async fn ask<R: Ask>(&mut self, request: &R) -> anyhow::Result<R::Answer> {
        let (min, max) = R::VERSIONS;
        let is_common = |offer: &&ApiVersion| {
            offer.api_key == R::KEY as i16 && offer.min_version <= max && offer.max_version >= min
        };
        let offer = self.versions.iter().find(is_common);
        let offer = offer
            .with_context(|| format!("the broker lacks versions {min} to {max} of {:?}", R::KEY))?;
        within(
            self.connector.socket_timeout,
            self.exchange(request, offer.max_version.min(max)),
        )
        .await
    }

    async fn exchange<R: Ask>(&mut self, request: &R, version: i16) -> anyhow::Result<R::Answer> {
        (self.idle_since, self.correlation) = (None, self.correlation.checked_add(1).unwrap_or(0));
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY as i16)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation)
            .with_client_id(Some(self.connector.client_id.clone()));
        let size =
            header.compute_size(R::header_version(version))? + request.compute_size(version)?;
        let mut frame = BytesMut::with_capacity(4 + size);
        frame.put_u32(size.try_into()?);
        header.encode(&mut frame, R::header_version(version))?;
        request.encode(&mut frame, version)?;
        self.stream.write_all(&frame).await?;
        drop(frame);

        let mut answer = self.read_frame().await?.freeze();
        let header = ResponseHeader::decode(&mut answer, R::Answer::header_version(version))?;
        ensure!(
            header.correlation_id == self.correlation,
            "the broker answered another request"
        );
        let answer = R::Answer::decode(&mut answer, version)?;
        self.idle_since = Some(Instant::now());
        Ok(answer)
    }

    async fn read_frame(&mut self) -> anyhow::Result<BytesMut> {
        let mut frame = BytesMut::with_capacity(1000);
        loop {
            ensure!(
                self.stream.read_buf(&mut frame).await? > 0,
                "the broker closed the connection"
            );
            let Some(size) = frame
                .first_chunk()
                .map(|size| u32::from_be_bytes(*size) as usize)
            else {
                continue;
            };
            ensure!(
                size <= MAX_ANSWER,
                "the answer is not Kafka's; check security.protocol"
            );
            if frame.len() >= 4 + size {
                frame.advance(4);
                return Ok(frame);
            }
            frame.reserve(4 + size - frame.len());
        }
    }
}

pub async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    tokio::time::timeout(timeout, work)
        .await
        .ok()
        .with_context(|| format!("no answer within {timeout:?}"))?
}
