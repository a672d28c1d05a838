//! Reloads on SIGHUP, and when the file or any file that it names changes.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::signal::unix::Signal;

use crate::{
    config::{ConfigErrors, Input},
    server::gateway::{Adjust, Gateway, LoadedConfig, ReloadError},
    tasks,
    telemetry::metrics::UNLABELLED,
};

/// Polling sees a ConfigMap's symlink swap and works on every file system, which notifications do not.
const POLL: Duration = Duration::from_millis(500);
/// A rotated password can reach the file before it reaches the brokers.
const RETRY_UNREACHABLE_AFTER: Duration = Duration::from_secs(10);

struct Reloader {
    gateway: Arc<Gateway>,
    path: PathBuf,
    adjust: Arc<Adjust>,
    /// The files as they were when they were last read.
    inputs: Vec<Input>,
    /// When to try the same files again.
    retry_at: Option<Instant>,
}

/// Its metrics exist as soon as this returns.
pub fn follow_file(gateway: Arc<Gateway>, path: PathBuf, adjust: Arc<Adjust>, hangup: Signal) {
    for result in ["success", "failure"] {
        gateway.metrics.reloads.with_label_values(&[result]);
    }
    gateway
        .metrics
        .reload_ok
        .with_label_values(UNLABELLED)
        .set(1.0);
    let inputs = gateway.snapshot().loaded.errors.inputs.clone();
    tasks::spawn_supervised(
        "reload",
        Reloader {
            gateway,
            path,
            adjust,
            inputs,
            retry_at: None,
        }
        .run(hangup),
    );
}

impl Reloader {
    async fn run(mut self, mut hangup: Signal) {
        let mut last_seen = self.inputs.clone();
        loop {
            let is_forced = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            let seen: Vec<_> = self.inputs.iter().map(Input::as_now).collect();
            // A change counts once it has stood for one poll, so that a file is not read while it is being written.
            let has_settled = seen == last_seen;
            let is_due = seen != self.inputs
                || self
                    .retry_at
                    .is_some_and(|retry_at| Instant::now() >= retry_at);
            last_seen = seen;
            if is_forced || (has_settled && is_due) {
                self.reload().await;
            }
        }
    }

    async fn reload(&mut self) {
        let path = self.path.clone();
        let adjust = self.adjust.clone();
        let Ok(loaded) =
            tokio::task::spawn_blocking(move || LoadedConfig::load(&path, &*adjust)).await
        else {
            return;
        };
        self.retry_at = None;
        let loaded = match loaded {
            Ok(loaded) => loaded,
            Err(errors) => return self.report_failure(&errors),
        };
        self.inputs = loaded.errors.inputs.clone();
        match self.gateway.reload(loaded).await.map_err(|error| *error) {
            Ok(()) => {
                self.set_error(None);
                self.gateway
                    .metrics
                    .reloads
                    .with_label_values(&["success"])
                    .inc();
                tracing::info!("reloaded the configuration");
            }
            Err(ReloadError::Invalid(errors)) => self.report_failure(&errors),
            Err(ReloadError::Unreachable(errors)) => {
                self.retry_at = Some(Instant::now() + RETRY_UNREACHABLE_AFTER);
                self.report_failure(&errors);
            }
            Err(ReloadError::Draining(errors)) => {
                self.retry_at = Some(Instant::now());
                let cause = errors.to_string();
                if self.gateway.reload_error().as_ref() != Some(&cause) {
                    tracing::warn!(
                        cause,
                        "the new configuration has to wait; the old one stays in force"
                    );
                }
                self.set_error(Some(cause));
            }
        }
    }

    fn report_failure(&mut self, errors: &ConfigErrors) {
        self.inputs = errors.inputs.clone();
        let error = errors.to_string();
        tracing::error!(
            error,
            "the configuration was not reloaded; the old one stays in force"
        );
        self.set_error(Some(error));
        self.gateway
            .metrics
            .reloads
            .with_label_values(&["failure"])
            .inc();
    }

    fn set_error(&self, error: Option<String>) {
        self.gateway
            .metrics
            .reload_ok
            .with_label_values(UNLABELLED)
            .set(error.is_none().into());
        self.gateway.set_reload_error(error);
    }
}
