//! What every route asks first: who is calling, and whether they may use the topic.

use std::sync::Arc;

use http::HeaderMap;

use crate::{
    model::{ErrorCode, RequestError, quote, reject},
    server::{auth::Caller, gateway::Snapshot},
};

/// A request's rights.
#[derive(Clone)]
pub struct Access {
    /// `None` without `auth`, where everyone may do everything.
    caller: Option<Arc<Caller>>,
}

impl Access {
    pub fn unrestricted() -> Self {
        Self { caller: None }
    }

    pub(super) fn for_caller(caller: Arc<Caller>) -> Self {
        Self {
            caller: Some(caller),
        }
    }

    pub async fn of(snapshot: &Snapshot, headers: &HeaderMap) -> Result<Self, RequestError> {
        match &snapshot.loaded.auth {
            Some(auth) => Ok(Self::for_caller(auth.caller(headers).await?)),
            None => Ok(Self::unrestricted()),
        }
    }

    /// An admin may look at every topic.
    pub async fn admin(snapshot: &Snapshot, headers: &HeaderMap) -> Result<Self, RequestError> {
        if let Some(caller) = Self::of(snapshot, headers).await?.caller
            && !caller.is_admin
        {
            reject!(
                Forbidden,
                "the caller {} lacks the admin right",
                quote(&*caller.name)
            );
        }
        Ok(Self::unrestricted())
    }

    pub fn caller_name(&self) -> Option<Arc<str>> {
        self.caller.as_ref().map(|caller| caller.name.clone())
    }

    pub fn may_use(&self, topic: &str) -> bool {
        self.caller
            .as_ref()
            .is_none_or(|caller| caller.may_use(topic))
    }

    /// The right comes before any lookup, so that a caller cannot tell which other topics exist.
    pub fn check(&self, topic: &str) -> Result<(), RequestError> {
        if let Some(caller) = self.caller.as_ref().filter(|caller| !caller.may_use(topic)) {
            let detail = format!(
                "the caller {} may not use the topic {}",
                quote(&*caller.name),
                quote(topic)
            );
            return Err(RequestError {
                caller: self.caller_name(),
                ..RequestError::new(ErrorCode::Forbidden, detail)
            });
        }
        Ok(())
    }

    /// Counts a request against the caller's rate.
    pub(super) fn spend(&self, events: usize, bytes: usize) -> Result<(), RequestError> {
        match &self.caller {
            Some(caller) => caller.spend(events, bytes),
            None => Ok(()),
        }
    }
}
