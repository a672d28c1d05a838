//! The clocks and the scheduler. With the sockets that `kafka` and `peers` open, they are all that the simulation
//! replaces, so everything above them runs there as it ships.

use std::time::{Duration, Instant};

/// For deadlines and leases. It is tokio's clock, which a test can pause.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub fn elapsed(since: Instant) -> Duration {
    now().saturating_duration_since(since)
}

/// For what is stored in records.
pub fn epoch_ms() -> i64 {
    #[cfg(test)]
    if let Some(host) = simulated::host() {
        return host.epoch_ms();
    }
    jiff::Timestamp::now().as_millisecond()
}

pub fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    #[cfg(test)]
    if let Some(host) = simulated::host() {
        return host.spawn(Box::pin(task));
    }
    tokio::spawn(task);
}

#[cfg(test)]
pub mod simulated {
    use std::{cell::RefCell, io, rc::Rc};

    use bytes::Bytes;
    use futures_util::future::BoxFuture;
    use tokio::io::DuplexStream;

    /// The machine of the replica whose task is being polled.
    pub trait Host {
        fn epoch_ms(&self) -> i64;

        fn spawn(&self, task: BoxFuture<'static, ()>);

        fn connect_to_broker(&self, port: u16) -> io::Result<DuplexStream>;

        fn send_to_peer(
            &self,
            request: http::Request<Bytes>,
        ) -> BoxFuture<'static, io::Result<http::Response<Bytes>>>;
    }

    thread_local! {
        static HOST: RefCell<Option<Rc<dyn Host>>> = const { RefCell::new(None) };
    }

    pub fn host() -> Option<Rc<dyn Host>> {
        HOST.with_borrow(Clone::clone)
    }

    /// Returns the host that it replaces.
    pub fn set_host(host: Option<Rc<dyn Host>>) -> Option<Rc<dyn Host>> {
        HOST.replace(host)
    }
}
