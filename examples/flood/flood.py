"""One tenant sends 1,000 events a second for 20 s, and two send 5. An ordinary consumer takes 200 a second."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import Consumer
from confluent_kafka.admin import AdminClient, NewTopic
from matplotlib.figure import Figure

BROKERS = os.environ["BROKERS"]
FLOOD_BEGINS, FLOOD_ENDS, RUN_ENDS = 15, 35, 150
RATES = {"flooding tenant": 1000, "tenant A": 5, "tenant B": 5}
WORK_SECONDS = 1 / 200

# By tenant: when each event was sent, and how much later it was processed.
Delays = dict[str, list[tuple[float, float]]]


def send(topic: str, tenant: str, start: float) -> int:
    begins, ends = (FLOOD_BEGINS, FLOOD_ENDS) if RATES[tenant] > 100 else (5, RUN_ENDS)
    sent = 0
    while (now := time.time() - start) < ends:
        due = int((now - begins) * RATES[tenant])
        events = [{"tenant": tenant, "order": n % 100, "n": n, "sent": now} for n in range(sent, due)]
        if events:
            url = f"http://127.0.0.1:18480/v1/topics/{topic}/events"
            urllib.request.urlopen(url, json.dumps(events).encode(), timeout=15).read()
            sent = due
        time.sleep(0.05)
    return sent


def consume(topic: str, start: float) -> Delays:
    consumer = Consumer({"bootstrap.servers": BROKERS, "group.id": topic, "auto.offset.reset": "earliest"})
    consumer.subscribe([topic])
    delays: Delays = defaultdict(list)
    free_at = time.time()
    while (record := consumer.poll(1)) or time.time() - start < RUN_ENDS + 2:
        if record is None or record.error():
            continue
        free_at = max(free_at, time.time() - WORK_SECONDS) + WORK_SECONDS
        time.sleep(max(0, free_at - time.time()))
        event = json.loads(record.value() or b"")
        seen = delays[event["tenant"]]
        assert event["n"] == len(seen), f"{event} is out of order"
        seen.append((event["sent"], time.time() - start - event["sent"]))
    consumer.close()
    return delays


def run(topic: str) -> Delays:
    start = time.time()
    with ThreadPoolExecutor() as pool:
        senders = {tenant: pool.submit(send, topic, tenant, start) for tenant in RATES}
        delays = consume(topic, start)
    for tenant, sender in senders.items():
        assert len(delays[tenant]) == sender.result(), f"events of {tenant} are missing"
    return delays


def plot(runs: dict[str, Delays], picture: str) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (title, delays) in zip(figure.subplots(1, 2, sharey=True), runs.items(), strict=True):
        for tenant, color in zip(RATES, ["#c8c8c8", "#1f77b4", "#ff7f0e"], strict=True):
            axes.plot(*zip(*delays[tenant], strict=True), color=color, label=tenant)
        worst = max(delay for tenant in list(RATES)[1:] for _, delay in delays[tenant])
        summary = f"{title}: the others wait up to {worst:.0f} s"
        print(summary)
        axes.set(title=summary, xlabel="Sent after (s)", ylabel="Delay until processed (s)")
        axes.label_outer()
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    suffix = int(time.time())
    topics = {"Without pace": f"flood-plain-{suffix}", "With pace": f"flood-paced-{suffix}"}
    admin = AdminClient({"bootstrap.servers": BROKERS})
    for creation in admin.create_topics([NewTopic(topic, 1) for topic in topics.values()]).values():
        creation.result()
    command = [os.environ["KEYWAY_BINARY"], "serve", "--config", str(Path(__file__).with_name("keyway.yaml"))]
    with subprocess.Popen(command, env={**os.environ, "BROKER": BROKERS.split(",")[0]}) as gateway:
        try:
            with ThreadPoolExecutor() as pool:
                runs = dict(zip(topics, pool.map(run, topics.values()), strict=True))
        finally:
            gateway.terminate()
    plot(runs, sys.argv[1])


if __name__ == "__main__":
    main()
