//! librdkafka's knowledge of its own properties, and helpers for calling it.

use std::{
    ffi::{CStr, CString, c_char},
    time::Duration,
};

use rdkafka::{ClientConfig, bindings as rd, config::NativeClientConfig};

use super::KafkaError;

/// The user's properties as librdkafka reads them, so that aliases, spellings and defaults are its own.
pub struct Properties(NativeClientConfig);

impl Properties {
    pub fn new(config: &ClientConfig) -> Result<Self, KafkaError> {
        Ok(Self(config.create_native_config().map_err(without_values)?))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).ok().filter(|value| !value.is_empty())
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.text(name).is_some_and(|given| given == value)
    }

    pub fn positive(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok().filter(|&number| number > 0)
    }

    pub fn millis(&self, name: &str) -> Duration {
        Duration::from_millis(self.positive(name).unwrap_or(0).into())
    }
}

/// rdkafka's message for a bad setting repeats the value, which may be a secret.
pub fn without_values(error: rdkafka::error::KafkaError) -> KafkaError {
    KafkaError::Settings(match error {
        rdkafka::error::KafkaError::ClientConfig(_, _, name, _) => {
            format!("librdkafka refuses the setting `{name}`")
        }
        other => other.to_string(),
    })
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
        for &name in std::slice::from_raw_parts(dump, count).iter().step_by(2) {
            names.push(text(name));
        }
        rd::rd_kafka_conf_dump_free(dump, count);
    }
    names
}

/// # Safety
/// `text` is a C string.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

/// Text with a NUL cannot name anything in Kafka, and becomes empty.
pub fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}
