//! The broker that coordinates a group or a transactional id, followed as it moves.

use std::{sync::Arc, time::Duration};

use kafka_protocol::{ResponseError, messages::FindCoordinatorRequest, protocol::StrBytes};
use parking_lot::Mutex;

use super::{
    Address, Backoff, Client, KafkaError,
    connection::{Api, RequestOptions},
    error::check,
};
use crate::system;

/// How long a request is tried again after retriable errors.
const RETRY_FOR: Duration = Duration::from_secs(5);
/// A transaction's marker takes some milliseconds, during which its coordinator asks for patience.
const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(5),
    max: Duration::from_millis(250),
};

/// FindCoordinator's key types.
#[derive(Clone, Copy)]
pub enum CoordinatorType {
    Group = 0,
    Transaction = 1,
}

pub struct Coordinator {
    client: Arc<Client>,
    kind: CoordinatorType,
    key: StrBytes,
    /// With the settings that it was found by. Others may lead to another cluster.
    address: Mutex<Option<(Address, u64)>>,
}

impl Coordinator {
    pub fn new(client: Arc<Client>, kind: CoordinatorType, key: &str) -> Self {
        Self {
            client,
            kind,
            key: key.to_owned().into(),
            address: Mutex::default(),
        }
    }

    /// The group's name, or the transactional id.
    pub fn key(&self) -> StrBytes {
        self.key.clone()
    }

    /// Tries again after retriable errors. `error_code` finds the error in a response.
    pub async fn send<R: Api>(
        &self,
        request: &R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, KafkaError> {
        let give_up_at = system::now() + RETRY_FOR;
        let options = RequestOptions {
            timeout: Some(RETRY_FOR),
            client_id: None,
        };
        let mut failures = 0;
        loop {
            match self.send_once(request, &options, &error_code).await {
                Err(error) if error.is_retriable() && system::now() < give_up_at => failures += 1,
                result => return result,
            }
            tokio::time::sleep(BACKOFF.after(failures)).await;
        }
    }

    pub async fn send_once<R: Api>(
        &self,
        request: &R,
        options: &RequestOptions,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, KafkaError> {
        let address = self.find().await?;
        let error = match self.client.send_with(&address, request, options).await {
            Ok(response) => match check(error_code(&response)) {
                Ok(()) => return Ok(response),
                Err(error) => error.into(),
            },
            Err(error) => error,
        };
        let may_have_moved = matches!(
            error.response_error(),
            None | Some(ResponseError::NotCoordinator | ResponseError::CoordinatorNotAvailable)
        );
        if may_have_moved {
            *self.address.lock() = None;
            // The broker that named this coordinator may itself be cut off from the controller.
            self.client.prefer_another_broker();
        }
        Err(error)
    }

    pub async fn find(&self) -> Result<Address, KafkaError> {
        let settings_hash = self.client.connector().settings_hash;
        if let Some((address, found_by)) = &*self.address.lock()
            && *found_by == settings_hash
        {
            return Ok(address.clone());
        }
        let request = FindCoordinatorRequest::default()
            .with_key(self.key())
            .with_key_type(self.kind as i8);
        let response = self.client.send_to_any(&request).await?;
        check(response.error_code)?;
        let address = Address::new(&response.host, response.port);
        *self.address.lock() = Some((address.clone(), settings_hash));
        Ok(address)
    }
}

/// The code that says most among those of several partitions. When one fails, the rest say only that they were not tried.
pub fn first_error(codes: impl Iterator<Item = i16>) -> i16 {
    let not_tried = ResponseError::OperationNotAttempted.code();
    codes
        .filter(|&code| code != 0)
        .min_by_key(|&code| code == not_tried)
        .unwrap_or(0)
}
