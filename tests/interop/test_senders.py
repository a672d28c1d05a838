"""Real senders deliver each key in order."""

import json
import re

import pytest
import requests
from cloudevents.core.bindings import http, kafka
from cloudevents.core.v1.event import CloudEvent
from conftest import JAVA, ROOT, eventually, jars, new_topic, read, run
from kafka_bridge_client import KafkaBridgeProducer

LINES = [f"user=u{number % 9} n={number} é" for number in range(300)]


def assert_delivered_in_order(topic, quote=""):
    records = eventually(lambda: (records := read(topic)) and len(records) >= len(LINES) and records)
    homes, numbers = {}, {}
    for record in records:
        user, number = re.search(r"user=(\w+) n=(\d+)", record.value().decode()).groups()
        assert record.key().decode() == f"{quote}{user}{quote}"
        assert homes.setdefault(user, record.partition()) == record.partition()
        numbers.setdefault(user, []).append(int(number))
    assert numbers == {f"u{user}": list(range(user, len(LINES), 9)) for user in range(9)}
    return records


def log_topic(gateway, tmp_path, **settings):
    topic = new_topic()
    (tmp_path / "in.txt").write_text("\n".join(LINES) + "\n")
    return topic, gateway({topic: {"partitions": 12, "key_regex": r"user=(\w+)", **settings}}).events(topic)


def test_flume(gateway, spawn, tmp_path):
    topic, url = log_topic(gateway, tmp_path)
    (tmp_path / "agent").write_text(f"""
        a.sources=in\na.channels=queue\na.sinks=out
        a.sources.in.type=exec\na.sources.in.command=cat {tmp_path}/in.txt\na.sources.in.channels=queue
        a.channels.queue.type=memory\na.channels.queue.capacity=1000
        a.sinks.out.type=http\na.sinks.out.channel=queue\na.sinks.out.endpoint={url}
        a.sinks.out.rollback.2XX=false\na.sinks.out.backoff.2XX=false
    """)
    sink = "org.apache.flume.flume-ng-sinks:flume-http-sink:1.11.0"
    libraries = jars("flume", "org.apache.flume:flume-ng-node:1.11.0", sink)
    spawn(*JAVA, "-cp", libraries, "org.apache.flume.node.Application", "-n", "a", "-f", tmp_path / "agent")
    assert {record.value().decode() for record in assert_delivered_in_order(topic)} == set(LINES)


def test_syslog_ng_alone_and_in_batches(gateway, spawn, tmp_path):
    topics = [log_topic(gateway, tmp_path, split="lines", copy_headers=["X-Syslog-Host"]) for _ in range(2)]
    (tmp_path / "conf").write_text(f"""@version: 3.38
        log {{ source {{ file("{tmp_path}/in.txt" flags(no-parse)); }};
          destination {{ http(url("{topics[0][1]}")); }};
          destination {{ http(url("{topics[1][1]}") body("${{MESSAGE}}") batch-lines(50) batch-timeout(200)); }}; }};
    """)
    spawn("syslog-ng", "-F", "--no-caps", "-f", "./conf", "-R", "./persist", "-p", "./pid", "-c", "./ctl", cwd=tmp_path)
    alone, _ = (assert_delivered_in_order(topic) for topic, _ in topics)
    assert alone[0].headers()[0][0] == "X-Syslog-Host"


def test_cloudevents_in_both_modes_read_back_by_the_kafka_binding(gateway):
    topic = new_topic()
    url = gateway({topic: {"partitions": 12}}).events(topic)
    for number, line in enumerate(LINES):
        attributes = {"type": "t", "source": "/a b", "id": str(number), "partitionkey": f"u{number % 9}"}
        event = CloudEvent(attributes | {"datacontenttype": "application/json"}, {"line": line})
        message = (http.to_binary_event if number % 2 else http.to_structured_event)(event)
        requests.post(url, headers=message.headers, data=message.body).raise_for_status()
    for record in assert_delivered_in_order(topic):
        event = kafka.from_kafka_event(kafka.KafkaMessage(dict(record.headers()), record.key(), record.value()))
        assert (event.get_source(), event.get_data()) == ("/a b", {"line": LINES[int(event.get_id())]})


def test_kafka_bridge_client(gateway):
    topic = new_topic()
    producer = KafkaBridgeProducer(gateway({topic: {"partitions": 12, "key_encoding": "json"}}).url, timeout=5)
    for number, line in enumerate(LINES):
        producer.send(topic, record={"key": f"u{number % 9}", "value": line})
    assert {json.loads(record.value()) for record in assert_delivered_in_order(topic, '"')} == set(LINES)


@pytest.mark.parametrize("options", [[], ["--by-table"]], ids=["one-topic", "by-table"])
def test_change_capture_example(options):
    print(run(ROOT / "examples/cdc/run", *options))
