//! The broker that coordinates a transactional id or a group, followed as it moves.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use kafka_protocol::{ResponseError, messages::FindCoordinatorRequest, protocol::StrBytes};

use crate::kafka::{
    Address,
    connection::{Ask, Backoff, BrokerConnection, Connector, check, within},
};

/// The longest that one step of a transaction may take.
pub const STEP: Duration = Duration::from_secs(5);
/// Any broker can say where a coordinator is, so a frozen one is not waited for.
const FIND_TIMEOUT: Duration = Duration::from_secs(2);
/// A transaction that follows another at once is often asked to try again.
const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(1),
    max: Duration::from_millis(100),
};

#[derive(Clone, Copy)]
pub enum Role {
    Group = 0,
    Transactions = 1,
}

pub struct Coordinator {
    /// The group's name, or the transactional id.
    pub key: StrBytes,
    /// Whether a request went unanswered, so that a copy of it could still arrive.
    pub has_strays: bool,
    role: Role,
    connector: Arc<Connector>,
    /// Who may be asked for the way.
    brokers: Vec<Address>,
    link: Option<BrokerConnection>,
}

impl Coordinator {
    pub fn new<'a>(
        connector: Arc<Connector>,
        role: Role,
        key: &str,
        brokers: impl Iterator<Item = &'a Address>,
    ) -> Self {
        let mut brokers: Vec<_> = brokers.cloned().collect();
        fastrand::shuffle(&mut brokers);
        Self {
            key: key.to_owned().into(),
            has_strays: false,
            role,
            connector,
            brokers,
            link: None,
        }
    }

    /// Asks again after every passing error, for one step's time. `errors` gives an answer's error codes.
    pub async fn ask<R: Ask>(
        &mut self,
        request: &R,
        errors: impl Fn(&R::Answer) -> Vec<i16>,
    ) -> anyhow::Result<R::Answer> {
        let (deadline, mut failures) = (Instant::now() + STEP, 0);
        loop {
            let attempt = async {
                let answer = self
                    .link()
                    .await?
                    .ask(request)
                    .await
                    .inspect_err(|_| self.has_strays = true)?;
                // When one partition fails, the others say only that they were not tried.
                let skipped = ResponseError::OperationNotAttempted.code();
                errors(&answer)
                    .into_iter()
                    .filter(|code| *code != 0)
                    .min_by_key(|code| *code == skipped)
                    .map_or(Ok(()), check)?;
                Ok(answer)
            };
            let error =
                match within(deadline.saturating_duration_since(Instant::now()), attempt).await {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                };
            match error.downcast_ref() {
                Some(ResponseError::ConcurrentTransactions) => {}
                Some(lasting) if !lasting.is_retriable() => return Err(error),
                _ => self.link = None,
            }
            failures += 1;
            let again = Instant::now() + BACKOFF.after(failures);
            if again >= deadline {
                return Err(error);
            }
            tokio::time::sleep_until(again.into()).await;
        }
    }

    async fn link(&mut self) -> anyhow::Result<&mut BrokerConnection> {
        if let Some(link) = self.link.take_if(|link| link.is_usable(Instant::now())) {
            return Ok(self.link.insert(link));
        }
        let guide = self
            .brokers
            .pop()
            .context("no broker of the topic is known")?;
        self.brokers.insert(0, guide.clone());
        let request = FindCoordinatorRequest::default()
            .with_key(self.key.clone())
            .with_key_type(self.role as i8);
        let find = async {
            BrokerConnection::open(self.connector.clone(), &guide)
                .await?
                .ask(&request)
                .await
        };
        let found = within(FIND_TIMEOUT, find).await?;
        check(found.error_code)?;
        let broker = Address {
            host: found.host.as_str().into(),
            port: found.port.try_into()?,
        };
        Ok(self
            .link
            .insert(BrokerConnection::open(self.connector.clone(), &broker).await?))
    }
}
