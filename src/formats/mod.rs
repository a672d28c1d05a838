//! From a request's body to its messages and their events. A format knows no key's bytes and no partition: it hands
//! each event that it finds to a [`Sink`].

mod cdc;
mod cloudevents;
mod media;
mod plain;
mod reader;
mod records;
pub mod rest_proxy;
pub mod rest_proxy_v3;
pub mod schemas;

use self::media::Media;
pub use self::{
    cdc::Changes,
    media::form_payload,
    reader::{BodyFormat, Destination, Draft, Reader, Sink},
    records::MEMBERS as RECORD_MEMBERS,
    schemas::RequestSchemas,
};
use crate::model::{RequestError, reject};

/// Which route a body came by.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Events,
    Records,
    RestProxy {
        encoding: rest_proxy::Encoding,
        partition: Option<u32>,
    },
    RestProxyV3(rest_proxy_v3::Layout),
}

/// Reads the whole body, in the format that the route and the request's headers name.
pub fn read(body: &[u8], form: Form, out: &mut Reader) -> Result<(), RequestError> {
    let media = Media::of(out.headers);
    let mode = matches!(form, Form::Events)
        .then(|| cloudevents::mode(&media, out.headers))
        .flatten();
    match (form, mode) {
        (_, Some(cloudevents::Mode::Binary)) => cloudevents::binary(body, &media, out),
        _ if body.is_empty() => reject!(EmptyBody, "the body is empty"),
        (_, Some(cloudevents::Mode::Structured)) => cloudevents::structured(body, &media, out),
        (Form::Events, None) => plain::decode(body, &media, out),
        (Form::RestProxyV3(layout), _) => rest_proxy_v3::decode(media.text(body)?, layout, out),
        (Form::Records, _) => records::decode(media.text(body)?, out),
        (
            Form::RestProxy {
                encoding,
                partition,
            },
            _,
        ) => rest_proxy::decode(media.text(body)?, encoding, partition, out),
    }
}

/// Reads a dead letter's value, which is one message even if it looks like a list. Those of the other routes come
/// wrapped as their route wants them.
pub fn read_dead_letter(body: &[u8], form: Form, out: &mut Reader) -> Result<(), RequestError> {
    let media = Media::of(out.headers);
    match form {
        Form::Events if cloudevents::mode(&media, out.headers).is_none() => {
            plain::one_event(body, &media, out)
        }
        _ => read(body, form, out),
    }
}
