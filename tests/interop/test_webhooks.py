"""Webhooks that the providers' own libraries have signed."""

import json
import time
from datetime import UTC, datetime

import requests
import stripe
from conftest import BINARY, BROKERS, ROOT, eventually, free_port, new_topic, read
from slack_sdk.signature import SignatureVerifier
from svix.webhooks import Webhook


def test_stripe_example(spawn, tmp_path, monkeypatch):
    topic, others, port = new_topic(6, "stripe"), new_topic(1, "stripe-other"), free_port()
    example = (ROOT / "examples/stripe/keyway.yaml").read_text()
    (tmp_path / "keyway.yaml").write_text(example.replace(":8080", f":{port}").replace(":8081", ":0"))
    monkeypatch.setenv("KAFKA_BROKERS", BROKERS)
    monkeypatch.setenv("STRIPE_WEBHOOK_SECRET", "whsec_test")
    spawn(BINARY, "serve", "--config", tmp_path / "keyway.yaml")

    def deliver(number, pending, about):
        body = json.dumps({"id": f"evt_{number}", "pending_webhooks": pending, "data": {"object": about}}, indent=2)
        now = int(time.time())
        header = f"t={now},v1={stripe.WebhookSignature._compute_signature(f'{now}.{body}', 'whsec_test')}"
        assert stripe.WebhookSignature.verify_header(body, header, "whsec_test")
        headers = {"Stripe-Signature": header, "Content-Type": "application/json; charset=utf-8"}
        return requests.post(f"http://127.0.0.1:{port}/v1/topics/{topic}/events", data=body, headers=headers)

    eventually(lambda: deliver(0, 2, {"id": "pi_1"}).ok)
    assert all(deliver(number, pending, {"id": "pi_1"}).ok for pending in [2, 1] for number in range(5))
    assert deliver(9, 1, {"id": {}}).ok and len(read(others)) == 1
    events = [json.loads(record.value()) for record in read(topic)]
    assert [(event["id"], event["pending_webhooks"]) for event in events] == [(f"evt_{n}", 2) for n in range(5)]


def test_slack(gateway):
    topic = new_topic(1)
    auth = {"webhooks": [{"name": "slack", "scheme": "slack", "secret": "8f742231b10e", "topics": [topic]}]}
    url = gateway({topic: {"partitions": 1, "key": "{/event/channel}"}}, auth=auth).events(topic)

    def deliver(event):
        body, now = json.dumps(event, ensure_ascii=False).encode(), str(int(time.time()))
        signature = SignatureVerifier("8f742231b10e").generate_signature(timestamp=now, body=body)
        return requests.post(url, data=body, headers={"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": now})

    assert deliver({"type": "url_verification", "challenge": "abc"}).json() == {"challenge": "abc"}
    assert deliver({"type": "event_callback", "event": {"channel": "C1", "text": "grüß dich"}}).ok
    assert [record.key() for record in read(topic)] == [b"C1"]


def test_svix(gateway):
    topic, secret, now = new_topic(1), "whsec_c2VjcmV0IG9mIHR3ZW50eS1mb3VyIGJ5", datetime.now(UTC)
    auth = {"webhooks": [{"name": "mail", "secret": secret, "topics": [topic]}]}
    url = gateway({topic: {"partitions": 1, "key": "{/data/id}"}}, auth=auth).events(topic)
    body = json.dumps({"data": {"id": "m-1"}})
    signature = Webhook(secret).sign("msg_1", now, body)
    headers = {"svix-id": "msg_1", "svix-timestamp": str(int(now.timestamp())), "svix-signature": signature}
    assert requests.post(url, data=body, headers=headers).ok
    assert [record.key() for record in read(topic)] == [b"m-1"]
