"""Spans as an OTLP receiver gets them, decoded by OpenTelemetry's own definitions."""

import os
import subprocess
from http.server import BaseHTTPRequestHandler

import requests
from conftest import BINARY, eventually, free_port, new_topic, read, serve
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_the_callers_trace_goes_on_into_the_records(gateway, monkeypatch):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with serve(Receiver) as url:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
        topic = new_topic(1)
        keyway = gateway({topic: {"partitions": 1, "delivery": "exactly_once"}}, shutdown_delay="0s")
        events = keyway.events(topic) + "?key=private-key"
        headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "shop=1", "Idempotency-Key": "a"}
        assert requests.post(events, json=[1, 2], headers=headers).ok
        # A retry in another trace is the same event, and a trace that its caller does not sample has no spans.
        unsampled = headers | {"traceparent": f"00-{'1' * 32}-{CALLER}-00"}
        assert requests.post(events, json=[1, 2], headers=unsampled).json()["results"][0]["duplicate"]
        assert requests.post(events, json=3).status_code == 422
        # Nothing is due yet, so the spans arrive only because a gateway that stops sends what it has.
        keyway.process.terminate()
        assert keyway.process.wait(30) == 0

    write, request, refused_write, refused = (s for r in received for scope in r.scope_spans for s in scope.spans)
    assert (request.name, request.kind) == ("POST /v1/topics/{topic}/events", Span.SPAN_KIND_SERVER)
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, CALLER)
    assert (write.name, write.kind, write.parent_span_id) == (f"send {topic}", Span.SPAN_KIND_PRODUCER, request.span_id)
    assert (refused.parent_span_id, refused.status.code, refused_write.status.code) == (b"", 0, 2)
    assert [a.value.string_value for a in received[0].resource.attributes if a.key == "service.name"] == ["keyway"]
    assert "private-key" not in str(received)
    contexts = [(dict(record.headers())["traceparent"], dict(record.headers())["tracestate"]) for record in read(topic)]
    assert contexts == [(f"00-{TRACE}-{write.span_id.hex()}-01".encode(), b"shop=1")] * 2


def test_a_receiver_that_is_down_is_logged_and_stops_no_write(gateway, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    topic = new_topic(1)
    keyway = gateway({topic: {"partitions": 1}})
    assert all(requests.post(keyway.events(topic) + "?key=k", json=number).ok for number in range(50))
    eventually(lambda: "ExportError" in (tmp_path / "0.log").read_text())
    grpc = os.environ | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    refused = subprocess.run([BINARY, "serve", "--config", keyway.file], env=grpc, capture_output=True, text=True)
    assert "it must be `http/protobuf`" in refused.stderr
