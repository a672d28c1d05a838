//! A librdkafka handle whose logs, errors and OAuth refreshes are looked after.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    sync::Arc,
};

use anyhow::anyhow;
use rdkafka::{
    ClientConfig, ClientContext,
    bindings::{self as rd, rd_kafka_resp_err_t as ErrorCode},
    client::{Client, OAuthToken},
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode},
    types::RDKafkaType,
};

use super::{ClientSettings, Health, oauth::TokenSource};

/// What a client's callbacks can reach. `state` belongs to the kind of client.
pub struct Context<S> {
    pub health: Arc<Health>,
    tokens: Option<Arc<TokenSource>>,
    pub state: S,
}

impl<S> Context<S> {
    pub fn new(connection: &ClientSettings, state: S) -> Self {
        Self {
            health: connection.health.clone(),
            tokens: connection.tokens.clone(),
            state,
        }
    }

    fn report(&self, code: RDKafkaErrorCode, reason: &str) {
        let cause = match code {
            RDKafkaErrorCode::PartitionEOF | RDKafkaErrorCode::AllBrokersDown => return,
            RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SaslAuthenticationFailed => {
                "authentication failed; check the user and password or token"
            }
            RDKafkaErrorCode::SSL if reason.contains("certificate verify failed") => {
                "the broker's certificate is not trusted; check ssl.ca.location"
            }
            RDKafkaErrorCode::SSL if reason.contains("alert") => {
                "the broker refused TLS; check the client certificate"
            }
            RDKafkaErrorCode::ClusterAuthorizationFailed => "a right on the cluster is missing",
            _ => return self.health.note(reason.to_owned(), false),
        };
        self.health.note(format!("{cause}: {reason}"), true);
    }
}

impl<S: Send + Sync> ClientContext for Context<S> {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, message, "librdkafka");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.report(
            error
                .rdkafka_error_code()
                .unwrap_or(RDKafkaErrorCode::Unknown),
            reason,
        );
    }

    fn generate_oauth_token(
        &self,
        _: Option<&str>,
    ) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        let source = self
            .tokens
            .as_ref()
            .ok_or("OAUTHBEARER needs `sasl.oauthbearer.method: oidc`")?;
        let token = source.token()?;
        Ok(OAuthToken {
            token: token.value,
            principal_name: source.client_id.clone(),
            lifetime_ms: token.expires_ms,
        })
    }
}

/// Opens a client that only asks questions.
pub fn open(connection: &ClientSettings) -> anyhow::Result<Client<Context<()>>> {
    let settings = connection.settings();
    let native = settings.create_native_config().map_err(without_values)?;
    let uses_tokens = connection.tokens.is_some();
    // SAFETY: the configuration is live, and the callbacks take the context that `Client::new` installs.
    unsafe {
        rd::rd_kafka_conf_set_log_cb(native.ptr(), Some(on_log));
        rd::rd_kafka_conf_set_error_cb(native.ptr(), Some(on_error));
        if uses_tokens {
            rd::rd_kafka_conf_set_oauthbearer_token_refresh_cb(native.ptr(), Some(on_token_wanted));
            rd::rd_kafka_conf_enable_sasl_queue(native.ptr(), 1);
        }
    }
    let context = Context::new(connection, ());
    let client = Client::new(&settings, native, RDKafkaType::RD_KAFKA_PRODUCER, context)
        .map_err(without_values)?;
    if uses_tokens {
        // SAFETY: the client is live. Tokens are then renewed on a thread of librdkafka's, traffic or not.
        unsafe {
            take_error(rd::rd_kafka_sasl_background_callbacks_enable(
                client.native_ptr(),
            ))
        }
        .map_err(|why| anyhow!(why))?;
    }
    Ok(client)
}

/// rdkafka's message for a bad setting repeats the value, which may be a secret.
pub fn without_values(error: KafkaError) -> anyhow::Error {
    match error {
        KafkaError::ClientConfig(_, _, name, _) => {
            anyhow!("librdkafka refuses the setting `{name}`")
        }
        other => anyhow!(other),
    }
}

/// Runs the callbacks that are waiting.
pub fn poll(client: &Client<Context<()>>) {
    // SAFETY: the client is live.
    unsafe { rd::rd_kafka_poll(client.native_ptr(), 0) };
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    if text.is_null() {
        String::new()
    } else {
        unsafe { CStr::from_ptr(text) }
            .to_string_lossy()
            .into_owned()
    }
}

/// # Safety
/// `error` is null, or an error object that the caller owns.
pub unsafe fn take_error(error: *mut rd::rd_kafka_error_t) -> Result<(), String> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: as the caller promises; the text is copied before the object goes.
    unsafe {
        let why = text(rd::rd_kafka_error_string(error));
        rd::rd_kafka_error_destroy(error);
        Err(why)
    }
}

/// Text with a NUL cannot name anything in Kafka, and becomes empty.
pub fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

pub fn describe(code: ErrorCode) -> String {
    // SAFETY: librdkafka returns a static C string for any code.
    unsafe { text(rd::rd_kafka_err2str(code)) }
}

/// Properties to suggest for a misspelt one: those with a default, and the usual ones without.
pub fn property_names() -> Vec<String> {
    let unset = [
        "sasl.username",
        "sasl.password",
        "sasl.mechanism",
        "ssl.ca.location",
        "ssl.certificate.location",
        "ssl.key.location",
    ];
    let mut names = Vec::from(unset.map(String::from));
    let Ok(native) = ClientConfig::new().create_native_config() else {
        return names;
    };
    let mut count = 0;
    // SAFETY: the dump is `count` C strings, names and values in turn, and is freed after they are copied.
    unsafe {
        let dump = rd::rd_kafka_conf_dump(native.ptr(), &mut count);
        names.extend(
            std::slice::from_raw_parts(dump, count)
                .iter()
                .step_by(2)
                .map(|&name| text(name)),
        );
        rd::rd_kafka_conf_dump_free(dump, count);
    }
    names
}

unsafe extern "C" fn on_log(
    _: *const rd::rd_kafka_t,
    _: c_int,
    facility: *const c_char,
    message: *const c_char,
) {
    // SAFETY: librdkafka passes C strings.
    let (facility, message) = unsafe { (text(facility), text(message)) };
    tracing::debug!(facility, message, "librdkafka");
}

unsafe extern "C" fn on_error(
    _: *mut rd::rd_kafka_t,
    code: c_int,
    reason: *const c_char,
    opaque: *mut c_void,
) {
    // SAFETY: the opaque pointer is the client's context, which outlives the handle.
    let (context, reason) = unsafe { (&*opaque.cast::<Context<()>>(), text(reason)) };
    context.report(
        ErrorCode::try_from(code).map_or(RDKafkaErrorCode::Unknown, Into::into),
        &reason,
    );
}

unsafe extern "C" fn on_token_wanted(
    handle: *mut rd::rd_kafka_t,
    _: *const c_char,
    opaque: *mut c_void,
) {
    // SAFETY: the opaque pointer is the client's context, which outlives the handle.
    let Some(source) = &unsafe { &*opaque.cast::<Context<()>>() }.tokens else {
        return;
    };
    let outcome = source.token().and_then(|token| {
        let (value, principal) = (c_string(&token.value), c_string(&source.client_id));
        let extensions: Vec<_> = source
            .extensions
            .iter()
            .map(|part| c_string(part))
            .collect();
        let mut parts: Vec<_> = extensions.iter().map(|part| part.as_ptr()).collect();
        let mut why = [0; 512];
        // SAFETY: every pointer is to a live local, and librdkafka copies what it keeps.
        let code = unsafe {
            let (value, principal, count) = (value.as_ptr(), principal.as_ptr(), parts.len());
            rd::rd_kafka_oauthbearer_set_token(
                handle,
                value,
                token.expires_ms,
                principal,
                parts.as_mut_ptr(),
                count,
                why.as_mut_ptr(),
                why.len(),
            )
        };
        (code == ErrorCode::RD_KAFKA_RESP_ERR_NO_ERROR)
            .then_some(())
            .ok_or_else(|| "the OAuth token or an extension is malformed".to_owned())
    });
    if let Err(why) = outcome {
        // SAFETY: the handle is live during its own callback.
        unsafe { rd::rd_kafka_oauthbearer_set_token_failure(handle, c_string(&why).as_ptr()) };
    }
}
