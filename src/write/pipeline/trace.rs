//! W3C trace context.

use http::{HeaderMap, HeaderName};

static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
static TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

/// The request's trace headers. An invalid `traceparent` voids them, as the standard says.
pub fn context(headers: &HeaderMap) -> impl Iterator<Item = (&'static str, &[u8])> {
    let parent = headers
        .get(&TRACEPARENT)
        .map(|value| value.as_bytes())
        .filter(|value| is_traceparent(value));
    let state = headers
        .get_all(&TRACESTATE)
        .into_iter()
        .filter(move |_| parent.is_some());
    parent
        .map(|parent| ("traceparent", parent))
        .into_iter()
        .chain(state.map(|value| ("tracestate", value.as_bytes())))
}

pub fn is_trace_header(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(b"traceparent") || name.eq_ignore_ascii_case(b"tracestate")
}

fn is_traceparent(value: &[u8]) -> bool {
    let hex = |part: &[u8], len| {
        part.len() == len
            && part
                .iter()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let id = |part: &[u8], len| hex(part, len) && part.iter().any(|&byte| byte != b'0');
    match &value.split(|&byte| byte == b'-').collect::<Vec<_>>()[..] {
        [version, trace, parent, flags, later @ ..] => {
            let known_version = *version != b"ff" && (*version != b"00" || later.is_empty());
            hex(version, 2) && known_version && id(trace, 32) && id(parent, 16) && hex(flags, 2)
        }
        _ => false,
    }
}
