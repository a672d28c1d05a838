"""Generated clients and a fuzzer, against the API document."""

import json
import os
import sys

import pytest
from conftest import ROOT, new_topic, read, run

NDJSON_AS_TEXT = 'import schemathesis; schemathesis.serializer.alias("application/x-ndjson", "text/plain")'


@pytest.mark.parametrize("language", ["python", "go", "java", "typescript"])
def test_a_generated_client_retries_a_partly_failed_request(gateway, language):
    topic = new_topic(1)
    # A window with room for two ids fails half of the first request.
    topics = {topic: {"partitions": 1, "delivery": "exactly_once", "window": "1s", "window_memory": 64}}
    url = gateway(topics, auth={"tokens": [{"name": "a", "token": "secret", "topics": ["*"]}]}).url
    output = run(ROOT / "examples/clients/run", language, url, topic, env=os.environ | {"KEYWAY_TOKEN": "secret"})
    assert "window_full: 2 left" in output
    first, *others = (record.value() for record in read(topic))
    assert (json.loads(first), others) == ({"state": "paid"}, [b"shipped", b"\x00\xff", None])


def test_openapi_python_client_sends_events(gateway, tmp_path):
    topic = new_topic(1)
    url = gateway({topic: {"partitions": 1, "key": "{/id}"}}).url
    options = ["--meta", "none", "--output-path", "keyway_client"]
    run("openapi-python-client", "generate", "--path", ROOT / "openapi/openapi.json", *options, cwd=tmp_path)
    program = f"""
from keyway_client import Client
from keyway_client.api.events import send_events
for body in [{{"id": "a"}}, [{{"id": "b"}}]]:
    answer = send_events.sync("{topic}", client=Client("{url}"), body=body, idempotency_key="1")
    assert answer.results[0].status == "written", answer
"""
    run(sys.executable, "-c", program, cwd=tmp_path)
    assert [record.key() for record in read(topic)] == [b"a", b"b"]


def test_schemathesis_finds_nothing_outside_the_document(gateway, tmp_path):
    topic = new_topic()
    url = gateway({topic: {"partitions": 12, "keyless": "round_robin", "allow_partition": True}}).url
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    (tmp_path / "hooks.py").write_text(NDJSON_AS_TEXT)
    env = os.environ | {"SCHEMATHESIS_HOOKS": "hooks"}
    for parameters in ["", f'[parameters]\ntopic = "{topic}"']:
        (tmp_path / "schemathesis.toml").write_text(parameters)
        options = ["--checks", f"{checks},response_headers_conformance", "--max-examples", 100, "--seed", 1]
        print(run("schemathesis", "run", f"{url}/openapi.json", *options, cwd=tmp_path, env=env)[-500:])
    assert read(topic)
