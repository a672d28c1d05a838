"""Confluent's own deserializers read what Keyway stores, and its serializer agrees on where a key goes.

The registry is the one in `keyway dev`, unless SCHEMA_REGISTRY_URL names another.
"""

import base64
import datetime as dt
import json
import random
import struct
import sys
import uuid
from decimal import Decimal, getcontext

import pytest
import requests
from confluent_kafka import Producer
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from conftest import BROKERS, new_topic, read, run
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

SEEDS = range(40)
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
getcontext().prec = 100


def as_json(value):
    """A Decimal becomes a JSON number with all its digits."""
    text = json.dumps(value, default=lambda number: f"<<{number}>>", ensure_ascii=False)
    return text.replace('"<<', "").replace('>>"', "").encode()


def stored(gateway, registry, cases):
    """Sends each case's values under its schema, and gives the stored values of each."""
    prefix = f"s{uuid.uuid4().hex[:8]}"
    topics = {}
    for number, (schema, message, _) in enumerate(cases):
        name = f"{prefix}-{number}"
        registry.register_schema(f"{name}-value", schema)
        value = {"message": message} if message else {}
        topics[name] = {"partitions": 1, "create": {"replicas": 1}, "schema": {"value": value}}
    running = gateway(topics, schema_registry={"url": registry.url})
    for name, (schema, _, values) in zip(topics, cases, strict=True):
        body = b'{"records":[%s]}' % b",".join(b'{"key":"k","value":%s}' % as_json(value) for value in values)
        answer = requests.post(f"{running.url}/v1/topics/{name}/records", data=body)
        assert answer.ok, (answer.text, schema.schema_str)
    return [(SerializationContext(name, MessageField.VALUE), [r.value() for r in read(name)]) for name in topics]


def text(rng):
    return "".join(rng.choices('az09 "\\\n/é漢😀', k=rng.randrange(12)))


def integer(rng, bits):
    limit = 2 ** (bits - 1)
    return rng.choice([0, -1, limit - 1, -limit, rng.randrange(-limit, limit), rng.randrange(200)])


def avro_scalar(rng, name):
    """A schema, the kind of JSON that it takes, and a function that gives a value as sent and as read back."""

    def same(make):
        return lambda: (value := make(), value)

    def binary(size):
        return lambda: (base64.b64encode(raw := rng.randbytes(size or rng.randrange(9))).decode(), raw)

    def logical(base, kind, **more):
        return {"type": base, "logicalType": kind, **more}

    def moment(unit):
        time = EPOCH + rng.randrange(-(10**12), 4 * 10**12) * unit
        return rng.choice([time.isoformat(), (time - EPOCH) // unit]), time

    def day():
        date = EPOCH.date() + dt.timedelta(rng.randrange(-9999, 99999))
        return date.isoformat(), date

    def amount():
        return Decimal(rng.randrange(-(10**38) + 1, 10**38) // 10 ** rng.randrange(38)).scaleb(-6)

    return rng.choice(
        [
            ("boolean", "boolean", same(lambda: rng.random() < 0.5)),
            ("int", "number", same(lambda: integer(rng, 32))),
            ("long", "number", same(lambda: integer(rng, 64))),
            ("float", "number", same(lambda: struct.unpack("f", struct.pack("f", rng.uniform(-1e9, 1e9)))[0])),
            ("double", "number", same(lambda: rng.uniform(-1, 1) * 10 ** rng.randrange(-200, 200))),
            ("string", "string", same(lambda: text(rng))),
            ("bytes", "string", binary(0)),
            ({"type": "fixed", "name": name, "size": 3}, "string", binary(3)),
            ({"type": "enum", "name": name, "symbols": list("ABC")}, "string", same(lambda: rng.choice("ABC"))),
            (logical("bytes", "decimal", precision=38, scale=6), None, same(amount)),
            (logical("fixed", "decimal", name=name, size=16, precision=38, scale=6), None, same(amount)),
            (logical("int", "date"), None, day),
            (logical("long", "timestamp-millis"), None, lambda: moment(dt.timedelta(milliseconds=1))),
            (logical("long", "timestamp-micros"), None, lambda: moment(dt.timedelta(microseconds=1))),
            (logical("string", "uuid"), "string", lambda: (str(id := uuid.UUID(int=rng.getrandbits(128))), id)),
        ]
    )


def avro_type(rng, name, depth):
    shape = rng.choice(["scalar", "scalar", "array", "map", "union", "record"]) if depth < 3 else "scalar"
    if shape == "scalar":
        return avro_scalar(rng, name)
    if shape == "record":
        return avro_record(rng, name, depth)
    if shape == "union":
        # One branch for each kind of JSON, so that the value alone says which it is.
        branches = {}
        for index in range(3):
            schema, kind, make = avro_type(rng, f"{name}u{index}", depth + 1)
            if not isinstance(schema, list) and None not in branches and (kind or not branches):
                branches.setdefault(kind, (schema, make))
        options = [*branches.values(), ("null", lambda: (None, None))]
        rng.shuffle(options)
        return [schema for schema, _ in options], None, lambda: rng.choice(options)[1]()
    schema, _, make = avro_type(rng, f"{name}i", depth + 1)

    def collection():
        pairs = {text(rng): make() for _ in range(rng.choice([0, 1, 3, 70 if depth == 2 else 2]))}
        sides = [{key: pair[side] for key, pair in pairs.items()} for side in (0, 1)]
        return [list(side.values()) for side in sides] if shape == "array" else sides

    if shape == "array":
        return {"type": "array", "items": schema}, "array", collection
    return {"type": "map", "values": schema}, "object", collection


def avro_record(rng, name, depth):
    fields = {f"f{index}": avro_type(rng, f"{name}f{index}", depth + 1) for index in range(rng.randrange(1, 6))}
    listed = [{"name": field, "type": schema} for field, (schema, _, _) in fields.items()]
    listed.insert(rng.randrange(len(listed)), {"name": "filled", "type": "long", "default": 2**53 + 1})

    def make():
        pairs = [(field, maker()) for field, (_, _, maker) in fields.items()]
        rng.shuffle(pairs)
        return {field: pair[0] for field, pair in pairs}, {"filled": 2**53 + 1} | {f: pair[1] for f, pair in pairs}

    return {"type": "record", "name": name, "fields": listed}, "object", make


def test_avro(gateway, registry):
    subject = f"item{uuid.uuid4().hex[:8]}"
    item = {"type": "record", "name": "Item", "namespace": "shop", "fields": [{"name": "n", "type": "long"}]}
    registry.register_schema(subject, Schema(json.dumps(item), "AVRO"))
    fields = [{"name": "item", "type": "shop.Item"}, {"name": "next", "type": ["null", "Order"], "default": None}]
    order = {"type": "record", "name": "Order", "namespace": "shop", "fields": fields}
    referring = Schema(json.dumps(order), "AVRO", [SchemaReference("shop.Item", subject, 1)])
    cases = [(referring, None, [{"next": {"item": {"n": 2**63 - 1}}, "item": {"n": Decimal("9007199254740993.0")}}])]
    expected = [[{"item": {"n": 2**53 + 1}, "next": {"item": {"n": 2**63 - 1}, "next": None}}]]
    for seed in SEEDS:
        schema, _, make = avro_record(random.Random(seed), "R", 0)
        pairs = [make() for _ in range(20)]
        cases.append((Schema(json.dumps(schema), "AVRO"), None, [sent for sent, _ in pairs]))
        expected.append([read_back for _, read_back in pairs])
    for (context, values), wanted in zip(stored(gateway, registry, cases), expected, strict=True):
        deserializer = AvroDeserializer(registry)
        assert [deserializer(value, context) for value in values] == wanted


PROTO_SCALARS = {
    "int32": lambda rng: integer(rng, 32),
    "sint64": lambda rng: integer(rng, 64),
    "sfixed64": lambda rng: str(integer(rng, 64)),
    "uint64": lambda rng: rng.choice([2**64 - 1, rng.getrandbits(64)]),
    "double": lambda rng: rng.uniform(-1e30, 1e30),
    "bool": lambda rng: rng.random() < 0.5,
    "string": text,
    "bytes": lambda rng: base64.b64encode(rng.randbytes(5)).decode(),
    "Colour": lambda rng: rng.choice(["RED", "GREEN", 1]),
    "Inner": lambda rng: {"n": integer(rng, 64)},
    "shared.Money": lambda rng: {"cents": integer(rng, 64)},
    "google.protobuf.Timestamp": lambda rng: f"20{rng.randrange(10, 99)}-01-02T03:04:05.{rng.randrange(10**9):09}Z",
}


def proto_case(rng):
    kinds = rng.choices(list(PROTO_SCALARS), k=rng.randrange(1, 8))
    fields = [(rng.choice(["{}", "repeated {}", "optional {}", "map<string, {}>"]), kind) for kind in kinds]
    lines = "\n".join(f"{shape.format(kind)} field_{n} = {n + 1};" for n, (shape, kind) in enumerate(fields))
    nested = rng.random() < 0.5
    message = f"message Event {{\n{lines}\n}}\n"
    source = 'syntax = "proto3";\npackage p;\nimport "money.proto";\nimport "google/protobuf/timestamp.proto";\n'
    inner = "message Inner { int64 n = 1; }\n"
    source += f"{inner}message Outer {{ message First {{}}\n{message}}}\n" if nested else message + inner
    source += "enum Colour { RED = 0; GREEN = 1; }\n"

    def value():
        event = {}
        for n, (shape, kind) in enumerate(fields):
            items = [PROTO_SCALARS[kind](rng) for _ in range(3)]
            by_shape = {"repeated {}": items, "map<string, {}>": dict(zip("abc", items, strict=True))}
            event[rng.choice([f"field_{n}", f"field{n}"])] = by_shape.get(shape, items[0])
        return event

    return source, "p.Outer.Event" if nested else None, [value() for _ in range(20)]


def test_protobuf(gateway, registry, tmp_path):
    money = 'syntax = "proto3";\npackage shared;\nmessage Money { int64 cents = 1; }\n'
    subject = f"money{uuid.uuid4().hex[:8]}"
    registry.register_schema(subject, Schema(money, "PROTOBUF"))
    references = [SchemaReference("money.proto", subject, 1)]
    generated = [proto_case(random.Random(seed)) for seed in SEEDS]
    cases = [(Schema(source, "PROTOBUF", references), message, values) for source, message, values in generated]
    (tmp_path / "money.proto").write_text(money)
    for (context, values), (source, message, sent) in zip(stored(gateway, registry, cases), generated, strict=True):
        (tmp_path / "event.proto").write_text(source)
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "--descriptor_set_out=set"]
        run(*protoc, "event.proto", cwd=tmp_path)
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file:
            pool.Add(file)
        kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(message or "p.Event"))
        deserializer = ProtobufDeserializer(kind, {"use.deprecated.format": False})
        assert [deserializer(value, context) for value in values] == [json_format.ParseDict(v, kind()) for v in sent]
        assert values[0][5:].startswith(b"\x04\x02\x02" if message else b"\x00")


def json_type(rng, depth):
    shape = rng.choice(["integer", "string", "boolean", "array", "object"][: 5 if depth < 3 else 3])
    if shape == "array":
        items, make = json_type(rng, depth + 1)
        return {"type": "array", "items": items}, lambda: [make() for _ in range(rng.randrange(3))]
    if shape == "object":
        members = {name: json_type(rng, depth + 1) for name in "abc"}
        schema = {"type": "object", "properties": {name: member[0] for name, member in members.items()}}
        return schema | {"required": ["a"]}, lambda: {name: member[1]() for name, member in members.items()}
    makers = {"integer": lambda: integer(rng, 64), "string": lambda: text(rng), "boolean": lambda: rng.random() < 0.5}
    return {"type": shape}, makers[shape]


def test_json_schema(gateway, registry):
    cases = []
    for seed in SEEDS:
        schema, make = json_type(random.Random(seed), 0)
        cases.append((Schema(json.dumps(schema), "JSON"), None, [make() for _ in range(20)]))
    for (context, values), (schema, _, sent) in zip(stored(gateway, registry, cases), cases, strict=True):
        deserializer = JSONDeserializer(schema.schema_str, schema_registry_client=registry)
        assert [deserializer(value, context) for value in values] == sent


@pytest.mark.parametrize(
    ("schema", "key_of"),
    [
        ("string", lambda number: f"order-é{number}"),
        ("long", lambda number: number * 10**15 + 1),
        ({"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]}, lambda number: {"id": number}),
    ],
)
def test_an_avro_key_lands_where_confluents_serializer_and_murmur2_put_it(gateway, registry, schema, key_of):
    topic = new_topic(12)
    serializer = AvroSerializer(registry, json.dumps(schema))
    producer = Producer({"bootstrap.servers": BROKERS, "partitioner": "murmur2"})
    keys = [key_of(number) for number in range(200)]
    for key in keys:
        producer.produce(topic, b"theirs", serializer(key, SerializationContext(topic, MessageField.KEY)))
    assert producer.flush(30) == 0
    settings = {"partitions": 12, "key": "{/id}", "schema": {"key": {"version": 1}}}
    running = gateway({topic: settings}, schema_registry={"url": registry.url})
    events = [key if isinstance(key, dict) else {"id": key} for key in keys]
    assert requests.post(running.events(topic), json=events).ok
    places = {True: set(), False: set()}
    for record in read(topic):
        places[record.value() == b"theirs"].add((record.key(), record.partition()))
    assert places[True] == places[False] and len(places[True]) == 200
