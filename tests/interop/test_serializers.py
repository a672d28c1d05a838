"""Keyway and the ecosystem's own serializers get the same input, and must agree.

test_schemas.py has the random schemas and values.
"""

import base64
import json
import random
import sys
import uuid
from http.server import BaseHTTPRequestHandler

import pytest
import requests
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from conftest import JAVA, ROOT, jars, new_topic, read, run, serve
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from test_schemas import PROTO_SCALARS, SEEDS, avro_record, stored, text

LENIENT = {
    "type": "record",
    "name": "Value",
    "namespace": "db-server1.inventory",
    "doc": None,
    "fields": [
        {"name": "größe", "type": "string", "default": None},
        {"name": "until", "type": {"type": "int", "logicalType": "date"}},
        {"name": "what", "type": [{"type": "record", "name": name, "fields": []} for name in ["Opened", "Closed"]]},
    ],
}


def apicurio_routes(url):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, number, *rest = self.path.split("?")[0].split("/ids/")[1].strip("/").split("/")
            body = "[]" if rest else requests.get(f"{url}/schemas/ids/{number}").json()["schema"]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body.encode())))
            self.end_headers()
            self.wfile.write(body.encode())

    return Handler


@pytest.mark.parametrize("reader", ["java", "apicurio"])
def test_what_java_reads_and_writes_as_avro_json_is_stored_as_the_same_value(gateway, registry, reader):
    event = {"größe": "x", "until": "9999-12-31", "what": {"Closed": {}}}
    cases = [(Schema(json.dumps(LENIENT), "AVRO"), None, [event])] if reader == "java" else []
    for seed in SEEDS:
        schema, _, make = avro_record(random.Random(seed), "R", 0)
        cases.append((Schema(json.dumps(schema), "AVRO"), None, [make()[0] for _ in range(10)]))
    written = stored(gateway, registry, cases)
    lines = [
        f"{schema.schema_str}\t{base64.b64encode(value).decode()}\n"
        for (schema, _, _), (_, values) in zip(cases, written, strict=True)
        for value in values
    ]
    avro = jars("avro", "org.apache.avro:avro:1.12.1", "io.apicurio:apicurio-registry-serdes-avro-serde:2.6.13.Final")
    with serve(apicurio_routes(registry.url)) as url:
        command = [*JAVA, "-cp", avro, ROOT / "tests/interop/AvroJudge.java", *([url] if reader == "apicurio" else [])]
        texts = iter(run(*command, input="".join(lines), encoding="utf-8").split("\n"))

    topics = {context.topic: {"partitions": 1, "schema": {"value": {}}} for context, _ in written}
    running = gateway(topics, schema_registry={"url": registry.url}, fleet={"topic": f"f{uuid.uuid4().hex}"})
    deserializer = AvroDeserializer(registry, return_record_name=True)
    for context, values in written:
        records = ",".join(f'{{"key":"k","value":{next(texts)}}}' for _ in values)
        headers = {"Content-Type": "application/vnd.kafka.avro.v2+json"}
        body = f'{{"key_schema":"\\"string\\"","records":[{records}]}}'
        registry.register_schema(f"{context.topic}-key", Schema('"string"', "AVRO"))
        answer = requests.post(f"{running.url}/topics/{context.topic}", data=body.encode(), headers=headers)
        assert answer.ok, answer.text
        again = [record.value() for record in read(context.topic)][len(values) :]
        # Java writes a map's entries in an order of its own.
        for first, second in zip(values, again, strict=True):
            assert first == second or deserializer(first, context) == deserializer(second, context)


def test_plain_bytes_and_contexts_are_framed_as_confluent_does(gateway, registry):
    topic, context = new_topic(1), f":.c{uuid.uuid4().hex[:8]}:"
    key = AvroSerializer(registry, '"bytes"')(b"k1", SerializationContext(topic, MessageField.KEY))
    for prefix, names in [("", ["cents", "units"]), (context, ["units", "cents"])]:
        money = {"type": "record", "name": "Money", "fields": [{"name": name, "type": "int"} for name in names]}
        registry.register_schema(f"{prefix}{topic}-money", Schema(json.dumps(money), "AVRO"))
    pay = {"type": "record", "name": "Pay", "fields": [{"name": "sum", "type": "Money"}]}
    reference = SchemaReference("Money", f"{topic}-money", 1)
    registry.register_schema(f"{context}pay", Schema(json.dumps(pay), "AVRO", [reference]))
    settings = {"partitions": 1, "schema": {"key": {"version": 1}, "value": {"subject": f"{context}pay"}}}
    running = gateway({topic: settings}, schema_registry={"url": registry.url})
    assert requests.post(running.events(topic), params={"key": "azE="}, json={"sum": {"cents": 2, "units": 1}}).ok
    [record] = read(topic)
    assert (record.key(), record.value()[5:]) == (key, b"\x02\x04")


def test_a_protobuf_key_has_the_bytes_of_confluents_serializer(gateway, registry, tmp_path):
    kinds = ["int32", "sint64", "uint64", "double", "bool", "string", "bytes"]
    cases = {}
    for seed in SEEDS[:12]:
        rng, topic = random.Random(seed), new_topic(1)
        fields = [(rng.choice(["{}", "repeated {}", "map<string, {}>"]), rng.choice(kinds)) for _ in range(4)]
        lines = "".join(f"{shape.format(kind)} f{n} = {9 - n};" for n, (shape, kind) in enumerate(fields))
        (tmp_path / "key.proto").write_text(f'syntax = "proto3"; message Key {{ {lines} }}')
        run(sys.executable, "-m", "grpc_tools.protoc", "-I.", "--descriptor_set_out=set", "key.proto", cwd=tmp_path)
        pool = descriptor_pool.DescriptorPool()
        pool.Add(descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file[0])
        message_type = message_factory.GetMessageClass(pool.FindMessageTypeByName("Key"))
        key = {}
        for n, (shape, kind) in enumerate(fields):
            items = [PROTO_SCALARS[kind](rng) for _ in range(3)]
            names = [f"{letter}{text(rng)}" for letter in "cab"]
            by_shape = {"repeated {}": items, "map<string, {}>": dict(zip(names, items, strict=True))}
            key[f"f{n}"] = by_shape.get(shape, items[0])
        message = json_format.ParseDict(key, message_type())
        # The serializer registers the descriptor in base64, and leaves a map's order to chance.
        framed = ProtobufSerializer(message_type, registry)(message, SerializationContext(topic, MessageField.KEY))
        cases[topic] = key, framed[:6] + message.SerializeToString(deterministic=True)
    topics = {topic: {"partitions": 1, "schema": {"key": {"version": 1}}} for topic in cases}
    running = gateway(topics, schema_registry={"url": registry.url})
    for topic, (key, expected) in cases.items():
        answer = requests.post(f"{running.url}/v1/topics/{topic}/records", json={"records": [{"key": key, "value": 1}]})
        assert answer.ok, answer.text
        assert read(topic)[0].key() == expected
