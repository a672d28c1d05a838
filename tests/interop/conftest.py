"""What the checks against other programs share. scripts/interop runs them."""

import os
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
import yaml
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from confluent_kafka.schema_registry import SchemaRegistryClient

ROOT = Path(__file__).parents[2]
BINARY = os.environ["KEYWAY_BINARY"]
KAFKA_DIR = Path(os.environ["KAFKA_DIR"])
BROKERS = (KAFKA_DIR / "brokers").read_text().strip()
JAVA = ["java", "-Dfile.encoding=UTF-8", "-XX:TieredStopAtLevel=1"]


def run(*command, **options):
    ran = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=1800, **options)
    assert ran.returncode == 0, ran.stdout[-4000:] + ran.stderr[-4000:]
    return ran.stdout


def jars(name, *coordinates):
    return run("bash", "-c", 'source scripts/lib.sh; jars "$@"', "-", name, *coordinates, cwd=ROOT).strip() + "/*"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serve(handler):
    """Gives the URL of an HTTP server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def eventually(holds):
    for _ in range(600):
        try:
            if result := holds():
                return result
        except requests.ConnectionError:
            pass
        time.sleep(0.2)
    pytest.fail("gave up waiting")


def new_topic(partitions=12, name=None):
    name, admin = name or f"t{uuid.uuid4().hex[:8]}", AdminClient({"bootstrap.servers": BROKERS})
    if name not in admin.list_topics(timeout=10).topics:
        admin.create_topics([NewTopic(name, partitions)])[name].result()
        time.sleep(1)
    return name


def read(topic):
    """Every committed record, each partition's in order."""
    consumer = Consumer({"bootstrap.servers": BROKERS, "group.id": "reader", "enable.partition.eof": True})
    unread, records = set(consumer.list_topics(topic).topics[topic].partitions), []
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
    while unread:
        record = consumer.poll(30)
        if record.error() and record.error().code() == KafkaError._PARTITION_EOF:
            unread.discard(record.partition())
        else:
            records.append(record)
    consumer.close()
    return records


@pytest.fixture
def spawn(tmp_path):
    started = []

    def start(*command, **options):
        with open(tmp_path / f"{len(started)}.log", "w") as log:
            started.append(subprocess.Popen([str(part) for part in command], stdout=log, stderr=log, **options))
        return started[-1]

    yield start
    for process in reversed(started):
        process.kill()
        process.wait()


class Gateway:
    def __init__(self, spawn, folder, topics, **settings):
        self.address, self.admin_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.url, self.admin = f"http://{self.address}", f"http://{self.admin_address}"
        self.spawn, self.file = spawn, folder / f"{uuid.uuid4().hex}.yaml"
        settings |= {"listen": self.address, "admin_listen": self.admin_address, "topics": topics}
        self.file.write_text(yaml.safe_dump(settings | {"kafka": {"brokers": [BROKERS]}}))
        self.start()

    def start(self):
        self.process = self.spawn(BINARY, "serve", "--config", self.file)
        eventually(lambda: requests.get(f"{self.admin}/readyz").ok)

    def events(self, topic):
        return f"{self.url}/v1/topics/{topic}/events"


@pytest.fixture
def gateway(spawn, tmp_path):
    return lambda topics, **settings: Gateway(spawn, tmp_path, topics, **settings)


@pytest.fixture
def registry(spawn):
    url = os.environ.get("SCHEMA_REGISTRY_URL")
    if not url:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        spawn(BINARY, "dev", "--port", 0, "--admin-port", 0, "--registry-port", port)
    eventually(lambda: requests.get(f"{url}/subjects").ok)
    client = SchemaRegistryClient({"url": url})
    client.url = url
    return client
