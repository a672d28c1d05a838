//! Background tasks that the gateway cannot do without.

use std::{
    panic::AssertUnwindSafe,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use crate::system;

/// Ends the process if `task` panics. The probes would otherwise stay green on a gateway that writes nothing.
pub async fn supervised<T>(name: &'static str, task: impl Future<Output = T>) -> T {
    match AssertUnwindSafe(task).catch_unwind().await {
        Ok(output) => output,
        Err(_) => {
            tracing::error!(task = name, "a task panicked, so the gateway exits");
            std::process::exit(1)
        }
    }
}

pub fn spawn_supervised(name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
    system::spawn(supervised(name, task));
}

/// Dropping this ends its task.
pub struct Scoped {
    _stop: oneshot::Sender<()>,
}

/// For work whose result is wanted only as long as someone keeps the handle.
pub fn spawn_scoped(name: &'static str, task: impl Future<Output = ()> + Send + 'static) -> Scoped {
    let (stop, stopped) = oneshot::channel();
    spawn_supervised(name, async {
        tokio::select! {
            biased;
            _ = stopped => {}
            () = task => {}
        }
    });
    Scoped { _stop: stop }
}

/// Runs `work` on a task of its own, and gives its result.
pub fn run_supervised<T: Send + 'static>(
    name: &'static str,
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    let (result, finished) = oneshot::channel();
    spawn_supervised(name, async {
        result.send(work.await).ok();
    });
    async {
        match finished.await {
            Ok(result) => result,
            // The runtime is shutting down, and will drop this future too.
            Err(_) => std::future::pending().await,
        }
    }
}

/// Runs `work` in the caller's task, and moves it to a task of its own if the caller stops waiting.
///
/// Spawning it at once would do the same, at the price of two more hand-overs for every request.
pub fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    RunToCompletion {
        unfinished: Some(Box::pin(work)),
    }
}

struct RunToCompletion<T: Send + 'static> {
    unfinished: Option<BoxFuture<'static, T>>,
}

impl<T: Send + 'static> Future for RunToCompletion<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        // Taken out while it runs, so that work that panics is not spawned again.
        let mut work = self
            .unfinished
            .take()
            .expect("a finished future is not polled again");
        let polled = work.poll_unpin(context);
        if polled.is_pending() {
            self.unfinished = Some(work);
        }
        polled
    }
}

impl<T: Send + 'static> Drop for RunToCompletion<T> {
    fn drop(&mut self) {
        if let Some(work) = self.unfinished.take() {
            system::spawn(work.map(drop));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    /// The test runs itself again in a process that may end.
    #[tokio::test]
    async fn a_panic_in_a_supervised_task_ends_the_process() {
        if std::env::var_os("KEYWAY_TEST_PANIC").is_some() {
            super::run_supervised("doomed", async { panic!("on purpose") }).await;
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child
            .arg("a_panic_in_a_supervised_task")
            .env("KEYWAY_TEST_PANIC", "1");
        assert_eq!(child.output().unwrap().status.code(), Some(1));
    }
}
