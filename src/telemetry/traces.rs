//! OpenTelemetry spans for a request and for its write, sent over OTLP when the `OTEL_` variables ask for them.

use std::{env, sync::OnceLock};

use anyhow::{Context as _, bail};
use http::{HeaderMap, HeaderName, Method, StatusCode};
use opentelemetry::{
    Context, KeyValue,
    propagation::{Extractor, Injector, TextMapPropagator},
    trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};

use crate::model::ErrorCode;

/// Unset while traces are off, so that a request then pays for one look at it and nothing else.
static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub fn are_on() -> bool {
    TRACER.get().is_some()
}

/// Sends spans from a thread of its own. Spans that the receiver is too slow for are dropped, and no request waits.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// Must be called outside the runtime, since the exporter's HTTP client blocks.
    pub fn start_if_asked() -> anyhow::Result<Option<Self>> {
        if !is_asked_for()? {
            return Ok(None);
        }
        let exporter = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .build()
            .context("cannot send traces")?;
        let mut resource = Resource::builder()
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES")
                .is_some_and(|list| list.contains("service.name="));
        if !is_named {
            resource = resource.with_service_name("keyway");
        }
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build())
            .build();
        TRACER.get_or_init(|| provider.tracer("keyway"));
        Ok(Some(Self(provider)))
    }

    /// Sends the spans that are left, if that is quick.
    pub fn stop(self) {
        self.0
            .shutdown_with_timeout(std::time::Duration::from_secs(1))
            .ok();
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variable for traces alone wins over the one for all signals.
fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn is_asked_for() -> anyhow::Result<bool> {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(false);
    }
    let is_asked = match variable("OTEL_TRACES_EXPORTER").as_deref() {
        None => otlp_variable("ENDPOINT").is_some(),
        Some("otlp") => true,
        Some("none") => false,
        Some(other) => bail!("OTEL_TRACES_EXPORTER is `{other}`; it must be `otlp` or `none`"),
    };
    match otlp_variable("PROTOCOL") {
        Some(protocol) if is_asked && protocol != "http/protobuf" => {
            bail!(
                "the OTLP protocol is `{protocol}`; it must be `http/protobuf`, which collectors take on port 4318"
            )
        }
        _ => Ok(is_asked),
    }
}

/// No span holds a key, a value or an error's detail, any of which can be personal data.
pub struct Span(Context);

impl Span {
    pub fn start_request(method: &Method, route: &str, headers: &mut HeaderMap) -> Option<Self> {
        let tracer = TRACER.get()?;
        let attributes = [
            KeyValue::new("http.request.method", method.to_string()),
            KeyValue::new("http.route", route.to_owned()),
        ];
        let name = format!("{method} {route}").trim_end().to_owned();
        Some(Self::start(
            tracer,
            SpanKind::Server,
            name,
            attributes.into(),
            headers,
        ))
    }

    pub fn end_request(self, status: StatusCode, error: Option<ErrorCode>) {
        let attribute = KeyValue::new("http.response.status_code", i64::from(status.as_u16()));
        // By OpenTelemetry's conventions, a caller's mistake is no error of the server's span.
        self.end(attribute, error.filter(|_| status.is_server_error()));
    }

    pub fn start_write(topic: &str, headers: &mut HeaderMap) -> Option<Self> {
        let tracer = TRACER.get()?;
        let attributes = [
            KeyValue::new("messaging.system", "kafka"),
            KeyValue::new("messaging.operation.name", "send"),
            KeyValue::new("messaging.operation.type", "send"),
            KeyValue::new("messaging.destination.name", topic.to_owned()),
        ];
        Some(Self::start(
            tracer,
            SpanKind::Producer,
            format!("send {topic}"),
            attributes.into(),
            headers,
        ))
    }

    pub fn end_write(self, events: usize, error: Option<ErrorCode>) {
        self.end(
            KeyValue::new("messaging.batch.message_count", events as i64),
            error,
        );
    }

    /// Continues the trace that `headers` name, and puts the new span in them as the parent of whatever follows.
    fn start(
        tracer: &SdkTracer,
        kind: SpanKind,
        name: String,
        attributes: Vec<KeyValue>,
        headers: &mut HeaderMap,
    ) -> Self {
        let propagator = TraceContextPropagator::new();
        let mut headers = Headers(headers);
        let parent = propagator.extract_with_context(&Context::new(), &headers);
        if !parent.has_active_span() {
            // A new trace begins, and another one's state does not belong to it.
            headers.0.remove("tracestate");
        }
        let span = tracer
            .span_builder(name)
            .with_kind(kind)
            .with_attributes(attributes)
            .start_with_context(tracer, &parent);
        let context = parent.with_span(span);
        propagator.inject_context(&context, &mut headers);
        Self(context)
    }

    fn end(self, attribute: KeyValue, error: Option<ErrorCode>) {
        let span = self.0.span();
        span.set_attribute(attribute);
        if let Some(code) = error {
            span.set_attribute(KeyValue::new("error.type", code.as_str()));
            span.set_status(Status::error(code.meaning()));
        }
        span.end();
    }
}

struct Headers<'a>(&'a mut HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(HeaderName::as_str).collect()
    }
}

impl Injector for Headers<'_> {
    /// The caller's `tracestate` stays as it was sent, since the gateway adds nothing to it.
    fn set(&mut self, name: &str, value: String) {
        if let ("traceparent", Ok(value)) = (name, value.try_into()) {
            self.0.insert("traceparent", value);
        }
    }
}
