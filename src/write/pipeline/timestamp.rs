//! A record's timestamp: as the caller gave it, or from a field of the event.

use std::ops::Range;

use super::Pipeline;
use crate::{
    config::{self, TimeUnit},
    json::{self, Found},
    model::{RequestError, quote, reject},
    routing::Decimal,
};

/// From 1973 to 2103, in epoch milliseconds. A present time in a wrong unit is off by a factor of 1,000 or more.
const LIKELY_MS: Range<i64> = 100_000_000_000..4_200_000_000_000;
/// From April 1970 to the year 5138. Within it, a time is believed even if it is unlikely.
const BELIEVED_MS: Range<i64> = 10_000_000_000..100_000_000_000_000;

/// Epoch milliseconds, or 0 where there is none.
pub fn read(pipeline: &Pipeline, given: Option<i64>, fields: &Found) -> Result<i64, RequestError> {
    if let Some(millis) = given {
        return check_given(millis);
    }
    let Some((slot, unit)) = pipeline.timestamp else {
        return Ok(0);
    };
    let Some(raw) = fields.get(slot).filter(|raw| !json::is_null(raw)) else {
        return Ok(0);
    };
    let pointer = pipeline.body.pointers.text(slot);
    let text = json::scalar(raw).unwrap_or_default();
    let millis = match Decimal::parse(&text) {
        Some(number) => {
            if let Some(meant) = mistaken_unit(&number, unit) {
                let unit = config::word(unit);
                reject!(
                    InvalidTimestamp,
                    "{pointer} is {}, which is no likely time in the unit `{unit}`; give `timestamp` the setting `unit: {}`",
                    quote(raw),
                    config::word(meant)
                );
            }
            to_millis(&number, unit)
        }
        None => crate::text::rfc3339(&text).map(|time| time.as_millisecond()),
    };
    match millis {
        Some(millis @ 1..) => Ok(millis),
        _ => reject!(
            InvalidTimestamp,
            "{pointer} is {}, not a time after 1970 as a number or in RFC 3339 with an offset",
            quote(raw)
        ),
    }
}

fn check_given(millis: i64) -> Result<i64, RequestError> {
    if millis < 1 {
        reject!(
            InvalidTimestamp,
            "`timestamp` is {millis}; it must be epoch milliseconds above 0"
        );
    }
    if !BELIEVED_MS.contains(&millis)
        && let Some(number) = Decimal::parse(millis.to_string().as_bytes())
        && let Some(meant) = mistaken_unit(&number, TimeUnit::Ms)
    {
        reject!(
            InvalidTimestamp,
            "`timestamp` is {millis}, which looks like a time in the unit `{}`; it must be epoch milliseconds",
            config::word(meant)
        );
    }
    Ok(millis)
}

/// The unit that the sender must have meant. Seconds that are read as milliseconds date a record in January 1970,
/// and Kafka would acknowledge it and delete it at its next retention check.
fn mistaken_unit(number: &Decimal, unit: TimeUnit) -> Option<TimeUnit> {
    if to_millis(number, unit).is_some_and(|millis| BELIEVED_MS.contains(&millis)) {
        return None;
    }
    let is_likely = |other: &TimeUnit| {
        to_millis(number, *other).is_some_and(|millis| LIKELY_MS.contains(&millis))
    };
    [TimeUnit::S, TimeUnit::Ms, TimeUnit::Us, TimeUnit::Ns]
        .into_iter()
        .find(is_likely)
}

fn to_millis(number: &Decimal, unit: TimeUnit) -> Option<i64> {
    let decimal_shift = match unit {
        TimeUnit::S => 3,
        TimeUnit::Ms => 0,
        TimeUnit::Us => -3,
        TimeUnit::Ns => -6,
    };
    number.scaled(decimal_shift)?.try_into().ok()
}
