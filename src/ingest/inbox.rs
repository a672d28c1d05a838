//! Where requests leave parcels for a worker, and how long the worker gathers them.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{Topic, lane::Parcel};

/// A crowd is waited for as long as its last round took, and never longer than this.
const MAX_GATHER: Duration = Duration::from_millis(5);

/// The callers that a round has just answered, who are likely to send again at once.
///
/// A batch costs a broker far more than an event does, so it pays to let them share the next round.
pub struct Crowd {
    parcels: usize,
    until: Instant,
}

impl Crowd {
    pub fn after_round(parcels: usize, round: Range<Instant>) -> Self {
        Self { parcels, until: round.end + (round.end - round.start).min(MAX_GATHER) }
    }
}

#[derive(Default)]
struct Tray {
    parcels: Vec<(Arc<Topic>, Parcel)>,
    /// With fewer parcels than this, waking the worker would be wasted.
    wanted: usize,
}

#[derive(Default)]
pub struct Inbox {
    tray: Mutex<Tray>,
    arrived: Condvar,
}

impl Inbox {
    /// Says whether the worker should be woken.
    pub fn put(&self, topic: Arc<Topic>, parcel: Parcel) -> bool {
        let mut tray = self.tray.lock();
        tray.parcels.push((topic, parcel));
        tray.parcels.len() >= tray.wanted
    }

    pub fn wake(&self) {
        self.arrived.notify_one();
    }

    /// Swaps the parcels into `empty`, having waited for the `crowd`, and then up to `patience` for anything at all.
    pub fn take(&self, empty: &mut Vec<(Arc<Topic>, Parcel)>, patience: Duration, crowd: Option<Crowd>) {
        let mut tray = self.tray.lock();
        if let Some(Crowd { parcels, until }) = crowd {
            tray.wanted = tray.parcels.len() + parcels;
            self.arrived.wait_while_until(&mut tray, |tray| tray.parcels.len() < tray.wanted, until);
            tray.wanted = 0;
        }
        if tray.parcels.is_empty() && !patience.is_zero() {
            self.arrived.wait_for(&mut tray, patience);
        }
        std::mem::swap(&mut tray.parcels, empty);
    }
}
