//! Reloads on SIGHUP, and when the file or any file that it names changes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::signal::unix::Signal;

use crate::{
    config::Input,
    gateway::{Adjust, Gateway, Setup},
    metrics::UNLABELLED,
};

/// Polling sees a ConfigMap's symlink swap and works on every file system, which notifications do not.
const POLL: Duration = Duration::from_millis(500);

/// Its metrics exist as soon as this returns.
pub fn follow(
    gateway: Arc<Gateway>,
    path: PathBuf,
    adjust: Arc<Adjust>,
    mut hangup: Signal,
) -> impl Future<Output = ()> {
    let [succeeded, failed] =
        ["success", "failure"].map(|result| gateway.metrics.reloads.with_label_values(&[result]));
    let is_current = gateway.metrics.reload_ok.with_label_values(UNLABELLED);
    is_current.set(1.0);
    let mut inputs = gateway.current.load().setup.errors.inputs.clone();
    let (mut seen, mut is_waiting) = (inputs.clone(), false);
    async move {
        loop {
            let is_forced = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            // A change counts once it has stood for one poll, so that a file is not read half written.
            let has_settled =
                std::mem::replace(&mut seen, inputs.iter().map(Input::as_now).collect()) == seen;
            if !(is_forced || (has_settled && (is_waiting || seen != inputs))) {
                continue;
            }
            let (shared, path, adjust) = (gateway.clone(), path.clone(), adjust.clone());
            let attempt = tokio::task::spawn_blocking(move || match Setup::load(&path, &*adjust) {
                Ok(setup) => {
                    let read = setup.errors.clone();
                    shared.reload(setup).map_or_else(
                        |rejected| (rejected.errors, rejected.is_temporary),
                        |()| (read, false),
                    )
                }
                Err(errors) => (*errors, false),
            });
            let Ok((errors, is_temporary)) = attempt.await else {
                continue;
            };
            let error = (!errors.is_empty()).then(|| errors.to_string());
            match &error {
                None => {
                    succeeded.inc();
                    tracing::info!("reloaded the configuration");
                }
                Some(_) if is_temporary => {}
                Some(error) => {
                    failed.inc();
                    tracing::error!(
                        error,
                        "the configuration was not reloaded; the old one stays in force"
                    );
                }
            }
            is_current.set(error.is_none().into());
            *gateway.reload_error.lock() = error;
            (inputs, is_waiting) = (errors.inputs, is_temporary);
        }
    }
}
