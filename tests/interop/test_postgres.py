"""PostgreSQL's changes, sent by Debezium, rebuild their tables from Kafka."""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

import pytest
from conftest import JAVA, ROOT, eventually, free_port, jars, new_topic, read, run

TABLES = """
    CREATE TABLE orders (id int PRIMARY KEY, order_id int NOT NULL, n int NOT NULL);
    CREATE TABLE lines (LIKE orders INCLUDING ALL);
    ALTER TABLE lines REPLICA IDENTITY FULL;
    CREATE TABLE accounts (id numeric PRIMARY KEY, order_id int NOT NULL, n int NOT NULL);
    CREATE TABLE pay (LIKE orders INCLUDING ALL) PARTITION BY HASH (id);
    CREATE TABLE pay_0 PARTITION OF pay FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE pay_1 PARTITION OF pay FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE TABLE thin (LIKE orders INCLUDING ALL);
    INSERT INTO thin VALUES (7, 42, 0);
"""
KEYS = {
    "postgres.public.orders": {"columns": ["id"]},
    "postgres.public.lines": {"key": "{/order_id}", "identity_covers_key": True},
    "postgres.public.accounts": {"columns": ["id"]},
    "postgres.public.pay_*": {"columns": ["id"]},
    "postgres.public.thin": {"key": "{/order_id}"},
}
CHANGED = ["orders", "lines", "accounts", "pay"]


@pytest.fixture
def postgres():
    """The port of a fresh server. PostgreSQL refuses to run as root."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    user = "postgres" if os.geteuid() == 0 else None
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        run(programs / "initdb", "-U", "postgres", "-A", "trust", "data", cwd=folder, user=user)
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c wal_level=logical -c fsync=off"
        control = [programs / "pg_ctl", "-D", "data", "-l", "log"]
        run(*control, "-o", options, "start", cwd=folder, user=user)
        yield port
        subprocess.run([*control, "-m", "immediate", "stop"], cwd=folder, user=user, check=True)


def sql(port, statements):
    return run(
        "psql", "-h", "127.0.0.1", "-p", port, "-U", "postgres", "-qAt", "-v", "ON_ERROR_STOP=1", input=statements
    )


def changes():
    dice = random.Random(1)
    for n in range(1, 2001):
        table, row, other = dice.choice(CHANGED), dice.randrange(1, 40), dice.randrange(1, 40)
        yield dice.choice(
            [
                f"INSERT INTO {table} VALUES ({row}, {other}, {n}) ON CONFLICT DO NOTHING;",
                f"INSERT INTO {table} VALUES ({row}, {other}, {n}) ON CONFLICT (id) DO UPDATE SET n = {n};",
                f"UPDATE {table} SET order_id = {other}, n = {n} WHERE id = {row};",
                f"UPDATE {table} SET id = {other} WHERE id = {row} AND {other} NOT IN (SELECT id FROM {table});",
                f"DELETE FROM {table} WHERE id = {row};",
            ]
        )


def rebuild(topic):
    """Applies each partition by itself, so a delete that is on another partition than its row leaves the row."""
    rows = {}
    for record in read(topic):
        if record.value() is None:
            continue
        change = json.loads(record.value())
        table = change["source"]["table"].split("_")[0]
        image = change["before"] if change["op"] == "d" else change["after"]
        place = (record.partition(), table, str(image["id"]))
        if change["op"] == "d":
            rows.pop(place, None)
        else:
            row = record.key().decode().rsplit(".")[-1] if table == "accounts" else image["id"]
            rows[place] = f"{table}|{row}|{image['order_id']}|{image['n']}"
    return sorted(rows.values())


def test_inserts_deletes_and_key_changes_end_in_equal_tables(postgres, gateway, spawn, tmp_path):
    topic = new_topic()
    url = gateway({topic: {"partitions": 12, "format": "debezium", "cdc": {"tables": KEYS}}}).events(topic)
    sql(postgres, TABLES)
    debezium = [f"io.debezium:debezium-{name}:3.7.1.Final" for name in ["embedded", "connector-postgres"]]
    libraries = jars("debezium-postgres", *debezium, "org.slf4j:slf4j-simple:1.7.36")
    spawn(*JAVA, "-cp", libraries, ROOT / "tests/interop/PostgresCapture.java", postgres, url)
    log = tmp_path / "1.log"
    eventually(lambda: rebuild(topic) == ["thin|7|42|0"])

    sql(postgres, "\n".join(changes()))
    everything = " UNION ALL ".join(f"SELECT '{table}', * FROM {table}" for table in [*CHANGED, "thin"])
    expected = sorted(sql(postgres, everything).split())
    assert len(expected) > 60
    eventually(lambda: rebuild(topic) == expected)
    assert "refused: " not in log.read_text()

    # The default replica identity leaves `order_id` out of the delete.
    sql(postgres, "DELETE FROM thin;")
    eventually(lambda: "REPLICA IDENTITY FULL`, or" in log.read_text())
    assert rebuild(topic) == expected
