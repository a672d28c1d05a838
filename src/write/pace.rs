//! Counts a request's events by tenant, and keeps a flood back for the moment that the fleet needs to defer it.

use std::time::{Duration, Instant};

use crate::{
    model::{Events, Target},
    replicas::fleet::{Gate, RoutingLease},
    system,
};

/// Whatever gets in before the deferral stands in front of everyone else, so a short wait is worth it.
const LONGEST_WAIT: Duration = Duration::from_millis(1500);

/// If the request has events of a flood that is not deferred yet, says until when it should wait, and which they are.
pub fn count(gate: &Gate, lease: &RoutingLease, events: &Events) -> Option<(Instant, Vec<u32>)> {
    let served = lease.served();
    let parts = served.pipeline.tenant_parts.as_ref()?;
    let rate = f64::from(served.entry.settings.pace.as_ref()?.rate.get());
    let keying = &served.pipeline.router.keying;
    let second = system::epoch_ms() / 1000;
    let mut flooding = Vec::new();
    let mut is_watched = false;
    let mut meter = served.topic().meter();
    meter.begin(second);
    for (index, event) in (0..).zip(&events.list) {
        let Some(key) = events.key(event).filter(|_| event.target == Target::Own) else {
            continue;
        };
        let Some(counts) = meter.count(&parts.tenant(keying, key), 1) else {
            continue;
        };
        is_watched = true;
        if event.queue.is_none()
            && counts.0[&second] as f64 > rate
            && counts.excess(rate, second, 2) > 0.0
        {
            flooding.push(index);
        }
    }
    drop(meter);
    if is_watched {
        gate.note_tenants(!flooding.is_empty());
    }
    let since = gate
        .flooded_since()
        .filter(|_| !flooding.is_empty() && lease.may_defer())?;
    Some((since + LONGEST_WAIT, flooding))
}
