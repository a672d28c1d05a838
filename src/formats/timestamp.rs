//! A record's timestamp: as the caller gave it, or from a field of the event.

use super::Decoder;
use crate::{
    config::TimeUnit,
    json::{self, Found},
    model::{RequestError, quote, reject},
    routing::Decimal,
};

/// Epoch milliseconds, or 0 where there is none.
pub fn read(decoder: &Decoder, given: Option<i64>, fields: &Found) -> Result<i64, RequestError> {
    let field = decoder
        .timestamp
        .and_then(|(slot, unit)| Some((slot, unit, fields.get(slot)?)));
    match (given, field) {
        (Some(millis @ 1..), _) => Ok(millis),
        (Some(other), _) => reject!(
            InvalidTimestamp,
            "`timestamp` is {other}; it must be epoch milliseconds above 0"
        ),
        (None, Some((slot, unit, raw))) if !json::is_null(raw) => match epoch_millis(raw, unit) {
            Some(millis @ 1..) => Ok(millis),
            _ => reject!(
                InvalidTimestamp,
                "{} is {}, not a time after 1970 as a number or in RFC 3339 with an offset",
                decoder.pointers.text(slot),
                quote(raw)
            ),
        },
        _ => Ok(0),
    }
}

fn epoch_millis(raw: &[u8], unit: TimeUnit) -> Option<i64> {
    let text = json::scalar(raw)?;
    let shift = match unit {
        TimeUnit::S => 3,
        TimeUnit::Ms => 0,
        TimeUnit::Us => -3,
        TimeUnit::Ns => -6,
    };
    match Decimal::parse(&text) {
        Some(number) => number.scaled(shift)?.try_into().ok(),
        None => Some(crate::text::rfc3339(&text)?.as_millisecond()),
    }
}
