//! The first step of a write: who is calling, whether there is memory for the body, and the body itself.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use super::{
    Access, Body, Options,
    budget::Permit,
    claim::{self, Claim},
    compression::Compression,
};
use crate::{
    formats::{self, Form},
    model::{RequestError, quote, reject},
    server::{
        auth::{self, Signature},
        gateway::{Gateway, LoadedConfig},
    },
};

static GITHUB_EVENT: HeaderName = HeaderName::from_static("x-github-event");

/// What the request's headers say of its caller.
pub enum Caller<'a> {
    Known(Access),
    /// A webhook's sender is known only once its signature has been checked against the body.
    Signing(Signature<'a>),
}

pub enum Admission {
    Events(AdmittedBody),
    /// A webhook sender is trying the URL, and wants this back.
    Challenge(String),
}

pub struct AdmittedBody {
    pub access: Access,
    /// Decompressed.
    pub content: Bytes,
    /// `None` if the topic does not run. It is started only for a caller that is known.
    pub claim: Option<Claim>,
    /// Holds the body's memory until then.
    pub while_starting: Option<Permit>,
    /// Set for a sender that never retries.
    pub keep_trying: Option<Duration>,
}

/// The right to a topic comes before its existence, so that a caller cannot tell which other topics there are.
pub async fn identify<'a>(
    loaded: &'a Arc<LoadedConfig>,
    name: &str,
    headers: &'a HeaderMap,
    known: Option<Access>,
) -> Result<Caller<'a>, RequestError> {
    let is_configured = loaded.config.entry_name(name).is_some();
    let auth = loaded.auth.as_ref().filter(|_| known.is_none());
    let mut access = known.unwrap_or_else(Access::unrestricted);
    if let Some(auth) = auth {
        match auth.signature(headers, name)? {
            Some(signature) if is_configured => return Ok(Caller::Signing(signature)),
            Some(_) => return Err(auth::signature_mismatch()),
            None => access = Access::for_caller(auth.caller(headers).await?, loaded),
        }
    }
    access.check(name)?;
    if !is_configured {
        reject!(UnknownTopic, "the topic {} is not configured", quote(name));
    }
    Ok(Caller::Known(access))
}

/// Takes memory for the body, and only then reads it.
pub async fn read_body(
    gateway: &Arc<Gateway>,
    loaded: &Arc<LoadedConfig>,
    name: &str,
    headers: &HeaderMap,
    options: &Options,
    caller: Caller<'_>,
    body: &mut impl Body,
) -> Result<Admission, RequestError> {
    let limit = loaded.config.limits.body.0;
    let compression = Compression::of(headers)?;
    let announced = body.announced(limit)?;
    let mut claim = match &caller {
        // A topic that is paused or full must not lose a delivery that could have waited.
        Caller::Signing(signature) if signature.may_keep_trying() => None,
        _ => claim::if_running(gateway, name, announced, options.passes_pause())?,
    };
    let mut while_starting = None;
    let permit = match &mut claim {
        Some(claim) => &mut claim.permit,
        None => while_starting.insert(gateway.starting.take(announced)?),
    };
    let sent = body
        .read(limit, loaded.config.body_timeout.0, permit)
        .await?;
    let is_webhook = matches!(caller, Caller::Signing(_)) || headers.contains_key(&GITHUB_EVENT);
    let mut keep_trying = None;
    let access = match caller {
        Caller::Known(access) => access,
        Caller::Signing(signature) => {
            let signer = signature.verify(&sent)?;
            if let (Form::Events, Some(challenge)) = (&options.form, signer.challenge(&sent)) {
                return Ok(Admission::Challenge(challenge));
            }
            let access = Access::for_caller(signer.caller.clone(), loaded);
            access.check(name)?;
            keep_trying = signer
                .keep_trying
                .filter(|_| !options.is_dry_run && options.stream.is_none());
            access
        }
    };
    let mut content = compression.undo(sent, limit, permit)?;
    if is_webhook && let Some(payload) = formats::form_payload(headers, &content) {
        content = payload.into();
    }
    Ok(Admission::Events(AdmittedBody {
        access,
        content,
        claim,
        while_starting,
        keep_trying,
    }))
}
