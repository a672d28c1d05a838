//! Rates in events and bytes, for each caller's name.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter, clock::Clock};

use crate::{
    config::{At, ConfigErrors, Rate},
    model::{ErrorCode, RequestError},
};

/// The limiter's clock counts nanoseconds, so that is its finest step.
const MAX_RATE: usize = 1_000_000_000;
/// Every so many requests, callers that have gone quiet are forgotten.
const SWEEP_EVERY: u32 = 4096;

#[derive(Debug)]
pub struct Limiter {
    /// For events and for bytes.
    meters: [Option<(DefaultKeyedRateLimiter<Arc<str>>, NonZeroU32)>; 2],
    requests: AtomicU32,
}

impl Limiter {
    pub fn build(rate: Option<Rate>, at: &At, errors: &mut ConfigErrors) -> Option<Arc<Self>> {
        let rate = rate?;
        let meters = [
            rate.events.map(|events| events.get() as usize),
            rate.bytes.map(|bytes| bytes.0),
        ]
        .map(|limit| {
            let limit = Some(limit?)
                .filter(|&limit| limit <= MAX_RATE)
                .and_then(|limit| NonZeroU32::new(limit as u32));
            let limit = errors.ok(
                &at.to("rate"),
                limit.ok_or(format!("a rate is between 1 and {MAX_RATE} a second")),
            )?;
            Some((RateLimiter::keyed(Quota::per_second(limit)), limit))
        });
        Some(Arc::new(Self {
            meters,
            requests: AtomicU32::new(0),
        }))
    }

    pub fn spend(&self, name: &Arc<str>, events: usize, bytes: usize) -> Result<(), RequestError> {
        let sweep = self
            .requests
            .fetch_add(1, Relaxed)
            .is_multiple_of(SWEEP_EVERY);
        let amounts = [
            (events, "events", ErrorCode::TooManyEvents),
            (bytes, "bytes", ErrorCode::BodyTooLarge),
        ];
        for (meter, (amount, unit, never)) in self.meters.iter().zip(amounts) {
            let (Some((meter, limit)), Some(amount)) = (meter, NonZeroU32::new(amount as u32))
            else {
                continue;
            };
            if sweep {
                meter.retain_recent();
            }
            let over = || format!("the caller's rate of {limit} {unit} a second");
            let checked = meter.check_key_n(name, amount);
            let checked = checked.map_err(|_| {
                RequestError::new(
                    never,
                    format!(
                        "{amount} {unit} can never fit {}; send smaller requests",
                        over()
                    ),
                )
            })?;
            checked.map_err(|later| RequestError {
                retry_after: Some(
                    later
                        .wait_time_from(meter.clock().now())
                        .as_secs_f64()
                        .ceil()
                        .max(1.0) as u64,
                ),
                ..RequestError::new(
                    ErrorCode::RateLimited,
                    format!("{amount} more {unit} would exceed {}", over()),
                )
            })?;
        }
        Ok(())
    }
}
