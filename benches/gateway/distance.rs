//! Puts the brokers some milliseconds away, by delaying every byte on the ports that they advertise for a proxy.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use crate::cluster::{BEHIND_PROXY, Cluster, PROXY};

const READ_BYTES: usize = 256 << 10;
const READS_UNDER_WAY: usize = 4096;

static ROUND_TRIP_MS: AtomicU64 = AtomicU64::new(0);

/// It applies to open connections too, so that a peer can stay connected from one load to the next.
pub fn set_round_trip(milliseconds: u64) {
    ROUND_TRIP_MS.store(milliseconds, Relaxed);
}

pub fn start_proxies(cluster: &Cluster) -> io::Result<()> {
    for (own, broker) in cluster
        .addresses(PROXY)
        .into_iter()
        .zip(cluster.addresses(BEHIND_PROXY))
    {
        let listener = TcpListener::bind(own)?;
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connect(client, &broker).ok();
            }
        });
    }
    Ok(())
}

fn connect(client: TcpStream, broker: &str) -> io::Result<()> {
    let broker = TcpStream::connect(broker)?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    relay(client.try_clone()?, broker.try_clone()?);
    relay(broker, client);
    Ok(())
}

/// Threads, since tokio's timers are too coarse for a delay of one millisecond.
fn relay(mut from: TcpStream, mut to: TcpStream) {
    let (line, arrivals) = mpsc::sync_channel::<(Instant, Vec<u8>)>(READS_UNDER_WAY);
    thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let due = Instant::now() + Duration::from_millis(ROUND_TRIP_MS.load(Relaxed)) / 2;
            if line.send((due, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in arrivals {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both).ok();
    });
}
