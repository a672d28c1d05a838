//! What every route asks first: who is calling, and whether they may use the topic.

use std::sync::Arc;

use http::HeaderMap;

use crate::{
    model::{Claims, ErrorCode, RequestError, quote, reject},
    server::{
        auth::Caller,
        gateway::{LoadedConfig, Snapshot},
    },
};

/// A request's rights.
#[derive(Clone)]
pub struct Access {
    /// `None` without `auth`, where everyone may do everything.
    caller: Option<Arc<Caller>>,
    /// Those of a dead letter's sender, in whose name an admin sends it again.
    borrowed_claims: Option<Arc<Claims>>,
    /// Set where some topics belong to the callers that an entrance names them after.
    with_owned_topics: Option<Arc<LoadedConfig>>,
}

impl Access {
    pub fn unrestricted() -> Self {
        Self {
            caller: None,
            borrowed_claims: None,
            with_owned_topics: None,
        }
    }

    pub(super) fn for_caller(caller: Arc<Caller>, loaded: &Arc<LoadedConfig>) -> Self {
        Self {
            caller: Some(caller),
            borrowed_claims: None,
            with_owned_topics: (!loaded.entrances_by_caller.is_empty()).then(|| loaded.clone()),
        }
    }

    pub async fn of(snapshot: &Snapshot, headers: &HeaderMap) -> Result<Self, RequestError> {
        match &snapshot.loaded.auth {
            Some(auth) => Ok(Self::for_caller(
                auth.caller(headers).await?,
                &snapshot.loaded,
            )),
            None => Ok(Self::unrestricted()),
        }
    }

    /// An admin may look at every topic.
    pub async fn admin(snapshot: &Snapshot, headers: &HeaderMap) -> Result<Self, RequestError> {
        Self::of(snapshot, headers).await?.require_admin()?;
        Ok(Self::unrestricted())
    }

    fn require_admin(&self) -> Result<(), RequestError> {
        if let Some(caller) = self.caller.as_ref().filter(|caller| !caller.is_admin) {
            reject!(
                Forbidden,
                "the caller {} lacks the admin right",
                quote(&*caller.name)
            );
        }
        Ok(())
    }

    /// The admin still needs the right to each topic.
    pub fn in_the_name_of(self, claims: Claims) -> Result<Self, RequestError> {
        self.require_admin()?;
        Ok(Self {
            borrowed_claims: Some(Arc::new(claims)),
            ..self
        })
    }

    pub(super) fn claims(&self) -> Option<&Claims> {
        let caller = self.caller.as_ref()?;
        Some(self.borrowed_claims.as_deref().unwrap_or(&caller.claims))
    }

    /// A caller needs the right to an entrance's destinations, and could otherwise use it on another tenant's.
    fn check_owner(&self, topic: &str) -> Result<(), RequestError> {
        let (Some(loaded), Some(claims)) = (&self.with_owned_topics, self.claims()) else {
            return Ok(());
        };
        if loaded
            .entries
            .get(topic)
            .is_some_and(|entry| entry.settings.is_entrance())
        {
            return Ok(());
        }
        let templates = loaded
            .entrances_by_caller
            .iter()
            .filter_map(|entry| entry.pipeline.destination());
        // Of two that fit, such as `{caller:a}.x` and `{caller:a}.{/b}`, neither may open what the other closes.
        for template in templates.filter(|template| template.could_give(topic)) {
            template
                .check_caller(claims, Some(topic.as_bytes()))
                .map_err(|error| error.within("the topic"))?;
        }
        Ok(())
    }

    pub fn caller_name(&self) -> Option<Arc<str>> {
        self.caller.as_ref().map(|caller| caller.name.clone())
    }

    pub fn may_use(&self, topic: &str) -> bool {
        self.caller
            .as_ref()
            .is_none_or(|caller| caller.may_use(topic) && self.check_owner(topic).is_ok())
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
        self.check_owner(topic)
    }

    /// Counts a request against the caller's rate.
    pub(super) fn spend(&self, events: usize, bytes: usize) -> Result<(), RequestError> {
        match &self.caller {
            Some(caller) => caller.spend(events, bytes),
            None => Ok(()),
        }
    }
}
