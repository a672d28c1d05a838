"""The status page in a real browser, and the dashboard on a real Prometheus."""

import json
import os
import random
import shutil
import signal
import time
import uuid

import requests
import yaml
from confluent_kafka import Consumer, TopicPartition
from conftest import BROKERS, ROOT, eventually, free_port, new_topic
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def skewed(hot, share, count=500):
    return [{"k": hot if random.random() < share else f"order-{random.randrange(10_000)}"} for _ in range(count)]


def test_status_page(gateway):
    keyed = {"partitions": 12, "key": "{/k}"}
    auth = {"tokens": [{"name": "ops", "token": "secret", "topics": ["*"], "admin": True}]}
    # No other check may use these names, since Kafka keeps a note of each topic's last routing.
    topics = {new_topic(name=name): keyed for name in ["checkouts", "payments"]}
    keyway = gateway(topics, auth=auth, fleet={"topic": uuid.uuid4().hex})
    # With PICTURE set to a file, there is time to gather some history, and the page is saved there.
    picture, login = os.environ.get("PICTURE"), ("ops", "secret")
    for second in range(130 if picture else 3):
        hot = skewed("order-1", 0.6 if second > 50 or not picture else 0, random.randrange(400, 600))
        requests.post(keyway.events("checkouts"), json=hot, auth=login).raise_for_status()
        requests.post(keyway.events("payments"), json=skewed("", 0), auth=login).raise_for_status()
        time.sleep(1)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        credentials, size = {"username": "ops", "password": "secret"}, {"width": 1150, "height": 760}
        page, trouble = browser.new_context(http_credentials=credentials, viewport=size).new_page(), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url.startswith(keyway.admin) or trouble.append(request.url))
        page.goto(keyway.admin)
        expect(page.locator("main .badge")).to_have_text(["hot key", "balanced"])
        expect(page.locator("main section").first.locator(".bars div")).to_have_count(12)
        page.fill("#event", '{"k":"order-1"}')
        page.click("#route button")
        expect(page.locator("#routed")).to_have_text("key order-1 → partition 10, by hash")
        expect(page.locator(".remedy pre").first).to_contain_text('{equals: "order-1"}}, partition: 12}')
        expect(page.locator("#fleet tbody tr")).to_have_count(1)
        backgrounds = set()
        for scheme in ["dark", "light"]:
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if picture:
            page.screenshot(path=picture, full_page=True)
        requests.post(keyway.events("payments"), json=skewed(MARKUP, 1, 20_000), auth=login).raise_for_status()
        expect(page.locator("td", has_text=MARKUP)).to_have_count(1)
        page.fill("#find-topic", "payments")
        page.fill("#find-key", MARKUP)
        page.click("#find button")
        expect(page.locator("#found")).to_contain_text("Found 20000 records, of which these are the last 100.")
        expect(page.locator("#found-records td", has_text=MARKUP)).to_have_count(100)
        if found := os.environ.get("FOUND_PICTURE"):
            page.screenshot(path=found, full_page=True)
        assert (len(backgrounds), page.locator("img").count(), trouble) == (2, 0, [])


def test_status_page_in_an_incident(gateway):
    stuck, fleet = new_topic(), {"topic": uuid.uuid4().hex}
    missing = {f"missing-{number}": {"partitions": 1} for number in range(2)}
    topics = missing | {new_topic(1): {"partitions": 1} for _ in range(12)}
    moves = {"key": "{/k}", "moves": {"groups": ["misspelt"]}}
    replicas = [gateway(topics | {stuck: moves | {"partitions": count}}, fleet=fleet) for count in [6, 12]]
    replicas[0].file.write_text(replicas[0].file.read_text().replace("partitions: 6", "partitions: 12"))
    requests.post(replicas[0].events(stuck), json=skewed("order-1", 0.6)).raise_for_status()
    requests.post(replicas[0].events(stuck), json={})
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.goto(replicas[0].admin)
        expect(page.locator(".move p:visible")).to_contain_text("is its name right?", timeout=30_000)
        badges = ["unavailable"] * 2 + ["errors"] + ["balanced"] * 9
        expect(page.locator("main .badge")).to_have_text(badges)
        expect(page.locator("#more")).to_contain_text("3 more topics, 0 in trouble")
        expect(page.locator("#fleet tbody tr")).to_have_count(2)
        assert "`" not in page.inner_text("body")
        page.fill("#filter", stuck)
        expect(page.locator("main .name")).to_have_text([stuck])
        expect(page.locator(".move li")).to_have_count(6)
        expect(page.locator(".errors")).to_contain_text("1 missing_key")
        if picture := os.environ.get("INCIDENT_PICTURE"):
            page.screenshot(path=picture, full_page=True)


def test_status_page_under_faults_and_on_a_phone(gateway):
    topic, fleet = new_topic(), {"topic": uuid.uuid4().hex, "lease": "15s"}
    paced = {"partitions": 12, "key": "{/k}", "moves": {"groups": ["billing"]}, "pace": {"rate": 1000}}
    replicas = [gateway({topic: paced}, fleet=fleet) for _ in range(2)]
    requests.post(replicas[0].events(topic), json=skewed("order-1", 0.6, 1500)).raise_for_status()
    requests.post(replicas[0].events(topic), json={"k": "long", "note": "x" * 600}).raise_for_status()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.set_default_timeout(30_000)
        expect.set_options(timeout=30_000)
        page.goto(replicas[0].admin)
        expect(page.locator(".lag")).to_contain_text('The group "billing" has')

        page.click(".remedy pre")
        remedy = page.evaluate("getSelection().toString()")
        requests.post(replicas[1].events(topic), json={})
        expect(page.locator("#errors")).to_contain_text("missing_key")
        expect(page.locator("main .badge")).to_have_text("errors")
        assert "order-1" in remedy and page.evaluate("getSelection().toString()") == remedy

        for _ in range(3):
            requests.post(replicas[1].events(topic), json=skewed("order-1", 1, 3000)).raise_for_status()
        expect(page.locator(".queues")).to_contain_text("order-1, for its pace")
        page.fill("#find-topic", topic)
        page.fill("#find-key", "long")
        page.click("#find button")
        value = page.locator("#found-records td").last
        expect(value).to_contain_text("(625 bytes)")
        assert value.bounding_box()["width"] > 250 and page.evaluate("document.documentElement.scrollWidth") <= 390
        if picture := os.environ.get("PHONE_PICTURE"):
            page.screenshot(path=picture, full_page=True)

        for replica, place, text in [(replicas[1], "#notice", "is silent"), (replicas[0], "#stale", "does not answer")]:
            replica.process.send_signal(signal.SIGSTOP)
            try:
                expect(page.locator(place)).to_contain_text(text)
                assert place == "#notice" or page.locator(".badge.good").count() == 0
            finally:
                replica.process.send_signal(signal.SIGCONT)
        expect(page.locator("#stale")).to_be_hidden()
        expect(page.locator("#kafka")).to_contain_text("Kafka is up")


def test_every_dashboard_query_has_data(gateway, spawn, tmp_path):
    ruled, once = new_topic(), new_topic(1)
    routing = {"policy": "rules", "rules": [{"when": {"key": {"equals": "whale"}}, "partition": 0}]}
    topics = {ruled: {"partitions": 12, "key": "{/k}", "routing": routing}}
    topics[ruled] |= {"overflow": {}, "moves": {"groups": ["billing"]}}
    replicas = [
        gateway(topics),
        gateway(topics | {once: {"partitions": 1, "delivery": "exactly_once"}}, fleet={"topic": uuid.uuid4().hex}),
    ]
    hook = {"name": "github", "scheme": "github", "secret": "secret", "topics": ["*"]}
    scraped = [*replicas, gateway({new_topic(1): {"partitions": 1}}, auth={"webhooks": [hook]})]
    billing = Consumer({"bootstrap.servers": BROKERS, "group.id": "billing"})
    billing.commit(offsets=[TopicPartition(ruled, 0, 0)], asynchronous=False)
    billing.close()
    files, address = ROOT / "helm/keyway/files", f"127.0.0.1:{free_port()}"
    job = {"job_name": "keyway", "static_configs": [{"targets": [replica.admin_address for replica in scraped]}]}
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings = {"global": intervals, "rule_files": [str(files / "rules.yaml")], "scrape_configs": [job]}
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(settings))
    spawn(
        "prometheus", "--config.file=p.yaml", "--storage.tsdb.path=d", f"--web.listen-address={address}", cwd=tmp_path
    )

    def value(query):
        for replica in replicas:
            requests.post(replica.events(ruled), json=skewed("whale", 0.6)).raise_for_status()
        requests.post(replicas[0].events(ruled), json={})
        requests.post(f"{replicas[1].events(once)}?key=k", data="x", headers={"Idempotency-Key": uuid.uuid4().hex})
        for variable, meaning in {"$job": "keyway", "$topic": ".+", "$__rate_interval": "1m"}.items():
            query = query.replace(variable, meaning)
        answer = requests.get(f"http://{address}/api/v1/query", params={"query": query})
        values = [float(series["value"][1]) for series in answer.json()["data"]["result"]] if answer.ok else []
        return [value for value in values if value == value]

    for panel in json.loads((files / "dashboard.json").read_text())["panels"]:
        print(panel["title"], eventually(lambda panel=panel: value(panel["targets"][0]["expr"]))[:3])
    eventually(lambda: 6.5 < value(f'topic:keyway_partition_skew:ratio5m{{topic="{ruled}"}}')[0] < 8.5)
