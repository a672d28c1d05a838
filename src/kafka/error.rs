//! What can go wrong with a request to Kafka.

use std::time::Duration;

use kafka_protocol::{ResponseError, error::ParseResponseErrorCode};

#[derive(Debug, thiserror::Error)]
pub enum KafkaError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("the broker answered {0}")]
    Broker(#[from] ResponseError),
    #[error("authentication failed: {0}")]
    Authentication(String),
    #[error("{0}")]
    Tls(String),
    #[error("the broker lacks a version of {0} that Keyway speaks")]
    Unsupported(String),
    /// The bytes are not what the protocol allows.
    #[error("{0}")]
    Malformed(String),
    /// No client can be made from `kafka.properties`.
    #[error("{0}")]
    Settings(String),
    #[error("{0}")]
    Topic(#[from] super::metadata::TopicError),
    #[error("the partition has no leader")]
    NoLeader,
    #[error("the broker's metadata is older than what another broker has said")]
    StaleMetadata,
}

impl KafkaError {
    pub fn malformed(error: impl std::fmt::Display) -> Self {
        Self::Malformed(error.to_string())
    }

    pub fn response_error(&self) -> Option<ResponseError> {
        match self {
            Self::Broker(error) => Some(*error),
            _ => None,
        }
    }

    /// Whether the same request may succeed a moment later.
    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Broker(error) => {
                error.is_retriable() || *error == ResponseError::ConcurrentTransactions
            }
            Self::Io(_) | Self::Timeout(_) | Self::NoLeader | Self::StaleMetadata => true,
            _ => false,
        }
    }

    /// Whether it says what an operator must change, unlike the timeouts that follow from it.
    pub fn names_a_cause(&self) -> bool {
        matches!(
            self,
            Self::Authentication(_)
                | Self::Tls(_)
                | Self::Settings(_)
                | Self::Broker(ResponseError::ClusterAuthorizationFailed)
        )
    }
}

pub fn check(error_code: i16) -> Result<(), ResponseError> {
    match error_code.err() {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

pub async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = Result<T, KafkaError>>,
) -> Result<T, KafkaError> {
    tokio::time::timeout(timeout, work)
        .await
        .unwrap_or(Err(KafkaError::Timeout(timeout)))
}
